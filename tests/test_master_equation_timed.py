"""Distributions under events, inputs and laws that read the time, against closed forms and a dense solve."""

import numpy as np
import pytest
from scipy import stats

import proppa_jax as pj
from tests.timed_reference import Dense


def births(law, more=""):
    return pj.parse(f"kineticLawOf make : {law}; X = make >>; X[0]\n{more}")


def queue(more, start=0, making="0 * X"):
    return pj.parse(
        f"d = 1; kineticLawOf make : {making}; kineticLawOf go : d * X; X = make >> + go <<; X[{start}]"
        + more
    )


def assert_poisson(result, means, rtol=1e-7):
    """Within the stated bound, and in relative terms far into the tails."""
    found = result["marginal"].sel(species="X").values
    truth = stats.poisson.pmf(result["count"].values, np.reshape(means, (-1, 1)))
    assert (result["lost"] <= 1e-10).all()
    assert (found >= 0).all()
    assert (np.maximum(found - truth, 0).sum(axis=1) <= result["lost"].values + 1e-12).all()
    assert (np.maximum(truth - found, 0).sum(axis=1) <= result["lost"].values + 1e-12).all()
    np.testing.assert_allclose(found[truth > 1e-18], truth[truth > 1e-18], rtol=rtol)


def test_births_at_a_rate_that_starts_at_zero_are_poisson_on_any_grid():
    model = births("2 * time")
    for times in ([0, 3], [0.1, 1, 1, 2.5, 3]):
        assert_poisson(pj.distribution(model, times), np.square(times))
    assert pj.moments(model, [3], method="exact")["covariance"].item() == pytest.approx(9)


@pytest.mark.parametrize(
    ("law", "more", "mean"),
    [
        ("k", "k = 0; at 10 : k = 1; at 20 : k = 0; t0 = 1; at t0 : k = 7;", 10),
        ("if(time > 10 & time < 10.001, 1000, 0) + floor(time / 20)", "", 11),
        ("1 / 30 + 5000 * exp(-((time - 17.3) / 0.001) ^ 2)", "", 1 + 5 * np.sqrt(np.pi)),
        pytest.param("1 / sqrt(time)", "", 2 * np.sqrt(30), marks=pytest.mark.long),
    ],
)
def test_births_between_two_outputs_follow_the_integral_of_their_rate(law, more, mean):
    assert_poisson(pj.distribution(births(law, more), [0, 30], params={"t0": -1} if more else {}), [0, mean])


def test_inputs_are_followed_and_times_outside_them_refused(tmp_path):
    (tmp_path / "u.csv").write_text("time,u\n0,0\n1,4\n1.5,0\n4,2\n")
    inputs = f"input u = linear({tmp_path / 'u.csv'}); input v = step({tmp_path / 'u.csv'});"
    model = births("u + v", inputs)
    assert_poisson(pj.distribution(model, [1.25, 4]), [2.75 + 1, 5.5 + 2])
    with pytest.raises(pj.ProppaError, match="runs from 0 to 4"):
        pj.distribution(model, [5])


def test_an_event_after_extinction_shows_at_its_own_time_and_follows_overrides():
    model = queue("dose = 10; t0 = 5; at t0 : X = X + dose;", start=1)
    mean = pj.moments(model, [4, 5, 5.01], method="exact", params={"d": 100})["mean"]
    np.testing.assert_allclose(mean.values.ravel(), [0, 10, 10 / np.e], atol=1e-12)
    mean = pj.moments(model, [0, 1], method="exact", params={"dose": 5000, "t0": 0})["mean"]
    np.testing.assert_allclose(mean.values.ravel(), [5001, 5001 / np.e], rtol=1e-9)


@pytest.mark.long
def test_a_stationary_start_holds_the_time_at_0_and_comes_before_events():
    model = queue("a = 20; at 0 : a = 5; start(stationary);", making="a * exp(-time / 2)")
    times = np.array([0, 0.5, 3])
    assert_poisson(pj.distribution(model, times), 10 * np.exp(-times) + 10 * np.exp(-times / 2), rtol=1e-2)
    settled = pj.stationary_distribution(model)
    assert settled["probability"].values @ settled["counts"].values == pytest.approx([20])


@pytest.mark.long
def test_stiff_rates_that_vary_keep_their_accuracy():
    model = queue("", making="d * (3 + 2 * sin(time))")
    mean = 3 + 2 * 500 * (500 * np.sin(2) - np.cos(2)) / (1 + 500**2)
    assert_poisson(pj.distribution(model, [2], params={"d": 500}), [mean], rtol=0.5)


@pytest.mark.long
def test_bounds_rules_and_laws_that_mix_time_and_state_match_a_dense_solve():
    model = pj.parse("""
        k = 1; species A : upper = 6; species total = A + B / 2; species lit = k * B;
        kineticLawOf come : 3 * k; kineticLawOf turn : A ^ 2 / (1 + time + A);
        kineticLawOf go : if(time > B, B, 0.1);
        A = come >> + turn <<; B = turn >> + go <<; A[2] <*> B[0]
        at 1 : A = floor(A / 2), B = B + A, k = 2; at 1 : B = B + k;
    """)
    reactions = [
        ([1, 0], lambda t, a, b: (3 if t < 1 else 6) * (a < 6)),
        ([-1, 1], lambda t, a, b: a**2 / (1 + t + a)),
        ([0, -1], lambda t, a, b: np.where(t > b, b, 0.1) * (b > 0)),
    ]
    dense = Dense((7, 45), reactions, [(1, lambda a, b: (a // 2, a + b + 2))], breaks=[2])
    truth, (a, b) = dense.advance(dense.point(2, 0), -1, 2.5), dense.counts
    result = pj.distribution(model, [0.5, 2.5])
    found = result["marginal"].sel(time=2.5, species="total", count=np.arange(20) / 2)
    np.testing.assert_allclose(found, np.bincount(2 * a + b, truth)[:20], atol=1e-10)
    mean = result["probability"][1] @ result["amounts"][1]
    np.testing.assert_allclose(mean.sel(species=["A", "lit"]), [truth @ a, 2 * truth @ b], rtol=1e-8)
    assert result["marginal"].sel(species="lit").isnull().all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (births("1", "when X > 3 : X = 0;"), "cannot honour 'when X > 3'"),
        (births("k", "k = 1; at 1 : k = X;"), "sets 'k' from X"),
        (births("1", 'deterministic("it is in moles.");'), "only rate equations"),
        (births("1", "at 1 : X = X - 1;"), r"negative.*probability 0.368, as from X = 0"),
        (births("2 * time - time ^ 2"), "'make' is negative or undefined between the times 0 and 3"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(model, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.distribution(model, [3])
