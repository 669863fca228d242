"""`import(...)`, and the size of model that loads."""

import pickle

import pytest

import proppa_jax as pj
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
