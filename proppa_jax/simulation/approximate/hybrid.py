"""A hybrid of discrete jumps and implicit steps of a noisy flow. Each step sorts the reactions afresh.

A continuous reaction has a real extent: its rate, integrated by an L-stable two-stage scheme (Alexander,
1977), plus centred Poisson noise. So a step may be far longer than a fast species lives, and a short-lived
species may be a small fraction. Such steps damp fast fluctuations. Before each output time they shorten by
degrees, down to exact steps if need be, which brings the fluctuations back (Rathinam et al., 2003).

The counts hold the whole part of each extent, and so keep conservation laws exactly. The rest is remembered.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.network.network import Network
from proppa_jax.simulation import variates
from proppa_jax.simulation.approximate.averaging import Local
from proppa_jax.simulation.approximate.base import Amounts, Stepping, advanced
from proppa_jax.simulation.approximate.gauges import Gauge, traffic
from proppa_jax.simulation.approximate.implicit import implicit_rates
from proppa_jax.simulation.approximate.jumping import (
    candidate,
    only,
    without,
)
from proppa_jax.simulation.approximate.planning import Memory, Plan, PlanningRule
from proppa_jax.simulation.approximate.scalars import (
    Sparse,
    any_of,
    dot,
    largest,
    moved,
    not_below_zero,
    total,
)
from proppa_jax.simulation.rule import Numbers, all_of

_GAMMA = 1 - 0.5**0.5
_GROWTH = 1.5
# An implicit step costs as much as about this many exact ones, and so is taken only to save more.
_LEAST_FIRINGS = 64


class Hybrid(PlanningRule):
    def __init__(self, network: Network, dtype: np.dtype, tolerance: float | None) -> None:
        super().__init__(network, dtype, tolerance)
        self._solve = jax.jit(self._implicit_rates)  # traced once

    def resume(self, state: Stepping, time: jax.Array, changes: Numbers) -> Stepping:
        return super().resume(_forgetting(state), time, changes)

    def step(self, state: Stepping, until: jax.Array) -> Stepping:
        amounts = moved(state.counts, self._changes, state.memory.remainders)
        values = self._at(state.numbers, list(map(not_below_zero, amounts)), state.clock)
        state, end, highest = self._windowed(state, values, until)
        plan = self._plan(state, amounts, values, until, end)
        rates = plan.local.rates
        spacing = jnp.minimum(plan.length, 1 / total(only(plan.discrete, rates)))
        pays = total(without(plan.discrete, rates)) * spacing >= _LEAST_FIRINGS
        must_round = any_of(
            flag & (rest != 0) for flag, rest in zip(plan.discrete, state.memory.remainders, strict=True)
        )

        def exactly() -> Stepping:
            after = self._exact_steps(self._made_whole(state, plan.local), end)
            stride = jnp.maximum(plan.next_stride, after.clock - state.clock)
            return after._replace(memory=after.memory._replace(stride=stride))

        is_sound = all_of((rate >= 0) & (rate < np.inf) for rate in rates)
        flows = pays & is_sound & ~must_round & (state.memory.stride > 0)
        return lax.cond(flows, lambda: self._tried(state, plan, end, highest), exactly)

    def _tried(self, state: Stepping, plan: Plan, end: jax.Array, highest: Sparse) -> Stepping:
        """Forecast the step without noise. If too much would change, shorten the stride before any draw."""
        start = {i: plan.amounts[i] for i in self._gauges.read}
        time = state.clock + plan.length
        forecast, _, converged = self._solve(
            state.numbers,
            state.counts,
            plan.discrete,
            _kept(plan, plan.length),
            time,
            start,
            plan.length,
            start,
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
        # If even a short step fails, exact ones take over.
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
        plan: Plan,
        end: jax.Array,
        highest: Sparse,
        forecast: Sparse,
        drift: jax.Array,
    ) -> tuple[Stepping, jax.Array]:
        """The step itself, up to the first candidate for a discrete firing; and whether it is valid."""
        memory, discrete = state.memory, plan.discrete

        def rates_at(counts: Amounts, amounts: Sparse, elapsed: jax.Array, kept: Sparse) -> list[jax.Array]:
            return self._field.rates(self._near(state.numbers, counts, amounts, state.clock + elapsed), kept)

        def expected(elapsed: jax.Array) -> dict[int, jax.Array]:
            """A slow species moves evenly toward the forecast, and a fast one is there at once."""
            left = {
                i: (1 - elapsed / plan.length) / (1 + rate * elapsed) for i, rate in plan.relaxations.items()
            }
            return {i: goal + (plan.amounts[i] - goal) * left[i] for i, goal in forecast.items()}

        ahead = dict(enumerate(rates_at(state.counts, forecast, plan.length, _kept(plan, plan.length))))
        ceiling = self._ceiling(discrete, dict(enumerate(plan.local.rates)), ahead, highest)
        waiting, target, generator = candidate(state.generator, ceiling)
        length = jnp.minimum(waiting, plan.length)
        middle, kept = expected(length / 2), _kept(plan, length)
        typical = without(discrete, rates_at(state.counts, middle, length / 2, kept))
        means = [length * not_below_zero(rate) for rate in typical]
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
                state.numbers, state.counts, discrete, kept, time, base, _GAMMA * length, guess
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
        hazards = only(discrete, rates_at(counts, levels, length, kept))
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
        memory = Memory(remainders, plan.fractional, stride, memory.begun, memory.error + plan.error * length)
        return state._replace(counts=counts, clock=clock, generator=generator, memory=memory), is_valid

    def _jolt(self, plan: Plan, gauge: Gauge, reached: Sparse, length: jax.Array) -> jax.Array:
        """How far a fast species moved, against what its own noise explains. More is a slow mode's noise."""
        i = gauge.species
        own = jnp.sqrt(traffic(gauge, plan.local.rates, power=2) * length) / (
            1 + plan.relaxations[i] * length
        )
        size = jnp.abs(reached[i] - plan.amounts[i]) / (8 * self._tolerance * gauge.room + 3 * own + 3)
        return jnp.where(plan.passed[i], size, 0.0)

    def _made_whole(self, state: Stepping, local: Local) -> Stepping:
        """Drop the remainders. If a short-lived species is then below zero, undo its quickest drain."""
        candidates, remainders = self._averaging.candidates, state.memory.remainders

        def is_short(counts: Amounts) -> jax.Array:
            return any_of(counts[i] < 0 for i in candidates)

        def repaired(counts: Amounts, i: int) -> Amounts:
            drains = {j: -step for j, step in self._changes[i].items() if step < 0}
            pulls = {j: jnp.where(remainders[j] != 0, local.slopes[j][i], -1.0) for j in drains}
            most, shortage, undone = largest(pulls.values()), -counts[i], {}
            for j, step in drains.items():
                undone[j] = jnp.where((shortage > 0) & (pulls[j] >= most), -jnp.ceil(shortage / step), 0.0)
                shortage = shortage + step * undone[j]
            return moved(counts, [{j: row[j] for j in drains if j in row} for row in self._changes], undone)

        # Undoing a reaction can leave its product short in turn.
        _, counts = lax.while_loop(
            lambda c: is_short(c[1]) & (c[0] < len(candidates)),
            lambda c: (c[0] + 1, functools.reduce(repaired, candidates, c[1])),
            (0, state.counts),
        )
        return self._checked(_forgetting(state._replace(counts=counts)), ~is_short(counts))

    def _implicit_rates(
        self,
        numbers: Numbers,
        counts: Amounts,
        discrete: Sequence[jax.Array],
        kept: Sparse,
        time: jax.Array,
        base: Sparse,
        length: jax.Array,
        guess: Sparse,
    ) -> tuple[dict[int, jax.Array], list[jax.Array], jax.Array]:
        def linearised(amounts: Sparse) -> tuple[list[jax.Array], list[Sparse]]:
            rates, slopes = self._field.linearised(self._near(numbers, counts, amounts, time), kept)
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


def _kept(plan: Plan, length: jax.Array) -> dict[int, jax.Array]:
    """The share of each species' variance that is left along a step."""
    return {
        i: jnp.where(flag, 0.0, 1 / (1 + 0.4 * plan.relaxations[i] * length))
        for i, flag in plan.fractional.items()
    }


def _forgetting(state: Stepping) -> Stepping:
    """The state with its counts as the whole truth."""
    blank = jax.tree.map(jnp.zeros_like, (state.memory.remainders, state.memory.fractional))
    return state._replace(memory=state.memory._replace(remainders=blank[0], fractional=blank[1]))
