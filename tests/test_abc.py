import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.inference.abc import sifting
from tests.interruption import assert_same_fit
from tests.reference import Z, assert_follows, assert_mean, assert_sd

SAMPLERS = ["abc-rejection", "abc-smc", "abc-mcmc"]
all_samplers = pytest.mark.parametrize("method", SAMPLERS)

# With a Gamma(2, 1) prior, 7 births in 2 time units give a Gamma(9, 3) posterior.
BIRTHS = pj.parse(
    "k = Gamma(2, 1); dose = 1; twice = 2 * k; kineticLawOf birth : dose * k; X = birth >>; X[0]"
)
NEGATIVE = BIRTHS.extend("kineticLawOf birth : k - 1;")
SEVEN = pd.DataFrame({"time": [1, 2], "X": [3, 7]})


def assert_posterior(fit, name, reference):
    ess = pj.summary(fit).loc[name, "ess"]
    assert_mean(fit.posterior[name], reference.mean(), ess)
    assert_sd(fit.posterior[name], reference.std(), ess)


@all_samplers
def test_a_zero_threshold_gives_the_exact_posterior(method):
    fit = pj.infer(BIRTHS, SEVEN, method=method, eps=0, n_samples=10_000, seed=1)
    assert fit.posterior["k"].dims == ("chain", "draw")
    assert fit.posterior["k"].size == 10_000
    assert pj.summary(fit).loc["k", "ess"] > 4000
    assert_posterior(fit, "k", stats.gamma(9, scale=1 / 3))
    np.testing.assert_array_equal(fit.posterior["twice"], 2 * fit.posterior["k"])
    assert (fit.attrs["target_met"], fit.attrs["eps"], fit.attrs["seed"]) == (1, 0, 1)


@all_samplers
def test_a_positive_threshold_gives_the_abc_posterior(method):
    # A distance below 3 from 7 births means 5 to 9 of them, each with its negative binomial chance.
    births = np.arange(5, 10)
    chances = stats.nbinom(2, 1 / 3).pmf(births)
    fit = pj.infer(BIRTHS, SEVEN[1:], method=method, eps=3, n_samples=10_000, seed=2)
    assert_mean(
        fit.posterior["k"], chances @ (2 + births) / 3 / chances.sum(), pj.summary(fit).loc["k", "ess"]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "abc-rejection", "n_samples": 20_000}, {"method": "abc-mcmc", "n_samples": 10_000}],
)
def test_the_original_rumour_file_gives_its_posterior(shared, options):
    fit = pj.infer(pj.load(shared / "data" / "proppa-original" / "rumour.proppa"), seed=1, **options)
    table = pj.summary(fit)
    assert fit.posterior["k_s"].size == options.get("n_samples", 100_000)
    for name, mean, sd, rounding in [("k_s", 0.683, 0.194, 5e-4), ("k_r", 0.1059, 0.0320, 5e-5)]:
        bound = Z * sd / np.sqrt(table.loc[name, "ess"]) + rounding
        assert abs(table.loc[name, "mean"] - mean) < bound
        assert abs(table.loc[name, "sd"] - sd) < bound


@all_samplers
def test_with_no_threshold_it_stops_and_says_where(method):
    model = BIRTHS.extend("measure y ~ Gaussian(X, 0.1);")
    fit = pj.infer(model, pd.DataFrame({"time": [2], "y": [7.0]}), method=method, n_samples=1000, seed=1)
    assert fit.attrs["eps"] > 0
    assert "accept" in fit.attrs["stopped_because"] or "budget" in fit.attrs["stopped_because"]
    assert_posterior(fit, "k", stats.gamma(9, scale=1 / 3))


