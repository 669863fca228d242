"""What model text means."""

import math
import random

import numpy as np
import pytest

import proppa_jax as pj
from proppa_jax.network.expressions import TIME, evaluate, names_in, symbol
from proppa_jax.network.network import Random
from proppa_jax.network.printing import expression_text, random_text, reaction_text

DECAY = "kineticLawOf decay : k * X;  X = decay <<;  X[10]\n"


def rates(model, **state):
    network = model.network
    values = network.resolve(state, np)
    return {r.name: float(evaluate(network.expanded(r.law), values, np)) for r in network.reactions}


def equations(model):
    return {reaction.name: reaction_text(reaction) for reaction in model.network.reactions}


def counts(model, **params):
    values = model.network.resolve(params, np)
    return {name: evaluate(count, values, np) for name, count in model.network.initial.items()}


def expression(text):
    return pj.parse(f"X[1] <*> Y[1]  observable value = {text};").network.definitions["value"]


def value(text, x=3.0, y=0.5):
    return float(evaluate(expression(text), {"X": np.float64(x), "Y": np.float64(y)}, np))


def test_the_original_rumour_file_means_what_it_did(shared):
    folder = shared / "data" / "proppa-original"
    model = pj.load(folder / "rumour.proppa")
    assert model.species == ("I", "S", "R")
    assert model.network.stoichiometry.tolist() == [[-1, 1, 0], [0, -1, 1], [0, -1, 1]]
    assert rates(model, I=10, S=5, R=2, k_s=0.5, k_r=0.25) == {"spread": 25, "stop1": 6.25, "stop2": 2.5}
    assert counts(model) == {"I": 10, "S": 5, "R": 0}
    settings = model.settings
    assert (settings.data, settings.method) == ((folder / "obs_rumour",), "abc")
    assert (settings.n_samples, settings.eps, settings.proposals) == (100000, 6, {"k_s": 0.05, "k_r": 0.01})


def test_every_sample_file_loads_with_whole_counts_and_finite_rates(shared):
    paths = [*shared.glob("data/biopepa/*.biopepa"), *shared.glob("data/proppa-original/*.proppa")]
    assert len(paths) >= 11
    for path in [*paths, *shared.glob("workloads/*.proppa")]:
        model = pj.load(path)
        start = counts(model)
        assert all(float(count).is_integer() for count in start.values()), path
        assert all(
            0 <= rate < math.inf for rate in rates(model, **start, **dict.fromkeys(model.priors, 1)).values()
        )


def test_a_species_named_like_a_function_and_definitions_that_track_the_state(shared):
    model = pj.load(shared / "data/biopepa/SIR_RIBE.biopepa")
    assert counts(model) == {"H": 367, "I": 628, "R": 0, "D": 5, "W": 0}
    assert rates(model, H=100, I=0, W=21)["damageH"] == 0
    assert rates(model, H=100, I=0, W=22)["damageH"] == pytest.approx(0.5 * 0.0027 * 100)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2 ** 2", -4),
        ("2 ** 3 ** 2", 512),
        ("2 ** -1 ** 2", 0.5),
        ("(2^3)^2 + 2^(3^2)", 576),
        ("-X^2", -9),
        ("7 / 2", 3.5),
        ("8 / 4 / 2 - 1 - 1", -1),
        ("1 / (X * Y) * 3", 2),
        ("X -1 - -1 + +1", 4),
        (".5 + 5. + 1e-1 + 1E+1", 15.6),
        ("H(0) + H(X - 3) + heaviside(Y) + H(2)", 2),
        ("floor(-Y) + ceil(Y) + floor(2.5)", 2),
        ("min(X, Y, 2) + max(X, 7) + min(2, 2) + max(1, 2)", 11.5),
        ("sqrt(X * X) + abs(-Y) + pow(X, 2)", 12.5),
        ("log(exp(X)) + tanh(0) + sin(0) + cos(0)", 4),
        ("exp(300 * X - 899.5) * 2", 2 * math.exp(0.5)),
        ("abs(X ** Y)", math.sqrt(3)),
        ("(3 - X) / 10", 0),
        ("2 /* two */ * // times\n X", 6),
    ],
)
def test_expressions_have_their_arithmetic_value(text, expected):
    assert value(text) == pytest.approx(expected, rel=1e-14, abs=0)


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["X", "Y", "X", "Y", "2", "3", "0.25", "1.5e0", "7"])
    a, b = (random_expression(rng, depth - 1) for _ in range(2))
    forms = [
        "{} + {}",
        "{} - {}",
        "{} * {}",
        "{} / {}",
        "({} + {})",
        "({} - {})",
        "-{}",
        "({}) ** 2",
        "({}) ** -1",
    ]
    forms += [
        "abs({}) ** Y",
        "sqrt(abs({}))",
        "exp(sin({}))",
        "log(1 + abs({}))",
        "min({}, {})",
        "max({}, {})",
    ]
    return rng.choice(forms).format(a, b)


