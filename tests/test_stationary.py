import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.api.data import observations_of
from tests.reference import assert_follows, assert_follows_scipy, assert_mean, assert_sd


def stationary(reactions, initial, parameters=None, **rest):
    return pj.Model(reactions, initial, parameters, start="stationary", **rest)


def at_zero(model, n_paths, **options):
    paths = pj.simulate(model, [0.0], n_paths=n_paths, seed=1, **options)
    assert not paths["status"].any()
    return paths["counts"].values[:, 0]


TURNOVER = stationary(
    {"make": ("-> X", "k"), "decay": ("X ->", "g * X")},
    {"X": 0},
    {"k": 5, "g": 1},
    observables={"made": "count(make)"},
)
SWITCH = {"on": ("Off -> On", "a * Off"), "off": ("On -> Off", "b * On")}
EXPRESSION = {"make": ("On -> On + M", "k * On"), "decay": ("M ->", "M")}


def test_the_language_sets_and_unsets_a_stationary_start():
    model = pj.parse("kineticLawOf decay : X; X = decay <<; X[3] start(stationary)")
    assert model.network.stationary
    assert model.extend("k = 1;").network.stationary
    assert not model.extend("start(initial);").network.stationary
    with pytest.raises(pj.ProppaError, match="Did you mean 'stationary'"):
        model.extend("start(stationery);")
    with pytest.raises(pj.ProppaError, match="Unknown start True"):
        pj.Model({"decay": ("X ->", "X")}, {"X": 3}, start=True)


def test_an_exact_row_at_time_zero_is_scored():
    [data] = observations_of(TURNOVER, pd.DataFrame({"time": [0, 1], "X": [7, 4]}))
    assert np.isnan(data.starts).all()
    assert data.values[0, :, 0].tolist() == [7, 4]


def test_each_traced_path_settles_on_its_own_time_scale_and_counts_from_zero(x64):
    rates = np.repeat([1e-6, 1.0, 1e3], 2000)
    run = jax.jit(jax.vmap(pj.simulator(TURNOVER, [0.0, 0.01])))
    paths = run(jax.random.split(jax.random.key(0), len(rates)), {"k": 5 * rates, "g": rates})
    for counts in np.reshape(paths.counts[:, 0, 0], (3, -1)):
        assert_follows_scipy(counts, stats.poisson(5))
    made = np.asarray(paths.observed[..., 0])
    assert not made[:, 0].any()
    assert_follows_scipy(made[-2000:, 1], stats.poisson(50))


def test_a_large_mean_is_reached_from_zero_and_pure_birth_fails_at_once():
    counts = at_zero(TURNOVER, 100, params={"k": 1e4, "g": 1})
    assert_mean(counts, 1e4)
    assert_sd(counts, 100)
    with pytest.warns(pj.ProppaWarning, match="100 had no stationary law"):
        paths = pj.simulate(TURNOVER, [0.0], params={"k": 1, "g": 0}, n_paths=100, seed=1)
    assert (paths["status"] == pj.Status.DIVERGES).all()
    assert paths["counts"].isnull().all()
    assert not paths["n_events"].any()


# Written with a square, the same gene has no formula for its relaxation time.
@pytest.mark.parametrize(("law", "a"), [("b * On", 1e-3), ("b * On ^ 2", 2e-2)])
def test_a_slow_gene_is_beta_poisson(law, a):
    reactions = SWITCH | EXPRESSION | {"off": ("On -> Off", law)}
    model = stationary(reactions, {"Off": 1, "On": 0, "M": 0}, {"a": a, "b": 2 * a, "k": 6})
    activity = stats.beta(a, 2 * a).ppf((np.arange(20_000) + 0.5) / 20_000)
    law = {(m,): stats.poisson.pmf(m, 6 * activity).mean() for m in range(40)}
    assert_follows(at_zero(model, 1500)[:, 2], law)


def test_a_switch_that_has_yet_to_fire_is_waited_for():
    # Stopping when the switch has just moved, or before it has, would miss 3 / 4.
    fast = {"make": ("-> X", "3"), "pair": ("2 X ->", "X * (X - 1)")}
    model = stationary(SWITCH | fast, {"Off": 1, "On": 0, "X": 0}, {"a": 6e-3, "b": 2e-3})
    assert_mean(at_zero(model, 250)[:, 1], 0.75)


def test_a_queue_with_no_restoring_force_is_geometric_or_never_settles():
    queue = stationary({"come": ("-> X", "k"), "go": ("X ->", "1")}, {"X": 0}, {"k": 0.6})
    assert_follows_scipy(at_zero(queue, 4000, params={"k": 0.6}), stats.geom(0.4, loc=-1))
    with pytest.warns(pj.ProppaWarning, match="had not settled .* within 20,000 events"):
        paths = pj.simulate(queue, [0.0], params={"k": 1.2}, n_paths=4000, max_events=20_000, seed=1)
    assert (paths["status"] == pj.Status.UNSETTLED).all()
    assert paths["counts"].isnull().all()


def test_absorbing_states_keep_their_chances():
    moran = stationary(
        {"up": ("A + B -> 2 A", "A * B"), "down": ("A + B -> 2 B", "A * B")}, {"A": 6, "B": 14}
    )
    assert_follows(at_zero(moran, 2000), {(20, 0): 0.3, (0, 20): 0.7})


def test_a_long_lived_infection_is_followed_until_it_dies_out():
    reactions = {"infect": ("S + I -> 2 I", "0.1 * S * I"), "recover": ("I -> S", "I")}
    assert not at_zero(stationary(reactions, {"S": 20, "I": 5}), 200)[:, 1].any()


def test_abc_scores_a_series_after_a_given_burn_in():
    model = TURNOVER.extend("k = Gamma(4, 1);")
    data = pd.DataFrame({"time": [0, 1], "X": [3, None], "made": [None, 4]})
    fit = pj.infer(model, data, method="abc-rejection", eps=0, n_samples=500, burn_in=np.log(2), seed=1)
    assert_mean(fit.posterior["k"].values, (4 + 3 + 4) / (1 + 0.5 + 1))
    with pytest.raises(pj.ProppaError, match="finite time"):
        pj.infer(model, data, method="abc", burn_in=-1)
    with pytest.raises(pj.ProppaError, match="for a stationary start"):
        pj.infer(model.extend("start(initial);"), data[1:], method="abc", burn_in=1)
