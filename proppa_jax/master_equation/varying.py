"""A distribution carried through a span in which rates vary smoothly.

The span is cut into pieces in which a polynomial matches each rate, and `taylor` solves those exactly. So the
error is that of the rates alone: it is relative in every state, however unlikely, and stiffness adds none.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Legendre, Polynomial, legendre

from proppa_jax.master_equation import logs, taylor, taylor_call
from proppa_jax.master_equation.timing import LegRates
from proppa_jax.master_equation.uniformisation import BLOCK, COST_OF_LOGS, Generator, generator

_ROOTS, _WEIGHTS = legendre.leggauss(16)
_NODES = (_ROOTS + 1) / 2
# The nodes integrate the size of an error only roughly.
_SAFETY = 1.5
# A piece is tried again, shorter, if a state's terms add up to more than this many times its probability.
_MOST_CANCELLATION = 1e3
# Relative errors in a rate: the most that is allowed where it hardly fires, and what rounding leaves.
_LOOSEST, _ROUNDING = 1e-3, 3e-14
# In a piece with fewer expected firings than this, a rate counts as its mean.
_FEWEST_FIRINGS = 1e-20
# Plain sums below this have lost digits to underflow.
_LEAST_PLAIN = 1e-290


class Accuracy(NamedTuple):
    relative: float  # the error allowed in a rate
    floor: float = 0.0  # probabilities below this share of the greatest need no relative accuracy


class Carried(NamedTuple):
    laws: tuple[jax.Array, ...]  # log probabilities
    error: jax.Array  # how far the rates' errors can move the probability of an event
    # (reaction, state), where the state held mass: a rate was negative or undefined, or on where it is off.
    is_invalid: jax.Array
    is_unforeseen: jax.Array
    ended: jax.Array
    n_steps: jax.Array


class _Fit(NamedTuple):
    """One factor of time in a piece. The last axis has one entry, or one for each state."""

    polynomial: jax.Array  # (power, 1 or state)
    misfit: jax.Array  # the error over what is allowed
    error: jax.Array


class _Progress(NamedTuple):
    carried: Carried
    done: jax.Array  # this and the next are shares of the span
    stride: jax.Array


def carry(
    laws: Sequence[jax.Array],
    rates: LegRates,
    sources: jax.Array,
    is_on: jax.Array,
    accuracy: Accuracy,
    limit: jax.Array,
    *,
    is_held: jax.Array | None = None,
    budget: Any = np.inf,
    careful: Any = False,
    backward: bool = False,
) -> Carried:
    """Log probabilities at the end of a leg, in at most `limit` steps.

    Args:
        laws: A second one takes the same pieces, with no derivatives, and without the jumps that `is_held`.
        budget: The absolute error allowed in the rates, as far as rounding permits.
        careful: Whether to keep states that would underflow.
        backward: Take the chance of something at the end, from each state, back to the start.
    """
    origin, goal = (rates.stop, rates.start) if backward else (rates.start, rates.stop)
    span = rates.stop - rates.start
    length, first = lax.stop_gradient((span, origin))
    n_powers = 6 if accuracy.relative >= 1e-7 else 9

    def attempt(at: _Progress) -> _Progress:
        n_left = jnp.ceil((1 - at.done) / at.stride)
        share = (1 - at.done) / n_left
        times = origin + (goal - origin) * (at.done + share * _NODES)
        samples = rates.factors(times)
        now = first + (-1 if backward else 1) * length * at.done
        duration = length * share
        shapes, is_invalid, is_unforeseen = _screened(rates, samples, is_on)
        fits = [
            _fitted(each, shapes[np.array(group)], now, duration, n_powers, accuracy.relative, budget)
            for group, each in zip(rates.groups, samples, strict=True)
        ]
        misfit = jnp.array([fit.misfit for fit in fits]).max()
        visible = rates.longest_step(now - duration if backward else now, duration)
        is_shortest = (duration <= 1e-14 * now) | (share <= 1e-14 * at.done + 1e-200)
        fits_well = (misfit <= 1) & (visible >= duration) | is_shortest

        ends, kept, n_steps = [], jnp.array(1.0), jnp.array(0.0)
        for place, law in enumerate(at.carried.laws):
            held = is_held if place else None
            flow, rate = _flow(rates.groups, shapes * (span * share), fits, sources, held, backward)
            left = jnp.where(fits_well & (rate < limit), limit - at.carried.n_steps, 0.0)
            law, flow = lax.stop_gradient((law, flow)) if place else (law, flow)
            end, least, taken = _summed(law, flow, left, accuracy.floor, careful)
            ends.append(end - rate)
            kept, n_steps = jnp.minimum(kept, least), jnp.maximum(n_steps, taken)
            n_steps = jnp.where(fits_well & (taken >= left), limit, n_steps)

        accepted = fits_well & (n_steps < limit) & ((kept * _MOST_CANCELLATION >= 1) | is_shortest)
        has_mass = jnp.maximum(ends[0], at.carried.laws[0]) > -jnp.inf
        after = Carried(
            tuple(ends),
            at.carried.error + sum(fit.error for fit in fits),
            is_invalid & has_mass & (length > 0),
            is_unforeseen & has_mass & (length > 0),
            n_left == 1,
            at.carried.n_steps,
        )
        by_fit = jnp.clip(0.9 * misfit ** (-1 / n_powers), 0.2, 4.0)
        by_sums = jnp.where(accepted, jnp.where(kept**2 * _MOST_CANCELLATION > 1, 4.0, 1.0), 0.4)
        factor = jnp.minimum(by_fit, jnp.where(fits_well, by_sums, 0.9))
        factor = jnp.where(visible < duration, jnp.minimum(factor, visible / duration), factor)
        after = jax.tree.map(functools.partial(jnp.where, accepted), after, at.carried)
        return _Progress(
            after._replace(n_steps=after.n_steps + jnp.maximum(n_steps, BLOCK)),
            at.done + share * accepted,
            share * jnp.where(is_shortest, 2.0, factor),
        )

    def going(at: _Progress) -> jax.Array:
        faulty = (at.carried.is_invalid | at.carried.is_unforeseen).any()
        return ~at.carried.ended & ~faulty & (at.carried.n_steps < limit)

    nowhere = jnp.zeros(is_on.shape, bool)
    begun = Carried(tuple(laws), jnp.zeros(()), nowhere, nowhere, jnp.array(False), jnp.zeros(()))
    return lax.while_loop(going, attempt, _Progress(begun, jnp.zeros(()), jnp.ones(()))).carried


def _screened(
    rates: LegRates, samples: Sequence[jax.Array], is_on: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The shapes, less those that are invalid or unforeseen at a sample, and which those are."""
    ends = [list(lax.stop_gradient(rates.shapes)) for _ in range(2)]
    for group, each in zip(rates.groups, map(lax.stop_gradient, samples), strict=True):
        for rows, factor in zip(ends, (each.min(axis=0), each.max(axis=0)), strict=True):
            for reaction in group:
                rows[reaction] = jnp.where(rows[reaction] == 0, 0.0, rows[reaction] * factor)
    extremes = jnp.array(ends)
    is_valid = ((extremes >= 0) & (extremes < jnp.inf)).all(axis=0)
    return jnp.where(is_valid & is_on, rates.shapes, 0.0), ~is_valid, (extremes > 0).any(axis=0) & ~is_on


