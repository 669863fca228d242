"""The probability of every state, from the master equation."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.errors import ProppaError
from proppa_jax.master_equation.laws import Law, stationary_law, transient_law
from proppa_jax.master_equation.states import MAX_STATES
from proppa_jax.network.network import Network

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
        (time), which bounds the error in the probability of any event.
    """
    network, grid = arguments.network_of(model), arguments.output_times(times)
    law = transient_law(network, grid, *_checked(network, params, tolerance, max_states))
    return _labelled(network, law, {"time": grid})


def stationary_distribution(
    model: Model,
    *,
    params: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
    max_states: int = MAX_STATES,
) -> "xr.Dataset":
    """The law that the initial state settles to: as `distribution`, with no time axis.

    Here `lost` is the probability at the truncation's edge, an estimate of the error and not a bound.
    """
    network = arguments.network_of(model)
    return _labelled(network, stationary_law(network, *_checked(network, params, tolerance, max_states)), {})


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


def _labelled(network: Network, law: Law, axes: dict[str, np.ndarray]) -> "xr.Dataset":
    import xarray as xr  # the pure functions do without it

    counts, places = np.unique(law.states, return_inverse=True)
    marginals = [
        [np.bincount(column, probabilities, len(counts)) for column in places.reshape(law.states.shape).T]
        for probabilities in np.atleast_2d(law.probabilities)
    ]
    return xr.Dataset(
        {
            "counts": (("state", "species"), law.states),
            "probability": ((*axes, "state"), law.probabilities),
            "marginal": ((*axes, "species", "count"), np.array(marginals if axes else marginals[0])),
            "lost": (tuple(axes), law.lost),
        },
        coords={**axes, "species": np.array(network.species, dtype=str), "count": counts},
    )
