"""Means and covariances at given times, as pure functions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.solver import Accuracy, Progress
from proppa_jax.approximation.starts import start
from proppa_jax.approximation.stops import proceed
from proppa_jax.approximation.system import MomentSystem, system_for
from proppa_jax.network.network import Network

PATH_ACCURACY = Accuracy(rtol=1e-8, max_steps=100_000)


class Moments(NamedTuple):
    """NaN from a failure on."""

    mean: jax.Array  # (time, entry)
    covariance: Any  # (time, entry, entry), or None from the rate equations
    failure: jax.Array
    reached: jax.Array  # the time at which the solve ended


def moment_path(
    problem: MomentProblem, mean: Any, variance: Any, times: Any, accuracy: Accuracy, *, recount: bool = False
) -> Moments:
    """From independent initial counts. Tallies run from time 0, or if `recount` from the time before."""
    system, problem = problem.system, problem.for_start(mean)
    if not system.names:
        return Moments(jnp.zeros((len(times), 0)), None, jnp.int32(0), jnp.zeros(()))

    def to_next(progress: Progress, time: jax.Array) -> tuple[Progress, jax.Array]:
        progress = proceed(problem, progress, time, accuracy)
        state = jnp.where(progress.failure == 0, progress.state, jnp.nan)
        return progress._replace(
            state=without_tallies(system, progress.state)
        ) if recount else progress, state

    def solve() -> tuple[Progress, jax.Array]:
        return jax.lax.scan(to_next, start(problem, mean, variance, accuracy), jnp.asarray(times, float))

    end, states = system.fused(solve)
    means, covariances, _ = jax.vmap(system.unpack)(states)
    return Moments(means, covariances, end.failure, end.time)


def rate_path(
    network: Network, numbers: Mapping[str, Any], amounts: Any, times: Any, accuracy: Accuracy = PATH_ACCURACY
) -> tuple[jax.Array, jax.Array]:
    """The rate equations' solution and its `Failure`. Derivatives are forward only.

    The axes are (time, entry): the species, the carried variables, and the firings since time 0 of each of
    `network.counted`.
    """
    problem = MomentProblem(system_for(network, "ode", counting=True), numbers)
    mean = jnp.asarray(amounts, float)
    path = moment_path(problem, mean, jnp.zeros_like(mean), times, accuracy)
    return path.mean, path.failure


def without_tallies(system: MomentSystem, state: jax.Array) -> jax.Array:
    """The state with every tally back at zero."""
    kept = np.arange(len(system.names)) < len(system.lasting)
    if kept.all():
        return state
    perturbations = np.repeat(kept, system.n_perturbations)
    return jnp.where(system.pack(kept, np.outer(kept, kept), perturbations, np), state, 0.0)
