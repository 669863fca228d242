import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import proppa_jax as pj
from tests.reference import assert_follows_scipy

MODEL = pj.Model({"birth": (" -> X", "b"), "die": ("X -> ", "d * X")}, {"X": "n"}, {"b": 10, "d": 1, "n": 0})
TIMES = [0.5, 2.0]


@pytest.fixture
def run(x64):
    return pj.simulator(MODEL, TIMES)


def keys(*shape):
    return jax.random.split(jax.random.key(0), shape)


def test_mapped_paths_follow_the_closed_form(run):
    paths = jax.jit(jax.vmap(run))(keys(50_000), {"b": jnp.full(50_000, 20.0)})
    assert paths.counts.shape == paths.observed.shape == (50_000, 2, 1)
    assert_follows_scipy(np.asarray(paths.counts[:, 1]), stats.poisson(20 * (1 - np.exp(-2))))


def test_any_nest_of_maps_gives_each_path_its_own_result(run):
    grid, births, deaths = keys(3), jnp.array([5.0, 50.0]), jnp.array([0.0, 1.0, 2.0, 3.0])

    def counts(key, b, d):
        return run(key, {"b": b, "d": d}).counts

    mapped = counts
    for axes in [(None, None, 0), (None, 0, None), (0, None, None)]:
        mapped = jax.vmap(mapped, axes)
    expected = [[[counts(key, b, d) for d in deaths] for b in births] for key in grid]
    np.testing.assert_array_equal(jax.jit(mapped)(grid, births, deaths), np.array(expected))


def test_it_runs_inside_a_scan(run):
    scanned = jax.lax.scan(lambda _, row: (None, jax.vmap(run)(row).counts), None, keys(5, 40))[1]
    np.testing.assert_array_equal(scanned, jax.vmap(jax.vmap(run))(keys(5, 40)).counts)


def test_raw_keys_work_as_typed_ones_do(run):
    np.testing.assert_array_equal(run(jax.random.PRNGKey(3)).counts, run(jax.random.key(3)).counts)


@pytest.mark.parametrize("executor", ["auto", "xla"])
def test_an_empty_batch_is_empty(x64, executor):
    assert jax.vmap(pj.simulator(MODEL, TIMES, executor=executor))(keys(0)).counts.shape == (0, 2, 1)


def test_a_traced_bad_start_is_a_status(run):
    paths = jax.vmap(run)(keys(3), {"n": jnp.array([2.0, 0.3, -1.0])})
    assert paths.status.tolist() == [0, pj.Status.BAD_INITIAL_COUNT, pj.Status.BAD_INITIAL_COUNT]
    assert np.isnan(paths.counts[1:]).all()


def test_misuse_is_explained(run):
    with pytest.raises(pj.ProppaError, match="jax.vmap"):
        run(keys(2))
    with pytest.raises(pj.ProppaError, match="jax.vmap"):
        run(keys(), {"b": [1, 2]})
    with pytest.raises(pj.ProppaError, match="no gradient"):
        jax.grad(lambda b: run(keys(), {"b": b}).counts.sum())(1.0)
    with pytest.raises(pj.ProppaError, match="pj.simulator"):
        jax.jit(lambda b: pj.simulate(MODEL, TIMES, params={"b": b}))(1.0)


def test_32_bit_mode_is_left_alone_and_explained():
    assert pj.simulate(MODEL, TIMES)["counts"].dtype == np.float64
    assert jnp.zeros(()).dtype == np.float32
    with pytest.raises(pj.ProppaError, match=r"numpyro.enable_x64\(\)"):
        pj.simulator(MODEL, TIMES)(keys())


def test_new_values_and_seeds_do_not_recompile(caplog):
    pj.simulate(MODEL, TIMES, params={"b": 1}, n_paths=100, seed=1)
    with jax.log_compiles():
        pj.simulate(MODEL, [3, 4], params={"d": 2, "n": 3}, n_paths=120, seed=2, max_events=10**6)
    assert "Compiling" not in caplog.text
