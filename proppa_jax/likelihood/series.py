"""What the likelihoods on moment equations share: each series' numbers, start and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.approximation.failures import Failure, failure_reasons
from proppa_jax.approximation.solver import Accuracy
from proppa_jax.approximation.starts import initial_moments
from proppa_jax.errors import ProppaError
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

RTOL, MAX_STEPS = 1e-6, 10_000
IMPOSSIBLE = len(Failure)


class Series(NamedTuple):
    numbers: dict[str, Any]
    mean: jax.Array  # of the initial counts
    variance: jax.Array


@dataclass(frozen=True, eq=False)
class Traced(Observations):
    """Data whose arrays are arguments of compiled code. Snapshots bring their `distinct_times` along."""

    distinct: Any = None


def likelihood_failures(accuracy: Accuracy) -> tuple[str, ...]:
    return (*failure_reasons(accuracy.max_steps), "found the data impossible")


def each_series(
    network: Network, data: Observations, params: Params, function: Callable[..., Any], *arrays: Any
) -> Any:
    """Stacks `function(series, *slices)`, where the slices are that series' parts of `arrays`."""

    def one(parts: tuple) -> Any:
        constants, starts, *slices = parts
        numbers = network.resolve({**params, **constants})
        return function(Series(numbers, *initial_moments(network, numbers, starts)), *slices)

    parts = (dict(data.constants), data.starts, *arrays)
    # In turn, no series waits for another's steps. An accelerator would rather have them side by side.
    return jax.lax.map(one, parts) if jax.default_backend() == "cpu" else jax.vmap(one)(parts)


def real_rows(data: Observations) -> np.ndarray:
    """Which of (series, row) are not padding."""
    return np.arange(data.times.shape[1]) < data.n_rows[:, None]


def cells_of(data: Observations, values: Any) -> jax.Array:
    if values is not None and jnp.shape(values) != data.values.shape:
        raise ProppaError(
            f"The values must have the data's shape, {data.values.shape} for (series, row, column); "
            f"found {jnp.shape(values)}."
        )
    return jnp.where(real_rows(data)[..., None], data.values if values is None else values, jnp.nan)


def distinct_times(data: Observations) -> tuple[np.ndarray, np.ndarray]:
    """Each series' distinct times, padded with its last, and the place among them of each row."""
    if isinstance(data, Traced):
        return data.distinct
    distinct, places = zip(*(np.unique(times, return_inverse=True) for times in data.times), strict=True)
    width = max(map(len, distinct))
    return np.array([np.pad(times, (0, width - len(times)), "edge") for times in distinct]), np.array(places)


def scored(data: Observations, pointwise: jax.Array, failure: jax.Array) -> Score:
    """Gives -inf to what failed, 0 to padding, and a code to data that have no density."""
    rows = pointwise.reshape(len(failure), -1)
    rows = jnp.where((failure[:, None] == 0) & jnp.isfinite(rows), rows, -jnp.inf)
    if pointwise.ndim == 2:
        rows = jnp.where(real_rows(data), rows, 0.0)
    impossible = (failure == 0) & jnp.isinf(rows).any(axis=1)
    return Score(rows.reshape(pointwise.shape), jnp.where(impossible, IMPOSSIBLE, failure))
