import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from scipy import stats

import proppa_jax as pj
from proppa_jax.formats.binding import bind
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.gaussian import GaussianLikelihood
from proppa_jax.network.observations import Observations

pytestmark = pytest.mark.usefixtures("x64")

MODELS = Path(__file__).resolve().parents[1] / "models"
NAN = np.nan


def observations(network, columns, times, values, **fields):
    times, values = np.array(times, float), np.array(values, float)
    defaults = {
        "labels": tuple(map(str, range(len(times)))),
        "n_rows": np.full(len(times), times.shape[1]),
        "constants": {},
        "starts": np.full((len(times), len(network.species)), NAN),
    }
    return Observations(columns=columns, times=times, values=values, **defaults | fields)


def reason(likelihood, code):
    return likelihood.failures[int(code) - 1]


# Opposite laws add up to constants, so the noise does not depend on the state, and the filter is exact for
# the Gaussian process that `joint_gaussian` writes down whole.
STEADY_NOISE = pj.Model(
    reactions={
        "feed": ("-> A", "dose"),
        "a_up": ("-> A", "200 - k * A"),
        "a_down": ("A ->", "200 + k * A"),
        "b_up": ("-> B", "300 + A - B / 2"),
        "b_down": ("B ->", "300 - A + B / 2"),
    },
    initial={"A": "Poisson(40)", "B": 150},
    parameters={"k": 0.5, "dose": 50},
    observables={"Total": "A + 2 * B"},
    measures={"b": "Gaussian(B, 4)", "fed": "Gaussian(count(feed), 2)"},
).network
RUNS = observations(
    STEADY_NOISE,
    ("b", "fed", "Total"),
    [[0, 0.3, 1.1, 1.1, 1.5, 2.5], [0.5, 2, 2, 2, 2, 2]],
    [
        [[152, NAN, 345], [160, 13, NAN], [170, 45, 400], [175, NAN, NAN], [NAN] * 3, [190, 44, 420]],
        [[140, 33, 330], [NAN, 80, 450], *[[NAN] * 3] * 4],
    ],
    n_rows=np.array([6, 2]),
    constants={"dose": np.array([50.0, 60.0])},
    starts=np.array([[NAN, NAN], [NAN, 120]]),
)


def joint_gaussian(series, k, extra_times=()):
    """The moments of (A, B, firings) at the extra times and of the filled cells, and those cells."""
    dose, n_rows = RUNS.constants["dose"][series], RUNS.n_rows[series]
    times = np.array([*extra_times, *RUNS.times[series, :n_rows]])
    drift = np.array([[-2 * k, 0, 0, dose], [2, -1, 0, 0], [0, 0, 0, dose], [0, 0, 0, 0]])
    noise = np.array([[400 + dose, 0, dose], [0, 600, 0], [dose, 0, dose]])

    def move(time):
        return scipy.linalg.expm(drift[:3, :3] * time)

    def between(s, t):
        built = scipy.integrate.quad_vec(lambda u: move(s - u) @ noise @ move(t - u).T, 0, min(s, t))[0]
        return move(s) @ np.diag([40, 0, 0]) @ move(t).T + built

    mean = np.concatenate(
        [(scipy.linalg.expm(drift * t) @ [40, (150, 120)[series], 0, 1])[:3] for t in times]
    )
    covariance = np.block([[between(s, t) for t in times] for s in times])
    reading = np.kron(np.eye(n_rows), [[0, 1, 0], [0, 0, 1], [1, 2, 0]])
    reading -= np.kron(np.eye(n_rows, k=-1), np.diag([0, 1], k=1))
    cells = RUNS.values[series, :n_rows].ravel()
    seen, n_extra = ~np.isnan(cells), 3 * len(extra_times)
    reading = scipy.linalg.block_diag(np.eye(n_extra), reading[seen])
    errors = np.diag([*[0] * n_extra, *np.tile([16, 4, 1 / 12], n_rows)[seen]])
    return reading @ mean, reading @ covariance @ reading.T + errors, cells[seen]


