"""The chemical Langevin equation (Gillespie, 2000), with pathwise derivatives.

A step is half a step of drift, the noise, and the other half: of second order in means and variances.
Noise is clipped, by as much on both sides, so that it takes no amount that a law reads below zero.
That leaves means as they are, and lowers variances only at amounts of a few.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.executors.maths import bits_of, from_bits
from proppa_jax.network.expressions import Expr, as_written, evaluate, names_in, rebuilt
from proppa_jax.network.functions import Computed
from proppa_jax.network.network import Network
from proppa_jax.simulation import variates
from proppa_jax.simulation.approximate.base import Amounts, ApproximateRule, Stepping, advanced
from proppa_jax.simulation.approximate.gauges import Gauge, traffic
from proppa_jax.simulation.approximate.scalars import dot, largest, moved, not_below_zero, scaled, total
from proppa_jax.simulation.generator import Generator
from proppa_jax.simulation.rule import Numbers, all_of

# Changes are measured against a gauge plus this many firings, or steps would vanish at zero.
_CUSHION = 2.0
# Where nothing moves, derivatives still may. They get this many steps to an output time.
_STEPS_AT_REST = 64
_ROUNDING = 1e-9
_THREE_BITS = -1 << 50


class _Power(Computed):
    """A power whose derivatives are zero, where they might be infinite, at a base of zero."""

    @classmethod
    def compute(cls, xp: ModuleType, *arguments: Any) -> Any:
        base, exponent = arguments
        at_zero = xp.where(exponent > 0, 0.0, xp.where(exponent == 0, 1.0, np.inf))
        return xp.where(base == 0, at_zero, xp.power(xp.where(base == 0, 1.0, base), exponent))


class Langevin(ApproximateRule):
    is_continuous = is_differentiable = True
    _largest_amount = 1e100

    def __init__(self, network: Network, dtype: np.dtype, tolerance: float | None) -> None:
        super().__init__(network, dtype, tolerance)
        with as_written():
            self._smooth = [law.rate * _guarded(law.shape) for law in self._laws]
        self._rates = jax.jit(self._smooth_rates)

    def step(self, state: Stepping, until: jax.Array) -> Stepping:
        values = self._present(state)
        state, end, _ = self._windowed(state, values, until)
        rates, is_plainly_sound = self._rates(values)
        is_sound = lax.cond(
            is_plainly_sound, lambda: jnp.asarray(True), lambda: all_of(self._soundness(values))
        )
        length = self._length(values, rates)
        length = jnp.where(total(rates) > 0, length, jnp.maximum(length, jnp.abs(until) / _STEPS_AT_REST))
        # Rounding the length makes it constant nearby, so a derivative is that of the very path.
        clock = advanced(state.clock, from_bits(bits_of(length) & _THREE_BITS), end)
        half = (clock - state.clock) / 2
        amounts = self._drifted(state.numbers, state.counts, rates, state.clock, half)
        middle = self._at(state.numbers, amounts, state.clock + half)
        variances = [2 * half * rate for rate in self._rates(middle)[0]]
        walls = self._gauges.walls(super()._at(state.numbers, amounts, state.clock + half))
        noises, generator = variates.each(_centred_normal, state.generator, variances)
        amounts = moved(amounts, self._changes, _within(walls, noises))
        rates = self._rates(self._at(state.numbers, amounts, state.clock + half))[0]
        amounts = self._drifted(state.numbers, amounts, rates, state.clock + half, half)
        amounts = tuple(jnp.where((x < 0) & (x > -_ROUNDING), 0.0, x) for x in amounts)
        after = state._replace(counts=amounts, clock=clock, generator=generator, n_steps=state.n_steps + 1)
        return self._checked(lax.cond(is_sound, lambda: after, lambda: state), is_sound)

    def _at(self, numbers: Numbers, amounts: Sequence[Any], time: jax.Array) -> dict[str, Any]:
        return super()._at(numbers, list(map(not_below_zero, amounts)), time)

    def _smooth_rates(self, values: Mapping[str, Any]) -> tuple[list[jax.Array], jax.Array]:
        """The laws with no gates, and zero for any that is negative or undefined; and whether none is."""
        raw = [jnp.float64(evaluate(law, values)) for law in self._smooth]
        return list(map(not_below_zero, raw)), all_of((rate >= 0) & (rate < np.inf) for rate in raw)

    def _soundness(self, values: Mapping[str, Any]) -> list[jax.Array]:
        """X (X - 1) is negative between 0 and 1. A law is at fault only if it is at the whole numbers too."""
        below, above = (
            self._propensities({**values, **{name: rounded(values[name]) for name in self._network.species}})[
                1
            ]
            for rounded in (jnp.floor, jnp.ceil)
        )
        raw = (evaluate(law, values) for law in self._smooth)
        return [(x != np.inf) & ((x >= 0) | a | b) for x, a, b in zip(raw, below, above, strict=True)]

    def _length(self, values: Mapping[str, Any], rates: Sequence[jax.Array]) -> jax.Array:
        def pace(gauge: Gauge) -> jax.Array:
            scale = jnp.abs(gauge.room) + _CUSHION * largest(map(abs, gauge.changes.values()))
            drift = jnp.abs(dot(gauge.changes, rates)) * (1 / self._tolerance)
            spread = traffic(gauge, rates, power=2) / scale * (2 / self._tolerance)
            return largest([drift, spread, traffic(gauge, rates) * (1 / self._turnover)]) / scale

        def relaxation(place: int) -> jax.Array:
            """How fast the reactions that read a species respond to it, which holds at zero too."""
            name = self._network.species[place]
            more = {**values, name: values[name] + 1}
            changes = {
                j: step for j, step in self._changes[place].items() if name in names_in(self._smooth[j])
            }
            slopes = {j: evaluate(self._smooth[j], more) - rates[j] for j in changes}
            return total(jnp.abs(scaled(step, slopes[j])) for j, step in changes.items()) * (
                1 / self._turnover
            )

        return 1 / largest([*map(pace, self._gauges(values)), *map(relaxation, self._gauges.read)])

    def _drifted(
        self,
        numbers: Numbers,
        amounts: Amounts,
        rates: Sequence[jax.Array],
        time: jax.Array,
        length: jax.Array,
    ) -> Amounts:
        """The midpoint rule."""
        middle = moved(amounts, self._changes, [length / 2 * rate for rate in rates])
        rates = self._rates(self._at(numbers, middle, time + length / 2))[0]
        return moved(amounts, self._changes, [length * rate for rate in rates])


def _guarded(node: Expr) -> Expr:
    if node.is_Atom:
        return node
    parts = list(map(_guarded, node.args))
    if node.is_Pow and not (node.exp.is_Number and float(node.exp).is_integer()):
        return _Power(*parts)
    return rebuilt(node, parts)


def _centred_normal(generator: Generator, variance: jax.Array) -> variates.Draw:
    z, generator = variates.quick_normal(generator)
    return jnp.where(variance > 0, z * jnp.sqrt(jnp.where(variance > 0, variance, 1.0)), 0.0), generator


def _within(walls: Sequence[Gauge], noises: Sequence[jax.Array]) -> list[jax.Array]:
    # With no gates, drift can pass a wall, which then holds nothing back.
    rooms, allowed = [jnp.where(wall.room < -_ROUNDING, np.inf, wall.room) for wall in walls], []
    for j, noise in enumerate(noises):
        changes = {place: wall.changes[j] for place, wall in enumerate(walls) if j in wall.changes}
        for place, change in changes.items():
            room, size = not_below_zero(rooms[place]), abs(change)
            binds = scaled(size, jnp.abs(noise)) > room
            most = (
                room / size
                if isinstance(size, int)
                else jnp.where(binds, room, 0) / jnp.where(binds, size, 1)
            )
            noise = jnp.where(binds, jnp.where(noise < 0, -most, most), noise)
        for place, change in changes.items():
            rooms[place] = rooms[place] + scaled(change, noise)
        allowed.append(noise)
    return allowed
