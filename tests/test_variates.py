import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from proppa_jax.simulation import variates
from proppa_jax.simulation.generator import Generator, seeded
from tests.reference import ALPHA, Z, assert_follows, assert_follows_scipy, assert_mean, assert_sd

pytestmark = pytest.mark.usefixtures("x64")
N = 100_000


def draws(function, *arguments):
    generators = jax.vmap(lambda seed: seeded(seed, 0))(jnp.arange(N, dtype=jnp.uint64))
    return np.asarray(jax.vmap(lambda generator: function(generator, *arguments)[0])(generators))


def test_the_generator_matches_plain_integer_arithmetic():
    def rotated(word, places):
        return (word << places | word >> (64 - places)) % 2**64

    a, b = 0x0123456789ABCDEF, 0xFEDCBA9876543210
    generator = Generator(jnp.uint64(a), jnp.uint64(b))
    for _ in range(5):
        word, generator = generator.word()
        assert int(word) == (rotated((a + b) % 2**64, 17) + a) % 2**64
        a, b = rotated(a, 49) ^ (a ^ b) ^ ((a ^ b) << 21) % 2**64, rotated(a ^ b, 28)


def test_neighbouring_seeds_are_uncorrelated():
    uniforms = draws(Generator.uniform)
    assert abs(np.corrcoef(uniforms[1:], uniforms[:-1])[0, 1]) < Z / np.sqrt(N)


@pytest.mark.parametrize(
    ("function", "arguments", "reference"),
    [
        (Generator.uniform, (), stats.uniform()),
        (variates.exponential, (), stats.expon()),
        (variates.normal, (), stats.norm()),
        (variates.beta, (0.5, 3.0), stats.beta(0.5, 3)),
        *((variates.gamma, (shape,), stats.gamma(shape)) for shape in (0.1, 1.0, 7.5, 1e12)),
    ],
)
def test_continuous_draws_follow_scipy(function, arguments, reference):
    assert stats.kstest(draws(function, *arguments), reference.cdf).pvalue > ALPHA


@pytest.mark.parametrize("mean", [0.01, 3.0, 9.99, 10.0, 47.3, 5000.0])
def test_poisson_draws_follow_scipy(mean):
    assert_follows_scipy(draws(variates.poisson, mean), stats.poisson(mean))


@pytest.mark.parametrize("mean", [1e8, 1e14])
def test_a_huge_poisson_mean_is_also_the_variance(mean):
    assert_mean(draws(variates.poisson, mean), mean)
    assert_sd(draws(variates.poisson, mean), np.sqrt(mean))


@pytest.mark.parametrize(("n", "p"), [(1.0, 0.3), (12.0, 0.8), (1000.0, 0.002), (1e5, 0.5)])
def test_binomial_draws_follow_scipy(n, p):
    assert_follows_scipy(draws(variates.binomial, n, p), stats.binom(int(n), p))


def test_certain_outcomes_are_certain():
    assert (draws(variates.binomial, 9.0, 1.0) == 9).all()
    assert not draws(variates.binomial, 9.0, 0.0).any()
    assert not draws(variates.poisson, 0.0).any()


@pytest.mark.parametrize("bad", [-1.0, np.inf, np.nan])
def test_impossible_arguments_give_nan(bad):
    for function, *arguments in [
        (variates.poisson, bad),
        (variates.gamma, bad),
        (variates.binomial, bad, 0.5),
    ]:
        assert np.isnan(draws(function, *arguments)).all()


def test_lattice_offsets_have_the_stated_weights():
    weights = {z: 1 / (2 ** np.hypot(*z) + 1e-6) for z in itertools.product(range(-40, 41), repeat=2)}
    total = sum(weights.values())
    assert_follows(draws(variates.lattice_offsets, 2.0, 2).T, {z: w / total for z, w in weights.items()})


def test_quick_normals_are_normal():
    assert stats.kstest(draws(variates.quick_normal), stats.norm.cdf).pvalue > ALPHA


def test_a_queue_of_quick_poisson_draws_gives_each_its_own_mean():
    means = [0.01, 3, 9.9, 10, 37.5, 1e4, 0, 1e12, np.inf, np.nan, -1]

    def queued(generator):
        values, generator = variates.each(variates.quick_poisson, generator, means)
        return jnp.stack(values), generator

    found = draws(queued).T
    for samples, mean in zip(found[:6], means, strict=False):
        assert_follows_scipy(samples, stats.poisson(mean))
    assert (found[6] == 0).all()
    assert_sd(found[7], 1e6)
    assert np.isnan(found[8:]).all()
    assert np.abs(np.corrcoef(found[:6]) - np.eye(6)).max() < Z / np.sqrt(N)
