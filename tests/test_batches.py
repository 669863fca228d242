"""Streams of simulations."""

import itertools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import proppa_jax as pj
from proppa_jax.executors import host

MODEL = pj.parse("k = Uniform(1, 9); c = 1; r = [c * k]; X = r >>; X[0] measure y ~ Gaussian(X, 1);")
TIMES = [1, 2, 3]


def test_batches_are_the_paths_of_one_run_however_they_are_split():
    whole = pj.simulate(MODEL, TIMES, n_paths=200, seed=3).assign_coords(path=np.arange(200))
    first = list(pj.simulate_batches(MODEL, TIMES, n_paths=130, batch_size=50, seed=3))
    rest = list(pj.simulate_batches(MODEL, TIMES, n_paths=70, start=130, seed=3))
    assert [batch.sizes["path"] for batch in first + rest] == [50, 50, 30, 70]
    assert xr.concat(first + rest, "path").equals(whole)


def test_a_stream_has_no_end_and_one_seed():
    a, b = itertools.islice(pj.simulate_batches(MODEL, TIMES, batch_size=100), 2)
    [again] = pj.simulate_batches(MODEL, TIMES, n_paths=100, start=100, seed=a.attrs["seed"])
    assert again.equals(b)
    [far] = pj.simulate_batches(MODEL, TIMES, n_paths=100, start=2**32, seed=a.attrs["seed"])
    assert not np.isin(far["params"], a["params"]).any()


def test_a_summary_replaces_the_records_and_is_missing_for_a_failed_path():
    options = {"params": {"c": np.linspace(0, 2, 200)}, "seed": 1, "max_events": 30}

    def summary(observed):
        return jnp.nansum(observed, axis=0)

    with pytest.warns(pj.ProppaWarning, match="reached the cap"):
        whole, *batches = (
            pj.simulate(MODEL, TIMES, **options),
            *pj.simulate_batches(MODEL, TIMES, batch_size=150, summary=summary, **options),
        )
    joined = xr.concat(batches, "path")
    assert set(joined) == {"summary", "params", "status", "n_events"}
    np.testing.assert_allclose(joined["summary"], whole["observed"].sum("time").where(whole["status"] == 0))
    with pytest.raises(pj.ProppaError, match="written with jax.numpy"):
        next(pj.simulate_batches(MODEL, TIMES, n_paths=1, summary=np.sort))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"start": 5}, "give that seed"), ({"batch_size": 0}, "batch_size"), ({"metod": "ssa"}, "'method'")],
)
def test_bad_arguments_are_refused_before_the_first_batch(arguments, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.simulate_batches(MODEL, TIMES, **arguments)


@pytest.mark.parametrize("bytes_each", [100, 10**4, 10**6])
def test_batches_follow_an_accelerators_memory(monkeypatch, bytes_each):
    monkeypatch.setattr(host, "accelerator_bytes", lambda: 4 << 30)
    assert (4 << 30) / 32 < bytes_each * host.batch_size(10**9, bytes_each) <= (4 << 30) / 8


def test_each_stream_traces_its_summary_afresh():
    @dataclass
    class Scaled:
        scale: float

        def __call__(self, observed):
            return self.scale * observed.sum()

    summary = Scaled(1.0)
    [first] = pj.simulate_batches(MODEL, TIMES, n_paths=8, seed=1, summary=summary)
    summary.scale = 2.0
    [second] = pj.simulate_batches(MODEL, TIMES, n_paths=8, seed=1, summary=summary)
    np.testing.assert_array_equal(second["summary"], 2 * first["summary"])
    assert not list(pj.simulate_batches(MODEL, TIMES, n_paths=0, start=8, seed=1))
