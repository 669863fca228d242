"""Thresholds on the state, watched along a solve: those of `when` events, and of `if` in a law."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax.lax import stop_gradient

from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in, symbol
from proppa_jax.network.functions import AtLeast, Equals
from proppa_jax.network.network import Network
from proppa_jax.network.switches import COMPARISONS, comparisons_in, gap_of, root_shift

# A crossing is located once the step across it moves the gap by this share of the things compared.
_CLOSE = 1e-12


class Crossing(NamedTuple):
    crosses: jax.Array
    share: jax.Array  # of the step to try instead, or 1 if it may stand
    correction: jax.Array  # zero, with the derivative that the state gains where a law jumps


class Triggers:
    """A condition changes only where one of its comparisons does, as the gap between the sides passes 0."""

    def __init__(self, network: Network, laws: Sequence[Expr], reacting: Collection[str]) -> None:
        self._n_events = len(network.events)
        self.conditions = {
            place: network.expanded(event.condition)
            for place, event in enumerate(network.events)
            if event.condition is not None
        }
        of_events = comparisons_in(*self.conditions.values())
        self._stand_ins = {each: symbol(f"holds({place})") for place, each in enumerate(of_events)}
        in_laws = {node for law in laws for node in law.atoms(*COMPARISONS) if names_in(node) & set(reacting)}
        self.comparisons = [*of_events, *sorted(in_laws, key=sympy.default_sort_key)]
        self._is_in_law = np.arange(len(self.comparisons)) >= len(of_events)
        self._is_equality = np.array([isinstance(each, Equals) for each in self.comparisons], bool)
        self._is_closed = np.array([isinstance(each, AtLeast) for each in self.comparisons], bool)

    def gaps(self, values: Mapping[str, Any]) -> jax.Array:
        return stop_gradient(self._gaps(values))

    def holding(self, gaps: jax.Array, earlier: jax.Array) -> jax.Array:
        """Whether each event's condition holds. An equality does if its gap has just passed zero."""
        has_passed = (jnp.sign(gaps) == -jnp.sign(earlier)) & (jnp.abs(gaps) < 1e-6 * jnp.abs(earlier))
        is_met = (gaps == 0) | has_passed
        truths = jnp.where(self._is_equality, is_met, self._sides(gaps) > 0).astype(float)
        values = {name.name: truths[place] for place, name in enumerate(self._stand_ins.values())}
        holds = {place: evaluate(x.xreplace(self._stand_ins), values) for place, x in self.conditions.items()}
        return jnp.array([holds.get(place, 0.0) for place in range(self._n_events)]) != 0

    def crossing(self, problem: Any, step: jax.Array, start: tuple, end: tuple) -> Crossing:
        """`start` and `end` are each a time, a state and its slope."""
        gaps, leaving = self._moving(problem, *start)
        first, leaving, (last, arriving) = stop_gradient((gaps, leaving, self._moving(problem, *end)))
        crossed = self._sides(last) != self._sides(jnp.where(self._is_in_law, first, problem.gaps))
        values = stop_gradient(_values(problem, *end[:2]))
        sizes = jnp.array([abs(evaluate(each.args[0], values)) for each in self.comparisons], float)
        # An amount that has decayed to rounding error may change its sign at every step.
        sizes += 0.1 * problem.unit * self._is_in_law
        is_located = jnp.abs(last - first) <= _CLOSE * sizes
        short_of_root = jnp.clip(jnp.nan_to_num(0.99 * first / (first - last), nan=0.5), 0.0, 0.9)
        # A gap that turns within the step may have been across and back.
        turns = (jnp.sign(leaving) * jnp.sign(first) < 0) & (jnp.sign(arriving) * jnp.sign(last) > 0)
        reach = step * jnp.maximum(jnp.abs(leaving), jnp.abs(arriving))
        may_dip = turns & (reach > jnp.minimum(jnp.abs(first), jnp.abs(last)) + _CLOSE * sizes)
        shares = jnp.where(crossed, jnp.where(is_located, 1.0, short_of_root), jnp.where(may_dip, 0.5, 1.0))
        switched = crossed & self._is_in_law
        shift = jnp.where(switched, root_shift(gaps, leaving), 0.0)[jnp.argmax(switched)]
        correction = jnp.where(switched.any(), stop_gradient(start[2] - end[2]) * shift, 0.0)
        return Crossing(crossed.any(), shares.min(), correction)

    def shift(self, problem: Any, time: jax.Array, state: jax.Array) -> jax.Array:
        """Zero, with the derivative of the instant of the crossing that has just happened, if any."""
        gaps, speeds = self._moving(problem, time, state, problem.slope(time, state))
        crossed = (self._sides(gaps) != self._sides(problem.gaps)) & ~self._is_in_law
        return jnp.where(crossed, root_shift(gaps, speeds), 0.0)[jnp.argmax(crossed)]

    def _gaps(self, values: Mapping[str, Any]) -> jax.Array:
        return jnp.array([evaluate(gap_of(each), values) for each in self.comparisons], float)

    def _sides(self, gaps: jax.Array) -> jax.Array:
        at_zero = np.where(self._is_equality, 0, np.where(self._is_closed, 1, -1))
        return jnp.where(gaps > 0, 1, jnp.where(gaps == 0, at_zero, -1))

    def _moving(self, problem: Any, time: Any, state: jax.Array, slope: jax.Array) -> tuple[Any, Any]:
        return jax.jvp(lambda *at: self._gaps(_values(problem, *at)), (time, state), (jnp.ones(()), slope))


def _values(problem: Any, time: Any, state: jax.Array) -> dict[str, Any]:
    return {**problem.numbers, **problem.system.means(state), TIME: time}
