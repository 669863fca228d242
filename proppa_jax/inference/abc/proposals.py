"""Where the next parameters come from, once the prior has become too wide to be useful.

Moves are Gaussian in the unconstrained space, shaped like the population, so units do not matter.
A discrete parameter is always drawn afresh from its prior, which then cancels from every ratio.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtri

from proppa_jax.inference.space import ParameterSpace
from proppa_jax.simulation.generator import scramble, seeded

N_CENTRES = 256
# The prior's share bounds every importance weight, and the wide kernel keeps the tails in reach.
_PRIOR_SHARE, _WIDE_SHARE = 0.05, 0.15
_NARROW_SHARE = 1 - _PRIOR_SHARE - _WIDE_SHARE
_NARROW, _WIDE = 0.6, 1.6


class Mixture(NamedTuple):
    """Kernels around members of a population, mixed with the prior."""

    centres: Any  # (centre, position)
    spread: Any  # the Cholesky factor of the population's covariance
    whitening: Any  # its inverse

    def draw(self, space: ParameterSpace, seed: jax.Array, lane: jax.Array) -> tuple[jax.Array, Any]:
        (kind, centre), noise = _randomness(seed, len(self.spread))
        width = jnp.where(kind < _WIDE_SHARE, _WIDE, _NARROW)
        position = self.centres[(centre * len(self.centres)).astype(int)] + width * _times(self.spread, noise)
        fresh = space.draw(seed)
        return jnp.where(kind > 1 - _PRIOR_SHARE, fresh, space.moved(fresh, position)), True

    def log_weight(self, space: ParameterSpace, point: jax.Array) -> jax.Array:
        """The prior's density over this proposal's."""
        position, size = space.position(point), len(self.spread)
        squares = jnp.square(self.whitening @ position - self.centres @ self.whitening.T).sum(axis=1)
        kernels = jnp.logaddexp(
            *(
                logsumexp(-squares / (2 * width**2)) + np.log(share / width**size)
                for share, width in ((_NARROW_SHARE, _NARROW), (_WIDE_SHARE, _WIDE))
            )
        )
        volume = jnp.log(jnp.diag(self.spread)).sum() + size * np.log(2 * np.pi) / 2 + np.log(len(self.centres))
        excess = kernels - volume - space.log_prior(point) - space.log_jacobian(position)
        # Only the prior proposes a point on the edge of its support, where the position is infinite.
        return -jnp.logaddexp(np.log(_PRIOR_SHARE), jnp.where(jnp.isnan(excess), -jnp.inf, excess))


class Walk(NamedTuple):
    """A Metropolis step from each lane's point. One that the prior ratio rejects is never simulated."""

    points: Any  # (lane, parameter)
    spread: Any  # a factor of the step's covariance, or else None
    steps: Any  # a standard deviation in each parameter's own units, or else None

    def draw(self, space: ParameterSpace, seed: jax.Array, lane: jax.Array) -> tuple[jax.Array, Any]:
        old, fresh = self.points[lane], space.draw(seed)
        (uniform, _), noise = _randomness(seed, len(space.continuous))
        if self.steps is not None:
            new = fresh.at[space.continuous].set(old[space.continuous] + self.steps * noise)
            volumes: Any = 0.0
        else:
            position = space.position(old) + _times(self.spread, noise)
            new = space.moved(fresh, position)
            volumes = space.log_jacobian(position) - space.log_jacobian(space.position(old))
        return new, jnp.log(uniform) < space.log_prior(new) - space.log_prior(old) + volumes


def spread_of(positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A Cholesky factor of the covariance, which has full rank however few the particles are."""
    weights = weights / weights.sum()
    centred = positions - weights @ positions
    scales = np.sqrt(weights @ centred**2)
    scales = np.where(scales > 0, scales, 1.0)
    correlation = (centred / scales).T @ (weights[:, None] * centred / scales)
    size = len(scales)
    shrinkage = np.clip((size * (weights @ weights)) ** 2, 1e-8, 1.0)
    return scales[:, None] * np.linalg.cholesky((1 - shrinkage) * correlation + shrinkage * np.eye(size))


def _randomness(seed: jax.Array, n_normals: int) -> tuple[jax.Array, jax.Array]:
    """Two uniforms and some normals, apart from the streams that the prior draws use."""
    generator, uniforms = seeded(scramble(seed), 0), []
    for _ in range(2 + n_normals):
        uniform, generator = generator.uniform()
        uniforms.append(uniform)
    return jnp.stack(uniforms[:2]), ndtri(jnp.array(uniforms[2:]))


def _times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Written out, this fuses with its neighbours; a matrix product would not."""
    return (matrix * vector).sum(axis=1)
