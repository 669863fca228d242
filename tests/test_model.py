"""The Model class, and what `proppa check` reads from a network."""

import copy
import pickle
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import proppa_jax as pj
from proppa_jax.network.checks import leaky_laws
from proppa_jax.network.conservation import conservation_laws
from proppa_jax.network.expressions import evaluate
from proppa_jax.network.printing import prior_text, reaction_text

SIR = """
beta = LogNormal(-4, 1);  gamma = 3.2;  R0 = beta / gamma;
infect = [beta * S * I];  recover = [gamma * I];
S = infect <<;  I = infect << + (infect, 2) >> + recover <<;
observable N = S + I;  measure cases ~ Poisson(count(infect));
S[254] <*> I[7]
"""
SIR_ARGUMENTS = {
    "reactions": {"infect": ("S + I -> 2 I", "beta * S * I"), "recover": ("I -> ", "gamma * I")},
    "initial": {"S": 254, "I": 7},
    "parameters": {"beta": dist.LogNormal(-4, 1), "gamma": 3.2, "R0": "beta / gamma"},
    "observables": {"N": "S + I"},
    "measures": {"cases": "Poisson(count(infect))"},
}


def contents(model):
    fields = ("species", "reactions", "initial", "constants", "definitions", "observables", "measures")
    priors = [(name, prior_text(prior)) for name, prior in model.priors.items()]
    return [getattr(model.network, field) for field in fields], priors


def network_of(species, *equations):
    reactions = {f"r{index}": (equation, 1) for index, equation in enumerate(equations)}
    return pj.Model(reactions, dict.fromkeys(species, 1)).network


@pytest.fixture(params=["text", "python"])
def sir(request):
    return pj.parse(SIR) if request.param == "text" else pj.Model(**SIR_ARGUMENTS)


def test_python_and_text_build_the_same_network():
    assert contents(pj.Model(**SIR_ARGUMENTS)) == contents(pj.parse(SIR))


def test_values_may_be_array_scalars_distributions_or_text():
    prior = dist.Weibull(1.0, 2.0)
    model = pj.Model(
        initial={"Z": np.int64(3), "Y": dist.Poisson(5.0), "X": "Poisson(b)"},
        parameters={"a": jnp.float32(0.5), "b": np.array(2.0), "c": prior, "d": "Beta(1, b)"},
        measures={("X", "Y"): "Distance(2)"},
        obs_noise=4,
    )
    assert (model.species, model.constants) == (("Z", "Y", "X"), {"a": 0.5, "b": 2})
    assert list(model.priors) == ["c", "d"]
    assert model.priors["c"] is prior
    assert (model.network.obs_noise, model.network.stoichiometry.shape) == (4, (0, 3))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("A + A -> 3E", "2 A -> 3 E"),
        ("->A", "-> A"),
        ("0 -> 2*A", "-> 2 A"),
        ("A → ∅", "A ->"),
        ("A -> 0", "A ->"),
    ],
)
def test_equations_take_the_usual_spellings(written, meant):
    assert reaction_text(network_of("AE", written).reactions[0]) == meant


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"initial": {"S": 1}}, r"reactions\['infect'\].*'I' has no initial count"),
        ({"initial": {"S": 1, "I": -1}}, "initial count of 'I' is -1"),
        ({"initial": {"S": 1, "I": float("nan")}}, r"initial\['I'\]"),
        ({"initial": {"S": 1, "I": [1, 2]}}, "one number"),
        ({"initial": {"S": 1, "I": None}}, "one number"),
        ({"initial": {"S": 1, "I": 1, "my species": 1}}, "not a name"),
        ({"initial": {"S": 1, "I": 1, "gamma": 1}}, "already defined"),
        ({"initial": {"S": 1, "I": dist.Poisson(np.ones(2))}}, r"shape \(2,\)"),
        ({"initial": [254, 7]}, "must be a mapping"),
        ({"reactions": {"infect": "S -> I"}}, "an equation and a law"),
        ({"reactions": {"infect": ("S <-> I", 1)}}, "as two"),
        ({"reactions": {"infect": ("S I", 1)}}, "'->'"),
        ({"reactions": {"infect": ("->", 1)}}, "empty"),
        ({"reactions": {"infect": ("1.5 S -> I", 1)}}, "whole number"),
        ({"reactions": {"infect": ("S -> I", "bta * S")}}, "column 1.*Did you mean 'beta'"),
        ({"reactions": {"infect": ("S -> I", "")}}, "ends too soon"),
        ({"reactions": {"infect": ("S -> I", "1; k = 2")}}, "Unexpected ';'"),
        ({"measures": {"y": dist.Normal()}}, "kind of noise"),
        ({"parameters": {"beta": dist.Uniform(2, 1, validate_args=False)}}, "low must be below high"),
        ({"obs_noise": -1}, "variance"),
    ],
)
def test_bad_arguments_are_named(change, expected):
    with pytest.raises(pj.ProppaError, match=expected):
        pj.Model(**SIR_ARGUMENTS | change)


