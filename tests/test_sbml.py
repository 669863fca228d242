"""What the reader makes of each feature of SBML. Most checks read the network, and so compile nothing."""

import math
import re
import warnings

import numpy as np
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.network.expressions import TIME, evaluate, variable_name
from tests.reference import assert_follows_scipy, assert_mean, assert_sd
from tests.sbml_files import formula, write_sbml

DECAY = {"decay": ("X -> ", "k * X")}
TWO = {"A": 50, "B": 50}


@pytest.fixture
def load(tmp_path):
    def written(*arguments, molecules_per_unit=None, **options):
        path = write_sbml(tmp_path / "model.xml", *arguments, **options)
        return pj.load(path, molecules_per_unit=molecules_per_unit)

    return written


def state_of(model, time=0.0, **given):
    """Every name's value, with the species and the numbers that are not given as they start."""
    network = model.network
    with np.errstate(all="ignore"):
        values = {**network.resolve(given, np), TIME: time}
        values = {name: evaluate(network.initial[name], values, np) for name in network.species} | values
        values |= {variable_name(name): values[name] for name in network.variables}
        for name, definition in network.definitions.items():
            values.setdefault(name, evaluate(definition, values, np))
    return values


def rates(model, **given):
    values = state_of(model, **given)
    return {reaction.name: evaluate(reaction.law, values, np) for reaction in model.network.reactions}


def drift(model, **given):
    return np.array(list(rates(model, **given).values())) @ model.network.stoichiometry


def event_times(model, **given):
    return [float(evaluate(event.time, state_of(model, **given), np)) for event in model.network.events]


def test_a_concentration_of_items_is_multiplied_by_its_compartment(load):
    model = load({"X": {"initialConcentration": 10}}, DECAY, {"k": 3}, size=2)
    counts = pj.simulate(model, [0, 0.5], n_paths=4000, seed=1)["counts"].values[..., 0]
    assert (counts[:, 0] == 20).all()
    assert_follows_scipy(counts[:, 1], stats.binom(20, math.exp(-3 / 2 * 0.5)))
    assert state_of(model, cell=5)["X"] == 50
    assert rates(model, cell=5)["decay"] == 30


@pytest.mark.parametrize("level", [2, 3])
def test_moles_are_refused_for_jump_methods_or_converted(load, level):
    arguments = {"X": {"initialConcentration": 10}}, {"pair": ("2 X -> ", "cell * k * X^2")}, {"k": 3}
    model = load(*arguments, size=2, unit="mole", level=level)
    assert (state_of(model)["X"], rates(model)["pair"]) == (20, 600)
    for refused in (pj.simulate, pj.moments):
        with pytest.raises(pj.ProppaError, match="'X' is in mole.*molecules_per_unit"):
            refused(model, [1])
    counted = load(*arguments, size=2, unit="mole", level=level, molecules_per_unit=50)
    assert counted.network.deterministic is None
    assert (state_of(counted)["X"], rates(counted)["pair"]) == (50 * 20, pytest.approx(50 * 600))


@pytest.mark.parametrize(
    ("level", "species", "is_count"),
    [
        (2, 5, True),
        (2, 0.5, False),
        (2, {"initialAmount": 5, "hasOnlySubstanceUnits": False}, False),
        (2, {"initialConcentration": 5}, False),
        (3, {"initialAmount": 5, "hasOnlySubstanceUnits": False}, True),
        (3, {"initialConcentration": 5, "hasOnlySubstanceUnits": True}, False),
        (3, {"initialAmount": 5, "substanceUnits": "gram"}, False),
    ],
)
def test_with_no_unit_only_whole_amounts_are_counts_and_never_silently(load, level, species, is_count):
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", pj.ProppaWarning)
        model = load({"X": species}, DECAY, {"k": 1}, unit=None, level=level)
    assert (model.network.deterministic is None) == is_count
    assert any("read them as counts" in str(notice.message) for notice in notices) == is_count


def test_scaling_says_what_rounding_moves_and_needs_one_unit(load):
    with pytest.warns(pj.ProppaWarning, match="initial amount of 'X'"):
        assert state_of(load({"X": 0.26}, DECAY, {"k": 1}, unit="mole", molecules_per_unit=10))["X"] == 3
    with pytest.raises(pj.ProppaError, match="'X' is in mole and 'Y' is in item"):
        load({"X": 1, "Y": {"initialAmount": 1, "substanceUnits": "item"}}, unit="mole", molecules_per_unit=9)


