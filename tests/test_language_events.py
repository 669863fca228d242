"""Conditions, events, inputs and bounds, as the network holds them."""

import itertools
import math
import pickle
import random
import re

import numpy as np
import pandas as pd
import pytest

import proppa_jax as pj
from proppa_jax.cli.describe import describe
from proppa_jax.network.checks import leaky_laws
from proppa_jax.network.expressions import TIME, evaluate, variable_name
from proppa_jax.network.printing import condition_text, event_text, expression_text, input_text
from proppa_jax.network.priors import bounds

DECAY = "k = 1; T = 4; decay = [k * X]; X = decay <<; X[10]\n"


def event(text):
    [only] = pj.parse(DECAY + text).network.events
    return only


def input_at(model, times):
    return evaluate(model.network.definitions["u"], {TIME: np.array(times, dtype=float)}, np).tolist()


def random_condition(rng, depth):
    """The same condition in the language and in Python."""
    if depth == 0:
        operator = rng.choice(["<", "<=", ">", ">=", "==", "!="])
        left, right = (rng.choice(["X", "k", "1", "(X + 1) * 2", "-k", "time"]) for _ in range(2))
        return (f"{left} {operator} {right}",) * 2
    parts = [random_condition(rng, rng.randrange(depth)) for _ in range(rng.randrange(1, 6))]
    text, python = parts[0]
    for next_text, next_python in parts[1:]:
        sign, word = rng.choice([("&", "and"), ("|", "or")])
        text, python = f"{text} {sign} {next_text}", f"{python} {word} {next_python}"
    return rng.choice([(f"({text})", f"({python})"), (f"!({text})", f"not ({python})"), (text, python)])


def test_conditions_agree_with_python_and_read_back_from_their_text():
    rng = random.Random(1)
    for _ in range(60):
        text, python = random_condition(rng, 3)
        value = pj.parse(f"{DECAY} observable y = if({text}, 7, X);").network.definitions["y"]
        for x, k, time in itertools.product([0.0, 1.0], [-2.0, 1.0], [0.0, 4.0]):
            expected = 7 if eval(python, {"X": x, "k": k, "time": time}) else x
            assert evaluate(value, {"X": x, "k": k, TIME: time}, np) == expected, text
        again = pj.parse(f"{DECAY} observable y = {expression_text(value)};")
        assert again.network.definitions["y"] == value, text


def test_a_long_chain_of_conditions_stays_shallow():
    condition = event(f"when {' | '.join(f'X == {2 * n}' for n in range(500))} : k = 2;").condition
    assert evaluate(condition, {"X": np.array([998.0, 999.0])}, np).tolist() == [1, 0]
    assert event(f"when {condition_text(condition)} : k = 2;").condition == condition


@pytest.mark.parametrize(
    "text",
    [
        "at 2 * T : X = X + 5, k = initial(k) / 2",
        "when X < 3 & time >= T : X = 0",
        "when initially !(X == 1 | k > 2) : k = if(X != 2, time, 0)",
        "when initially -X > k : k = 0",
    ],
)
def test_an_event_prints_as_it_was_written(text):
    assert event_text(event(f"{text};")) == text


def test_the_added_words_are_names_wherever_they_do_not_open_a_statement():
    model = pj.parse("""
        input = 5; at = 2; import = 1; species = 3; deterministic = 4; initially = 6; if = 7; initial = 8;
        step = [input * when * if(if > initial, 0, at)]; at.k = 9; _x = 1;
        when = step <<; location = step >> location;
        when [10] <*> location[import]
        at at : at = input;  when when < species : when = 0;  when initially > location : location = 1;
    """)
    assert model.species == ("when", "location")
    assert list(model.constants.values()) == [5, 2, 1, 3, 4, 6, 7, 8, 9, 1]
    assert [event_text(each) for each in model.network.events] == [
        "at at : at = input",
        "when species > when : when = 0",
        "when initially > location : location = 1",
    ]


