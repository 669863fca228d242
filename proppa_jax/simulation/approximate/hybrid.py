"""A hybrid of discrete jumps and implicit steps of a noisy flow. Each step sorts the reactions afresh.

A continuous reaction has a real extent: its rate, integrated by an L-stable two-stage scheme (Alexander,
1977), plus centred Poisson noise. So a step may be far longer than a fast species lives, and a short-lived
species may be a small fraction. Such steps damp fast fluctuations. Before each output time they shorten by
degrees, down to exact steps if need be, which brings the fluctuations back (Rathinam et al., 2003).

The counts hold the whole part of each extent, and so keep conservation laws exactly. The rest is remembered.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.network.network import Network
from proppa_jax.simulation import variates
from proppa_jax.simulation.approximate.averaging import Averaging, Local
from proppa_jax.simulation.approximate.base import Amounts, Stepping, advanced
from proppa_jax.simulation.approximate.gauges import Gauge, traffic
from proppa_jax.simulation.approximate.implicit import implicit_rates
from proppa_jax.simulation.approximate.jumping import (
    JumpingRule,
    candidate,
    discrete_reactions,
    only,
    without,
)
from proppa_jax.simulation.approximate.mean_field import Flags, MeanField
from proppa_jax.simulation.approximate.scalars import (
    Sparse,
    any_of,
    dot,
    largest,
    moved,
    not_below_zero,
    total,
)
from proppa_jax.simulation.rule import Numbers, Start, all_of

_GAMMA = 1 - 0.5**0.5
# What is slower than tolerance / 15 of the time so far is never passed over. That costs few steps.
_RESOLUTION = 15
_GROWTH = 1.5
# An implicit step costs as much as about this many exact ones, and so is taken only to save more.
_LEAST_FIRINGS = 64
# The share of the time left to an output that an implicit step may take.
_APPROACH = 0.4
# A reaction that is continuous stays so down to this share of a low count, since each change adds rounding.
_HYSTERESIS = 0.7


class _Memory(NamedTuple):
    remainders: Amounts  # by reaction: its extent, less what the counts hold of it
    fractional: dict[int, jax.Array]  # by species: whether the last step took it as short-lived
    stride: jax.Array  # the longest implicit step to try
    begun: jax.Array
    error: jax.Array  # the integral over time of the relative error of averaging


class _Plan(NamedTuple):
    amounts: Amounts
    local: Local
    gauges: list[Gauge]
    relaxations: Sparse
    passed: Flags  # by species: whether the step passes over its fluctuations
    fractional: dict[int, jax.Array]
    discrete: list[jax.Array]
    length: jax.Array
    is_long: jax.Array  # whether it is longer than an explicit step could be
    is_hasty: jax.Array  # whether it is much shorter than the sorting took it to be
    error: jax.Array


class Hybrid(JumpingRule):
    def __init__(self, network: Network, dtype: np.dtype, tolerance: float | None) -> None:
        super().__init__(network, dtype, tolerance)
        self._averaging = Averaging(self._gauges, self._changes)
        self._field = MeanField(network.species, self._laws, self._gauges, self._averaging.candidates)
        self._solve = jax.jit(self._implicit_rates)  # traced once

    def _first_memory(self, start: Start) -> _Memory:
        zero, fractional = jnp.float64(0), dict.fromkeys(self._averaging.candidates, jnp.asarray(False))
        return _Memory(
            (zero,) * len(self._laws), fractional, jnp.float64(np.inf), jnp.float64(start.time), zero
        )

    def resume(self, state: Stepping, time: jax.Array, changes: Numbers) -> Stepping:
        return super().resume(_forgetting(state), time, changes)

    def step(self, state: Stepping, until: jax.Array) -> Stepping:
        amounts = moved(state.counts, self._changes, state.memory.remainders)
        values = self._at(state.numbers, list(map(not_below_zero, amounts)), state.clock)
        state, end, highest = self._windowed(state, values, until)
        plan, is_sound = self._plan(state, amounts, values, until, end)
        rates = plan.local.rates
        spacing = jnp.minimum(plan.length, 1 / total(only(plan.discrete, rates)))
        pays = total(without(plan.discrete, rates)) * spacing >= _LEAST_FIRINGS
        must_round = any_of(
            flag & (rest != 0) for flag, rest in zip(plan.discrete, state.memory.remainders, strict=True)
        )

        def exactly() -> Stepping:
            after = self._exact_steps(self._made_whole(state, plan.local), end)
            stride = jnp.maximum(2 * state.memory.stride, after.clock - state.clock)
            return after._replace(memory=after.memory._replace(stride=stride))

        flows = pays & is_sound & ~must_round & (state.memory.stride > 0)
        return lax.cond(flows, lambda: self._tried(state, plan, end, highest), exactly)

    def _plan(
        self, state: Stepping, amounts: Amounts, values: Mapping[str, Any], until: jax.Array, end: jax.Array
    ) -> tuple[_Plan, jax.Array]:
        memory, tolerance, averaging = state.memory, self._tolerance, self._averaging
        rates, slopes = self._field.linearised(values, memory.fractional)
        constants = {j: self._field.constant(j, values) for j in averaging.pairs}
        local = Local(
            {i: values[self._network.species[i]] for i in self._gauges.read}, rates, slopes, constants
        )
        gauges, horizon = self._gauges(values), until - memory.begun
        stride = jnp.minimum(
            jnp.minimum(memory.stride, horizon * (tolerance / _RESOLUTION)), _APPROACH * (until - state.clock)
        )
        stride = jnp.minimum(stride, end - state.clock)

        relaxations = {i: averaging.relaxation(local, i) for i in self._gauges.read}
        few = [jnp.where(rest != 0, _HYSTERESIS * self._few, self._few) for rest in memory.remainders]
        lows = self._lows(gauges, few)
        passed, fractional = averaging.passed(local, relaxations, gauges, lows, stride)
        error = averaging.error(local, relaxations, passed, horizon)
        # A large error is borne for a short while only, so that its mean over time stays small.
        is_bearable = (error <= tolerance / 3) | (memory.error + error * stride <= tolerance / 3 * horizon)
        passed, fractional = jax.tree.map(lambda flag: flag & is_bearable, (passed, fractional))
        excused = {place: fractional[g.species] for place, g in enumerate(gauges) if g.species in fractional}
        discrete = discrete_reactions(lows, excused)
        flowing = without(discrete, rates)

        def diffusion(gauge: Gauge) -> jax.Array:
            pace = traffic(gauge, flowing, power=2) / (gauge.room * gauge.room)
            return jnp.where(passed[gauge.species], 0.0, pace) if gauge.species in passed else pace

        quiet = tolerance / 6 / largest(map(diffusion, gauges))
        explicit, implicit = self._explicit_length(gauges, flowing), jnp.minimum(stride, quiet)
        length = jnp.minimum(jnp.maximum(explicit, implicit), end - state.clock)
        is_long = explicit < implicit
        is_hasty = any_of(passed.values()) & (length < stride / 2)
        plan = _Plan(
            amounts,
            local,
            gauges,
            relaxations,
            passed,
            fractional,
            discrete,
            length,
            is_long,
            is_hasty,
            jnp.where(is_long & is_bearable, error, 0.0),
        )
        return plan, all_of((rate >= 0) & (rate < np.inf) for rate in rates)

    def _tried(self, state: Stepping, plan: _Plan, end: jax.Array, highest: Sparse) -> Stepping:
        """Forecast the step without noise. If too much would change, shorten the stride before any draw."""
        start = {i: plan.amounts[i] for i in self._gauges.read}
        time = state.clock + plan.length
        forecast, _, converged = self._solve(
            state.numbers, state.counts, plan.discrete, plan.fractional, time, start, plan.length, start
        )
        shifts = {i: forecast[i] - start[i] for i in start}
        # A fast species is expected to fall back from wherever it has fluctuated to.
        slack = {
            i: jnp.where(plan.relaxations[i] * plan.length >= 1, 4 * jnp.sqrt(amount + 1), 0.0)
            for i, amount in plan.local.amounts.items()
        }

        def excess(gauge: Gauge) -> jax.Array:
            slopes = {i: slope for i, slope in gauge.slopes.items() if i in shifts}
            allowed = 1.5 * self._tolerance * gauge.room + dot({i: abs(s) for i, s in slopes.items()}, slack)
            return jnp.abs(dot(slopes, shifts)) / (allowed + 1e-6)

        drift = jnp.where(plan.is_long, largest(map(excess, plan.gauges)), 0.0)
        # If even a short step fails, a stride of zero calls for exact ones.
        share = jnp.where(plan.is_long, jnp.clip(0.7 / drift, 0.1, 0.5), 0.0)
        shorter = plan.length * jnp.where(plan.is_hasty, 1.0, share)
        after, is_valid = lax.cond(
            converged & (drift <= 1) & ~plan.is_hasty,
            lambda: self._flowed(state, plan, end, highest, forecast, drift),
            lambda: (state, jnp.asarray(False)),
        )
        refused = state._replace(generator=after.generator, memory=state.memory._replace(stride=shorter))
        after = lax.cond(is_valid, lambda: after, lambda: refused)
        return self._checked(after._replace(n_steps=state.n_steps + 1), True)

    def _flowed(
        self,
        state: Stepping,
        plan: _Plan,
        end: jax.Array,
        highest: Sparse,
        forecast: Sparse,
        drift: jax.Array,
    ) -> tuple[Stepping, jax.Array]:
        """The step itself, up to the first candidate for a discrete firing; and whether it is valid."""
        memory, discrete = state.memory, plan.discrete

        def rates_at(amounts: Sparse, time: jax.Array) -> list[jax.Array]:
            return self._field.rates(self._near(state.numbers, state.counts, amounts, time), plan.fractional)

        def expected(elapsed: jax.Array) -> dict[int, jax.Array]:
            """A slow species moves evenly toward the forecast, and a fast one is there at once."""
            left = {
                i: (1 - elapsed / plan.length) / (1 + not_below_zero(rate) * elapsed)
                for i, rate in plan.relaxations.items()
            }
            return {i: goal + (plan.amounts[i] - goal) * left[i] for i, goal in forecast.items()}

        ahead = dict(enumerate(rates_at(forecast, state.clock + plan.length)))
        ceiling = self._ceiling(discrete, dict(enumerate(plan.local.rates)), ahead, highest)
        waiting, target, generator = candidate(state.generator, ceiling)
        length, middle = jnp.minimum(waiting, plan.length), expected(jnp.minimum(waiting, plan.length) / 2)
        means = [
            length * not_below_zero(rate)
            for rate in without(discrete, rates_at(middle, state.clock + length / 2))
        ]
        draws, generator = variates.each(variates.quick_poisson, generator, means)
        noises = [draw - mean for draw, mean in zip(draws, means, strict=True)]

        def stage(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """Noise comes in evenly over the step."""
            done, guess, before, _, all_converged = carry
            share = jnp.where(done == 0, _GAMMA, 1.0)
            known = [
                share * noise + (1 - _GAMMA) * length * rate
                for noise, rate in zip(noises, before, strict=True)
            ]
            base = {i: plan.amounts[i] + dot(self._changes[i], known) for i in guess}
            time = state.clock + share * length
            guess, rates, converged = self._solve(
                state.numbers, state.counts, discrete, plan.fractional, time, base, _GAMMA * length, guess
            )
            extents = [part + _GAMMA * length * rate for part, rate in zip(known, rates, strict=True)]
            return done + 1, guess, rates, extents, all_converged & converged

        blank = [jnp.float64(0)] * len(noises)
        start = (0, middle, blank, blank, jnp.asarray(True))
        _, reached, _, extents, converged = lax.while_loop(lambda c: c[0] < 2, stage, start)
        owed = [rest + extent for rest, extent in zip(memory.remainders, extents, strict=True)]
        whole = [jnp.maximum(jnp.round(extent), 0.0) for extent in owed]
        counts, clock = moved(state.counts, self._changes, whole), advanced(state.clock, length, end)

        # What noise is left in a short-lived species is no part of its mean.
        levels, settled = dict(reached), expected(length)
        levels.update({i: jnp.where(flag, settled[i], reached[i]) for i, flag in plan.fractional.items()})
        hazards = only(
            discrete, self._field.rates(self._near(state.numbers, counts, levels, clock), plan.fractional)
        )
        walls = self._gauges.walls(self._at(state.numbers, counts, clock))
        is_valid = converged & all_of(
            (wall.room >= 0) | plan.fractional.get(wall.species, False) for wall in walls
        )
        counts = self._fired(counts, hazards, jnp.where(waiting < plan.length, target, np.inf))

        jolt = largest(
            self._jolt(plan, gauge, reached, length) for gauge in plan.gauges if gauge.species in plan.passed
        )
        growth = jnp.clip(jnp.minimum(1 / jolt, 0.8 / drift), 0.3, _GROWTH)
        stride = jnp.where(growth < 1, growth * plan.length, jnp.maximum(memory.stride, growth * plan.length))
        remainders = tuple(extent - part for extent, part in zip(owed, whole, strict=True))
        memory = _Memory(
            remainders, plan.fractional, stride, memory.begun, memory.error + plan.error * length
        )
        return state._replace(counts=counts, clock=clock, generator=generator, memory=memory), is_valid

    def _jolt(self, plan: _Plan, gauge: Gauge, reached: Sparse, length: jax.Array) -> jax.Array:
        """How far a fast species moved, against what its own noise explains. More is a slow mode's noise."""
        i = gauge.species or 0
        own = jnp.sqrt(traffic(gauge, plan.local.rates, power=2) * length) / (
            1 + plan.relaxations[i] * length
        )
        size = jnp.abs(reached[i] - plan.amounts[i]) / (8 * self._tolerance * gauge.room + 3 * own + 3)
        return jnp.where(plan.passed[i], size, 0.0)

    def _made_whole(self, state: Stepping, local: Local) -> Stepping:
        """Drop the remainders. If a short-lived species is then below zero, undo its quickest drain."""

        def repaired(counts: Amounts) -> Amounts:
            for i in self._averaging.candidates:
                pulls = {
                    j: local.slopes[j][i]
                    for j, step in self._changes[i].items()
                    if step < 0 and i in local.slopes[j]
                }
                most, shortage, undone = largest(pulls.values()), -counts[i], {}
                for j, pull in pulls.items():
                    undone[j] = jnp.where(
                        (shortage > 0) & (pull >= most), -jnp.ceil(shortage / -self._changes[i][j]), 0.0
                    )
                    shortage = shortage - self._changes[i][j] * undone[j]
                rows = [{j: step for j, step in row.items() if j in undone} for row in self._changes]
                counts = moved(counts, rows, undone)
            return counts

        is_short = any_of(state.counts[i] < 0 for i in self._averaging.candidates)
        return _forgetting(
            state._replace(counts=lax.cond(is_short, repaired, lambda counts: counts, state.counts))
        )

    def _implicit_rates(
        self,
        numbers: Numbers,
        counts: Amounts,
        discrete: Sequence[jax.Array],
        fractional: Flags,
        time: jax.Array,
        base: Sparse,
        length: jax.Array,
        guess: Sparse,
    ) -> tuple[dict[int, jax.Array], list[jax.Array], jax.Array]:
        def linearised(amounts: Sparse) -> tuple[list[jax.Array], list[Sparse]]:
            rates, slopes = self._field.linearised(self._near(numbers, counts, amounts, time), fractional)
            masked = zip(discrete, slopes, strict=True)
            return without(discrete, rates), [
                {i: jnp.where(flag, 0.0, s) for i, s in row.items()} for flag, row in masked
            ]

        return implicit_rates(linearised, self._changes, len(self._laws), base, length, guess)

    def _near(self, numbers: Numbers, counts: Amounts, amounts: Sparse, time: jax.Array) -> dict[str, Any]:
        """What laws read, with real `amounts` in the place of some counts."""
        return self._at(
            numbers, [not_below_zero(amounts[i]) if i in amounts else n for i, n in enumerate(counts)], time
        )


def _forgetting(state: Stepping) -> Stepping:
    """The state with its counts as the whole truth."""
    blank = jax.tree.map(jnp.zeros_like, (state.memory.remainders, state.memory.fractional))
    return state._replace(memory=state.memory._replace(remainders=blank[0], fractional=blank[1]))