def test_the_filter_and_its_gradient_are_the_joint_gaussians():
    def expected(k):
        joints = (joint_gaussian(series, k) for series in range(2))
        return np.array([stats.multivariate_normal.logpdf(cells, *moments) for *moments, cells in joints])

    likelihood = GaussianLikelihood(STEADY_NOISE, RUNS)
    values = np.where(np.arange(6)[:, None] < RUNS.n_rows[:, None, None], RUNS.values, 7.0)
    score = jax.jit(
        lambda k, values: jax.jvp(lambda k: likelihood.score({"k": k}, values).pointwise, (k,), (1.0,))
    )
    pointwise, slope = score(0.4, values)
    np.testing.assert_allclose(pointwise, expected(0.4), atol=1e-5)
    np.testing.assert_allclose(slope, (expected(0.4001) - expected(0.3999)) / 2e-4, atol=1e-4)


@pytest.mark.slow
def test_hidden_states_are_drawn_from_the_joint_gaussian_given_the_rows():
    times, n = np.array([[0, 0.7, 1.1, 2.5], [1.9, 0.2, 0.5, 1.0]]), 4000
    hidden = jax.vmap(lambda key: GaussianLikelihood(STEADY_NOISE, RUNS).hidden(key, {}, times))
    draws = np.array(jax.jit(hidden)(jax.random.split(jax.random.key(0), n)))
    for series in range(2):
        mean, covariance, cells = joint_gaussian(series, 0.5, times[series])
        gain = np.linalg.solve(covariance[12:, 12:], covariance[12:, :12]).T
        mean, covariance = (
            mean[:12] + gain @ (cells - mean[12:]),
            covariance[:12, :12] - gain @ covariance[12:, :12],
        )
        found, sd = draws[:, series].reshape(n, 12), np.sqrt(np.diag(covariance) + 0.01)
        assert (abs(found.mean(axis=0) - mean) < 4.5 * sd / n**0.5 + 0.01).all()
        assert (abs(np.cov(found.T) - covariance) < 4.5 * np.outer(sd, sd) * (2 / n) ** 0.5 + 1 / 12).all()
    assert (np.round(draws[:, 0, 2, :2] @ [1, 2]) == 400).all()


def scipy_filter(rates, data, closure):
    birth, predation, death = rates
    changes = np.array([[1, 0], [-1, 0], [-1, 1], [0, -1]])

    def slope(_, state):
        (x, y), covariance = state[:2], state[2:].reshape(2, 2)
        extra = covariance * (closure == "normal")
        laws = [birth * x, birth * (x * x + extra[0, 0]) / 5000, predation * (x * y + extra[0, 1]), death * y]
        slopes = [[birth, 0], [birth * x / 2500, 0], [predation * y, predation * x], [0, death]]
        flow = changes.T @ slopes @ covariance
        return np.append(changes.T @ laws, flow + flow.T + changes.T * laws @ changes)

    state, total = np.array([80, 120, 0, 0, 0, 0]), 0
    for span, cells in zip(np.diff(data.times[0], prepend=0), data.values[0], strict=True):
        state = scipy.integrate.solve_ivp(slope, (0, span), state, "DOP853", rtol=1e-11, atol=1e-11).y[:, -1]
        mean, covariance = state[:2], state[2:].reshape(2, 2)
        total += stats.multivariate_normal.logpdf(cells, mean, covariance + 100 * np.eye(2))
        gain = covariance @ np.linalg.inv(covariance + 100 * np.eye(2))
        state = np.append(mean + gain @ (cells - mean), covariance - gain @ covariance)
    return total


RATES = np.array([1, 0.005, 0.6])


def predation(closure, **options):
    network = pj.load(MODELS / "lotka_volterra.proppa").network
    data = bind(network, MODELS / "data" / "lotka_volterra.csv")
    likelihood = GaussianLikelihood(network, data, closure, **options)

    def total(rates):
        score = likelihood.score(dict(zip(network.priors, rates, strict=True)))
        return score.pointwise.sum(), score.failure[0]

    return likelihood, data, total


