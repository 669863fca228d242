"""A continuous distribution restricted to an interval, however far out in a tail that lies."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from scipy.special import expit

# Quantiles are tabulated at these log-odds, which reach within 2e-11 of either end.
_LOG_ODDS = np.linspace(-25.0, 25.0, 4097)


def mass_between(reference: Any, low: float, high: float) -> float:
    """The probability of an interval under a SciPy distribution, from whichever tail keeps its digits."""
    if reference.cdf(low) > 0.5:
        return float(reference.sf(low) - reference.sf(high))
    return float(reference.cdf(high) - reference.cdf(low))


class Truncated(Distribution):
    """`base_dist` on [low, high], where `reference` is its twin in SciPy.

    The density is exact. Draws interpolate a table of quantiles that SciPy computes once in float64, which
    puts the distribution function within 1e-5: JAX cannot invert the gamma or beta functions, and its
    tails underflow in 32-bit mode.
    """

    pytree_data_fields = ("base_dist", "_log_mass", "_knots")
    pytree_aux_fields = ("low", "high")

    def __init__(self, base_dist: Distribution, low: float, high: float, reference: Any) -> None:
        self.base_dist, self.low, self.high = base_dist, low, high
        mass = mass_between(reference, low, high)
        self._log_mass = math.log(mass)
        below = reference.cdf(low) + mass * expit(_LOG_ODDS)
        above = reference.sf(high) + mass * expit(-_LOG_ODDS)
        quantiles = np.clip(np.where(below < above, reference.ppf(below), reference.isf(above)), low, high)
        # Near zero, quantiles of positive families follow a power law, which is straight in logarithms.
        self._knots = np.log(np.maximum(quantiles, np.finfo(float).tiny)) if low >= 0 else quantiles
        super().__init__()

    @property
    def support(self) -> constraints.Constraint:
        if self.high == math.inf:
            return constraints.greater_than_eq(self.low)
        if self.low == -math.inf:
            return constraints.less_than(self.high)
        return constraints.interval(self.low, self.high)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self._quantile(jax.random.logistic(key, sample_shape))

    def icdf(self, q: Any) -> jax.Array:
        return self._quantile(jax.scipy.special.logit(q))

    def _quantile(self, log_odds: jax.Array) -> jax.Array:
        value = jnp.interp(log_odds, _LOG_ODDS, self._knots)
        if self.low >= 0:
            value = jnp.maximum(jnp.exp(value), jnp.finfo(value.dtype).tiny)
        return jnp.clip(value, self.low, self.high)

    def log_prob(self, value: Any) -> jax.Array:
        inside = (value >= self.low) & (value <= self.high)
        # Outside, the base density may be NaN, which would reach the gradient.
        safe = jnp.where(inside, value, self.icdf(0.5))
        return jnp.where(inside, self.base_dist.log_prob(safe) - self._log_mass, -jnp.inf)

    @property
    def mean(self) -> jax.Array:
        return self._expected(lambda value: value)

    @property
    def variance(self) -> jax.Array:
        return self._expected(lambda value: (value - self.mean) ** 2)

    def _expected(self, function: Any) -> jax.Array:
        weights = expit(_LOG_ODDS) * expit(-_LOG_ODDS)
        return jnp.sum(function(self._quantile(jnp.asarray(_LOG_ODDS))) * (weights / weights.sum()))