def test_a_net_rate_is_two_reactions(load):
    model = load(TWO, {"r": ("A <-> B", "k * A - k * B")}, {"k": 1})
    counts = pj.simulate(model, [10], n_paths=4000, seed=1)["counts"].sel(species="A").values
    assert_mean(counts, 50)
    assert_sd(counts, 5)


@pytest.mark.parametrize(
    ("equation", "law", "forward", "backward"),
    [
        ("A <-> B", "cell * (k * A - 3 * B)", 14, 12),
        ("A <-> B", "(k * A - B) / (1 + A + B)", 14 / 12, 4 / 12),
        ("A <-> B", "-k * (B - A)", 14, 8),
        ("A <-> B", "k * A * (1 - B / (A * 5))", 14, 8 / 5),
        ("A <-> B", "net(k * A, B)", 14, 4),
        ("A <-> B", "flux", 7, 4),
        ("A <-> B", "k * A - off * B", 14, 0),
        ("A <-> B", "k * A * (20 - B) - B", 14 * 16, 4),
        ("A <-> B", "k * (A - B) + 3 * (A - 2 * B)", 35, 32),
        ("A <-> B", "piecewise(A - B, time < 5, 0)", 7, 4),
        ("2 A <-> B", "k * A * (A - 1) / 2 - B", 42, 4),
        ("A + B <-> 2 B", "k * A * B - B * (B - 1)", 56, 12),
        ("A <-> ", "k * (A - 3)", 14, 6),
        (" <-> A", "5 - k * A", 5, 14),
        ("A <-> 2 A", "k * A * (1 - A / 10)", 14, 9.8),
        ("A -> B", "k * A - B", 14, 4),
        ("A -> Outside", "k * (A - Outside)", 14, 6),
    ],
)
def test_net_rates_are_split_in_any_form(load, equation, law, forward, backward):
    model = load(
        {"A": 7, "B": 4, "Outside": {"initialAmount": 3, "boundaryCondition": True}},
        {"r": (equation, law)},
        {"k": 2, "off": 0, "flux": None},
        functions={"net": "lambda(a, b, a - b)"},
        rules={"flux": "A - B"},
    )
    assert rates(model) == pytest.approx({"r_forward": forward, "r_backward": backward})
    assert not model.network.stoichiometry.sum(axis=0).any()


@pytest.mark.parametrize(
    ("equation", "law"),
    [
        ("A <-> B", "k * A"),
        ("2 A <-> B", "k * A * (A - 1) / 2"),
        ("3 A <-> B", "k * A * (A - 1) * (A - 2)"),
        ("A <-> B", "(3 - k) * A * exp(-B)"),
        ("A -> B", "k * A * (100 - B)"),
        ("A -> B", "k * (A - 5)"),
        (" -> A", "k * (100 - A)"),
    ],
)
def test_one_way_laws_stay_whole(load, equation, law):
    model = load(TWO, {"r": (equation, law)}, {"k": 2}, level=2)
    assert list(rates(model)) == ["r"]
    assert model.network.deterministic is None


@pytest.mark.parametrize(
    "law", ["tanh(A - B)", "(A - B)^3", "ln(A / B)", "(A - B) * (A + B - 5)", "A * (9 - B)"]
)
def test_a_net_rate_that_cannot_be_split_is_refused_for_jump_methods(load, law):
    with pytest.raises(pj.ProppaError, match="law of 'swap'.*cannot be split.*'ode'"):
        pj.simulate(load(TWO, {"swap": ("A <-> B", law)}), [1])