def test_series_have_their_own_constants_starts_and_gaps():
    data = pd.DataFrame(
        [("a", 1, 0, 0), ("a", 1, 1, np.nan), ("a", 1, 2, 3), ("b", 3, 0, 10), ("b", 3, 1, 14)],
        columns=["series", "dose", "time", "X"],
    )
    with pytest.warns(pj.ProppaWarning, match="starts X at 10"):
        fit = pj.infer(BIRTHS, data, method="abc", eps=0, n_samples=10_000, seed=1)
    assert_posterior(fit, "k", stats.gamma(9, scale=1 / 6))
    with pytest.warns(pj.ProppaWarning, match="The fit took X, dose"):
        pj.predict(BIRTHS, fit, [1], n_paths=1)


def test_count_restarts_at_a_blank_row():
    model = BIRTHS.extend("observable born = count(birth);")
    data = pd.DataFrame({"time": [5, 7], "born": [np.nan, 7]})
    fit = pj.infer(model, data, method="abc", eps=0, n_samples=5000, seed=1)
    assert_posterior(fit, "k", stats.gamma(9, scale=1 / 3))


@pytest.mark.parametrize(
    "options",
    [
        {"summary": lambda table: table[-1], "eps": 0},
        {"summary": lambda table: {"last": table[-1, 0]}},
        {"distance": lambda simulated, data: jnp.abs(simulated - data)[-1, 0], "eps": 0.5},
    ],
)
def test_a_sufficient_summary_loses_nothing(options):
    data = pd.DataFrame({"time": np.linspace(0, 2, 8), "X": np.arange(8)})
    fit = pj.infer(BIRTHS, data, method="abc", n_samples=5000, seed=1, **options)
    assert fit.attrs["eps"] in (0, 0.5)
    assert_posterior(fit, "k", stats.gamma(9, scale=1 / 3))


@all_samplers
def test_a_discrete_parameter_is_inferred_beside_a_continuous_one(method):
    model = BIRTHS.extend("n = Poisson(4); X[n]")
    fit = pj.infer(model, SEVEN[1:], method=method, eps=0, n_samples=10_000, seed=1)
    starts = np.arange(8)
    chances = stats.poisson(4).pmf(starts) * stats.nbinom(2, 1 / 3).pmf(7 - starts)
    assert_mean(fit.posterior["n"], chances @ starts / chances.sum(), pj.summary(fit).loc["n", "ess"])


@pytest.mark.parametrize("configured", [False, True])
def test_chains_keep_a_flat_target_flat_up_to_its_edges(tmp_path, configured):
    (tmp_path / "settings").write_text("proposal k = 0.2" * configured)
    (tmp_path / "flat.proppa").write_text(
        "k = Uniform(0, 1); kineticLawOf r : 0 * k; X = r >>; X[7] configure(settings);"
    )
    fit = pj.infer(
        pj.load(tmp_path / "flat.proppa"), SEVEN[1:], method="abc-mcmc", eps=1, n_samples=10_000, seed=1
    )
    assert_mean(np.abs(fit.posterior["k"] - 0.5) > 0.4, 0.2, pj.summary(fit).loc["k", "ess"])


def test_a_change_of_units_changes_nothing():
    def fit(small, large):
        reactions = {"a": (" -> X", f"a / {small}"), "b": (" -> Y", f"b / {large}")}
        priors = {"a": dist.Uniform(0, 10 * small), "b": dist.Exponential(0.2 / large)}
        data = pd.DataFrame({"time": [1], "X": [3], "Y": [6]})
        return pj.infer(
            pj.Model(reactions, {"X": 0, "Y": 0}, priors), data, method="abc", eps=0, seed=1
        ).posterior

    plain, scaled = fit(1, 1), fit(1e-7, 1e9)
    np.testing.assert_allclose(scaled["a"] / 1e-7, plain["a"], rtol=1e-6)
    np.testing.assert_allclose(scaled["b"] / 1e9, plain["b"], rtol=1e-6)


def test_an_effect_inside_an_exponential_may_be_negative():
    model = pj.parse("b = Normal(0, 1); x = 2; kineticLawOf r : 100 * exp(b * x); X = r >>; X[0]")
    fit = pj.infer(model, pd.DataFrame({"time": [1], "X": [14]}), method="abc", eps=0, seed=1)
    assert (fit.posterior["b"] < 0).all()


