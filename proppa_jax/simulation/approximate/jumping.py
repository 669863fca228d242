"""What `tau-leap` and `hybrid` share: which reactions are discrete, and how those fire one at a time.

A discrete reaction fires by thinning (Lewis and Shedler, 1979). Candidates come at a rate that is above its
propensity throughout the step, the rest of the state moves to the candidate's time, and the propensity there
decides. So the reaction feels every change that the others, or the time, make meanwhile.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.network.expressions import TIME
from proppa_jax.simulation.approximate.base import Amounts, ApproximateRule, Stepping, advanced
from proppa_jax.simulation.approximate.gauges import Gauge, traffic
from proppa_jax.simulation.approximate.scalars import any_of, dot, largest, moved, scaled, total
from proppa_jax.simulation.generator import Generator
from proppa_jax.simulation.rule import all_of
from proppa_jax.simulation.ssa import jump_draws

# How far a leap can raise each factor of a law, with room to spare.
_HEADROOM = 1.25
_EXACT_STEPS = 32


class JumpingRule(ApproximateRule):
    @property
    def _few(self) -> float:
        """A gauge is low within this many firings of zero."""
        return max(0.6 / self._tolerance, 8)

    def _lows(self, gauges: Sequence[Gauge], few: Sequence[Any]) -> list[dict[int, jax.Array]]:
        """For each reaction, whether it finds each gauge that it changes low."""
        lows: list[dict[int, jax.Array]] = [{} for _ in self._laws]
        for place, gauge in enumerate(gauges):
            for j, change in gauge.changes.items():
                lows[j][place] = gauge.room < scaled(abs(change), few[j])
        return lows

    def _explicit_length(self, gauges: Sequence[Gauge], rates: Sequence[jax.Array]) -> jax.Array:
        """The longest step in which no gauge drifts, or turns over, by more than its share."""
        weighted = [
            scaled(max(len(plain), 1), rate) for plain, rate in zip(self._gauges.plain, rates, strict=True)
        ]

        def pace(gauge: Gauge) -> jax.Array:
            drift = jnp.abs(dot(gauge.changes, rates)) * (1 / self._tolerance)
            return jnp.maximum(drift, traffic(gauge, weighted) * (1 / self._turnover)) / gauge.room

        return 1 / largest(map(pace, gauges))

    def _ceiling(self, discrete: Sequence[jax.Array], *estimates: Mapping[int, jax.Array]) -> jax.Array:
        """A rate of candidates for a leap, from estimates of the highest propensities."""
        highest = [
            _HEADROOM ** max(len(plain), 2) * largest(each[j] for each in estimates if j in each)
            for j, plain in enumerate(self._gauges.plain)
        ]
        return total(only(discrete, highest))

    def _exact_steps(self, state: Stepping, end: jax.Array) -> Stepping:
        """A run of steps of the exact process, which spreads the cost of choosing it."""
        first = state.n_steps

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            counts, clock, generator, n_steps, _, _ = carry
            values, stop = self._at(state.numbers, counts, clock), end
            rates, soundness = self._propensities(values)
            ceiling = total(rates)
            if self._timed:
                highest = list(rates)
                for j in self._timed:
                    highest[j] = self._laws[j].enclosure(values, values[TIME], jnp.maximum(end, 0.0)).high
                # The window was fitted to the first state. With no bound even there, it is one tick long.
                is_bounded = total(highest) < np.inf
                ceiling = jnp.where(is_bounded, jnp.maximum(total(highest), ceiling), ceiling)
                stop = jnp.where(is_bounded | (n_steps == first), end, clock)
            waiting, target, generator = candidate(generator, ceiling)
            later = jnp.where(all_of(soundness), advanced(clock, waiting, stop), clock)
            if self._timed:
                rates, soundness = self._propensities(self._at(state.numbers, counts, later))
            is_sound = all_of(soundness)
            fires = is_sound & (waiting < stop - clock)
            counts = self._fired(counts, rates, jnp.where(fires, target, np.inf))
            return counts, later, generator, n_steps + jnp.where(fires, 1, 0), is_sound, fires

        last = jnp.minimum(first + _EXACT_STEPS - 1, state.max_steps)
        start = (state.counts, state.clock, state.generator, first, jnp.asarray(True), jnp.asarray(True))
        counts, clock, generator, n_steps, is_sound, _ = lax.while_loop(
            lambda c: c[5] & (c[3] <= last), step, start
        )
        if self._timed:
            n_steps = jnp.maximum(n_steps, first + 1)  # or a law that never settles could take for ever
        return self._checked(
            state._replace(counts=counts, clock=clock, generator=generator, n_steps=n_steps), is_sound
        )

    def _fired(self, counts: Amounts, rates: Sequence[jax.Array], target: jax.Array) -> Amounts:
        """Fire the reaction whose share of the summed rates holds the target, if any does."""
        below = [jnp.where(target < threshold, 1.0, 0.0) for threshold in itertools.accumulate(rates)]
        return moved(counts, self._changes, [*below[:1], *(b - a for a, b in itertools.pairwise(below))])


def discrete_reactions(lows: Sequence[Mapping[int, Any]], excused: Mapping[int, Any]) -> list[jax.Array]:
    """Those that change a low gauge, unless it is `excused`."""
    return [
        any_of(is_low & ~excused[place] if place in excused else is_low for place, is_low in low.items())
        for low in lows
    ]


def only(chosen: Collection[jax.Array], rates: Collection[jax.Array]) -> list[jax.Array]:
    return [jnp.where(flag, rate, 0.0) for flag, rate in zip(chosen, rates, strict=True)]


def without(chosen: Collection[jax.Array], rates: Collection[jax.Array]) -> list[jax.Array]:
    return [jnp.where(flag, 0.0, rate) for flag, rate in zip(chosen, rates, strict=True)]


def candidate(generator: Generator, rate: jax.Array) -> tuple[jax.Array, jax.Array, Generator]:
    """The wait for a Poisson process, and a point uniform below its rate."""
    waiting, uniform, generator = jump_draws(generator, rate)
    return waiting, rate * uniform, generator
