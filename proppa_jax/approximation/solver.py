"""An adaptive Runge-Kutta solver that turns implicit when the problem turns stiff.

The methods are diffrax's Tsit5 and Kvaerno5. The loops are written here because `diffeqsolve` cannot change
method along the way. They follow one another rather than sit in a `cond`, so that under `vmap` the implicit
one costs nothing until some lane needs it. Derivatives are forward only, at fixed steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Protocol

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from proppa_jax.approximation.failures import Failure
from proppa_jax.approximation.triggers import Crossing
from proppa_jax.errors import ProppaError

Slopes = tuple[jax.Array, ...]

_EXPLICIT, _IMPLICIT = diffrax.Tsit5.tableau, diffrax.Kvaerno5.tableau
_N_STAGES = 7
_DIAGONAL = float(_IMPLICIT.a_diagonal[-1])  # type: ignore[index]

# A step that accuracy limits covers less than this many lifetimes of the fastest mode.
_STIFF_STEP = 0.8
_STIFF_STREAK = 8
# With fewer explicit steps than this to go, the dearer implicit ones cannot pay.
_WORTH_SWITCHING = 40
_NEWTON_ITERATIONS, _NEWTON_TOLERANCE = 8, 0.03
# In place of a `Failure`: the solve has just crossed a threshold, and may go on once that is dealt with.
HALTED = -1


@dataclass(frozen=True)
class Accuracy:
    """The relative error allowed in each step, and the most steps from one output time to the next."""

    rtol: float
    max_steps: int

    def __post_init__(self) -> None:
        rtol, steps = self.rtol, self.max_steps
        if not isinstance(rtol, Real) or not 1e-13 <= rtol <= 0.1:
            raise ProppaError(f"rtol must be a number from 1e-13 to 0.1; found {rtol!r}.")
        if isinstance(steps, bool) or not isinstance(steps, Real) or not 1 <= steps < 2**31 or steps % 1:
            raise ProppaError(f"max_steps must be a whole number from 1 to 2**31 - 1; found {steps!r}.")
        object.__setattr__(self, "max_steps", int(steps))


class Problem(Protocol):
    def slope(self, time: Any, state: jax.Array) -> jax.Array: ...

    def size(self, state: jax.Array) -> jax.Array:
        """The largest amount in a state."""

    def scale(self, magnitude: jax.Array, peak: jax.Array, stretch: Any = 1.0) -> jax.Array:
        """What each entry's error is relative to.

        `peak` is the greatest `size` so far, and `stretch` the time so far, in steps of the present length.
        """

    def fault(self, time: Any, state: jax.Array, peak: jax.Array) -> jax.Array:
        """The `Failure` that a state amounts to."""

    def linearised(self, time: Any, state: jax.Array, step: jax.Array) -> tuple[Callable, jax.Array]:
        """A function near (I - step * Jacobian) ** -1, and a bound on the fastest rate."""

    def longest_step(self, time: Any, state: jax.Array, step: jax.Array) -> jax.Array:
        """`step`, or as much of it as cannot hide a pulse in time."""

    def crossing(self, step: jax.Array, start: tuple, end: tuple) -> Crossing | None:
        """For a step between two of (time, state, slope), or None where there are no thresholds."""


class Progress(NamedTuple):
    time: jax.Array
    state: jax.Array
    step: jax.Array  # the next to try
    peak: jax.Array
    stiff: jax.Array
    failure: jax.Array
    clock: Any = ()  # the caller's

    def failing(self, failure: Any) -> "Progress":
        """The first failure stands."""
        return self._replace(failure=jnp.where(self.failure == 0, failure, self.failure).astype(jnp.int32))


class _Loop(NamedTuple):
    at: Progress  # its time runs from the interval's start, which keeps short steps exact
    slope: jax.Array
    n_steps: jax.Array
    streak: jax.Array


class _Trial(NamedTuple):
    state: jax.Array
    slopes: Slopes
    weights: jax.Array  # of an error in each entry
    converged: Any
    fastest: jax.Array


def begin(problem: Problem, state: jax.Array) -> Progress:
    peak = problem.size(stop_gradient(state))
    return Progress(jnp.zeros(()), state, jnp.full((), jnp.inf, float), peak, jnp.array(False), jnp.int32(0))


def advance(
    problem: Problem, progress: Progress, until: Any, accuracy: Accuracy, *, always_implicit: bool = False
) -> Progress:
    """Go on to the time `until`. A solve that has failed stays where it is."""
    origin, span = progress.time, stop_gradient(until) - progress.time

    def weights_between(at: Progress, state: jax.Array) -> jax.Array:
        magnitude = stop_gradient(jnp.maximum(jnp.abs(at.state), jnp.abs(state)))
        peak, stretch = jnp.maximum(at.peak, problem.size(magnitude)), 1 + (origin + at.time) / at.step
        return 1 / (accuracy.rtol * problem.scale(magnitude, peak, stop_gradient(stretch)))

    def explicit(loop: _Loop, step: jax.Array) -> _Trial:
        def stage(base: jax.Array, time: jax.Array, *_: jax.Array) -> tuple[jax.Array, jax.Array, bool]:
            return base, problem.slope(origin + time, base), True

        state, slopes, _ = _stages(_EXPLICIT, stage, loop, step)
        weights, fixed = weights_between(loop.at, state), stop_gradient(slopes)
        # The last two stages share a time, so their difference probes the Jacobian (Hairer and Wanner).
        apart = step * _combined(_EXPLICIT.a_lower[-1] - np.append(_EXPLICIT.a_lower[-2], 0), fixed)
        fastest = _norm(fixed[-1] - fixed[-2], weights) / _norm(apart, weights)
        return _Trial(state, slopes, weights, True, fastest)

    def implicit(loop: _Loop, step: jax.Array) -> _Trial:
        at, reach = loop.at, _DIAGONAL * step
        correct, fastest = problem.linearised(origin + at.time, stop_gradient(at.state), reach)

        def stage(base: jax.Array, time: jax.Array, guess: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
            def newton(carry: tuple) -> tuple:
                slope, _, count = carry
                state = base + reach * slope
                change = correct(problem.slope(origin + time, state) - slope)
                size = reach * _norm(stop_gradient(change), weights_between(at, state))
                return slope + change, size, count + 1

            def unconverged(carry: tuple) -> jax.Array:
                # One more than the state may need, for its derivatives, which the test does not see.
                _, size, count = carry
                return (count < 2) | ((size > _NEWTON_TOLERANCE) & (count < _NEWTON_ITERATIONS))

            slope, size, _ = jax.lax.while_loop(unconverged, newton, (guess, jnp.zeros(()), 0))
            return base + reach * slope, slope, size <= _NEWTON_TOLERANCE

        state, slopes, converged = _stages(_IMPLICIT, stage, loop, step)
        return _Trial(state, slopes, weights_between(at, state), converged, fastest)

    def attempt(loop: _Loop, is_implicit: bool) -> _Loop:
        at = loop.at
        step = problem.longest_step(origin + at.time, at.state, jnp.minimum(at.step, span - at.time))
        last = step >= span - at.time
        trial = (implicit if is_implicit else explicit)(loop, step)
        estimate = _combined((_IMPLICIT if is_implicit else _EXPLICIT).b_error, stop_gradient(trial.slopes))
        error, size = step * _norm(estimate, trial.weights), problem.size(stop_gradient(trial.state))
        sound = trial.converged & jnp.isfinite(error + size)
        # The shortest step is taken whatever its error, to cross a jump in a law.
        shortest = jnp.maximum(2e-15 * at.time, 1e-40 * span)
        taken = sound & ((error <= 1) | (step <= shortest))
        factor = jnp.where(sound, jnp.clip(0.85 * error**-0.2, 0.1, 10.0), 0.2)
        proposed = jnp.maximum(step * factor, shortest)
        # A step that was cut short to meet the end says little about the next.
        proposed = jnp.where(
            last & (factor > 1) & (at.step < jnp.inf), jnp.maximum(proposed, at.step), proposed
        )
        time = jnp.where(last, span, at.time + step)
        ends = (origin + at.time, at.state, loop.slope), (origin + time, trial.state, trial.slopes[-1])
        if crossing := problem.crossing(step, *ends):
            share, finest = crossing.share, 1e-14 * (origin + at.time) + 1e-22 * span
            trial = trial._replace(state=trial.state + crossing.correction)
            overshoots = taken & (share < 1) & (step > 2 * finest)
            proposed = jnp.where(overshoots, jnp.maximum(share * step, finest), proposed)
            taken &= ~overshoots
        time = jnp.where(taken, time, at.time)
        looks_stiff = proposed * trial.fastest > _STIFF_STEP
        streak = jnp.where(looks_stiff, loop.streak + 1, jnp.maximum(loop.streak - 1, 0))
        streak = jnp.where(taken, streak, loop.streak)
        if is_implicit:
            stiff = (time < span) | looks_stiff
        else:
            stiff = (streak >= _STIFF_STREAK) & (span - time > _WORTH_SWITCHING * proposed)
        state = jnp.where(taken, trial.state, at.state)
        peak = jnp.where(taken, jnp.maximum(at.peak, size), at.peak)
        failure = jnp.where((loop.n_steps + 1 >= accuracy.max_steps) & (time < span), Failure.STEP_LIMIT, 0)
        failure = jnp.where(~sound & (step <= shortest), Failure.NOT_FINITE, failure)
        if crossing:
            failure = jnp.where(taken & crossing.crosses, HALTED, failure)
        fault = problem.fault(origin + time, stop_gradient(state), peak)
        failure = jnp.where(fault > 0, fault, failure).astype(jnp.int32)
        slope = jnp.where(taken, trial.slopes[-1], loop.slope)
        return _Loop(Progress(time, state, proposed, peak, stiff, failure), slope, loop.n_steps + 1, streak)

    def running(loop: _Loop) -> jax.Array:
        return (loop.at.time < span) & (loop.at.failure == 0)

    slope = problem.slope(origin, progress.state)
    undefined = (span > 0) & ~jnp.isfinite(problem.size(stop_gradient(slope)))
    at = progress.failing(jnp.where(undefined, Failure.NOT_FINITE, 0))._replace(time=jnp.zeros(()), clock=())
    loop = _Loop(at, slope, jnp.int32(0), jnp.int32(0))
    if not always_implicit:
        loop = jax.lax.while_loop(lambda x: running(x) & ~x.at.stiff, lambda x: attempt(x, False), loop)
    at = jax.lax.while_loop(running, lambda x: attempt(x, True), loop).at
    time = jnp.where(at.time < span, origin + at.time, stop_gradient(until))
    return at._replace(time=time, clock=progress.clock)


def _stages(tableau: Any, stage: Callable, loop: _Loop, step: jax.Array) -> tuple[jax.Array, Slopes, Any]:
    """Both methods end on their last stage. A loop over the stages compiles the equations once.

    Each slope joins the end of a queue. Written into a table, it would be recomputed for every row.
    """

    def next_stage(carry: tuple, coefficients: tuple) -> tuple[tuple, None]:
        (_, slopes, all_converged), (lower, predictor, offset) = carry, coefficients
        base = loop.at.state + step * _combined(lower, slopes)
        state, slope, converged = stage(base, loop.at.time + offset * step, _combined(predictor, slopes))
        return (state, (*slopes[1:], slope), all_converged & converged), None

    table = (_padded(tableau.a_lower), _padded(tableau.a_predictor or tableau.a_lower), tableau.c)
    first = (loop.at.state, (loop.slope,) * (_N_STAGES - 1), jnp.array(True))
    state, slopes, converged = jax.lax.scan(next_stage, first, table)[0]
    return state, (loop.slope, *slopes), converged


def _padded(rows: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.array([np.pad(row, (_N_STAGES - 1 - len(row), 0)) for row in rows], float)


def _combined(coefficients: Any, slopes: Slopes) -> Any:
    return sum(coefficients[stage] * slopes[stage] for stage in range(len(coefficients)))


def _norm(error: jax.Array, weights: jax.Array) -> jax.Array:
    """An entry with no weight, or a NaN one, is left out. `Problem.size` shows a state that is not finite."""
    return jnp.where(weights > 0, jnp.abs(error) * weights, 0.0).max()
