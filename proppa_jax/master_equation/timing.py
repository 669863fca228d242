"""A span of time as legs. In a leg no event falls, and no law jumps or kinks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.network import timeline
from proppa_jax.network.expressions import TIME

NO_EVENT = -1


class Leg(NamedTuple):
    """Its ends carry the derivatives of the event times and switch times that they stand for."""

    start: jax.Array
    stop: jax.Array
    variables: dict[str, jax.Array]
    event: jax.Array  # the place of the event that fires at `stop`, or NO_EVENT
    pending: jax.Array  # the events that are still to come after that
    is_last: jax.Array

    @property
    def at_event(self) -> dict[str, jax.Array]:
        """What the event reads, beside the numbers and the state."""
        return {**self.variables, TIME: self.stop}


class LegRates(NamedTuple):
    """A reaction's rate is its shape, times a factor that varies smoothly if it is in one of the `groups`."""

    start: jax.Array
    stop: jax.Array
    shapes: jax.Array  # (reaction, state)
    groups: list[list[int]]
    factors: Callable[[jax.Array], list[jax.Array]]  # for each group, with axes (time, 1 or state)
    longest_step: Callable[[jax.Array, jax.Array], jax.Array]  # as much of a step as cannot hide a pulse


class Timing:
    """Under one set of numbers, and among some states."""

    def __init__(self, lattice: Lattice, numbers: Mapping[str, Any], states: jax.Array) -> None:
        self._lattice, self._numbers, self._states = lattice, numbers, states
        self.event_times = timeline.event_times(lattice.network, numbers)

    def outset(self) -> Leg:
        """Stands before the events at time 0."""
        now, pending = jnp.zeros(()), jnp.ones(len(self.event_times), bool)
        variables = timeline.starting_variables(self._lattice.network, self._numbers)
        return Leg(now, now, variables, jnp.array(NO_EVENT, int), pending, jnp.array(False))

    def up_to(self, time: jax.Array) -> Leg:
        """Stands for all that happens up to and at `time`, which may be negative."""
        now, variables = (
            jnp.maximum(time, 0.0),
            timeline.variables_at(self._lattice.network, self._numbers, time),
        )
        return self.outset()._replace(
            start=now, stop=now, variables=variables, pending=self.event_times > time
        )

    def following(self, leg: Leg, end: Any) -> Leg:
        """The next leg on the way to `end`."""
        network, switches = self._lattice.network, self._lattice.switches
        variables, pending = leg.variables, leg.pending
        stop, event = jnp.asarray(end, float), jnp.array(NO_EVENT, int)
        if network.events:
            after = timeline.after_event(network, leg.event, leg.stop, {**self._numbers, **variables})
            variables = {name: after[name] for name in variables}
            place, instant = timeline.next_event(self.event_times, pending)
            stop, event = jnp.where(instant <= end, instant, stop), jnp.where(instant <= end, place, event)
        breaks = jnp.array(False)
        if switches.has_breaks:
            instant = self._least(lambda values: switches.next_break(values, leg.stop, stop), variables)
            breaks = instant <= stop
            stop, event = jnp.where(breaks, instant, stop), jnp.where(breaks, NO_EVENT, event)
        pending &= jnp.arange(len(pending)) != event
        return Leg(leg.stop, stop, variables, event, pending, ~breaks & (event == NO_EVENT))

    def rates(self, leg: Leg) -> LegRates:
        lattice, switches = self._lattice, self._lattice.switches

        def held(values: Mapping[str, Any]) -> dict[str, jax.Array]:
            return switches.held_over(values, leg.start, leg.stop)

        def longest_step(time: jax.Array, step: jax.Array) -> jax.Array:
            return self._least(lambda x: switches.longest_step({**x, **held(x)}, time, step), leg.variables)

        numbers = {**self._numbers, **leg.variables}
        numbers |= self._for_each_state(held, leg.variables)
        return LegRates(
            leg.start,
            leg.stop,
            lattice.shapes(numbers, self._states),
            list(lattice.smooth.values()),
            lambda times: lattice.factors(numbers, self._states, times),
            longest_step,
        )

    def _for_each_state(self, function: Callable[[Any], Any], variables: Mapping[str, Any]) -> Any:
        """Or just once, if the laws switch and vary in the same way in all."""
        numbers = {**self._numbers, **variables}
        if not self._lattice.times_read_state:
            return function(numbers)
        return jax.vmap(lambda state: function(self._lattice.values(numbers, state)))(self._states)

    def _least(self, function: Callable[[Any], jax.Array], variables: Mapping[str, Any]) -> jax.Array:
        found = jnp.ravel(self._for_each_state(function, variables))
        return found[jnp.argmin(lax.stop_gradient(found))]
