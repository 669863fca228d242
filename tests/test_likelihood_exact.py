"""The exact likelihood on finite spaces, against published values and a dense filter."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import linalg, stats

import proppa_jax as pj
from proppa_jax.formats.binding import bind
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.exact import ExactLikelihood

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")]

nan = np.nan


def likelihood_of(model, table, **options):
    table = pd.DataFrame(table) if isinstance(table, dict) else table
    return ExactLikelihood(model.network, bind(model.network, table), **options)


def failure_of(likelihood, params):
    score = likelihood.score(params)
    assert score.pointwise[0] == -np.inf
    return likelihood.failures[score.failure[0] - 1]


@pytest.mark.parametrize(
    ("name", "point", "value", "means", "sds"),
    [
        ("SIR", (0.4, 0.5), 6.005747913e-6, (0.425, 0.622), (0.130, 0.150)),
        pytest.param(
            "rumour", (0.5, 0.1), 1.354331509e-3, (0.744, 0.096), (0.170, 0.025), marks=pytest.mark.slow
        ),
    ],
)
def test_the_original_files_have_their_reference_posteriors(shared, name, point, value, means, sds):
    folder = shared / "data" / "proppa-original"
    model = pj.load(folder / f"{name}.proppa")
    likelihood = likelihood_of(model, folder / f"obs_{name}")
    assert not likelihood.is_truncated

    def score(*values):
        return likelihood.score(dict(zip(model.priors, values, strict=True))).pointwise.sum()

    grid = (np.arange(50) + 0.5) / 50
    table = np.exp(jax.vmap(jax.vmap(score, (None, 0)), (0, None))(*(np.append(grid, x) for x in point)))
    assert table[-1, -1] == pytest.approx(value, rel=1e-9)
    for axis, mean, sd in zip((1, 0), means, sds, strict=True):
        weights = table[:-1, :-1].sum(axis)
        assert np.average(grid, weights=weights) == pytest.approx(mean, abs=1e-3)
        assert np.cov(grid, aweights=weights, ddof=0) ** 0.5 == pytest.approx(sd, abs=1e-3)


def test_eyam_keeps_only_the_states_between_its_rows(shared):
    model = pj.Model(
        {"infect": ("S + I -> 2 I", "beta * S * I"), "remove": ("I -> R", "alpha * I")},
        {"S": 254, "I": 7, "R": 0},
        {"alpha": dist.LogNormal(0, 100), "beta": dist.LogNormal(0, 100)},
    )
    likelihood = likelihood_of(model, shared / "data" / "observations" / "eyam_plague_1666.csv")
    assert likelihood.n_states <= 49 * 42
    assert likelihood.score({"alpha": 3.39, "beta": 0.0212}).pointwise == pytest.approx(-40.95857, abs=5e-6)


OUTBREAK = pj.parse("""
    beta = Gamma(2, 4);  p = Beta(2, 2);  gamma = 0.7;  s0 = 4;
    infect = [beta * S * I];  recover = [gamma * I];
    S = infect <<;  I = infect >> + recover <<;
    observable Alive = S + I;  observable Odd = S * I;
    measure cases ~ Binomial(count(infect), p);
    measure glow ~ Gaussian(I + time, 2 * p);
    measure swabs ~ Poisson(2 * I);
    measure calls ~ NegativeBinomial(S + 1, 3);
    measure load ~ LogNormal(log(I + 1), 0.5);
    measure (S, I) ~ Distance(2);
    S[s0] <*> I[Binomial(3, p)]
