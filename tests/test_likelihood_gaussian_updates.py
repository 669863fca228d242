"""Each closed-form update against a sum over the law that it assumes."""

import jax
import numpy as np
import pytest
from scipy import stats

from proppa_jax.likelihood import gaussian_updates as updates

pytestmark = pytest.mark.usefixtures("x64")


THINNED = jax.jit(updates.binomial)


def check(update, cell, points, weights, densities, tolerance):
    """`weights` are the prior's, on the `points` of the measured quantity."""
    mean, variance = points @ weights, np.cov(points, aweights=weights, ddof=0)
    log_density, pull, shrink = map(float, update(cell, mean, variance))
    posterior = weights * densities
    assert log_density == pytest.approx(np.log(posterior.sum()), abs=tolerance)
    assert mean + variance * pull == pytest.approx(np.average(points, weights=posterior), rel=tolerance)
    return variance - variance**2 * shrink, np.cov(points, aweights=posterior, ddof=0)


@pytest.mark.parametrize("cell", [0.0, 1.0, 7.0])
@pytest.mark.parametrize(
    ("update", "prior", "density"),
    [
        (updates.poisson, stats.gamma(1.5, scale=2), stats.poisson.pmf),
        (updates.poisson, stats.gamma(0.4, scale=2), stats.poisson.pmf),
        (
            lambda *x: updates.negative_binomial(*x, 3.0),
            stats.betaprime(8, 12, scale=3),
            lambda y, m: stats.nbinom.pmf(y, 3, 3 / (3 + m)),
        ),
        (
            lambda y, *x: updates.log_normal(y + 1, *x, 0.4),
            stats.lognorm(0.5, scale=3),
            lambda y, m: stats.lognorm.pdf(y + 1, 0.4, scale=m),
        ),
    ],
)
def test_conjugate_updates_are_exact(cell, update, prior, density):
    points = np.geomspace(1e-20, 300, 3000)
    weights = prior.pdf(points) * points
    found, expected = check(
        jax.jit(update), cell, points, weights / weights.sum(), density(cell, points), 1e-6
    )
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("cell", [0.0, 3.0])
@pytest.mark.parametrize("p", [0.3, 1.0])
@pytest.mark.parametrize("prior", [stats.poisson(2), stats.binom(6, 0.4), stats.nbinom(0.5, 0.3)])
def test_binomial_thinning_is_exact_for_the_three_count_laws(cell, p, prior):
    n = np.arange(100)
    densities = stats.binom.pmf(cell, n, p)
    check(lambda *x: THINNED(*x, p, 0.0, np.inf), cell, p * n, prior.pmf(n), densities, 1e-4)


@jax.jit
def without_variance(cell, mean):
    def densities(mean, variance):
        return jax.numpy.stack(
            [
                updates.poisson(cell, mean, variance).log_density,
                updates.negative_binomial(cell, mean, variance, 4.0).log_density,
                updates.binomial(cell, mean, variance, 0.5, 0.0, np.inf).log_density,
                updates.log_normal(cell, mean, variance, 0.2).log_density,
            ]
        )

    return jax.jvp(densities, (mean, 0.0), (1.0, 1.0))


@pytest.mark.parametrize(("cell", "mean"), [(4.0, 3.0), (3030.0, 3e3), (3.0001e8, 3e8)])
def test_with_no_variance_each_update_is_the_measures_density(cell, mean):
    expected = [
        stats.poisson.logpmf(cell, mean),
        stats.nbinom.logpmf(cell, 4, 4 / (4 + mean)),
        stats.binom.logpmf(cell, 2 * mean, 0.5),
        stats.lognorm.logpdf(cell, 0.2, scale=mean),
    ]
    values, slopes = without_variance(cell, mean)
    np.testing.assert_allclose(values, expected, atol=1e-5)
    assert np.isfinite(slopes).all()


def test_a_quantity_that_is_surely_zero_gives_only_zeros():
    values, slopes = without_variance(0.0, 0.0)
    np.testing.assert_allclose(values[:3], 0, atol=1e-9)
    assert np.isfinite(slopes[:3]).all()
    assert (without_variance(1.0, 0.0)[0][:3] == -np.inf).all()


@pytest.mark.parametrize("cells", [[1.0, -2.0], [9.0, np.nan]])
def test_distance_agrees_with_a_sum_over_the_plane(cells):
    covariance = np.array([[4.0, 1.5], [1.5, 2.0]])
    points = np.stack(np.meshgrid(*[np.arange(-16, 16, 0.05)] * 2)).reshape(2, -1)
    weights = stats.multivariate_normal.pdf(points.T, cov=covariance) * 0.05**2
    weights *= 2.0 ** -np.sqrt(np.nansum((points.T - cells) ** 2, axis=1))
    log_density, pull, shrink = jax.jit(updates.distance)(np.array(cells), np.zeros(2), covariance, 2.0)
    assert log_density == pytest.approx(np.log(weights.sum()), abs=1e-4)
    np.testing.assert_allclose(covariance @ pull, np.average(points, axis=1, weights=weights), atol=1e-3)
    after = covariance - covariance @ shrink @ covariance
    np.testing.assert_allclose(after, np.cov(points, aweights=weights, ddof=0), atol=1e-3)