def test_the_colon_of_a_statement_joins_no_names():
    model = pj.parse("t1=3;r=[E:S];E:S=r<<;species E:S:upper=9;E:S[1] at t1:E:S=0;when E:S>t1:t1=2;")
    assert [event_text(each) for each in model.network.events] == [
        "at t1 : E:S = 0",
        "when E:S > t1 : t1 = 2",
    ]
    assert model.network.bounds == {"E:S": (0, 9)}


@pytest.mark.parametrize(
    ("trigger", "at_four", "at_zero", "at_minus_one"),
    [
        ("time >= {}", 4, None, None),
        ("{} <= time", 4, None, None),
        ("time > {}", 4, 0, None),
        ("{} == time", 4, None, None),
        ("initially time == {}", 4, 0, None),
        ("initially time >= {}", 4, 0, 0),
        ("initially clock > {}", 4, 0, 0),
    ],
)
def test_a_condition_on_the_clock_alone_is_a_timed_event(trigger, at_four, at_zero, at_minus_one):
    for threshold, expected in ((4.0, at_four), (0.0, at_zero), (-1.0, at_minus_one)):
        for written in ("T", threshold):
            timed = event(f"clock = time; when {trigger.format(written)} : X = 0;")
            time = evaluate(timed.time, {"T": threshold}, np)
            assert timed.condition is None
            assert (time if time >= 0 else None) == expected


@pytest.mark.parametrize("condition", ["time >= X", "time >= k", "time >= d", "time < T", "time > T & X > 1"])
def test_any_other_condition_waits_for_the_path(condition):
    assert event(f"d = 2 * k; when {condition} : k = 2;").time is None


def test_a_threshold_that_reads_only_a_start_is_a_time():
    assert evaluate(event("when time >= 3 * initial(k) : k = 2;").time, {"k": 2.0}, np) == 6


def test_definitions_follow_a_number_that_an_event_sets():
    model = pj.parse("""
        k = 1; d = 2 * k; e = 3 * initial(k); f = e + 1; n = 2;
        r = [d + 10 * e + 100 * f]; X = (r, initial(n)) >>; X[d]  at 5 : k = 4, f = 0, n = 3;
    """)
    network = model.network
    assert network.variables == ("k", "f", "n")
    values = network.resolve({}, np) | {variable_name("k"): 4.0, variable_name("f"): 0.5}
    assert evaluate(network.expanded(network.reactions[0].law), values, np) == 8 + 30 + 50
    assert evaluate(network.initial["X"], values, np) == 2
    assert network.structural.keys() == {"d", "n"}
    with pytest.raises(pj.ProppaError, match="cannot set 'd'.*'k', which an event sets"):
        pj.simulate(model, [1], params={"d": 3})


def test_an_event_cannot_set_a_stoichiometry():
    with pytest.raises(pj.ProppaError, match="column 49: .*fixes the stoichiometry of r"):
        pj.parse("n = 2; r = [1]; X = (r, n + 1) >>; X[0]  at 1 : n = 3;")


def test_events_add_up_under_extend_and_survive_pickling():
    model = pj.parse(DECAY + "at 1 : k = 2; input u = step(0: 1, 5: 2);").extend("at 1 : k = 3; T = 5;")
    copy = pickle.loads(pickle.dumps(model))
    assert [event_text(each) for each in copy.network.events] == ["at 1 : k = 2", "at 1 : k = 3"]
    assert input_at(copy, [4, 5]) == [1, 2]


def test_only_a_plain_factor_is_truncated():
    with pytest.warns(pj.ProppaWarning) as notices:
        model = pj.parse("""
            a = Normal(1, 1); b = Normal(1, 1); c = Normal(1, 1); d = Normal(1, 1); e = Normal(1, 1);
            r = [a * initial(b) * exp(c * time) * if(X > 1, d, 1)]; X = r >>; X[0]  at e : a = e;
        """)
    assert len(notices) == 2
    assert [name for name, prior in model.priors.items() if bounds(prior)[0] == 0] == ["a", "b"]


def test_declared_and_rule_defined_species_keep_their_order():
    model = pj.parse("species Y = X / 2; species B; r = [B]; X = r >>; species Z = 3; X[0] <*> B[2]")
    assert (model.species, model.network.species) == (("Y", "B", "X", "Z"), ("B", "X"))
    assert pj.parse("species B : upper = 3; A[1] <*> B[2]").species == ("B", "A")


