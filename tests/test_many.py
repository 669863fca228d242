"""Many fits at once, on models whose posteriors are known in closed form."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import proppa_jax as pj
from proppa_jax.cli import main
from proppa_jax.formats.results import read_draws
from proppa_jax.workflow import batch
from tests.reference import assert_mean, assert_sd

# A straight line with Gaussian noise, so the posterior is Gaussian too.
LINE = """
k = Normal(5, 0.5) in [0, inf];  b = Normal(0, 3);  dose = 1;  flux = k * dose;
kineticLawOf make : k * dose;
X = (make, 1) >>;
X[0]
measure y ~ Gaussian(X + b, 2);
"""
COUNTS = """
k = Gamma(2, 0.1);
kineticLawOf make : k;  kineticLawOf decay : X;
X = (make, 1) >> + (decay, 1) <<;
X[0]
start(stationary);
"""
SETTINGS = {"method": "ode", "n_samples": 400, "seed": 1}


def lines(labels):
    tables = []
    for place, label in enumerate(labels):
        rng = np.random.default_rng(place)
        times, dose = np.sort(rng.uniform(0, 5, 4 + 3 * place % 20)), 1 + place % 3
        y = rng.normal(5 * dose * times + 1, 2)
        y[1] = np.nan
        tables.append(pd.DataFrame({"gene": label, "time": times, "dose": dose, "y": y}))
    return pd.concat(tables, ignore_index=True)


def assert_is_the_line(draws, table, rows):
    rows = rows.dropna()
    design = np.column_stack([rows["time"] * rows["dose"], np.ones(len(rows))])
    covariance = np.linalg.inv(design.T @ design / 4 + np.diag([4, 1 / 9]))
    mean = covariance @ (design.T @ rows["y"] / 4 + [20, 0])
    for place, name in enumerate(("k", "b")):
        ess = table.loc[name, "ess"] / 2
        assert_mean(draws[name].values, mean[place], ess)
        assert_sd(draws[name].values, covariance[place, place] ** 0.5, ess)


@pytest.fixture(scope="module")
def model():
    return pj.parse(LINE)


@pytest.fixture(scope="module")
def data():
    return lines(["z", "007", "=a", "m"])


@pytest.fixture(scope="module")
def fits(model, data):
    # Rows of different data sets may come in any order.
    return pj.infer_many(
        model, data.iloc[np.argsort(data.groupby("gene").cumcount(), kind="stable")], **SETTINGS
    )


def test_each_fit_is_the_conjugate_posterior_of_its_own_rows(fits, data):
    assert fits.posterior["k"].dims == ("gene", "chain", "draw")
    assert fits.posterior["gene"].values.tolist() == ["z", "007", "=a", "m"]
    assert fits.attrs["target_met"] == 1
    table = pj.summary(fits)
    assert (table["status"] == "ok").all()
    for label, rows in data.groupby("gene"):
        draws = fits.posterior.sel(gene=label)
        assert_is_the_line(draws, table.loc[label], rows)
        np.testing.assert_allclose(draws["flux"], draws["k"] * rows["dose"].iloc[0])
        assert table.loc[(label, "b"), "mean"] == pytest.approx(float(draws["b"].mean()))


def test_bad_data_sets_leave_the_draws_of_the_others_as_they_are(model, data, fits):
    bad = {
        "text": (1.0, 1, "high"),
        "no time": (np.nan, 1, 2.0),
        "no rows": (1.0, 1, np.nan),
        "overflow": (1.0, 1, 1e200),
    }
    rows = pd.DataFrame([(label, *row) for label, row in bad.items()], columns=data.columns)
    with pytest.warns(pj.ProppaWarning, match="7 data sets: 3 ok, 1 failed, 3 bad data") as notices:
        mixed = pj.infer_many(model, pd.concat([rows, data[data["gene"] != "z"][::-1]]), **SETTINGS)
    assert len(notices) == 1
    assert mixed.attrs["target_met"] == 0
    reasons = ["'high' is not a number", "is not a time", "is empty", "No parameters were found"]
    for label, reason in zip(bad, reasons, strict=True):
        assert reason in mixed.fits["reason"].sel(gene=label).item()
        assert mixed.posterior["k"].sel(gene=label).isnull().all()
    for label in ("007", "=a", "m"):
        np.testing.assert_array_equal(
            mixed.posterior["b"].sel(gene=label), fits.posterior["b"].sel(gene=label)
        )


def test_more_data_sets_compile_nothing_more(model, fits):
    compiled = []

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        jax.jit(lambda x: x + 1)(0.5)
        assert len(compiled) == 1
        more = pj.infer_many(model, lines(range(20, 0, -1)), **SETTINGS)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert len(compiled) == 1
    assert more.posterior["gene"].values.tolist() == list(range(20, 0, -1))
    assert (more.fits["status"] == "ok").all()


def test_chains_that_cannot_mix_are_flagged(model, data, fits):
    with pytest.warns(pj.ProppaWarning, match="1 doubtful"):
        stuck = pj.infer_many(model, data[data["gene"] == "z"], **SETTINGS, target_accept=0.1)
    assert stuck.fits["reason"].item()
    assert stuck.posterior["k"].notnull().all()


def test_a_job_in_which_every_fit_fails_still_gives_a_result(model, fits):
    with pytest.warns(pj.ProppaWarning, match="1 data set: 1 failed"):
        failed = pj.infer_many(
            model, pd.DataFrame({"gene": [2.5], "time": 1, "dose": 1, "y": 1e200}), **SETTINGS
        )
    assert failed.posterior["k"].shape == (1, 4, 100)
    assert pj.summary(failed).loc[2.5, "mean"].isna().all()


def test_one_fit_can_be_selected(fits):
    pd.testing.assert_series_equal(
        pj.summary(fits.sel(gene="m"))["ess"], pj.summary(fits).loc["m", "ess"], check_names=False
    )


def test_an_interrupted_job_resumes_and_a_changed_one_is_refused(model, data, fits, tmp_path, monkeypatch):
    attempt, attempted = batch._Run._attempt, []

    def once(run, chunk):
        attempt(run, chunk._replace(tasks=chunk.tasks[:2]))
        attempted.extend(task.place for task in chunk.tasks[:2])
        raise KeyboardInterrupt

    monkeypatch.setattr(batch, "_n_cores", lambda: 1)
    monkeypatch.setattr(batch._Run, "_attempt", once)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            pj.infer_many(model, data, **SETTINGS, checkpoint=tmp_path)
    resumed = pj.infer_many(model, data, **{**SETTINGS, "seed": None}, checkpoint=tmp_path)
    assert attempted == [0, 1, 2, 3]
    np.testing.assert_array_equal(resumed.posterior["k"], fits.posterior["k"])

    changes = {
        "the data set 'm' has changed": {"data": data[:-1]},
        "the prior of b has changed": {"model": model.extend("b = Normal(0, 4);")},
        "the seed was 1, and is now 2": {"seed": 2},
        "n_samples was 400, and is now 800": {"n_samples": 800},
    }
    for difference, change in changes.items():
        with pytest.raises(pj.ProppaError, match=difference):
            pj.infer_many(**{"model": model, "data": data, **SETTINGS, **change}, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"by": "genes"}, "no column 'genes' for by=. Did you mean 'gene'"),
        ({"by": "time"}, "both the time and by="),
        ({"by": "k"}, "cannot have an axis called 'k'"),
        ({"by": None}, "by= is the name of the column"),
        ({"method": None}, "'auto' is not built yet"),
        ({"eps": 1}, "no option 'eps'"),
        ({"data": pd.DataFrame({"gene": ["a", None], "time": 1, "y": 1})}, "names no data set"),
        (
            {"data": pd.DataFrame({"gene": ["a", "b"], "time": 1, "w": 1})},
            "no column that the model observes",
        ),
        ({"data": pd.DataFrame({"gene": ["a", "b"], "time": 1, "X": 1})}, "has no noise of its own"),
    ],
)
def test_a_fault_of_the_whole_job_is_refused(model, data, change, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.infer_many(model, **{"data": data, **SETTINGS, **change})


def test_the_command_writes_a_table_or_the_whole_result(model, data, fits, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pj, "load", lambda _: model, raising=False)  # which has been compiled
    file = tmp_path / "data.csv"
    file.write_text(data.rename(columns={"time": "day"}).to_csv(index=False) + "broken,soon,1,1\n")
    words = ["batch", "line.proppa", "--data", str(file), "--by", "gene", "--time", "day", "--method", "ode"]
    for output in ([], ["-o", str(tmp_path / "fits.nc")]):
        with pytest.raises(SystemExit, match="1"):
            main([*words, "--samples", "400", "--seed", "1", *output])
    out, err = capsys.readouterr()
    assert f"line {len(data) + 2}, column 'day': 'soon' is not a number" in err
    table = pd.read_csv(io.StringIO(out), dtype={"gene": str})
    assert table["gene"].unique().tolist() == ["z", "007", "'=a", "m", "broken"]
    np.testing.assert_allclose(table["mean"][:12], pj.summary(fits)["mean"])
    with xr.open_datatree(tmp_path / "fits.nc", engine="h5netcdf") as stored:
        np.testing.assert_allclose(pj.summary(stored)["r_hat"], table["r_hat"])
        assert stored["fits"]["status"].values.tolist() == ["ok"] * 4 + ["bad data"]


def test_snapshots_of_unequal_counts_give_their_gamma_posteriors():
    rng = np.random.default_rng(2)
    cells = {"low": rng.poisson(0.3, 40), "none": np.zeros(7), "high": rng.poisson(60, 900)}
    odd = {"half": [0, 0.5], "vast": [10**7]}
    table = pd.concat(pd.DataFrame({"gene": label, "X": counts}) for label, counts in (cells | odd).items())
    with pytest.warns(pj.ProppaWarning, match="3 ok, 2 failed.*X = 0.5 cannot happen.*max_states"):
        fits = pj.infer_many(pj.parse(COUNTS), pj.read_data(table, snapshots=True), method="exact", seed=1)
    for label, counts in cells.items():
        law = stats.gamma(2 + counts.sum(), scale=1 / (0.1 + len(counts)))
        draws, ess = fits.posterior["k"].sel(gene=label).values, pj.summary(fits).loc[(label, "k"), "ess"]
        assert_mean(draws, law.mean(), ess)
        assert_sd(draws, law.std(), ess / 2)


def test_a_prediction_from_one_fit_says_what_its_data_had_set(model, tmp_path):
    table = lines(["a", "b"]).drop(columns="gene").astype({"dose": str})
    table.loc[0, "dose"] = "1.0"
    table.to_csv(tmp_path / "doses.csv", index=False)
    fits = pj.infer_many(model, tmp_path / "doses.csv", by="dose", **SETTINGS)
    assert fits.posterior["dose"].values.tolist() == [1, 2]
    fits.sel(dose=2).to_netcdf(str(tmp_path / "one.nc"))
    with pytest.warns(pj.ProppaWarning, match="The fit took dose"):
        pj.predict(model, read_draws(tmp_path / "one.nc"), [1], method="ode", n_paths=2)
    with pytest.raises(pj.ProppaError, match=r"fits.sel\(dose=1\)"):
        pj.predict(model, fits, [1])


def test_a_mistyped_option_leaves_no_checkpoint(model, tmp_path):
    with pytest.raises(pj.ProppaError, match="sssa"):
        pj.infer_many(model, lines(["a"]), method="abc", simulator="sssa", checkpoint=tmp_path)
    assert not (tmp_path / "proppa.checkpoint").exists()