def test_random_expressions_agree_with_python_before_and_after_printing():
    rng, compared = random.Random(1), 0
    for _ in range(150):
        text, x, y = random_expression(rng, 4), rng.uniform(1, 4), rng.uniform(0.1, 1)
        try:
            expected = eval(text, {**vars(math), "X": x, "Y": y})
        except ZeroDivisionError:
            continue
        assert value(text, x, y) == pytest.approx(expected, rel=1e-9, abs=1e-9), text
        printed = expression_text(expression(text))
        assert value(printed, x, y) == pytest.approx(expected, rel=1e-9, abs=1e-9), (text, printed)
        compared += 1
    assert compared > 120


@pytest.mark.parametrize(
    "text", ["X * (X - 1) / 2", "(3 - X) / 10", "H(X - 2)", "1 / (X + 1)", "X ** (Y + 1)", "-X", "2.5 * time"]
)
def test_expressions_print_as_a_modeller_writes_them(text):
    assert expression_text(expression(text)) == text


def test_long_sums_and_idle_parentheses_cost_no_recursion():
    assert value(" + ".join(["X"] * 3000)) == 9000
    assert value("(" * 2000 + "X" + " + 1)" * 2000) == 2003
    assert value("-" * 2001 + "(" * 2000 + "X" + ")" * 2000) == -3
    assert value("1 + Y * (" * 24 + "1" + ")" * 24) == pytest.approx(2)


def test_statements_come_in_any_order():
    model = pj.parse("X[n] infer(ODE) X = decay <<; decay = [k * X]; k = 2 * h; n = 1 + 2; h = g / 2; g = 4;")
    assert list(model.network.definitions) == ["h", "k"]
    assert model.constants == {"n": 3, "g": 4}
    assert rates(model, X=3) == {"decay": 12}
    assert rates(model, X=3, g=1) == {"decay": 3}


def test_initial_counts_follow_the_constants_that_they_read():
    model = pj.parse("a = 2; b = a * 2; r = [A]; A = r <<; B = r >>; A[b] <*> B[1+2]")
    assert counts(model) == {"A": 4, "B": 3}
    assert counts(model, a=5) == {"A": 10, "B": 3}


def test_a_species_on_both_sides_gets_its_net_change():
    model = pj.parse("r = [A]; A = (r, 2) << A + (r, 3) >> A; A[5]")
    assert equations(model) == {"r": "2 A -> 3 A"}
    assert model.network.stoichiometry.tolist() == [[1]]


def test_a_written_law_is_never_rescaled():
    assert rates(pj.parse("r = [3 * A * A]; A = (r, 2) <<; B = r >>; A[5] <*> B[0]"), A=5) == {"r": 75}


def test_mass_action_reads_reactants_and_every_modifier():
    model = pj.parse(
        "r = [fMA(0.5)]; A = (r, 2) <<; B = r (+); C = r (-); D = (r, 2) (.); P = r >>;"
        "A[1] <*> B[1] <*> C[1] <*> D[1] <*> P[1]"
    )
    assert equations(model) == {"r": "2 A -> P"}
    assert rates(model, A=2, B=3, C=5, D=7, P=11) == {"r": 0.5 * 4 * 3 * 5 * 49}


