"""A model's events, added to any step rule. They fall at their own times, whatever the output times are."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.network import timeline
from proppa_jax.network.expressions import TIME, evaluate, names_in
from proppa_jax.network.intervals import enclose
from proppa_jax.network.network import Network
from proppa_jax.simulation.rule import Ending, Numbers, Start, all_of, at_time, idle_budget
from proppa_jax.simulation.status import Status
from proppa_jax.simulation.windows import FIRST_SPAN, fit_window


class _Agenda(NamedTuple):
    process: Any
    now: jax.Array  # the last instant at which events were looked for
    times: tuple[jax.Array, ...]  # when each event is to fire, or infinity
    held: tuple[jax.Array, ...]  # whether each condition held at the last look
    # Conditions that read time stay as they are until `review`, unless the state changes.
    review: jax.Array
    span: jax.Array
    next_stop: jax.Array
    idle_left: jax.Array
    culprit: jax.Array


class Eventful:
    """A `when` needs a rule with a `clock`, whose every change of state is one step."""

    def __init__(self, network: Network, rule: Any) -> None:
        self._network, self._rule = network, rule
        self.is_continuous, self.is_differentiable = rule.is_continuous, rule.is_differentiable
        self._assignments = [timeline.changes(network, event) for event in network.events]
        self._conditions = {
            place: network.expanded(event.condition)
            for place, event in enumerate(network.events)
            if event.condition is not None
        }
        self._clocked = [condition for condition in self._conditions.values() if TIME in names_in(condition)]
        self.reads = rule.reads | names_in(
            *(value for assignments in self._assignments for value in assignments.values()),
            *self._conditions.values(),
            *(event.time for event in network.events if event.time is not None),
        )

    def begin(self, start: Start) -> _Agenda:
        process, never = self._rule.begin(start), jnp.float64(jnp.inf)
        values, runs = self._rule.values(process), ~self._rule.failed(process)
        times, culprit = [], jnp.int32(-1)
        for place, event in enumerate(self._network.events):
            time = never if event.time is None else jnp.asarray(evaluate(event.time, values), jnp.float64)
            times.append(jnp.where(runs & (time >= jnp.maximum(start.time, 0.0)), time, never))
            culprit = jnp.where(jnp.isnan(time), place, culprit)
        # A path that is resumed has had its start.
        is_fresh = runs & (start.time <= 0)
        held = tuple(~(is_fresh & self._network.events[place].fires_initially) for place in self._conditions)
        span, budget = jnp.float64(FIRST_SPAN), idle_budget(start.max_events)
        return self._looked(
            _Agenda(process, start.time, tuple(times), held, never, span, never, budget, culprit)
        )

    def step(self, state: _Agenda, until: jax.Array) -> _Agenda:
        stop = jnp.minimum(state.next_stop, until)

        def advance() -> _Agenda:
            now = self._rule.clock(state.process) if self._conditions else state.now
            return state._replace(process=self._rule.step(state.process, stop), now=now)

        has_arrived = (state.next_stop <= state.now) | self._rule.due(state.process, stop)
        if self._conditions:
            return self._looked(lax.cond(has_arrived, lambda: self._fired(state), advance))
        return lax.cond(has_arrived, lambda: self._looked(self._fired(state)), advance)

    def _fired(self, state: _Agenda) -> _Agenda:
        """Fire the first event that waits at the next stop, if there is one."""
        now = state.next_stop
        values = at_time(self.values(state), now)
        changes = {name: values[name] for assignments in self._assignments for name in assignments}
        times, culprit, is_free = [], state.culprit, jnp.asarray(True)
        for place, (time, assignments) in enumerate(zip(state.times, self._assignments, strict=True)):
            fires = is_free & (time <= now)
            is_free &= ~fires
            times.append(jnp.where(fires, jnp.inf, time))
            for name, expression in assignments.items():
                value = jnp.asarray(evaluate(expression, values), jnp.float64)
                value, is_valid = self._admitted(name, value, values[name])
                changes[name] = jnp.where(fires & is_valid, value, changes[name])
                culprit = jnp.where(fires & ~is_valid, place, culprit)
        return state._replace(
            process=self._rule.resume(state.process, now, changes),
            now=now,
            times=tuple(times),
            span=jnp.where(is_free, 2 * state.span, state.span),
            idle_left=state.idle_left - 1,
            culprit=culprit,
        )

    def _admitted(self, name: str, value: jax.Array, before: jax.Array) -> tuple[jax.Array, jax.Array]:
        if name not in self._network.species:
            return value, jnp.isfinite(value)
        count, (lower, upper) = jnp.round(value), self._network.bounds.get(name, (0, np.inf))
        if self.is_continuous:  # noise may have left the amount outside already
            is_inside = ((count >= lower) | (value >= before)) & ((count <= upper) | (value <= before))
            return value, jnp.isfinite(value) & is_inside
        return jnp.abs(count), jnp.isfinite(count) & (count >= lower) & (count <= upper)

    def _looked(self, state: _Agenda) -> _Agenda:
        """Put on the agenda each event whose condition has become true, and find the next stop."""
        values, times = at_time(self.values(state), state.now), list(state.times)
        held = tuple(jnp.asarray(evaluate(condition, values)) != 0 for condition in self._conditions.values())
        for place, before, after in zip(self._conditions, state.held, held, strict=True):
            times[place] = jnp.where(after & ~before, state.now, times[place])

        def judge(end: jax.Array) -> tuple[jax.Array, tuple]:
            span = (jnp.maximum(state.now, 0.0), jnp.maximum(end, 0.0))
            return all_of(jnp.equal(*enclose(condition, values, *span)) for condition in self._clocked), ()

        if self._clocked:
            window = fit_window(state.now, state.span, judge)
            state = state._replace(review=window.end, span=window.span)
        next_stop = functools.reduce(jnp.minimum, times, state.review)
        return state._replace(times=tuple(times), held=held, next_stop=next_stop)

    def due(self, state: _Agenda, until: jax.Array) -> jax.Array:
        return (self._rule.due(state.process, until) & (state.next_stop > until)) | self.failed(state)

    def failed(self, state: _Agenda) -> jax.Array:
        # A law may be undefined in a state that an event ends at once.
        is_stuck = self._rule.failed(state.process) & ~(state.next_stop <= state.now)
        return is_stuck | (state.culprit >= 0) | (state.idle_left < 0)

    def values(self, state: _Agenda) -> Numbers:
        return self._rule.values(state.process)

    def restart_tallies(self, state: _Agenda) -> _Agenda:
        return state._replace(process=self._rule.restart_tallies(state.process))

    def finish(self, state: _Agenda) -> Ending:
        ending = self._rule.finish(state.process)
        status = jnp.where(state.idle_left < 0, np.int32(Status.EVENT_BUDGET), ending.status)
        return ending._replace(status=status).unless(state.culprit, Status.BAD_EVENT)
