import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.integrate
import scipy.linalg
import sympy

import proppa_jax as pj
from proppa_jax.api import moments as api
from proppa_jax.api.moments import equations, moments, steady_state
from proppa_jax.approximation.calculus import derivative, guarded, value_of, vectorised
from proppa_jax.approximation.closures import close, covariance_symbol
from proppa_jax.approximation.paths import rate_path
from proppa_jax.network.expressions import evaluate, symbol

pytestmark = pytest.mark.filterwarnings("error::proppa_jax.ProppaWarning")

# Molecules arrive, switch between two forms and leave, each on its own.
LINEAR = pj.Model(
    reactions={
        "make": ("-> A", "b"),
        "on": ("A -> B", "u * A"),
        "off": ("B -> A", "v * B"),
        "lose": ("B -> ", "d * B"),
    },
    initial={"A": "a0", "B": 0},
    parameters={"b": 4, "u": 1, "v": 0.5, "d": 0.3, "a0": 20},
)
PREDATION = pj.Model(
    reactions={
        "breed": ("X -> 2 X", "c1 * X"),
        "hunt": ("X + Y -> 2 Y", "c2 * X * Y"),
        "die": ("Y -> ", "0.3 * Y"),
    },
    initial={"X": 100, "Y": 100},
    parameters={"c1": 0.5, "c2": 0.0025},
)
DIMERS = pj.Model(
    reactions={"bind": ("2 X1 -> X2", "k1 * X1 * (X1 - 1) / 2"), "split": ("X2 -> 2 X1", "k2 * X2")},
    initial={"X1": 301, "X2": 0},
    parameters={"k1": 1.66e-3, "k2": 0.2},
)
# One species under any mix of zeroth, first and second order laws.
SINGLE = pj.Model(
    reactions={"up": ("-> X", "a + b * X + c * X ** 2"), "down": ("X -> ", "e + d * X")},
    initial={"X": "x0"},
    parameters={"a": 0, "b": 0, "c": 0, "d": 0, "e": 0, "x0": 10},
)


def linear_moments(jacobian, inflow, start, time):
    """Those who began are multinomial, and those who came later are Poisson."""
    move = scipy.linalg.expm(jacobian * time)
    arrived = np.linalg.solve(jacobian, (move - np.eye(len(start))) @ inflow)
    mean = move @ start + arrived
    return mean, np.diag(mean) - (move * start) @ move.T


def check_linear(method, tolerance, times=(0, 0.1, 1, 1, 7), **params):
    b, u, v, d, a0 = (LINEAR.constants | params).values()
    result = moments(LINEAR, times, params=params, method=method)
    for row, time in enumerate(times):
        mean, covariance = linear_moments(np.array([[-u, v], [u, -v - d]]), [b, 0], np.array([a0, 0]), time)
        np.testing.assert_allclose(result["mean"][row], mean, rtol=tolerance)
        scale = np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
        assert (abs(result["covariance"][row] - (method != "ode") * covariance) <= tolerance * scale).all()


@pytest.mark.parametrize("method", ["ode", "lna"])
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_linear_networks_are_exact_at_any_scale(method, size):
    check_linear(method, 1e-7, b=4 * size, a0=20 * size)
    check_linear(method, 1e-7, b=4 * size, a0=0)


@pytest.mark.parametrize("method", ["normal", "lognormal"])
def test_closures_have_the_lnas_equations_for_a_linear_network(method):
    assert dict(equations(LINEAR, method)) == dict(equations(LINEAR, "lna"))


@pytest.mark.parametrize("method", ["ode", "lna"])
def test_stiff_networks_need_no_tuning(method):
    check_linear(method, 1e-6, u=1e8, v=3e7)


def test_new_values_and_times_do_not_recompile():
    moments(LINEAR, [1, 2, 3, 4, 5])
    before = api._solve._cache_size()
    result = moments(LINEAR, [2, 3, 4, 5, 6], params={"u": 2, "a0": 7})
    assert api._solve._cache_size() == before
    assert result["mean"].dims == ("time", "species")
    assert result["covariance"].dims == ("time", "species", "species_2")
    assert result["mean"].dtype == np.float64


