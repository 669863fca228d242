"""A distribution carried through time by uniformisation (Jensen 1953), with no matrix.

With a rate L above every exit rate, exp(Q t) = exp(-L t) exp((Q + L) t), and the second factor's Taylor
series has no negative term. So each state's probability, however small, keeps its relative accuracy. Once a
term is below a share of the sum in every state, so are all later terms, and that ends the series.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.master_equation import logs

MAX_STEPS = 200_000
# States times steps, for one interval.
MAX_WORK = 2 * 10**9
# Underflow loses less than exp(-690) of the mass, so a result above this has lost nothing that shows.
LEAST_PLAIN_LOG = -600.0

SHARE = 1e-12
# Steps between rescalings and tests for the end. The sum grows by at most MAX_STEPS ** BLOCK in between.
BLOCK = 16
# How much more a step costs in logs.
COST_OF_LOGS = 16
_BY_INDEX = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))


class Generator(NamedTuple):
    """Rates times a duration. A jump that leaves the space adds to `exits` alone, and so loses its mass."""

    sources: jax.Array  # (reaction, state), 0 where there is none
    inflows: jax.Array  # (reaction, state)
    exits: jax.Array  # (state,)

    def transposed(self) -> "Generator":
        reactions, states = jnp.indices(self.sources.shape, self.sources.dtype)
        places = (reactions, jnp.where(self.inflows != 0, self.sources, len(self.exits)))
        targets = jnp.zeros_like(self.sources).at[places].set(states, mode="drop")
        return Generator(
            targets, jnp.zeros_like(self.inflows).at[places].set(self.inflows, mode="drop"), self.exits
        )


def generator(rates: jax.Array, sources: jax.Array) -> Generator:
    """Both have axes (reaction, state), and `sources` is -1 where a state has none."""
    known = jnp.maximum(sources, 0)
    inflows = jnp.take_along_axis(rates, known, axis=1, mode="promise_in_bounds")
    return Generator(known, jnp.where(sources >= 0, inflows, 0.0), sum(rates, jnp.zeros(rates.shape[1])))


def step_limit(n_states: int) -> int:
    return min(MAX_STEPS, MAX_WORK // n_states)


def propagate(
    start: jax.Array, flow: Generator, floor: float = 0.0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The distribution at the end, as a vector and the log of its scale, and whether the series ended.

    Terms below `floor` times the greatest probability do not prolong the series.
    """
    rate, limit = _rate(flow), step_limit(len(start))
    stays, inflows, sources = rate - flow.exits, list(flow.inflows), _indices(flow)

    def block(state: tuple) -> tuple:
        n_steps, term, total, scale, _ = state

        def step(place: jax.Array, pair: tuple) -> tuple:
            # Summing the old term, not the new one, lets XLA run this as two plain vector loops.
            term, total = pair
            moved = sum(
                (inflow * take(term, at) for inflow, at in zip(inflows, sources, strict=True)), stays * term
            )
            return moved * (1 / (n_steps + place + 1)), total + term

        term, total = lax.fori_loop(0, BLOCK, step, (term, total))
        peak = lax.stop_gradient(jnp.maximum(total.max(), np.finfo(float).tiny))
        term, total = term / peak, total / peak
        return n_steps + BLOCK, term, total, scale + jnp.log(peak), (term <= SHARE * total + floor).all()

    first = (0.0, start, jnp.zeros_like(start), -rate, jnp.array(False))
    _, _, total, scale, ended = lax.while_loop(
        lambda s: ~s[-1] & (jnp.maximum(s[0], rate) < limit), block, first
    )
    return total, scale, ended


def advance(
    start: jax.Array,
    flow: Generator,
    is_enough: Callable[[jax.Array], jax.Array],
    sizes: Sequence[int],
    size: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Log probabilities at the end from those at the start, and whether the series ended.

    Only the first `sizes[size]` states are in use. If the result is not `is_enough`, because what the caller
    needs of it may have underflowed, the series is summed again in logs.
    """
    peak = logs.finite(start.max())

    def among_first(n: int) -> Callable[[], tuple[jax.Array, jax.Array]]:
        def run() -> tuple[jax.Array, jax.Array]:
            part = Generator(*(array[..., :n] for array in flow))
            total, scale, ended = propagate(jnp.exp(start[:n] - peak), part)
            return jnp.pad(logs.log(total) + scale, (0, len(start) - n), constant_values=-jnp.inf), ended

        return run

    end, ended = lax.switch(size, [among_first(n) for n in sizes])
    still = (flow.exits == 0).all() & (flow.inflows == 0).all()
    # At rest, the series still gives the derivatives, and the start gives the states that underflowed.
    end = jnp.where(still & (end < LEAST_PLAIN_LOG), start, end + peak)
    again = ended & ~still & jnp.isfinite(start.max()) & ~is_enough(lax.stop_gradient(end - peak))

    def in_logs() -> tuple[jax.Array, jax.Array]:
        return _propagate_logs(start, flow, again)

    return lax.cond(again, in_logs, lambda: (end, ended))


def _propagate_logs(start: jax.Array, flow: Generator, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Under `vmap` both sides of a `cond` run, so this takes no step unless it is `wanted`."""
    rate, limit = _rate(flow), step_limit(len(start) * COST_OF_LOGS)
    weights = logs.log(jnp.vstack([rate - flow.exits, flow.inflows]))
    sources = jnp.vstack([jnp.arange(len(start), dtype=flow.sources.dtype), flow.sources])

    def step(state: tuple) -> tuple:
        n_steps, term, total, _ = state
        term = logs.log_sum(weights + term.at[sources].get(mode="promise_in_bounds"), axis=0) - jnp.log(
            n_steps + 1
        )
        return n_steps + 1, term, logs.log_add(total, term), (term <= total + np.log(SHARE)).all()

    def going(state: tuple) -> jax.Array:
        return wanted & ~state[-1] & (jnp.maximum(state[0], rate) < limit)

    _, _, total, ended = lax.while_loop(going, step, (0.0, start, start, jnp.array(False)))
    return total - rate, ended


def _rate(flow: Generator) -> jax.Array:
    """Strictly above every exit rate, since a weight of zero has no derivative in logs."""
    return lax.stop_gradient(flow.exits.max()) * 1.001


def _indices(flow: Generator) -> list[jax.Array]:
    return [sources.astype(jnp.uint32)[:, None] for sources in flow.sources]


def take(vector: jax.Array, indices: jax.Array) -> jax.Array:
    """Plain indexing would test for negative indices at every step."""
    return lax.gather(vector, indices, _BY_INDEX, (1,), mode="promise_in_bounds")
