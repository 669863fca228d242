"""Where the next parameters come from, once the prior has become too wide to be useful.

Moves are made in the unconstrained space, shaped like the population, so units do not matter.
A discrete parameter is always drawn afresh from its prior, which then cancels from every ratio.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.executors.maths import log_of_normal
from proppa_jax.formats.trees import storable
from proppa_jax.inference.space import Space
from proppa_jax.simulation.generator import scramble, seeded

N_CENTRES = 128
# The prior's share of the proposals bounds every importance weight.
_PRIOR_SHARE = 0.05
_BANDWIDTH = 0.55
# Where the log prior is this far below every centre's, no acceptance rate could make up for it.
_NEGLIGIBLE = 30.0


@storable
class Mixture(NamedTuple):
    """The prior, mixed with Student kernels (4 degrees of freedom) around members of a population."""

    centres: Any  # (centre, position)
    spread: Any  # the Cholesky factor of the population's covariance
    whitening: Any  # its inverse
    least_log_prior: Any  # among the centres

    def draw(self, space: Space, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        (kind, centre, u, v), noise = _randomness(seed, 4, len(self.spread))
        step = _times(self.spread, noise) * (_BANDWIDTH * lax.rsqrt(-log_of_normal(u * v) / 2))
        position = self.centres[(centre * len(self.centres)).astype(int)] + step
        fresh = space.draw(seed)
        moved = space.moved(fresh, position)
        plausible = space.log_prior(moved) + space.log_jacobian(position) > self.least_log_prior - _NEGLIGIBLE
        from_prior = kind < _PRIOR_SHARE
        return jnp.where(from_prior, fresh, moved), from_prior | (plausible & _is_inside(space, moved))

    def log_weight(self, space: Space, point: jax.Array) -> jax.Array:
        """The prior's density over this proposal's."""
        position, size = space.position(point), len(self.spread)
        own, centres = _times(self.whitening, position), self.whitening @ self.centres.T
        squares = sum(jnp.square(own[axis] - centres[axis]) for axis in range(size))
        kernels = (lax.rsqrt(1 + squares / (4 * _BANDWIDTH**2)) ** (4 + size)).mean()
        log_scale = math.lgamma(2 + size / 2) - size * math.log(2 * _BANDWIDTH * math.sqrt(math.pi))
        log_kernels = jnp.log((1 - _PRIOR_SHARE) * kernels) + log_scale - jnp.log(jnp.diag(self.spread)).sum()
        excess = log_kernels - space.log_prior(point) - space.log_jacobian(position)
        return -jnp.logaddexp(math.log(_PRIOR_SHARE), jnp.where(_is_inside(space, point), excess, -jnp.inf))


class Walk(NamedTuple):
    """A Gaussian Metropolis step, or now and then a fresh draw from the prior. One field is None."""

    spread: Any  # a factor of the step's covariance in the unconstrained space
    steps: Any  # a standard deviation in each parameter's own units

    def draw(self, space: Space, seed: jax.Array, old: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A new point, and whether the prior ratio accepts it. If not, it need not be simulated."""
        fresh = space.draw(seed)
        (kind, uniform), noise = _randomness(seed, 2, len(space.continuous))
        if self.steps is not None:
            new = fresh.at[space.continuous].set(old[space.continuous] + self.steps * noise)
            volumes: Any = 0.0
        else:
            position = space.position(old) + _times(self.spread, noise)
            new = space.moved(fresh, position)
            volumes = space.log_jacobian(position) - space.log_jacobian(space.position(old))
            volumes = jnp.where(_is_inside(space, new) & _is_inside(space, old), volumes, -jnp.inf)
        accepted = log_of_normal(uniform) < space.log_prior(new) - space.log_prior(old) + volumes
        return jnp.where(kind < _PRIOR_SHARE, fresh, new), (kind < _PRIOR_SHARE) | accepted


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


def _is_inside(space: Space, point: jax.Array) -> jax.Array:
    """All far positions round to the edge of the support, so only the prior may propose it."""
    position = space.position(point)
    further = position + jnp.sign(position)
    return (jnp.abs(space.position(space.moved(point, further)) - further) < 0.5).all()


def _randomness(seed: jax.Array, n_uniforms: int, n_normals: int) -> tuple[list[jax.Array], jax.Array]:
    """Uniforms and normals, apart from the streams that the prior draws use."""
    generator, uniforms = seeded(scramble(seed), 0), []
    for _ in range(n_uniforms + n_normals):
        uniform, generator = generator.uniform()
        uniforms.append(uniform)
    return uniforms[:n_uniforms], math.sqrt(2) * lax.erf_inv(2 * jnp.array(uniforms[n_uniforms:]) - 1)


def _times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Written out, this fuses with its neighbours; a matrix product would not."""
    return (matrix * vector).sum(axis=1)