@pytest.mark.parametrize(("method", "variance"), [("lna", 1381), ("normal", 1388)])
def test_lotka_volterra_has_its_known_predator_variances(method, variance):
    result = moments(PREDATION, [10], method=method)
    assert result["covariance"].sel(species="Y", species_2="Y").item() == pytest.approx(variance, abs=0.5)


def test_a_closure_that_breaks_down_says_so():
    with pytest.warns(pj.ProppaWarning, match="The mean of X is -.* the approximation does not hold"):
        moments(PREDATION, [30], params={"c1": 1, "c2": 1e-4}, method="normal")


def test_lognormal_closure_follows_the_simulator_and_keeps_totals():
    result = moments(DIMERS, [5], method="lognormal").isel(time=0)
    counts = pj.simulate(DIMERS, [5], n_paths=40_000, seed=1)["counts"].sel(species="X1").values.ravel()
    assert result["mean"][0] == pytest.approx(counts.mean(), abs=4 * counts.std() / 200)
    assert result["covariance"][0, 0] == pytest.approx(counts.var(), rel=4 * 2**0.5 / 200)
    assert result["mean"].values @ [1, 2] == pytest.approx(301, abs=1e-10)
    np.testing.assert_allclose(result["covariance"].values @ [1, 2], 0, atol=1e-9)


@pytest.mark.slow
def test_closure_of_a_rational_law_beats_the_lna():
    model = pj.Model(
        reactions={"make": ("-> X", "6"), "remove": ("X -> ", "12 * X ** 2 / (900 + X ** 2)")},
        initial={"X": 30},
    )
    x = np.arange(200)
    generator = np.diag(np.full(199, 6.0), 1) + np.diag((12 * x**2 / (900 + x**2))[1:], -1)
    law = scipy.linalg.expm((generator - np.diag(generator.sum(axis=1))) * 10)[30]
    result = moments(model, [10], method="normal")
    # The LNA's mean stays at 30.
    assert abs(result["mean"].item() - law @ x) < 0.1 * abs(30 - law @ x)
    assert result["covariance"].item() == pytest.approx(law @ x**2 - (law @ x) ** 2, rel=0.04)


@pytest.mark.parametrize("closure", ["normal", "lognormal"])
def test_a_polynomial_laws_moments_are_exact_under_the_closures_own_law(closure):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    z, weights = (
        np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1),
        np.outer(weights, weights).ravel() / (2 * np.pi),
    )
    states = np.array([[1.0], [0.5]]) + np.array([[0.3, 0], [0.1, 0.2]]) @ z
    x, y = states = np.exp(states) if closure == "lognormal" else states
    mean, covariance = states @ weights, np.cov(states, aweights=weights, ddof=0)
    values = {"X": mean[0], "Y": mean[1], "Var[X]": covariance[0, 0], "Var[Y]": covariance[1, 1]}
    values["Cov[X, Y]"] = covariance[0, 1]
    law = close(symbol("X") * (symbol("X") - 1) * symbol("Y"), "XY", closure)
    with_y = sum(slope * covariance_symbol(name, "Y") for name, slope in law.slopes.items()) + law.skew("Y")
    with jax.enable_x64():
        assert value_of(law.rate, values) == pytest.approx(x * (x - 1) * y @ weights)
        assert value_of(with_y, values) == pytest.approx(x * (x - 1) * y * (y - mean[1]) @ weights)


def test_the_dimerisation_equations_are_the_published_ones():
    k1, k2, m1, m2, m3, y, xy = map(
        symbol, ["k1", "k2", "E[X1]", "E[X1 ** 2]", "E[X1 ** 3]", "E[X2]", "E[X1 * X2]"]
    )
    first = -k1 * (m2 - m1) + 2 * k2 * y
    second = -2 * k1 * (m3 - 2 * m2 + m1) + 4 * k2 * (xy + y)
    exact, closed = equations(DIMERS, "exact"), equations(DIMERS, "normal")
    assert sympy.expand(exact["E[X1]"] - first) == 0
    assert sympy.expand(exact["E[X1 ** 2]"] - second) == 0
    variance = symbol("Var[X1]")
    normal = {m2: m1**2 + variance, m3: m1**3 + 3 * m1 * variance, xy: m1 * y + symbol("Cov[X1, X2]")}
    assert sympy.expand(closed["E[X1]"] - first.subs(normal)) == 0
    assert sympy.expand(closed["Var[X1]"] - (second - 2 * m1 * first).subs(normal)) == 0
    assert str(equations(LINEAR, "ode")).splitlines()[0] == "dE[A]/dt = b + v * E[B] - u * E[A]"
    assert "Cov[X1, X2]" in str(equations(DIMERS, "lognormal"))


