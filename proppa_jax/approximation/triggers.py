"""The conditions of `when` events, watched along a solution of the rate equations."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from proppa_jax.network.expressions import TIME, evaluate, symbol
from proppa_jax.network.functions import AtLeast, Equals
from proppa_jax.network.network import Network
from proppa_jax.network.switches import comparisons_in, gap_of, root_shift

# A crossing is located once the step across it moves the gap by this share of the things compared.
_CLOSE = 1e-12


class Triggers:
    """A condition changes only where one of its comparisons does, as the gap between the sides passes 0."""

    def __init__(self, network: Network) -> None:
        self._n_events = len(network.events)
        self.conditions = {
            place: network.expanded(event.condition)
            for place, event in enumerate(network.events)
            if event.condition is not None
        }
        self._comparisons = comparisons_in(*self.conditions.values())
        self._stand_ins = {each: symbol(f"holds({place})") for place, each in enumerate(self._comparisons)}
        self._is_equality = np.array([isinstance(each, Equals) for each in self._comparisons], bool)
        self._is_closed = np.array([isinstance(each, AtLeast) for each in self._comparisons], bool)

    def gaps(self, values: Mapping[str, Any]) -> jax.Array:
        return stop_gradient(self._gaps(values))

    def holding(self, gaps: jax.Array, earlier: jax.Array) -> jax.Array:
        """Whether each event's condition holds. An equality does if its gap has just changed sign."""
        is_met = (gaps == 0) | (jnp.sign(gaps) * jnp.sign(earlier) < 0)
        truths = jnp.where(self._is_equality, is_met, self._sides(gaps) > 0).astype(float)
        values = {name.name: truths[place] for place, name in enumerate(self._stand_ins.values())}
        holds = {place: evaluate(x.xreplace(self._stand_ins), values) for place, x in self.conditions.items()}
        return jnp.array([holds.get(place, 0.0) for place in range(self._n_events)]) != 0

    def crossing(self, problem: Any, step: jax.Array, start: tuple, end: tuple) -> tuple[Any, Any]:
        """Whether a step crosses a threshold, and the share of it to try instead, or 1 if it may stand.

        `start` and `end` are each a time, a state and its slope.
        """
        (first, leaving), (last, arriving) = stop_gradient(
            [self._moving(problem, *at) for at in (start, end)]
        )
        crossed = self._sides(last) != self._sides(problem.gaps)
        values = stop_gradient(_values(problem, *end[:2]))
        sizes = jnp.array([abs(evaluate(each.args[0], values)) for each in self._comparisons], float)
        is_located = jnp.abs(last - first) <= _CLOSE * sizes
        short_of_root = jnp.clip(jnp.nan_to_num(0.99 * first / (first - last), nan=0.5), 0.0, 0.9)
        # A gap that turns within the step may have been across and back.
        turns = (jnp.sign(leaving) * jnp.sign(first) < 0) & (jnp.sign(arriving) * jnp.sign(last) > 0)
        reach = step * jnp.maximum(jnp.abs(leaving), jnp.abs(arriving))
        may_dip = turns & (reach > jnp.minimum(jnp.abs(first), jnp.abs(last)) + _CLOSE * sizes)
        shares = jnp.where(crossed, jnp.where(is_located, 1.0, short_of_root), jnp.where(may_dip, 0.5, 1.0))
        return crossed.any(), shares.min()

    def shift(self, problem: Any, time: jax.Array, state: jax.Array) -> jax.Array:
        """Zero, with the derivative of the instant of the crossing that has just happened, if any."""
        gaps, speeds = self._moving(problem, time, state, problem.slope(time, state))
        crossed = self._sides(gaps) != self._sides(problem.gaps)
        return jnp.where(crossed, root_shift(gaps, speeds), 0.0)[jnp.argmax(crossed)]

    def _gaps(self, values: Mapping[str, Any]) -> jax.Array:
        return jnp.array([evaluate(gap_of(each), values) for each in self._comparisons], float)

    def _sides(self, gaps: jax.Array) -> jax.Array:
        at_zero = np.where(self._is_equality, 0, np.where(self._is_closed, 1, -1))
        return jnp.where(gaps > 0, 1, jnp.where(gaps == 0, at_zero, -1))

    def _moving(self, problem: Any, time: Any, state: jax.Array, slope: jax.Array) -> tuple[Any, Any]:
        return jax.jvp(lambda *at: self._gaps(_values(problem, *at)), (time, state), (jnp.ones(()), slope))


def _values(problem: Any, time: Any, state: jax.Array) -> dict[str, Any]:
    return {**problem.numbers, **problem.system.means(state), TIME: time}
