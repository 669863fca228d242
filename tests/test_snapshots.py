import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.api.data import declared_data, observations_of
from proppa_jax.cli.describe import describe
from proppa_jax.inference.abc.cells import CellTables, DistributionComparison
from proppa_jax.simulation.sampler import Options
from tests.reference import assert_mean, assert_sd

BIRTHS = "k = Gamma(2, 0.5); dose = 1; kineticLawOf make : k * dose; X = make >>; X[0]\n"
MODEL = pj.parse(BIRTHS)


def cells(table, **options):
    return pj.read_data(pd.DataFrame(table), snapshots=True, **options)


def test_cells_that_share_their_constants_form_a_series_sorted_by_time():
    first = cells({"time": [2, 0, 1, 1], "dose": [2, None, 2, 1], "X": [5, 3, None, 7]})
    [data] = observations_of(MODEL, [first, cells({"X": [9]})])
    assert (data.snapshots, data.labels) == (True, ("dose=1", "dose=2"))
    assert (data.n_rows.tolist(), data.constants["dose"].tolist()) == ([3, 2], [1, 2])
    assert data.times.tolist() == [[0, 0, 1], [1, 2, 2]]
    np.testing.assert_array_equal(data.values[..., 0], [[3, 9, 7], [np.nan, 5, np.nan]])
    assert np.isnan(data.starts).all()


def test_a_model_names_both_kinds_and_options_reach_both(tmp_path):
    (tmp_path / "runs.csv").write_text("time,run,n\n1,a,4\n1,b,9\n")
    (tmp_path / "cells.csv").write_text("X\n4\n4\n5\n")
    (tmp_path / "m.proppa").write_text(BIRTHS + "snapshots(cells.csv) observe(runs.csv)")
    model = pj.load(tmp_path / "m.proppa")
    tables = declared_data(model, series="run", columns={"n": "X"})
    assert repr(tables).startswith("Data with 2 series and 3 cells")
    assert [(d.snapshots, d.n_rows.tolist()) for d in observations_of(model, tables)] == [
        (False, [1, 1]),
        (True, [3]),
    ]
    only = MODEL.extend(f"snapshots({tmp_path / 'cells.csv'});")
    assert "snapshots: 3 cells of X" in describe(only)
    with pytest.warns(pj.ProppaWarning, match="read as snapshots"):
        assert declared_data(only, [tmp_path / "cells.csv"]).tables[0].snapshots


@pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")
@pytest.mark.parametrize(
    "text",
    [
        "X\n4\n5\n",
        "X\nNA\n4\n5\n",
        "X dose\n4 1\n5 1\n",
        "Plate 3\nX\n4\n5\n",
        "Counts by smFISH\n\ncell;X\na;4\nb;5\n",
        "cell,X\na,\nb,4\nc,5\n",
        "cell,X\nNA,4\nc,5\n",
    ],
)
def test_a_file_with_no_time_column_is_at_time_zero(tmp_path, text):
    (tmp_path / "cells").write_text(text)
    [data] = observations_of(MODEL, pj.read_data(tmp_path / "cells", snapshots=True))
    assert not data.times.any()
    assert data.values[~np.isnan(data.values)].tolist() == [4, 5]


def test_a_time_column_under_another_name_is_not_passed_over_in_silence():
    with pytest.warns(pj.ProppaWarning) as notices:
        observations_of(MODEL, cells({"hours": [1, 2], "X": [3, 4]}))
    assert "every cell is at time 0" in str(notices[0].message)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"X": [1], "k": [2]}, "would set 'k', which is uncertain"),
        ({"X": [1], "time": [-1]}, "before time 0"),
        ({"X": [np.nan], "time": [1]}, "every cell of X is empty"),
        ({"X": [1, 2, 3], "cell": ["a", "b", "Total"]}, "marks a summary"),
    ],
)
def test_bad_snapshots_are_refused(table, message):
    with pytest.raises(pj.ProppaError, match=message):
        observations_of(MODEL, cells(table))