""")
COLUMNS = [
    "series",
    "time",
    "s0",
    "gamma",
    "cases",
    "Alive",
    "Odd",
    "glow",
    "swabs",
    "calls",
    "load",
    "S",
    "I",
]
FIRST_RUN = [
    ["a", 0.0, 4, 0.7, nan, nan, nan, 1.2, nan, nan, nan, nan, nan],
    ["a", 0.3, 4, 0.7, 1, 5, nan, nan, 3, nan, nan, nan, nan],
    ["a", 0.5, 4, 0.7, nan, nan, nan, nan, nan, nan, nan, nan, nan],
    ["a", 1.4, 4, 0.7, 1, nan, 2, nan, nan, 2, 1.7, nan, nan],
    ["a", 2.0, 4, 0.7, 0, 2, nan, nan, nan, nan, nan, 1, 2],
]
SECOND_RUN = [
    ["b", 0.6, 3, 0.2, nan, nan, nan, 2.5, nan, nan, nan, nan, 1],
    ["b", 0.6, 3, 0.2, nan, nan, nan, 3.5, 4, nan, nan, nan, nan],
]
RUNS = [pd.DataFrame(rows, columns=COLUMNS).dropna(axis=1, how="all") for rows in (FIRST_RUN, SECOND_RUN)]
STATES = [state for state in itertools.product(range(5), range(8), range(5)) if state[0] + state[1] <= 7]
POINT = {"beta": 0.45, "p": 0.6}


def dense_filter(run, beta, p, stop=None):
    """The log-likelihood. With a `stop`, of the data and the state that it names at its time."""
    s, i, c = np.array(STATES).T
    q, restart = np.zeros((2, len(STATES), len(STATES)))
    for k, (x, y, z) in enumerate(STATES):
        restart[k, STATES.index((x, y, 0))] = 1
        for rate, to in ((beta * x * y, (x - 1, y + 1, z + 1)), (run.gamma[0] * y, (x, y - 1, z))):
            if to in STATES:
                q[k, STATES.index(to)] += rate
                q[k, k] -= rate
    law, now = (s == run.s0[0]) * (c == 0) * stats.binom.pmf(i, 3, p), 0.0
    for row in run.reindex(columns=COLUMNS).itertuples():
        if stop and now < stop[0] <= row.time:
            law, now = law @ linalg.expm(q * (stop[0] - now)) * stop[1](s, i), stop[0]
        distance = np.sqrt(np.nansum([(row.S - s) ** 2, (row.I - i) ** 2], axis=0))
        factors = [
            (row.cases, stats.binom.pmf(row.cases, c, p)),
            (row.Alive, s + i == row.Alive),
            (row.Odd, s * i == row.Odd),
            (row.glow, stats.norm.pdf(row.glow, i + row.time, 2 * p)),
            (row.swabs, stats.poisson.pmf(row.swabs, 2 * i)),
            (row.calls, stats.nbinom.pmf(row.calls, 3, 3 / (s + 4))),
            (row.load, stats.lognorm.pdf(row.load, 0.5, scale=i + 1)),
            (row.I, 1 / (2**distance + 1e-6)),
        ]
        weights = np.prod([np.ones(len(s)), *(f for cell, f in factors if not np.isnan(cell))], axis=0)
        law, now = (law @ linalg.expm(q * (row.time - now)) * weights) @ restart, row.time
    with np.errstate(divide="ignore"):
        return np.log(law.sum())


@pytest.fixture(scope="module")
def outbreak():
    return likelihood_of(OUTBREAK, RUNS)


def test_every_kind_of_cell_matches_a_dense_filter(outbreak):
    score = outbreak.score(POINT)
    np.testing.assert_allclose(score.pointwise, [dense_filter(run, **POINT) for run in RUNS], rtol=1e-10)
    assert not score.failure.any()
    assert outbreak.explain(POINT) is None
    assert outbreak.grown({"beta": [0.1, 5], "p": [0.2, 0.9]}) is None


@pytest.mark.slow
def test_first_and_second_derivatives_match_finite_differences(outbreak):
    def dense(x):
        return sum(dense_filter(run, *x) for run in RUNS)

    score = in_both_modes(lambda x: outbreak.score({"beta": x[0], "p": x[1]}).pointwise.sum())
    x, (a, b), along = np.array([0.45, 0.6]), 1e-4 * np.eye(2), np.array([1.0, 1.0])
    slope, curvature = jax.jit(lambda x: jax.jvp(jax.grad(score), (x,), (along,)))(x)
    np.testing.assert_allclose(slope, [(dense(x + h) - dense(x - h)) / 2e-4 for h in (a, b)], rtol=1e-5)
    assert curvature @ along == pytest.approx(
        (dense(x + a + b) - 2 * dense(x) + dense(x - a - b)) / 1e-8, rel=1e-4
    )


@pytest.mark.slow
def test_hidden_states_follow_their_law_given_all_rows(outbreak):
    times, n = np.array([[0.9, 0.0, 0.3, 2.0], [0.2, 0.6, 0.6, 0.0]]), 2000
    draws = np.asarray(
        jax.jit(jax.vmap(lambda key: outbreak.hidden(key, POINT, times)))(
            jax.random.split(jax.random.key(0), n)
        )
    )
    assert (draws[..., 0] + draws[..., 2] == np.array([4, 3])[:, None]).all()
    assert (draws[:, 0, 2, :2].sum(axis=-1) == 5).all()
    assert (draws[:, 1, 1] == draws[:, 1, 2]).all()
    for series, run in enumerate(RUNS):
        for count in (1, 2, 3):
            stop = (times[series, 0], lambda s, i, count=count: i == count)
            truth = np.exp(dense_filter(run, **POINT, stop=stop) - dense_filter(run, **POINT))
            assert abs((draws[:, series, 0, 1] == count).mean() - truth) <= 4 * np.sqrt(
                truth * (1 - truth) / n
            )


DEATH = pj.Model(
    {"x": ("X ->", "k * X"), "y": ("Y ->", "Y * (cap - Y)")},
    {"X": "x0", "Y": 1},
    {"k": dist.Gamma(1, 1), "cap": 2, "x0": 200},
)


@pytest.fixture(scope="module")
def death():
    return likelihood_of(DEATH, {"time": [1.0, 2.0], "X": [100, 100]})


@pytest.mark.parametrize("k", [0.5, 1e-9, 30])
def test_very_unlikely_rows_keep_their_relative_accuracy(death, k):
    truth = stats.binom.logpmf(100, 200, -np.expm1(-k)) if k < 1 else stats.binom.logpmf(100, 200, np.exp(-k))
    assert death.score({"k": k, "cap": 2}).pointwise == pytest.approx(truth - 100 * k, rel=1e-11)


@pytest.mark.slow
def test_the_slope_survives_underflow(death):
    slope = jax.jacfwd(lambda k: death.score({"k": k}).pointwise[0])(1e-9)
    assert slope == pytest.approx(100 / np.expm1(1e-9) - 200, rel=1e-9)


def test_failures_are_named(death):
    assert "negative" in failure_of(death, {"k": 0.5, "cap": 0.5})
    assert "too many steps" in failure_of(death, {"k": 1e9, "cap": 2})
    assert death.grown({"k": 1e9, "cap": 2}) is None


def test_an_impossible_row_is_named():
    likelihood = likelihood_of(DEATH.extend("x0 = 5;"), {"time": [1.0, 2.0, 3.0], "X": [5, 6, 1]})
    score = likelihood.score({"k": 1.0})
    assert (score.pointwise[0], score.failure[0]) == (-np.inf, 0)
    assert "Row 2" in likelihood.explain({"k": 1.0})
    assert "X = 6, at time 2" in likelihood.explain({"k": 1.0})


def test_an_override_that_needs_other_states_is_refused_until_it_is_served(death):
    with pytest.raises(pj.ProppaError, match="cannot set 'x0'"):
        jax.jit(lambda x0: death.score({"k": 1.0, "x0": x0}))(150.0)
    served = death.grown({"k": 1.0, "x0": 150})
    truth = stats.binom.logpmf(100, 150, np.exp(-1)) - 100
    assert served.score({"k": 1.0, "x0": 150}).pointwise == pytest.approx(truth)
    assert "outside" in failure_of(served, {"k": 1.0, "x0": 151})

    sites = pj.Model({"fill": ("-> X", "n - X")}, {"X": 0}, {"n": 3})
    with pytest.raises(pj.ProppaError, match="cannot set 'n'"):
        likelihood_of(sites, {"time": [1.0], "X": [5]}).score({"n": 8})


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ("x0 = Uniform(100, 300);", {}, r"X\[Poisson\(x0\)\]"),
        ("x0 = 100.5;", {}, "whole number"),
        ("observable Z = k * X;", {}, "Give the column a measure"),
        ("", {"around": {"kk": 1}}, "Did you mean 'k'"),
        ("", {"around": {"k": nan}}, "finite"),
        ("", {"tolerance": 0}, "tolerance"),
    ],
)
def test_bad_input_is_refused(more, options, message):
    with pytest.raises(pj.ProppaError, match=message):
        likelihood_of(DEATH.extend("observable Z = X;").extend(more), {"time": [1.0], "Z": [3]}, **options)


def test_other_cells_need_a_likelihood_that_expects_them(death):
    with pytest.raises(pj.ProppaError, match="fixed_values=False"):
        death.score({"k": 1.0}, jnp.ones((1, 2, 1)))
