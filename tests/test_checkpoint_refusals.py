"""A checkpoint serves only its own run, and no file is half written or wrongly replaced."""

import os
import stat
from contextlib import suppress
from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import proppa_jax as pj
from proppa_jax.formats import checkpoints, results, trees
from proppa_jax.inference import fingerprints
from proppa_jax.inference.abc import driver
from proppa_jax.inference.abc.trials import Particles
from proppa_jax.inference.checkpoint import open_checkpoint
from tests.interruption import FITS

MODEL = """
k = Gamma(2, 1); m = Gamma(3, 1) in [1, 5]; dose = 1; half = k / 2; input u = step(u.csv);
kineticLawOf birth : dose * half * u; kineticLawOf death : m * X;
X = birth >> + death <<; X[0] at 1 : X = 0; measure y ~ Gaussian(X, 0.5);
observe(data.csv); configure(settings); infer(ABC);
"""
FILES = {
    "m.proppa": MODEL,
    "u.csv": "time,u\n0,1\n3,2\n",
    "data.csv": "time,y\n1,3\n2,7\n",
    "settings": "eps = 2\nn_samples = 100\nproposal k = 0.1\n",
}


@pytest.fixture
def attempt(tmp_path):
    """Open the checkpoint for a run whose files have one text replaced, and stop where sampling begins."""

    def run(old="", new="", **options):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        with (
            mock.patch("proppa_jax.api.infer.fit_by_abc", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            pj.infer(pj.load(tmp_path / "m.proppa"), **{"seed": 1, **options}, checkpoint=tmp_path / "saved")

    return run


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("Gamma(2, 1)", "Gamma(2, 1.0000001)", {}, "the prior of k has changed"),
        ("[1, 5]", "[1, 6]", {}, "the prior of m has changed"),
        ("dose = 1", "dose = 2.5", {}, "the constant dose was 1, and is now 2.5"),
        ("k / 2", "k / 3", {}, "the definition of half has changed"),
        ("m * X", "m * X ^ 2", {}, "the law of death has changed"),
        ("birth >>", "(birth, 2) >>", {}, "the stoichiometry of birth has changed"),
        ("X[0]", "X[4]", {}, "the initial amount of X was 0, and is now 4"),
        ("at 1", "at 1.5", {}, "event 1 has changed"),
        ("at 1 : X = 0;", "", {}, "event 1 is gone"),
        ("3,2\n", "3,4\n", {}, "the input u has changed"),
        ("step(", "linear(", {}, "the input u has changed"),
        ("X, 0.5", "X, 0.6", {}, "the measure of y has changed"),
        ("dose = 1;", "dose = 1; species X : upper = 50;", {}, "the range of X is new"),
        ("2,7", "2,8", {}, "the data set has changed"),
        ("2,7", "2.5,7", {}, "the data set has changed"),
        ("eps = 2", "eps = 3", {}, "eps was 2, and is now 3"),
        ("k = 0.1", "k = 0.2", {}, "the proposal for k was 0.1, and is now 0.2"),
        ("", "", {"seed": 2}, "the seed was 1, and is now 2"),
        ("", "", {"n_samples": 200}, "n_samples was 100, and is now 200"),
        ("", "", {"method": "abc-mcmc"}, "the method was abc-smc, and is now abc-mcmc"),
        ("", "", {"simulator": "cle"}, "simulator was not set, and is now cle"),
        ("", "", {"summary": jnp.mean}, "the function summary is new"),
    ],
)
def test_each_difference_is_named_and_the_checkpoint_is_kept(attempt, tmp_path, old, new, options, message):
    attempt()
    before = (tmp_path / "saved" / checkpoints.FILE).read_bytes()
    with pytest.raises(pj.ProppaError, match=f"another run: {message}. To start afresh"):
        attempt(old, new, **options)
    assert (tmp_path / "saved" / checkpoints.FILE).read_bytes() == before


def test_layout_comments_and_spellings_are_no_difference(attempt):
    attempt()
    attempt("dose * half * u;", "\n  u * half*dose;  // reordered\n")
    attempt("2,7", "2.0, 7.0", method="ABC-SMC", eps=2.0, n_samples=100, simulator="ssa", seed=None)


