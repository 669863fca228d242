"""Events and time in the likelihoods on moment equations, in fits and in forecasts."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.formats.binding import bind
from tests.reference import Z, assert_follows_scipy, assert_mean, assert_sd
from tests.test_events_continuous import assert_gradients

pytestmark = pytest.mark.filterwarnings("error::proppa_jax.ProppaWarning")

# X arrives at a rate that ramps, and that an event doubles. It is halved and dosed at `start`.
ARRIVALS = pj.Model(
    {"arrive": ("-> X", "k * time")},
    initial={"X": 20},
    parameters={"k": "LogNormal(1, 1)", "dose": 10, "start": 2, "gain": 1},
    measures={"y": "Gaussian(gain * X, 2)", "new": "Gaussian(count(arrive), 1)"},
).extend("at start : X = X / 2 + dose, k = 2 * k, gain = 3;")
DOSES = pd.DataFrame(
    {
        "series": ["a"] * 3 + ["b"] * 3,
        "dose": [10] * 3 + [40] * 3,
        "start": [2] * 3 + [0.5] * 3,
        "time": [1, 2, 3] * 2,
        "y": [21, 70, 125, 160, 185, 230],
        "new": [2, 4, 14, np.nan, 9, 16],
    }
)


def joint_gaussian(rows, k):
    """The mean and covariance of one series' y and new, from independent Poisson arrivals between stops."""
    dose, start, times = rows["dose"].iloc[0], rows["start"].iloc[0], rows["time"].values[:, None]
    edges = np.unique([0, start, *times[:, 0]])
    ends, fired = edges[1:], times >= start
    arrivals = k * np.diff(edges**2) / 2 * np.where(ends > start, 2, 1)
    gain = np.where(fired, 3, 1)
    in_y = gain * (ends <= times) * np.where(fired & (ends <= start), 0.5, 1)
    weights = np.vstack([in_y, (ends <= times) & (ends > np.vstack([0, times[:-1]]))])
    offsets = np.append(gain * np.where(fired, 10 + dose, 20), np.zeros(len(times)))
    return offsets + weights @ arrivals, (weights * arrivals) @ weights.T, np.repeat([4.0, 1.0], len(times))


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("method", ["ode", "lna", pytest.param("normal", marks=pytest.mark.long)])
def test_series_with_their_own_doses_and_event_times(method):
    expected = []
    for _, rows in DOSES.groupby("series"):
        (mean, covariance, noise), cells = joint_gaussian(rows, 3), np.append(rows["y"], rows["new"])
        seen, total = ~np.isnan(cells), covariance * (method != "ode") + np.diag(noise)
        expected.append(stats.multivariate_normal.logpdf(cells[seen], mean[seen], total[np.ix_(seen, seen)]))
    terms = pj.log_likelihood(ARRIVALS, DOSES, method=method).pointwise({"k": 3.0})
    np.testing.assert_allclose(terms.reshape(2, -1).sum(axis=1), expected, 1e-6)


@pytest.mark.long
@pytest.mark.usefixtures("x64")
def test_the_filter_has_gradients_by_a_dose_and_by_its_time():
    score = pj.log_likelihood(ARRIVALS, DOSES[["time", "y", "new"]][:3], method="lna")
    assert_gradients(score, {"k": 3.0, "dose": 11.0, "start": 1.6})


@pytest.mark.long
@pytest.mark.usefixtures("x64")
def test_snapshots_and_a_process_follow_the_events():
    rows = DOSES[:3]
    mean, covariance, noise = (part[:3] for part in joint_gaussian(rows, 3))
    covariance = covariance[:, :3] + np.diag(noise)
    cells = pj.read_data(rows[["time", "y"]], snapshots=True)
    expected = stats.norm.logpdf(rows["y"], mean, np.sqrt(np.diag(covariance)))
    np.testing.assert_allclose(pj.log_likelihood(ARRIVALS, cells).pointwise({"k": 3.0}), expected, 1e-6)
    process = pj.Process(ARRIVALS, [1, 2, 3], params={"k": 3.0}, columns=["y"])
    drawn = np.asarray(process.sample(jax.random.key(0), (3000,)))[..., 0]
    for weights in ([1, 0, 0], [0, 1, 0], [0, 0, 1], [-1.5, 1, 0]):
        assert_mean(drawn @ weights, mean @ weights)
        assert_sd(drawn @ weights, np.sqrt(weights @ covariance @ weights))


SWITCH = pj.Model({"turn": ("A -> B", "0.5 * A")}, initial={"A": 100, "B": 0}, parameters={"dose": 30})


@pytest.mark.long
@pytest.mark.usefixtures("x64")
def test_an_event_moves_a_conserved_total_or_frees_it():
    model = SWITCH.extend("at 1.5 : A = A + dose; at 2.5 : B = 0;")
    rows = pd.DataFrame({"time": [1, 2, 3], "A": [60, 58, 37], "B": [40, 72, 9]})
    score = pj.log_likelihood(model, rows)
    needed = pj.log_likelihood(model, rows.assign(B=[np.nan, np.nan, 9]))
    np.testing.assert_allclose(score(), needed(), 1e-9)
    assert -15 < score() < -5
    assert score({"dose": 31.0}) == -np.inf


def test_a_row_at_time_zero_includes_the_events_there_once():
    model = SWITCH.extend("at 0 : A = A + dose;")

    def start(model, **columns):
        data = bind(model.network, pd.DataFrame({"time": [0, 1]} | columns))
        return data.starts[0], data.values[0, 0]

    np.testing.assert_equal(start(model, A=[130, 80]), ([100, np.nan], [np.nan]))
    with pytest.warns(pj.ProppaWarning, match="replace the model's"):
        np.testing.assert_equal(start(model, A=[140, 80], B=[2, 62])[0], [110, 2])
    np.testing.assert_equal(start(model.extend("dose = Gamma(30, 1);"), A=[125, 80]), ([np.nan] * 2, [125]))
    with pytest.raises(pj.ProppaError, match="after the events at time 0, which give 7"):
        start(SWITCH.extend("at 0 : A = 7;"), A=[100, 4])


