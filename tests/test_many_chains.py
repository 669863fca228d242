"""The batched search and sampler on a density with no model behind it, where many draws are cheap."""

import numpy as np
import pytest

from proppa_jax.inference.nuts import Tuning
from proppa_jax.inference.posterior import summary_columns
from proppa_jax.workflow.chains import Chains
from proppa_jax.workflow.lanes import Lanes
from proppa_jax.workflow.search import Candidates, find_modes
from tests.reference import assert_mean

SHAPES = np.linspace(2, 8, 16)


class Skewed(Lanes):
    """x is the log of a gamma variable, whose shape is the fit's own, and y is normal around 30 x."""

    size, n_lanes = 2, 64

    def __init__(self):
        self.n_calls = 0

    def packed(self, owners, positions, *_):
        self.n_calls += 1
        shape, x, y = np.broadcast_arrays(SHAPES[owners], positions[..., 0], positions[..., 1])
        with np.errstate(over="ignore"):
            z, gamma = y - 30 * x, np.exp(x)
        return np.stack([gamma - shape * x + z**2 / 2, 0 * x, gamma - shape - 30 * z, z], axis=-1)


@pytest.fixture
def modes():
    candidates = Candidates(np.random.default_rng(0).normal(0, [3, 50], (128, 2)), np.zeros(128))
    return find_modes(Skewed(), candidates, np.zeros((16, 0)), np.zeros(16, bool))


def warmed_up(lanes, modes, n_draws, budget):
    streams = [np.random.default_rng(fit) for fit in range(16)]
    chains = Chains(lanes, modes, [Tuning(4, n_draws, 200, 0.85, 10)] * 16, streams, budget)
    for stage in range(3):
        chains.warm_up(stage, np.ones(16, bool))
    return chains


def test_the_search_finds_each_mode_and_its_curvature(modes):
    assert (modes.n_modes == 1).all()
    np.testing.assert_allclose(modes.position[:, 0], np.log(SHAPES)[:, None] * [1, 30], rtol=1e-3)
    np.testing.assert_allclose(np.square(modes.spread[:, 0, 0]).sum(axis=1), 1 / SHAPES, rtol=0.02)


def test_draws_follow_the_density_and_no_chain_waits_for_a_tree(modes, x64):
    lanes = Skewed()
    chains = warmed_up(lanes, modes, 800, np.full(16, np.inf))
    lanes.n_calls = 0
    trace = chains.sample(np.ones(16, bool), lambda _: None)
    assert lanes.n_calls == 1 + trace.reports["n_steps"].sum(axis=-1).max()
    x, y = np.moveaxis(trace.position, -1, 0)
    gamma = (np.exp(x) - SHAPES[:, None, None]) / np.sqrt(SHAPES)[:, None, None]
    for values, expected in [(gamma, 0), (gamma**2, 1), (y - 30 * x, 0), ((y - 30 * x) ** 2, 1)]:
        assert_mean(values, expected, summary_columns(np.moveaxis(values, 0, -1))["ess"].sum() / 2)


def test_a_fit_that_spends_its_gradients_is_stopped_alone(modes, x64):
    chains = warmed_up(Skewed(), modes, 700, np.array([0, *[np.inf] * 15]))
    trace = chains.sample(np.arange(16) < 2, lambda _: None)
    assert trace.is_spent.tolist() == [True] + [False] * 15
    assert np.isfinite(trace.position[1]).all()
