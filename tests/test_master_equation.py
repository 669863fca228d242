"""Transient and stationary distributions, against closed forms and dense matrices."""

import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import linalg, special, stats

import proppa_jax as pj
from proppa_jax.api.distributions import distribution, exact_moments, stationary_distribution
from proppa_jax.master_equation.states import SpaceTooLarge

QUEUE = pj.Model({"come": ("-> X", "a"), "go": ("X ->", "d * X")}, {"X": "x0"}, {"a": 200, "d": 1, "x0": 0})
GENE = pj.Model(
    {
        "on": ("-> G", "k_on * (1 - G)"),
        "off": ("G ->", "k_off * G"),
        "make": ("-> M", "r * G"),
        "decay": ("M ->", "M"),
    },
    {"G": 0, "M": 0},
    {"k_on": 1, "k_off": 2, "r": 60},
)


def marginal(result, species):
    return result["count"].values, result["marginal"].sel(species=species).values


def test_a_truncation_grows_until_it_loses_less_than_its_bound():
    times = np.array([0, 0.1, 0.1, 5])
    for tolerance in (1e-2, 1e-10):
        result = distribution(QUEUE, times, tolerance=tolerance)
        counts, found = marginal(result, "X")
        truth = stats.poisson.pmf(counts, -200 * np.expm1(-times)[:, None])
        assert (result["lost"] <= tolerance).all()
        assert (found <= truth + 1e-12).all()
        np.testing.assert_allclose(found.sum(axis=1) + result["lost"], 1, atol=1e-12)
    assert not jax.enable_x64.value


def test_moments_of_a_linear_network_follow_its_overrides():
    mean, covariance = exact_moments(QUEUE.network, np.array([0.7]), {"x0": 300, "a": 20})
    alive = np.exp(-0.7)
    assert mean.item() == pytest.approx(300 * alive + 20 * (1 - alive), rel=1e-8)
    assert covariance.item() == pytest.approx((300 * alive + 20) * (1 - alive), rel=1e-7)


def test_reactions_are_off_without_their_reactants_and_equal_changes_add_up():
    reactions = {"pair": ("2 X -> Y", "0.1 * X ** 2"), "again": ("2 X -> Y", "0.2"), "leak": ("Z ->", "5")}
    result = distribution(pj.Model(reactions, {"X": 9, "Y": 0, "Z": 2}), [0.4, 1000])
    rates = np.array([0.1 * x**2 + 0.2 for x in (9, 7, 5, 3)] + [0])
    truth = linalg.expm(0.4 * (np.diag(rates[:-1], 1) - np.diag(rates)))[0]
    np.testing.assert_allclose(result["marginal"].sel(species="Y", count=range(5))[0], truth, rtol=1e-10)
    assert result["counts"][result["probability"][1].argmax("state")].values.tolist() == [1, 4, 0]
    assert (result["lost"] == 0).all()


def test_a_gene_that_is_on_or_off_has_two_states():
    result = distribution(GENE, [0.3], params={"r": 0})
    assert result["counts"].values.tolist() == [[0, 0], [1, 0]]
    assert result["probability"][0, 1] == pytest.approx(-np.expm1(-0.9) / 3)


@pytest.mark.parametrize(
    ("initial", "truth"),
    [
        ("NegativeBinomial(2 * m, 2)", stats.nbinom(2, 2 / 42).pmf),
        (dist.Gamma(2.5, 0.2), lambda x: np.subtract(*stats.gamma(2.5, scale=5).sf([x - 0.5, x + 0.5]))),
    ],
)
def test_uncertain_starts_are_drawn_and_rounded_as_the_simulator_does(initial, truth):
    model = pj.parse(f"m = 20; go = [X]; X = go <<; X[{initial if isinstance(initial, str) else 0}]")
    model = model if isinstance(initial, str) else pj.Model({"go": ("X ->", "X")}, {"X": initial})
    counts, found = marginal(distribution(model, [0]), "X")
    np.testing.assert_allclose(found[0], truth(counts), rtol=1e-5)


@pytest.mark.parametrize(("k_on", "k_off"), [(1, 2), (1e-4, 3e-4), (2e4, 1e4)])
def test_the_stationary_gene_is_a_beta_mixture_of_poissons(k_on, k_off):
    counts, found = marginal(stationary_distribution(GENE, params={"k_on": k_on, "k_off": k_off}), "M")
    x, total = counts[:150], k_on + k_off
    log_truth = special.betaln(k_on + x, k_off) - special.betaln(k_on, k_off) + stats.poisson.logpmf(x, 60)
    np.testing.assert_allclose(
        found[:150], np.exp(log_truth) * special.hyp1f1(k_off, total + x, 60), rtol=1e-7
    )


def test_a_start_settles_into_each_closed_class_by_its_chance_of_getting_there():
    reactions = {"live": ("S -> A", "S"), "die": ("S ->", "3 * S"), "flip": ("A -> B", "A")}
    model = pj.Model({**reactions, "flop": ("B -> A", "4 * B")}, {"S": 6, "A": 0, "B": 0})
    result = stationary_distribution(model)
    s, a, b = result["counts"].values.T
    truth = stats.multinomial(6, [0.2, 0.05, 0.75]).pmf(np.stack([a, b, 6 - a - b], axis=1)) * (s == 0)
    np.testing.assert_allclose(result["probability"], truth, rtol=1e-10)


def test_extinction_is_the_stationary_law_only_where_it_is_certain():
    model = pj.Model({"birth": ("X -> 2 X", "b * X"), "death": ("X ->", "X")}, {"X": 3}, {"b": 0.9})
    assert stationary_distribution(model)["marginal"].sel(count=0).item() == pytest.approx(1)
    with pytest.raises(SpaceTooLarge, match="method='lna'"):
        stationary_distribution(model, params={"b": 2}, max_states=1000)


def test_a_second_mode_behind_a_deep_valley_is_found():
    model = pj.Model({"come": ("-> X", "2 + 500 * H(X - 40)"), "go": ("X ->", "X")}, {"X": 0})
    counts, found = marginal(stationary_distribution(model), "X")
    assert counts @ found == pytest.approx(502)


def test_a_stationary_start_stays_as_it_is():
    mean, covariance = exact_moments(
        dataclasses.replace(QUEUE.network, stationary=True), np.array([0, 2]), {}
    )
    np.testing.assert_allclose([mean.ravel(), covariance.ravel()], 200)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (QUEUE.extend("a = Gamma(2, 1);"), {}, "Give params for a"),
        (QUEUE, {"params": {"a": [1, 2]}}, "one number"),
        (QUEUE, {"params": {"x0": 0.3}}, "initial count of X is 0.3"),
        (QUEUE, {"params": {"d": -1}}, "propensity of 'go' is -1 at X = 1"),
        (QUEUE, {"params": {"d": 1e12}}, "steps"),
        (QUEUE, {"max_states": 50}, "more than 50 states"),
        (QUEUE, {"tolerance": 0}, "tolerance"),
        (QUEUE.extend("X[Gaussian(1, 5)]"), {}, "negative or undefined with probability 0.38"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(pj.ProppaError, match=message):
        distribution(model, [1], **options)