def _fitted(
    samples: jax.Array,
    shapes: jax.Array,
    now: jax.Array,
    duration: jax.Array,
    n_powers: int,
    relative: float,
    budget: Any,
) -> _Fit:
    """By least squares, so that the error is orthogonal to every slow response of the process."""
    project, at_nodes, to_powers = _bases(n_powers)
    samples = jnp.where(jnp.isfinite(samples), samples, 0.0)
    # Taking one sample off first leaves a constant with no rounding in its higher powers.
    series = (project @ (samples - samples[0])).at[0].add(samples[0])
    values, weight = lax.stop_gradient((samples, jnp.abs(shapes).sum(axis=0)))
    weight = weight if samples.shape[1] > 1 else weight.max()
    error = (
        _SAFETY * _WEIGHTS / 2 @ jnp.abs(at_nodes @ lax.stop_gradient(series) - values) * weight * duration
    )
    firings = _WEIGHTS / 2 @ jnp.abs(values) * weight * duration
    # The times themselves are rounded.
    noise = _ROUNDING * firings + 4e-16 * (now + duration) * jnp.ptp(values, axis=0) * weight
    allowed = jnp.maximum(
        jnp.minimum(relative * firings, budget * duration + noise) + noise,
        jnp.minimum(_LOOSEST * firings, 1e-6 * relative),
    )
    is_negligible = firings < _FEWEST_FIRINGS
    series = jnp.where(is_negligible & (error > allowed) & (np.arange(n_powers) > 0)[:, None], 0.0, series)
    return _Fit(to_powers @ series, jnp.where(is_negligible, 0.0, error / allowed).max(), error.max())


