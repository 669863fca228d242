"""Priors against SciPy."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import initialize_model
from scipy import stats

import proppa_jax as pj
from proppa_jax.network import priors
from proppa_jax.network.printing import prior_text

CONTINUOUS = {
    "Uniform(0.1, 0.7)": stats.uniform(0.1, 0.6),
    "LogUniform(1e-06, 0.7)": stats.loguniform(1e-6, 0.7),
    "Gaussian(0.1, 0.7)": stats.norm(0.1, 0.7),
    "LogNormal(0.1, 0.7)": stats.lognorm(0.7, scale=np.exp(0.1)),
    "HalfNormal(0.7)": stats.halfnorm(scale=0.7),
    "Gamma(0.3, 0.7)": stats.gamma(0.3, scale=1 / 0.7),
    "Exponential(0.7)": stats.expon(scale=1 / 0.7),
    "Beta(2.1, 30.7)": stats.beta(2.1, 30.7),
}
DISCRETE = {
    "Poisson(3.3)": stats.poisson(3.3),
    "Binomial(9, 0.3)": stats.binom(9, 0.3),
    "NegativeBinomial(3, 2)": stats.nbinom(2, 2 / 5),
}
TRUNCATIONS = [
    *((text, 0.2, 0.6) for text in CONTINUOUS),
    ("Gaussian(0.1, 0.7)", -np.inf, 0),
    ("Gaussian(0.1, 0.7)", 15, np.inf),
    ("Gaussian(0.1, 0.7)", -15, -14),
    ("LogNormal(0.1, 0.7)", 1e4, np.inf),
    ("Gamma(0.3, 0.7)", 200, np.inf),
    ("Gamma(0.3, 0.7)", 0, 1e-9),
    ("Beta(2.1, 30.7)", 0.9, 1),
]


def prior(text):
    return pj.parse(f"k = {text}; X[1]").priors["k"]


def rate_prior(text, law, definitions=""):
    return pj.parse(f"k = {text}; {definitions} r = [{law}]; X = r <<; X[1]").priors["k"]


@pytest.mark.parametrize(("text", "twin"), (CONTINUOUS | DISCRETE).items())
def test_a_prior_parsed_in_32_bit_mode_has_scipys_density_in_64(text, twin):
    with jax.enable_x64(False):
        parsed = prior(text)
        assert not jax.config.jax_enable_x64
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(parsed))
    assert prior_text(parsed) == text
    points = twin.ppf([0.1, 0.5, 0.9])
    with jax.enable_x64():
        found = jax.jit(parsed.log_prob)(points)
    if text in DISCRETE:
        # JAX's log-beta function, which the negative binomial uses, has about six digits.
        np.testing.assert_allclose(found, twin.logpmf(points), rtol=1e-6)
    else:
        np.testing.assert_allclose(found, twin.logpdf(points), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(("text", "low", "high"), TRUNCATIONS)
def test_a_truncated_prior_is_the_conditional_distribution(text, low, high):
    twin, parsed = CONTINUOUS[text], prior(f"{text} in [{low}, {high}]")
    tail = twin.sf if twin.cdf(low) > 0.5 else twin.cdf
    mass = tail(high) - tail(low)
    with jax.enable_x64():
        draws = np.asarray(jax.jit(jax.vmap(parsed.sample))(jax.random.split(jax.random.key(0), 4000)))
        density = jax.jit(parsed.log_prob)(draws[:3])
    assert priors.bounds(parsed) == (low, high)
    assert low <= draws.min() <= draws.max() <= high
    assert stats.kstest((tail(draws) - tail(low)) / mass, "uniform").pvalue > 1e-3
    np.testing.assert_allclose(density, twin.logpdf(draws[:3]) - np.log(abs(mass)), atol=1e-9)
    assert prior_text(prior(prior_text(parsed))) == prior_text(parsed)


def test_tabulated_quantiles_and_moments_are_accurate(x64):
    parsed, twin = prior("Normal(0, 1) in [20, inf]"), stats.truncnorm(20, np.inf)
    levels = np.linspace(1e-6, 1 - 1e-6, 1001)
    np.testing.assert_allclose(twin.cdf(parsed.icdf(levels)), levels, atol=1e-5)
    np.testing.assert_allclose([parsed.mean, parsed.variance], twin.stats(), rtol=1e-4)
    assert parsed.log_prob(19.9) == -np.inf


@pytest.mark.parametrize("x64_mode", [False, True])
def test_parsed_priors_serve_a_numpyro_model(x64_mode):
    texts = ["LogUniform(1e-6, 1)", "Beta(2, 3)", "Normal(2, 1) in [0, inf]", "Normal(0, 1) in [20, inf]"]
    parsed = [prior(text) for text in [*texts, "Gamma(2, 1) in [1, 3]", "Normal(0, 1) in [-inf, -9]"]]

    def program():
        for index, each in enumerate(parsed):
            numpyro.sample(f"k{index}", each)

    def start(key):
        return initialize_model(key, program, init_strategy=numpyro.infer.init_to_sample).param_info

    with jax.enable_x64(x64_mode):
        leaves = jax.tree.leaves(jax.jit(start)(jax.random.key(0)))
    assert np.isfinite(leaves).all()
    assert {leaf.dtype.name for leaf in leaves} == {"float64" if x64_mode else "float32"}


def test_a_model_can_be_parsed_while_tracing():
    assert jax.jit(lambda x: prior("LogUniform(1, 9) in [2, 3]").log_prob(x))(2.5) == pytest.approx(
        stats.loguniform(2, 3).logpdf(2.5), abs=1e-5
    )


def test_a_users_prior_regains_the_digits_that_32_bit_mode_took():
    model = pj.Model(initial={"X": 1}, parameters={"k": dist.LogUniform(1e-6, 0.7)})
    assert model.priors["k"].base_dist.low == pytest.approx(np.log(1e-6), rel=1e-15)


def test_count_families_take_traced_arguments():
    def moments(mean):
        built = priors.distribution("NegativeBinomial", mean, 2.0)
        return built.mean, built.variance, priors.distribution("Binomial", mean, 0.5).mean

    np.testing.assert_allclose(jax.jit(moments)(jnp.array(4.0)), [4, 12, 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "law", "definitions", "expected"),
    [
        ("Uniform(-1, 1)", "k * X", "", "Uniform(0, 1)"),
        ("Normal(1, 2)", "k", "", "Gaussian(1, 2) in [0, inf]"),
        ("Normal(1, 2)", "fMA(k)", "", "Gaussian(1, 2) in [0, inf]"),
        ("Normal(1, 2) in [-1, 3]", "j * X", "j = i / 5; i = 2 * k;", "Gaussian(1, 2) in [0, 3]"),
    ],
)
def test_a_plain_factor_is_truncated_at_zero_with_a_notice(text, law, definitions, expected):
    with pytest.warns(pj.ProppaWarning, match="'k' is a factor of the law of 'r'.*truncated at zero"):
        assert prior_text(rate_prior(text, law, definitions)) == expected


@pytest.mark.parametrize("law", ["exp(k * X)", "(k + 5) * X", "k * k * X", "-k * X", "j * X"])
def test_any_other_parameter_is_left_free(law):
    with warnings.catch_warnings():
        warnings.simplefilter("error", pj.ProppaWarning)
        assert prior_text(rate_prior("Normal(0, 1)", law, "j = exp(k);")) == "Gaussian(0, 1)"


@pytest.mark.parametrize(
    ("given", "notice", "low"),
    [(dist.Cauchy(0, 1), "truncated", 0), (dist.Gumbel(0, 1), "allows negative", -np.inf)],
)
def test_priors_from_python_are_truncated_where_numpyro_can(given, notice, low):
    with pytest.warns(pj.ProppaWarning, match=notice):
        model = pj.Model({"r": ("X ->", "k * X")}, {"X": 1}, {"k": given})
    assert priors.bounds(model.priors["k"]) == (low, np.inf)
