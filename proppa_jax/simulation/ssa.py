"""Gillespie's direct method (1977), which is exact.

A step fires the jump that the last step chose, then chooses the next. The counts therefore hold until
`clock`, no output time disturbs the draws, and a path is the same on every grid.
"""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.executors.maths import log_of_normal
from proppa_jax.network.expressions import names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation.generator import Generator, rotate, unit_interval
from proppa_jax.simulation.kinetics import JumpLaw
from proppa_jax.simulation.rule import Ending, Numbers, Redraw, Start, all_of, unstacked
from proppa_jax.simulation.status import Status


class Jumping(NamedTuple):
    numbers: Numbers
    counts: tuple[jax.Array, ...]  # the species, then the tallies
    upcoming: tuple[jax.Array, ...]  # the counts after the next jump
    clock: jax.Array  # the time of the next jump, or NaN once the path has failed
    generator: Generator
    n_events: jax.Array
    max_events: jax.Array
    redraws: Any  # whether the next step draws the imprecise numbers again, or None if there are none


class DirectMethod:
    """Every law and change is written out, so a step costs in proportion to the size of the network."""

    is_continuous = is_differentiable = False

    def __init__(
        self, network: Network, laws: Mapping[int, JumpLaw], dtype: np.dtype, redraw: Redraw | None = None
    ) -> None:
        """`laws` holds those to run, by the index of their reaction."""
        self._dtype, self._redraw, self._laws = dtype, redraw, laws
        self._n_species = len(network.species)
        self._names = network.entries
        self._changes = network.changes[list(laws)].T.tolist()
        self._largest_exact = 2.0 ** (np.finfo(dtype).nmant + 1)
        # In float64, no feasible number of ordinary jumps leads from half the limit to the limit.
        self._may_overflow = dtype != np.float64 or np.abs(network.stoichiometry).max(initial=0) > 1000
        self.reads = names_in(*(part for law in laws.values() for part in (law.rate, law.shape)))

    def prepare(self, start: Start) -> Start:
        return unstacked(start)

    def begin(self, start: Start) -> Jumping:
        tallies = [0] * (len(self._names) - self._n_species)
        counts = tuple(jnp.asarray(count, self._dtype) for count in (*start.counts, *tallies))
        clock = jnp.where(self._fits(counts) & (start.max_events >= 0), start.time, jnp.nan)
        redraws = jnp.asarray(True) if self._redraw else None
        return Jumping(
            start.numbers, counts, counts, clock, start.generator, jnp.int64(-1), start.max_events, redraws
        )

    def step(self, state: Jumping, until: jax.Array) -> Jumping:
        numbers, generator, counts = state.numbers, state.generator, state.upcoming
        if self._redraw:
            drawn, generator = self._redraw(numbers, generator)
            numbers = jax.tree.map(functools.partial(jnp.where, state.redraws), drawn, numbers)
        propensities, signs = self._propensities(numbers, counts)
        *thresholds, total = list(itertools.accumulate(propensities)) or [jnp.zeros((), self._dtype)]

        waiting, uniform, generator = jump_draws(generator, total)
        below_one = 1 - np.finfo(self._dtype).eps
        target = total * (uniform if self._dtype == np.float64 else below_one * uniform.astype(self._dtype))
        passed = [target >= threshold for threshold in thresholds]

        n_events = state.n_events + 1
        sound = all_of([*signs, total < jnp.inf, n_events <= state.max_events])
        if self._may_overflow:
            sound &= self._fits(counts)
        return state._replace(
            numbers=numbers,
            counts=counts,
            upcoming=tuple(map(functools.partial(_fire, passed), counts, self._changes)),
            clock=jnp.where(sound, state.clock + waiting, jnp.nan),
            generator=generator,
            n_events=n_events,
            redraws=jnp.asarray(True) if self._redraw else None,
        )

    def resume(self, state: Jumping, time: jax.Array, changes: Numbers, jumped: Any = False) -> Jumping:
        """The jump that was chosen is dropped, which is exact since waiting times have no memory."""
        counts = tuple(
            jnp.asarray(changes.get(name, count), self._dtype)
            for name, count in zip(self._names, state.counts, strict=True)
        )
        return state._replace(
            numbers={name: changes.get(name, value) for name, value in state.numbers.items()},
            counts=counts,
            upcoming=counts,
            clock=jnp.where(self._fits(counts), time, jnp.nan),
            n_events=uncounted(state, time, jumped),
            redraws=state.redraws & (state.clock == time) | jumped if self._redraw else None,
        )

    def clock(self, state: Jumping) -> jax.Array:
        return state.clock

    def due(self, state: Jumping, until: jax.Array) -> jax.Array:
        return ~(state.clock <= until)

    def failed(self, state: Jumping) -> jax.Array:
        return jnp.isnan(state.clock)

    def values(self, state: Jumping) -> dict[str, jax.Array]:
        """What expressions can read."""
        return {**state.numbers, **dict(zip(self._names, state.counts, strict=True))}

    def propensities(self, state: Jumping) -> list[jax.Array]:
        """Those that hold until the next jump."""
        return self._propensities(state.numbers, state.counts)[0]

    def restart_tallies(self, state: Jumping) -> Jumping:
        n = self._n_species
        pending = map(operator.sub, state.upcoming[n:], state.counts[n:])
        return state._replace(
            counts=(*state.counts[:n], *map(jnp.zeros_like, state.counts[n:])),
            upcoming=(*state.upcoming[:n], *pending),
        )

    def finish(self, state: Jumping) -> Ending:
        def diagnose() -> tuple[jax.Array, jax.Array]:
            status = jnp.where(state.n_events > state.max_events, Status.EVENT_BUDGET, Status.BAD_PROPENSITY)
            status = jnp.where(self._fits(state.counts), status, Status.COUNT_OVERFLOW)
            culprit = jnp.int32(-1)
            propensities, signs = self._propensities(state.numbers, state.counts)
            for index, sign, propensity in reversed(list(zip(self._laws, signs, propensities, strict=True))):
                culprit = jnp.where(sign & (propensity < jnp.inf), culprit, index)
            return status.astype(jnp.int32), jnp.where(status == Status.BAD_PROPENSITY, culprit, -1)

        status, culprit = lax.cond(self.failed(state), diagnose, lambda: (jnp.int32(0), jnp.int32(-1)))
        return Ending(status, jnp.maximum(jnp.minimum(state.n_events, state.max_events), 0), culprit)

    def _propensities(self, numbers: Numbers, counts: Sequence[jax.Array]) -> tuple[list, list]:
        values = {**numbers, **dict(zip(self._names, counts, strict=True))}
        pairs = [law.propensity(values, self._dtype) for law in self._laws.values()]
        return [propensity for propensity, _ in pairs], [sign for _, sign in pairs]

    def _fits(self, counts: Sequence[jax.Array]) -> jax.Array:
        limit = self._largest_exact if self._may_overflow else self._largest_exact / 2
        return all_of(count < limit for count in counts)


def jump_draws(generator: Generator, total: jax.Array) -> tuple[jax.Array, jax.Array, Generator]:
    """A waiting time and a uniform from one word. Each reads the other's half only below 2^-32."""
    word, generator = generator.word()
    waiting = -log_of_normal(unit_interval(rotate(word, 32)), n_terms=4) / jnp.abs(total)
    return waiting, unit_interval(word), generator


def uncounted(state: Any, time: jax.Array, jumped: Any) -> jax.Array:
    """The count of events to resume with. The next step adds one, unless it was to do so at `time` anyway."""
    return state.n_events - ((state.clock != time) & ~jnp.asarray(jumped))


def _fire(passed: Sequence[jax.Array], count: jax.Array, changes: Sequence[int]) -> jax.Array:
    """Add the chosen reaction's change. `passed[j]` says that it comes after reaction j."""
    result = count + changes[0] if changes and changes[0] else count
    for beyond, (before, after) in zip(passed, itertools.pairwise(changes), strict=True):
        if after != before:
            result = jnp.where(beyond, count + after if after else count, result)
    return result