@functools.cache
def _bases(n_powers: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From samples to a Legendre series, and from that to its values at the nodes and to powers."""
    at_nodes = legendre.legvander(_ROOTS, n_powers - 1)
    powers = (Legendre.basis(n, [0, 1]).convert(kind=Polynomial).coef for n in range(n_powers))
    to_powers = np.array([np.pad(each, (0, n_powers - len(each))) for each in powers]).T
    return (at_nodes * _WEIGHTS[:, None] * (np.arange(n_powers) + 0.5)).T, at_nodes, to_powers


def _flow(
    groups: Sequence[Sequence[int]],
    shapes: jax.Array,
    fits: Sequence[_Fit],
    sources: jax.Array,
    is_held: jax.Array | None,
    backward: bool,
) -> tuple[taylor.Flow, jax.Array]:
    """Of one piece, with its rate of uniformisation."""

    def part(reactions: Sequence[int], factor: Any = 1.0) -> Generator:
        rows = np.array(reactions, int)
        flow = generator(shapes[rows] * factor, sources[rows])
        if is_held is not None:
            flow = flow._replace(exits=jnp.where(is_held[rows], 0.0, shapes[rows] * factor).sum(axis=0))
        flow = flow.transposed() if backward else flow
        # A jump that is absent must not look like a long one.
        is_absent = flow.inflows == 0 if backward else sources[rows] < 0
        return flow._replace(
            sources=jnp.where(is_absent, jnp.arange(sources.shape[1], dtype=sources.dtype), flow.sources)
        )

    steady = part([r for r in range(len(shapes)) if not any(r in group for group in groups)])
    varying, polynomials, most = [], [], steady.exits
    for group, (polynomial, _, _) in zip(groups, fits, strict=True):
        if polynomial.shape[1] == 1:
            varying.append(part(group))
            polynomials.append(polynomial.T)
        else:
            varying += [part(group, factor) for factor in polynomial]
            polynomials.append(jnp.eye(len(polynomial)))
        # Twice the change in a rate, or else the terms of a state that it empties would alternate.
        most += jnp.abs(shapes[np.array(group)]).sum(axis=0) * (
            2 * jnp.abs(polynomial).sum(axis=0) - jnp.abs(polynomial[0])
        )
    rate = lax.stop_gradient(most.max())
    steady = steady._replace(exits=steady.exits - rate)
    return taylor.Flow(steady, tuple(varying), jnp.vstack(polynomials)), rate


def _summed(
    law: jax.Array, flow: taylor.Flow, limit: jax.Array, floor: float, careful: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Log probabilities, the least share of a state's terms that did not cancel, and the work."""

    def judged(found: taylor.Sum, least: float, cost: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        kept = jnp.where(found.size > least, lax.stop_gradient(found.total) / found.size, 1.0)
        return logs.log(found.total) + found.scale, kept.min(), found.n_steps * cost

    # Under `vmap` both sides of a `cond` run, so the one that is not wanted takes no step.
    def plainly() -> tuple[jax.Array, jax.Array, jax.Array]:
        peak = logs.finite(law.max())
        found = taylor_call.summed(jnp.exp(law - peak), flow, jnp.where(careful, 0.0, limit), floor)
        return judged(found._replace(scale=found.scale + peak), max(floor, _LEAST_PLAIN), 1)

    def with_care() -> tuple[jax.Array, jax.Array, jax.Array]:
        cost = COST_OF_LOGS // 4
        return judged(taylor.summed_with_care(law, flow, jnp.where(careful, limit / cost, 0.0)), 0.0, cost)

    return plainly() if careful is False else lax.cond(careful, with_care, plainly)
