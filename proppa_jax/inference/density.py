"""The posterior as one compiled function of an unconstrained position."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.inference.space import ParameterSpace
from proppa_jax.likelihood.joint import JointLikelihood


class Evaluation(NamedTuple):
    energy: Any  # minus the log density, infinite where that is zero
    gradient: Any
    pointwise: Any
    failure: Any


class Density:
    """Every parameter of the space must be continuous."""

    def __init__(self, space: ParameterSpace, likelihood: JointLikelihood, may_jump: bool = False) -> None:
        self.may_jump = may_jump  # as it does where the uncertain time of an event crosses a row
        self.space, self.likelihood, self.size = space, likelihood, space.size
        self._compiled = jax.jit(self.traced)
        self._points = jax.jit(jax.vmap(self._point))
        self._prior_positions = jax.jit(jax.vmap(lambda seed: space.position(space.draw(seed))))

    def traced(self, position: jax.Array, horizon: Any = np.inf, jacobian: Any = 1.0) -> Evaluation:
        """Rows after `horizon` are left out. With no `jacobian`, the density is that of the point."""

        def energy(position: jax.Array) -> tuple[jax.Array, Any]:
            point = self._point(position)
            score = self.likelihood.score(self.space.named(point), strict=False)
            log_likelihood = jnp.where(self.likelihood.times > horizon, 0.0, score.pointwise).sum()
            total = -(
                log_likelihood + self.space.log_prior(point) + jacobian * self.space.log_jacobian(position)
            )
            return total, (total, score)

        gradient, (total, score) = jax.jacfwd(energy, has_aux=True)(position)
        usable = jnp.isfinite(total) & jnp.isfinite(gradient).all()
        return Evaluation(jnp.where(usable, total, jnp.inf), jnp.where(usable, gradient, 0.0), *score)

    def __call__(self, position: np.ndarray, horizon: float = np.inf, jacobian: float = 1.0) -> Evaluation:
        result = self._compiled(position, np.float64(horizon), np.float64(jacobian))
        return Evaluation(*map(np.asarray, result))

    def points(self, positions: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        return np.asarray(self._points(np.asarray(positions)))

    def params(self, positions: Sequence[np.ndarray] | np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.space.names, self.points(positions).T, strict=True))

    def prior_positions(self, rng: np.random.Generator, n: int) -> np.ndarray:
        positions = self._prior_positions(rng.integers(2**64, size=n, dtype=np.uint64))
        return np.nan_to_num(positions, posinf=700.0, neginf=-700.0)

    def _point(self, position: jax.Array) -> jax.Array:
        return self.space.moved(jnp.zeros(self.size), position)
