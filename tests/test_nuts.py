import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from tests.reference import Z, assert_mean, assert_sd

# Of 30 molecules, 18 are left at time 1 and 9 at time 2.
DEATH = pj.parse("k = Exponential(1); half = log(2) / k; kineticLawOf die : k * X; X = die <<; X[30]")
SURVIVORS = pd.DataFrame({"time": [1, 2], "X": [18, 9]})
# The chance of surviving one time unit, exp(-k), has a flat prior.
SURVIVAL = stats.beta(1 + 18 + 9, 1 + 12 + 9)


@pytest.fixture(scope="module")
def fit():
    return pj.infer(DEATH, SURVIVORS, method="exact", n_samples=4000, seed=1)


def test_the_exact_posterior_matches_its_closed_form(fit):
    table = pj.summary(fit)
    assert fit.posterior["k"].shape == (4, 1000)
    assert table.loc["k", "r_hat"] < 1.01
    assert_mean(np.exp(-fit.posterior["k"]), SURVIVAL.mean(), table.loc["k", "ess"])
    assert_sd(np.exp(-fit.posterior["k"]), SURVIVAL.std(), table.loc["k", "ess"])
    assert fit.attrs["n_divergences"] == fit.sample_stats["diverging"].sum() == 0
    assert "half" in fit.posterior


def test_the_fit_holds_each_series_log_likelihood(fit):
    survival = np.exp(-fit.posterior["k"].values)
    expected = stats.binom(30, survival).logpmf(18) + stats.binom(18, survival).logpmf(9)
    np.testing.assert_allclose(fit.log_likelihood["observed"].squeeze("observation"), expected, atol=1e-6)


def test_a_seed_repeats_the_chains(fit):
    again = pj.infer(DEATH, SURVIVORS, method="direct", n_samples=4000, seed=1)
    np.testing.assert_array_equal(again.posterior["k"], fit.posterior["k"])


def test_the_map_estimate_is_the_peak_in_the_models_own_units():
    found = pj.map_estimate(DEATH, SURVIVORS, method="exact", seed=1)
    assert found["estimate"].item() == pytest.approx(-np.log(28 / 49), rel=1e-3)
    sd = np.sqrt(SURVIVAL.expect(lambda p: np.log(p) ** 2) - SURVIVAL.expect(np.log) ** 2)
    assert np.sqrt(found["covariance"].item()) == pytest.approx(sd, rel=0.05)


def test_the_score_is_a_pure_function(x64):
    score = pj.log_likelihood(DEATH, SURVIVORS, method="exact")
    rates = np.array([[0.3, 0.5], [0.7, 2.0]])

    def of_rate(k):
        return score({"k": k})

    expected = stats.binom(30, np.exp(-rates)).logpmf(18) + stats.binom(18, np.exp(-rates)).logpmf(9)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.vmap(of_rate)))(rates), expected, atol=1e-6)
    for differentiate in (jax.grad, jax.jacfwd):
        slopes = jax.vmap(differentiate(of_rate))(rates[0])
        np.testing.assert_allclose(slopes, -27 + 21 / np.expm1(rates[0]), rtol=1e-6)
    with pytest.raises(pj.ProppaError, match="lacks k"):
        score({})


def test_the_score_asks_for_64_bit_mode():
    with pytest.raises(pj.ProppaError, match="enable_x64"):
        pj.log_likelihood(DEATH, SURVIVORS, method="exact")({"k": 1})


def test_impossible_data_are_named(x64):
    risen = pd.DataFrame({"time": [1], "X": [31]})
    score = pj.log_likelihood(DEATH, risen, method="exact")
    assert score({"k": 1}) == -np.inf
    assert "X = 31" in score.explain({"k": 1})
    with pytest.raises(pj.ProppaError, match="X = 31"):
        pj.infer(DEATH, risen, method="exact", seed=1)


def test_a_truncation_grows_until_it_serves_the_posterior():
    # The data put the hidden count near 200, far beyond what the prior's middle needs.
    model = pj.parse("k = Gamma(1, 0.1); kineticLawOf r : k; X = r >>; X[0] measure y ~ Binomial(X, 0.1);")
    fit = pj.infer(model, pd.DataFrame({"time": [1], "y": [40]}), method="exact", n_samples=2000, seed=1)
    assert_mean(fit.posterior["k"], 41 / 0.2, pj.summary(fit).loc["k", "ess"])
    assert_sd(fit.posterior["k"], np.sqrt(41) / 0.2, pj.summary(fit).loc["k", "ess"])