@pytest.mark.usefixtures("x64")
def test_what_a_likelihood_cannot_follow_is_refused(tmp_path):
    rows = pd.DataFrame({"time": [1, 9], "A": [60, 1]})
    (tmp_path / "u.csv").write_text("time,u\n0,1\n5,2\n")
    (tmp_path / "short.proppa").write_text("input u = linear(u.csv); kineticLawOf r : u * A; A = r <<; A[99]")
    with pytest.raises(pj.ProppaError, match="runs from 0 to 5"):
        bind(pj.load(tmp_path / "short.proppa").network, rows)
    for text, reason in [("when A < 5 : B = 0;", "cannot honour"), ('deterministic("moles.");', "moles")]:
        for method in ("lna", "normal", "exact"):
            with pytest.raises(pj.ProppaError, match=reason):
                pj.log_likelihood(SWITCH.extend(text), rows, method=method)
            with pytest.raises(pj.ProppaError, match=reason):
                pj.Process(SWITCH.extend(text), [1], method=method)


@pytest.mark.long
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("method", ["ode", "lna"])
def test_a_fit_rejects_a_solve_that_passes_a_bound(method):
    model = pj.Model({"fill": ("-> X", "k")}, initial={"X": 0}, parameters={"k": 1})
    model = model.extend("species X : upper = 10; measure X ~ Gaussian(X, 1);")
    score = pj.log_likelihood(model, pd.DataFrame({"time": [2], "X": [9.0]}), method=method)
    assert np.isfinite(score({"k": 4.0}))
    assert "past its bound" in score.explain({"k": 6.0})


DEATH = pj.Model(
    {"die": ("X -> Y", "k * X")}, initial={"X": 3000, "Y": 0}, parameters={"k": "Exponential(1)"}
)
HALVING = {"k": np.full(2000, np.log(2))}
SEEN = pd.DataFrame({"time": [1], "X": [1500]})


@pytest.mark.long
def test_a_forecast_follows_interventions_from_the_last_row():
    model = DEATH.extend(
        "at 0.5 : Y = Y + 5; at 2 : k = 2 * k; when time > 1 & X < 2000 : Y = Y + 100; species Rate = k;"
    )
    counts = pj.forecast(model, HALVING, [0.25, 1, 3], data=SEEN, method="lna", seed=1)["counts"]
    assert (counts.sel(species=["X", "Y"]).sum("species") == [3000, 3005, 3105]).all()
    np.testing.assert_allclose(counts.sel(species="Rate")[0], np.log(2) * np.array([1, 1, 2]))
    assert_follows_scipy(counts.sel(species="X", time=3).values, stats.binom(1500, 1 / 8))
    with pytest.raises(pj.ProppaError, match="add 'time > 1 &'"):
        pj.forecast(DEATH.extend("when X < 100 : k = 0;"), HALVING, [3], data=SEEN)


@pytest.mark.long
def test_a_forecast_resumes_time_and_numbers_set_from_the_state():
    model = pj.Model(
        {"die": ("X ->", "k * X"), "ramp": ("-> Z", "gain * time")},
        initial={"X": 3000, "Z": 0},
        parameters={"k": "Exponential(1)", "gain": 0},
    ).extend("at 1 : gain = X / 150; species Gain = gain;")
    counts = pj.forecast(model, HALVING, [0.5, 1, 3], data=SEEN, method="lna", seed=2)["counts"]
    np.testing.assert_allclose(counts.sel(species="Gain").mean("path"), [0, 10, 10], 1e-4)
    assert_follows_scipy(counts.sel(species="Z", time=3).values, stats.poisson(40))


@pytest.mark.long
def test_a_fit_finds_a_dose_and_its_time_and_serves_a_changed_model():
    times, rng = np.arange(1.0, 13), np.random.default_rng(0)
    model = pj.Model(
        {"decay": ("X ->", "0.3 * X")},
        initial={"X": 0},
        parameters={"start": "Uniform(0, 12)", "dose": "Uniform(0, 100)"},
        measures={"y": "Gaussian(X, 1)"},
    ).extend("at start : X = X + dose;")
    y = 50 * np.exp(-0.3 * (times - 3.4)) * (times >= 3.4) + rng.normal(size=len(times))
    data = pd.DataFrame({"time": times, "y": y})
    fit = pj.infer(model, data, method="ode", n_samples=800, seed=1, progress=False)
    # The data fix dose * exp(0.3 * start), and that the event falls between the rows at 3 and 4.
    law, start = stats.truncexpon(0.3, 3, 1 / 0.3), fit.posterior["start"].values
    assert abs(start.mean() - law.mean()) < Z * law.std() / np.sqrt(pj.summary(fit)["ess"]["start"])
    assert start.min() < 3.05 < 3.95 < start.max()
    changed = model.extend("left = Uniform(1, 2); at 14 : X = left; at 6 : X = 2 * X;")
    with pytest.warns(pj.ProppaWarning, match="made without 'at 6 : X = 2 . X'|no draws of left") as notices:
        later = pj.forecast(changed, fit, [12, 14], n_paths=4, seed=1)
    assert (later["counts"][:, 0] > 6).all()
    np.testing.assert_allclose(later["counts"][:, 1, 0], later["params"].sel(parameter="left"))
    assert len(notices) == 2
    with pytest.raises(pj.ProppaError, match="lacks left"):
        pj.forecast(changed.extend("at 2 : X = left;"), fit, [14])
