"""Arithmetic on log probabilities whose derivatives stay finite at zero and near underflow."""

import jax
import jax.numpy as jnp
from jax import lax


def log(x: jax.Array) -> jax.Array:
    """Not a `custom_jvp`, whose rule JAX drops from a loop under `hessian`."""
    positive = jnp.where(x > 0, x, 1.0)
    # The second derivative of a plain log holds 1 / x**2, which overflows.
    size = lax.stop_gradient(positive)
    return jnp.where(x > 0, jnp.log(size) + jnp.log(positive / size), -jnp.inf)


def finite(x: jax.Array) -> jax.Array:
    """A constant to shift logs by: `x`, or 0 where that is infinite."""
    return lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0.0))


def log_sum(terms: jax.Array, axis: int = -1) -> jax.Array:
    peak = finite(terms.max(axis))
    return peak + log(jnp.exp(terms - jnp.expand_dims(peak, axis)).sum(axis))


def log_add(first: jax.Array, second: jax.Array) -> jax.Array:
    peak = finite(jnp.maximum(first, second))
    return peak + log(jnp.exp(first - peak) + jnp.exp(second - peak))


def log_sum_by(terms: jax.Array, groups: jax.Array, n_groups: int) -> jax.Array:
    """A sum for each group. Terms whose group is `n_groups` or more are left out."""
    peaks = finite(jax.ops.segment_max(lax.stop_gradient(terms), groups, n_groups))
    shifted = jnp.where(groups < n_groups, terms - peaks.at[groups].get(mode="clip"), -jnp.inf)
    return peaks + log(jax.ops.segment_sum(jnp.exp(shifted), groups, n_groups))


def divided(terms: jax.Array, total: jax.Array) -> jax.Array:
    """Terms over their total, where 0 / 0 is 0."""
    return terms - jnp.where(jnp.isfinite(total), total, 0.0)