@pytest.mark.usefixtures("x64")
def test_every_function_has_its_derivative_alone_and_in_a_group():
    texts = ["exp(-X / 3) * log(X)", "sqrt(X) + X ** 1.5", "2 ** X + X ** X", "tanh(X) * sin(X) / cos(X)"]
    texts += ["abs(1 - X) * floor(X)", "min(X, 5, X ** 2) + max(X, 7)", "H(X - 1) * X", "(X - 5) ** n", "3"]
    model = pj.Model({f"r{i}": ("-> X", text) for i, text in enumerate(texts)}, {"X": 1}, {"n": 3})
    laws = [reaction.law for reaction in model.network.reactions]
    slopes = [derivative(guarded(law, frozenset("X")), "X") for law in laws]
    ahead, behind = (
        [evaluate(law, {"X": x, "n": 3.0}, np) for law in laws] for x in (2.3 + 1e-6, 2.3 - 1e-6)
    )
    expected = np.subtract(ahead, behind) / 2e-6
    np.testing.assert_allclose(
        [value_of(slope, {"X": 2.3, "n": 3.0}) for slope in slopes], expected, rtol=1e-7
    )
    np.testing.assert_allclose(jax.jit(vectorised(slopes, "Xn"))(np.array([2.3, 3.0])), expected, rtol=1e-7)


@pytest.mark.usefixtures("x64")
def test_a_hill_term_is_finite_at_and_just_below_zero():
    x, n = symbol("X"), symbol("n")
    law = close(x**n / (symbol("K") ** n + x**n), "X", "normal")

    def terms(point):
        values = {"X": point[0], "n": point[1], "K": 4.0, "Var[X]": 0.0}
        return jax.numpy.stack([value_of(law.rate, values), value_of(law.slopes["X"], values)])

    points = np.array([[0, 1], [-1e-12, 1], [0, 2.5], [-1e-12, 2.5]])
    values, gradients = jax.jit(jax.vmap(lambda point: (terms(point), jax.jacfwd(terms)(point))))(points)
    np.testing.assert_allclose(values, [[0, 0.25], [0, 0.25], [0, 0], [0, 0]], atol=1e-9)
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize(
    ("params", "reason", "n_finite"),
    [
        ({"c": 0.1}, "At time 1 the solve met an infinite", 1),
        ({"x0": 4, "b": 2, "d": 2, "e": 7}, "negative variance", 1),
        ({"x0": -1}, "negative or undefined amount", 0),
        ({"a": 5, "b": -1}, "negative propensity", 0),
    ],
)
def test_a_failed_solve_is_nan_from_there_on(params, reason, n_finite):
    with pytest.warns(pj.ProppaWarning, match=reason):
        result = moments(SINGLE, [0.5, 2], params=params)
    assert result["mean"].notnull().sum() == result["covariance"].notnull().sum() == n_finite
    assert result.attrs["failure"]


def test_a_leaky_law_is_not_gated_but_is_noticed():
    with pytest.warns(pj.ProppaWarning, match="The mean of X is -0.5 at time 0.5"):
        assert moments(SINGLE, [0.5, 2], params={"e": 5, "x0": 2})["mean"][1] == pytest.approx(-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "params lacks k"),
        ({"params": {"k": [1, 2]}}, "one number"),
        ({"params": {"k": 1}, "method": "lma"}, "Did you mean 'lna'"),
        ({"params": {"k": 1}, "rtol": 0}, "rtol must be"),
        ({"params": {"k": 1}, "max_steps": 0.5}, "max_steps must be"),
        ({"params": {"k": 1}, "max_step": 5}, "Did you mean 'max_steps'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    model = pj.Model(
        {"die": ("X -> ", "k * X")}, {"X": 5}, {"k": dist.Exponential(1), "s": dist.Exponential(1)}
    )
    with pytest.raises(pj.ProppaError, match=message):
        moments(model, [1], **arguments)


