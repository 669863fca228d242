"""Linear algebra for the solver and the filter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Each iteration takes the square root of the spread of the eigenvalues, so these cover 1e16.
_SIGN_ITERATIONS = 8


def small_inverse(matrix: jax.Array) -> jax.Array:
    """Gauss-Jordan elimination with row pivots, in operations that `as_one_kernel` can hold."""
    size = len(matrix)
    places = jnp.arange(size)

    def eliminate(column: jax.Array, table: jax.Array) -> jax.Array:
        entries = jax.lax.dynamic_index_in_dim(table, column, axis=1)
        best = jnp.argmax(jnp.where(places >= column, jnp.abs(entries[:, 0]), -1.0))
        pivot_row = table[best] / entries[best]
        table = jnp.where((places == best)[:, None], table[column], table)
        entries = jnp.where((places == best)[:, None], entries[column], entries)
        return jnp.where((places == column)[:, None], pivot_row, table - entries * pivot_row)

    return jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))[:, size:]


def small_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix or vector times a vector, which fuses with its neighbours where a `dot` would not."""
    return (left * right).sum(axis=-1)


def looped_product(left: Any, right: jax.Array) -> jax.Array:
    """`left @ right`, by operations that `as_one_kernel` can hold however many tangents ride along."""

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        column, row = pair
        return total + column.reshape(-1, *[1] * row.ndim) * row, None

    zero = jnp.zeros((len(left), *right.shape[1:]))
    return jax.lax.scan(add, zero, (left.T, right))[0] if right.size else zero


def lyapunov_solver(matrix: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Solves A X + X A' = R for X, where the eigenvalues of A have positive real parts.

    Newton's iteration for the matrix sign needs only inverses and products, so it runs on any device.
    """

    def towards_identity(current: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        inverse = jnp.linalg.inv(current)
        scale = jnp.sqrt(jnp.linalg.norm(inverse) / jnp.linalg.norm(current))
        return (scale * current + inverse / scale) / 2, (scale, inverse)

    _, history = jax.lax.scan(towards_identity, matrix, length=_SIGN_ITERATIONS)

    def follow(right: jax.Array, iteration: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        scale, inverse = iteration
        return (scale * right + inverse @ right @ inverse.T / scale) / 2, None

    return lambda right: jax.lax.scan(follow, right, history)[0] / 2