@all_samplers
def test_a_threshold_out_of_reach_ends_within_the_budget(method):
    impossible = pd.DataFrame({"time": [1, 2], "X": [5, 2]})
    with pytest.warns(pj.ProppaWarning, match="eps = 0 was not reached.*10,000 simulations"):
        fit = pj.infer(BIRTHS, impossible, method=method, eps=0, max_simulations=10_000, seed=1)
    assert fit.attrs["n_simulations"] <= 10_000
    assert fit.attrs["target_met"] == 0
    assert 3 <= fit.sample_stats["distance"].max() <= fit.attrs["eps"]


def test_too_few_particles_still_give_an_honest_result():
    names = "abcdefgh"
    reactions = {f"make_{name}": (f" -> {name.upper()}", name) for name in names}
    model = pj.Model(
        reactions, dict.fromkeys(names.upper(), 0), dict.fromkeys(names, dist.LogUniform(1, 1e3))
    )
    data = pd.DataFrame({"time": [1], **{name: [30] for name in names.upper()}})
    with pytest.warns(pj.ProppaWarning, match="not reached, because"):
        fit = pj.infer(model, data, method="abc", eps=0, n_particles=10, max_simulations=20_000, seed=1)
    n_distinct = len(np.unique(fit.posterior["a"]))
    assert all(np.isfinite(fit.posterior[name]).all() for name in names)
    assert fit.attrs["ess"] <= n_distinct < 200
    assert pj.summary(fit)["ess"].median() < 2 * n_distinct


def test_proposals_with_a_negative_propensity_are_rejected_and_counted():
    with pytest.warns(pj.ProppaWarning, match="cut off.*reaction 'birth'"):
        fit = pj.infer(NEGATIVE, SEVEN, method="abc-rejection", eps=0, seed=1)
    share, n = stats.gamma(2).cdf(1), fit.attrs["n_simulations"]
    assert fit.posterior["k"].min() > 1
    assert abs(fit.attrs["n_cut_off"] / n - share) < Z * np.sqrt(share * (1 - share) / n)


@pytest.mark.parametrize("method", ["abc-rejection", "abc-mcmc"])
def test_sifting_on_the_device_changes_no_result(monkeypatch, method):
    def fit():
        with pytest.warns(pj.ProppaWarning, match="cut off") as notices:
            found = pj.infer(NEGATIVE, SEVEN, method=method, eps=2, max_events=9, seed=1)
        return found, [str(notice.message) for notice in notices]

    on_host, notices = fit()
    monkeypatch.setattr(sifting, "on_device", lambda: True)
    on_device, same_notices = fit()
    assert_same_fit(on_device, on_host)
    assert notices == same_notices
    assert "reaction 'birth'" in notices[0]
    assert "cap of 9 events" in notices[0]


def test_a_model_that_always_fails_is_an_error():
    with pytest.raises(pj.ProppaError, match="No simulation.*reaction 'birth'"):
        pj.infer(BIRTHS.extend("kineticLawOf birth : k * (X - 1);"), SEVEN, method="abc", seed=1)


@pytest.mark.slow
def test_the_cap_on_events_rises_when_the_posterior_needs_it():
    model = BIRTHS.extend("k = Uniform(5e5, 1.5e6);")
    data = pd.DataFrame({"time": [1], "X": [1.1e6]})
    fit = pj.infer(model, data, method="abc-rejection", eps=2e5, n_samples=100, seed=1)
    assert_mean(fit.posterior["k"], 1.1e6)


@pytest.mark.slow
def test_the_cap_on_events_does_not_hide_a_busy_mode():
    reactions = {"a": ("A -> B", "1.2e6 * H(k - 0.5) * A"), "b": ("B -> A", "1.2e6 * B"), "c": (" -> X", "1")}
    model = pj.Model(reactions, {"A": 1, "B": 0, "X": 0}, {"k": dist.Uniform(0, 1)})
    fit = pj.infer(
        model, pd.DataFrame({"time": [1], "X": [1]}), method="abc-rejection", eps=0, n_samples=100, seed=1
    )
    assert abs((fit.posterior["k"] > 0.5).mean() - 0.5) < Z * 0.05


