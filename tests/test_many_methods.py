"""Many fits at once under each method, on an accelerator's code path, and across processes."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import proppa_jax as pj
from proppa_jax.api.data import observations_of
from proppa_jax.workflow.padding import for_moments
from tests.reference import Z, assert_mean, assert_sd
from tests.test_many import COUNTS, LINE, SETTINGS, lines

pytestmark = pytest.mark.long

ROOT = Path(__file__).resolve().parents[1]
ON_OFF = """
on = LogNormal(0, 0.7);  k = LogNormal(2, 0.7);
kineticLawOf activate : on * (1 - G);  kineticLawOf silence : 2 * G;
kineticLawOf make : k * G;  kineticLawOf decay : M;
G = activate >> + silence <<;  M = make >> + decay <<;
G[0] <*> M[0]
start(stationary);
"""
TURNOVER = """
k = LogNormal(4, 1);  d = LogNormal(0, 1);  dose = 1;
kineticLawOf make : k * dose;  kineticLawOf decay : d * X;
X = make >> + decay <<;
X[0]
"""


def assert_agree(many, label, single):
    ours, theirs = pj.summary(many).loc[label], pj.summary(single)
    for name in theirs.index:
        error = theirs["sd"][name] * np.sqrt(1 / ours["ess"][name] + 1 / theirs["ess"][name])
        assert abs(ours["mean"][name] - theirs["mean"][name]) < Z * error
        assert abs(ours["sd"][name] - theirs["sd"][name]) < Z * error


def assert_on_grid(fits, label, grids, log_density):
    """The `grids` are even in the variable whose density is given."""
    weights, table = special.softmax(log_density), pj.summary(fits).loc[label]
    for name, grid in grids.items():
        draws, mean = fits.posterior[name].sel(gene=label).values, (weights * grid).sum()
        assert_mean(draws, mean, table["ess"][name])
        assert_sd(draws, np.sqrt((weights * (grid - mean) ** 2).sum()), table["ess"][name] / 2)


def test_on_off_genes_follow_the_beta_poisson_law():
    rng = np.random.default_rng(0)
    genes = {"steady": (2, 9, 300), "bursty": (0.4, 12, 150), "sparse": (1, 8, 25)}
    cells = {label: rng.poisson(k * rng.beta(on, 2, n)) for label, (on, k, n) in genes.items()}
    table = pd.concat(pd.DataFrame({"gene": label, "M": counts}) for label, counts in cells.items())
    fits = pj.infer_many(pj.parse(ON_OFF), pj.read_data(table, snapshots=True), method="exact", seed=1)
    assert fits.attrs["target_met"] == 1
    on, k = np.exp(np.meshgrid(np.linspace(-3, 3, 200), np.linspace(0.5, 4.5, 200)))
    for label, counts in cells.items():
        log_density = stats.norm.logpdf(np.log(on), 0, 0.7) + stats.norm.logpdf(np.log(k), 2, 0.7)
        for m, n in zip(*np.unique(counts, return_counts=True), strict=True):
            mixture = special.poch(on, m) / special.poch(on + 2, m) * special.hyp1f1(2, on + 2 + m, k)
            log_density += n * (stats.poisson.logpmf(m, k) + np.log(mixture))
        assert_on_grid(fits, label, {"on": on, "k": k}, log_density)


def test_a_hidden_count_grows_its_truncation_for_timed_cells_with_their_own_doses():
    model = pj.parse(
        TURNOVER.replace("d = LogNormal(0, 1)", "d = 1") + "p = 0.2; measure y ~ Poisson(p * X ** 2 / 50);"
    )
    rng, times, dose = np.random.default_rng(1), np.repeat([0.3, 1.0], 20), np.tile([1.0, 0.5], 20)
    shape = dose * -np.expm1(-times)
    y = rng.poisson(0.2 * rng.poisson(40 * shape) ** 2 / 50)
    table = pd.DataFrame({"gene": "a", "time": times, "dose": dose, "y": y})
    fits = pj.infer_many(model, pj.read_data(table, snapshots=True), method="exact", n_samples=400, seed=1)
    k, x = np.exp(np.linspace(3, 4.5, 300)), np.arange(200)[:, None, None]
    joint = stats.poisson.pmf(x, k[:, None] * shape) * stats.poisson.pmf(y, 0.2 * x**2 / 50)
    log_density = np.log(joint.sum(axis=0)).sum(axis=1) + stats.norm.logpdf(np.log(k), 4, 1)
    assert_on_grid(fits, "a", {"k": k}, log_density)


def test_the_lna_side_by_side_as_on_a_gpu_agrees_with_a_separate_fit(monkeypatch):
    rng, tables = np.random.default_rng(3), []
    for gene, series, dose, start, n_rows in [
        (1, 0, 1, 10, 8),
        (1, 1, 2, 200, 5),
        (1, 2, 1, 0, 3),
        (2, 0, 3, 50, 12),
        (2, 1, 1, 9, 4),
    ]:
        times, counts = np.cumsum([0, *rng.uniform(0.1, 0.6, n_rows)]), [start]
        for kept in np.exp(-np.diff(times)):
            counts.append(rng.binomial(counts[-1], kept) + rng.poisson(60 * dose * (1 - kept)))
        tables.append(
            pd.DataFrame({"gene": gene, "series": series, "dose": dose, "time": times, "X": counts})
        )
    data = pd.concat(tables)
    with pytest.warns(pj.ProppaWarning, match="replace the model's"):
        single = pj.infer(
            pj.parse(TURNOVER), data[data["gene"] == 1].drop(columns="gene"), method="lna", seed=1
        )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("proppa_jax.workflow.batch._FEWEST_ACCELERATOR_FITS", 2)
    with pytest.warns(pj.ProppaWarning, match="replace the model's"):
        fits = pj.infer_many(pj.parse(TURNOVER), data, method="lna", seed=1)
    assert fits.attrs["target_met"] == 1
    assert_agree(fits, 1, single)


def test_histograms_side_by_side_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("proppa_jax.workflow.batch._FEWEST_ACCELERATOR_FITS", 4)
    table = pd.DataFrame({"gene": list("aabbbc"), "X": [0, 1, 2, 1, 1, 0]})
    fits = pj.infer_many(pj.parse(COUNTS), pj.read_data(table, snapshots=True), method="exact", seed=1)
    for label, counts in table.groupby("gene")["X"]:
        mean = (2 + counts.sum()) / (0.1 + len(counts))
        assert_mean(
            fits.posterior["k"].sel(gene=label).values, mean, pj.summary(fits).loc[(label, "k"), "ess"]
        )


def test_padding_leaves_the_density_of_series_and_snapshots_with_an_event_as_it_is(x64):
    model = pj.parse(TURNOVER + "at 1 : dose = 0; measure y ~ Poisson(X);")
    rng = np.random.default_rng(4)
    table = pd.DataFrame({"time": rng.choice([0.5, 1, 1.5, 2, 3], 30), "dose": rng.choice([1, 2, 3], 30)})
    table["y"] = np.where(rng.random(30) < 0.2, np.nan, rng.poisson(20, 30))
    data = [
        pj.read_data(table.drop_duplicates(["time", "dose"]), series="dose"),
        pj.read_data(table, snapshots=True),
    ]
    scorer, arrays = for_moments(model.network, "normal", observations_of(model, data), ())
    params = {"k": 30.0, "d": 0.8}
    padded = jax.jit(scorer.score)(params, arrays, 0).pointwise.sum()
    assert np.isfinite(padded)
    np.testing.assert_allclose(padded, pj.log_likelihood(model, data, method="normal")(params), rtol=1e-9)


def test_separate_modes_get_their_own_shares_of_the_draws():
    model = pj.parse(LINE.replace("X + b,", "X + 4 * b ** 2,").replace("Normal(0, 3)", "Normal(1, 3)"))
    table = pd.DataFrame({"gene": "a", "time": [0, 1, 2], "y": [40.0, 43, 52]})
    with pytest.warns(pj.ProppaWarning, match="2 separate modes"):
        fits = pj.infer_many(model, table, method="ode", seed=1)
    k, b = np.meshgrid(np.linspace(2, 8, 100), np.linspace(-4, 4, 2000))
    log_density = stats.norm.logpdf(k, 5, 0.5) + stats.norm.logpdf(b, 1, 3)
    log_density += sum(stats.norm.logpdf(y, k * time + 4 * b**2, 2) for time, y in enumerate(table["y"]))
    assert_on_grid(fits, "a", {"k": k, "b": b}, log_density)


@pytest.mark.parametrize("options", [{"method": "exact"}, {"method": "abc-rejection", "eps": 0}])
def test_layouts_that_cannot_be_traced_are_fitted_one_at_a_time(options):
    model = pj.parse("k = Gamma(2, 1); kineticLawOf make : k; X = make >>; X[0]")
    table = pd.DataFrame({"gene": ["a", "b"], "time": [2, -1], "X": [5, 0]})
    with pytest.warns(pj.ProppaWarning, match="1 ok, 1 bad data"):
        fits = pj.infer_many(model, table, n_samples=400, seed=1, **options)
    assert_mean(fits.posterior["k"].sel(gene="a").values, 7 / 3, pj.summary(fits).loc[("a", "k"), "ess"])


WORKER = """
import os, signal, sys, jax, numpy
folder, address, rank = sys.argv[1:]
if address:
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
from proppa_jax.inference.checkpoint import Checkpoint
from tests.test_many_methods import draws
if not address:
    Checkpoint.keep = lambda saved, state: (saved.save(state), os.kill(os.getpid(), signal.SIGKILL))
numpy.save(f"{folder}/{rank}.npy", draws(f"{folder}/checkpoint"))
"""


def draws(checkpoint):
    fits = pj.infer_many(
        pj.parse(LINE), lines(range(19)), **SETTINGS | {"n_samples": 40}, checkpoint=checkpoint
    )
    return fits.posterior["k"].values


@pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")
def test_two_processes_finish_a_killed_job_with_the_draws_of_one(tmp_path):
    def start(address, rank):
        return subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, address, str(rank)], cwd=ROOT)

    workers = [start("", 0)]
    try:
        assert workers[0].wait(600) == -signal.SIGKILL
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        workers = [start(address, rank) for rank in range(2)]
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    unbroken = draws(None)
    for rank in range(2):
        np.testing.assert_array_equal(np.load(tmp_path / f"{rank}.npy"), unbroken)
