"""The exact likelihood on truncations, from stationary starts and for snapshots, against closed forms."""

import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import proppa_jax as pj
from proppa_jax.likelihood.exact import ExactLikelihood
from proppa_jax.master_equation.states import SpaceTooLarge
from proppa_jax.network.observations import Observations

pytestmark = pytest.mark.usefixtures("x64")

QUEUE = pj.Model({"come": ("-> X", "a"), "go": ("X ->", "X")}, {"X": 0}, {"a": dist.Gamma(5, 1)})


def observations(network, times, snapshots=False, **columns):
    values = np.stack(list(columns.values()), axis=-1).astype(float)[None]
    starts = np.full((1, len(network.species)), np.nan)
    return Observations(
        tuple(columns),
        ("1",),
        np.array([len(times)]),
        np.array([times], float),
        values,
        {},
        starts,
        snapshots,
    )


def queue_step(before, after, time, a):
    """Survivors and newcomers."""
    kept = np.arange(before + 1)
    terms = stats.binom.logpmf(kept, before, np.exp(-time)) + stats.poisson.logpmf(
        after - kept, -a * np.expm1(-time)
    )
    return special.logsumexp(terms)


def test_a_truncation_is_right_or_says_so_and_grows():
    def truth(a):
        return queue_step(0, 4, 1, a) + queue_step(4, 7, 3, a)

    small = ExactLikelihood(QUEUE.network, observations(QUEUE.network, [1, 4], X=[4, 7]))
    n_refused = 0
    for a in (1e-30, 0.01, 5, 20, 30, 40, 60, 100):
        score, bound = small.score({"a": a}), small.score({"a": a}, strict=False).pointwise[0]
        assert bound <= truth(a) + 1e-9
        assert truth(a) - bound <= small.truncation_error({"a": a})[0] + 1e-9
        if score.failure[0]:
            assert "truncation" in small.failures[score.failure[0] - 1]
            assert score.pointwise[0] == -np.inf < bound
            n_refused += 1
        else:
            assert score.pointwise[0] == pytest.approx(truth(a), abs=1e-6)
    assert 0 < n_refused < 6
    assert small.grown({"a": [1, 5]}) is None
    assert small.grown({"a": [5, 40]}).score({"a": 40}).pointwise[0] == pytest.approx(truth(40), abs=1e-6)


@pytest.mark.slow
def test_paths_that_leave_early_and_for_good_are_not_forgotten():
    # Half of the runs make a hidden product so fast that no path of theirs is near the edge at the row.
    model = pj.Model({"make": ("-> X", "a * G")}, {"G": dist.Bernoulli(0.5), "X": 0}, {"a": dist.Gamma(1, 1)})
    network = model.extend("measure y ~ Gaussian(G, 1);").network
    likelihood = ExactLikelihood(network, observations(network, [1], y=[0.5]))
    assert likelihood.score({"a": 1.0}).pointwise[0] == pytest.approx(stats.norm.logpdf(0.5))
    assert likelihood.truncation_error({"a": 500.0})[0] == pytest.approx(np.log(2))


def test_traced_cells_are_scored_from_an_uncertain_start():
    network = QUEUE.extend("X[Poisson(2 * a)]").network
    blank = observations(network, [0, 0.5], X=[np.nan, np.nan])
    likelihood = ExactLikelihood(network, blank, around={"a": 3}, fixed_values=False)
    cells = np.array([[4, 9], [np.nan, 2], [np.nan, np.nan], [3, 5000]])
    score = jax.vmap(lambda y: likelihood.score({"a": 3.0}, y[None, :, None]))(cells)
    truth = [
        stats.poisson.logpmf(4, 6) + queue_step(4, 9, 0.5, 3),
        stats.poisson.logpmf(2, 3 + 3 * np.exp(-0.5)),
        0,
    ]
    np.testing.assert_allclose(score.pointwise[:, 0], [*truth, -np.inf], atol=1e-6)
    assert score.failure[:, 0].tolist() == [0, 0, 0, 1]


@pytest.mark.slow
def test_a_stationary_start_counts_reactions_from_time_zero():
    # Departures from this queue are a Poisson process, and independent of its later length (Burke's theorem).
    network = dataclasses.replace(QUEUE.extend("observable left = count(go);").network, stationary=True)
    data = observations(network, [0.5, 1.5], left=[1, 4], X=[np.nan, 3])
    truth = stats.poisson.logpmf([1, 4, 3], [1.5, 3, 3]).sum()
    score = ExactLikelihood(network, data, around={"a": 3}).score({"a": 3})
    assert score.pointwise[0] == pytest.approx(truth, abs=1e-6)


@pytest.mark.slow
def test_noisy_snapshots_are_independent_cells():
    network = QUEUE.extend("measure y ~ Binomial(X, 0.5);").network
    times, y = np.array([0, 0.5, 0.5, 0.5, 2, 2]), np.array([0, 1, 3, 1, np.nan, 4])
    likelihood = ExactLikelihood(network, observations(network, times, snapshots=True, y=y))
    truth = np.nan_to_num(stats.poisson.logpmf(y, -2 * np.expm1(-times)))
    np.testing.assert_allclose(likelihood.score({"a": 4}).pointwise[0], truth, atol=1e-6)
    with pytest.raises(pj.ProppaError, match="no hidden path"):
        likelihood.hidden(jax.random.key(0), {"a": 4}, np.zeros((1, 1)))


@pytest.mark.slow
def test_stationary_snapshots_of_a_gene_over_many_orders_of_magnitude():
    reactions = {"on": ("-> G", "k * (1 - G)"), "off": ("G ->", "2 * k * G"), "make": ("-> M", "r * G")}
    model = pj.Model({**reactions, "decay": ("M ->", "M")}, {"G": 0, "M": 0}, {"k": 1, "r": 40})
    network, cells = dataclasses.replace(model.network, stationary=True), np.array([0, 3, 3, 17, 94])
    likelihood = ExactLikelihood(network, observations(network, np.zeros(5), snapshots=True, M=cells))

    def truth(k, r):
        mixture = special.betaln(k + cells, 2 * k) - special.betaln(k, 2 * k)
        return mixture + stats.poisson.logpmf(cells, r) + np.log(special.hyp1f1(2 * k, 3 * k + cells, r))

    score = jax.jit(
        lambda k, r: jax.jvp(lambda r: likelihood.score({"k": k, "r": r}).pointwise[0], (r,), (r,))
    )
    for k, r in [(1.0, 40.0), (1e-5, 40.0), (1e4, 40.0), (1.0, 1e-4)]:
        value, slope = score(k, r)
        np.testing.assert_allclose(value, truth(k, r), atol=1e-6)
        np.testing.assert_allclose(slope, (truth(k, r * 1.0001) - truth(k, r * 0.9999)) / 2e-4, atol=1e-4)


def test_a_likelihood_can_be_built_while_tracing():
    network = QUEUE.extend("X[Uniform(0, 3)]").network
    score = jax.jit(lambda a: ExactLikelihood(network, observations(network, [0], X=[0])).score({"a": a}))
    assert score(2.0).pointwise[0] == pytest.approx(np.log(1 / 6))


def test_a_space_that_is_too_large_is_refused():
    names = "ABCDE"
    reactions = {
        f"{verb}{x}": law
        for x in names
        for verb, law in (("up", (f"-> {x}", "50")), ("down", (f"{x} ->", x)))
    }
    network = pj.Model(reactions, dict.fromkeys(names, 50)).network
    with pytest.raises(SpaceTooLarge, match="method='lna'"):
        ExactLikelihood(network, observations(network, [1], A=[50]))
