"""The exact likelihood under events and time, against closed forms and a dense solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import proppa_jax as pj
from experiments import smfish
from proppa_jax.api.data import observations_of
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.exact import ExactLikelihood
from proppa_jax.likelihood.exact_filter import Failure
from proppa_jax.master_equation import taylor, taylor_call
from proppa_jax.master_equation.uniformisation import Generator
from tests.reference import assert_follows
from tests.timed_reference import Dense

pytestmark = pytest.mark.usefixtures("x64")

QUEUE = "kineticLawOf go : d * X; X = make >> + go <<;"


def slopes(function, point, step=1e-4):
    def moved(name, by):
        return function(**{**point, name: point[name] + by})

    return {name: (moved(name, step) - moved(name, -step)) / (2 * step) for name in point}


def assert_matches(score, truth, point, modes=(jax.grad,)):
    assert score(point) == pytest.approx(truth(**point), abs=2e-6)
    for mode in modes:
        assert jax.tree.map(float, mode(score)(point)) == pytest.approx(
            slopes(truth, point), rel=1e-5, abs=1e-6
        )


def test_births_whose_rate_varies_and_switches_at_an_uncertain_time():
    model = pj.parse("""
        k = Gamma(2, 1); r = Gamma(2, 2); on = Uniform(0, 3);
        kineticLawOf make : k * if(time > on, exp(-r * (time - on)), 2 * time); X = make >>; X[0]
    """)
    # The third row is far too unlikely for plain arithmetic, and the last is at a rate that has faded.
    times, counts = np.array([0.5, 2, 2.5, 40]), np.array([1, 7, 307, 340])

    def truth(k, r, on):
        totals = k * np.where(times < on, times**2, on**2 - np.expm1(-r * (times - on)) / r)
        return stats.poisson.logpmf(np.diff(counts, prepend=0), np.diff(totals, prepend=0)).sum()

    score = pj.log_likelihood(model, pd.DataFrame({"time": times, "X": counts}), method="exact")
    assert_matches(score, truth, {"k": 2.0, "r": 0.7, "on": 1.3})
    assert score({"k": 1.0, "r": 0.1, "on": 2.2}) == pytest.approx(truth(1, 0.1, 2.2), abs=1e-5)


@pytest.mark.long
def test_series_with_their_own_doses_and_an_event_at_an_uncertain_time():
    model = pj.parse(f"""
        d = Gamma(2, 2); wash = Uniform(0, 4); late = Gamma(2, 1); a = 0; dose = 3; given = 1;
        kineticLawOf make : a; {QUEUE} X[2]
        at 0 : X = X + 1; at given : X = X + dose; at wash : X = floor(X / 2), a = late;
    """)
    table = pd.DataFrame(
        {
            "series": [0, 0, 0, 0, 1, 1],
            "time": [0, 1, 2, 3, 1.5, 2.5],
            "X": [3, 5, np.nan, 4, 1, 37],
            "dose": [3, 3, 3, 3, 40, 40],
            "given": [1, 1, 1, 1, 2.4, 2.4],
        }
    )

    def truth(d, wash, late):
        total = 0.0
        for _, rows in table.groupby("series"):
            dose, given = rows[["dose", "given"]].iloc[0]
            events = [(0, lambda x: [x + 1]), (given, lambda x, n=dose: [x + n]), (wash, lambda x: [x // 2])]
            dense = Dense((70,), [([1], lambda t, x: late * (t > wash)), ([-1], lambda t, x: d * x)], events)
            weights = [(dense.counts[0] == x) | np.isnan(x) for x in rows["X"]]
            total += dense.log_likelihood(dense.point(2), rows["time"], weights)
        return total

    score = pj.log_likelihood(model, table, method="exact")
    assert_matches(score, truth, {"d": 0.5, "wash": 1.7, "late": 2.0}, (jax.jacfwd,))
    for wash in (0.4, 2.3, 3.5):
        assert score({"d": 0.5, "wash": wash, "late": 2.0}) == pytest.approx(truth(0.5, wash, 2.0), abs=2e-6)


def test_a_dose_in_params_is_honoured_or_refused():
    model = pj.parse("dose = 3; t0 = 1; kineticLawOf go : X; X = go <<; X[10] at t0 : X = dose;")
    table = pd.DataFrame({"time": [1.5, 2], "X": [np.nan, 2]})
    score = pj.log_likelihood(model, table, method="exact")
    for name in ("dose", "t0"):
        with pytest.raises(pj.ProppaError, match=f"cannot set '{name}'"):
            jax.jit(score)({name: 2.0})
    with pytest.raises(pj.ProppaError, match="rounds the continuous parameter 'dose'"):
        pj.log_likelihood(model.extend("dose = Gamma(3, 1);"), table, method="exact")
    served = ExactLikelihood(model.network, observations_of(model, table)[0], around={"dose": 4})
    assert served.score({"dose": 4}).pointwise[0] == pytest.approx(stats.binom.logpmf(2, 4, np.exp(-1)))
    # A dose of 8 lands among the states from before the event, and must not be lost there.
    failures = [served.score({"dose": dose}).failure[0] for dose in (8, 11, -1)]
    assert failures == [Failure.OUTSIDE, Failure.OUTSIDE, Failure.BAD_EVENT]


OUTBREAK = pj.parse("""
    beta = Gamma(2, 4); seen = 0.5;
    kineticLawOf infect : beta * (1 + sin(2 * time)) * S * I / 3; kineticLawOf recover : 0.5 * I;
    S = infect <<; I = infect >> + recover <<; S[6] <*> I[Binomial(2, 0.5)]
    at 1.5 : S = floor(S / 2), I = I + 1, seen = 0.9;
    measure cases ~ Binomial(count(infect), seen);
