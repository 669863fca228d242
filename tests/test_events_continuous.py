"""Events and time in the rate equations and the moment equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import sympy

import proppa_jax as pj
from proppa_jax.network import timeline
from proppa_jax.network.expressions import TIME, symbol
from proppa_jax.network.switches import Switches
from tests.reference import assert_mean

pytestmark = pytest.mark.filterwarnings("error::proppa_jax.ProppaWarning")


def births(**laws):
    """Each species is made at its own law, so it is Poisson with that law's integral as its mean."""
    reactions = {f"make{name}": (f"-> {name}", law) for name, law in laws.items()}
    return {"reactions": reactions, "initial": dict.fromkeys(laws, 0)}


def means(model, times, method="ode", **params):
    return pj.moments(model, times, params=params, method=method)["mean"].values


def assert_gradients(function, params, step=1e-5, rtol=2e-4):
    """Of a scalar function, against central differences."""
    slopes = jax.grad(function)(params)
    for name, value in params.items():
        above, below = (function(params | {name: value + sign * step}) for sign in (1, -1))
        np.testing.assert_allclose(slopes[name], (above - below) / (2 * step), rtol, 1e-6, err_msg=name)


# X decays at once and is topped up, Y is emptied, Z's rate is halved and then restored, and W takes Z's half.
DOSED = pj.Model(
    {
        "decay": ("X ->", "100 * X"),
        "arrive": ("-> Y", "2"),
        "grow": ("-> Z", "rate"),
        "ramp": ("-> R", "2 * time"),
        "window": ("-> P", "H(time - 10) * H(20 - time)"),
    },
    initial={"X": 1, "Y": 0, "Z": 0, "R": 0, "P": 0},
    parameters={"k": 2, "rate": "2 * k", "dose": 10, "start": 5, "never": "Normal(0, 1)"},
).extend(
    "at start : X = X + dose; at 5 : Y = 0, k = k / 2; at 20 : k = initial(k); at 20 : Z = Z / 2;"
    "at 0 : Y = Y + 7; at never : X = 1000; species Sum = Y + 2 * Z + k;"
)


@pytest.mark.parametrize("method", ["ode", "lna", pytest.param("lognormal", marks=pytest.mark.long)])
def test_events_and_time_give_the_closed_forms_on_any_grid(method):
    result = pj.moments(DOSED, [0, 3, 5, 5.01, 30], params={"never": -1}, method=method)
    left = np.exp(-1)
    expected = {  # means, then variances
        "X": ([1, 0, 10, 10 * left, 0], [0, 0, 0, 10 * left * (1 - left), 0]),
        "Y": ([7, 13, 0, 0.02, 50], [0, 6, 0, 0.02, 50]),
        "Z": ([0, 12, 20, 20.02, 65], [0, 12, 20, 20.02, 52.5]),
        "R": ([0, 9, 25, 5.01**2, 900],) * 2,
        "P": ([0, 0, 0, 0, 10],) * 2,
        "Sum": ([9, 39, 41, 41.06, 182], [0, 54, 80, 80.1, 260]),
    }
    for name, (mean, variance) in expected.items():
        np.testing.assert_allclose(result["mean"].sel(species=name), mean, 1e-6, 1e-9)
        found = result["covariance"].sel(species=name, species_2=name)
        np.testing.assert_allclose(found, np.multiply(variance, method != "ode"), 1e-6, 1e-9)
    np.testing.assert_allclose(
        means(DOSED, [0] + [30] * 4, method, never=-1)[-1], result["mean"][-1], 1e-7, 1e-9
    )


def test_an_event_with_an_impossible_result_fails_the_solve():
    with pytest.warns(pj.ProppaWarning, match="At time 5 the solve met an event"):
        found = means(DOSED, [0, 3, 5, 6, 7], "lna", dose=-3, never=-1)
    assert np.isfinite(found[:2]).all()
    assert np.isnan(found[2:]).all()


def test_no_pulse_is_stepped_over():
    model = pj.Model(
        **births(
            Sharp="H(time - 400) * H(400.01 - time)",
            Tent="max(0, 0.01 - abs(time - 123))",
            Daily="if(time - 24 * floor(time / 24) < 0.5, 1, 0)",
            Bump="exp(-(((time - 777) / 0.01) ** 2))",
            Edges="tanh(500 * (time - 600)) - tanh(500 * (time - 600.02))",
        )
    )
    expected = [0.01, 1e-4, 21, 0.01 * np.sqrt(np.pi), 0.04]
    np.testing.assert_allclose(means(model, [1000])[0], expected, 1e-6)


