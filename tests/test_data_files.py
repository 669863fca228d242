"""Files as people save them give the clean file's result, or a message that names the problem."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import proppa_jax as pj
from proppa_jax.formats.binding import bind

pytestmark = pytest.mark.filterwarnings("error::proppa_jax.ProppaWarning")

TIMES = [[0.5, 1, 2.25]]
VALUES = [[[9, 3], [7, 4], [2, 1200]]]
CLEAN = "time,S,I\n0.5,9,3\n1,7,4\n2.25,2,1200\n"


def network_of(*species):
    reactions = {"decay": (f"{species[0]} -> ", species[0])}
    return pj.Model(reactions=reactions, initial=dict.fromkeys(species, 10), parameters={}).network


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", species=("S", "I"), **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return bind(network_of(*species), pj.read_data(tmp_path / name, **options))

    return read


def assert_clean(observations):
    assert observations.columns == ("S", "I")
    assert_array_equal(observations.times, TIMES)
    assert_array_equal(observations.values, VALUES)


@pytest.mark.parametrize("name", ["data.csv", "observations"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        "\n \n" + CLEAN.replace("\n", "\n\n,,\n"),
        *(CLEAN.replace(",", separator) for separator in ("\t", ";", "|", " ", "  \t ", " , ")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("time", " TIME "),
        CLEAN.replace("time", "T"),
        "# " + CLEAN.replace(",", " "),
        '"time","S","I"\n"0,5","9","3"\n"1","7","4"\n"2,25","2","1200"\n',
        "I,t,S\n1.2e3,2.25,2.0\n3,.5,+9\n4,1,7\n",
        ",time,S,I\n0,0.5,9,3\n1,1,7,4\n2,2.25,2,1200\n",
        "0.5 3 9\n\n1\t4 7 \n2.25 1200 2\n",
    ],
)
def test_ways_of_saving_a_table_agree(read, text, name):
    assert_clean(read(text, name))


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("Counts over time, plate 2\ntime course 7\n\n" + CLEAN, "header is on line 4"),
        (CLEAN.replace("S,I", "s,i"), "'s' as 'S', 'i' as 'I'"),
        (CLEAN.replace(",", " ").replace("time", "day"), "first column, 'day', is taken as the time"),
        ('time,S,note,I\n0.5,9,"a, b\nc",3\n1,7,,4\n2.25,2,x,1200\n', "Ignoring.*'note'"),
        ("time,S,I,note\n0.5,9,3,x\n1,7,4\n2.25,2,1200\n", "line 3: found 3 cells for 4|Ignoring"),
    ],
)
def test_a_guess_comes_with_a_notice(read, text, notice):
    with pytest.warns(pj.ProppaWarning, match=notice):
        assert_clean(read(text, "observations"))


def test_tabs_may_only_align_the_originals_columns(read):
    assert_clean(read("t\tS\tI\n0.5\t\t9\t3\n1\t\t7 4\n2.25\t2\t1200\n", "observations"))


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("missing", ["", " ", "NA", "nan", "#N/A", "NULL"])
def test_missing_cells(read, missing, separator):
    observations = read(f"time,S,I\n1,{missing},3\n2\n".replace(",", separator), "observations")
    assert_array_equal(observations.values, [[[np.nan, 3], [np.nan, np.nan]]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("time,S\n", "no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("1,2,3\n2,3,4\n", "line 1: found numbers where the header belongs"),
        ("1 2\n2 3\n", r"no header.*all 2 species \(I, S\); found 1"),
        ("day,S\n1,2\n", "no time column among 'day', 'S'"),
        ("t,time,S\n1,2,3\n", "several time columns"),
        ("time,S\n\n2,1\n1,few\n", "data.csv, line 4, column 'S': 'few' is not a number"),
        ('time,S,series\n1,2,"a\nb"\n2,<5,a\n', "line 4, column 'S': '<5'"),
        ("time,S\n1,2\nTotal,2\n", "line 3, column 'time': 'Total'"),
        ("time,S\n1,2\n# 2,2\n", "line 3, column 'time': '# 2'"),
        ("time,S\n2024-03-01,2\n", "time since the start"),
        ("time,S\n1,2\n,3\n", "line 3, column 'time': an empty cell is not a time"),
        ("time,S\n-1,2\n", "'-1' is before time 0"),
        ("time,S\ninf,2\n", "'inf' is not finite"),
        ("time,S\n1,1e999\n", "'1e999' is not finite"),
        ('time,S\n1,"1,200"\n', "'1,200' is ambiguous"),
        ('time,S\n0.5,"1,200"\n', "'1,200' is ambiguous"),
        ("time;S\n1;1.200\n", "'1.200' is ambiguous"),
        ("time\tS\n0,5\t1.200\n", "'1.200' is ambiguous"),
        ("time,S\n1,1,200\n", "line 2: found 3 cells for 2 columns"),
        ("time S I\n1 2 3\n2 3\n", "line 3: found 2 cells for 3 columns. Write NA"),
        ('time,S\n1,"2\n2,3\n', "Check the quotes"),
        ("time,S,S\n1,2,3\n", "both stand for 'S'"),
        ("series,time,S\na,1,2\nTotal,1,2\n", "line 3, column 'series': 'Total' marks a summary"),
        ("series,time,S\na,1,2\n,2,3\n", "line 3, column 'series': an empty cell names no series"),
    ],
)
def test_an_unclear_file_is_refused_with_its_place(read, text, message):
    with pytest.raises(pj.ProppaError, match=message):
        read(text)


def test_characters_that_look_alike_are_alike(read):
    observations = read("series,time,S\nrun 1,1,-2\nrun\N{NO-BREAK SPACE}1,2,\N{MINUS SIGN}2\n")
    assert_array_equal(observations.values, [[[-2], [-2]]])


def test_other_cells_settle_a_decimal_mark(read):
    assert read("time;S\n0,5;1,250\n").values.item() == 1.25
    assert read("time;S\n0.5;1.250\n").values.item() == 1.25


@pytest.mark.parametrize("text", ["T,time\n5,1\n", "t,T\n1,5\n", "T T\n1 5\n"])
def test_a_species_may_be_called_t(read, text):
    observations = read(text, "observations", species=["T"])
    assert (observations.times.item(), observations.values.item()) == (1, 5)


def test_a_lone_t_is_ambiguous_where_the_model_has_one(read):
    with pytest.raises(pj.ProppaError, match="could be the time or the model's 'T'"):
        read("day,T,V\n1,5,2\n", species=["T", "V"])
    assert_array_equal(read("day,T,V\n1,5,2\n", species=["T", "V"], time="day").values, [[[5, 2]]])


def test_a_headerless_file_holds_the_species_in_ascii_order(read):
    observations = read("1 10 20 30\n", "observations", species=["a", "Z", "B"])
    assert dict(zip(observations.columns, observations.values[0, 0], strict=True)) == {
        "B": 10,
        "Z": 20,
        "a": 30,
    }


def test_options_name_the_columns(read):
    text = "Day,site,plot,bugs\n1,a,10,5\n1,a,2,6\n1,b,2,7\n2,a,2,8\n"
    observations = read(text, time="day", series=["site", "plot"], columns={"bugs": "S"})
    assert observations.labels == ("a, 2", "a, 10", "b, 2")
    assert_array_equal(observations.values[..., 0], [[6, 8], [5, np.nan], [7, np.nan]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "times"}, "no column 'times' for time=. Did you mean 'time'"),
        ({"series": "run"}, "no column 'run' for series="),
        ({"series": "time"}, "both time= and series="),
        ({"columns": {"Sus": "S"}}, "renames 'Sus', which the data lack"),
        ({"columns": {"S": "SS"}}, "'SS', which the model lacks. Did you mean 'S'"),
        ({"columns": ["S"]}, "maps the table's names"),
        ({"snapshots": "cells.csv"}, "True or False"),
    ],
)
def test_bad_options_are_refused(read, options, message):
    with pytest.raises(pj.ProppaError, match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no data"),
        (np.zeros((2, 2)), "found ndarray"),
        ("absent.csv", "Cannot read the data file absent.csv"),
        (pd.DataFrame(), "no rows"),
        (pd.DataFrame({"time": pd.to_datetime(["2024-03-01"]), "S": 1}), "row 0.*time since the start"),
        (pd.DataFrame({"time": pd.to_timedelta([1], "D"), "S": 1}), "time since the start"),
    ],
)
def test_bad_sources_are_refused(source, message):
    with pytest.raises(pj.ProppaError, match=message):
        pj.read_data(source)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("time"),
        lambda frame: frame.assign(series="a").set_index(["series", "time"]),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(str),
        lambda frame: frame.astype("category"),
        lambda frame: frame.reset_index(names="Unnamed: 0"),
    ],
)
def test_kinds_of_dataframe_agree(change):
    frame = pd.DataFrame({"time": TIMES[0], "S": [9, 7, 2], "I": [3, 4, 1200]})
    assert_clean(bind(network_of("S", "I"), change(frame)))


def test_data_describe_themselves_and_outlive_their_dataframe():
    frame = pd.DataFrame({"series": ["a", "b"], "day": [1, 7], "bugs": [5, 6]})
    data = pj.read_data(frame, time="day", columns={"bugs": "S"})
    frame.loc[0, "bugs"] = 0
    assert repr(data) == "Data with 2 series\n  DataFrame: 2 series, 2 rows, day from 1 to 7; columns S"
    assert_array_equal(bind(network_of("S"), data).values.ravel(), [5, 6])


@pytest.mark.parametrize("seed", range(12))
def test_shuffled_series_survive_any_separator_exactly(read, seed):
    random = np.random.default_rng(seed)
    n_rows = random.integers(1, 8, size=12)
    times = random.exponential(size=(12, n_rows.max())).cumsum(axis=1)
    values = random.normal(size=(*times.shape, 2)) * 10.0 ** random.integers(-9, 9, size=(*times.shape, 2))
    present = np.arange(n_rows.max()) < n_rows[:, None]
    values[(random.random(values.shape) < 0.2) | ~present[..., None]] = np.nan
    frame = pd.DataFrame(values[present], columns=["S", "I"])
    frame = frame.assign(time=times[present], series=np.nonzero(present)[0])
    frame = frame.sample(frac=1, random_state=seed)[random.permutation(frame.columns)]
    separator, decimal = [(",", "."), (";", ","), ("\t", "."), (" ", ".")][seed % 4]

    observations = read(frame.to_csv(sep=separator, decimal=decimal, na_rep="NA", index=False))

    assert_array_equal(observations.n_rows, n_rows)
    assert_array_equal(observations.values, values)
    assert_array_equal(observations.times, np.minimum(times, times[np.arange(12), n_rows - 1, None]))


@pytest.mark.parametrize("seed", range(4))
def test_a_mangled_file_is_read_or_refused(read, seed):
    warnings.simplefilter("ignore", pj.ProppaWarning)
    random = np.random.default_rng(seed)
    pieces = [*',;\t "\n\r.-#\0\x0c', "", "NA", "time", "series", '""', "\u00a0"]
    for _ in range(60):
        text = list(CLEAN if random.random() < 0.5 else CLEAN.replace(",", " "))
        for position in random.integers(len(text), size=random.integers(1, 6)):
            text[position] = pieces[random.integers(len(pieces))]
        try:
            observations = read("".join(text[random.choice([0, 9]) :]), "observations")
        except pj.ProppaError:
            continue
        assert np.isfinite(observations.times).all()


@pytest.mark.parametrize("name", ["SIR", "rumour", "predPrey"])
def test_the_originals_observations_start_where_its_models_do(shared, name):
    folder = shared / "data" / "proppa-original"
    network = pj.load(folder / f"{name}.proppa").network
    observations = bind(network, folder / f"obs_{name}")
    expected = pd.read_csv(folder / f"obs_{name}", sep=r"\s+")[list(observations.columns)].to_numpy()
    assert_array_equal(observations.values[0, 1:], expected[1:])
    first = observations.starts[0] if network.obs_noise is None else observations.values[0, 0]
    assert_array_equal(first, expected[0])


def test_the_aphid_plots_are_27_series(shared):
    path = shared / "data" / "observations" / "cotton_aphids.csv"
    data = pj.read_data(path, time="day", series=["water", "nitrogen", "block"], columns={"aphids": "N"})
    with pytest.warns(pj.ProppaWarning, match="replace the model's"):
        observations = bind(network_of("N"), data)
    assert observations.values.shape == (27, 5, 1)