_MATHML = {
    "x^0 + 0^0 + (x - x)^0": lambda x: 3,
    "root(3, x) + root(5, -32) + root(n, x)": lambda x: 2 * np.cbrt(x) - 2,
    "sqrt(x^2) + root(4, x^2)": lambda x: abs(x) + abs(x) ** 0.5,
    "log10(x^2) + log(3, x^2) + ln(x^2)": lambda x: np.log(x**2) * (1 / np.log(10) + 1 / np.log(3) + 1),
    "quotient(7 * x, 2) + 100 * rem(7 * x, 2)": lambda x: np.trunc(7 * x / 2) + 100 * np.fmod(7 * x, 2),
    "floor(x) + 10 * ceil(x) + abs(x) + min(x, 0, 1) + max(x)": lambda x: (
        np.floor(x) + 10 * np.ceil(x) + abs(x) + min(x, 0) + x
    ),
    "tan(x) + sec(x) + csc(x) + cot(x)": lambda x: np.tan(x) + 1 / np.cos(x) + 1 / np.sin(x) + 1 / np.tan(x),
    "sinh(x) + 2 * cosh(x) + sech(x) + csch(x) + coth(x)": lambda x: (
        np.sinh(x) + 2 * np.cosh(x) + 1 / np.cosh(x) + 1 / np.sinh(x) + 1 / np.tanh(x)
    ),
    "arcsinh(x) + arccosh(2 + x^2) + arctanh(x / 4) + arccsch(x) + arccoth(9*x) + arcsech(x^2/9)": lambda x: (
        np.arcsinh([x, 1 / x]).sum()
        + np.arccosh([2 + x**2, 9 / x**2]).sum()
        + np.arctanh([x / 4, 1 / 9 / x]).sum()
    ),
    "factorial(4) + arctan(1) + arcsec(2) + pi + exponentiale": lambda x: 24 + np.pi * 19 / 12 + np.e,
    "factorial(ceil(10 * x))": lambda x: math.factorial(math.ceil(10 * x)) if x > 0 else np.nan,
    "avogadro * 1e-23 + 1.5e-3 + time": lambda x: 6.02214179 + 0.0015 + 2,
    "piecewise(1, x < -1, 2, x < 0, 3)": lambda x: 1 if x < -1 else 2 if x < 0 else 3,
    "piecewise(1, x < 0, 2, x > 1)": lambda x: 1 if x < 0 else 2 if x > 1 else np.nan,
    "piecewise(1 / 0, false, x, true)": lambda x: x,
    f"piecewise({', '.join(f'{i}, x < {i / 30 - 2}' for i in range(99))}, -1)": lambda x: next(
        (i for i in range(99) if x < i / 30 - 2), -1
    ),
    "lt(-1, x, 1) + 2 * xor(x > 0, x > 1, true) + 4 * implies(x > 0, x > 1) + 8 * !(x == 2.5)": lambda x: (
        (-1 < x < 1) + 2 * ((x > 0) == (x > 1)) + 4 * (x <= 0 or x > 1) + 8 * (x != 2.5)
    ),
    "choose(x > 0 || false, swap(1, x), 5)": lambda x: x - 1 if x > 0 else 5,
    " + ".join(["x"] * 200): lambda x: 200 * x,
}


def test_mathml_has_the_values_that_numpy_gives(load):
    rules = {f"y{index}": text for index, text in enumerate(_MATHML)}
    functions = {"choose": "lambda(c, a, b, piecewise(a, c, b))", "less": "lambda(x, n, x - n)"}
    functions["swap"] = "lambda(x, n, less(n, x))"
    model = load({"X": 1}, None, {"x": 1, "n": 3, **dict.fromkeys(rules)}, rules=rules, functions=functions)
    for x in (-1.71, -0.31, 0.41, 2.5):
        values = state_of(model, time=2.0, x=x)
        np.testing.assert_allclose(
            [values[name] for name in rules], [float(f(x)) for f in _MATHML.values()], 1e-12
        )


def test_ids_may_be_words_of_the_language(load):
    words = "H exp inf Normal at when species input if initial initially import measure observable in start "
    words = (words + "count observe location deterministic lambda_ _clock fMA molecules_per_unit").split()

    def rename(model):
        for old, new in {
            **{f"w{i}": word for i, word in enumerate(words)},
            "t": "time",
            "k": "kineticLawOf",
        }.items():
            model.getElementBySId(old).setId(new)
            for element in model.getListOfAllElements():
                element.renameSIdRefs(old, new)

    reactions = {f"r{i}": (f"w{i} -> ", f"k * t * w{i} * time") for i in range(len(words))}
    events = {f"e{i}": (f"w{i} - 1 > 90", {f"w{i}": "0"}) for i in range(len(words))}
    species = {f"w{i}": i for i in range(len(words))}
    model = load(species, reactions, {"k": 2, "t": 3}, events=events, edit=rename, molecules_per_unit=1)
    assert model.species == tuple(words)
    assert not any(event.fires_initially for event in model.network.events)
    np.testing.assert_array_equal(drift(model, time=5.0), -30 * np.arange(len(words)))
    assert (model.constants["time_"], model.constants["kineticLawOf_"]) == (3, 2)


