"""Timed events on whole-number states: where they land, and the states that they bring within reach."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.errors import ProppaError
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.master_equation.states import (
    Box,
    Space,
    Useful,
    all_useful,
    at_rest,
    distinct,
    explore,
    refuse_size,
    space_of,
)
from proppa_jax.network import timeline
from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in
from proppa_jax.network.network import Event, Network

Points = Mapping[str, np.ndarray]
# The level of a state that the process has left for good by the end of a span.
PASSED = 2**30


def check_network(network: Network, end: float) -> None:
    """Refuse what the master equation cannot follow from time 0 to `end`."""
    network.require_counts("exact")
    network.require_timed_events("exact")
    network.require_inputs_until(end)
    for event in network.events:
        for name, value in event.assignments.items():
            read = names_in(network.expanded(value)) & set(network.entries)
            if read and (name not in network.species or read - set(network.species)):
                raise ProppaError(
                    f"The method 'exact' cannot honour '{event.label}', which sets '{name}' from "
                    f"{max(read, key=lambda each: (each not in network.species, each))}. Its states hold "
                    "only species: keep the value in one, or use 'ssa' to simulate and 'abc' to fit."
                )


def check_whole_events(network: Network) -> None:
    """A count that is rounded from a parameter would make a likelihood a staircase."""
    for event in moving_events(network).values():
        for name in sorted(landing_influences(network, event) & network.priors.keys()):
            if not network.priors[name].is_discrete:
                raise ProppaError(
                    f"'{event.label}' rounds the continuous parameter '{name}' to a count, which the exact "
                    "likelihood cannot follow. Keep the dose in a hidden species with a random start, as in "
                    f"D[Poisson({name})], and add that; or use method='lna' or method='abc'."
                )


def moving_events(network: Network) -> dict[int, Event]:
    """Those that set species, by their place."""
    return {p: x for p, x in enumerate(network.events) if x.assignments.keys() & set(network.species)}


def influences(network: Network, *expressions: Expr) -> set[str]:
    """Every name that the expressions depend on, also through the events that set what they read."""
    found = network.sources(*names_in(*map(network.expanded, expressions)))
    while True:
        more = set(found)
        for event in network.events:
            changes = timeline.changes(network, event)
            for name, change in zip(event.assignments, changes, strict=True):
                if name not in network.species and change in found:
                    times = [] if event.time is None else [event.time]
                    more |= network.sources(name, *names_in(changes[change], *times))
        if more == found:
            return found
        found = more


def landing_influences(network: Network, event: Event) -> set[str]:
    """The names that decide which counts an event gives."""
    found = influences(network, *(x for name, x in event.assignments.items() if name in network.species))
    return found | (time_influences(network, event) if TIME in found else set())


def time_influences(network: Network, event: Event) -> set[str]:
    return set() if event.time is None else network.sources(*names_in(event.time))


def landed(lattice: Lattice, event: Event, numbers: Mapping[str, Any], states: Any, xp: Any) -> Any:
    """The states after an event, with NaN for a count that is undefined, negative or past a bound."""
    network, values = lattice.network, lattice.values(numbers, states)
    changes, columns = timeline.changes(network, event), []
    for name in lattice.entries:
        counts = values[name]
        if name in changes:
            counts = xp.round(evaluate(changes[name], values, xp))
            lower, upper = network.bounds.get(name, (0, np.inf))
            counts = xp.where((counts >= lower) & (counts <= min(upper, 2.0**53)), xp.abs(counts), np.nan)
        columns.append(counts)
    return xp.stack(xp.broadcast_arrays(states[..., 0], *columns)[1:], axis=-1)


def with_variables(network: Network, points: Points) -> dict[str, np.ndarray]:
    """The points, repeated for each set of values that the variables take in turn."""
    if not network.variables:
        return dict(points)
    _, before, after = jax.device_get(_histories(network, dict(points)))
    n_turns = 2 * len(network.events)
    found = {name: np.repeat(values, n_turns) for name, values in points.items()}
    found |= {name: np.hstack([before[name], after[name]]).ravel() for name in before}
    return dict(zip(found, np.unique(np.array(list(found.values())), axis=1), strict=True))


class Reached(NamedTuple):
    space: Space
    levels: np.ndarray  # (state,): how few of the floating events can have fired by the end, or PASSED
    outside: np.ndarray  # (state, entry): where events land beyond the box


class Reach:
    """The events that set species, at some points. One whose time reads a `free` name floats: it may fire
    in any span, so each state has a level, which counts those that it took to get there."""

    def __init__(self, lattice: Lattice, points: Points, free: Collection[str] = ()) -> None:
        network = lattice.network
        self._lattice, self._events = lattice, moving_events(network)
        self._floating = [p for p, x in self._events.items() if time_influences(network, x) & set(free)]
        self._fixed: list[tuple[float, int]] = []
        if self._events:
            times, before, _ = jax.device_get(_histories(network, dict(points) or {"": np.zeros(1)}))
            self._fixed = sorted((times[0, p], p) for p in self._events if p not in self._floating)
            turns = {**before, TIME: np.where(np.isfinite(times), times, 0.0)}
            self._numbers = {
                place: {name: each[:, None] for name, each in points.items()}
                | {name: each[:, place, None] for name, each in turns.items()}
                for place in self._events
            }

    def within(self, since: float, until: float) -> tuple[int, ...]:
        """The events that can fire after `since` and by `until`: the fixed ones in order, then the others."""
        return (*(place for time, place in self._fixed if since < time <= until), *self._floating)

    def changed(self, events: Collection[int]) -> np.ndarray:
        """Whether these events set each entry."""
        names = {name for place in events for name in self._events[place].assignments}
        return np.array([name in names for name in self._lattice.entries], bool)

    def around(self, anchor: Box, events: Collection[int], *, lasting: bool = False) -> Box:
        """With the counts to which the events take it. Only those of the fixed ones are `lasting`."""
        for place in events:
            images = self._landings([place], np.array(anchor))
            if len(images) and not (lasting and place in self._floating):
                anchor = anchor.hull(Box(images.min(axis=0), images.max(axis=0)))
        return anchor

    def explore(
        self,
        probes: Points | None,
        starts: np.ndarray,
        levels: np.ndarray,
        events: Collection[int],
        box: Box,
        max_states: int,
        useful: Useful = all_useful,
    ) -> Reached:
        """As `explore`, with the `events` on the way. With no `probes` no time passes."""
        lattice, nothing = self._lattice, starts[:0]
        seen, outside = nothing, [nothing]
        if not events:
            space = (
                at_rest(lattice, distinct(starts))
                if probes is None
                else explore(lattice, probes, starts, box, max_states, useful)
            )
            return Reached(space, np.zeros(len(space), int), nothing)

        def inside(states: np.ndarray) -> np.ndarray:
            is_inside = ~box.beyond(states).any(axis=-1)
            outside.append(states[~is_inside])
            return states[is_inside]

        def closed(states: np.ndarray) -> np.ndarray:
            if probes is None or not len(states):
                return distinct(states)
            return explore(lattice, probes, states, box, max_states, useful).states

        starts, levels = (each[~box.beyond(starts).any(axis=-1)] for each in (starts, levels))
        layers = [starts[levels == level] for level in range(len(self._floating) + 1)]
        for fixed in (None, *(place for place in events if place not in self._floating)):
            stage = fresh = nothing
            for level, layer in enumerate(layers):
                seeds = layer if fixed is None else inside(self._landings([fixed], layer))
                found = closed(np.vstack([seeds, inside(self._landings(self._floating, fresh))]))
                layers[level] = fresh = found[at_rest(lattice, stage).locate(found) < 0]
                stage = np.vstack([stage, fresh])
            seen = distinct(np.vstack([seen, stage]))
            if len(seen) > max_states:
                refuse_size(f"more than {max_states:,} states")

        space = at_rest(lattice, seen) if probes is None else space_of(lattice, probes, seen, box, useful)
        levels = np.full(len(space), PASSED)
        for level, layer in enumerate(layers):
            levels[space.locate(layer)] = level
        return Reached(space, levels, distinct(np.vstack(outside)))

    def _landings(self, events: Collection[int], states: np.ndarray) -> np.ndarray:
        found = [np.zeros((0, states.shape[1]), np.int64)]
        for place in events if len(states) else ():
            after = landed(self._lattice, self._events[place], self._numbers[place], states * 1.0, np)
            found.append(distinct(after[~np.isnan(after).any(axis=-1)].astype(np.int64)))
        return np.vstack(found)


@functools.partial(jax.jit, static_argnums=0)
def _histories(network: Network, points: Points) -> tuple[jax.Array, dict, dict]:
    """With axes (point, event): its time, and the variables before and after it."""

    def history(numbers: Mapping[str, Any]) -> tuple:
        times = timeline.event_times(network, numbers)

        def fire(variables: dict, place: jax.Array) -> tuple:
            after = timeline.after_event(network, place, times[place], {**numbers, **variables})
            after = {name: after[name] for name in variables}
            return after, (variables, after)

        # An event that never fires comes last, so it changes nothing that another reads.
        order = jnp.argsort(times, stable=True)
        turns: Any = lax.scan(fire, timeline.starting_variables(network, numbers), order)[1]
        return times, *jax.tree.map(lambda each: each[jnp.argsort(order)], turns)

    return jax.vmap(history)(points)
