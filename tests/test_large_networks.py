"""The exact simulator for large networks, which keeps its laws in tables."""

import numpy as np
import pytest
from scipy import linalg, stats

import proppa_jax as pj
from proppa_jax.simulation import exact
from tests.reference import Z, assert_follows, assert_follows_scipy, distribution_at, random_network


@pytest.fixture
def in_tables(monkeypatch):
    monkeypatch.setattr(exact, "MOST_WRITTEN_OUT", 0)


@pytest.mark.parametrize("seed", range(4))
def test_tables_follow_the_master_equation(in_tables, seed):
    model, start, reactions = random_network(np.random.default_rng(seed))
    result = pj.simulate(model, [1], n_paths=20_000, seed=1, executor="vector")
    assert_follows(result["counts"].values[:, 0], distribution_at(1, start, reactions))


@pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")
def test_tables_serve_events_time_bounds_tallies_and_failures(in_tables):
    model = pj.parse("""
        k = 0; top = 1e9; make = [3 * k]; decay = [X]; ramp = [2 * time]; fill = [50];
        odd = [if(X > top, -1, 0)];
        X = make >> + ramp >> + decay <<; Y = fill >> + odd (.); species Y : upper = 7;
        observable made = count(make) + count(ramp);
        at 1 : k = 2; when Y > 6 : Y = 7; X[0] <*> Y[0]
    """)
    result = pj.simulate(model, [0.5, 2], n_paths=20_000, seed=1, executor="vector")
    mean = 6 * (1 - np.exp(-1)) + 2 * (1 + np.exp(-2))
    assert_follows_scipy(result["counts"].values[:, 1, 0], stats.poisson(mean))
    assert_follows_scipy(result["observed"].sel(column="made").values[:, 1], stats.poisson(6 + 3.75))
    assert (result["counts"][:, 1, 1] == 7).all()

    options = {"n_paths": 200, "seed": 1, "params": {"top": 6}, "max_events": 22}
    with pytest.warns(pj.ProppaWarning, match="negative.* in reaction 'odd'"):
        vector, reference = (pj.simulate(model, [0.5, 2], executor=e, **options) for e in ("vector", "xla"))
    assert set(vector["status"].values) == {0, 1, 2}
    assert vector.equals(reference)


def test_a_large_linear_network_has_the_means_of_its_rate_equations():
    generator, n_species, n_paths = np.random.default_rng(0), 100, 500
    pairs = np.array([generator.choice(n_species, 2, replace=False) for _ in range(400)])
    rates = generator.lognormal(-1, 1, len(pairs))
    model = pj.Model(
        {f"r{j}": (f"X{a} -> X{b}", f"k{j} * X{a}") for j, (a, b) in enumerate(pairs)},
        {f"X{i}": 10 for i in range(n_species)},
        {f"k{j}": rate for j, rate in enumerate(rates)},
    )
    rates[0] = 20
    result = pj.simulate(model, [1], n_paths=n_paths, seed=1, params={"k0": 20})
    matrix = np.zeros((n_species, n_species))
    np.add.at(matrix, tuple(pairs.T), rates)
    moves = linalg.expm(matrix - np.diag(matrix.sum(axis=1)))
    error = np.sqrt(10 * (moves * (1 - moves)).sum(axis=0) / n_paths)
    counts = result["counts"].values[:, 0]
    assert (np.abs(counts.mean(axis=0) - 10 * moves.sum(axis=0)) < Z * error + 1 / n_paths).all()
    assert (counts.sum(axis=1) == 10 * n_species).all()