def test_names_and_notes_stay_text(load):
    def edit(model):
        model.setName('x\nk = 99; */ "')
        model.getParameter("k").setName("\r\nk = 98;\u2028 import(other.xml); /*")
        model.setNotes('<p xmlns="http://www.w3.org/1999/xhtml">k = 97;</p>')

    assert load({"X": 1}, DECAY, {"k": 2}, edit=edit).constants == {"cell": 1, "k": 2}


def test_local_parameters_hide_global_ones_and_can_be_set(load):
    reactions = {"J0": ("X -> ", "k * X", {"k": 5}), "J1": (" -> X", "k + J0")}
    model = load({"X": 2}, reactions, {"k": 1})
    assert rates(model) == {"J0": 10, "J1": 11}
    assert rates(model, **{"J0.k": 7}) == {"J0": 14, "J1": 15}
    assert list(model.extend("J0.k = LogNormal(0, 1);").priors) == ["J0.k"]


def test_initial_assignments_are_frozen_at_the_start_and_follow_params(load):
    model = load(
        {
            "X": {"initialConcentration": 3},
            "Y": {"initialConcentration": 0},
            "T": {"initialConcentration": 0},
        },
        {"make": (" -> Y", "frozen")},
        {"k": 2, "frozen": None, "live": None},
        assignments={
            "cell": "2 * k",
            "Y": "X + time",
            "frozen": "live + T + piecewise(1 / time, time > 0, 0)",
        },
        rules={"live": "k * X + time", "T": "X + Y"},
        events={"e": ("time >= 1", {"k": "100"})},
    )
    assert model.species == ("X", "Y", "T")
    assert [state_of(model, k=5)[name] for name in model.species] == [30, 30, 60]
    counts = pj.simulate(model, [0, 2], method="ode")["counts"].values[0]
    np.testing.assert_allclose(counts, [[12, 12, 24], [12, 36, 48]], rtol=1e-6)


def test_boundary_species_neither_change_nor_gate(load):
    species = {"S": {"initialAmount": 0, "boundaryCondition": True}, "X": 0}
    model = load(species, {"make": ("S -> X", "3"), "idle": ("S -> ", "1")})
    assert [(r.reactants, r.products) for r in model.network.reactions] == [({}, {"X": 1}), ({}, {})]


def test_stoichiometries_and_conversion_factors_keep_the_rate_equations(load):
    def convert(*species):
        return lambda model: [model.getSpecies(name).setConversionFactor("c") for name in species]

    whole = load(TWO, {"r": ("n A -> B", "n")}, {"c": 5}, assignments={"n": "1 + 1"}, edit=convert("A", "B"))
    assert (whole.network.deterministic, drift(whole).tolist()) == (None, [-20, 10])
    for model, reason, expected in [
        (load(TWO, {"r": ("A -> 0.5 B", "2")}), "stoichiometry of 'B' is 0.5", [-2, 1]),
        (load(TWO, {"r": ("A -> B", "2")}, {"c": 5}, edit=convert("B")), "factor of 'B'", [-2, 10]),
        (load(TWO, {"r": ("A -> n B", "2")}, rules={"n": "A / 10"}), "'B' changes along", [-2, 10]),
        (load(TWO, {"r": ("A -> A B", "2")}, level=2), "'B' changes along", [-2, 100]),
        (load({"A": {"initialConcentration": 2}}, size=3, rates={"A": "-A"}), "rate rule", [-6]),
        (load({"A": 1}, None, {"p": 4}, rates={"p": "A - p"}), "rate rule", [0, -3]),
    ]:
        assert reason in model.network.deterministic
        assert drift(model).tolist() == expected


@pytest.mark.parametrize(
    ("trigger", "options", "times"),
    [
        ("time >= T", {}, [4]),
        ("time / 60 >= 2", {}, [120]),
        ("!(clock - T < 1)", {"delay": "T"}, [9]),
        ("time == 3", {}, [3]),
        ("3 < time", {}, [math.nextafter(3, 4)]),
        ("time >= 2 && time >= T && time < 6 && T > 1", {}, [4]),
        ("time >= 2 && time < 1", {}, []),
        ("time >= 0", {}, []),
        ("time >= -1", {"initial": False, "delay": "2"}, [2]),
        ("true", {"initial": False}, [0]),
    ],
)
def test_triggers_on_the_time_become_timed_events(load, trigger, options, times):
    events = {"e": (trigger, {"X": "5"}, options)}
    model = load({"X": 1}, None, {"T": 4, "clock": None}, rules={"clock": "time"}, events=events)
    assert event_times(model) == times


