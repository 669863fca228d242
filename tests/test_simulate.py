import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import proppa_jax as pj
from tests.reference import (
    Z,
    assert_follows,
    assert_follows_scipy,
    assert_mean,
    assert_sd,
    distribution_at,
    random_network,
)

DEATH = pj.Model({"die": ("X -> ", "k * X")}, {"X": "n"}, {"k": 1, "n": 1})
BIRTH_DEATH = pj.Model(
    {"birth": (" -> X", "b"), "die": ("X -> ", "d * X")}, {"X": "n"}, {"b": 1000, "d": 0, "n": 0}
)
both_executors = pytest.mark.parametrize("executor", ["auto", "xla"])


def last(paths):
    return paths["counts"].values[:, -1]


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_follow_the_master_equation(seed):
    model, start, reactions = random_network(np.random.default_rng(seed))
    counts = pj.simulate(model, [0.3, 1.5], n_paths=100_000, seed=seed)["counts"].values
    for row, time in enumerate([0.3, 1.5]):
        assert_follows(counts[:, row], distribution_at(time, start, reactions))


def test_single_precision_follows_the_master_equation():
    model, start, reactions = random_network(np.random.default_rng(3))
    paths = pj.simulate(model, [1.0], n_paths=100_000, seed=1, precision="single")
    assert paths["counts"].dtype == np.float32
    assert_follows(last(paths), distribution_at(1.0, start, reactions))


def test_every_published_model_simulates(shared):
    files = sorted((shared / "data" / "biopepa").glob("*.biopepa"))
    assert len(files) == 8
    for file in files:
        paths = pj.simulate(pj.load(file), [0, 5, 100], n_paths=16, seed=1)
        assert (paths["status"] == 0).all()
        assert (paths["counts"] >= 0).all()
        assert paths["n_events"].sum() > 0


def test_waiting_times_use_the_total_rate():
    model = pj.Model({"a": (" -> X", "1"), "b": (" -> X", "1")}, {"X": 0})
    assert_follows_scipy(last(pj.simulate(model, [500], n_paths=4000, seed=1)), stats.poisson(1000))


@both_executors
def test_a_reaction_is_off_without_its_reactants(executor):
    model = pj.Model({"drain": ("X -> ", "5"), "pair": ("2 Y -> Z", "Y ^ 2")}, {"X": 2, "Y": 9, "Z": 0})
    assert (last(pj.simulate(model, [100], n_paths=16, seed=1, executor=executor)) == [0, 1, 4]).all()


def test_a_law_that_is_undefined_only_where_it_is_off_is_fine():
    model = pj.Model({"die": ("X -> ", "X / (X + Y)")}, {"X": 3, "Y": 0})
    assert (last(pj.simulate(model, [100], n_paths=16, seed=1)) == 0).all()


def test_a_law_that_reaches_zero_is_not_rounded_below_it():
    model = pj.Model({"a": (" -> X", "(3 - X) / 10"), "b": (" -> Y", "1 - floor(Y / 49)")}, {"X": 0, "Y": 0})
    assert (last(pj.simulate(model, [1000], n_paths=16, seed=1)) == [3, 49]).all()


def test_a_difference_that_rounds_below_zero_is_zero():
    reactions = {"a": (" -> X", "0.3 - 0.1 * X"), "b": (" -> Y", "r * Y - r * Y * Y / K")}
    model = pj.Model(reactions, {"X": 0, "Y": 1}, {"K": 30, "r": dist.Uniform(0.5, 2)})
    assert (last(pj.simulate(model, [1000], n_paths=200, seed=1)) == [3, 30]).all()


def test_names_do_not_change_a_path():
    def paths(s, e, i, n, beta, gamma):
        reactions = {
            "a": (f"{s} -> {e}", f"{beta} * {s} * {i} / {n}"),
            "b": (f"{e} -> {i}", f"{gamma} * {e}"),
        }
        model = pj.Model(reactions, {s: 30, e: 0, i: 2}, {n: 32, beta: 2, gamma: 1})
        return pj.simulate(model, [1, 3], n_paths=16, seed=1)["counts"].values

    np.testing.assert_array_equal(paths("S", "E", "I", "N", "lambda", "gamma"), paths(*"pqrstu"))