def test_the_reason_for_rate_equations_may_hold_any_punctuation():
    reason = "amounts (nM); try import(a.xml, molecules_per_unit = 600) // or 'ode'"
    assert pj.parse(f'{DECAY} deterministic("{reason}");').network.deterministic == reason


def test_an_inline_table_is_interpolated_or_held():
    rows = "10: 3, // late\n -10: 0, 0: 1.5, 0: 1.5"
    linear, step = (pj.parse(f"{DECAY} input u = {kind}({rows});") for kind in ("linear", "step"))
    assert input_at(linear, [0, 2, 10]) == pytest.approx(np.interp([0, 2, 10], [0, 10], [1.5, 3]))
    assert input_at(step, [0, 9.9, 10]) == [1.5, 1.5, 3]
    [table] = step.network.inputs
    assert pj.parse(f"{DECAY} input u = {input_text(table)};").network.inputs == (table,)


def load_with_table(folder, content, kind="linear"):
    (folder / "my table.csv").write_bytes(content.encode())
    (folder / "model.proppa").write_text(f"{DECAY} input u = {kind}(my table.csv);")
    return pj.load(folder / "model.proppa")


@pytest.mark.parametrize(
    "content",
    [
        "time,heat\n0,1.5\n10,3.5\n",
        "\ufeffheat;Time\r\n3,5;10\r\n\r\n1,5;0\r\n3,5;10\r\n;\r\n",
        "time,T\n0,1.5\n10,3.5\n",
        "T,t,U,note\n7,0,1.5,dry\n7,10,3.5,\n,,,checked\n",
        "day,u\n0,1.5\n10,3.5\n",
        "0 1.5\n10 3.5\n",
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, content):
    assert input_at(load_with_table(tmp_path, content), [0, 5, 10]) == [1.5, 2.5, 3.5]


def test_a_line_runs_across_a_missing_value(tmp_path):
    with pytest.warns(pj.ProppaWarning, match="line 3: a row with no value"):
        assert input_at(load_with_table(tmp_path, "time,u\n0,1\n2,\n4,3\n"), [2]) == [2]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("time,u\n0,1\n2,\n4,3\n", "line 3, column 'u': an empty cell could mean zero or no change"),
        ("time,u\n0,1\n,2\n4,3\n", "line 3, column 'time': an empty cell is not a time"),
        ("time,u\n4,1\n0,2\n4,3\n", "line 4, column 'time': '4' repeats an earlier time"),
        ("time,a,b\n0,1,2\n4,3,4\n", "one called 'u'. It has 'time', 'a', 'b'"),
        ("day,heat\n0,1\n4,3\n", "needs a column called 'time'"),
        ("time,u,u\n0,1,2\n4,3,4\n", "2 columns are called 'u'"),
        ("time,u\n0,1\n4,3\nTotal,4\n", "'Total' is not a number"),
        ("time,u\n", "two or more times"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, content, expected):
    with pytest.raises(pj.ProppaError, match=f"model.proppa, line 2, column 12: .*{expected}"):
        load_with_table(tmp_path, content, "step")


def python_model(**more):
    return pj.Model({"grow": ("-> X", "k")}, {"X": 1}, {"k": 2, "cap": 4}, **more)


def test_python_arguments_build_what_text_builds():
    built = python_model(
        events=["at 5 : k = k / 2", "when X > 3 : X = 1; // reset"],
        inputs={"u": ([0, 10], np.array([1, 3])), "v": (pd.Series([4, 2], index=[9, 0]), "step")},
        bounds={"X": (1, "2 * cap")},
    ).network
    written = pj.parse("""
        k = 2; cap = 4; grow = [k]; X = grow >>; X[1]  at 5 : k = k / 2; when X > 3 : X = 1;
        input u = linear(0: 1, 10: 3); input v = step(0: 2, 9: 4); species X : lower = 1, upper = 2 * cap;
    """).network
    assert (built.events, built.inputs, built.bounds) == (written.events, written.inputs, {"X": (1, 8)})
    assert built.structural == {"cap": "the bounds of X"}
    for ends in ((None, None), (0, math.inf), (0, "inf")):
        assert python_model(bounds={"X": ends}).network.bounds == {"X": (0, math.inf)}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"events": {5: "X = 0"}}, "list of statements"),
        ({"events": ["at 1 : X = 0", "k = 2"]}, r"events\[1\].*An event has the form"),
        ({"inputs": {"u": "table.csv"}}, r"inputs\['u'\]: Expected \(times, values\)"),
        ({"inputs": {"u": ([0, 1], [1])}}, "as many values"),
        ({"inputs": {"u": ([0, 1], [[1], [1, 2]])}}, "as many values"),
        ({"inputs": {"u": ([0, 1], 3)}}, "as many values"),
        ({"inputs": {"u": (0, 3)}}, "two or more times"),
        ({"inputs": {"u": ([0, 1], [1, math.inf])}}, "not finite"),
        ({"inputs": {"u": ([0, 1], [1, 2], "cubic")}}, "Unknown kind"),
        ({"inputs": {"u": pd.Series([1, 2], pd.date_range("2020-01-01", periods=2))}}, "since the start"),
        ({"inputs": {"k": ([0, 1], [1, 2])}}, "already defined"),
        ({"bounds": {"X": 100}}, "the least and the most"),
        ({"bounds": {"X": (0, math.nan)}}, "undefined"),
        ({"bounds": {"X": (2, 5)}}, "initial count of 'X' is 1.*within its bounds, 2 and 5"),
    ],
)
def test_a_bad_python_argument_is_explained(arguments, expected):
    with pytest.raises(pj.ProppaError, match=expected):
        python_model(**arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("r = [1]; X = r >>; species X : upper = 5;", "X = 5, .* would take X above 5"),
        ("r = [5 - X]; X = r >>; species X : upper = 5;", None),
        ("r = [5 - X]; X = (r, 2) >>; species X : upper = 5;", "X = 4, .* would take X above 5"),
        ("r = [X]; X = r <<; species X : lower = 2;", "X = 2, .* would take X below 2"),
        ("r = [X - 2]; X = r <<; species X : lower = 2;", None),
        ("r = [X * (X - 1)]; X = (r, 2) << + (r, 2) >>; species X : lower = 2, upper = 9;", None),
        ("r = [X + H(time - 50)]; X = r <<;", "X = 0, .* needs 1 X"),
        ("r = [X * time]; X = r <<;", None),
        ("r = [X + u]; X = r <<; input u = step(0: 0, 5: 1, 9: 1);", "X = 0"),
        ("r = [X + d]; X = r <<; b = 0; d = 2 * b; at 3 : b = 1;", "X = 0"),
        ("r = [X + initial(b)]; X = r <<; b = 0; at 3 : b = 1;", None),
    ],
)
def test_a_law_that_is_positive_where_its_reaction_is_off_is_named(text, expected):
    leaks = leaky_laws(pj.parse(f"{text} X[3]").network)
    assert len(leaks) == (expected is not None)
    assert all(re.search(expected, leak) for leak in leaks)


def test_check_shows_events_inputs_and_bounds():
    rows = ", ".join(f"{time}: 2" for time in range(1, 21))
    lines = describe(
        pj.parse(f"""
            k = 1; r = [k * u * A]; A = r <<; B = r >>; A[5] <*> B[0]  species Y = 2 * B;
            at 5 : k = 2, A = 5; input u = step({rows}); species A : upper = 5;
        """)
    ).splitlines()
    assert {
        "  r   A -> B   k * A * u",
        "  at 5 : k = 2, A = 5",
        "  u = step(1: 2, 2: 2, 3: 2, 4: 2, 5: 2, ... 14 more, 20: 2)",
        "  A : lower = 0, upper = 5",
        "  Y = 2 * B",
        "  A + B is constant between events",
        "  The input 'u' starts at 1, but the process starts at 0. Add a row.",
    } <= set(lines)
