"""What tau-leap, cle and hybrid all owe: each pitfall of simulation, on two models that they compile once."""

import jax
import numpy as np
import pytest
from scipy import linalg, stats

import proppa_jax as pj
from proppa_jax.simulation.status import Status
from tests.reference import Z, assert_follows_scipy, assert_mean, assert_sd

every_method = pytest.mark.parametrize("method", ["tau-leap", "cle", "hybrid"])
whole_methods = pytest.mark.parametrize("method", ["tau-leap", "hybrid"])
N = 4000

# Separate small systems, each off until a test gives it a rate. The names are those that collide in SymPy.
STEADY = pj.parse("""
    k = 0; back = 0; gamma = 0; lambda = 0; inflow = 0; removal = 0; pairing = 0; boom = 0; filling = 0;
    A0 = 0; B0 = 0; S0 = 0; X0 = 0; E0 = 0; N0 = 0;
    kineticLawOf convert : k * A;            kineticLawOf revert : back * B;
    kineticLawOf split : gamma * S;          kineticLawOf merge : lambda * I;
    kineticLawOf arrive : inflow;            kineticLawOf remove : removal;
    kineticLawOf pair : pairing * E ^ 2;     kineticLawOf explode : boom * E * (E - 1);
    kineticLawOf fill : filling * (5 - N);
    A = convert << + revert >>;              B = convert >> + revert <<;
    S = split << + merge >>;                 I = (split, 2) >> + merge <<;
    X = arrive >> + remove <<;               E = (pair, 2) << + explode >>;
    N = fill >>;
    observable converted = count(convert);
    A[A0] <*> B[B0] <*> S[S0] <*> I[0] <*> X[X0] <*> E[E0] <*> N[N0]
""")
TIMED = pj.parse("""
    ramp = 0; height = 0; opens = 0; closes = 0; decay = 0; dose = 0; level = 0; rate = 0; X0 = 0;
    kineticLawOf birth : ramp * time + height * H(time - opens) * H(closes - time) + rate;
    kineticLawOf death : decay * X;
    X = birth >> + death <<;
    at 5 : X = X + dose;
    at 10 : rate = level;
    at 20 : rate = 0;
    X[X0]
""")


def run(model, method, times, n_paths=N, max_events=10**6, **params):
    """Every call has three times and one size of batch, so that nothing is compiled again."""
    paths = pj.simulate(
        model, times, params=params, n_paths=n_paths, method=method, seed=1, max_events=max_events
    )
    return paths, lambda name: paths["observed"].sel(column=name).values


def assert_close(samples, mean, sd):
    """Within 2% and 3%, beyond what the sample cannot tell."""
    assert abs(samples.mean() - mean) <= 0.02 * mean + Z * sd / np.sqrt(len(samples))
    assert abs(samples.std() - sd) <= sd * (
        0.03 + Z * np.sqrt((stats.kurtosis(samples) + 2) / 4 / len(samples))
    )


def assert_poisson(samples, mean, method):
    if method == "cle":
        assert_mean(samples, mean)
    else:
        assert_follows_scipy(samples, stats.poisson(mean))


@every_method
def test_a_decay_from_many_molecules_to_a_few_is_binomial_throughout(method):
    times = np.array([0.01, 5, 10])
    paths, column = run(STEADY, method, times, k=1, A0=10**5)
    for samples, left in zip(column("A").T, np.exp(-times), strict=True):
        assert_close(samples, 1e5 * left, np.sqrt(1e5 * left * (1 - left)))
    np.testing.assert_allclose(column("A") + column("B"), 1e5, rtol=1e-12 if method == "cle" else 0)
    np.testing.assert_allclose(column("converted").cumsum(axis=1), column("B"), rtol=1e-9)
    assert paths["n_events"].max() < 6000


@every_method
def test_no_leap_goes_below_zero_or_breaks_a_sum(method):
    _, column = run(STEADY, method, [0.5, 0.6, 1], k=10, A0=3)
    assert column("A").min() >= 0
    assert column("B").min() >= 0
    np.testing.assert_allclose(column("A") + column("B"), 3, rtol=1e-12 if method == "cle" else 0)