def test_the_exact_method_agrees_for_a_linear_network():
    exact, lna = (moments(LINEAR, [0, 0.1, 1, 1, 7], params={"b": 0}, method=m) for m in ("exact", "lna"))
    np.testing.assert_allclose(exact["covariance"], lna["covariance"], atol=1e-6)


@pytest.mark.slow
def test_a_large_stiff_network_is_exact():
    n, rates = 24, 10 ** np.random.default_rng(0).uniform(-0.5, 6, 24)
    reactions = {f"r{i}": (f"X{i} -> X{(i + 1) % n}", f"{rates[i]} * X{i}") for i in range(n)}
    model = pj.Model(reactions, {f"X{i}": 1000 * (i == 0) for i in range(n)})
    jacobian = np.roll(np.diag(rates), 1, axis=0) - np.diag(rates)
    share = scipy.linalg.expm(3 * jacobian)[:, 0]
    result = moments(model, [3]).isel(time=0)
    np.testing.assert_allclose(result["mean"], 1000 * share, rtol=1e-6)
    np.testing.assert_allclose(
        result["covariance"], 1000 * (np.diag(share) - np.outer(share, share)), rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_rate_path_solves_robertsons_problem_and_counts_firings():
    model = pj.Model(
        {
            "a": ("A -> B", "0.04 * A"),
            "b": ("B + C -> A + C", "1e4 * B * C"),
            "c": ("2 B -> B + C", "3e7 * B ** 2"),
        },
        {"A": 1, "B": 0, "C": 0},
        observables={"made": "count(c)"},
    )
    times, changes = 10.0 ** np.arange(-2, 10), model.network.stoichiometry
    path, failure = jax.jit(lambda amounts: rate_path(model.network, {}, amounts, times))(
        np.array([1.0, 0, 0])
    )
    expected = scipy.integrate.solve_ivp(
        lambda _, x: [0.04 * x[0], 1e4 * x[1] * x[2], 3e7 * x[1] ** 2] @ changes,
        (0, times[-1]), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-22,
    ).y.T  # fmt: skip
    assert failure == 0
    np.testing.assert_allclose(path, expected[:, [0, 1, 2, 2]], rtol=1e-5)


@pytest.mark.parametrize("fast", [1, 1e7])
def test_a_linear_steady_state_is_poisson(fast):
    result = steady_state(LINEAR, params={"u": fast, "v": 0.5 * fast})
    jacobian = np.array([[-fast, 0.5 * fast], [fast, -0.5 * fast - 0.3]])
    mean = np.linalg.solve(jacobian, [-4, 0])
    assert result["stable"]
    assert result.attrs["outcome"] == "settles"
    np.testing.assert_allclose(result["mean"], mean, rtol=1e-6)
    np.testing.assert_allclose(result["covariance"], np.diag(mean), atol=1e-5)
    np.testing.assert_allclose(result["eigenvalues"], np.sort(np.linalg.eigvals(jacobian))[::-1], rtol=1e-6)


def test_the_steady_state_is_the_one_that_the_start_leads_to():
    # (X - 2)(X - 10), which rests at 2 and runs away above 10.
    params = {"a": 20, "c": 1, "d": 12}
    assert steady_state(SINGLE, params=params | {"x0": 9})["mean"].item() == pytest.approx(2)
    with pytest.warns(pj.ProppaWarning, match="does not attract"):
        poised = steady_state(SINGLE, params=params)
    assert (poised["mean"].item(), poised["stable"].item(), poised["eigenvalues"].item()) == (10, False, 8)
    for growing in (params | {"x0": 11}, {"a": 1}, {"b": 1}):
        with pytest.warns(pj.ProppaWarning, match="grows"):
            assert steady_state(SINGLE, params=growing)["mean"].isnull().all()


@pytest.mark.slow
def test_an_oscillation_has_no_steady_state():
    with pytest.warns(pj.ProppaWarning, match="oscillates"):
        assert steady_state(PREDATION).attrs["outcome"] == "oscillates"


@pytest.mark.slow
def test_an_uncertain_conserved_total_widens_the_steady_state():
    model = pj.Model({"on": ("A -> B", "A"), "off": ("B -> A", "3 * B")}, {"A": dist.Poisson(40), "B": 0})
    result = steady_state(model)
    np.testing.assert_allclose(result["covariance"], np.diag([30, 10]), atol=1e-6)
    np.testing.assert_allclose(result["eigenvalues"], [-4])