def test_a_function_is_known_by_what_it_computes(attempt, monkeypatch):
    scale = np.array([1.0])

    def summary(table):
        return jnp.where(table > 100, 0, scale * table).sum()

    attempt(summary=summary, distance=lambda a, b: jnp.abs(a - b))
    attempt(summary=lambda x: summary(x), distance=lambda one, other: jnp.abs(one - other))
    with pytest.raises(pj.ProppaError, match="run: the function distance has changed. To"):
        attempt(summary=summary, distance=lambda a, b: jnp.abs(a - 2 * b))
    scale[0] = 2
    with pytest.raises(pj.ProppaError, match="run: the function summary has changed. To"):
        attempt(summary=summary, distance=lambda a, b: jnp.abs(a - b))
    monkeypatch.setattr(fingerprints, "version", lambda package: "99")
    with pytest.warns(pj.ProppaWarning, match="is taken to be unchanged"):
        attempt(summary=summary, distance=lambda a, b: jnp.abs(a - b))


@pytest.mark.long
def test_the_model_inside_a_program_is_compared(tmp_path):
    def run(law):
        model = pj.parse(f"k = Gamma(2, 1); kineticLawOf r : {law}; X = r >>; X[0]")

        def program(y):
            k = numpyro.sample("k", dist.Gamma(2, 1))
            numpyro.sample("y", pj.Process(model, [1], params={"k": k}, method="ssa"), obs=y)

        with mock.patch.object(driver, "run", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
            pj.infer(program, np.ones((1, 1)), checkpoint=tmp_path)

    run("k")
    run("k")
    with pytest.raises(pj.ProppaError, match="the law of r in 'y' has changed"):
        run("2 * k")


def test_an_option_that_was_refused_does_not_bind_the_next_run(tmp_path):
    with pytest.raises(pj.ProppaError, match="cannot share"):
        pj.infer(**FITS["nuts"] | {"n_chains": 7}, checkpoint=tmp_path)
    with open_checkpoint(tmp_path, "other", {}, 1) as saved:
        assert saved.load() is None


def opened(folder, job="infer"):
    with open_checkpoint(folder, job, {}, 1) as saved:
        state = saved.load()
        saved.keep(np.arange(100))
    return state


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-1], "is damaged"),
        (lambda content: content[:-9] + b"?" + content[-8:], "is damaged"),
        (lambda content: b"", "is damaged"),
        (lambda content: b"someone's notes", "is damaged"),
        (lambda content: content.replace(b"checkpoint 1", b"checkpoint 12"), "has format 12.*Upgrade"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, spoil, message):
    opened(tmp_path)
    file = tmp_path / checkpoints.FILE
    file.write_bytes(spoilt := spoil(file.read_bytes()))
    with pytest.raises(pj.ProppaError, match=message):
        opened(tmp_path)
    assert file.read_bytes() == spoilt


def test_a_folder_must_be_free_and_our_own(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for folder, message in [
        (tmp_path, "holds other files, such as 'notes'"),
        (tmp_path / "notes", "is a file"),
        (tmp_path / "notes" / "below", "Cannot keep a checkpoint"),
        (True, "path of a folder"),
    ]:
        with pytest.raises(pj.ProppaError, match=message):
            opened(folder)
    assert os.listdir(tmp_path) == ["notes"]
    folder = tmp_path / "a" / "b"
    with open_checkpoint(folder, "infer", {}, 1), pytest.raises(pj.ProppaError, match="Another run is using"):
        opened(folder)
    with pytest.raises(pj.ProppaError, match="belongs to infer, not to infer_many"):
        opened(folder, "infer_many")
    for name in ("fit.nc", f".{checkpoints.FILE}.1234.part"):
        (folder / name).write_text("")
    opened(folder)
    assert sorted(os.listdir(folder)) == ["fit.nc", checkpoints.FILE, checkpoints.LOCK]


def test_a_tree_comes_back_as_it_went_in():
    arrays = Particles(np.empty((0, 2)), np.array([[1, np.nan], [3, 4]], np.float32).T, np.array(["a", "bc"]))
    tree = {"a": [None, True, 2**100, 0.1, -np.inf, "é\n"], "b": (np.uint64(2**63), np.array(1.5), arrays)}
    assert repr(trees.from_bytes(trees.to_bytes(tree))) == repr(tree)
    with pytest.raises(TypeError, match="cannot hold"):
        trees.to_bytes([np.array([pd.NA])])


def test_an_output_appears_whole_or_not_at_all(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("out", "link", "pipe"))
    file.write_text("old")
    file.chmod(0o600)
    link.symlink_to(file)

    def half(temporary):
        temporary.write_text("ne")
        raise OSError("The disk is full.")

    with pytest.raises(OSError, match="full"):
        results.atomically(link, half)
    assert (file.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["link", "out"])
    results.atomically(link, lambda temporary: temporary.write_text("new"))
    assert (file.read_text(), link.is_symlink(), stat.S_IMODE(file.stat().st_mode)) == ("new", True, 0o600)
    os.mkfifo(pipe)
    results.atomically(pipe, lambda path: path.stat())
    assert pipe.is_fifo()
