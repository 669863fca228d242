"""A model's uncertain parameters as one vector, and the unconstrained space in which samplers move."""

from collections.abc import Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from proppa_jax.simulation.generator import seeded
from proppa_jax.simulation.uncertainty import draw


class Space(Protocol):
    """A `point` holds every parameter. A `position` holds the continuous ones, each mapped onto the line."""

    size: int
    continuous: np.ndarray  # their places in a point

    def named(self, point: jax.Array) -> dict[str, jax.Array]: ...

    def draw(self, seed: jax.Array) -> jax.Array:
        """A point from the prior."""

    def position(self, point: jax.Array) -> jax.Array: ...

    def moved(self, point: jax.Array, position: jax.Array) -> jax.Array:
        """The point with its continuous parameters at `position`."""

    def log_prior(self, point: jax.Array) -> jax.Array:
        """The density of the continuous parameters."""

    def log_jacobian(self, position: jax.Array) -> jax.Array:
        """What turns the density of a point into that of its position."""


class ParameterSpace:
    """The `Space` of independent scalar priors."""

    def __init__(self, priors: Mapping[str, Distribution]) -> None:
        self.names, self._priors, self.size = tuple(priors), tuple(priors.values()), len(priors)
        self.continuous = np.flatnonzero([not prior.is_discrete for prior in self._priors])
        self._moving = [self._priors[place] for place in self.continuous]

    def named(self, point: jax.Array) -> dict[str, jax.Array]:
        return dict(zip(self.names, point, strict=True))

    def draw(self, seed: jax.Array) -> jax.Array:
        return jnp.stack([draw(prior, seeded(seed, stream))[0] for stream, prior in enumerate(self._priors)])

    def position(self, point: jax.Array) -> jax.Array:
        pairs = zip(self._moving, point[self.continuous], strict=True)
        return jnp.array([biject_to(prior.support).inv(value) for prior, value in pairs])

    def moved(self, point: jax.Array, position: jax.Array) -> jax.Array:
        values = [biject_to(prior.support)(x) for prior, x in zip(self._moving, position, strict=True)]
        return point.at[self.continuous].set(jnp.array(values))

    def log_prior(self, point: jax.Array) -> jax.Array:
        total = jnp.zeros(())
        for prior, value in zip(self._moving, point[self.continuous], strict=True):
            total += jnp.where(prior.support(value), prior.log_prob(value), -jnp.inf)
        return total

    def log_jacobian(self, position: jax.Array) -> jax.Array:
        total = jnp.zeros(())
        for prior, x in zip(self._moving, position, strict=True):
            transform = biject_to(prior.support)
            total += transform.log_abs_det_jacobian(x, transform(x))
        return total
