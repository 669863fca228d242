"""Writing SBML, and reading it back."""

import warnings

import libsbml
import numpy as np
import numpyro.distributions as dist
import pytest

import proppa_jax as pj
from proppa_jax.network.expressions import TIME, evaluate, names_in
from proppa_jax.network.printing import prior_text

pytestmark = pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")

RICH = """
k = Normal(2, 1) in [0, inf]; s = LogUniform(0.1, 1); third = 0.3333333333333333; half = k / 2; wait = 2 * k;
grow.v = 1.2345678901234567e-11; shared.v = 2; location = 3;
input u = linear(0: 1, 2: 3, 9: 0.5); input w = step(0: 1, 1: 0, 9: 2);
kineticLawOf grow : grow.v * u * w + initial(k) * H(5 - X) + if(X > 2 & !(time >= 1), half, shared.v);
kineticLawOf X : third * X ^ 1.5 / (1 + min(X, E:S)) + abs(sin(time)) * X;
kineticLawOf bind : shared.v * X * (X - 1) / 2;
X = grow >> + X << + (bind, 2) <<; E:S = bind >>;
species Total = X + 2 * E:S; species X : upper = 6;
observable Twice = 2 * X; observable Bound = count(bind);
measure y ~ Gaussian(Total, s); measure n ~ Poisson(1 + count(grow));
at wait : k = k / 2; at 1 : X = 3; at 1 : E:S = X; when X > 5 : X = 1;
X[3] <*> E:S[Poisson(k)]
observe(data/rows.csv); infer(abc);
"""


def assert_valid(path):
    document = libsbml.readSBMLFromFile(str(path))
    document.checkConsistency()
    faults = map(document.getError, range(document.getNumErrors()))
    assert [fault.getMessage() for fault in faults if fault.getSeverity() >= libsbml.LIBSBML_SEV_ERROR] == []
    return document


def assert_same_dynamics(one, other):
    """The same reactions, starts and events, with laws and rules compared at random states."""
    generator = np.random.default_rng(0)
    assert one.amounts == other.amounts
    assert one.constants.items() <= other.constants.items()
    assert (one.deterministic, one.bounds, one.stationary) == (
        other.deterministic,
        other.bounds,
        other.stationary,
    )
    assert {n: prior_text(p) for n, p in one.priors.items()} == {
        n: prior_text(p) for n, p in other.priors.items()
    }
    state = {name: generator.integers(9, size=50).astype(float) for name in one.species}
    state |= {name: generator.uniform(0.1, 9, 50) for name in (TIME, *one.priors)}
    state |= {f"now({name})": generator.uniform(0.1, 9, 50) for name in one.variables}

    def values(network):
        known = network.resolve(state, np)
        laws = [network.expanded(reaction.law) for reaction in network.reactions]
        starts = [start for start in network.initial.values() if hasattr(start, "free_symbols")]
        rules = [
            network.expanded(network.definitions[n]) for n in network.amounts if n not in network.species
        ]
        events = [
            part
            for event in network.events
            for part in (
                network.expanded(event.condition) if event.time is None else event.time,
                *map(network.expanded, event.assignments.values()),
            )
        ]
        assert names_in(*laws, *starts, *rules, *events) <= known.keys()
        with np.errstate(all="ignore"):
            return [
                np.broadcast_to(evaluate(part, known, np), 50) for part in (*laws, *starts, *rules, *events)
            ]

    np.testing.assert_allclose(values(other), values(one), rtol=1e-13)
    assert [(r.reactants, r.products) for r in one.reactions] == [
        (r.reactants, r.products) for r in other.reactions
    ]
    assert [(list(e.assignments), e.fires_initially) for e in one.events] == [
        (list(e.assignments), e.fires_initially) for e in other.events
    ]


