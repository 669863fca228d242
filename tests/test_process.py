import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, init_to_median
from scipy import stats

import proppa_jax as pj
from tests.reference import assert_follows_scipy, assert_mean, assert_sd

pytestmark = pytest.mark.usefixtures("x64")

BIRTHS = pj.Model({"birth": (" -> X", "k")}, {"X": 0}, {"k": dist.Gamma(2, 1)})
DEATH = pj.Model({"die": ("X -> ", "k * X")}, {"X": 30}, {"k": dist.Exponential(1)})
TIMES = [1.0, 2.0]
KEY = jax.random.PRNGKey(0)


def program(model, method):
    def run(y=None):
        k = numpyro.sample("k", model.priors["k"])
        numpyro.deterministic("twice", 2 * k)
        numpyro.sample("y", pj.Process(model, TIMES, params={"k": k}, method=method), obs=y)

    return run


@pytest.mark.parametrize("traced", [False, True])
def test_log_prob_broadcasts_and_skips_missing_cells(traced):
    y, k = np.array([[[18.0], [9.0]], [[np.nan], [9.0]]]), np.array([[0.4], [0.6], [0.8]])
    survival = np.exp(-k[:, 0])
    both = stats.binom(30, survival).logpmf(18) + stats.binom(18, survival).logpmf(9)
    expected = np.stack([both, stats.binom(30, survival**2).logpmf(9)], axis=1)

    def log_prob(k, y):
        return pj.Process(DEATH, TIMES, params={"k": k}, method="exact").log_prob(y)

    np.testing.assert_allclose((jax.jit(log_prob) if traced else log_prob)(k, y), expected, atol=1e-6)
    np.testing.assert_allclose(log_prob(0.4, y), expected[0], atol=1e-6)


def test_a_row_at_time_0_is_scored_and_not_taken_as_the_start():
    process = pj.Process(DEATH, [0], params={"k": 1}, method="exact")
    assert process.log_prob(np.array([[[30]], [[29]]])).tolist() == [0, -np.inf]


def test_a_traced_rate_far_from_the_models_own_is_still_served():
    model = BIRTHS.extend("k = 1; measure y ~ Binomial(X, 0.1);")

    def log_prob(k, y=((3.0,),)):
        return pj.Process(model, [1], params={"k": k}, columns=["y"], method="exact").log_prob(y)

    np.testing.assert_allclose(jax.jit(log_prob)(100.0), stats.poisson(10).logpmf(3), atol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda: log_prob(300.0))(), stats.poisson(30).logpmf(3), atol=1e-5)
    with pytest.warns(pj.ProppaWarning, match="around={'k'"):
        jax.block_until_ready((jax.jit(log_prob)(300.0), jax.effects_barrier()))
    with pytest.raises(pj.ProppaError, match="around="):
        jax.jit(log_prob)(100.0, np.ones((1, 1)))


def test_each_member_of_a_batch_may_have_its_own_start():
    model, starts = DEATH.extend("n = 10; X[n]"), np.array([8, 20, 30])
    process = pj.Process(model, [1], params={"k": 1, "n": starts}, method="exact")
    np.testing.assert_allclose(process.log_prob([[5]]), stats.binom(starts, np.exp(-1)).logpmf(5), atol=1e-6)


def test_draws_under_a_plate_are_not_taken_for_chains():
    with pytest.raises(pj.ProppaError, match="looks like a plate"):
        pj.predict(BIRTHS, {"k": np.ones((40, 6))}, [1])


@pytest.mark.parametrize("method", ["ssa", "exact", "lna"])
def test_samples_have_the_moments_of_the_process(method):
    process = pj.Process(BIRTHS, TIMES, params={"k": np.array([100.0, 400.0])}, method=method)
    draws = np.asarray(process.sample(KEY, (5000,)))
    assert draws.shape == (5000, *process.batch_shape, *process.event_shape) == (5000, 2, 2, 1)
    assert_mean(draws[:, 0, 1], 200)
    assert_sd(draws[:, 1, 1] - draws[:, 1, 0], 20)


def test_predictive_draws_under_a_plate_are_independent():
    def plated():
        with numpyro.plate("runs", 3):
            numpyro.sample("y", pj.Process(BIRTHS, TIMES, params={"k": 2.0}, method="ssa"))

    y = np.asarray(Predictive(plated, num_samples=5000)(KEY)["y"])
    assert_follows_scipy(y[:, :, 1, 0].sum(axis=1), stats.poisson(12))