def test_an_output_is_read_before_the_next_jump_on_any_grid():
    alone = pj.simulate(DEATH, [0.002], params={"k": 10}, n_paths=200_000, seed=1)
    among = pj.simulate(DEATH, [0, 0.001, 0.002, 0.002, 1], params={"k": 10}, n_paths=200_000, seed=1)
    assert_mean(last(alone), np.exp(-0.02))
    np.testing.assert_array_equal(among["counts"][:, 3], last(alone))


@pytest.mark.parametrize("times", [[0, 4, 9], [0, 4, 10], np.arange(11) / 10, 3])
def test_there_is_one_row_for_each_time(times):
    paths = pj.simulate(DEATH, times, seed=1)
    np.testing.assert_array_equal(paths["time"], np.atleast_1d(times))
    assert paths["counts"].dims == ("path", "time", "species")
    assert paths["counts"].notnull().all()


@both_executors
def test_a_dead_process_holds_its_state(executor):
    paths = pj.simulate(
        DEATH, [1000, 1e300], params={"n": [0, 1, 5], "k": [1, 1, 0]}, seed=1, executor=executor
    )
    assert paths["status"].values.tolist() == [0, 0, 0]
    assert paths["n_events"].values.tolist() == [0, 1, 0]
    assert last(paths).ravel().tolist() == [0, 0, 5]


def test_a_model_with_no_reactions_stands_still():
    assert (pj.simulate(pj.Model({}, {"X": 4}), [0, 1], seed=1)["counts"] == 4).all()


@pytest.mark.parametrize("precision", ["double", "single"])
def test_the_clock_does_not_stall_late(precision):
    # Births begin after a wait of about 1e6, and a second clock ends them about one time unit later.
    reactions = {"wake": ("Off -> On", "1e-6"), "stop": ("On -> ", "On"), "birth": (" -> X", "1000 * On")}
    model = pj.Model(reactions, {"X": 0, "Off": 1, "On": 0})
    assert_mean(last(pj.simulate(model, [1e8], n_paths=4000, seed=1, precision=precision))[:, 0], 1000)


def test_a_very_fast_process_keeps_its_rate():
    paths = pj.simulate(BIRTH_DEATH, [1e-6], params={"b": 1e9}, n_paths=4000, seed=1)
    assert_follows_scipy(last(paths), stats.poisson(1000))


@pytest.mark.slow
def test_a_rare_reaction_fires_beside_a_fast_pair():
    reactions = {"there": ("A -> B", "1e8 * A"), "rare": (" -> X", "1"), "back": ("B -> A", "1e8 * B")}
    model = pj.Model(reactions, {"X": 0, "A": 1, "B": 0})
    fired = last(pj.simulate(model, [0.5], n_paths=64, seed=1))[:, 0].sum()
    assert abs(fired - 32) <= Z * np.sqrt(32)


def test_large_counts_stay_exact():
    model = pj.Model({"bind": ("A + B -> C", "A * B")}, {"A": 50_000, "B": 50_000, "C": 0})
    assert last(pj.simulate(model, [100], seed=1)).tolist() == [[0, 0, 50_000]]
    starts = np.array([2**24, 2**31 - 2])
    paths = pj.simulate(BIRTH_DEATH, [1], params={"n": starts}, seed=1)
    np.testing.assert_array_equal(last(paths).ravel() - starts, paths["n_events"])


@pytest.mark.parametrize(
    ("precision", "start"), [("single", 2**24 - 5), ("single", 2**24), ("double", 2**53 - 5)]
)
def test_a_count_that_cannot_stay_exact_fails_its_path(precision, start):
    with pytest.warns(pj.ProppaWarning, match="too large"):
        paths = pj.simulate(BIRTH_DEATH, [1], params={"n": start}, seed=1, precision=precision)
    assert paths["status"].item() == pj.Status.COUNT_OVERFLOW


