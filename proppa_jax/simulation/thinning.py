"""Exact jumps under laws that read time, by thinning (Lewis and Shedler, 1979).

Those reactions race against the others, which an exact rule runs. Candidates arrive at a rate that bounds
their propensities over a window of time, and each fires with the chance that the true propensities leave it.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.network.expressions import names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation import variates
from proppa_jax.simulation.generator import Generator, seeded
from proppa_jax.simulation.kinetics import JumpLaw
from proppa_jax.simulation.rule import Ending, ExactRule, Numbers, Start, at_time, idle_budget
from proppa_jax.simulation.status import Status
from proppa_jax.simulation.windows import FIRST_SPAN, fit_window

# A window is fine if it wastes this share of its candidates, or fewer than this many.
_WASTED_SHARE, _WASTED_CANDIDATES = 0.25, 0.5
# Laws are checked where windows end, so this many events' worth of a negative one can pass unseen.
_NEGATIVE_EVENTS = 1e-4


class _Racing(NamedTuple):
    others: Any
    clock: jax.Array  # the time of the next candidate or the end of the window; NaN after a failure
    bound: jax.Array  # the rate of that candidate, or infinity for the end
    span: jax.Array
    generator: Generator
    idle_left: jax.Array
    culprit: jax.Array


class Thinning:
    is_continuous = is_differentiable = False

    def __init__(self, network: Network, laws: Mapping[int, JumpLaw], others: ExactRule) -> None:
        """`laws` holds those that read time, by the index of their reaction."""
        self._laws, self._others = laws, others
        self.reads = others.reads | names_in(
            *(part for law in laws.values() for part in (law.rate, law.shape))
        )
        columns = zip(network.entries, network.changes[list(laws)].T.tolist(), strict=True)
        self._changes = {name: changes for name, changes in columns if any(changes)}

    def prepare(self, start: Start) -> Start:
        return self._others.prepare(start)

    def begin(self, start: Start) -> _Racing:
        never, generator = jnp.float64(jnp.inf), seeded(start.generator.first, 0)
        budget = idle_budget(start.max_events)
        return _Racing(
            self._others.begin(start), never, never, jnp.float64(FIRST_SPAN), generator, budget, jnp.int32(-1)
        )

    def step(self, state: _Racing, until: jax.Array) -> _Racing:
        now = self.clock(state)
        state = lax.cond(
            state.clock < self._others.clock(state.others), self._arrive, lambda same: same, state
        )
        others = self._others.step(state.others, until)
        values = self._others.values(others)

        def judge(end: jax.Array) -> tuple[jax.Array, Any]:
            span = (jnp.maximum(now, 0.0), jnp.maximum(end, 0.0))
            lows, highs = zip(*(law.enclosure(values, *span) for law in self._laws.values()), strict=True)
            high, low = (sum(jnp.maximum(x, 0.0) for x in ends) for ends in (highs, lows))
            is_tight = (high - (1 + _WASTED_SHARE) * low) * (end - now) <= _WASTED_CANDIDATES
            return is_tight & ((sum(lows) - low) * (end - now) >= -_NEGATIVE_EVENTS), high

        window = fit_window(now, state.span, judge)
        waiting, generator = variates.exponential(state.generator)
        candidate = now + waiting / jnp.where(window.found < jnp.inf, jnp.abs(window.found), 0.0)
        is_candidate = candidate < window.end
        is_sound = (state.culprit < 0) & (state.idle_left >= 0)
        return state._replace(
            others=others,
            clock=jnp.where(is_sound, jnp.where(is_candidate, candidate, window.end), jnp.nan),
            bound=jnp.where(is_candidate, window.found, jnp.inf),
            span=window.span,
            generator=generator,
        )

    def _arrive(self, state: _Racing) -> _Racing:
        """Fire the candidate, or let it pass."""
        values = at_time(self._others.values(state.others), state.clock)
        propensities = [law.propensity(values, np.dtype(np.float64))[0] for law in self._laws.values()]
        culprit = state.culprit
        for index, propensity in reversed(list(zip(self._laws, propensities, strict=True))):
            culprit = jnp.where((propensity >= 0) & (propensity < jnp.inf), culprit, index)
        uniform, generator = state.generator.uniform()
        chosen = [uniform * state.bound < threshold for threshold in itertools.accumulate(propensities)]
        changes = {name: values[name] + _first(chosen, steps) for name, steps in self._changes.items()}
        return state._replace(
            others=self._others.resume(state.others, state.clock, changes, jumped=chosen[-1]),
            span=jnp.where(state.bound < jnp.inf, state.span, 2 * state.span),
            generator=generator,
            idle_left=state.idle_left - ~chosen[-1],
            culprit=culprit,
        )

    def clock(self, state: _Racing) -> jax.Array:
        return jnp.minimum(state.clock, self._others.clock(state.others))

    def due(self, state: _Racing, until: jax.Array) -> jax.Array:
        return ~(self.clock(state) <= until)

    def failed(self, state: _Racing) -> jax.Array:
        return jnp.isnan(self.clock(state))

    def values(self, state: _Racing) -> Numbers:
        return self._others.values(state.others)

    def resume(self, state: _Racing, time: jax.Array, changes: Numbers, jumped: Any = False) -> _Racing:
        others = self._others.resume(state.others, time, changes, jumped)
        return state._replace(others=others, clock=jnp.float64(jnp.inf))

    def restart_tallies(self, state: _Racing) -> _Racing:
        return state._replace(others=self._others.restart_tallies(state.others))

    def finish(self, state: _Racing) -> Ending:
        ending = self._others.finish(state.others)
        status = jnp.where(state.idle_left < 0, np.int32(Status.EVENT_BUDGET), ending.status)
        return ending._replace(status=status).unless(state.culprit, Status.BAD_PROPENSITY)


def _first(conditions: Sequence[jax.Array], values: Sequence[int]) -> Any:
    """The value at the first condition that holds, or else 0."""
    result: Any = 0.0
    for condition, value in zip(reversed(conditions), reversed(values), strict=True):
        result = jnp.where(condition, float(value), result)
    return result
