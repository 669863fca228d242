import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.ode import OdeLikelihood
from tests.test_likelihood_gaussian import NAN, observations, reason

pytestmark = pytest.mark.usefixtures("x64")

TURNOVER = pj.Model(
    {"make": ("-> X", "b"), "lose": ("X ->", "d * X"), "drain": ("X ->", "c")},
    {"X": "x0"},
    {"b": 10, "d": 0.5, "c": 0, "x0": 4},
    measures={"seen": "LogNormal(log(X), 0.2)", "lost": "Poisson(count(lose))"},
    obs_noise=2,
).network
# The first row is after time 0, where the initial count still belongs.
RUNS = observations(
    TURNOVER,
    ("seen", "lost", "X"),
    [[0.5, 2, 3, 9], [1, 1, 1, 1]],
    [
        [[7, 1, 8], [NAN, NAN, NAN], [15, 8, NAN], [21, 55, 19]],
        [[25, 12, 27], [26, NAN, NAN], *[[NAN] * 3] * 2],
    ],
    n_rows=np.array([4, 2]),
    constants={"x0": np.array([20.0, 30.0])},
)


def path(times, b, d, x0):
    amount = b / d + (x0 - b / d) * np.exp(-d * times)
    return amount, x0 + b * times - amount


def by_hand(b, d, snapshots=False, x0=RUNS.constants["x0"][:, None]):
    amount, lost = path(RUNS.times, b, d, x0)
    seen, counted, plain = np.moveaxis(RUNS.values, -1, 0)
    densities = [
        stats.lognorm.logpdf(seen, 0.2, scale=amount),
        stats.poisson.logpmf(counted, lost if snapshots else np.diff(lost, prepend=0)),
        stats.norm.logpdf(plain, amount, 2**0.5),
    ]
    return np.nansum(densities, axis=0)


@pytest.fixture(scope="module")
def turnover():
    likelihood = OdeLikelihood(TURNOVER, RUNS)
    score = in_both_modes(lambda point: likelihood.score(dict(zip("bdc", point, strict=True))))
    total = jax.value_and_grad(lambda point: ((found := score(point)).pointwise.sum(), found), has_aux=True)
    return likelihood, jax.jit(total)


# At (10, 0.5) the first series starts at rest, where the path alone would allow steps of any length.
@pytest.mark.parametrize(("b", "d"), [(10, 0.5), (12, 0.7), (4e7, 2e6)])
def test_rows_and_gradient_follow_the_closed_form(turnover, b, d):
    (_, score), gradient = turnover[1](np.array([b, d, 0.0]))
    np.testing.assert_allclose(score.pointwise, by_hand(b, d), rtol=1e-5)
    point = np.array([b, d])
    differences = [(by_hand(*point + h) - by_hand(*point - h)).sum() / 2e-6 for h in np.diag(point * 1e-6)]
    np.testing.assert_allclose(gradient[:2] * point, differences, rtol=1e-4, atol=1e-3 + 1e-8 * b)


def test_a_series_that_a_leaky_law_drives_below_zero_is_rejected_alone(turnover):
    likelihood, total = turnover
    (_, score), gradient = total(np.array([10, 0.5, 20.0]))
    assert "below zero" in reason(likelihood, score.failure[0])
    assert (score.pointwise[0] == -np.inf).all()
    assert score.failure[1] == 0
    assert np.isfinite(score.pointwise[1]).all()
    assert not np.isnan(gradient).any()


def test_hidden_states_are_the_path(turnover):
    times = np.array([[9, 0, 2.5], [0.2, 0.4, 1]])
    hidden = jax.jit(lambda key: turnover[0].hidden(key, {}, times))(jax.random.key(0))
    np.testing.assert_allclose(hidden, np.stack(path(times, 10, 0.5, np.array([[20], [30]])), -1), rtol=1e-5)


@pytest.mark.slow
def test_snapshots_count_from_a_stationary_time_zero():
    network, data = dataclasses.replace(TURNOVER, stationary=True), dataclasses.replace(RUNS, snapshots=True)
    likelihood = OdeLikelihood(network, data)
    score = jax.jit(lambda d: likelihood.score({"d": d}))
    np.testing.assert_allclose(score(0.6).pointwise, by_hand(10, 0.6, True, 10 / 0.6), rtol=1e-6)
    assert "no steady state" in reason(likelihood, score(0.0).failure[0])


@pytest.mark.slow
def test_a_hill_law_that_starts_at_zero_has_a_gradient():
    network = pj.Model(
        {"make": ("-> X", "1"), "respond": ("-> Y", "X ** n / (2 ** n + X ** n)")},
        {"X": 0, "Y": 0},
        {"n": 2},
        obs_noise=1,
    ).network
    likelihood = OdeLikelihood(network, observations(network, ("Y",), [[5]], [[[4]]]), rtol=1e-9)
    score = jax.jit(lambda n: jax.jvp(lambda n: likelihood.score({"n": n}).pointwise[0, 0], (n,), (1.0,)))
    assert float(score(1.0)[0]) == pytest.approx(stats.norm.logpdf(4, 5 - 2 * np.log(3.5)))
    for n in (0.5, 1.0, 2.5):
        assert float(score(n)[1]) == pytest.approx(
            float(score(n + 1e-4)[0] - score(n - 1e-4)[0]) / 2e-4, rel=1e-3
        )


def test_what_one_path_cannot_explain_is_refused():
    with pytest.raises(pj.ProppaError, match="'X' is observed exactly"):
        OdeLikelihood(dataclasses.replace(TURNOVER, obs_noise=None), RUNS)
    uncertain = pj.Model({"lose": ("X ->", "X")}, {"X": "Poisson(5)"}, obs_noise=1).network
    with pytest.raises(pj.ProppaError, match="uncertain initial count of X"):
        OdeLikelihood(uncertain, observations(uncertain, ("X",), [[1]], [[[2]]]))
