"""What a table's columns and rows mean for a given model."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import proppa_jax as pj
from proppa_jax.formats.binding import bind

pytestmark = pytest.mark.filterwarnings("error::proppa_jax.ProppaWarning")

MODELS = Path(__file__).parents[1] / "models"


def sir(extra="", start="S[N - i0] <*> I[i0] <*> R[0]"):
    return pj.parse(f"""
        beta = Uniform(0, 1); gamma = 0.5; N = 20; i0 = 2;
        period = 1 / gamma; R0 = beta / gamma;
        kineticLawOf infect : beta * S * I;
        kineticLawOf recover : gamma * I;
        S = infect <<; I = infect >> + recover <<; R = recover >>;
        {extra}
        {start}
    """).network


def table(**columns):
    return pd.DataFrame(columns)


def test_tables_with_different_columns_are_padded_series():
    first, second = table(time=[1, 2, 3], I=[4, nan, 6]), table(t=[5], S=[7])
    observations = bind(sir(), [first, pj.read_data(second)])
    assert observations.columns == ("S", "I")
    assert len(set(observations.labels)) == 2
    assert_array_equal(observations.n_rows, [3, 1])
    assert_array_equal(observations.times, [[1, 2, 3], [5, 5, 5]])
    assert_array_equal(observations.values[..., 0], [[nan, nan, nan], [7, nan, nan]])
    assert_array_equal(observations.values[..., 1], [[4, nan, 6], [nan, nan, nan]])
    assert np.isnan(observations.starts).all()


def test_extra_columns_share_one_notice():
    tables = [table(time=[1], I=[1], gama=[2]), table(time=[1], I=[1], note=["x"])]
    with pytest.warns(pj.ProppaWarning, match=r"'gama' \(did you mean 'gamma'\?\), 'note'") as notices:
        bind(sir(), tables)
    assert len(notices) == 1


def test_a_column_sets_a_constant_for_its_series():
    first = table(series=list("aabbc"), time=[1, 2, 1, 2, 1], I=1, gamma=[0.1, nan, 0.2, 0.2, nan])
    observations = bind(sir(), [first, table(time=[1], I=[1], period=[7])])
    assert observations.columns == ("I",)
    assert_array_equal(observations.constants["gamma"], [0.1, 0.2, 0.5, 0.5])
    assert_array_equal(observations.constants["period"], [10, 5, 2, 7])


def test_a_constant_may_also_separate_the_series():
    data = pj.read_data(table(N=[50, 30], time=1, I=1), series="N")
    assert_array_equal(bind(sir(), data).constants["N"], [30, 50])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (table(time=[1], infected=[1], N=[5]), "no column that the model observes; found 'infected'"),
        (table(time=[1], I=[nan]), "every cell of I is empty"),
        (table(time=[1, 2], I=1, N=[20, 30]), "row 1, column 'N': '30' differs from an earlier row"),
        (table(time=[1], I=1, beta=0.5), "'beta', which is uncertain"),
        (table(series=[1, 2], time=1, I=1, R0=[2, nan]), "Series '2' does not set 'R0'"),
        (table(time=[1, 1], I=[1, 2]), "row 1.*repeats a time.*without noise.*series"),
        (table(time=[0], I=[5]), "starts I at 5, where the model has 2.*conserved total.*lacks S, R"),
        (table(time=[0], S=17.5, I=2.5, R=0), "starts S at 17.5.*whole number"),
        (table(time=[0], S=18, I=2, R=-1), "starts R at -1"),
    ],
)
def test_data_that_do_not_suit_the_model_are_refused(data, message):
    with pytest.raises(pj.ProppaError, match=message):
        bind(sir(), data)


def test_a_number_that_fixes_a_stoichiometry_cannot_be_set():
    network = pj.parse("half = 1; n = 2 * half; kineticLawOf burst : 1; X = (burst, n) >>; X[0]").network
    for name in ("n", "half"):
        with pytest.raises(pj.ProppaError, match=f"would set '{name}', which fixes"):
            bind(network, table(time=[1], X=2, **{name: 3}))


def test_a_name_that_matches_two_by_case_is_refused():
    with pytest.raises(pj.ProppaError, match="could be dOSE or dose"):
        bind(sir("dose = 1; dOSE = 2;"), table(time=[1], I=1, Dose=1))


def test_an_exact_row_at_time_zero_is_the_start():
    data = table(series=[1, 1, 2, 3], time=[0, 1, 0, 1], S=[30, 28, 18, 9], I=[1, 3, nan, 9], R=[0, 0, 0, 2])
    with pytest.warns(pj.ProppaWarning, match="row 0.*starts S at 30, where the model has 18.* in 1 series"):
        observations = bind(sir(), data)
    assert_array_equal(observations.starts, [[30, 1, 0], [18, nan, 0], [nan, nan, nan]])
    assert_array_equal(observations.values[:, 0], [[nan, nan, nan], [nan, nan, nan], [9, 9, 2]])
    assert_array_equal(observations.n_rows, [2, 1, 1])


def test_a_partial_start_may_keep_the_totals():
    with pytest.warns(pj.ProppaWarning, match="replace the model's"):
        assert_array_equal(bind(sir(), table(time=[0], S=15, I=5)).starts, [[15, 5, nan]])


def test_a_start_is_compared_under_its_series_constants():
    assert_array_equal(bind(sir(), table(time=[0], I=5, i0=5)).starts, [[nan, 5, nan]])


@pytest.mark.parametrize(
    ("network", "column"),
    [
        (lambda: sir("measure I ~ Poisson(I);"), "I"),
        (lambda: replace(sir(), obs_noise=1.0), "I"),
        (lambda: sir("observable ill = I;"), "ill"),
        (lambda: sir(start="S[18] <*> I[Poisson(2)] <*> R[0]"), "I"),
        (lambda: sir(start="S[18] <*> I[floor(R0)] <*> R[0]"), "I"),
    ],
)
def test_other_rows_at_time_zero_are_scored(network, column):
    observations = bind(network(), table(time=[0], **{column: 5}))
    assert observations.values.item() == 5
    assert np.isnan(observations.starts).all()


def test_noisy_measurements_may_share_a_time():
    network, data = sir("measure y ~ Gaussian(I, 1);"), table(time=[1, 1], y=[2.5, 3.5])
    assert_array_equal(bind(network, data.assign(series="a")).values.ravel(), [2.5, 3.5])
    with pytest.warns(pj.ProppaWarning, match="repeated measurements of one run"):
        bind(network, data)


@pytest.mark.parametrize(
    "extra",
    ["measure y ~ Poisson(count(infect));", "observable new = count(infect); measure y ~ Poisson(new);"],
)
def test_counts_of_reactions_need_an_interval(extra):
    with pytest.raises(pj.ProppaError, match="'y' counts the reactions since the row before"):
        bind(sir(extra), table(time=[1, 1], y=[2, 3]))
    with pytest.raises(pj.ProppaError, match="nothing to count at time 0"):
        bind(sir(extra), table(time=[0, 1], y=[2, 3]))
    assert_array_equal(bind(sir(extra), table(time=[0, 1, 2], y=[0, nan, 3])).times, [[0, 1, 2]])


@pytest.mark.parametrize(
    ("noise", "good", "bad"),
    [
        ("Poisson(I)", 0, -1),
        ("Poisson(I)", 3, 2.5),
        ("NegativeBinomial(I, 2)", 3, 0.5),
        ("Binomial(10, I / N)", 10, 11),
        ("LogNormal(I, 1)", 0.5, 0),
    ],
)
def test_a_cell_that_its_measure_cannot_produce_is_refused(noise, good, bad):
    with pytest.raises(pj.ProppaError, match=r"row 2, column 'y'.*cannot come from"):
        bind(sir(f"measure y ~ {noise};"), table(time=[1, 2, 3], y=[good, nan, bad]))


def test_padding_beyond_memory_is_refused():
    series = np.r_[np.zeros(20_000), np.arange(20_000)]
    with pytest.raises(pj.ProppaError, match="the limit is"):
        bind(sir(), table(series=series, time=np.arange(40_000), I=1))


@pytest.mark.slow
def test_a_million_rows_in_ten_thousand_series():
    time, series = np.divmod(np.arange(10**6), 10**4)
    observations = bind(sir(), table(series=series, time=time + 1, I=series + time, N=series + 20))
    assert_array_equal(observations.values[..., 0], np.add.outer(np.arange(10**4), np.arange(100)))
    assert_array_equal(observations.constants["N"], np.arange(10**4) + 20)


@pytest.mark.parametrize("path", sorted(MODELS.glob("data/*.csv")), ids=lambda path: path.stem)
def test_an_example_has_the_data_that_its_script_simulates(path):
    model = pj.load(MODELS / f"{path.stem}.proppa")
    saved = bind(model.network, model.settings.data)
    simulate_table = runpy.run_path(str(MODELS / "simulate_data.py"))["simulate_table"]
    simulated = bind(model.network, simulate_table(path.stem))
    # A seed fixes the paths only for one device and JAX version, so the values may differ.
    assert saved.columns == simulated.columns
    assert_array_equal(saved.times, simulated.times)
    assert_array_equal(np.isnan(saved.values), np.isnan(simulated.values))