def test_separate_modes_get_their_own_weights():
    model = pj.parse("""
        b = Normal(0.2, 1); kineticLawOf r : 10 * b ^ 2; X = r >>; X[0] measure y ~ Gaussian(X, 0.5);
    """)
    data = pd.DataFrame({"time": [1, 2], "y": [10.0, 20.0]})
    with pytest.warns(pj.ProppaWarning, match="2 separate modes"):
        fit = pj.infer(model, data, method="ode", n_samples=4000, seed=1)
    assert_mean(fit.posterior["b"] > 0, 1 / (1 + np.exp(-0.4)), pj.summary(fit).loc["b", "ess"])
    assert fit.log_likelihood["time"].values.tolist() == [1, 2]


def test_an_effect_inside_an_exponential_comes_out_negative():
    model = pj.parse("b = Normal(0, 1); x = 0; kineticLawOf r : 200 * exp(b * x); X = r >>; X[0]")
    data = pd.DataFrame({"series": [0, 1, 2], "x": [0, 1, 2], "time": 1, "X": [200, 74, 27]})
    draws = pj.infer(model, data, method="lna", seed=1).posterior["b"]
    assert abs(draws.mean() + 1) < draws.std()


@pytest.mark.slow
def test_failed_solves_are_counted_and_the_chain_goes_on():
    model = pj.parse(
        "k = Uniform(0, 20); kineticLawOf r : k * X * X; X = r >>; X[1] measure y ~ Gaussian(1 / X, 1);"
    )
    with pytest.warns(pj.ProppaWarning, match="cut off where the likelihood failed"):
        fit = pj.infer(model, pd.DataFrame({"time": [1], "y": [0.5]}), method="ode", max_steps=64, seed=1)
    assert fit.attrs["n_cut_off"] > 0
    assert fit.posterior["k"].max() < 1  # beyond it the solution blows up


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ("", {"method": "ode"}, "observed exactly"),
        ("n = Poisson(30); X[n]", {}, "prior of n is discrete"),
        ("", {"eps": 1}, "no option 'eps'"),
        ("", {"max_states": 10}, "no option 'max_states'"),
        ("", {"n_chains": 3}, "cannot share"),
    ],
)
def test_bad_requests_are_refused(change, options, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.infer(DEATH.extend(change), SURVIVORS, **{"method": "lna", **options})


def test_the_rate_equations_simulate_and_differentiate(x64):
    model = DEATH.extend("measure died ~ Binomial(count(die), 0.5);")
    paths = pj.simulate(model, [1, 2], params={"k": np.full(4000, 0.5)}, method="ode", seed=1)
    np.testing.assert_allclose(paths["counts"][0, :, 0], 30 * np.exp([-0.5, -1]), rtol=1e-7)
    assert_mean(paths["observed"].sel(column="died", time=2), 15 * (np.exp(-0.5) - np.exp(-1)))
    run = pj.simulator(model, [2], method="ode")
    slope = jax.grad(lambda k: run(jax.random.key(0), {"k": k}).counts.sum())(0.5)
    assert slope == pytest.approx(-60 / np.e, rel=1e-6)


def assert_matches(fit, reference, rounding=0.0, reference_ess=np.inf):
    table = pj.summary(fit)
    for name, (mean, sd) in reference.items():
        bound = sd * (Z * np.sqrt(1 / table.loc[name, "ess"] + 1 / reference_ess) + rounding)
        assert abs(table.loc[name, "mean"] - mean) < bound, table
        assert abs(table.loc[name, "sd"] - sd) < bound, table
    assert fit.attrs["target_met"]


@pytest.mark.long
class TestPublishedPosteriors:
    @pytest.mark.parametrize(
        ("file", "options", "reference"),
        [
            ("SIR", {"n_samples": 2000}, {"r_i": (0.425, 0.130), "r_r": (0.622, 0.150)}),
            (
                "rumour",
                {"n_samples": 2000, "method": "exact"},
                {"k_s": (0.744, 0.170), "k_r": (0.096, 0.025)},
            ),
        ],
    )
    def test_the_originals_exact_posteriors(self, shared, file, options, reference):
        model = pj.load(shared / "data" / "proppa-original" / f"{file}.proppa")
        assert_matches(pj.infer(model, seed=1, **options), reference, rounding=0.02)

    def test_the_originals_predator_and_prey_cover_their_true_rates(self, shared):
        fit = pj.infer(pj.load(shared / "data" / "proppa-original" / "predPrey.proppa"), seed=1)
        table = pj.summary(fit)
        assert fit.attrs["target_met"]
        np.testing.assert_allclose(table["mean"], [1e-4, 5e-4, 5e-4, 1e-4], rtol=0.5)

    def test_eyam(self, shared):
        model = pj.Model(
            reactions={"infect": ("S + I -> 2 I", "beta * S * I"), "remove": ("I -> R", "alpha * I")},
            initial={"S": 254, "I": 7, "R": 0},
            parameters={"alpha": "LogNormal(0, 100)", "beta": "LogNormal(0, 100)"},
        )
        fit = pj.infer(
            model, shared / "data" / "observations" / "eyam_plague_1666.csv", method="exact", seed=1
        )
        assert_matches(fit, {"alpha": (3.218, 0.292), "beta": (0.01969, 0.00180)})

    def test_influenza(self, shared):
        model = pj.parse("""
            beta = Normal(2, 1) in [0, inf]; gamma = Normal(0.4, 0.5) in [0, inf]; spread = Exponential(5);
            kineticLawOf infect : beta * S * I / 763; kineticLawOf recover : gamma * I;
            S = infect <<; I = infect >> + recover <<; S[762] <*> I[1]
            measure in_bed ~ NegativeBinomial(I, 1 / spread);
        """)
        table = pd.read_csv(shared / "data" / "observations" / "boarding_school_flu_1978.csv")
        fit = pj.infer(model, pj.read_data(table[["day", "in_bed"]], time="day"), method="ode", seed=1)
        # The reference gives means and 95% intervals to two decimals.
        assert_matches(fit, {"beta": (1.74, 0.21 / 3.92), "gamma": (0.54, 0.19 / 3.92)}, rounding=0.1)

    @pytest.mark.parametrize(("task", "dataset"), [("sir", 1), ("lotka_volterra", 1)])
    def test_sbibm(self, shared, task, dataset):
        observations, summary = (
            pd.read_csv(shared / "data" / "observations" / f"sbibm_{task}_{kind}.csv").query(
                f"dataset == {dataset}"
            )
            for kind in ("observations", "posterior_summary")
        )
        fit = pj.infer(pj.parse(SBIBM[task]), observations.drop(columns="dataset"), method="ode", seed=1)
        reference = {row.parameter: (row.mean, row.sd) for row in summary.itertuples()}
        assert_matches(fit, reference, reference_ess=10_000)

    def test_smfish_cells_at_time_0_as_a_stationary_gene(self, shared):
        model = pj.parse("""
            on = LogUniform(0.01, 100); off = LogUniform(0.01, 100); make = LogUniform(1, 1000);
            kineticLawOf wake : on * (1 - G); kineticLawOf rest : off * G;
            kineticLawOf transcribe : make * G; kineticLawOf decay : RNA_nuc;
            G = wake >> + rest <<; RNA_nuc = transcribe >> + decay <<; G[0] <*> RNA_nuc[0]
            start(stationary);
        """)
        cells = pd.read_csv(shared / "data" / "observations" / "smfish_dusp1.csv").query("time == 0")[
            ["RNA_nuc"]
        ]
        fit = pj.infer(
            model,
            pj.read_data(cells, snapshots=True),
            method="exact",
            n_samples=400,
            n_chains=2,
            n_warmup=150,
            seed=1,
        )
        on, off, make = (fit.posterior[name].values for name in ("on", "off", "make"))
        assert fit.attrs["target_met"]
        assert_mean(cells, (make * on / (on + off)).mean())
        # A Poisson count whose mean has a beta distribution.
        activity = stats.beta(on[0, 0], off[0, 0]).ppf((np.arange(20_000) + 0.5) / 20_000)
        counts, repeats = np.unique(cells, return_counts=True)
        expected = repeats @ np.log(stats.poisson(make[0, 0] * activity[:, None]).pmf(counts).mean(axis=0))
        assert fit.log_likelihood["observed"][0, 0].sum() == pytest.approx(expected, abs=0.5)


SBIBM = {
    "sir": """
        beta = LogNormal(log(0.4), 0.5); gamma = LogNormal(log(0.125), 0.2); N = 1e6;
        kineticLawOf infect : beta * S * I / N; kineticLawOf recover : gamma * I;
        S = infect <<; I = infect >> + recover <<; S[N - 1] <*> I[1]
        measure positives ~ Binomial(1000, I / N);
    """,
    "lotka_volterra": """
        alpha = LogNormal(-0.125, 0.5); beta = LogNormal(-3, 0.5);
        gamma = LogNormal(-0.125, 0.5); delta = LogNormal(-3, 0.5);
        kineticLawOf breed : alpha * X; kineticLawOf eaten : beta * X * Y;
        kineticLawOf feed : delta * X * Y; kineticLawOf die : gamma * Y;
        X = breed >> + eaten <<; Y = feed >> + die <<; X[30] <*> Y[1]
        measure prey ~ LogNormal(log(X), 0.1); measure predator ~ LogNormal(log(Y), 0.1);
    """,
}