@both_executors
def test_the_cap_on_events_is_named_and_leaves_later_outputs_missing(executor):
    with pytest.warns(pj.ProppaWarning, match="1 of 1 paths failed.*cap of 1,000 events"):
        paths = pj.simulate(
            BIRTH_DEATH, [0.1, 5, 1000], params={"d": 1}, seed=1, max_events=1000, executor=executor
        )
    assert paths["status"].item() == pj.Status.EVENT_BUDGET
    assert paths["counts"].isnull().values.ravel().tolist() == [False, True, True]


def test_a_path_may_use_its_whole_budget():
    assert pj.simulate(DEATH, [100], params={"n": 7}, seed=1, max_events=7)["status"].item() == 0


@both_executors
def test_an_explosive_path_fails_alone(executor):
    model = pj.Model({"grow": ("2 X -> 3 X", "k * X * (X - 1)")}, {"X": 10}, {"k": 0})
    with pytest.warns(pj.ProppaWarning, match="1 of 1,000 paths"):
        paths = pj.simulate(
            model, [10], params={"k": np.arange(1000) == 77}, max_events=10**4, executor=executor
        )
    assert np.flatnonzero(paths["status"]).tolist() == [77]
    assert (np.delete(last(paths), 77) == 10).all()


@pytest.mark.parametrize("law", ["k * (5 - X)", "sqrt(5 - X)", "1 / (X - 8)", "(k - 2) * X", "exp(100 * X)"])
def test_a_bad_propensity_names_its_reaction(law):
    model = pj.Model({"fine": (" -> Y", "100"), "odd": (" -> X", law)}, {"X": 8, "Y": 0}, {"k": 1})
    with pytest.warns(pj.ProppaWarning, match="propensity in reaction 'odd'"):
        paths = pj.simulate(model, [1], seed=1)
    assert paths["status"].item() == pj.Status.BAD_PROPENSITY
    assert paths["counts"].isnull().all()


@pytest.mark.parametrize("start", [-1, 0.3, [1, 2.5]])
def test_an_impossible_initial_count_is_refused_by_name(start):
    with pytest.raises(pj.ProppaError, match="initial count of X"):
        pj.simulate(DEATH, [1], params={"n": start})


def test_rounding_error_in_an_initial_count_is_forgiven():
    assert pj.simulate(DEATH, [0], params={"n": 24.999999999999996})["counts"].item() == 25


def test_a_path_depends_only_on_the_seed_and_its_index():
    model = BIRTH_DEATH.extend("b = Gamma(20, 2); d = 1; measure y ~ Poisson(X);")
    most = pj.simulate(model, [1, 2], n_paths=70_000, seed=5)
    for n_paths in (1, 10, 1000, 40_000):
        assert pj.simulate(model, [1, 2], n_paths=n_paths, seed=5).equals(most.isel(path=slice(n_paths)))
    assert len(np.unique(most["params"])) == 70_000


def test_a_run_with_no_seed_records_the_one_it_took():
    first, second = (pj.simulate(BIRTH_DEATH, [1, 2], n_paths=2) for _ in range(2))
    assert not first.equals(second)
    assert not np.array_equal(*first["counts"].values)
    assert pj.simulate(BIRTH_DEATH, [1, 2], n_paths=2, seed=first.attrs["seed"]).equals(first)


def test_derived_numbers_and_initial_counts_follow_an_override():
    model = DEATH.extend("size = 10; n = 2 * size; k = 0 * size;")
    assert last(pj.simulate(model, [1], params={"size": [1, 4]})).ravel().tolist() == [2, 8]
    assert last(pj.simulate(model, [1], params={"n": 3})).item() == 3


def test_parameters_are_drawn_once_a_path_or_after_every_jump():
    model = pj.Model({"die": ("X -> ", "rate")}, {"X": 2}, {"k": dist.Gamma(2, 2), "rate": "2 * k"})
    # With the rate drawn once it is Gamma(2, 1); drawn anew, each wait is Lomax(2).
    once = last(pj.simulate(model, [1], n_paths=100_000, seed=1))
    assert_follows(once, {(2,): 1 / 4, (1,): 2 / 8, (0,): 1 / 2})
    one_jump = stats.lomax(2).expect(lambda wait: stats.lomax(2).sf(1 - wait), ub=1)
    paths = pj.simulate(model, np.linspace(0, 1, 20), n_paths=100_000, seed=1, uncertainty="imprecise")
    assert_follows(last(paths), {(2,): 1 / 4, (1,): one_jump, (0,): 3 / 4 - one_jump})
    assert paths["params"].isnull().all()


