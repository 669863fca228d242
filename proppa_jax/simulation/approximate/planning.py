"""How `hybrid` sorts the reactions and chooses a step, before it draws anything.

A step as short as an explicit one is always allowed. A longer one damps what it passes over, so it must leave
nothing out that another reaction, or an output, would have felt.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.network.network import Network
from proppa_jax.simulation.approximate.averaging import Averaging, Flags, Local
from proppa_jax.simulation.approximate.base import Amounts, Stepping
from proppa_jax.simulation.approximate.gauges import Gauge, traffic
from proppa_jax.simulation.approximate.jumping import JumpingRule, discrete_reactions, without
from proppa_jax.simulation.approximate.mean_field import MeanField
from proppa_jax.simulation.approximate.scalars import Sparse, any_of, largest, not_below_zero, scaled
from proppa_jax.simulation.rule import Start

# Nothing slower than tolerance / 15 of the time so far is passed over. To follow it costs few steps.
_RESOLUTION = 15
# The share of the time left to an output that a long step may take.
_APPROACH = 0.4
# A reaction that is continuous stays so down to this share of a low count, since each change adds rounding.
_HYSTERESIS = 0.7


class Memory(NamedTuple):
    remainders: Amounts  # by reaction: its extent, less what the counts hold of it
    fractional: Flags  # whether the last step took a species as short-lived
    stride: jax.Array  # the longest step to try; zero calls for exact ones
    begun: jax.Array
    error: jax.Array  # the integral over time of the relative error of averaging


class Plan(NamedTuple):
    amounts: Amounts
    local: Local
    gauges: list[Gauge]
    relaxations: Sparse  # by species, through the continuous reactions
    passed: Flags  # whether the step passes over a species' fluctuations
    fractional: Flags
    discrete: list[jax.Array]
    length: jax.Array
    is_long: jax.Array  # whether it is longer than an explicit step could be
    is_hasty: jax.Array  # whether it is much shorter than the sorting took it to be
    error: jax.Array
    next_stride: jax.Array  # if exact steps are taken instead


class PlanningRule(JumpingRule):
    def __init__(self, network: Network, dtype: np.dtype, tolerance: float | None) -> None:
        super().__init__(network, dtype, tolerance)
        self._averaging = Averaging(self._gauges, self._changes)
        self._field = MeanField(network.species, self._laws, self._gauges, self._averaging.candidates)

    def _first_memory(self, start: Start) -> Memory:
        zero, fractional = jnp.float64(0), dict.fromkeys(self._averaging.candidates, jnp.asarray(False))
        remainders = (zero,) * len(self._laws)
        return Memory(remainders, fractional, jnp.float64(np.inf), jnp.float64(start.time), zero)

    def _plan(
        self, state: Stepping, amounts: Amounts, values: Mapping[str, Any], until: jax.Array, end: jax.Array
    ) -> Plan:
        memory, tolerance, averaging = state.memory, self._tolerance, self._averaging
        kept = {i: jnp.where(flag, 0.0, 1.0) for i, flag in memory.fractional.items()}
        rates, slopes = self._field.linearised(values, kept)
        local = Local(
            {i: values[self._network.species[i]] for i in self._gauges.read},
            rates,
            slopes,
            {j: self._field.constant(j, values) for j in averaging.pairs},
        )
        gauges, horizon = self._gauges(values), until - memory.begun
        longest = jnp.minimum(horizon * (tolerance / _RESOLUTION), _APPROACH * (until - state.clock))
        stride = jnp.minimum(jnp.minimum(memory.stride, longest), end - state.clock)

        relaxations = {i: averaging.relaxation(local, i) for i in self._gauges.read}
        few = [jnp.where(rest != 0, _HYSTERESIS * self._few, self._few) for rest in memory.remainders]
        lows = self._lows(gauges, few)
        passed, fractional = averaging.passed(local, relaxations, gauges, lows, stride)
        error = averaging.error(local, relaxations, passed, horizon)
        # A larger error is borne for a short while only, so that its mean over time stays small.
        is_brief = (memory.error + error * stride <= tolerance / 3 * horizon) & (error <= 10 * tolerance)
        is_plain = averaging.excess(local, relaxations, passed) <= tolerance / 3
        is_bearable = is_plain & ((error <= tolerance / 3) | is_brief)
        passed, fractional = jax.tree.map(lambda flag: flag & is_bearable, (passed, fractional))
        excused = {place: fractional[g.species] for place, g in enumerate(gauges) if g.species in fractional}
        discrete = discrete_reactions(lows, excused)

        flowing = without(discrete, rates)
        explicit = self._explicit_length(gauges, flowing)
        implicit = jnp.minimum(stride, self._implicit_length(gauges, flowing, passed))
        implicit = jnp.where(is_bearable, implicit, 0.0)
        length = jnp.minimum(jnp.maximum(explicit, implicit), end - state.clock)
        return Plan(
            amounts=amounts,
            local=local,
            gauges=gauges,
            relaxations={i: not_below_zero(averaging.relaxation(local, i, discrete)) for i in relaxations},
            passed={i: passed[i] for i in fractional},
            fractional=fractional,
            discrete=discrete,
            length=length,
            is_long=explicit < implicit,
            is_hasty=any_of(passed[i] for i in fractional) & (length < stride / 2),
            error=jnp.where(explicit < implicit, error, 0.0),
            next_stride=jnp.where(is_bearable, 2 * memory.stride, stride / 4),
        )

    def _implicit_length(
        self, gauges: Sequence[Gauge], rates: Sequence[jax.Array], passed: Flags
    ) -> jax.Array:
        """The longest step in which noise moves no gauge far, and no feedback can ring or grow unseen."""

        def diffusion(gauge: Gauge) -> jax.Array:
            pace = traffic(gauge, rates, power=2) / (gauge.room * gauge.room)
            is_averaged = gauge.species in self._averaging.candidates
            return jnp.where(passed[gauge.species], 0.0, pace) if is_averaged else pace

        own = {gauge.species: gauge for gauge in gauges}
        turnover = {i: traffic(own[i], rates) / own[i].room for i in self._gauges.read}
        # A link of a loop is fast if the catalyst turns over fast, and its reaction turns its product over.
        links = (
            jnp.minimum(turnover[catalyst], scaled(abs(own[i].changes[j]), rates[j]) / own[i].room)
            for catalyst, j, i in self._averaging.feedback
        )
        return jnp.minimum(
            self._tolerance / 6 / largest(map(diffusion, gauges)), self._turnover / largest(links)
        )