def test_everything_in_a_model_survives_both_ways(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "rich.proppa").write_text(RICH)
    model = pj.load(tmp_path / "rich.proppa")
    with pytest.warns(
        pj.ProppaWarning, match="cannot hold the model's priors, .* measures, bounds, data files"
    ):
        pj.convert(model, tmp_path / "out" / "rich.xml")
    document = assert_valid(tmp_path / "out" / "rich.xml")
    assert document.getModel().getReaction("grow").getKineticLaw().getLocalParameter("v") is not None
    pj.convert(tmp_path / "out" / "rich.xml", tmp_path / "back.proppa")
    for back in (pj.load(tmp_path / "out" / "rich.xml"), pj.load(tmp_path / "back.proppa")):
        assert_same_dynamics(model.network, back.network)
        assert [reaction.name for reaction in back.network.reactions] == ["grow", "X", "bind"]
        assert (back.network.measures, back.network.initial) == (
            model.network.measures,
            model.network.initial,
        )
        assert (set(back.columns), back.network.inputs) == (set(model.columns), model.network.inputs)
        assert [path.resolve() for path in back.settings.data] == [tmp_path.resolve() / "data" / "rows.csv"]
        assert back.settings.method == "abc"


def test_without_the_annotation_bounds_are_gates_and_inputs_are_piecewise(tmp_path):
    path = tmp_path / "plain.xml"
    text = "input u = linear(0: 1, 2: 3, 4: 0); input w = step(0: 1, 3: 2, 4: 5); r = [u * w]; X = (r, 2) >>;"
    pj.convert(pj.parse(text + "species X : upper = 6; X[Binomial(9, 0.5)]"), path)
    document = assert_valid(path)
    document.getModel().unsetAnnotation()
    libsbml.writeSBMLToFile(document, str(path))
    network, times = pj.load(path).network, np.linspace(0, 4, 17)
    expected = np.interp(times, [0, 2, 4], [1, 3, 0]) * np.select([times < 3, times < 4], [1, 2], 5)
    law = network.expanded(network.reactions[0].law)
    np.testing.assert_allclose(evaluate(law, {TIME: times, "X": 4}, np), expected)
    assert not evaluate(law, {TIME: times, "X": 5}, np).any()
    assert network.initial["X"] == 4


def test_other_peoples_models_survive(shared, tmp_path):
    files = sorted(
        [*shared.glob("data/biopepa/**/*.biopepa"), *shared.glob("data/proppa-original/**/*.proppa")]
    )
    converted = 0
    for file in files:
        try:
            model = pj.load(file)
        except pj.ProppaError:
            continue
        pj.convert(file, tmp_path / "model.xml")
        assert_valid(tmp_path / "model.xml")
        assert_same_dynamics(model.network, pj.load(tmp_path / "model.xml").network)
        converted += 1
    assert converted >= len(files) / 2 > 0


def test_what_is_lost_is_named(tmp_path):
    model = pj.Model({"r": ("X -> ", "k")}, {"X": 2}, {"k": dist.Weibull(1.0, 2.0)}, obs_noise=4)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", pj.ProppaWarning)
        pj.convert(model, tmp_path / "m.xml")
    said = " ".join(str(notice.message) for notice in notices)
    assert "lacks the distribution of 'k'" in said
    assert "where the reaction is off because it needs 1 X. SBML has no such rule" in said
    back = pj.load(tmp_path / "m.xml")
    assert back.constants["k"] == pytest.approx(np.sqrt(np.pi) / 2)
    assert back.network.measures[0].noise.arguments[1] == 2


@pytest.mark.parametrize("statement", ["import(other.xml);", "configure(file);", "a = 1; b = 2;", "r = [1];"])
def test_the_annotation_holds_only_what_the_writer_puts_there(tmp_path, statement):
    path = tmp_path / "m.xml"
    pj.convert(pj.parse("k = Gamma(1, 1); r = [k]; X = r >>; X[0]"), path)
    path.write_text(path.read_text().replace("k = Gamma(1, 1);", statement))
    with pytest.raises(pj.ProppaError, match="annotation cannot hold"):
        pj.load(path)


def test_a_file_that_the_model_imports_is_never_overwritten(tmp_path):
    base, fit = tmp_path / "base.xml", tmp_path / "fit.proppa"
    pj.convert(pj.parse("k = 1; r = [k]; X = r >>; X[0]"), base)
    fit.write_text("import(base.xml); k = Gamma(1, 1);")
    before = base.read_text()
    for source in (fit, base, pj.load(fit)):
        with pytest.raises(pj.ProppaError, match="overwrite the input"):
            pj.convert(source, base)
    assert base.read_text() == before