@pytest.mark.parametrize("method", ["abc-smc", "abc-mcmc"])
def test_a_prior_that_rounds_to_its_edges_keeps_its_weights(method):
    prior = stats.beta(0.01, 0.01)
    model = BIRTHS.extend("k = Beta(0.01, 0.01);")
    fit = pj.infer(
        model, pd.DataFrame({"time": [1], "X": [0]}), method=method, eps=0, n_samples=10_000, seed=1
    )
    k = prior.ppf((np.arange(10_000) + 0.5) / 10_000)
    assert_mean(
        fit.posterior["k"] > 0.5, np.average(k > 0.5, weights=np.exp(-k)), pj.summary(fit).loc["k", "ess"]
    )


def test_data_that_the_model_cannot_give_are_no_success():
    with pytest.warns(pj.ProppaWarning, match="unable to give the data"):
        pj.infer(BIRTHS, pd.DataFrame({"time": [1], "X": [-3]}), method="abc", max_simulations=10**5, seed=1)


def test_a_seed_repeats_a_fit():
    first = pj.infer(BIRTHS, SEVEN, method="abc")
    again = pj.infer(BIRTHS, SEVEN, method="abc", seed=first.attrs["seed"])
    np.testing.assert_array_equal(first.posterior["k"], again.posterior["k"])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_reads_the_fit():
    import arviz

    fit = pj.infer(BIRTHS, SEVEN, method="abc-mcmc", eps=0, seed=1)
    assert float(arviz.summary(fit).loc["k", "mean"]) == pytest.approx(
        fit.posterior["k"].mean().item(), abs=0.06
    )
    assert {"jax_version", "proppa_jax_version", "executor"} <= fit.attrs.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pmmh"}, "'pmmh' is not built yet"),
        ({"method": None}, "'auto' is not built yet"),
        ({"method": "abc-scm"}, "Did you mean 'abc-smc'"),
        ({"epsilon": 1}, "no option 'epsilon'"),
        ({"eps": -1}, "eps must be"),
        ({"n_samples": 0}, "n_samples must be"),
        ({"method": "abc-mcmc", "n_chains": 7}, "cannot share"),
        ({"summary": np.log}, "jax.numpy"),
        ({"summary": lambda table: table * jnp.nan}, "not finite"),
        ({"distance": lambda simulated, data: simulated - data}, "one number"),
        ({"distance": lambda simulated, data: (simulated - data).sum()}, "must not be negative"),
        ({"data": None}, "no data"),
        ({"model": BIRTHS.extend("k = 1;")}, "nothing to infer"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.infer(**{"model": BIRTHS, "data": SEVEN, "method": "abc", **options})


def test_prediction_follows_the_posterior_predictive():
    fit = pj.infer(BIRTHS, SEVEN, method="abc-rejection", eps=0, n_samples=10_000, seed=1)
    counts = pj.predict(BIRTHS, fit, [1], seed=2)["counts"].values[:, 0]
    assert_follows(counts, {(n,): stats.nbinom(9, 3 / 4).pmf(n) for n in range(60)})
    assert not pj.predict(BIRTHS, fit, [1], params={"dose": 0}, n_paths=5)["counts"].any()


def test_prediction_keeps_each_draw_together():
    model = BIRTHS.extend("dose = Uniform(0, 100);")
    k = np.linspace(0.1, 10, 5000).reshape(2, -1)
    paths = pj.predict(model, {"k": k, "dose": 5 / k, "unrelated": np.zeros(3)}, [1], seed=1)
    assert_sd(paths["counts"], np.sqrt(5))
    with pytest.raises(pj.ProppaError, match="one shape"):
        pj.predict(model, {"k": [1, 2], "dose": [1]}, [1])