@pytest.mark.parametrize("method", ["ssa", "ode"])
def test_events_read_and_set_values_as_sbml_says(load, method):
    events = {
        "grow": ("time >= 1", {"cell": "4"}),
        "dose": ("time >= 2", {"C": "C + 1"}),
        # Both take their values before either runs, so they swap.
        "left": ("time >= 3", {"A": "B"}),
        "right": ("time >= 3", {"B": "A"}),
        "early": ("time >= 2.5", {"D": "A"}, {"delay": "1"}),
        "late": ("time >= 2.5", {"E": "A"}, {"delay": "1", "early": False}),
        "last": ("time > 4", {"D": "10 * D"}, {"priority": "1", "early": False}),
        "first": ("time > 4", {"D": "D + 1"}, {"priority": "2", "early": False}),
        "start": ("time > 0", {"E": "7"}),
    }
    model = load({"A": 1, "B": 2, "C": {"initialConcentration": 3}, "D": 0, "E": 0}, size=2, events=events)
    counts = pj.simulate(model, [0, 1, 2, 3, 4, 5], method=method, seed=0)["counts"].values[0]
    expected = [
        [1, 1, 1, 2, 2, 2],
        [2, 2, 2, 1, 1, 1],
        [6, 6, 10, 10, 10, 10],
        [0, 0, 0, 0, 1, 20],
        [0, 7, 7, 7, 2, 2],
    ]
    np.testing.assert_allclose(counts.T, expected, atol=1e-9)


def _event(**options):
    return {"events": {"e": ("X > 3", {"X": "0"}, options), "f": ("X > 4", {"X": "1"})}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edit": lambda m: m.createAlgebraicRule().setMath(formula("X - k"))}, "algebraic rule 0 = X - k"),
        ({"level": 2, "edit": lambda m: m.getReaction(0).setFast(True)}, "'decay' is fast"),
        ({"reactions": {"r": ("X -> ", None)}}, "'r' has no kinetic law"),
        ({"reactions": {"r": ("X -> ", "delay(X, 1)")}}, "law of 'r' uses the csymbol delay"),
        ({"reactions": {"r": ("X -> ", "rateOf(k)")}}, "law of 'r' uses the csymbol rateOf"),
        ({"reactions": {"r": ("X -> ", "arctan(X)")}}, "law of 'r' uses arctan"),
        ({"reactions": {"r": ("X -> ", "min(X, INF)")}}, "law of 'r' uses infinity"),
        ({"reactions": {"r": ("X -> ", "X / 0")}}, "law of 'r' cannot be read. This divides by zero"),
        (
            {"reactions": {"r": ("X -> ", "exp(" * 60 + "X" + ")" * 60)}},
            "law of 'r' cannot be read. This nests",
        ),
        ({"reactions": {"r": ("X -> ", "missing")}}, "missing"),
        ({"reactions": {"r": ("X -> ", "v", {"v": None})}}, "law of 'r' reads its local parameter 'v'"),
        ({"parameters": {"k": None}}, "law of 'decay' reads 'k', which has no finite value"),
        ({"species": {"X": {}}}, "'X' has no finite initial value"),
        ({"species": {"X": -1}}, "'X' starts at -1"),
        ({"species": {"X": {"initialConcentration": 1}}, "size": None}, "compartment 'cell' has no size"),
        ({"edit": lambda m: m.getReaction(0).getReactant(0).unsetStoichiometry()}, "stoichiometry of 'X' in"),
        ({"assignments": {"k": "X", "X": "k"}}, "[Cc]ircular|cycle"),
        ({"reactions": {"r": ("X -> ", "0^(-X)")}}, "law of 'r' raises 0 to a negative power"),
        ({"events": {"e": ("time >= 1", {"X": "-k"})}}, "event 'e' sets 'X' to -1"),
        ({"events": {"e": ("time >= sqrt(-k)", {"X": "1"}, {"initial": False})}}, "'e' gives no finite time"),
        (_event(delay="1"), "delay of the event 'e'"),
        (_event(priority="1"), "priority of the event 'e'"),
        (
            {
                "species": {"X": {"initialConcentration": 1}},
                "events": {"e": ("time > 1", {"X": "1", "cell": "2"})},
            },
            "'e' sets the concentration 'X' and the size",
        ),
        (
            {
                "species": {"X": 1, "C": {"initialConcentration": 1, "constant": True}},
                "rules": {"cell": "1 + time"},
            },
            "constant concentration 'C'",
        ),
        (
            {"species": {"X": 1, "C": {"initialConcentration": 1}}, "rates": {"cell": "1", "C": "1"}},
            "rate rule for 'C'",
        ),
    ],
)
def test_what_is_unsupported_is_refused_by_name(load, change, message):
    with pytest.raises(pj.ProppaError, match=rf"model\.xml: .*({message})"):
        load(**{"species": {"X": 1}, "reactions": DECAY, "parameters": {"k": 1}, **change})


