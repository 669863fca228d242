"""The state that the rate equations settle to, its stability, and the LNA's covariance there."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from proppa_jax.approximation.failures import Failure
from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.solver import Accuracy, advance, begin
from proppa_jax.approximation.starts import initial_moments, settle
from proppa_jax.approximation.system import MomentSystem, system_for
from proppa_jax.network.network import Network

# An eigenvalue is zero if it is below this share of the largest.
_NEUTRAL = 1e-13
# A path that has not settled is sampled this many times, at uneven spacings, to tell why.
_N_LOOKS = 64


class Steady(NamedTuple):
    outcome: str  # "settles", "oscillates", "grows", or "fails" for the reason in `failure`
    failure: int
    mean: np.ndarray  # NaN unless it settles
    eigenvalues: np.ndarray  # in the directions that reactions move, with the slowest to decay first
    is_stable: bool
    covariance: np.ndarray  # NaN unless it is stable


def steady_state(network: Network, numbers: Mapping[str, Any], accuracy: Accuracy) -> Steady:
    n, basis = len(network.species), scipy.linalg.orth(network.stoichiometry.T.astype(float))
    mean, variance = map(np.asarray, initial_moments(network, numbers))
    nowhere = (np.full(n, np.nan), np.full(basis.shape[1], complex(np.nan)), False, np.full((n, n), np.nan))
    if not (np.isfinite(mean) & ((mean >= 0) | bool(network.deterministic))).all():
        return Steady("fails", Failure.BAD_START, *nowhere)
    system = system_for(network, "ode")
    failure, state, rates, jacobian, later = jax.device_get(_settled(system, accuracy, dict(numbers), mean))
    if failure:
        return Steady(_outcome(int(failure), mean, state, later), int(failure), *nowhere)
    reduced = basis.T @ jacobian @ basis
    eigenvalues = np.sort(np.linalg.eigvals(reduced).astype(complex))[::-1]
    is_stable = bool((eigenvalues.real < -_NEUTRAL * np.abs(eigenvalues).max(initial=0)).all())
    covariance = nowhere[-1]
    if is_stable and not network.deterministic and (rates >= -1e-9 * np.abs(rates).max(initial=0)).all():
        changes = network.stoichiometry @ basis
        own = (
            scipy.linalg.solve_continuous_lyapunov(reduced, -(changes.T * rates) @ changes)
            if basis.size
            else reduced
        )
        # Uncertain initial counts leave the conserved totals uncertain, and the steady state moves with them.
        shift = np.eye(n) - basis @ np.linalg.solve(reduced, basis.T @ jacobian)
        covariance = basis @ own @ basis.T + (shift * variance) @ shift.T
    return Steady("settles", 0, state, eigenvalues, is_stable, covariance)


@partial(jax.jit, static_argnums=(0, 1))
def _settled(system: MomentSystem, accuracy: Accuracy, numbers: dict[str, Any], mean: jax.Array) -> tuple:
    problem, n = MomentProblem(system, numbers, frozen=True).for_start(mean), len(mean)
    # With no perturbation, a start that lies on an unstable state stays there.
    end = settle(problem, begin(problem, jnp.pad(mean, (0, n))), accuracy)

    def look(progress: Any, share: Any) -> tuple[Any, jax.Array]:
        progress = advance(problem, progress, end.time * (1 + share), accuracy, always_implicit=True)
        return progress, progress.state[:n]

    resumed = end._replace(failure=jnp.where(end.failure == Failure.STEP_LIMIT, 0, 1).astype(jnp.int32))
    _, later = jax.lax.scan(look, resumed, np.linspace(0, 1, _N_LOOKS) ** 1.5 / 2)
    return end.failure, end.state[:n], *system.linear_parts(numbers, 0.0, end.state), later


def _outcome(failure: int, first: np.ndarray, last: np.ndarray, later: np.ndarray) -> str:
    if np.abs(last).max() > 1e6 * max(first.max(), 1.0) and failure != Failure.STEP_LIMIT:
        return "grows"
    moves = np.diff(later, axis=0)
    moves = np.sign(moves) * (np.abs(moves) > 1e-6 * np.abs(later).max(axis=0))
    if (((moves > 0).sum(axis=0) > 1) & ((moves < 0).sum(axis=0) > 1)).any():
        return "oscillates"
    return "grows" if failure == Failure.UNSETTLED or np.abs(later[-1]).max() > 1e30 else "fails"
