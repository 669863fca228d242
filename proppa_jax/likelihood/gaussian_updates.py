"""What one cell says about a quantity of which only the mean and variance are known.

Each family gives the quantity the law with those moments that suits its noise, as the dynamic generalised
linear models of West, Harrison and Migon do. The results are in closed form, keep a positive quantity
positive, and become the measure's own density as the variance vanishes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp

from proppa_jax.approximation.matrices import small_product
from proppa_jax.likelihood.measures import LOG_DENSITIES

# A positive quantity's least mean, in units of its sd or of one count.
_LEAST_MEAN = 1e-12
# The weight of the Gaussian that takes over where a matched binomial has run out of trials.
_TAIL_WEIGHT = 1e-4
# Points for the trapezoid rule over the log variance of Distance's mixture, thinned out in the left tail.
_GRID = np.linspace(-3.5, 9.0, 51)


class Update(NamedTuple):
    """With prior variance s, the mean moves by s * pull, and the variance falls by s * shrink * s."""

    log_density: jax.Array
    pull: jax.Array
    shrink: jax.Array


def gaussian(cell: Any, mean: Any, variance: Any, sd: Any) -> Update:
    total = variance + sd**2
    log_density = LOG_DENSITIES["Gaussian"](cell, mean, jnp.sqrt(total))
    return Update(jnp.where(sd >= 0, log_density, -jnp.inf), (cell - mean) / total, 1 / total)


def gaussian_log(cell: Any, mean: Any, variance: Any, sd: Any) -> Update:
    """Log-normal noise, where the quantity is the log-mean."""
    update = gaussian(jnp.log(cell), mean, variance, sd)
    return update._replace(log_density=update.log_density - jnp.log(cell))


def log_normal(cell: Any, mean: Any, variance: Any, sd: Any) -> Update:
    """Log-normal noise around a log-normal median."""
    mean = jnp.maximum(mean, _LEAST_MEAN * jnp.sqrt(jax.lax.stop_gradient(variance)))
    variance = variance + 1e-14 * mean**2
    spread = jnp.log1p(variance / mean**2)
    update = gaussian_log(cell, jnp.log(mean) - spread / 2, spread, sd)
    spread_after = spread * sd**2 * update.shrink
    shift = mean * jnp.expm1(spread * update.pull + (spread_after - spread) / 2)
    variance_after = (mean + shift) ** 2 * jnp.expm1(spread_after)
    return Update(update.log_density, shift / variance, (1 - variance_after / variance) / variance)


def poisson(cell: Any, mean: Any, variance: Any) -> Update:
    """Poisson noise around a gamma mean."""
    mean, void = _positive(cell, mean, variance)
    total = mean + variance
    log_density = _count_density(cell, mean, variance / mean) + void
    return Update(log_density, (cell - mean) / total, (mean + total - cell) / total**2)


def negative_binomial(cell: Any, mean: Any, variance: Any, k: Any) -> Update:
    """Negative binomial noise, whose chance of a count has a beta(a, b) law."""
    mean, void = _positive(cell, mean, variance)
    scale = mean * (mean + k)
    over_b = variance / (scale + 2 * variance)
    odds = mean / k * (1 - over_b)  # a / b
    log_density = (
        _log_rising(cell, 1 / k)
        - gammaln(cell + 1)
        + _log_rising(cell, over_b / odds)
        + _log_rising(k, over_b)
        - _log_rising(cell + k, over_b / (1 + odds))
        + cell * jnp.log(k * odds)
        - (cell + k) * jnp.log1p(odds)
    )
    pull = k * (cell - mean) / (scale + variance * (1 + k))
    shrink = (k - pull * (2 * mean + k + variance * pull)) / (scale + k * variance)
    return Update(jnp.where(k > 0, log_density + void, -jnp.inf), pull, shrink)


def binomial(cell: Any, mean: Any, variance: Any, p: Any, p_variance: Any, most: Any) -> Update:
    """The quantity is n * p. The density is exact where n is binomial, Poisson or negative binomial."""
    mean, void = _positive(cell, mean, variance)
    noise = mean * (1 - p - p_variance / jnp.where(p > 0, p, 1.0))
    total = jnp.maximum(variance + jnp.maximum(noise, 0.0), 1e-12 * mean)
    excess = total / mean - 1
    linear = gaussian(cell, mean, total, 0.0)
    # Two moments cannot prove that a count is out of reach.
    weight = _TAIL_WEIGHT * jnp.clip(-excess * variance / total, 1e-300, 1.0)
    tail = jnp.log(weight) + gaussian(cell, mean, total, 0.4).log_density
    log_density = jnp.logaddexp(_count_density(cell, mean, excess) + jnp.log1p(-weight), tail) + void
    return linear._replace(log_density=jnp.where((p >= 0) & (p <= 1) & (cell <= most), log_density, -jnp.inf))


def distance(cells: jax.Array, mean: jax.Array, covariance: jax.Array, base: Any) -> Update:
    """The weight base ** -distance on several quantities, as a gamma mixture of Gaussians.

    `pull` is a vector and `shrink` a matrix. The 1e-6 that the measure adds to its divisor is left out.
    """
    seen, size = ~jnp.isnan(cells), len(cells)
    residual = jnp.where(seen, cells, mean) - mean
    log_scaled = _GRID - np.exp(-_GRID)
    log_weights = np.log1p(np.exp(-_GRID)) + (log_scaled - np.exp(log_scaled)) / 2

    def given(noise: Any) -> Update:
        log_weight, pull, shrink = jnp.zeros(()), jnp.zeros(size), jnp.zeros((size, size))
        for place, unit in enumerate(jnp.eye(size)):
            direction = unit - small_product(shrink, covariance[place])
            total = small_product(direction, covariance[place]) + noise
            error, precision = residual[place] - small_product(pull, covariance[place]), seen[place] / total
            log_weight -= (error**2 * precision + seen[place] * jnp.log(total / noise)) / 2
            pull, shrink = (
                pull + direction * error * precision,
                shrink + jnp.outer(direction, direction) * precision,
            )
        return Update(log_weight, pull, shrink)

    parts = jax.vmap(given)(np.exp(log_scaled) / jnp.log(base) ** 2)
    log_shares = parts.log_density + log_weights - np.logaddexp.reduce(log_weights)
    log_density = logsumexp(log_shares)
    shares = jnp.exp(log_shares - log_density)
    pull = small_product(parts.pull.T, shares)
    scatter = (parts.pull - pull)[:, :, None] * (parts.pull - pull)[:, None, :]
    return Update(
        jnp.where(seen.any(), log_density, 0.0), pull, small_product((parts.shrink - scatter).T, shares)
    )


UPDATES: dict[str, Callable[..., Update]] = {
    "Gaussian": gaussian,
    "GaussianLog": gaussian_log,
    "LogNormal": log_normal,
    "Poisson": poisson,
    "Binomial": binomial,
    "NegativeBinomial": negative_binomial,
}


def _positive(cell: Any, mean: Any, variance: Any) -> tuple[jax.Array, jax.Array]:
    """A usable mean, and -inf if the quantity is surely zero and the cell is not, or surely negative."""
    void = (variance <= 0) & (((mean <= 0) & (cell > 0)) | (mean < -1e-6))
    return jnp.maximum(mean, _LEAST_MEAN), jnp.where(void, -jnp.inf, 0.0)


def _count_density(count: Any, mean: Any, excess: Any) -> jax.Array:
    """The binomial, Poisson or negative binomial with the variance mean * (1 + excess)."""
    possible = jnp.maximum(count - 1, 0) * excess > -mean
    count = jnp.where(possible, count, 0.0)
    # As in the binomial measure, a count above the number of trials leaves no failures to weigh.
    failures = -count * jnp.log1p(excess) - mean * _log1p_ratio(excess)
    failures = jnp.where(count * excess > -mean, failures, 0.0)
    log_density = _log_rising(count, excess / mean) + count * jnp.log(mean) - gammaln(count + 1) + failures
    return jnp.where(possible, log_density, -1e300)


def _log_rising(count: Any, step: Any) -> jax.Array:
    """The sum of log(1 + j * step) for j below `count`, smooth through step = 0."""
    end = 1 + count * step
    # Stirling's series, where the gamma functions are large and nearly cancel.
    is_near = jnp.abs(step) < 1e-3 * jnp.minimum(end, 1.0)
    near, far = jnp.where(is_near, step, 0.0), jnp.where(is_near, 1.0, step)
    reach = count * near
    series = (
        count * (_log1p_ratio(reach) - 1)
        + (count - 0.5) * jnp.log1p(reach)
        - near * reach / (12 + 12 * reach)
    )
    top = jnp.where(far > 0, 1 / far + count, 1 - 1 / far)
    bottom = jnp.where(far > 0, 1 / far, 1 - 1 / far - count)
    return jnp.where(is_near, series, gammaln(top) - gammaln(bottom) + count * jnp.log(jnp.abs(far)))


def _log1p_ratio(x: Any) -> jax.Array:
    is_near = jnp.abs(x) < 1e-4
    far = jnp.where(is_near, 1.0, x)
    return jnp.where(is_near, 1 - x / 2 + x**2 / 3 - x**3 / 4, jnp.log1p(far) / far)
