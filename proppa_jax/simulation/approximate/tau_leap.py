"""Adaptive tau-leaping, by the two-stage trapezoidal scheme of Anderson and Koyama (2012).

The scheme is of second order in means and in variances. Reactions that change a low count are discrete, and
where a leap would not pay, every step is exact. All is chosen before drawing, and no draw is rejected.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.simulation import variates
from proppa_jax.simulation.approximate.base import Stepping, advanced
from proppa_jax.simulation.approximate.gauges import Gauge
from proppa_jax.simulation.approximate.jumping import (
    JumpingRule,
    candidate,
    discrete_reactions,
    only,
    without,
)
from proppa_jax.simulation.approximate.scalars import moved, scaled, total
from proppa_jax.simulation.rule import all_of

# A leap costs as much as about this many exact steps, and so is taken only to save more.
_LEAST_FIRINGS = 24


class TauLeap(JumpingRule):
    def step(self, state: Stepping, until: jax.Array) -> Stepping:
        values = self._present(state)
        state, end, highest = self._windowed(state, values, until)
        rates, soundness = self._propensities(values)
        gauges = self._gauges(values)
        discrete = discrete_reactions(self._lows(gauges, [self._few] * len(rates)), {})
        leaping = without(discrete, rates)
        length = jnp.minimum(self._explicit_length(gauges, leaping), end - state.clock)
        ceiling = self._ceiling(discrete, dict(enumerate(rates)), highest)
        pays = total(leaping) * jnp.minimum(length, 1 / ceiling) >= _LEAST_FIRINGS
        return lax.cond(
            pays & all_of(soundness),
            lambda: self._leap(state, end, length, discrete, leaping, ceiling),
            lambda: self._exact_steps(state, end),
        )

    def _leap(
        self,
        state: Stepping,
        end: jax.Array,
        length: jax.Array,
        discrete: Sequence[jax.Array],
        first: Sequence[jax.Array],
        ceiling: jax.Array,
    ) -> Stepping:
        waiting, target, generator = candidate(state.generator, ceiling)
        half = jnp.minimum(waiting, length) / 2

        def stage(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            done, counts, generator = carry
            values = self._at(state.numbers, counts, state.clock + done * half)
            rates, soundness = self._propensities(values)
            # The second half makes up for the first. An unsound state stays, to be found below.
            span = jnp.where(all_of(soundness), half, 0.0)
            means = [
                span * (2 * now - before) for now, before in zip(without(discrete, rates), first, strict=True)
            ]
            means = [jnp.where(mean > 0, mean, 0.0) for mean in means]
            firings, generator = variates.each(variates.quick_poisson, generator, means)
            return (
                done + 1,
                moved(counts, self._changes, _within(self._gauges.walls(values), firings)),
                generator,
            )

        _, counts, generator = lax.while_loop(lambda c: c[0] < 2, stage, (0.0, state.counts, generator))
        clock = advanced(state.clock, 2 * half, end)
        rates, soundness = self._propensities(self._at(state.numbers, counts, clock))
        target = jnp.where((waiting < length) & all_of(soundness), target, np.inf)
        counts = self._fired(counts, only(discrete, rates), target)
        state = state._replace(counts=counts, clock=clock, generator=generator, n_steps=state.n_steps + 1)
        return self._checked(state, all_of(soundness))


def _within(walls: Sequence[Gauge], firings: Sequence[jax.Array]) -> list[jax.Array]:
    """Let each reaction in turn fire only as often as it can. In a short step this hardly ever binds."""
    rooms, allowed = [wall.room for wall in walls], []
    for j, count in enumerate(firings):
        changes = {place: wall.changes[j] for place, wall in enumerate(walls) if j in wall.changes}
        for place, change in changes.items():
            if not isinstance(change, int):
                most = jnp.maximum(jnp.floor(rooms[place] / -change + 1e-9), 0.0)
                count = jnp.where((change < 0) & (most < count), most, count)
            elif change < 0:
                count = jnp.minimum(
                    count, rooms[place] if change == -1 else jnp.floor(rooms[place] / -change)
                )
        for place, change in changes.items():
            rooms[place] = rooms[place] + scaled(change, count)
        allowed.append(count)
    return allowed
