"""The moment equations as the solver sees them: with numbers, scales for errors, and limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from scipy.sparse.csgraph import connected_components

from proppa_jax.approximation.failures import Failure
from proppa_jax.approximation.matrices import looped_product, lyapunov_solver, small_inverse
from proppa_jax.approximation.system import MomentSystem
from proppa_jax.approximation.triggers import Crossing
from proppa_jax.network.expressions import TIME, evaluate

# An amount is followed to full relative accuracy down to this share of one unit. The unit is a molecule, or
# the least initial amount where amounts are not counts; or the largest amount so far, if that is less.
_SMALLEST_SHARE = 1e-9
# In moles. Species that start empty may be in other units than the rest, and so may be this much smaller.
_ONE_MOLECULE = 1e-24
# Up to this many entries, implicit steps use the whole Jacobian.
_MOST_DENSE = 120


@dataclass(frozen=True)
class MomentProblem:
    system: MomentSystem
    numbers: Mapping[str, Any]
    guarded: tuple[int, ...] = ()  # the species that fail the solve by going below zero or past a bound
    frozen: bool = False  # whether the laws read time as 0
    unit: Any = 1.0
    is_unscaled: Any = None  # whether each species, and all that reactions link it to, start at zero
    gaps: Any = None  # those of `Triggers`, if a solve is to halt when one changes sides

    def for_start(self, amounts: jax.Array) -> "MomentProblem":
        if not self.system.network.deterministic:
            return self
        sizes = jnp.abs(stop_gradient(amounts))
        is_changed = self.system.network.stoichiometry != 0
        _, families = connected_components(is_changed.T @ is_changed)
        is_unscaled = ~((families[:, None] == families) & (sizes > 0)).any(axis=1)
        return replace(self, unit=jnp.where(sizes > 0, sizes, 1.0).min(initial=1.0), is_unscaled=is_unscaled)

    def probed(self, state: jax.Array, peak: jax.Array) -> jax.Array:
        """With a fresh perturbation, for a change that may stir the derivatives even if the state rests."""
        if self.system.closure != "ode":
            return state
        mean = state[: len(self.system.names)]
        return self.system.pack(mean, None, self.system.probe(jnp.abs(mean) + self._floor(peak)))

    def at_outset(self, state: jax.Array) -> "MomentProblem":
        """With the time held at 0, before any event."""
        return replace(self, numbers=self.system.values_at_start(self.numbers, state), frozen=True)

    def slope(self, time: Any, state: jax.Array) -> jax.Array:
        return self.system.slope(self.numbers, 0.0 if self.frozen else time, state)

    def size(self, state: jax.Array) -> jax.Array:
        system = self.system
        is_finite = jnp.isfinite(state[: system.n_moments]).all()
        amounts = jnp.abs(state[: len(system.names)])
        # An entry that no reaction changes, such as an enzyme, says nothing of the others' scale.
        if system.network.deterministic:
            amounts = jnp.where(system.changes.any(axis=0), amounts, 0.0)
        return jnp.where(is_finite, amounts.max(), jnp.inf)

    def scale(self, magnitude: jax.Array, peak: jax.Array, stretch: Any = 1.0) -> jax.Array:
        system = self.system
        mean, covariance, perturbations = system.unpack(magnitude)
        # An amount that leaves zero at a switch is judged by what its new rate would have made by now.
        floor = self._floor(peak, mean * stretch)
        if covariance is None:
            # The perturbation starts as large as the mean, and needs fewer digits.
            return system.pack(mean + floor, None, 10 * (perturbations + (mean + floor)[:, None]))
        sd = jnp.sqrt(self._variances(magnitude) + 1e-6 * mean + floor)
        # The transition matrix has the modes of the covariance, so steps that suit one suit the other.
        return system.pack(mean + floor, sd[:, None] * sd, jnp.full_like(perturbations, jnp.inf))

    def fault(self, time: Any, state: jax.Array, peak: jax.Array) -> jax.Array:
        system, fault = self.system, jnp.int32(0)
        mean, rounding = state[: len(system.names)], _rounding(peak)
        if system.closure != "ode" and not system.restarted:
            negative = self._variances(state) < -(rounding + 1e-6 * jnp.abs(mean))
            fault = jnp.where(negative.any(), Failure.NEGATIVE_VARIANCE, fault)
        if system.closure != "ode" and not self.frozen and system.signed_laws:
            amounts = system.means(jnp.maximum(mean, jnp.minimum(system.ranges[0], 0.0)))
            values = {**stop_gradient(dict(self.numbers)), **amounts, TIME: time}
            rates = jnp.array([evaluate(law, values) for law in system.signed_laws], float)
            fault = jnp.where((rates < -rounding).any(), Failure.NEGATIVE_PROPENSITY, fault)
        if self.guarded:
            is_guarded = np.isin(np.arange(len(mean)), self.guarded)
            if system.network.bounds:
                fault = jnp.where((self._outside(mean, peak) & is_guarded).any(), Failure.PAST_BOUND, fault)
            fault = jnp.where(((mean < -rounding) & is_guarded).any(), Failure.NEGATIVE_AMOUNT, fault)
        return fault

    def is_pushed_out(self, before: jax.Array, after: jax.Array, peak: jax.Array) -> Any:
        """Whether an event took a mean out of its range, which only the plain rate equations allow."""
        if self.system.closure == "ode" and not self.guarded:
            return False
        return (self._outside(after, peak) & ~self._outside(before, peak)).any()

    def longest_step(self, time: Any, state: jax.Array, step: jax.Array) -> jax.Array:
        switches = self.system.switches
        if self.frozen or not switches.has_pulses:
            return step
        return switches.longest_step({**self.numbers, **self.system.means(state)}, time, step)

    def crossing(self, step: jax.Array, start: tuple, end: tuple) -> Crossing | None:
        if self.gaps is None or not len(self.gaps):
            return None
        return self.system.triggers.crossing(self, step, start, end)

    def linearised(self, time: Any, state: jax.Array, step: jax.Array) -> tuple[Callable, jax.Array]:
        system = self.system
        numbers, time = stop_gradient(dict(self.numbers)), 0.0 if self.frozen else time
        if system.closure != "ode" and len(state) <= _MOST_DENSE:
            jacobian = jax.jacfwd(lambda moments: system.slope(numbers, time, moments))(state)
            return self._inverse(jacobian, step), _bound(jacobian)
        # Each block is solved alone. Newton's iteration makes up for the weak links between them.
        _, jacobian = system.linear_parts(numbers, time, state)
        solve = self._inverse(jacobian, step)
        if system.closure != "ode":
            solve_covariance = lyapunov_solver(jnp.eye(len(jacobian)) / 2 - step * jacobian)

        def correct(residual: jax.Array) -> jax.Array:
            mean, covariance, perturbations = system.unpack(residual)
            covariance = None if covariance is None else solve_covariance(covariance)
            return system.pack(solve(mean), covariance, jax.vmap(solve, 1, 1)(perturbations))

        return correct, _bound(jacobian)

    def _floor(self, peak: jax.Array, own: Any = 0.0) -> jax.Array:
        floor = _SMALLEST_SHARE * jnp.clip(peak, 1e-100, self.unit)
        if self.is_unscaled is None:
            return floor
        is_unscaled = jnp.pad(self.is_unscaled, (0, len(self.system.names) - len(self.is_unscaled)))
        least = _SMALLEST_SHARE * (own + _ONE_MOLECULE * self.unit)
        return jnp.where(is_unscaled, jnp.minimum(floor, least), floor)

    def _outside(self, mean: jax.Array, peak: jax.Array) -> jax.Array:
        lower, upper = self.system.ranges
        return (mean < lower * (1 - 1e-6) - _rounding(peak)) | (mean > upper * (1 + 1e-6) + _rounding(peak))

    def _inverse(self, jacobian: jax.Array, step: jax.Array) -> Callable[[jax.Array], jax.Array]:
        matrix = jnp.eye(len(jacobian)) - step * jacobian
        if self.system.is_small:
            inverse = small_inverse(matrix)
            return lambda vector: looped_product(inverse, vector)
        factors = jax.scipy.linalg.lu_factor(matrix)
        return lambda vector: jax.scipy.linalg.lu_solve(factors, vector)

    def _variances(self, state: jax.Array) -> jax.Array:
        rows, columns = self.system.triangle
        return state[len(self.system.names) + np.flatnonzero(rows == columns)]


def _rounding(peak: jax.Array) -> jax.Array:
    return 1e-6 * jnp.minimum(peak, 1.0) + 1e-12 * peak


def _bound(jacobian: jax.Array) -> jax.Array:
    """The root of the summed squares of the eigenvalues, or more, whatever the units of the entries."""
    return jnp.sqrt(jnp.abs(jacobian * jacobian.T).sum())
