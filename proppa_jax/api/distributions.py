"""The probability of every state, from the master equation."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.errors import ProppaError
from proppa_jax.master_equation.lattice import on_host
from proppa_jax.master_equation.laws import Law, stationary_law, transient_law
from proppa_jax.master_equation.states import MAX_STATES
from proppa_jax.network.expressions import TIME, names_in, symbol, variable_name
from proppa_jax.network.network import Network
from proppa_jax.simulation.readings import amounts_at

if TYPE_CHECKING:
    import xarray as xr

TOLERANCE = 1e-10


def distribution(
    model: Model,
    times: Any,
    *,
    params: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
    max_states: int = MAX_STATES,
) -> "xr.Dataset":
    """The probability of each state at `times`.

    Args:
        params: One value for each uncertain parameter, and for any other named numbers.
        tolerance: The truncation grows until it loses no more probability than this.
        max_states: Beyond it, `SpaceTooLarge` is raised.

    Returns:
        `counts` (state, species), `probability` (time, state), `marginal` (time, species, count), and `lost`
        (time), which bounds the error in the probability of any event. A rule-defined species that reads the
        time, or a number that events change, is NaN in those; `amounts` (time, state, species) then has it.
    """
    network, grid = arguments.network_of(model), arguments.output_times(times)
    values, tolerance, max_states = _checked(network, params, tolerance, max_states)
    return _labelled(
        network, values, transient_law(network, grid, values, tolerance, max_states), {"time": grid}
    )


def stationary_distribution(
    model: Model,
    *,
    params: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
    max_states: int = MAX_STATES,
) -> "xr.Dataset":
    """The law that the initial state settles to: as `distribution`, with no time axis.

    The time is held at 0, and no event has fired.
    Here `lost` is the probability at the truncation's edge, an estimate of the error and not a bound.
    """
    network = arguments.network_of(model)
    values, tolerance, max_states = _checked(network, params, tolerance, max_states)
    return _labelled(
        replace(network, events=()), values, stationary_law(network, values, tolerance, max_states), {}
    )


def exact_moments(
    network: Network,
    times: np.ndarray,
    params: Mapping[str, Any] | None,
    *,
    tolerance: float = TOLERANCE,
    max_states: int = MAX_STATES,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean (time, species) and covariance (time, species, species)."""
    grid = arguments.output_times(times)
    states, probabilities, _ = transient_law(network, grid, *_checked(network, params, tolerance, max_states))
    weights = probabilities / probabilities.sum(axis=1, keepdims=True)
    means = weights @ states
    return means, np.stack(
        [(w * (states - mean).T) @ (states - mean) for w, mean in zip(weights, means, strict=True)]
    )


def _checked(
    network: Network, params: Any, tolerance: Any, max_states: Any
) -> tuple[dict[str, float], float, int]:
    values = {
        name: arguments.real_number(f"params['{name}']", value, -np.finfo(float).max, np.finfo(float).max)
        for name, value in arguments.known_params(network, params).items()
    }
    if missing := [name for name in network.priors if name not in values]:
        raise ProppaError(
            f"The master equation needs every uncertain parameter. Give params for {', '.join(missing)}."
        )
    return (
        values,
        arguments.real_number("tolerance", tolerance, 1e-12, 0.5),
        arguments.whole_number("max_states", max_states),
    )


def _with_rules(
    network: Network, params: Mapping[str, float], states: np.ndarray, times: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The amounts in each state, with NaN for any that varies in time; and if one does, all at each time."""
    unsteady = {TIME, *map(variable_name, network.variables)}
    varies = [bool(names_in(network.expanded(symbol(name))) & unsteady) for name in network.amounts]
    by_time = times is not None and any(varies)
    with on_host():
        of_state = jax.vmap(partial(amounts_at, network, network.resolve(params, np)), (None, 0))
        amounts = np.asarray(
            jax.jit(jax.vmap(of_state, (0, None)))(times if by_time else np.zeros(1), states * 1.0)
        )
    return (np.where(varies, np.nan, amounts[0]), amounts) if by_time else (amounts[0], None)


def _labelled(
    network: Network, params: Mapping[str, float], law: Law, axes: dict[str, np.ndarray]
) -> "xr.Dataset":
    import xarray as xr  # the pure functions do without it

    states, moving = law.states, {}
    if network.amounts != network.species:
        states, amounts = _with_rules(network, params, law.states, axes.get("time"))
        moving = {} if amounts is None else {"amounts": (("time", "state", "species"), amounts)}
    is_known = ~np.isnan(states)
    counts = np.unique(states[is_known])
    places = np.searchsorted(counts, states).clip(max=len(counts) - 1)
    marginals = [
        [
            np.bincount(column, probabilities * known, len(counts)) * (1 if known.any() else np.nan)
            for column, known in zip(places.T, is_known.T, strict=True)
        ]
        for probabilities in np.atleast_2d(law.probabilities)
    ]
    return xr.Dataset(
        {
            "counts": (("state", "species"), states),
            "probability": ((*axes, "state"), law.probabilities),
            "marginal": ((*axes, "species", "count"), np.array(marginals if axes else marginals[0])),
            "lost": (tuple(axes), law.lost),
            **moving,
        },
        coords={**axes, "species": np.array(network.amounts, dtype=str), "count": counts},
    )