""")
CASES = pd.DataFrame({"time": [1, 2, 3], "cases": [1, 2, 0]})


def outbreak(beta):
    reactions = [
        ([-1, 1, 1], lambda t, s, i, c: beta * (1 + np.sin(2 * t)) * s * i / 3),
        ([0, -1, 0], lambda t, s, i, c: 0.5 * i),
    ]
    dense = Dense((7, 10, 7), reactions, [(1.5, lambda s, i, c: (s // 2, i + 1, c))])
    start = sum(stats.binom.pmf(i, 2, 0.5) * dense.point(6, i, 0) for i in range(3))
    weights = [
        stats.binom.pmf(n, dense.counts[2], p) for n, p in zip(CASES["cases"], [0.5, 0.9, 0.9], strict=True)
    ]
    return dense, start, weights, lambda s, i, c: (s, i, 0)


@pytest.mark.long
def test_hidden_species_and_their_paths_pass_through_events_and_varying_rates():
    likelihood = ExactLikelihood(OUTBREAK.network, observations_of(OUTBREAK, CASES)[0])
    keys, stops = jax.random.split(jax.random.key(0), 600), np.array([[0.0, 1.5]])
    draws = jax.lax.map(lambda key: likelihood.hidden(key, {"beta": 0.4}, stops)[0], keys).astype(int)
    dense, start, weights, reset = outbreak(0.4)
    truth = dense.log_likelihood(start, CASES["time"], weights, reset)
    assert likelihood.score({"beta": 0.4}).pointwise[0] == pytest.approx(truth, abs=1e-6)
    # The chance of the data, with a row more that picks out the number who are infectious.
    for place, (time, row) in enumerate([(0, 0), (1.5, 1)]):
        times, joint = np.insert(CASES["time"].values * 1.0, row, time), {}
        for i in range(place, 3 + 7 * place):
            law, picked = start, [*weights[:row], dense.counts[1] == i, *weights[row:]]
            for index, (since, until) in enumerate(zip([-1, *times], times, strict=False)):
                law = dense.advance(law, since, until) * picked[index]
                law = law if index == row else dense.moved(law, reset(*dense.counts))
            joint[i,] = law.sum()
        assert_follows(np.asarray(draws[:, place, 1]), {i: p / sum(joint.values()) for i, p in joint.items()})


@pytest.mark.long
def test_snapshots_from_a_stationary_start_with_a_stimulus():
    model = pj.parse(f"""
        a = Gamma(8, 1); d = Gamma(4, 4); rise = Normal(0, 2);
        kineticLawOf make : a * (1 + rise ^ 2 * exp(-time / 3) * H(time)); {QUEUE} X[0] start(stationary);
    """)
    rng = np.random.default_rng(0)
    cells = pd.DataFrame({"time": rng.choice([0, 1, 2, 10], 400), "X": rng.poisson(12, 400)})

    def truth(a, d, rise):
        pulse = (np.exp(-cells["time"] / 3) - np.exp(-d * cells["time"])) / (d - 1 / 3)
        return stats.poisson.logpmf(cells["X"], a / d + a * rise**2 * pulse).sum()

    score = pj.log_likelihood(model, pj.read_data(cells, snapshots=True), method="exact")
    assert_matches(score, truth, {"a": 8.0, "d": 0.9, "rise": 1.1})


@pytest.mark.long
def test_a_rate_that_falls_to_zero_keeps_its_digits_and_fails_below_it():
    model = pj.parse(
        "k = Gamma(2, 1); b = Gamma(2, 1); kineticLawOf make : k * (b - time); X = make >>; X[0]"
    )
    score = pj.log_likelihood(model, pd.DataFrame({"time": [1], "X": [80]}), method="exact")
    rates, ends = jnp.array([1.0, 50.0, 2000.0, 50.0]), jnp.array([1, 1, 1, 0.9])
    found = jax.vmap(score)({"k": rates, "b": ends})
    np.testing.assert_allclose(found, [*stats.poisson.logpmf(80, rates[:3] / 2), -np.inf], atol=1e-7)


def test_the_series_and_its_first_two_derivatives_follow_a_closed_form():
    """The first derivative comes from machine code, and the second from XLA."""
    counts = jnp.arange(20)
    steady = Generator(jnp.zeros((0, 20), int), jnp.zeros((0, 20)), jnp.full(20, -9.0))
    births = Generator((counts[None] - 1).clip(min=0), 1.0 * (counts[None] > 0), jnp.ones(20))

    def log_law(k):
        flow = taylor.Flow(steady, (births,), k * jnp.array([[1.0, 2.0]]))
        found = taylor_call.summed(1.0 * (counts == 0), flow, 1000.0, 0.0)
        return jnp.log(found.total) + found.scale - 9

    slope = jax.jacfwd(log_law)
    found = jax.jit(lambda k: (log_law(k), slope(k), jax.jacfwd(slope)(k)))(1.5)
    truth = [stats.poisson.logpmf(counts, 3), counts / 1.5 - 2, -counts / 1.5**2]
    np.testing.assert_allclose(found, truth, atol=1e-8)


@pytest.mark.long
def test_the_mode_for_the_smfish_time_course_predicts_its_histograms(shared):
    """The whole fit is in experiments/smfish.py."""
    model, cells = pj.load(smfish.MODEL), smfish.read_cells(shared / "data")
    centres, widths = np.array([(prior.loc, prior.scale) for prior in model.priors.values()]).T

    def named(logs):
        return dict(zip(model.priors, jnp.exp(logs), strict=True))

    likelihood = ExactLikelihood(
        model.network, observations_of(model, pj.read_data(cells, snapshots=True))[0], tolerance=0.5
    )

    def energy(logs):
        fit = likelihood.score(named(logs), strict=False).pointwise.sum()
        return ((((logs - centres) / widths) ** 2).sum() / 2 - fit) / len(cells)

    both = jax.jit(jax.value_and_grad(in_both_modes(energy)))
    mode = optimize.minimize(both, centres, jac=True, bounds=np.array([centres - 2, centres + 2]).T)
    table = smfish.compared(model, cells, {name: float(value) for name, value in named(mode.x).items()})
    assert mode.fun * len(cells) < 44_915
    np.testing.assert_allclose(table["predicted mean"], table["mean"], rtol=0.3)
    assert table["gap"].max() < 0.2