@pytest.mark.long
def test_periodic_and_state_bound_switches_and_a_small_bump():
    model = pj.Model(
        **births(
            Wave="H(sin(time) - 0.9999)",
            Level="1000 + 100 / (1 + ((time - 50) / 1e-3) ** 2)",
            Tied="H(a * time - time) + min(a * time, time)",
            Crest="sin(time) ** 1000000",
            Chase="H(time - 30 - Wave) * H(30.01 + Wave - time)",
        ),
        parameters={"a": 1},
    )
    found = means(model, [100])[0] - [0, 1e5, 0, 0, 0]
    expected = [32 * np.arccos(0.9999), 5000, 32 * np.sqrt(2e-6 * np.pi), 0.01]
    np.testing.assert_allclose(found[[0, 2, 3, 4]], expected, 1e-5)
    np.testing.assert_allclose(found[1], 0.1 * np.pi, 0.01)


@pytest.mark.slow
def test_long_tables_need_no_more_steps(tmp_path):
    times = np.linspace(0, 100, 5001)
    levels = np.random.default_rng(0).uniform(0, 2, len(times))
    np.savetxt(tmp_path / "u.csv", np.c_[times, levels], delimiter=",", header="time,u", comments="")
    np.savetxt(tmp_path / "v.csv", np.c_[times, levels][::2], delimiter=",", header="time,v", comments="")
    (tmp_path / "model.proppa").write_text(
        "input u = linear(u.csv); input v = step(v.csv); kineticLawOf a : u; kineticLawOf b : v;"
        "A = a >>; B = b >>; A[0] <*> B[0]"
    )
    model = pj.load(tmp_path / "model.proppa")
    result = pj.moments(model, [100], max_steps=50)
    expected = [scipy.integrate.trapezoid(levels, times), 0.04 * levels[:-1:2].sum()]
    np.testing.assert_allclose(result["mean"][0], expected, 1e-9)
    np.testing.assert_allclose(result["covariance"][0], np.diag(expected), 1e-9)
    for refused in (pj.moments, pj.Process):
        with jax.enable_x64(), pytest.raises(pj.ProppaError, match="'u' runs from 0 to 100"):
            refused(model, [101])


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_gradients_by_doses_and_by_the_times_of_events_and_switches():
    model = pj.Model(
        {
            "light": ("-> X", "k * if(time - period * floor(time / period) < day, 3, 1)"),
            "on": ("-> X", "H(time - switch) * H(time - last - 0.3)"),
            "off": ("X ->", "(0.3 + H(switch - time)) * X"),
        },
        initial={"X": 1},
        parameters={"k": 2, "dose": 5, "start": 2, "switch": 3, "period": 2.3, "day": 1, "last": 0},
    ).extend("at start : X = X + dose, k = k / 2; at 2 * start : X = X * X / 9, last = time;")
    run = pj.simulator(model, [2.5, 3, 6], method="ode")
    weights = jnp.array([1.0, 0.0, 2.0])  # one switch falls on an output
    params = {name: float(value) for name, value in model.constants.items() if name != "last"}
    assert_gradients(lambda params: run(jax.random.key(0), params).counts[:, 0] @ weights, params)


@pytest.mark.usefixtures("x64")
def test_a_break_carries_its_derivative_and_variables_follow_their_events():
    switches = Switches([sympy.Heaviside(sympy.sin(symbol("a") * symbol(TIME)))], ())
    instant, slope = jax.jit(lambda a: jax.jvp(lambda a: switches.next_break({"a": a}, 1, 9), (a,), (1.0,)))(
        2.0
    )
    np.testing.assert_allclose([instant, slope], [np.pi / 2, -np.pi / 4], 1e-12)
    numbers = DOSED.network.resolve({"never": -1})
    found = jax.vmap(lambda time: timeline.variables_at(DOSED.network, numbers, time))(np.array([4.9, 5, 20]))
    assert found["now(k)"].tolist() == [2, 1, 2]


