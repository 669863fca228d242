"""Means and covariances over time, their equations, and steady states."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.api.notices import tell_if_outside
from proppa_jax.approximation import steady
from proppa_jax.approximation.closures import CLOSURES
from proppa_jax.approximation.equations import Equations, closed_equations, open_equations
from proppa_jax.approximation.failures import Failure, failure_reasons
from proppa_jax.approximation.paths import PATH_ACCURACY, Moments, moment_path
from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.rules import linearised_moments, weighted_moments
from proppa_jax.approximation.solver import Accuracy
from proppa_jax.approximation.starts import initial_moments
from proppa_jax.approximation.system import MomentSystem, system_for
from proppa_jax.errors import ProppaError, notify, suggestion
from proppa_jax.network.expressions import TIME, Expr, names_in, symbol
from proppa_jax.network.network import Network, Random

if TYPE_CHECKING:
    import xarray as xr

METHODS = (*CLOSURES, "exact")
# An oscillation is known by using up the steps, so they are fewer than for a path.
_STEADY_ACCURACY = Accuracy(rtol=1e-8, max_steps=20_000)


def moments(
    model: Model, times: Any, *, params: Mapping[str, Any] | None = None, method: str = "lna", **options: Any
) -> "xr.Dataset":
    """The mean and covariance of the species at `times`, from time 0.

    Args:
        params: One value for each uncertain parameter that the dynamics read, and for any other named number.
        method: "ode" for the rate equations, "lna", the closures "normal" and "lognormal", or "exact".
        options: `rtol` and `max_steps`, or for "exact" those of the master equation.

    Returns:
        `mean` (time, species) and `covariance` (time, species, species_2), which is zero for "ode". From a
        failure on they are NaN, and the attribute `failure` says why.
    """
    import xarray as xr  # the pure functions do without it

    network, grid = arguments.network_of(model), arguments.output_times(times)
    method, given, failure = arguments.choice("moment method", method, METHODS), _one_set(network, params), ""
    require_method(network, method, grid[-1])
    with jax.enable_x64():
        if method == "exact":
            mean, covariance = _exact_moments(model, grid, given, options)
        else:
            accuracy, numbers = _accuracy(PATH_ACCURACY, options), _numbers(network, given)
            path = jax.device_get(_solve(system_for(network, method), accuracy, numbers, grid))
            mean, covariance = linearised_moments(
                network, numbers, grid, np.array(path.mean), _covariance(path)
            )
            failure = _report(network, grid, path, accuracy)
    return xr.Dataset(
        {"mean": (("time", "species"), mean), "covariance": (("time", "species", "species_2"), covariance)},
        coords={"time": grid, **_species_labels(network)},
        attrs={"method": method, "failure": failure},
    )


def equations(model: Model, method: str = "lna") -> Equations:
    """The differential equations that `moments` solves. Print them, or index them by moment for SymPy.

    Those of "exact" are for the raw moments, before any closure.
    """
    network, method = arguments.network_of(model), arguments.choice("moment method", method, METHODS)
    require_method(network, method, 0.0)
    return open_equations(network) if method == "exact" else closed_equations(network, method)


def steady_state(model: Model, *, params: Mapping[str, Any] | None = None, **options: Any) -> "xr.Dataset":
    """The state that the rate equations reach from the initial state. Options are `rtol` and `max_steps`.

    Returns:
        `mean` (species), `stable`, `eigenvalues` (mode), without those of conserved totals, and the LNA's
        stationary `covariance` (species, species_2). The attribute `outcome` is "settles", or else
        "oscillates", "grows" or "fails", and the values are then NaN.
    """
    import xarray as xr

    network, accuracy = arguments.network_of(model), _accuracy(_STEADY_ACCURACY, options)
    _require_constant(network)
    with jax.enable_x64():
        numbers = _numbers(network, _one_set(network, params))
        found = steady.steady_state(network, numbers, accuracy)
        [mean], [covariance] = linearised_moments(
            network, numbers, np.zeros(1), found.mean[None], found.covariance[None]
        )
    if found.outcome == "fails":
        notify(
            f"No steady state was found: the solve {failure_reasons(accuracy.max_steps)[found.failure - 1]}."
        )
    elif found.outcome != "settles":
        notify(f"No steady state is reached: the solution of the rate equations {found.outcome} without end.")
    elif np.isnan(found.covariance).any() and not network.deterministic:
        reason = "has a negative propensity" if found.is_stable else "does not attract every state near it"
        notify(f"The steady state {reason}, so it has no stationary covariance.")
    return xr.Dataset(
        {
            "mean": ("species", mean),
            "stable": found.is_stable,
            "eigenvalues": ("mode", found.eigenvalues),
            "covariance": (("species", "species_2"), covariance),
        },
        coords=_species_labels(network),
        attrs={"outcome": found.outcome},
    )


def require_method(network: Network, method: str, end: float) -> None:
    """Refuse a model that a likelihood or moment method cannot follow until `end`."""
    if method != "ode":
        network.require_counts(method)
        network.require_timed_events(method)
    network.require_inputs_until(end)


def _require_constant(network: Network) -> None:
    reasons = [f"has the event '{event.label}'" for event in network.events]
    if network.laws_read_time or TIME in network.sources(*network.amounts):
        reasons.append("changes with time")
    for reason in reasons:
        raise ProppaError(
            f"A steady state needs constant laws and no events, and this model {reason}. For where it ends "
            "up, call pj.moments with a late time. For its rest with the time held at 0, add "
            "'start(stationary);' and call pj.moments at time 0."
        )


def _exact_moments(
    model: Model, times: np.ndarray, given: dict[str, float], options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    from proppa_jax.api.distributions import distribution, exact_moments

    network = model.network
    if network.amounts == network.species:
        return exact_moments(network, times, given, **options)
    law = distribution(model, times, params=given, **options)
    states = law["counts"].sel(species=list(network.species)).values
    return weighted_moments(network, _numbers(network, given), times, states, law["probability"].values)


@partial(jax.jit, static_argnums=(0, 1))
def _solve(system: MomentSystem, accuracy: Accuracy, numbers: dict[str, Any], times: jax.Array) -> Moments:
    mean, variance = initial_moments(system.network, numbers)
    return moment_path(MomentProblem(system, numbers), mean, variance, times, accuracy)


def _one_set(network: Network, params: Any) -> dict[str, float]:
    values, _ = arguments.params_per_path(network, params, None)
    for name, value in values.items():
        if value.ndim:
            raise ProppaError(f"params['{name}'] must be one number here; found {value.size} of them.")
    return {name: float(value) for name, value in values.items()}


def _numbers(network: Network, given: Mapping[str, float]) -> dict[str, np.float64]:
    """Every number that the dynamics read, whichever were given, so that new values never recompile."""
    expressions = [network.expanded(reaction.law) for reaction in network.reactions]
    expressions += [network.expanded(symbol(name)) for name in network.amounts]
    expressions += map(symbol, network.variables)
    for event in network.events:
        expressions.append(network.expanded(event.condition) if event.time is None else event.time)
        expressions += map(network.expanded, event.assignments.values())
    for initial in network.initial.values():
        if isinstance(initial, Expr | Random):
            expressions += initial.arguments if isinstance(initial, Random) else [initial]
    read = names_in(*expressions) & set(network.numbers)
    sources = network.sources(*read, given=given)
    if missing := [name for name in network.priors if name in sources and name not in given]:
        raise ProppaError(
            f"Moments need a value for each uncertain parameter, and params lacks {', '.join(missing)}. "
            f"Give them, as in params={{'{missing[0]}': 0.5}}, or --set {missing[0]}=0.5."
        )
    with np.errstate(all="ignore"):
        numbers = network.resolve(given, np)
    return {name: np.float64(numbers[name]) for name in read}


def _accuracy(default: Accuracy, options: Mapping[str, Any]) -> Accuracy:
    for name in options.keys() - vars(default).keys():
        raise ProppaError(f"The moment equations have no option {name!r}. {suggestion(name, vars(default))}")
    return Accuracy(**{**vars(default), **options})


def _covariance(path: Moments) -> np.ndarray:
    identity = np.eye(path.mean.shape[1])
    if path.covariance is None:
        return np.abs(path.mean[:, :, None] * 0 * identity)
    # The solve has vouched that a variance below zero is rounding.
    return np.where(identity == 1, np.maximum(path.covariance, 0.0), path.covariance)


def _report(network: Network, times: np.ndarray, path: Moments, accuracy: Accuracy) -> str:
    """Gives notice of what went wrong, and returns the reason for a failure."""
    reason = failure_reasons(accuracy.max_steps)[path.failure - 1] if path.failure else ""
    if reason:
        advice = " The approximation does not hold here." if path.failure == Failure.NEGATIVE_VARIANCE else ""
        notify(
            f"At time {path.reached:.6g} the solve {reason}, so the moments are NaN from there on.{advice}"
        )
    tell_if_outside(network, times, np.asarray(path.mean)[:, : len(network.species)])
    return reason


def _species_labels(network: Network) -> dict[str, np.ndarray]:
    return dict.fromkeys(("species", "species_2"), np.array(network.amounts, dtype=str))
