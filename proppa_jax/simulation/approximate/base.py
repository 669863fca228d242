"""What the approximate rules share: their state, their failures, and how far they may step in time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.errors import ProppaError
from proppa_jax.network.expressions import TIME, names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation.approximate.gauges import Gauges
from proppa_jax.simulation.approximate.scalars import Sparse, sparse_rows
from proppa_jax.simulation.generator import Generator
from proppa_jax.simulation.kinetics import jump_laws
from proppa_jax.simulation.rule import Ending, Numbers, Start, all_of
from proppa_jax.simulation.status import Status
from proppa_jax.simulation.windows import FIRST_SPAN, fit_window

DEFAULT_TOLERANCE = 0.03
DOUBLE = np.dtype(np.float64)

Amounts = tuple[jax.Array, ...]


class Stepping(NamedTuple):
    numbers: Numbers
    counts: Amounts  # the species, then the tallies
    clock: jax.Array  # the time at which the counts hold
    generator: Generator
    n_steps: jax.Array
    max_steps: jax.Array
    status: jax.Array
    span: jax.Array  # the last span of time over which the laws that read it were nearly constant
    memory: Any  # a rule's own


class ApproximateRule:
    """A step never passes the time that it is given, so the path that a seed gives depends on the grid."""

    is_continuous = is_differentiable = False
    _largest_amount = 2.0**53

    def __init__(self, network: Network, dtype: np.dtype, tolerance: float | None) -> None:
        if dtype != DOUBLE:
            raise ProppaError("Only the method 'ssa' offers precision='single'. Leave precision at 'double'.")
        self._network, self._laws = network, jump_laws(network)
        self._tolerance = tolerance or DEFAULT_TOLERANCE
        # The share of a quantity that may turn over in a step. Beyond this, explicit steps inflate variances.
        self._turnover = min(10 * self._tolerance, 0.5)
        self._gauges = Gauges(network, self._laws)
        self._changes: list[Sparse] = [*sparse_rows(network.changes.T)]  # by entry, then by reaction
        self._timed = [j for j, law in enumerate(self._laws) if TIME in names_in(law.shape)]
        self._propensities = jax.jit(self._jump_propensities)  # traced once, though a step calls it often
        self.reads = names_in(*(part for law in self._laws for part in (law.rate, law.shape)))

    def begin(self, start: Start) -> Stepping:
        tallies = [0] * len(self._network.counted)
        counts = tuple(jnp.float64(count) for count in (*start.counts, *tallies))
        numbers, clock, generator = start.numbers, jnp.float64(start.time), start.generator
        running, span, memory = jnp.int32(0), jnp.float64(FIRST_SPAN), self._first_memory(start)
        state = Stepping(
            numbers, counts, clock, generator, jnp.int64(0), start.max_events, running, span, memory
        )
        return self._checked(state, True)

    def step(self, state: Stepping, until: jax.Array) -> Stepping:
        raise NotImplementedError

    def due(self, state: Stepping, until: jax.Array) -> jax.Array:
        return ~(state.clock < until) | self.failed(state)

    def failed(self, state: Stepping) -> jax.Array:
        return state.status != 0

    def values(self, state: Stepping) -> Numbers:
        return {**state.numbers, **dict(zip(self._network.entries, state.counts, strict=True))}

    def resume(self, state: Stepping, time: jax.Array, changes: Numbers) -> Stepping:
        values = {**self.values(state), **changes}
        numbers = {name: values[name] for name in state.numbers}
        counts = tuple(values[name] for name in self._network.entries)
        return self._checked(state._replace(numbers=numbers, counts=counts), True)

    def restart_tallies(self, state: Stepping) -> Stepping:
        n = len(self._network.species)
        return state._replace(counts=(*state.counts[:n], *map(jnp.zeros_like, state.counts[n:])))

    def finish(self, state: Stepping) -> Ending:
        def diagnose() -> jax.Array:
            culprit = jnp.int32(-1)
            for index, is_sound in reversed(list(enumerate(self._soundness(self._present(state))))):
                culprit = jnp.where(is_sound, culprit, index)
            return culprit

        culprit = lax.cond(state.status == np.int32(Status.BAD_PROPENSITY), diagnose, lambda: jnp.int32(-1))
        return Ending(state.status, jnp.maximum(jnp.minimum(state.n_steps, state.max_steps), 0), culprit)

    def _first_memory(self, start: Start) -> Any:
        return ()

    def _at(self, numbers: Numbers, amounts: Sequence[Any], time: jax.Array) -> dict[str, Any]:
        """What laws read."""
        species = dict(zip(self._network.species, amounts, strict=False))
        return {**numbers, **species, TIME: jnp.where(time < 0, 0.0, time)}

    def _present(self, state: Stepping) -> dict[str, Any]:
        return self._at(state.numbers, state.counts, state.clock)

    def _jump_propensities(self, values: Mapping[str, Any]) -> tuple[list[jax.Array], list[jax.Array]]:
        """Those of the jump process, and whether each is sound."""
        pairs = [law.propensity(values, DOUBLE) for law in self._laws]
        return [rate for rate, _ in pairs], [sign & (rate < np.inf) for rate, sign in pairs]

    def _soundness(self, values: Mapping[str, Any]) -> list[jax.Array]:
        return self._propensities(values)[1]

    def _checked(self, state: Stepping, is_sound: Any) -> Stepping:
        """The state with its status. The first failure stands."""
        fits = all_of(jnp.abs(count) < self._largest_amount for count in state.counts)
        status = jnp.where(state.n_steps > state.max_steps, np.int32(Status.EVENT_BUDGET), np.int32(0))
        status = jnp.where(is_sound, status, np.int32(Status.BAD_PROPENSITY))
        status = jnp.where(fits, status, np.int32(Status.COUNT_OVERFLOW))
        return state._replace(status=jnp.where(self.failed(state), state.status, status))

    def _windowed(
        self, state: Stepping, values: Mapping[str, Any], until: jax.Array
    ) -> tuple[Stepping, jax.Array, dict[int, jax.Array]]:
        """The latest end for a step, and the most that each law that reads time can be until then."""
        if not self._timed:
            return state, until, {}
        stop = jnp.where(state.clock < 0, jnp.minimum(until, 0.0), until)

        def judge(end: jax.Array) -> tuple[jax.Array, dict[int, jax.Array]]:
            end = jnp.minimum(end, stop)
            bounds = {
                j: self._laws[j].enclosure(values, values[TIME], jnp.maximum(end, 0.0)) for j in self._timed
            }
            # A law either changes by a small share, or by too little to give a firing.
            negligible = self._tolerance / 300 / (end - state.clock)
            is_fine = all_of(
                (high < np.inf) & (high - low <= 2 * self._tolerance * jnp.abs(high) + negligible)
                for low, high in bounds.values()
            )
            return is_fine, {j: jnp.float64(bound.high) for j, bound in bounds.items()}

        window = fit_window(state.clock, 2 * state.span, judge)
        span = jnp.where(window.end > stop, jnp.minimum(window.span, state.span), window.span)
        return state._replace(span=span), jnp.minimum(window.end, stop), window.found


def advanced(clock: jax.Array, length: jax.Array, end: jax.Array) -> jax.Array:
    """The time after a step, which lands exactly on `end` if it gets that far."""
    return jnp.where(length < end - clock, jnp.minimum(clock + length, end), end)
