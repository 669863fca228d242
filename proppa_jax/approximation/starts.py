"""The moments at time 0: those of the initial counts, or those that they settle to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from proppa_jax.approximation.failures import Failure
from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.solver import Accuracy, Progress, advance, begin
from proppa_jax.approximation.stops import wound
from proppa_jax.approximation.system import MomentSystem, system_for
from proppa_jax.errors import ProppaError
from proppa_jax.network import timeline
from proppa_jax.network.expressions import Expr, evaluate
from proppa_jax.network.network import Network, Random
from proppa_jax.network.priors import distribution

# Each round of settling runs this many times as long as all before it.
_GROWTH, _MOST_ROUNDS = 4.0, 40


def initial_moments(network: Network, numbers: Mapping[str, Any], starts: Any = None) -> tuple[Any, Any]:
    """The mean and variance of each initial count. `starts` replaces those where it is not NaN."""
    moments = []
    for species in network.species:
        initial = network.initial[species]
        if isinstance(initial, Random):
            initial = distribution(initial.family, *(evaluate(each, numbers) for each in initial.arguments))
        try:
            is_fixed = isinstance(initial, Expr)
            moments.append(
                (evaluate(initial, numbers), 0.0) if is_fixed else (initial.mean, initial.variance)
            )
        except NotImplementedError:
            raise ProppaError(
                f"The initial count of {species} needs a mean and a variance, and its distribution, "
                f"{type(initial).__name__}, gives none. Make the count a parameter with that prior."
            ) from None
    mean, variance = (jnp.array([each[order] for each in moments], float) for order in range(2))
    if starts is None:
        return mean, variance
    return jnp.where(jnp.isnan(starts), mean, starts), jnp.where(jnp.isnan(starts), variance, 0.0)


def start(problem: MomentProblem, mean: jax.Array, variance: jax.Array, accuracy: Accuracy) -> Progress:
    """The solver at time 0, for independent initial counts with these moments. No event has fired yet."""
    system, network = problem.system, problem.system.network
    may_be_negative = bool(network.deterministic) & ~np.isin(np.arange(len(mean)), problem.guarded)
    valid = (((mean >= 0) | may_be_negative) & (variance >= 0) & jnp.isfinite(mean + variance)).all()
    if carried := timeline.carried_variables(network):
        variables = timeline.starting_variables(network, problem.numbers)
        mean = jnp.concatenate([mean, jnp.array([variables[name] for name in carried])])
        variance = jnp.pad(variance, (0, len(carried)))
    failure = jnp.where(valid, _propensity_fault(problem, mean), Failure.BAD_START)
    covariance = jnp.diag(variance)
    if network.stationary:
        network.require_rest_without_events("use 'ssa' with a burn_in")
        resting = replace(problem, system=system_for(network, system.closure))
        settled = settle(
            resting, begin(resting, _packed(resting.system, mean, covariance)).failing(failure), accuracy
        )
        mean, covariance, _ = resting.system.unpack(settled.state)
        failure = jnp.where((failure == 0) & (settled.failure > 0), Failure.UNSETTLED, failure)
    return wound(problem, begin(problem, _packed(system, mean, covariance)).failing(failure))


def settle(problem: MomentProblem, progress: Progress, accuracy: Accuracy, watched: Any = True) -> Progress:
    """Solve over ever longer spans, with the laws' time held at 0, until the `watched` entries stop moving.

    Unlike a root finder, this finds the state that the start leads to, and needs no regular Jacobian.
    """
    problem = problem.at_outset(progress.state)
    system, numbers = problem.system, stop_gradient(dict(problem.numbers))

    def fastest_rate(at: Progress) -> jax.Array:
        return jnp.abs(jnp.diag(system.linear_parts(numbers, 0.0, stop_gradient(at.state))[1])).max()

    def another_round(carry: tuple) -> tuple:
        before, until, n_rounds, _ = carry
        after = advance(problem, before, until, accuracy, always_implicit=True)
        old, new = stop_gradient((before.state, after.state))
        moved = jnp.where(watched, jnp.abs(new - old) / problem.scale(jnp.abs(new), after.peak), 0.0).max()
        # A slow mode can hide behind the fast ones' plateau, so only motion within rounding counts as rest.
        rounding = jnp.clip(1e-15 * fastest_rate(after) * until, 1e-12, 1e-6)
        at_rest = (moved <= rounding) & (n_rounds > 0)
        after = after.failing(jnp.where(~at_rest & (n_rounds >= _MOST_ROUNDS), Failure.UNSETTLED, 0))
        return after, until * _GROWTH, n_rounds + 1, at_rest

    rate = fastest_rate(progress)
    first = (progress, 1 / jnp.where(rate > 0, rate, 1.0), 0, False)
    return jax.lax.while_loop(lambda x: ~x[3] & (x[0].failure == 0), another_round, first)[0]


def _packed(system: MomentSystem, mean: jax.Array, covariance: Any) -> jax.Array:
    """Tallies start at zero."""
    n, padding = len(system.names), (0, len(system.names) - len(mean))
    mean = jnp.pad(mean, padding)
    if system.closure != "ode":
        return system.pack(mean, jnp.pad(covariance, padding), jnp.eye(n))
    return system.pack(mean, None, system.probe(mean))


def _propensity_fault(problem: MomentProblem, mean: jax.Array) -> Any:
    """A negative rate is a flux backwards in the rate equations, but has no meaning as noise."""
    network = problem.system.network
    if problem.system.closure == "ode" or not network.reactions:
        return 0
    counts, plain = stop_gradient(jnp.round(mean)), system_for(network, "ode")
    state = _packed(plain, jnp.where(np.arange(len(mean)) < len(network.species), counts, mean), None)
    numbers, state = stop_gradient((plain.values_at_start(problem.numbers, state), state))
    rates, counts = plain.linear_parts(numbers, 0.0, state)[0], counts[: len(network.species)]
    needed = np.array(
        [[each.reactants.get(name, 0) for name in network.species] for each in network.reactions]
    )
    return jnp.where(((rates < 0) & (counts >= needed).all(axis=1)).any(), Failure.NEGATIVE_PROPENSITY, 0)