def test_extend_replaces_namesakes_and_leaves_the_original(sir):
    before = contents(sir)
    extended = sir.extend(
        "beta = 0.01; gamma = Gamma(2, 1); recover = [2 * gamma * I]; I = infect >> + recover <<;"
        "measure cases ~ Gaussian(I, 1); I[1]"
    )
    assert contents(extended) == contents(
        pj.Model(
            reactions={"infect": ("S -> I", "beta * S * I"), "recover": ("I -> ", "2 * gamma * I")},
            initial={"S": 254, "I": 1},
            parameters={"beta": 0.01, "gamma": dist.Gamma(2, 1), "R0": "beta / gamma"},
            observables={"N": "S + I"},
            measures={"cases": "Gaussian(I, 1)"},
        )
    )
    assert contents(sir) == before


@pytest.mark.parametrize("system", ["R[0]", "S[254] <infect> I[7] <recover> R[0]"])
def test_extend_adds_a_species(sir, system):
    network = sir.extend(f"R = recover >>; {system}").network
    assert network.stoichiometry.tolist() == [[-1, 1, 0], [0, -1, 1]]
    assert network.initial == {"S": 254, "I": 7, "R": 0}


def test_extend_keeps_the_cooperation_unless_every_species_is_listed():
    model = pj.parse("r = [1]; A = r <<; B = r <<; C = r >>; A[1] <> B[1] <*> C[0]")
    assert len(model.extend("A[5] <*> B[2]").network.reactions) == 2
    assert len(model.extend("A[5] <*> B[2] <*> C[0]").network.reactions) == 1
    with pytest.raises(pj.ProppaError, match="must list every species"):
        model.extend("A[1] <r> B[1]")


def test_paths_start_in_the_models_folder(tmp_path, monkeypatch):
    (tmp_path / "sir.proppa").write_text(f"{SIR} observe(runs/a.csv); infer(fluid);")
    monkeypatch.chdir(tmp_path)
    model = pj.load("sir.proppa")
    monkeypatch.chdir(tmp_path.parent)
    extended = model.extend("observe(b.csv); infer(direct);")
    assert extended.settings.data == (tmp_path / "runs/a.csv", tmp_path / "b.csv")
    assert (model.network.obs_noise, extended.network.obs_noise) == (1, None)


def test_unreadable_files_and_swapped_calls_are_explained(tmp_path):
    (tmp_path / "sir.proppa").write_bytes(SIR.encode("utf-16"))
    for call, argument, expected in [
        (pj.load, tmp_path / "sire.proppa", "does not exist. Did you mean 'sir.proppa'"),
        (pj.load, tmp_path / "sir.proppa", "UTF-8"),
        (pj.load, tmp_path, "cannot be read"),
        (pj.load, SIR, "use parse"),
        (pj.load, None, "NoneType"),
        (pj.parse, "sir.proppa", "use load"),
        (pj.parse, tmp_path, "use load"),
        (pj.Model, "sir.proppa", "use load"),
    ]:
        with pytest.raises(pj.ProppaError, match=expected):
            call(argument)