def test_michaelis_menten():
    model = pj.parse("r = [fMM(2, 6)]; S = r <<; E = r (+); P = r >>; S[1] <*> E[1] <*> P[0]")
    assert rates(model, S=4, E=5) == {"r": 4}


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("A[1] <*> B[1] <*> C[0]", {"r": "A + B -> C"}),
        ("A[1] <r> (B[1] <r> C[0])", {"r": "A + B -> C"}),
        ("A[1] <> B[1] <> C[0]", {"r[A]": "A ->", "r[B]": "B ->", "r[C]": "-> C"}),
        ("A[1] <> B[1] <r> C[0]", {"r[A,C]": "A -> C", "r[B,C]": "B -> C"}),
        ("A[1] <> (B[1] <r> C[0])", {"r[A]": "A ->", "r[B,C]": "B -> C"}),
        ("Sub <*> C[0]; Sub ::= A[1] <> B[1];", {"r[A,C]": "A -> C", "r[B,C]": "B -> C"}),
        ("All ::= A[1] <*> B[1] <*> C[0]; All infer(abc)", {"r": "A + B -> C"}),
    ],
)
def test_cooperation_decides_who_changes_together(system, expected):
    assert equations(pj.parse(f"r = [fMA(2)]; A = r <<; B = r <<; C = r >>; {system}")) == expected


def test_a_split_reaction_has_its_own_mass_action_and_one_count():
    model = pj.parse("r = [fMA(2)]; A = r <<; B = r <<; A[1] <> B[1]  observable gone = count(r);")
    assert rates(model, A=3, B=5) == {"r[A]": 6, "r[B]": 10}
    assert model.network.counted == model.network.reactions


AWKWARD_NAMES = """
    S E I N H O Q C beta gamma lambda deg inf_rate inf pi Sa exp count time t None in at when input property
    start snapshots import measure observable observe infer location species Uniform kineticLawOfX θ1
"""


@pytest.mark.parametrize("name", AWKWARD_NAMES.split())
def test_any_name_serves_as_a_constant_a_species_or_a_reaction(name):
    assert rates(pj.parse(f"{name} = 2; r = [{name} * X]; X = r <<; X[{name}]"), X=3) == {"r": 6}
    as_species = pj.parse(f"kineticLawOf {name} : 2 * {name}; {name} = {name} << {name}; {name} [3]")
    assert rates(as_species, **{name: 3}) == {name: 6}


def test_a_name_that_contains_another_is_its_own():
    assert rates(pj.parse("Sa = 2; r = [Sa * S]; S = r <<; S[1]"), S=5) == {"r": 10}


def test_a_colon_joins_only_a_name_that_is_defined():
    model = pj.parse(
        "k = 2; kineticLawOf bind:k*E; kineticLawOf free:E:S; kineticLawOf a:b:k*E:S;"
        "E = bind << + free >>; E:S = bind >> + free << + (a:b, 1) << E:S; E[1] <*> E:S[0]"
    )
    assert rates(model, **{"E": 3, "E:S": 5}) == {"bind": 6, "free": 5, "a:b": 10}
    assert rates(model.extend("free = [2 * E:S];"), **{"E": 3, "E:S": 5})["free"] == 10


def test_the_spellings_of_the_talks():
    model = pj.parse(
        "θ = Uniform(0, 1); kineticLawOf r : θ * A * E; A = (r, 1) ↓; B = r ↑; E = r ⊕;"
        "A[2] ⋈ B[0] ⋈ E[1]  observe('my trace')  infer('rouletteGibbs')"
    )
    assert equations(model) == {"r": "A -> B"}
    assert (model.settings.data[0].name, model.settings.method) == ("my trace", "roulettegibbs")


def test_files_from_other_editors_load(tmp_path):
    text = "k\u00a0=\u200b 2 \u2212 1;\r\n// old Mac\r" + DECAY
    (tmp_path / "m.proppa").write_bytes(text.encode("utf-8-sig"))
    assert rates(pj.load(tmp_path / "m.proppa"), X=3) == {"decay": 3}


def test_time_is_the_clock_unless_the_model_defines_it():
    assert names_in(expression("time")) == {TIME}
    assert pj.parse("time = 2; X[1] observable y = time;").network.definitions["y"] == symbol("time")


