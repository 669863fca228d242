"""Timed events in their order, and the numbers that they change. `switches.py` has the breaks in laws.

The functions of numbers are pure, and work under `jit`, `vmap` and `jvp`. `values` holds the numbers, and
each variable's present value under its `variable_name`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in, symbol, variable_name
from proppa_jax.network.network import Event, Network


def event_times(network: Network, numbers: Mapping[str, Any]) -> jax.Array:
    """For each of `network.events`. It is infinite for a `when` and for a negative time, and may be NaN."""
    times = jnp.array(
        [np.inf if x.time is None else evaluate(x.time, numbers) for x in network.events], float
    )
    return jnp.where(times < 0, jnp.inf, times)


def next_event(times: jax.Array, pending: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The place and the time of the first of the `pending` events. With none, the time is infinite."""
    waiting = jnp.where(pending & (times < jnp.inf), times, jnp.inf)
    place = jnp.argmin(waiting)
    return place, waiting[place]


def changes(network: Network, event: Event) -> dict[str, Expr]:
    """An event's expanded assignments, each under the name by which expressions read its target."""
    return {
        name if name in network.species else variable_name(name): network.expanded(value)
        for name, value in event.assignments.items()
    }


@lru_cache(maxsize=64)
def carried_variables(network: Network) -> tuple[str, ...]:
    """The `variable_name` of each variable that depends on the path, and so belongs with the state."""
    random = set(network.entries)
    assignments = [(event, *change) for event in network.events for change in changes(network, event).items()]
    while found := {
        name
        for event, name, value in assignments
        if name not in random and (event.time is None or names_in(value) & random)
    }:
        random |= found
    return tuple(name for name in map(variable_name, network.variables) if name in random)


def random_directions(network: Network, event: Event, names: Sequence[str]) -> np.ndarray:
    """The directions (direction, name) in which an event moves a state by amounts that depend on it.

    A total that is fixed before the event stays fixed, though at a new value, if it has no part in them.
    """
    directions: dict[Expr, np.ndarray] = {}
    for name, value in changes(network, event).items():
        for term in sympy.Add.make_args(sympy.expand_mul(value - symbol(name))) if name in names else ():
            weight, rest = term.as_coeff_Mul()
            if event.time is None or names_in(rest) & set(names):
                directions.setdefault(rest, np.zeros(len(names)))[names.index(name)] += float(weight)
    return np.array(list(directions.values())).reshape(len(directions), len(names))


def starting_variables(network: Network, numbers: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Before any event, even one at time 0."""
    return {variable_name(name): jnp.asarray(numbers[name], float) for name in network.variables}


def after_event(
    network: Network,
    place: Any,
    time: Any,
    values: Mapping[str, Any],
    rewritten: Callable[[Expr], Expr] = lambda value: value,
) -> dict[str, Any]:
    """`values` after the event at `place`. An assignment that reads or sets a name not there is left out."""
    before, after = {**values, TIME: time}, dict(values)
    for own_place, event in enumerate(network.events):
        for name, value in changes(network, event).items():
            if name in values and names_in(value) <= before.keys():
                after[name] = jnp.where(place == own_place, evaluate(rewritten(value), before), after[name])
    return after


def through_events(
    network: Network, numbers: Mapping[str, Any], state: Mapping[str, Any], time: Any
) -> dict[str, Any]:
    """Species and variables after the timed events up to and at `time`, if no reaction fired."""
    if not network.events or not state:
        return dict(state)
    times = event_times(network, numbers)

    def with_next(carry: tuple) -> tuple:
        state, pending = carry
        place, instant = next_event(times, pending)
        after = after_event(network, place, instant, {**numbers, **state})
        return {name: after[name] for name in state}, pending & (jnp.arange(len(times)) != place)

    first = {name: jnp.asarray(value, float) for name, value in state.items()}
    return jax.lax.while_loop(lambda x: x[1].any(), with_next, (first, (times <= time) & (times < jnp.inf)))[
        0
    ]


def variables_at(
    network: Network, numbers: Mapping[str, Any], time: Any, read: Collection[str] | None = None
) -> dict[str, jax.Array]:
    """All but the carried variables, after the events up to and at `time`; or none, if none is `read`."""
    if read is not None and not any(variable_name(name) in read for name in network.variables):
        return {}
    starts, carried = starting_variables(network, numbers), carried_variables(network)
    return through_events(network, numbers, {k: v for k, v in starts.items() if k not in carried}, time)
