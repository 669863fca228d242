import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from tests.reference import ALPHA, Z, assert_follows_scipy, assert_mean, assert_sd

DEATH = pj.parse(
    "k = Exponential(1); kineticLawOf die : k * X; X = die <<; Y = die >>; X[n] <*> Y[0] n = 30;"
)
HALVING = {"k": np.full(4000, np.log(2))}
SIR = pj.Model(
    reactions={"infect": ("S + I -> 2 I", "beta * S * I / 30"), "recover": ("I -> R", "I")},
    initial={"S": 29, "I": 1, "R": 0},
    parameters={"beta": "Gamma(8, 4)"},
    measures={"cases": "Binomial(count(infect), 0.7)"},
)


def test_exact_paths_bridge_the_rows_and_then_go_on():
    data = pd.DataFrame({"time": [2], "X": [12]})
    paths = pj.forecast(DEATH, HALVING, [0, 1, 2, 3], data=data, seed=1)
    left = paths["counts"].sel(species="X").values
    assert paths.attrs["method"] == "exact"
    assert paths["counts"].dims == ("path", "time", "species")
    assert (left[:, [0, 2]] == [30, 12]).all()
    assert_follows_scipy(left[:, 1] - 12, stats.binom(18, 1 / 3))
    assert_follows_scipy(left[:, 3], stats.binom(12, 1 / 2))


def test_gaussian_paths_become_counts_that_keep_their_total():
    data = pd.DataFrame({"series": ["a", "b"], "n": [3000, 900], "time": [2, 1], "X": [780, 440]})
    counts = pj.forecast(DEATH, HALVING, [1, 2, 3], data=data, method="lna", seed=1)["counts"]
    assert (counts.sum("species").transpose(..., "series") == [3000, 900]).all()
    assert (counts % 1 == 0).all()
    assert_mean(counts.sel(series="a", species="X", time=1), 780 + 2220 / 3)
    assert_sd(counts.sel(series="a", species="X", time=1), np.sqrt(2220 * 2 / 9))
    assert_mean(counts.sel(series="b", species="X", time=3), 110)


def test_the_rate_equations_go_on_as_they_began():
    model, data = DEATH.extend("measure X ~ Gaussian(X, 1);"), pd.DataFrame({"time": [1], "X": [14.0]})
    paths = pj.forecast(model, HALVING, [1, 3], data=data, method="ode", n_paths=3, seed=1)
    np.testing.assert_allclose(paths["counts"].sel(species="X"), [[15, 3.75]] * 3, rtol=1e-5)


@pytest.mark.long
def test_no_path_forgets_an_outbreak_that_was_seen():
    fit = pj.infer(
        SIR, pd.DataFrame({"time": [1, 2], "cases": [4, 8]}), method="abc", eps=0, n_samples=128, seed=1
    )
    paths = pj.forecast(SIR, fit, [1.5, 4], n_paths=128, seed=1)
    infected = 29 - paths["counts"].sel(species="S")
    assert (infected.sel(time=4) >= 12).all()
    assert (pj.predict(SIR, fit, [4], seed=1)["counts"].sel(species="S") == 29).any()
    # The second interval spans the last row.
    assert_mean(paths["observed"].sel(column="cases", time=4) - 0.7 * infected.diff("time").squeeze(), 0)


def test_draws_that_cannot_explain_the_data_fail_aloud():
    with pytest.warns(pj.ProppaWarning, match="1 of 2 paths failed"):
        paths = pj.forecast(DEATH, {"k": [0.0, 1.0]}, [3], data=pd.DataFrame({"time": [2], "X": [12]}))
    assert paths["counts"].isnull().any(["time", "species"]).values.tolist() == [True, False]


def test_a_forecast_needs_a_time_series():
    with pytest.raises(pj.ProppaError, match="needs time series"):
        pj.forecast(DEATH, HALVING, [1])
    with pytest.raises(pj.ProppaError, match="separate cells"):
        pj.forecast(DEATH, HALVING, [1], data=pj.read_data(pd.DataFrame({"X": [30]}), snapshots=True))


@pytest.mark.long
def test_exact_posteriors_and_forecasts_are_calibrated():
    """Truths from the prior have uniform ranks among the draws. Data sets that coincide share one fit."""
    model = pj.parse(
        "k = Gamma(3, 4); kineticLawOf die : k * X; X = die <<; X[5] measure y ~ Binomial(X, 0.4);"
    )
    truth = pj.simulate(model, [1, 2], n_paths=4000, seed=1)
    seen, rng = truth["observed"].sel(column="y", time=1).values, np.random.default_rng(0)
    ranks, covered = [], []
    for value in range(3):  # the ranks are uniform given any event about the data
        fit = pj.infer(
            model, pd.DataFrame({"time": [1], "y": [value]}), method="exact", n_samples=8000, seed=value
        )
        later = pj.forecast(model, fit, [2], seed=value)["counts"].values.ravel()
        cases = truth.isel(path=np.flatnonzero(seen == value)[:200])
        ranks += [(fit.posterior["k"].values < k).mean() for k in cases["params"].values.ravel()]
        for count in cases["counts"].sel(time=2).values.ravel():
            covered.append(0.05 < (later < count).mean() + rng.random() * (later == count).mean() < 0.95)
    assert stats.kstest(ranks, "uniform").pvalue > ALPHA
    assert abs(np.mean(covered) - 0.9) < Z * np.sqrt(0.09 / len(covered))
