"""A joint draw of the states that a Gaussian filter passed through, from the last to the first."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.network.observations import Observations

# A direction with less than this share of the variance is a conserved one, seen through rounding.
_LEAST_SHARE = 1e-11


class Stop(NamedTuple):
    """The filter at one time, before and after its row. Tallies run from the row before."""

    predicted_mean: jax.Array
    predicted_covariance: jax.Array
    transition: jax.Array  # from the stop before
    mean: jax.Array
    covariance: jax.Array


def merged_stops(data: Observations, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each series' row times merged with `times`, the row at each or -1, and where `times` went."""
    row_times = data.times[:, :0] if data.snapshots else data.times
    n_rows, joined = row_times.shape[1], np.hstack([row_times, times])
    order = np.argsort(joined, axis=1, kind="stable")
    return np.sort(joined), np.where(order < n_rows, order, -1), np.argsort(order)[:, n_rows:]


def draw_backwards(key: jax.Array, stops: Stop, is_row: jax.Array, n_lasting: int) -> jax.Array:
    """With axes (stop, entry), and tallies that run from time 0. They follow `n_lasting` other entries."""

    def earlier(later: tuple, current: tuple) -> tuple[tuple, jax.Array]:
        (surprise, precision, transition), (stop, noise) = later, current
        link = stop.covariance @ transition.T
        scale = jnp.sqrt(jnp.abs(jnp.diag(stop.covariance)) + 1e-12 * (1 + jnp.abs(stop.mean)))
        root = _matrix_power(stop.covariance - link @ precision @ link.T, scale, 0.5)
        state = stop.mean + link @ (precision @ surprise) + scale * (root @ noise)
        scale = jnp.sqrt(jnp.abs(jnp.diag(stop.predicted_covariance)) + 1e-12 * (1 + jnp.abs(stop.mean)))
        precision = _matrix_power(stop.predicted_covariance, scale, -1.0) / jnp.outer(scale, scale)
        return (state - stop.predicted_mean, precision, stop.transition), state

    last = jax.tree.map(lambda x: jnp.zeros_like(x[0]), (stops.mean, stops.covariance, stops.transition))
    _, path = jax.lax.scan(earlier, last, (stops, jax.random.normal(key, stops.mean.shape)), reverse=True)
    closed = jnp.where(is_row[:, None] & (np.arange(path.shape[1]) >= n_lasting), path, 0.0)
    return path + jnp.cumsum(closed, axis=0) - closed


def _matrix_power(covariance: jax.Array, scale: jax.Array, exponent: float) -> jax.Array:
    """Of the covariance in units of `scale`, within the directions that vary."""
    shares, directions = jnp.linalg.eigh(covariance / jnp.outer(scale, scale))
    varies = shares > _LEAST_SHARE
    return (directions * jnp.where(varies, jnp.where(varies, shares, 1.0) ** exponent, 0.0)) @ directions.T
