"""Events and laws that read time, in the exact simulator."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import proppa_jax as pj
from tests.reference import assert_follows, assert_follows_scipy, assert_mean, generator_matrix

N = 20_000


def births(**laws):
    reactions = {f"make_{name}": (f" -> {name}", law) for name, law in laws.items()}
    return pj.Model(reactions, dict.fromkeys(laws, 0))


def counts(model, times, **options):
    result = pj.simulate(model, times, **{"n_paths": N, "seed": 1, **options})
    assert not result["status"].any()
    return result["counts"]


def test_births_follow_the_integral_of_any_law():
    laws_and_means = {
        "Ramp": ("2 * time", 9),
        "Pulse": ("1000 * H(time - 1) * H(1.004 - time)", 4),
        "Bump": ("1e4 * exp(-((time - 2.2) / 1e-4) ^ 2)", np.sqrt(np.pi)),
        "Wave": ("1 + sin(40 * time)", 3 + (1 - np.cos(120)) / 40),
        "Shifts": ("if(time - floor(time) < 0.25, 4, 0)", 3),
        "Weibull": ("0.5 / sqrt(time)", np.sqrt(3)),
        "Steady": ("2", 6),
    }
    model = births(**{name: law for name, (law, _) in laws_and_means.items()})
    result = pj.simulate(model, [0, 3], n_paths=N, seed=1)
    last = result["counts"].sel(time=3)
    for name, (_, mean) in laws_and_means.items():
        assert_follows_scipy(last.sel(species=name).values, stats.poisson(mean))
    np.testing.assert_array_equal(result["n_events"], last.sum("species"))
    np.testing.assert_array_equal(counts(model, [1.002, 3], n_paths=N)[:, -1], last)


def test_a_seasonal_epidemic_follows_the_master_equation():
    model = pj.Model(
        {"infect": ("S + I -> 2 I", "0.3 * (1 + cos(3 * time)) * S * I"), "recover": ("I -> ", "0.7 * I")},
        {"S": 6, "I": 2},
    )
    infect, recover = ([1, 1], [-1, 1]), ([0, 1], [0, -1])
    rates = [
        generator_matrix([6, 2], [(*infect, lambda s, i, k=k: k * s * i), (*recover, lambda s, i: 0.7 * i)])
        for k in (1, 2)
    ]
    states, infection = rates[0][0], rates[1][1] - rates[0][1]

    def slope(time, p):
        return p @ (rates[0][1] + (0.3 * (1 + np.cos(3 * time)) - 1) * infection)

    expected = integrate.solve_ivp(slope, (0, 2), np.eye(len(states))[0], rtol=1e-9, atol=1e-12).y[:, -1]
    assert_follows(counts(model, [2])[:, 0].values, dict(zip(states, expected, strict=True)))
    vector, reference = (counts(model, [2], n_paths=100, executor=name) for name in ("vector", "xla"))
    np.testing.assert_array_equal(vector, reference)


def test_inputs_drive_laws_and_end_with_their_tables():
    times, levels = np.linspace(0, 10, 301), np.random.default_rng(0).uniform(0, 2, 301).round(3)
    rows = ", ".join(f"{time}: {level}" for time, level in zip(times, levels, strict=True))
    model = pj.parse(f"""
        input u = linear({rows}); input v = step({rows});
        a = [u]; b = [v]; A = a >>; B = b >>; observable U = u; A[0] <*> B[0]
    """)
    result = pj.simulate(model, [0.05, 10], n_paths=N, seed=1, executor="vector")
    assert_follows_scipy(result["counts"][:, 1, 0].values, stats.poisson(np.trapezoid(levels, times)))
    assert_follows_scipy(result["counts"][:, 1, 1].values, stats.poisson(levels[:-1].sum() / 30))
    np.testing.assert_allclose(result["observed"].sel(column="U")[0], np.interp([0.05, 10], times, levels))
    with pytest.raises(pj.ProppaError, match="input 'u' runs from 0 to 10"):
        pj.simulate(model, [11])


def test_a_law_that_turns_negative_fails_the_path_from_then_on():
    model = births(X="5 - time", Y="1")
    assert_mean(counts(model, [5]).sel(species="X").values, 12.5)
    with pytest.warns(pj.ProppaWarning, match="20,000 met a negative.*'make_X'"):
        pj.simulate(model, [5.1], n_paths=N, seed=1)


def test_timed_events_fall_at_their_own_times():
    model = pj.parse("""
        k = 0; on = 10; dose = 10; rate = 2 * k;
        decay = [100 * X]; make = [rate]; X = decay <<; Y = make >>; species Half = Y / 2;
        observable made = count(make); observable now = rate;
        at 5 : X = X + dose;  at on : k = 0.5;  at 20 : k = 0;
        X[1] <*> Y[0]
    """)
    result = pj.simulate(model, [4.9, 5, 5.01, 15, 30], n_paths=N, seed=1)
    x, y, half = result["counts"].transpose("species", "time", "path").values
    assert (x[0] == 0).all()
    assert (x[1] == 10).all()
    assert_follows_scipy(x[2], stats.binom(10, np.exp(-1)))
    assert_follows_scipy(y[4], stats.poisson(10))
    np.testing.assert_array_equal(half, y / 2)
    np.testing.assert_array_equal(result["observed"].sel(column="made").sum("time"), y[4])
    np.testing.assert_array_equal(result["observed"].sel(column="now")[0], [0, 0, 0, 1, 0])
    np.testing.assert_array_equal(result["n_events"], 11 + y[4])
    earlier = counts(model, [0, 0, 0, 0, 30], params={"on": 0})
    assert_follows_scipy(earlier.sel(species="Y")[:, -1].values, stats.poisson(20))
    with pytest.raises(pj.ProppaError, match="'at 5' sets X to 0.5"):
        pj.simulate(model.extend("at 5 : X = 0.5;"), [6])
    with pytest.warns(pj.ProppaWarning, match="below zero.* in 'at 5'"):
        failed = pj.simulate(model, [4.9, 5, 5.01, 15, 30], n_paths=N, seed=1, params={"dose": -1})
    assert np.isnan(failed["counts"][0, :, 0]).values.tolist() == [False, True, True, True, True]


def test_events_of_one_instant_run_in_order_and_each_at_once():
    model = pj.parse("""
        r = [0]; A = r >>; B = r >>; A[1] <*> B[2]
        at 1 : A = B, B = A;  at 1 : A = 10 * A;  at 0 : B = 3;
        when A > 20 : B = 7;  when B == 7 : A = A + 1;  when A > 0 : A = 0;  when initially A > 0 : A = A + 4;
    """)
    np.testing.assert_array_equal(counts(model, [0, 1], n_paths=1)[0], [[5, 3], [31, 7]])


def test_a_threshold_resets_the_count_each_time_that_it_is_crossed():
    # The law is negative in the state that the event ends at once.
    model = pj.parse("make = [3.5 - X]; X = make >>; when X > 3 : X = 0; X[0]")
    cycle = [([0], [1 if x < 3 else -3], lambda count, x=x: (3.5 - x) * (count == x)) for x in range(4)]
    states, rates = generator_matrix([0], cycle)
    expected = dict(
        zip(states, integrate.solve_ivp(lambda _, p: p @ rates, (0, 6), np.eye(4)[0]).y[:, -1], strict=True)
    )
    assert_follows(counts(model, [6])[:, 0].values, expected)


def test_a_condition_on_time_and_state_fires_between_jumps():
    model = pj.parse("""
        seen = 0; make = [0.5]; X = make >>; species Waves; observable At = seen; X[0] <*> Waves[0]
        when time >= 2 & X > 0 : seen = time;  when sin(time) > 0.999 : Waves = Waves + 1;
    """)
    result = pj.simulate(model, [2, 100], n_paths=2000, seed=1)
    at = result["observed"].sel(column="At").values
    assert set(at[:, 0]) == {0, 2}
    assert_mean(at[:, 0] == 2, 1 - np.exp(-1))
    assert_mean(at[at[:, 0] == 0, 1], 4)
    assert (result["counts"].sel(species="Waves", time=100) == 16).all()


def test_events_that_trigger_each_other_for_ever_are_cut_off():
    model = pj.parse("r = [0]; X = r >>; X[0] when initially X < 1 : X = 1; when X > 0 : X = 0;")
    with pytest.warns(pj.ProppaWarning, match="reached the cap"):
        pj.simulate(model, [1], max_events=10)


def test_a_stationary_start_holds_the_time_at_zero():
    model = pj.parse("""
        k = 4; make = [k + 3 * time + H(time - 2) * max(time, exp(-time))];
        decay = [X]; X = make >> + decay <<; X[0]
        start(stationary); at 0 : k = 0;
    """)
    x = counts(model, [0, 1])[..., 0].values
    assert_follows_scipy(x[:, 0], stats.poisson(4))
    assert_follows_scipy(x[:, 1], stats.poisson(7 * np.exp(-1)))


def test_imprecise_parameters_are_not_redrawn_at_events_or_windows():
    model = pj.parse("k = Uniform(0, 2); j = 0; go = [k * time * X]; X = go <<; X[1] at 1 : j = 1;")
    assert_mean(counts(model, [3], uncertainty="imprecise").values, (1 - np.exp(-9)) / 9)


def test_an_uncertain_event_time_works_under_vmap(x64):
    model = pj.parse("t0 = Uniform(0, 1); r = [0]; X = r >>; X[0] at t0 : X = 1;")
    paths = jax.vmap(pj.simulator(model, [0.3, 0.6]))(jax.random.split(jax.random.key(0), 100))
    for row, time in enumerate([0.3, 0.6]):
        np.testing.assert_array_equal(paths.counts[:, row, 0], paths.params["t0"] <= time)


def test_continuous_methods_report_an_event_that_leaves_a_negative_amount():
    model = pj.parse("d = [X]; X = d <<; X[10] at 1 : X = X - 20;")
    with pytest.warns(pj.ProppaWarning, match="below zero.* in 'at 1'"):
        assert pj.simulate(model, [1], method="cle")["status"] == pj.Status.BAD_EVENT
    with pytest.warns(pj.ProppaWarning, match="X is -16.3 at time 1. Either an event"):
        pj.simulate(model, [1], method="ode")


@pytest.mark.parametrize("method", ["ssa", "ode"])
def test_a_stationary_start_is_refused_if_a_condition_could_come_true_on_the_way(method):
    model = pj.parse("k = 20; b = [k]; d = [X]; X = b >> + d <<; X[0] start(stationary);")
    with pytest.raises(pj.ProppaError, match="'when X > 10' may fire before time 0"):
        pj.simulate(model.extend("when X > 10 : k = 5;"), [1], method=method)
    later = pj.simulate(model.extend("when X > 1 & time > 0 : k = 0;"), [40], method=method, seed=1)
    assert later["counts"] < 1e-6
