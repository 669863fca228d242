"""The moments of a network's `amounts`, some of which rules give, from those of its state."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from proppa_jax.network.network import Network
from proppa_jax.simulation.readings import amounts_at


def linearised_moments(
    network: Network, numbers: Mapping[str, Any], times: Any, mean: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By the delta method, which is exact for a linear rule. The first axis is the time."""
    n = len(network.species)
    if network.amounts == network.species:
        return mean[:, :n], covariance[:, :n, :n]
    amounts, slopes = map(np.array, _with_slopes(network, dict(numbers), times, mean))
    slopes[~np.isfinite(slopes)] = 0.0  # a root is steep at zero, where an amount has no spread
    amounts[np.isnan(mean).any(axis=1)] = np.nan
    is_known = np.isfinite(amounts)
    spread = slopes @ covariance @ slopes.swapaxes(1, 2)
    return amounts, np.where(is_known[:, :, None] & is_known[:, None, :], spread, np.nan)


def weighted_moments(
    network: Network, numbers: Mapping[str, Any], times: Any, states: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Exactly, from the probabilities (time, state) of states (state, species)."""
    means, covariances = [], []
    for time, row in zip(times, probabilities, strict=True):
        amounts = np.asarray(_of_states(network, dict(numbers), time, states.astype(float)))[row > 0]
        weights = row[row > 0] / row.sum()
        means.append(weights @ amounts)
        covariances.append((weights * (amounts - means[-1]).T) @ (amounts - means[-1]))
    return np.array(means), np.array(covariances)


@partial(jax.jit, static_argnums=0)
def _with_slopes(network: Network, numbers: dict[str, Any], times: Any, means: Any) -> tuple[Any, Any]:
    amounts = partial(amounts_at, network, numbers)
    return jax.vmap(amounts)(times, means), jax.vmap(jax.jacfwd(amounts, 1))(times, means)


@partial(jax.jit, static_argnums=0)
def _of_states(network: Network, numbers: dict[str, Any], time: Any, states: Any) -> jax.Array:
    return jax.vmap(lambda state: amounts_at(network, numbers, time, state))(states)