def test_a_given_parameter_is_never_redrawn():
    model = DEATH.extend("k = Uniform(1, 2); n = 20;")
    runs = [
        pj.simulate(model, [1], params={"k": 1}, n_paths=16, seed=1, uncertainty=u)
        for u in ("once", "imprecise")
    ]
    assert runs[0].equals(runs[1])


def test_initial_counts_may_be_uncertain():
    model = pj.parse(
        "m = 50; y0 = Uniform(9.5, 11.5); kineticLawOf r : 0; X = r >>; Y = r >>; X[Poisson(m)] <*> Y[y0]"
    )
    counts = last(pj.simulate(model, [0], params={"m": 20}, n_paths=50_000, seed=1))
    assert_follows_scipy(counts[:, 0], stats.poisson(20))
    assert_follows(counts[:, 1], {(10,): 0.5, (11,): 0.5})


def test_measures_add_their_noise_and_count_restarts_at_each_row():
    model = BIRTH_DEATH.extend("""
        b = 10; n = 0; level = 6;
        observable Twice = 2 * X;
        measure born ~ Binomial(count(birth), 0.5);
        measure X ~ Gaussian(X, 2);
        measure spread ~ NegativeBinomial(level, 3);
        measure ratio ~ LogNormal(log(level), 0.5);
    """)
    paths = pj.simulate(model, [1, 3], n_paths=50_000, seed=1)
    assert paths["column"].values.tolist() == ["born", "X", "spread", "ratio", "Twice"]
    observed = paths["observed"].isel(time=1)
    assert_follows_scipy(observed.sel(column="born").values, stats.poisson(10))
    assert_follows_scipy(observed.sel(column="spread").values, stats.nbinom(3, 3 / 9))
    assert_sd(observed.sel(column="X") - last(paths).ravel(), 2)
    assert_mean(np.log(observed.sel(column="ratio")), np.log(6))
    np.testing.assert_array_equal(observed.sel(column="Twice"), 2 * last(paths).ravel())
    bare = pj.simulate(BIRTH_DEATH, [1, 3], params={"b": 10}, n_paths=50_000, seed=1)
    np.testing.assert_array_equal(paths["counts"], bare["counts"])


def test_obs_noise_blurs_every_column_with_no_measure():
    paths = pj.simulate(pj.Model({}, {"X": 4}, obs_noise=9), [1], n_paths=20_000, seed=1)
    assert_sd(paths["observed"], 3)
    assert (paths["counts"] == 4).all()


def test_a_measure_with_impossible_arguments_is_reported():
    with pytest.warns(pj.ProppaWarning, match="column 'y' is undefined"):
        pj.simulate(DEATH.extend("measure y ~ Poisson(X - 5);"), [1], seed=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [2, 1]}, "must not decrease"),
        ({"times": [-1]}, "starts at 0"),
        ({"times": [np.nan]}, r"times\[0\] is nan"),
        ({"times": []}, "one or more"),
        ({"times": ["soon"]}, "numeric"),
        ({"params": {"K": 1}}, "Did you mean 'k'"),
        ({"params": {"X": 1}}, "is a species"),
        ({"params": {"k": np.nan}}, "finite"),
        ({"params": {"k": [1, 2], "n": [1, 2, 3]}}, "lengths must agree"),
        ({"params": {"k": [1, 2]}, "n_paths": 3}, "lengths must agree"),
        ({"n_paths": 0}, "n_paths must be a whole number"),
        ({"seed": -1}, "seed must be"),
        ({"method": "sssa"}, "Did you mean 'ssa'"),
        ({"precision": "half"}, "no precision"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.simulate(DEATH, **{"times": [1], **arguments})


def test_an_override_cannot_change_a_stoichiometry():
    model = pj.parse("size = 2; kineticLawOf r : 1; X = (r, size) >>; X[0]")
    with pytest.raises(pj.ProppaError, match="stoichiometry"):
        pj.simulate(model, [1], params={"size": 3})