_COMP = 'xmlns:comp="http://www.sbml.org/sbml/level3/version1/comp/version1" comp:required="true" '


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("</sbml>", "", "not valid XML"),
        ("(?s).*", "", "not valid XML"),
        ("(?s)<sbml.*", "<html/>", "outermost element is <html>"),
        ('level="3"', 'level="1"', "Level 1"),
        ('level="3"', _COMP + 'level="3"', "package 'comp'"),
        ("<sbml", '<!DOCTYPE sbml [<!ENTITY a "b">]><sbml', "DOCTYPE"),
        ("(?s)<model.*</model>", "", "no model"),
        (' compartment="cell"', ' compartment="cell" colour="red"', "Line 8 is not valid SBML"),
        ("<ci> X </ci>", "<apply><abs/>" * 400 + "<ci>X</ci>" + "</apply>" * 400, "nest over"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused(tmp_path, pattern, replacement, message):
    path = write_sbml(tmp_path / "model.xml", {"X": 1}, DECAY, {"k": 1})
    path.write_text(re.sub(pattern, replacement, path.read_text(), count=1))
    with pytest.raises(pj.ProppaError, match=message):
        pj.load(path)


def test_functions_that_double_at_each_level_are_refused_quickly(load):
    functions = {"f0": "lambda(x, x + x)"} | {f"f{i + 1}": f"lambda(x, f{i}(f{i}(x)))" for i in range(6)}
    with pytest.raises(pj.ProppaError, match="law of 'r' is too long"):
        load({"X": 1}, {"r": ("X -> ", "f6(X)")}, functions=functions)


def test_a_dose_is_rounded_where_moles_become_molecules(load):
    events = {"dose": ("time >= 4", {"X": "0.8425"})}
    model = load({"X": 1}, DECAY, {"k": 0}, unit="mole", events=events, molecules_per_unit=602.2)
    assert pj.simulate(model, [0, 4])["counts"].values.ravel().tolist() == [602, 507]


def test_a_function_that_stands_for_a_random_draw_is_not_read_as_its_mean(load):
    def annotate(model):
        model.getFunctionDefinition(0).setAnnotation(
            '<distribution xmlns="http://sbml.org/annotations/distribution" definition="uniform"/>'
        )

    options = {"functions": {"draw": "lambda(a, b, (a + b) / 2)"}, "edit": annotate}
    assert load({"X": 1}, DECAY, {"k": 1}, **options).species == ("X",)
    with pytest.raises(pj.ProppaError, match="'draw' stands for uniform"):
        load({"X": 1}, DECAY, {"k": 1}, events={"dose": ("time >= 2", {"X": "draw(0, 100)"})}, **options)


def test_a_potential_may_be_negative_and_sets_no_scale_for_moles(load):
    reactions = {"make": (" -> X", "1e-24"), "decay": ("X -> ", "20 * X")}
    options = {"rates": {"V": "-0.1 * V"}, "events": {"reset": ("time >= 4", {"V": "-70"})}}
    counts = pj.simulate(load({"X": 0}, reactions, {"V": -65}, unit="mole", **options), [1, 5], method="ode")
    expected = [[5e-26, -65 * math.exp(-0.1)], [5e-26, -70 * math.exp(-0.1)]]
    np.testing.assert_allclose(counts["counts"].sel(species=["X", "V"])[0], expected, rtol=1e-6)


def test_a_model_in_moles_predicts_by_its_rate_equations(load):
    model = load({"X": 1}, DECAY, {"k": 1}, unit="mole").extend("k = Uniform(0, 3);")
    np.testing.assert_allclose(
        pj.predict(model, {"k": [1, 2]}, [1])["counts"][:, 0, 0], np.exp([-1, -2]), rtol=1e-6
    )