@pytest.mark.long
@whole_methods
def test_counts_are_whole_and_never_negative_even_at_the_loosest_tolerance(method):
    model = pj.Model(reactions={"pair": ("2 A -> B", "A * (A - 1) / 2")}, initial={"A": 10_001, "B": 0})
    paths = pj.simulate(model, [1e-4, 1e-2, 100], n_paths=N, method=method, tolerance=1, seed=1)
    a, b = paths["counts"].values.transpose(2, 0, 1)
    assert (a + 2 * b == 10_001).all()
    assert (b == np.round(b)).all()
    assert a.min() == a[:, -1].max() == 1


@every_method
def test_the_mean_of_a_linear_network_follows_its_equations(method):
    times = [0.5, 2, 5]
    _, column = run(STEADY, method, times, S0=10, gamma=1, **{"lambda": 23})
    for place, time in enumerate(times):
        expected = linalg.expm(np.array([[-1, 23], [2, -23]]) * time) @ [10, 0]
        assert_mean(column("S")[:, place], expected[0])
        assert_mean(column("I")[:, place], expected[1])


@every_method
def test_a_fast_pair_keeps_its_variance_and_a_rare_reaction_its_rate(method):
    _, column = run(STEADY, method, [0.1, 0.2, 0.3], k=200, back=100, A0=10**6, B0=2 * 10**6, inflow=10)
    assert_close(column("A")[:, -1], 1e6, np.sqrt(3e6 * 2 / 9))
    assert_poisson(column("X")[:, -1], 3, method)


@whole_methods
def test_a_reaction_stops_when_it_lacks_reactants(method):
    _, column = run(STEADY, method, [0.05, 50, 100], removal=5000, X0=2000, pairing=1, E0=9001)
    assert_mean(column("X")[:, 0], 1750)
    assert (column("X")[:, 1:] == 0).all()
    assert (column("E")[:, 1:] == 1).all()


@whole_methods
def test_the_value_at_a_time_is_not_read_after_the_next_jump(method):
    assert_mean(run(STEADY, method, [0.002, 0.003, 1], k=10, A0=1)[1]("A")[:, 0], np.exp(-0.02))


@every_method
def test_a_state_that_nothing_changes_is_held_at_no_cost(method):
    paths, column = run(STEADY, method, [0, 4, 1000], k=1, A0=1, X0=7)
    assert (paths["status"] == 0).all()
    assert (column("A")[:, [0, 2]] == [1, 0]).all()
    assert (column("X") == 7).all()
    assert paths["n_events"].mean() < 200


@every_method
@pytest.mark.parametrize("start", [0, 2**24, 2**31 - 2])
def test_a_leap_of_any_size_has_its_mean_as_its_variance(method, start):
    births = run(STEADY, method, [1, 2, 3], inflow=1e8, X0=start)[1]("X")[:, 0] - start
    assert_mean(births, 1e8)
    assert_sd(births, 1e4)


@every_method
def test_a_leap_with_an_infinite_mean_fails_the_path(method):
    with pytest.warns(UserWarning, match="too large"):
        paths, column = run(STEADY, method, [1e10, 2e10, 3e10], inflow=1e300, X0=1000)
    assert (paths["status"] == Status.COUNT_OVERFLOW).all()
    assert np.isnan(column("X")).all()


@every_method
def test_the_cap_counts_steps_and_leaves_later_outputs_missing(method):
    with pytest.warns(UserWarning, match="cap of 50 events"):
        paths, column = run(STEADY, method, [1e-4, 5, 10], max_events=50, k=1, A0=10**6, B0=10**6)
    assert (paths["status"] == Status.EVENT_BUDGET).all()
    assert (paths["n_events"] == 50).all()
    assert (np.isnan(column("A")) == [False, True, True]).all()


@every_method
def test_one_explosive_path_fails_alone(method):
    with pytest.warns(UserWarning, match="1 of 4,000 paths failed"):
        paths, _ = run(STEADY, method, [1, 2, 3], boom=np.arange(N) == 7, E0=10)
    assert np.flatnonzero(paths["status"].values).tolist() == [7]