@pytest.fixture(scope="module")
def capped():
    likelihood, data, total = predation("lna", max_steps=64)
    return (
        likelihood,
        data,
        jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(in_both_modes(total), has_aux=True)))),
    )


def test_lotka_volterra_agrees_with_scipy_under_grad_and_nested_vmap(capped):
    _, data, evaluate = capped
    points = RATES * np.linspace(1, 2, 400).reshape(2, 200, 1)
    (values, _), gradients = evaluate(points)
    expected = [scipy_filter(point, data, "lna") for point in points[:, -1]]
    np.testing.assert_allclose(values[:, -1], expected, rtol=2e-6)
    ahead, behind = (
        [scipy_filter(RATES + d, data, "lna") for d in np.diag(RATES * h)] for h in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(gradients[0, 0] * RATES, np.subtract(ahead, behind) / 2e-5, rtol=1e-4)


def test_a_solve_that_runs_out_of_steps_has_density_zero(capped):
    likelihood, _, evaluate = capped
    (values, failure), gradients = evaluate(
        RATES * 10 ** np.random.default_rng(0).uniform(-3, 3, (2, 200, 3))
    )
    values, failure = np.array(values), np.array(failure)
    assert 0 < (failure > 0).mean() < 1
    assert (values[failure > 0] == -np.inf).all()
    assert np.isfinite(values[failure == 0]).all()
    assert np.isfinite(gradients).all()
    assert "more than 64 solver steps" in reason(likelihood, np.median(failure[failure > 0]))


def test_the_normal_closure_agrees_with_scipy():
    _, data, total = predation("normal")
    np.testing.assert_allclose(jax.jit(total)(RATES)[0], scipy_filter(RATES, data, "normal"), rtol=2e-7)


def test_a_conserved_direction_carries_no_evidence():
    network = pj.Model(
        {"infect": ("S + I -> 2 I", "beta * S * I"), "recover": ("I -> R", "I")},
        {"S": 95, "I": 5, "R": 0},
        {"beta": 0.03},
    ).network
    rows = np.array([[80, 15, 5], [30, 35, 35], [8, 0, 92], [8, 0, 92]], float)
    likelihood = GaussianLikelihood(
        network, observations(network, ("S", "I", "R"), [[0.5, 1.5, 8, 9]], [rows])
    )
    score = jax.jit(lambda rows: likelihood.score({}, rows[None]))
    assert np.isfinite(score(rows).pointwise)
    np.testing.assert_allclose(score(rows * np.array([1, 1, NAN])).pointwise, score(rows).pointwise)
    broken = score(rows + np.array([0, 0, 1]))
    assert broken.pointwise == -np.inf
    assert "impossible" in reason(likelihood, broken.failure[0])


def test_only_a_leaky_law_is_rejected_for_going_below_zero():
    network = pj.Model(
        {"drain": ("X ->", "c"), "feed": ("-> X", "b"), "decay": ("X -> Y", "X")},
        {"X": 2, "Y": 0},
        {"c": 0, "b": 0},
        obs_noise=1,
    ).network
    # The first cell pulls the mean of X below zero.
    likelihood = GaussianLikelihood(network, observations(network, ("X",), [[1, 2, 3]], [[[-4], [1], [0]]]))
    pointwise, failure = jax.jit(jax.vmap(lambda c: likelihood.score({"c": c})))(np.array([0.0, 5.0]))
    assert np.isfinite(pointwise[0])
    assert pointwise[1] == -np.inf
    assert "below zero" in reason(likelihood, failure[1, 0])


@pytest.mark.slow
def test_snapshots_from_a_stationary_start_are_scored_against_its_law():
    network = pj.Model(
        {
            "on": ("Off -> On", "a * Off"),
            "off": ("On -> Off", "2 * On"),
            "make": ("-> M", "90 * On"),
            "lose": ("M ->", "M"),
        },
        {"Off": 2, "On": 0, "M": 0},
        {"a": 1},
    ).network
    network, cells = dataclasses.replace(network, stationary=True), np.array([40, 75, 60, NAN, 110])
    data = observations(network, ("M",), [[0, 0, 3, 3, 3]], cells[None, :, None], snapshots=True)
    likelihood = GaussianLikelihood(network, data)

    def expected(a):
        mean = 180 * a / (a + 2)
        variance = mean * (1 + 90 * 2 / (a + 2) / (a + 3))
        return np.nan_to_num(stats.norm.logpdf(cells, mean, np.sqrt(variance + 1 / 12)))[None]

    score = jax.jit(lambda a: jax.jvp(lambda a: likelihood.score({"a": a}).pointwise, (a,), (1.0,)))
    for a in (1.0, 1e-3, 1e4):
        pointwise, slope = score(a)
        np.testing.assert_allclose(pointwise, expected(a), rtol=1e-6)
        np.testing.assert_allclose(
            slope, (expected(a * 1.0001) - expected(a * 0.9999)) / (2e-4 * a), rtol=1e-4
        )


@pytest.mark.slow
def test_every_measure_follows_the_exact_filter_of_a_small_population():
    measures = {
        "p": ("Poisson(0.8 * X)", lambda y, x: stats.poisson.logpmf(y, 0.8 * x)),
        "b": ("Binomial(X, 0.6)", lambda y, x: stats.binom.logpmf(y, x, 0.6)),
        "n": ("NegativeBinomial(X, 5)", lambda y, x: stats.nbinom.logpmf(y, 5, 5 / (5 + x))),
        "l": ("LogNormal(log(X + 1), 0.3)", lambda y, x: stats.lognorm.logpdf(y, 0.3, scale=x + 1)),
        "g": ("LogNormal(X / 10, 0.3)", lambda y, x: stats.lognorm.logpdf(y, 0.3, scale=np.exp(x / 10))),
        "X": ("Distance(2)", lambda y, x: -np.log(2.0 ** abs(y - x) + 1e-6)),
    }
    network = pj.Model(
        {"make": ("-> X", "rate"), "lose": ("X ->", "X")},
        {"X": 0},
        {"rate": 6},
        measures={name: text for name, (text, _) in measures.items()},
    ).network
    counts, x = np.array([0, 2, 3, 6, 4, 2]), np.arange(60)
    values = np.where(np.eye(6)[:, None, :] == 1, counts[:, None] + np.array([0, 0, 0, 1, 0.5, 0]), NAN)
    values[4] = np.where(np.isnan(values[4]), NAN, 1 + values[4] / 10)
    likelihood = GaussianLikelihood(
        network, observations(network, tuple(measures), [np.arange(1, 7) / 2] * 6, values)
    )
    found = jax.jit(lambda rate: jax.jvp(lambda r: likelihood.score({"rate": r}).pointwise, (rate,), (1.0,)))(
        6.0
    )

    def exact(rate, place, density):
        generator = np.diag(np.full(59, rate), 1) + np.diag(x[1:], -1)
        move, law = scipy.linalg.expm((generator - np.diag(generator.sum(axis=1))) / 2), x == 0
        for cell in values[place, :, place]:
            law = law @ move * np.exp(density(cell, x))
        return np.log(law.sum())

    at, ahead = (
        [exact(r, i, density) for i, (_, density) in enumerate(measures.values())] for r in (6.0, 6.0001)
    )
    # Over six rows. The last three take a count of about three to be continuous.
    assert (abs(found[0] - np.array(at)) < np.array([0.02, 0.02, 0.1, 0.4, 0.2, 0.6])).all()
    np.testing.assert_allclose(found[1], np.subtract(ahead, at) / 1e-4, atol=0.2)


def test_bad_arguments_are_refused():
    with pytest.raises(pj.ProppaError, match="'lna' or 'normal'"):
        GaussianLikelihood(STEADY_NOISE, RUNS, "lognormal")
    with pytest.raises(pj.ProppaError, match=r"shape, \(2, 6, 3\)"):
        GaussianLikelihood(STEADY_NOISE, RUNS).score({}, np.zeros((6, 3)))