@pytest.mark.slow
def test_a_number_set_from_the_state_carries_its_variance():
    model = pj.Model(**births(X="10", Y="k"), parameters={"k": 0}).extend(
        "at 5 : k = X / 10, X = floor(X / 2 + 0.25); species Rate = k; species Square = X * X;"
    )
    result = pj.moments(model, [7]).isel(time=0).sel(species=["X", "Y", "Rate"], species_2=["X", "Y", "Rate"])
    np.testing.assert_allclose(result["mean"], [45, 10, 5], 1e-8)
    np.testing.assert_allclose(result["covariance"], [[32.5, 5, 2.5], [5, 12, 1], [2.5, 1, 0.5]], 1e-8)
    paths = pj.simulate(model, [4, 7], method="ode")["counts"].sel(species=["Rate", "Square"])
    np.testing.assert_allclose(paths[0], [[0, 1600], [5, 2025]], 1e-8)


@pytest.mark.slow
def test_exact_moments_of_a_rule_come_from_the_distribution():
    model = pj.Model(**births(X="3")).extend("species Square = X * X;")
    result = pj.moments(model, [1], method="exact").sel(species="Square", species_2="Square")
    np.testing.assert_allclose([result["mean"][0], result["covariance"][0]], [12, 4 * 27 + 6 * 9 + 3], 1e-6)


@pytest.mark.long
def test_a_stationary_start_comes_before_the_stimulus():
    model = pj.Model(
        {"make": ("-> X", "k * (1 + 2 * H(time)) + if(X > 1e6, 0, 0 * time)"), "decay": ("X ->", "X")},
        initial={"X": 0},
        parameters={"k": 5},
    ).extend("start(stationary); at 0 : k = 2 * k, X = X + 4;")
    result, left = pj.moments(model, [0, 1], method="normal"), np.exp(-1)
    np.testing.assert_allclose(result["mean"][:, 0], [9, 30 - 21 * left], 1e-6)
    np.testing.assert_allclose(result["covariance"][:, 0, 0], [5, 30 - 21 * left - 4 * left**2], 1e-6)


@pytest.mark.long
def test_a_stiff_nonlinear_model_agrees_with_scipy():
    model = pj.Model(
        {
            "bind": ("2 A -> B", "1e3 * A * A"),
            "split": ("B -> 2 A", "1e5 * B"),
            "clear": ("A ->", "if(A > 5, 0.2 * A, 1) * (1 + sin(time)) * A / (1 + A)"),
        },
        initial={"A": 0, "B": 0},
    ).extend("".join(f"at {time} : A = A + 20;" for time in range(0, 40, 2)))

    def slope(time, x):
        net = 1e3 * x[0] ** 2 - 1e5 * x[1]
        return [-2 * net - max(0.2 * x[0], 1) * (1 + np.sin(time)) * x[0] / (1 + x[0]), net]

    state = np.zeros(2)
    for span in [*((time, time + 2) for time in range(0, 38, 2)), (38, 50)]:
        state = scipy.integrate.solve_ivp(slope, span, state + np.array([20, 0]), "LSODA", rtol=1e-11).y[
            :, -1
        ]
    np.testing.assert_allclose(means(model, [50])[0], state, 1e-5)


def test_tiny_and_negative_amounts_keep_their_accuracy():
    model = pj.Model(
        {"make": ("-> P", "1e-20 * E"), "lose": ("P ->", "3 * P"), "sink": ("-> N", "-1e-20")},
        initial={"E": 1, "P": 0, "N": "n"},
        parameters={"n": 1e-20},
    ).extend('deterministic("its amounts are in moles.");')
    expected = [1, 1e-20 / 3 * (1 - np.exp(-6)), -3e-20]
    np.testing.assert_allclose(means(model, [2], n=-1e-20)[0], expected, 1e-6)
    for method in ("lna", "exact"):
        with pytest.raises(pj.ProppaError, match="in moles"):
            pj.moments(model, [2], method=method)


SAWTOOTH = pj.Model(
    {
        "make": ("-> X", "k"),
        "decay": ("X ->", "X"),
        "throw": ("-> Y", "10 - 2 * time"),
        "wait": ("-> Aloft", "if(Y > top - 9, 1, 0)"),
    },
    initial={"X": 0, "Y": 0, "Aloft": 0, "Resets": 0, "Peak": 0, "Late": 0, "Ticks": 0},
    parameters={"k": 40, "top": 30},
).extend(
    "when X > top : X = 0, Resets = Resets + 1; when Y > 24.9999 : Peak = time;"
    "when Resets >= 2 & time >= 2 : Late = time; when initially k > 0 : Late = 1; when top > 0 : X = 1e9;"
    "when Resets == 0.5 : X = 1e9; when time - floor(time) > 0.999 : Ticks = Ticks + 1;"
)