@every_method
@pytest.mark.parametrize(
    ("params", "reaction"), [({"filling": 1, "N0": 8}, "fill"), ({"k": -1, "A0": 5000}, "convert")]
)
def test_a_negative_propensity_is_flagged_with_its_reaction(method, params, reaction):
    with pytest.warns(UserWarning, match=f"propensity in reaction '{reaction}'"):
        paths, _ = run(STEADY, method, [1, 2, 3], inflow=1e5, **params)
    assert (paths["status"] == Status.BAD_PROPENSITY).all()


@every_method
def test_a_law_that_falls_to_zero_is_no_failure(method):
    paths, column = run(STEADY, method, [0.5, 2, 50], filling=1)
    assert (paths["status"] == 0).all()
    assert_mean(column("N")[:, 0], 5 * (1 - np.exp(-0.5)))
    np.testing.assert_allclose(column("N")[:, -1], 5)


@every_method
def test_only_cle_starts_from_a_fraction(method):
    if method == "cle":
        assert (run(STEADY, method, [0, 1, 2], X0=0.3)[1]("X") == 0.3).all()
    else:
        with pytest.raises(pj.ProppaError, match="X"):
            run(STEADY, method, [0, 1, 2], X0=0.3)


@every_method
def test_a_path_depends_on_its_seed_and_index_alone(method):
    many, few = (run(STEADY, method, [1, 2, 9], n, k=1, A0=10**5)[1]("A") for n in (N, 1))
    np.testing.assert_array_equal(many[:1], few)
    assert len(np.unique(many, axis=0)) > N / 2


@every_method
@pytest.mark.parametrize("times", [[0, 3, 4], [0.1, 2.9, 3]])
def test_a_rate_that_starts_at_zero_is_followed_on_any_grid(method, times):
    assert_poisson(run(TIMED, method, times, ramp=2)[1]("X")[:, times.index(3)], 9, method)
    assert_close(run(TIMED, method, times, ramp=2e6)[1]("X")[:, times.index(3)], 9e6, 3e3)


@every_method
@pytest.mark.parametrize(("opens", "width", "height"), [(3, 1e-4, 1e5), (1e6, 1, 1e3), (3, 1e-3, 1e9)])
def test_no_step_passes_over_a_pulse(method, opens, width, height):
    births = run(TIMED, method, [1, 2, 2e6], opens=opens, closes=opens + width, height=height)[1]("X")[:, -1]
    assert_mean(births, height * width)
    assert_close(births, height * width, np.sqrt(height * width))


@every_method
def test_a_law_that_turns_negative_in_time_is_flagged(method):
    with pytest.warns(UserWarning, match="reaction 'birth'"):
        paths, column = run(TIMED, method, [1, 3, 4], rate=2e4, ramp=-1e4)
    assert (paths["status"] == Status.BAD_PROPENSITY).all()
    assert_mean(column("X")[:, 0], 15_000)


@every_method
def test_an_event_revives_an_extinct_process(method):
    x = run(TIMED, method, [4, 5, 5.01], decay=100, X0=1, dose=10)[1]("X")
    assert (x[:, :2] == [0, 10]).all()
    assert_mean(x[:, 2], 10 / np.e)


@every_method
def test_events_between_outputs_keep_their_times(method):
    assert_poisson(run(TIMED, method, [0, 1, 30], level=1)[1]("X")[:, -1], 10, method)


@every_method
def test_what_a_method_cannot_do_is_refused(method):
    with pytest.raises(pj.ProppaError, match="precision"):
        pj.simulate(TIMED, [1], method=method, precision="single")
    with pytest.raises(pj.ProppaError, match="when X > 3"):
        pj.simulate(TIMED.extend("when X > 3 : X = 0;"), [1], method=method)