@pytest.mark.slow
def test_nuts_and_svi_reach_the_closed_form():
    y, survival = np.array([[18.0], [9.0]]), stats.beta(28, 22)
    mcmc = MCMC(NUTS(program(DEATH, "exact")), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, y)
    draws = np.exp(-mcmc.get_samples()["k"])
    assert_mean(draws, survival.mean(), numpyro.diagnostics.effective_sample_size(draws[None]))
    assert pj.predict(DEATH, mcmc.get_samples(), [1]).sizes["path"] == 2000

    model = program(DEATH, "lna")
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_median)
    result = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO()).run(KEY, 600, y, progress_bar=False)
    assert abs(np.exp(-guide.median(result.params)["k"]) - survival.mean()) < survival.std() / 2


@pytest.mark.parametrize("options", [{"eps": 0}, {"summary": lambda y: y[-1]}])
def test_abc_fits_a_program_that_only_simulates(options):
    fit = pj.infer(
        program(BIRTHS, "ssa"), np.array([[3], [7]]), method="abc", n_samples=4000, seed=1, **options
    )
    ess = pj.summary(fit).loc["k", "ess"]
    assert_mean(fit.posterior["k"], 3, ess)
    assert_sd(fit.posterior["k"], 1, ess)
    np.testing.assert_allclose(fit.posterior["twice"], 2 * fit.posterior["k"])
    assert_mean(pj.predict(BIRTHS.extend("k = 100;"), fit, [1], seed=1)["counts"], 3, ess)


def test_abc_fits_a_hierarchy_with_the_users_own_noise():
    def hierarchy(y):
        scale = numpyro.sample("scale", dist.Uniform(1, 3))
        with numpyro.plate("runs", 2):
            k = numpyro.sample("k", dist.Uniform(0, 3 * scale))
            hidden = numpyro.sample("x", pj.Process(BIRTHS, [1.0], params={"k": k}, method="ssa"))
            numpyro.sample("y", dist.Binomial(hidden[:, 0, 0].astype(int), 0.5), obs=y)

    fit = pj.infer(hierarchy, jnp.array([1, 4]), eps=0, n_samples=4000, seed=1)
    scales = np.linspace(1, 3, 2001)
    weights = stats.gamma(2).cdf(1.5 * scales) * stats.gamma(5).cdf(1.5 * scales) / scales**2
    assert set(fit.posterior.data_vars) == {"scale", "k"}
    assert_mean(
        fit.posterior["scale"], np.average(scales, weights=weights), pj.summary(fit).loc["scale", "ess"]
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pj.Process(BIRTHS, TIMES), "lacks k"),
        (lambda: pj.Process(BIRTHS, TIMES, params={"k": 1}, columns=["x"]), "Did you mean 'X'"),
        (lambda: pj.Process(BIRTHS, TIMES, params={"k": 1}).log_prob(np.ones(2)), r"y\[..., None\]"),
        (
            lambda: pj.Process(BIRTHS, TIMES, params={"k": 1}, method="ssa").log_prob(np.ones((2, 1))),
            "only be",
        ),
        (lambda: pj.infer(program(BIRTHS, "ssa"), None), "obs="),
        (lambda: pj.infer(program(BIRTHS, "lna"), np.ones((2, 1)), method="lna"), "numpyro.infer.MCMC"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(pj.ProppaError, match=message):
        build()


@pytest.mark.long
def test_the_aphid_plots_fit_as_one_hierarchy(shared):
    table = pd.read_csv(shared / "data" / "observations" / "cotton_aphids.csv")
    counts = table.pivot(index=["water", "nitrogen", "block"], columns="day", values="aphids")
    aphids = pj.Model(
        reactions={"birth": ("N -> 2 N + C", "lam * N"), "death": ("N -> ", "mu * N * C")},
        initial={"N": "n0", "C": "n0"},
        parameters={"lam": 0.246, "mu": 0.000134, "n0": 28, "cv": 0.2},
        measures={"aphids": "Gaussian(N, 5 + cv * N)"},
    )

    def hierarchy(y):
        centre = numpyro.sample("centre", dist.Normal(jnp.log(jnp.array([0.25, 1e-4, 30])), 1).to_event(1))
        spread = numpyro.sample("spread", dist.LogNormal(-1.5, 0.5).expand([3]).to_event(1))
        with numpyro.plate("plots", 27):
            own = numpyro.sample("own", dist.Normal(0, 1).expand([3]).to_event(1))
            params = dict(zip(["lam", "mu", "n0"], jnp.exp(centre + spread * own).T, strict=True))
            numpyro.sample("y", pj.Process(aphids, counts.columns, params=params, columns=["aphids"]), obs=y)

    kernel = NUTS(hierarchy, init_strategy=init_to_median, max_tree_depth=6)
    mcmc = MCMC(kernel, num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(KEY, counts.to_numpy(float)[..., None])
    lam, mu, _ = np.exp(mcmc.get_samples()["centre"].mean(axis=0))
    # The published rates are for one treatment, so they are only a guide.
    assert 0.15 < lam < 0.35
    assert 0.5e-4 < mu < 3e-4
    assert mcmc.get_extra_fields()["diverging"].sum() <= 2
