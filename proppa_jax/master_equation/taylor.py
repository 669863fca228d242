"""Uniformisation under rates that are polynomials in time.

For s from 0 to 1 let Q(s) + L = A0 + A1 s + A2 s**2 + ... Then exp(L s) p(s) has the Taylor terms
t[n + 1] = (A0 t[n] + A1 t[n - 1] + ...) / (n + 1), which is exact however stiff Q is. Some A can be negative,
so the terms' sizes are summed too, and tell the caller how many digits cancelled in each state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.executors.one_kernel import as_one_kernel
from proppa_jax.master_equation import logs
from proppa_jax.master_equation.uniformisation import BLOCK, SHARE, Generator, take


class Flow(NamedTuple):
    """Q(s) + L is `steady`, plus each of the `varying` generators times its polynomial."""

    steady: Generator  # its exits are less L
    varying: tuple[Generator, ...]
    polynomials: jax.Array  # (varying, power)


class Sum(NamedTuple):
    total: jax.Array
    size: jax.Array  # of the terms, added without their signs
    scale: jax.Array  # the log of the unit of both, for all states or for each
    n_steps: jax.Array  # at the limit or past it, the series did not end


def summed(start: jax.Array, flow: Flow, limit: jax.Array, floor: float) -> Sum:
    """From probabilities. Terms below `floor` times the greatest sum do not prolong the series."""

    def block(state: tuple) -> tuple:
        n_steps, terms, total, size, scale, _ = state

        def step(place: jax.Array, sums: tuple) -> tuple:
            terms, total, size = sums
            stays, arrivals = _products(flow, terms)
            moved = sum((inflow * take(mass, at) for inflow, mass, at in arrivals), stays)
            newest = terms[0]
            return [moved * (1 / (n_steps + place + 1)), *terms[:-1]], total + newest, size + _size(newest)

        terms, total, size = as_one_kernel(lambda: lax.fori_loop(0, BLOCK, step, (terms, total, size)))
        peak = jnp.maximum(size.max(), np.finfo(float).tiny)
        terms, total, size = jax.tree.map(lambda each: each / peak, (terms, total, size))
        ended = (sum(map(_size, terms)) <= SHARE * size + floor).all()
        return n_steps + BLOCK, terms, total, size, scale + jnp.log(peak), ended

    return _until_ended(block, start, jnp.zeros(()), flow, limit)


def summed_with_care(start: jax.Array, flow: Flow, limit: jax.Array) -> Sum:
    """From log probabilities. Each state has a unit of its own, so none underflows."""

    def step(state: tuple) -> tuple:
        n_steps, terms, total, size, scale, _ = state
        stays, arrivals = _products(flow, terms)
        # An empty state takes the unit of the greatest that can feed it.
        feeds = [jnp.where(inflow != 0, take(scale, at), -jnp.inf) for inflow, _, at in arrivals]
        unit = lax.stop_gradient(jnp.stack([scale, *feeds]).max(axis=0))
        shrink = jnp.exp(scale - logs.finite(unit))
        moved = stays * shrink
        for inflow, mass, at in arrivals:
            moved += inflow * take(mass, at) * jnp.exp(jnp.minimum(take(scale, at) - logs.finite(unit), 0.0))
        total, size = (total + terms[0]) * shrink, (size + _size(terms[0])) * shrink
        terms = [moved / (n_steps + 1), *(term * shrink for term in terms[:-1])]
        held = size + _size(terms[0])
        ended = (sum(map(_size, terms)) <= SHARE * size).all() & (n_steps >= BLOCK)
        terms, total, size = jax.tree.map(lambda x: x / jnp.where(held > 0, held, 1.0), (terms, total, size))
        return n_steps + 1, terms, total, size, unit + logs.log(held), ended

    first = jnp.exp(start - logs.finite(start))
    return _until_ended(step, first, lax.stop_gradient(start), flow, limit)


def _until_ended(
    body: Callable[[tuple], tuple], start: jax.Array, scale: jax.Array, flow: Flow, limit: jax.Array
) -> Sum:
    nothing = jnp.zeros_like(start)
    terms = [start, *[nothing] * (flow.polynomials.shape[1] - 1)]
    first: tuple[Any, ...] = (0.0, terms, nothing, nothing, scale, jnp.array(False))
    n_steps, _, total, size, scale, _ = lax.while_loop(lambda s: ~s[-1] & (s[0] < limit), body, first)
    return Sum(total, size, scale, n_steps)


def _products(flow: Flow, terms: list[jax.Array]) -> tuple[jax.Array, list[tuple]]:
    """What stays in each state, and for each jump its rate, the mass that it moves and where that is."""
    delayed = (sum(c * term for c, term in zip(row, terms, strict=True)) for row in flow.polynomials)
    pairs = list(zip((flow.steady, *flow.varying), (terms[0], *delayed), strict=True))
    arrivals = [
        (inflow, mass, sources.astype(jnp.uint32)[:, None])
        for part, mass in pairs
        for inflow, sources in zip(part.inflows, part.sources, strict=True)
    ]
    return -sum((part.exits * mass for part, mass in pairs), jnp.zeros(())), arrivals


def _size(term: jax.Array) -> jax.Array:
    return jnp.abs(lax.stop_gradient(term))