@pytest.mark.long
@every_method
def test_bounds_inputs_and_stationary_starts(method, tmp_path):
    (tmp_path / "light.csv").write_text("time,light\n0,1\n1,1\n1.001,3\n1.002,1\n9,1\n")
    (tmp_path / "model.proppa").write_text("""
        input light = linear(light.csv);
        kineticLawOf make : 1000 + 1e6 * (light - 1);   kineticLawOf lose : X;
        kineticLawOf load : 20 * (3000 - Y);
        X = make >> + lose <<;   Y = load >>;
        species Y : upper = 3000;
        start(stationary);
        X[0] <*> Y[2990]
    """)
    paths = pj.simulate(pj.load(tmp_path / "model.proppa"), [0, 2], n_paths=1000, method=method, seed=1)
    x, y = paths["counts"].values.transpose(2, 0, 1)
    for samples, mean in zip(x.T, (1000, 1000 + 2000 * np.exp(-0.999)), strict=True):
        assert_close(samples, mean, np.sqrt(mean))
    np.testing.assert_allclose(y, 3000)


@pytest.mark.long
@whole_methods
def test_a_bound_stops_a_leap(method):
    model = pj.Model(reactions={"make": (" -> 3 X", "1e4")}, initial={"X": 0}).extend(
        "species X : upper = 30001;"
    )
    x = pj.simulate(model, [0.5, 2], n_paths=500, method=method, seed=1)["counts"].values[..., 0]
    assert_mean(x[:, 0], 15_000)
    assert (x[:, 1] == 30_000).all()


@pytest.mark.long
@every_method
def test_both_executors_give_the_same_paths(method):
    options = {"params": {"decay": 1, "X0": 10**5, "ramp": 50}, "n_paths": 8, "method": method, "seed": 1}
    vector, xla = (pj.simulate(TIMED, [1, 12], executor=each, **options) for each in ("auto", "xla"))
    np.testing.assert_allclose(vector["counts"], xla["counts"], rtol=1e-6)


@pytest.mark.long
@pytest.mark.usefixtures("x64")
def test_cle_has_derivatives_that_are_right_on_average_even_from_zero():
    model = pj.Model(
        reactions={
            "make": (" -> X", "a"),
            "lose": ("X -> ", "b * X"),
            "sense": (" -> Y", "10 * W ^ n / (K ^ n + W ^ n) + sqrt(W)"),
            "wake": (" -> W", "c"),
        },
        initial={"X": 0, "Y": 0, "W": 0},
        parameters={"a": 1, "b": 1, "c": 1, "n": 1, "K": 5},
    )
    simulator, keys = pj.simulator(model, [2.0], method="cle"), jax.random.split(jax.random.key(0), 200)

    @jax.jit
    def ends(point):
        params = dict(zip("abcnK", point, strict=True))
        return jax.vmap(lambda key: simulator(key, params).counts[-1])(keys)

    slopes = jax.jit(jax.jacfwd(ends))
    for c, n in [(0, 1), (0, 2.5), (0, 0.5), (3, 1), (3, 2.5)]:
        point = np.array([500, 0.5, c, n, 5])
        found = np.asarray(slopes(point))
        assert np.isfinite(found).all()
    # The mean of X is a / b (1 - exp(-2 b)).
    assert_mean(found[:, 0, 0], 2 * (1 - np.exp(-1)))
    assert_mean(found[:, 0, 1], 2000 * (2 * np.exp(-1) - 1))
    nudge = np.array([0, 1e-7, 0, 0, 0])
    differences = (ends(point + nudge) - ends(point - nudge))[:, 0] / 2e-7
    assert np.isclose(differences, found[:, 0, 1], rtol=1e-4).mean() > 0.95


@pytest.mark.usefixtures("x64")
def test_cle_has_a_gradient_in_reverse_mode():
    model = pj.Model(reactions={"lose": ("X -> ", "k * X")}, initial={"X": 10**6}, parameters={"k": 1})
    simulator = pj.simulator(model, [1.0], method="cle")
    slope = jax.grad(lambda k: simulator(jax.random.key(0), {"k": k}).counts[-1, 0])(1.0)
    assert slope == pytest.approx(-1e6 / np.e, rel=0.01)