def test_cells_read_as_a_time_series_are_pointed_to_snapshots():
    with pytest.raises(pj.ProppaError, match="snapshots=True"):
        observations_of(MODEL, pd.DataFrame({"time": [1, 1], "X": [3, 4]}))


def test_the_dusp1_cells_are_read(shared):
    path = shared / "data/observations/smfish_dusp1.csv"
    with pytest.warns(pj.ProppaWarning, match="Ignoring"):
        [data] = observations_of(MODEL, pj.read_data(path, columns={"RNA_nuc": "X"}, snapshots=True))
    table = pd.read_csv(path).sort_values("time", kind="stable")
    np.testing.assert_array_equal(data.times[0], table["time"])
    np.testing.assert_array_equal(data.values[0, :, 0], table["RNA_nuc"])


def test_abc_at_threshold_zero_is_exact_for_cells_beside_a_series():
    model = MODEL.extend("observable made = count(make);")
    seen = cells({"time": [1, 1, 1, 0.5], "dose": [1, 1, 1, 2], "made": [3, None, 1, 2]})
    series = pd.DataFrame({"time": [1], "X": [2]})
    fit = pj.infer(model, [seen, series], method="abc-rejection", eps=0, n_samples=500, seed=1)
    draws = fit.posterior["k"].values
    exact = stats.gamma(2 + 8, scale=1 / (0.5 + 4))
    assert_mean(draws, exact.mean())
    assert_sd(draws, exact.std())


def test_a_summary_receives_the_cells_of_one_time():
    shapes = set()

    def total(table):
        shapes.add(table.shape)
        return jnp.sum(table)

    seen = cells({"time": [1, 2, 1, 2, 1], "X": [1, 6, 4, 3, 2]})
    fit = pj.infer(MODEL, seen, method="abc-rejection", eps=0, summary=total, n_samples=500, seed=1)
    assert shapes == {(2, 1), (3, 1)}
    assert_mean(fit.posterior["k"].values, (2 + 16) / (0.5 + 7))


def test_abc_with_no_threshold_fits_stationary_cells():
    model = MODEL.extend("kineticLawOf decay : X; X = make >> + decay <<; start(stationary);")
    counts = np.random.default_rng(0).poisson(3, 40)
    options = {"n_samples": 100, "n_particles": 100, "min_acceptance": 0.2}
    fit = pj.infer(model, cells({"X": counts}), method="abc", seed=1, **options)
    exact = stats.gamma(2 + counts.sum(), scale=1 / 40.5)
    assert abs(fit.posterior["k"].mean() - exact.mean()) < exact.std()
    assert fit.posterior["k"].std() < 2 * exact.std()


def test_the_distance_is_wasserstein_over_ten_thousand_independent_cells(x64):
    model, rng = MODEL.extend("observable Y = 2 * X;"), np.random.default_rng(0)
    table = pd.DataFrame({"time": rng.choice([1, 2], 10_001), "X": rng.poisson(4, 10_001)})
    table["Y"] = np.where(rng.random(len(table)) < 0.3, np.nan, table["X"])
    tables = CellTables(model.network, observations_of(model, cells(table))[0], Options())
    trial = jnp.uint64(1), {"k": 3.0}, 1000
    groups, _ = jax.jit(tables.simulate)(*trial)
    expected = sum(
        weight * stats.wasserstein_distance(ours[~np.isnan(ours)], theirs[~np.isnan(theirs)])
        for [simulated], [data] in zip(map(np.asarray, groups), tables.data, strict=True)
        for weight, ours, theirs in zip([1, 5], simulated.T, data.T, strict=True)
    )
    distance, ending = jax.jit(DistributionComparison(tables).distance)(*trial, np.inf, np.array([1.0, 5.0]))
    assert (distance, ending.status) == (pytest.approx(expected), 0)
    assert_sd(np.asarray(groups[0])[..., 1], np.sqrt(3 * table["time"].value_counts().idxmin()))
    assert tables.bytes_per_trial < 2**20
