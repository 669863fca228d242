"""A run that is broken off again and again ends as an unbroken one does."""

import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import proppa_jax as pj
from proppa_jax.formats import checkpoints, trees
from proppa_jax.inference import gradient_fit
from proppa_jax.inference.abc import driver
from proppa_jax.inference.abc.trials import Trials
from proppa_jax.inference.checkpoint import Checkpoint
from proppa_jax.inference.density import Density
from tests.interruption import BIRTHS, FITS, STORED, assert_same_fit, in_attempts, interrupted
from tests.reference import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")


def counting(monkeypatch, owner, name):
    """The calls of a method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(1) or method(*given, **named))
    return calls


@pytest.mark.parametrize("method", ["abc-smc", "abc-rejection", "abc-mcmc"])
@pytest.mark.parametrize("eps", [0, "auto"])
def test_abc_resumes_after_every_step_and_repeats_none(tmp_path, monkeypatch, method, eps):
    monkeypatch.setattr(driver, "_FIRST_CAP", 10)  # so low that a second round must raise it
    call = {**FITS[method], "eps": eps, "min_acceptance": 0.05, "seed": 1}
    batches = counting(monkeypatch, Trials, "_account")
    unbroken, n_batches = pj.infer(**call), len(batches)
    fit, n_attempts, parts = in_attempts(tmp_path, 1, **call)
    assert_same_fit(fit, unbroken)
    assert "/rounds/" in {part.removeprefix("/fit/work") for part in parts.split()}
    assert n_attempts > 5
    assert len(batches) == 2 * n_batches


def test_counts_of_failures_survive(tmp_path):
    call = {**FITS["abc-smc"], "max_events": 9, "seed": 1}
    with pytest.warns(pj.ProppaWarning, match="proposals were cut off"):
        fit = in_attempts(tmp_path, 2, **call)[0]
    assert_same_fit(fit, pj.infer(**call))


def test_nuts_resumes_in_the_search_the_warm_up_and_the_careful_rerun(tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_fit, "_is_doubtful", lambda draws: True)
    call = {**FITS["nuts"], "seed": 1}
    evaluations = counting(monkeypatch, Density, "__call__")
    unbroken, n_evaluations = pj.infer(**call), len(evaluations)
    fit, n_attempts, parts = in_attempts(tmp_path, 97, **call)
    assert_same_fit(fit, unbroken)
    assert (fit.attrs["n_modes"], fit.attrs["thinning"]) == (2, 3)
    assert n_attempts > 20
    assert "search/modes/work" in parts
    assert len(evaluations) < 2.05 * n_evaluations


@pytest.mark.long
def test_nuts_resumes_on_a_truncation_that_grew(tmp_path, monkeypatch):
    # With no margin around the mode, the draws outgrow the first space that serves it.
    monkeypatch.setattr(gradient_fit, "_REACH", 0.01)
    model = pj.parse("k = Gamma(1, 0.1); kineticLawOf r : k; X = r >>; X[0] measure y ~ Binomial(X, 0.1);")
    call = {"model": model, "data": pd.DataFrame({"time": [1], "y": [4]}), "method": "exact", "seed": 1}

    def is_last_round(_, state):
        rounds, chain = (state.get(f"/fit/work/rounds/{part}") for part in ("", "draws/work/chain 0/"))
        return rounds and chain and chain[0][2] > 100

    with pytest.raises(KeyboardInterrupt), interrupted(is_last_round):
        pj.infer(**call, checkpoint=tmp_path)
    [_, _, served], _ = stored_state(tmp_path)["/fit/work/rounds/"]
    assert served
    assert_same_fit(pj.infer(**call, checkpoint=tmp_path), pj.infer(**call))


def test_a_program_resumes_and_is_told_from_another(tmp_path):
    def program(y, sd=1.0):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, sd)), 1), obs=y)

    call = {"model": program, "data": jnp.ones(1), "method": "abc-rejection", "eps": 0.05, "seed": 1}
    with pytest.raises(KeyboardInterrupt), interrupted(lambda step, _: step == 3):
        pj.infer(**call, checkpoint=tmp_path)
    with pytest.raises(pj.ProppaError, match="the data of 'y' has changed; the program has changed"):
        pj.infer(**{**call, "data": (jnp.zeros(1), 2.0)}, checkpoint=tmp_path)
    assert_same_fit(pj.infer(**call, checkpoint=tmp_path), pj.infer(**call))


@pytest.mark.parametrize("name", ["abc-smc", "nuts"])
def test_a_finished_run_comes_back_with_its_seed_and_no_work(tmp_path, monkeypatch, name):
    with suppress(KeyboardInterrupt), interrupted(lambda step, _: step == 3):
        pj.infer(**FITS[name], checkpoint=tmp_path)
    fit = pj.infer(**FITS[name], checkpoint=tmp_path)
    assert_same_fit(fit, pj.infer(**FITS[name], seed=fit.attrs["seed"]))
    monkeypatch.delattr(driver, "run")
    monkeypatch.delattr(gradient_fit, "sample")
    assert_same_fit(pj.infer(**FITS[name], checkpoint=tmp_path), fit)


@pytest.mark.parametrize("stored", sorted(path.name for path in STORED.iterdir()))
def test_checkpoints_of_earlier_releases_resume(tmp_path, monkeypatch, stored):
    call = next(call for name, call in FITS.items() if name in stored)
    steps = counting(monkeypatch, Checkpoint, "keep")
    fit = pj.infer(**call, checkpoint=shutil.copytree(STORED / stored, tmp_path / "old"))
    n_steps = len(steps)
    pj.infer(**call, seed=7, checkpoint=tmp_path / "new")
    assert n_steps < len(steps) - n_steps
    assert fit.attrs["seed"] == 7
    if call["model"] is BIRTHS:
        assert_mean(fit.posterior["k"], 3, pj.summary(fit).loc["k", "ess"])
    else:
        assert_mean(fit.posterior["b"] > 0, 1 / (1 + np.exp(-0.4)), pj.summary(fit).loc["b", "ess"])
        assert np.abs(np.abs(fit.posterior["b"]) - 1).max() < 0.06


def test_sigterm_leaves_a_checkpoint_and_then_reaches_the_callers_handler(tmp_path):
    call, seen = {**FITS["abc-smc"], "seed": 1}, []

    def handler(*_):
        seen.append(stored_state(tmp_path))

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        with (
            pytest.raises(KeyboardInterrupt),
            interrupted(lambda step, _: step == 4 and signal.raise_signal(signal.SIGTERM)),
        ):
            pj.infer(**call, checkpoint=tmp_path)
        assert signal.getsignal(signal.SIGTERM) is handler
        assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    [state] = seen
    assert any("descent" in part for part in state)
    with ThreadPoolExecutor(1) as pool:
        assert_same_fit(pool.submit(pj.infer, **call, checkpoint=tmp_path).result(), pj.infer(**call))


def stored_state(folder):
    content = checkpoints.read(Path(folder))
    return content and trees.from_bytes(content)["state"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "n_samples", "part"),
    [({"method": "abc-smc", "eps": 0}, 60_000, "final"), ({"method": "ode"}, 12_000, "chain")],
)
def test_a_command_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, options, n_samples, part):
    (tmp_path / "counts.csv").write_text("time,y\n1,3\n2,7\n")
    (tmp_path / "m.proppa").write_text(
        "k = Gamma(2, 1); kineticLawOf r : k; X = r >>; X[0] measure y ~ Poisson(X); observe(counts.csv);"
    )
    command = [sys.executable, "-m", "proppa_jax", "infer", "m.proppa", "-o", "fit.nc", "--checkpoint=saved"]
    command += [f"--{name}={value}" for name, value in {**options, "samples": n_samples}.items()]
    saved = tmp_path / "saved"

    def progress():
        state = stored_state(saved) or {}
        return trees.to_bytes(state) if any(part in path for path in state) else None

    for sent, status in [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        before = progress()
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as run:
            try:
                while progress() in (None, before):
                    assert run.poll() is None, run.stderr.read()
                    time.sleep(0.02)
                run.send_signal(sent)
                assert run.wait(30) == status
            finally:
                run.kill()
            assert sent == signal.SIGKILL or b"checkpoint in saved, run the same command" in run.stderr.read()
        assert not (tmp_path / "fit.nc").exists()
    subprocess.run(command, cwd=tmp_path, check=True)
    with xr.open_datatree(tmp_path / "fit.nc") as fit:
        model = pj.load(tmp_path / "m.proppa")
        unbroken = pj.infer(model, **options, n_samples=n_samples, seed=fit.attrs["seed"])
        assert fit.attrs["report"] == unbroken.attrs["report"]
        np.testing.assert_array_equal(fit["posterior"]["k"], unbroken.posterior["k"])
    assert sorted(path.name for path in saved.iterdir()) == [checkpoints.FILE, checkpoints.LOCK]


def test_a_full_disk_costs_the_checkpoint_and_not_the_run(tmp_path, monkeypatch):
    write, call = checkpoints.write, {**FITS["abc-rejection"], "seed": 1}

    def write_once(folder, content):
        if (folder / checkpoints.FILE).exists():
            raise OSError(28, "No space left on device")
        write(folder, content)

    monkeypatch.setattr(checkpoints, "write", write_once)
    with pytest.warns(pj.ProppaWarning, match="No space left on device. The run goes on"):
        fit = pj.infer(**call, checkpoint=tmp_path)
    assert_same_fit(fit, pj.infer(**call))