@pytest.mark.slow
def test_the_rate_equations_find_each_crossing_of_a_threshold():
    period = np.log(4)
    expected = [40 * (1 - np.exp(72 * period - 100)), -9000, 4, 72, 4.99, 2 * period, 100]
    np.testing.assert_allclose(
        means(SAWTOOTH.extend('deterministic("Y falls below 0.");'), [0, 100]),
        [[0, 0, 0, 0, 0, 1, 0], expected],
        1e-5,
    )


@pytest.mark.long
@pytest.mark.usefixtures("x64")
def test_gradients_pass_through_a_crossing():
    run = pj.simulator(SAWTOOTH, [4], method="ode")
    slopes = jax.jacfwd(lambda top: run(jax.random.key(0), {"top": top}).counts[0])(30.0)
    # Each period lengthens by 1 / (k - top), and Y passes its threshold at a speed of 4.
    expected = [-0.2 * 40 * np.exp(2 * np.log(4) - 4), 0, -0.25, 0, 0, 0.2, 0]
    np.testing.assert_allclose(slopes, expected, 1e-6, 1e-9)


@pytest.mark.long
def test_a_rate_that_time_turns_negative_has_no_moments():
    with pytest.warns(pj.ProppaWarning, match="met a negative propensity"):
        np.testing.assert_allclose(means(pj.Model(**births(X="5 - time")), [5, 6], "lna"), [[12.5], [np.nan]])


@pytest.mark.parametrize("method", ["lna", "normal", "lognormal", "exact"])
def test_other_methods_refuse_a_when(method):
    with pytest.raises(pj.ProppaError, match=f"'{method}' cannot honour 'when X > top'"):
        pj.moments(SAWTOOTH, [1], method=method)


def test_equations_show_time_variables_and_events():
    for method in ("lna", "exact"):
        text = repr(pj.equations(DOSED, method))
        assert "dE[Z]/dt = 2 * k" in text
        assert "H(time - 10)" in text
        assert "at start : X = X + dose" in text
    gated = pj.equations(pj.Model(**births(X="if(X < 3, X * X, 1)")))
    assert isinstance(gated["Var[X]"], sympy.Expr)
    assert "if(E[X] < 3, 2 * E[X], 0)" in repr(gated)


def test_a_steady_state_is_refused_where_the_model_changes():
    with pytest.raises(pj.ProppaError, match="has the event 'at start'"):
        pj.steady_state(DOSED)
    with pytest.raises(pj.ProppaError, match="changes with time"):
        pj.steady_state(pj.Model(**births(X="time")))


@pytest.mark.long
def test_a_steady_state_has_its_rule_defined_species():
    model = pj.Model({"make": ("-> X", "8"), "decay": ("X ->", "X")}, initial={"X": 0})
    rest = pj.steady_state(model.extend("species Half = X / 2;")).sel(species="Half", species_2="Half")
    np.testing.assert_allclose([rest["mean"], rest["covariance"]], [4, 2], 1e-7)


@pytest.mark.long
def test_chains_cross_the_rows_that_an_event_time_straddles():
    model = pj.parse("""
        t0 = Uniform(0, 6); dose = Uniform(0, 10); decay = [0.3 * A]; A = decay <<; A[10]
        at t0 : A = A + 2 * dose; measure y ~ Gaussian(A / 2, 1);
    """)
    data = pd.DataFrame({"time": np.arange(1, 7), "y": [3.9, 2.6, 3.9, 4.2, 3.0, 2.4]})
    t0, dose, time = np.ix_(np.arange(0.005, 6, 0.01), np.arange(0.01, 10, 0.02), data["time"])
    mean = 5 * np.exp(-0.3 * time) + (time >= t0) * dose * np.exp(-0.3 * (time - t0))
    weights = np.exp(-np.square(data["y"].values - mean).sum(axis=2) / 2).sum(axis=1)
    fit = pj.infer(model, data, method="ode", n_samples=20_000, seed=1)
    draws, ess = fit.posterior["t0"].values, pj.summary(fit)["ess"]["t0"]
    assert ess > 1000
    for row in (2, 3):
        assert_mean(draws < row, np.average(t0.ravel() < row, weights=weights), ess)
