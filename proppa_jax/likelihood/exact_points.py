"""The parameter values that a compiled state space serves. Points are arrays of one length, by name."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.network.network import Network
from proppa_jax.network.priors import bounds

Points = dict[str, np.ndarray]


def quartiles(network: Network) -> Points:
    """Three points: the middle of each prior, then a lower and a higher value."""
    return {name: _quartiles(prior) for name, prior in network.priors.items()}


def as_points(network: Network, given: Mapping[str, Any], defaults: Points) -> Points:
    """Checked and flattened. An uncertain parameter that is not given takes its first default."""
    for name in given.keys() - set(network.numbers):
        raise ProppaError(f"The model has no number {name!r}. {suggestion(str(name), network.numbers)}")
    values = {**{name: default[0] for name, default in defaults.items()}, **given}
    try:
        arrays = np.broadcast_arrays(*(np.asarray(value, float) for value in values.values()))
    except (TypeError, ValueError):
        raise ProppaError("Points are concrete numbers, or arrays of one shape, for each name.") from None
    if not all(array.size and np.isfinite(array).all() for array in arrays):
        raise ProppaError("Points need one or more finite values for each name.")
    return {name: array.ravel() for name, array in zip(values, arrays, strict=True)}


def count(points: Points) -> int:
    return max(map(len, points.values()), default=1)


def chosen(points: Points, indices: Any) -> Points:
    return {name: values[indices] for name, values in points.items()}


def extremes(points: Points) -> Points:
    """The first point, and those where a value is least or greatest."""
    ends = (int(end(values)) for values in points.values() for end in (np.argmin, np.argmax))
    return chosen(points, sorted({0, *ends}))


def numbers_at(network: Network, groups: list[Points], constants: Mapping[str, float]) -> Points:
    """Every number of the model at the points of all the groups, under a series' own constants."""
    resolved = [(network.resolve({**points, **constants}, np), count(points)) for points in groups]
    return {
        name: np.concatenate([np.broadcast_to(np.asarray(values[name], float), n) for values, n in resolved])
        for name in network.numbers
    }


def _quartiles(prior: Distribution) -> np.ndarray:
    try:
        values = np.asarray(prior.icdf(np.array([0.5, 0.25, 0.75])), float)
    except (NotImplementedError, ImportError):
        try:
            values = float(prior.mean) + np.sqrt(float(prior.variance)) * np.array([0, -0.7, 0.7])
        except NotImplementedError:
            values = np.full(3, np.nan)
    if not np.isfinite(values).all():
        values = np.quantile(np.asarray(prior.sample(jax.random.key(0), (64,)), float), [0.5, 0.25, 0.75])
    return np.clip(np.round(values) if prior.is_discrete else values, *bounds(prior))
