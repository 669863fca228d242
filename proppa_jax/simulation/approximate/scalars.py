"""Sums and extremes over a path's scalars, with no code for the terms that are known to be zero."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Sparse = Mapping[int, Any]  # the entries that may differ from zero, by their place


def total(terms: Iterable[Any]) -> jax.Array:
    return jnp.asarray(functools.reduce(operator.add, list(terms) or [0.0]), jnp.float64)


def any_of(conditions: Iterable[Any]) -> jax.Array:
    return jnp.asarray(functools.reduce(operator.or_, list(conditions) or [False]))


def largest(terms: Iterable[Any]) -> jax.Array:
    """At least zero. A NaN, such as the 0 / 0 of a quantity that nothing moves, is passed over."""
    return functools.reduce(lambda most, term: jnp.where(term > most, term, most), terms, jnp.float64(0))


def scaled(weight: Any, value: Any) -> Any:
    return value if isinstance(weight, int) and weight == 1 else weight * value


def dot(weights: Sparse, values: Sequence[Any] | Sparse) -> jax.Array:
    return total(scaled(weight, values[place]) for place, weight in weights.items())


def moved(
    amounts: Sequence[Any], changes: Sequence[Sparse], extents: Sequence[Any] | Sparse
) -> tuple[Any, ...]:
    """The amounts once each reaction has fired its extent. `changes` has a row for each amount."""
    return tuple(x + dot(row, extents) if row else x for x, row in zip(amounts, changes, strict=False))


def sparse_rows(matrix: np.ndarray) -> list[dict[int, int]]:
    return [{int(place): int(row[place]) for place in np.flatnonzero(row)} for row in matrix]


def not_below_zero(value: jax.Array) -> jax.Array:
    """Unlike `maximum`, this has the whole slope at zero, and turns NaN into zero."""
    return jnp.where(value >= 0, value, 0.0)