def test_a_model_never_changes(sir):
    with pytest.raises(AttributeError, match="extend"):
        sir.network = None
    sir.priors.clear()
    sir.constants.clear()
    assert (list(sir.priors), sir.constants) == (["beta"], {"gamma": 3.2})


def test_copies_keep_laws_as_written_and_repeat_no_notice(sir):
    with pytest.warns(pj.ProppaWarning, match="truncated"):
        model = sir.extend("beta = Normal(0, 1); recover = [(3 - I) / 10];")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model.extend("")):
            assert contents(twin) == contents(model)
            assert evaluate(twin.network.reactions[1].law, {"I": 3.0}, np) == 0


def test_a_model_prints_its_reactions_and_priors(sir):
    assert "infect: S + I -> 2 I at beta * I * S" in repr(sir)
    assert "beta = LogNormal(-4, 1)" in repr(sir)


@pytest.mark.parametrize(
    ("species", "equations", "expected"),
    [
        ("SIR", ["S + I -> 2 I", "I -> R"], [[1, 1, 1]]),
        ("SECP", ["S + E -> C", "C -> S + E", "C -> E + P"], [[0, 1, 1, 0], [1, 0, 1, 1]]),
        ("AB", ["3 A -> 2 B"], [[2, 3]]),
        ("ABC", ["-> A + B"], [[0, 0, 1], [1, -1, 0]]),
        ("AB", [], [[1, 0], [0, 1]]),
        ("A", ["A ->"], []),
    ],
)
def test_conservation_laws_are_the_textbook_ones(species, equations, expected):
    laws = conservation_laws(network_of(species, *equations))
    assert laws.tolist() == expected
    assert laws.shape == (len(expected), len(species))


def test_random_networks_that_conserve_mass_have_a_non_negative_basis():
    rng, names = np.random.default_rng(0), np.array(list("ABCDEFG"))
    for _ in range(25):
        mass, equations = rng.integers(1, 4, len(names)), []
        while len(equations) < 4:
            left, right = (rng.integers(len(names), size=rng.integers(1, 4)) for _ in range(2))
            if mass[left].sum() == mass[right].sum():
                equations.append(f"{' + '.join(names[left])} -> {' + '.join(names[right])}")
        network = network_of(names.tolist(), *equations)
        laws, changes = conservation_laws(network), network.stoichiometry
        assert (laws >= 0).all()
        assert not (changes @ laws.T).any()
        assert len(laws) == np.linalg.matrix_rank(laws) == len(names) - np.linalg.matrix_rank(changes)


@pytest.mark.parametrize(
    ("equation", "law", "state"),
    [
        ("X ->", "5", "X = 0"),
        ("2 X -> Y", "k * X ** 2", "X = 1"),
        ("X + Y ->", "k * X", "Y = 0"),
        ("X ->", "total * H(Y - 500)", "X = 0"),
        ("3 X ->", "k * X * (X - 1)", "X = 2"),
        ("3 X ->", "k * X * (X - 1) * (X - 2) / 6", None),
        ("X + Y ->", "k * X * Y / total", None),
        ("X ->", "X ** k / (2 ** k + X ** k)", None),
        ("-> X", "k", None),
    ],
)
def test_a_law_that_is_positive_while_its_reaction_is_off_is_named(equation, law, state):
    model = pj.Model({"r": (equation, law)}, {"X": 9, "Y": 9}, {"k": dist.Gamma(2, 1), "total": "X + Y"})
    leaks = leaky_laws(model.network)
    assert len(leaks) == (state is not None)
    assert all("'r'" in leak and state in leak for leak in leaks)