def test_measures_read_the_species_that_they_hide():
    network = pj.parse(
        f"k = 1; s = HalfNormal(1); {DECAY} measure X ~ Normal(X, s); observable one = 1;"
        "measure cases ~ Binomial(count(decay), 0.8); measure(one) ~ Distance(2);"
    ).network
    assert [random_text(measure.noise) for measure in network.measures] == [
        "Gaussian(X, s)",
        "Binomial(count(decay), 0.8)",
        "Distance(2)",
    ]
    assert network.columns == ("X", "cases", "one")


def test_distance_noise_lists_its_columns_after_the_base():
    (measure,) = pj.parse("P1[1] <*> P2[1] measure (P1, P2) ~ Distance(2);").network.measures
    assert measure.noise == Random("Distance", (2, symbol("P1"), symbol("P2")))


def test_uncertain_initial_counts():
    model = pj.parse(
        "m = 4; y0 = Poisson(100); W[0.3] <*> X[Poisson(50)] <*> Y[y0] <*> Z[Binomial(2 * m, 0.5)]"
    )
    initial = model.network.initial
    assert (float(initial["W"]), initial["X"].rate, initial["Y"]) == (0.3, 50, symbol("y0"))
    assert initial["Z"] == Random("Binomial", (2 * symbol("m"), 0.5))
    assert not model.network.structural


def test_folded_constants_are_recorded_with_what_they_fix():
    model = pj.parse(
        "m = 1; n = 2 * m; top = 3; k = Uniform(0, top); free = 1; r = [k]; A = (r, n) >>; A[free]"
    )
    assert equations(model) == {"r": "-> 2 A"}
    assert model.network.structural == dict.fromkeys("mn", "the stoichiometry of r") | {
        "top": "the prior of k"
    }


def configured(folder, configuration, statements=""):
    (folder / "settings").write_text(configuration)
    (folder / "m.proppa").write_text(f"k = Uniform(0, 1); {DECAY} configure(settings); {statements}")
    return pj.load(folder / "m.proppa")


def test_a_configuration_may_have_blank_lines_comments_and_no_proposal(tmp_path):
    settings = configured(tmp_path, "\n# chain\nN_Samples = 1e3\n\n  EPS=2.5; // loose\n").settings
    assert (settings.n_samples, settings.eps, settings.proposals) == (1000, 2.5, {})


def test_an_unknown_configuration_key_gets_a_notice(tmp_path):
    with pytest.warns(pj.ProppaWarning, match=r"settings, line 1.*Did you mean 'n_samples'"):
        assert configured(tmp_path, "nsamples = 5").settings.n_samples is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("n_samples = 2.5", "whole number"),
        ("eps = six", "not 'six'"),
        ("obs_noise = -1", "variance"),
        ("proposal k = 0", "positive"),
        ("proposal K = 1", "Did you mean 'k'"),
        ("proposal = 1", "proposal NAME"),
        ("eps 6", "key = number"),
    ],
)
def test_a_bad_configuration_line_is_named(tmp_path, line, message):
    with pytest.raises(pj.ProppaError, match=f"settings, line 2.*{message}"):
        configured(tmp_path, f"\n{line}")


@pytest.mark.parametrize(
    ("method", "with_key", "without_key"),
    [(name, None, None) for name in ("direct", "roulette-mh", "ABC", "abc-mcmc", "enhanced_abc")]
    + [(name, 25, 1) for name in ("fluid", "ode")]
    + [(name, 25, None) for name in ("lna", "exact", "gibbs", "auto", None)],
)
def test_the_infer_line_settles_the_noise(tmp_path, method, with_key, without_key):
    line = f"infer({method});" if method else ""
    assert configured(tmp_path, "obs_noise = 25", line).network.obs_noise == with_key
    assert configured(tmp_path, "", line).network.obs_noise == without_key


def test_fixing_a_parameter_leaves_its_proposal_unused(tmp_path):
    assert configured(tmp_path, "proposal k = 1").extend("k = 2;").settings.proposals == {}
