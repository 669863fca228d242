"""A solve that stops at each event, and wherever a law jumps or kinks in time.

The solver takes the instant of a stop as fixed. If the instant moves with the parameters, the state's
derivative gains the difference between the slopes on its two sides. That enters by a shift in time whose
value is zero, and whose derivative is the instant's.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax.lax import stop_gradient

from proppa_jax.approximation.failures import Failure
from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.solver import HALTED, Accuracy, Progress, advance
from proppa_jax.network import timeline
from proppa_jax.network.expressions import TIME, Expr, names_in


class Clock(NamedTuple):
    variables: dict[str, jax.Array]  # those that the state does not carry
    held: jax.Array  # the value of each of the laws' jumps
    times: jax.Array  # at which each event is next to fire, or infinity
    holds: jax.Array  # whether each event's condition held at the last look
    gaps: jax.Array  # of the conditions' comparisons at the last look


def wound(problem: MomentProblem, progress: Progress) -> Progress:
    """The solver at time 0 with its clock, before any event."""
    system, network = problem.system, problem.system.network
    if not system.has_stops:
        return progress
    values = system.values_at_start(problem.numbers, progress.state)
    times = timeline.event_times(network, problem.numbers)
    clock = Clock(
        {name: values[name] for name in system.scheduled},
        system.switches.held_at(values, 0.0),
        times,
        jnp.array([not event.fires_initially for event in network.events], bool),
        system.triggers.gaps({**values, TIME: 0.0}),
    )
    progress = progress._replace(clock=clock).failing(jnp.where(jnp.isnan(times).any(), Failure.BAD_EVENT, 0))
    return _looked(problem, progress, 0.0)


def proceed(problem: MomentProblem, progress: Progress, until: Any, accuracy: Accuracy) -> Progress:
    """Go on to the time `until`, and through the events at that time. `max_steps` holds for each leg."""
    system, network = problem.system, problem.system.network
    if not system.has_stops:
        return advance(problem, progress, until, accuracy)
    until = stop_gradient(jnp.asarray(until, float))
    n_known = len(network.events) + sum(len(table.times) for table in system.switches.tables)

    def next_event(at: Progress) -> jax.Array:
        return stop_gradient(at.clock.times.min(initial=jnp.inf))

    def leg(carry: tuple[Progress, Any]) -> tuple[Progress, Any]:
        at, n_legs = carry
        values, stop = _values(problem, at), jnp.maximum(jnp.minimum(next_event(at), until), at.time)
        # A break within rounding of the start counts as at the start.
        instant = system.switches.next_instant(values, at.time * (1 + 1e-14) + 1e-22 * stop, stop)
        # A condition is read at the stop, which must be past its switch however that is rounded.
        stop = jnp.minimum(stop, instant * (1 + 1e-13) if system.triggers.conditions else instant)
        at = _switched(problem, at, values, stop)
        at = advance(_present(problem, at), at, stop, accuracy)
        at = at._replace(failure=jnp.where(at.failure == HALTED, 0, at.failure))
        if system.triggers.conditions:
            at = _looked(problem, at, system.triggers.shift(_present(problem, at), at.time, at.state))
        if network.events:
            at = jax.lax.cond(
                (next_event(at) <= at.time) & (at.failure == 0), lambda: _fired(problem, at), lambda: at
            )
        return at.failing(jnp.where(n_legs - n_known > accuracy.max_steps, Failure.STEP_LIMIT, 0)), n_legs + 1

    def unfinished(carry: tuple[Progress, Any]) -> jax.Array:
        at = carry[0]
        return (at.failure == 0) & ((at.time < until) | (next_event(at) <= until))

    return jax.lax.while_loop(unfinished, leg, (progress, 0))[0]


def _present(problem: MomentProblem, at: Progress) -> MomentProblem:
    numbers = {**problem.numbers, **at.clock.variables, **problem.system.switches.named(at.clock.held)}
    return replace(problem, numbers=numbers, gaps=at.clock.gaps)


def _values(problem: MomentProblem, at: Progress) -> dict[str, Any]:
    return {**problem.numbers, **at.clock.variables, **problem.system.means(at.state)}


def _shifted(problem: MomentProblem, at: Progress, shift: jax.Array) -> Progress:
    slope = stop_gradient(_present(problem, at).slope(at.time, at.state))
    return at._replace(state=at.state + jnp.where(jnp.isfinite(slope), slope, 0.0) * shift)


def _holding(at: Progress, held: jax.Array) -> Progress:
    return at._replace(clock=at.clock._replace(held=held))


def _switched(problem: MomentProblem, at: Progress, values: dict[str, Any], stop: jax.Array) -> Progress:
    """With the laws' jumps as they stand until `stop`. They switch one at a time, each with its own shift."""
    switches = problem.system.switches
    held = jnp.where(stop > at.time, switches.held_inside(values, at.time, stop), at.clock.held)
    changed = held != at.clock.held
    at = at._replace(state=jnp.where(changed.any(), problem.probed(at.state, at.peak), at.state))
    if names_in(*switches.jumps) <= {TIME}:
        return _holding(at, held)
    shifts = switches.shifts(values, at.time, changed)

    def switch_next(carry: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        at, waiting = carry
        place = jnp.argmax(waiting)
        is_next = jnp.arange(len(held)) == place
        at = _holding(_shifted(problem, at, shifts[place]), jnp.where(is_next, held, at.clock.held))
        return _shifted(problem, at, -shifts[place]), waiting & ~is_next

    return jax.lax.while_loop(lambda carry: carry[1].any(), switch_next, (at, changed))[0]


def _looked(problem: MomentProblem, at: Progress, shift: Any) -> Progress:
    """With each event whose condition has just become true due at once."""
    triggers, clock = problem.system.triggers, at.clock
    if not triggers.conditions:
        return at
    values = {**_values(problem, at), TIME: at.time}
    gaps = triggers.gaps(values)
    fires = triggers.holding(gaps, clock.gaps) & ~clock.holds
    times = jnp.where(fires, at.time + shift, clock.times)
    return at._replace(clock=clock._replace(times=times, holds=triggers.holding(gaps, gaps), gaps=gaps))


def _fired(problem: MomentProblem, at: Progress) -> Progress:
    system, network = problem.system, problem.system.network
    place, time = timeline.next_event(at.clock.times, at.clock.times < jnp.inf)
    shift = time - stop_gradient(time)
    is_movable = any(event.time is None or names_in(event.time) for event in network.events)
    at = _shifted(problem, at, shift) if is_movable else at
    before, (mean, covariance, perturbations) = _values(problem, at), system.unpack(at.state)
    after = timeline.after_event(network, place, time, before)
    new_mean = jnp.array([after[name] for name in system.names], float)
    if covariance is not None:
        jacobian = _jacobian(problem, place, time, before, mean)
        covariance = system.product(jacobian, system.product(jacobian, covariance).T)
        perturbations = system.product(jacobian, perturbations)
    # A jump that the event itself moves, by a number that it reads, switches with the event.
    old, new = (system.switches.held_at(values, at.time) for values in (before, after))
    variables = {name: jnp.asarray(after[name], float) for name in system.scheduled}
    clock = at.clock._replace(
        variables=variables,
        held=jnp.where(old != new, new, at.clock.held),
        times=jnp.where(jnp.arange(len(network.events)) == place, jnp.inf, at.clock.times),
    )
    state = system.pack(new_mean, covariance, perturbations)
    size = problem.size(stop_gradient(state))
    is_bad = ~jnp.isfinite(size + sum(variables.values())) | problem.is_pushed_out(mean, new_mean, at.peak)
    peak = jnp.maximum(at.peak, size)
    at = at._replace(state=problem.probed(state, peak), clock=clock, peak=peak)
    at = _looked(problem, at.failing(jnp.where(is_bad, Failure.BAD_EVENT, 0)), shift)
    return _shifted(problem, at, -shift) if is_movable else at


def _jacobian(problem: MomentProblem, place: Any, time: Any, values: dict[str, Any], mean: Any) -> jax.Array:
    names = problem.system.names

    def unrounded(value: Expr) -> Expr:
        """`floor(X / 2)` is flat at nearly every X, but its spread is that of X / 2."""
        return value.replace(
            lambda x: isinstance(x, sympy.floor | sympy.ceiling) and bool(names_in(x) & set(names)),
            lambda x: x.args[0],
        )

    def assigned(mean: jax.Array) -> jax.Array:
        before = {**values, **dict(zip(names, mean, strict=True))}
        after = timeline.after_event(problem.system.network, place, time, before, unrounded)
        return jnp.array([after[name] for name in names], float)

    slopes = jax.vmap(lambda unit: jax.jvp(assigned, (mean,), (unit,))[1], out_axes=1)(np.eye(len(names)))
    # A root is steep at zero, where an amount has no spread.
    return jnp.where(jnp.isfinite(slopes), slopes, 0.0)
