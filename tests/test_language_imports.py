"""`import(...)`, and the size of model that loads."""

import pickle

import numpy as np
import pytest

import proppa_jax as pj
from proppa_jax.network.expressions import evaluate
from proppa_jax.network.printing import event_text

BASE = """
    J0.V1 = 2; J0 = [J0.V1 * u * E:S]; E:S = J0 <<; E:S[10]
    input u = step(u.csv); observe(rows.csv); at 1 : E:S = 5;
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/base.biopepa").write_text(BASE)
    (tmp_path / "lib/u.csv").write_text("time,u\n0,1\n9,2\n")
    return tmp_path


def load(folder, text, **others):
    for name, content in {"main": text, **others}.items():
        (folder / f"{name}.proppa").write_text(content)
    return pj.load(folder / "main.proppa")


def test_the_importing_text_extends_the_imported_wherever_the_import_stands(folder):
    model = load(
        folder,
        """J0.V1 = LogNormal(1, 1); measure y ~ Poisson(E:S); at 1 : E:S = 6; // import(absent.proppa);
        observe(mine.csv); import("lib/base.biopepa"); /* import(absent.proppa); */""",
    )
    (folder / "lib/u.csv").unlink()
    model = pickle.loads(pickle.dumps(model))
    assert (list(model.priors), model.constants, model.columns) == (["J0.V1"], {}, ("y", "E:S"))
    assert [event_text(event) for event in model.network.events] == ["at 1 : E:S = 5", "at 1 : E:S = 6"]
    assert model.settings.data == (folder / "lib/rows.csv", folder / "mine.csv")
    assert model.extend("observe(more.csv);").settings.data[-1] == folder / "more.csv"


def test_a_file_that_two_imports_share_is_read_once(folder):
    model = load(
        folder,
        "import(fast.proppa); import(noisy.proppa);",
        fast="import(lib/base.biopepa); J0.V1 = 7;",
        noisy="import(lib/../lib/base.biopepa); measure y ~ Poisson(E:S);",
    )
    assert (model.constants, len(model.network.events)) == ({"J0.V1": 7}, 1)


def test_a_new_qualified_name_comes_only_with_its_law(folder):
    model = load(folder, "import(lib/base.biopepa);")
    with pytest.raises(pj.ProppaError, match="no 'J1.V1' to replace. Did you mean 'J0.V1'"):
        model.extend("J1.V1 = 2; J10 = [1]; Y = J10 >>; Y[0]")
    assert model.extend("J1.k = 3; J1 = [J1.k]; Y = J1 >>; Y[0]").constants["J1.k"] == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import(lib/base.biopepa); J0.v1 = Gamma(1, 1);", "column 27: .*Did you mean 'J0.V1'"),
        ("import(lib/bass.biopepa);", "main.proppa, line 1, column 1: .*Did you mean 'base.biopepa'"),
        ("import(lib);", "cannot be read"),
        ("import(other.proppa);", "imports itself: .*main.proppa -> other.proppa"),
        ("import(lib/base.biopepa, molecules_per_unit = 600);", "applies only to SBML"),
        ("import(lib/base.biopepa, molecules_per_unit = 0);", "must be a positive number"),
        ("import lib/base.biopepa;", r"form 'import\(model.xml\);'"),
    ],
)
def test_a_bad_import_is_explained(folder, text, expected):
    with pytest.raises(pj.ProppaError, match=expected):
        load(folder, text, other="k = 1;\nimport(main.proppa);")


def test_an_sbml_model_takes_a_prior_on_a_local_parameter(folder):
    (folder / "lib/decay.xml").write_text("""<?xml version="1.0" encoding="UTF-8"?>
        <sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4"><model>
        <listOfCompartments><compartment id="c" size="1"/></listOfCompartments>
        <listOfSpecies><species id="X" compartment="c" initialAmount="0.5"/></listOfSpecies>
        <listOfReactions><reaction id="J0" reversible="false">
        <listOfReactants><speciesReference species="X"/></listOfReactants>
        <kineticLaw><math xmlns="http://www.w3.org/1998/Math/MathML">
        <apply><times/><ci>V1</ci><ci>X</ci></apply></math>
        <listOfParameters><parameter id="V1" value="2"/></listOfParameters></kineticLaw>
        </reaction></listOfReactions></model></sbml>""")
    model = load(folder, "import(lib/decay.xml, molecules_per_unit = 600); J0.V1 = LogNormal(1, 1);")
    network = model.network
    assert list(model.priors) == ["J0.V1"]
    assert evaluate(network.initial["X"], network.resolve({}, np), np) == 300
    with pytest.raises(pj.ProppaError, match="Did you mean 'J0.V1'"):
        load(folder, "import(lib/decay.xml); J0.V2 = LogNormal(1, 1);")


def test_a_thousand_reactions_load_with_their_stoichiometry():
    rng = np.random.default_rng(0)
    expected, reactions = np.zeros((1000, 500), dtype=int), {}
    for index, row in enumerate(expected):
        a, b, c = rng.choice(500, 3, replace=False)
        row[[a, b, c]] = -1, -1, 2
        reactions[f"r{index}"] = (f"S{a} + S{b} -> 2 S{c}", "fMA(k)")
    model = pj.Model(reactions, {f"S{index}": 10 for index in range(500)}, {"k": 0.1})
    assert (model.network.stoichiometry == expected).all()
