import io
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import proppa_jax as pj
from proppa_jax.cli import main
from tests.reference import assert_mean
from tests.sbml_files import write_sbml

ROOT = Path(__file__).resolve().parents[1]
MODEL = """
k = Gamma(2, 1); kineticLawOf birth : k; kineticLawOf pair : 0 * X * (X - 1);
X = birth >> + (pair, 2) <<; X[0]
observe(counts); infer(ABC); configure(settings);
"""


@pytest.fixture
def proppa(tmp_path, monkeypatch, capsys):
    """Run the command in a folder with a model whose posterior is Gamma(9, 3)."""
    monkeypatch.chdir(tmp_path)
    Path("births.proppa").write_text(MODEL)
    Path("counts").write_text("t X\n2 7\n")
    Path("settings").write_text("eps = 0\nn_samples = 400\n")

    def run(line):
        with pytest.raises(SystemExit) as end:
            main(line.split())
        return end.value.code or 0, *capsys.readouterr()

    return run


def test_check_shows_propensities_priors_and_conservation_laws(proppa):
    Path("m.proppa").write_text("""
        k = Uniform(0, 2); kineticLawOf bind : k * A ^ 2; r = [fMA(3)];
        A = (bind, 2) << + (r, 2) >>; B = bind >> + r <<; A[9] <*> B[1]
    """)
    status, out, _ = proppa("check m.proppa")
    assert status == 0
    for expected in [
        "bind 2 A -> B k * A^2",
        "r B -> 2 A 3 * B",
        "k = Uniform(0, 2)",
        "A + 2 B = 11",
        "Warnings",
    ]:
        assert expected in " ".join(out.replace(" ^ ", "^").replace(" ** ", "^").split())


def test_simulate_gives_the_same_paths_in_every_format(proppa):
    line = "simulate births.proppa --until 2 --points 5 --paths 3 --set k=4 --seed 1"
    expected = pj.simulate(pj.load("births.proppa"), np.linspace(0, 2, 5), params={"k": 4}, n_paths=3, seed=1)
    printed = pd.read_csv(io.StringIO(proppa(line)[1]))
    assert proppa(f"{line} -o paths.csv")[0] == proppa(f"{line} -o paths.nc")[0] == 0
    assert printed.equals(pd.read_csv("paths.csv"))
    np.testing.assert_array_equal(printed["X"], expected["counts"].values.ravel())
    assert xr.load_dataset("paths.nc").equals(expected)


def test_convert_goes_both_ways_and_every_command_reads_sbml(proppa):
    status, _, err = proppa("convert births.proppa births.xml")
    assert status == 0
    assert "cannot hold the model's priors, data files, method" in err
    assert "lacks the setting 'n_samples', the setting 'eps'" in err
    assert proppa("convert births.xml -o back.proppa")[0] == 0
    assert proppa("check births.xml")[1] == proppa("check back.proppa")[1]
    line = "--until 2 --points 3 --paths 3 --seed 1"
    assert proppa(f"simulate births.xml {line}")[1] == proppa(f"simulate births.proppa {line}")[1]


def test_a_failed_conversion_leaves_the_old_output(proppa):
    write_sbml(Path("moles.xml"), {"X": 2}, {"r": ("X -> ", "X")}, unit="mole")
    assert proppa("convert moles.xml out.proppa --molecules-per-unit 50")[0] == 0
    assert proppa("convert moles.xml out.proppa --molecules-per-unit -1")[0] == 2
    write_sbml(Path("moles.xml"), {"X": 2}, events={"drain": ("time >= 1", {"X": "-1"})})
    status, _, err = proppa("convert moles.xml out.proppa")
    assert status == 2
    assert "drain" in err
    assert "X[floor(2 * molecules_per_unit + 0.5)]" in Path("out.proppa").read_text()
    assert [path.name for path in Path().glob("*out*")] == ["out.proppa"]


def test_failed_paths_are_written_and_change_the_exit_status(proppa):
    status, _, err = proppa("simulate births.proppa --until 9 --set k=100 --max-events 10 -o paths.csv")
    assert status == 1
    assert "cap of 10 events" in err
    assert pd.read_csv("paths.csv")["X"].isna().any()


@pytest.mark.parametrize("out", ["fit.nc", "fit.csv"])
def test_a_written_fit_feeds_predict(proppa, out):
    status, printed, _ = proppa(f"infer births.proppa --samples 500 --seed 1 -o {out}")
    assert status == 0
    assert "500 draws, seed 1" in printed
    assert proppa(f"predict births.proppa {out} --until 1 --seed 1 -o paths.nc")[0] == 0
    drawn = pj.infer(pj.load("births.proppa"), n_samples=500, seed=1).posterior["k"]
    np.testing.assert_array_equal(np.ravel(xr.load_dataset("paths.nc")["params"]), np.ravel(drawn))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_opens_a_written_fit(proppa):
    import arviz

    Path("other.csv").write_text("day,born\n2,7\n")
    assert (
        proppa("infer births.proppa --data other.csv --time day --column born=X --seed 1 -o fit.nc")[0] == 0
    )
    fit = arviz.from_netcdf("fit.nc")
    assert fit.posterior.attrs["seed"] == 1
    assert_mean(fit.posterior["k"], 3, fit.posterior.attrs["ess"])


def test_the_original_form_writes_the_original_file(proppa):
    assert proppa("births.proppa --seed 1")[0] == proppa("--seed 1 births.proppa infer -o draws")[0] == 0
    text = Path("births.proppa_out").read_text()
    assert text == Path("draws").read_text() == "".join(f"{float(line):.18e}\n" for line in text.splitlines())
    assert len(text.splitlines()) == 400


def test_a_missed_threshold_is_status_1(proppa):
    Path("counts").write_text("t X\n1 5\n2 2\n")
    status, _, err = proppa("infer births.proppa --max-simulations 1e4")
    assert status == 1
    assert "not reached" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check settings", "settings"),
        ("missing.proppa", "missing.proppa"),
        ("infer births.proppa --method auto", "'auto' is not built yet"),
        ("diagnose births.proppa", "not built yet"),
        ("infer births.proppa -o fit.txt", ".nc or .csv"),
        ("infer births.proppa -o nowhere/fit.nc", "folder is missing"),
        ("births.proppa -o counts", "overwrite the input"),
        ("simulate births.proppa --until 1 --set k", "joined by '='"),
        ("simulate births.proppa --until 1 --set k=fast", "needs a number"),
        ("simulate births.proppa --until nan", "finite time"),
        ("simulate births.proppa", "--until"),
        ("convert births.proppa", "Name the output once"),
        ("convert births.proppa a.xml -o b.xml", "Name the output once"),
        ("convert births.proppa out.txt", ".proppa or .xml or .sbml"),
        ("convert births.proppa out.proppa", "Only an SBML file"),
        ("convert missing.xml out.proppa", "does not exist"),
        ("convert births.proppa out.xml --molecules-per-unit 5", "applies only to SBML"),
        ("infer births.proppa --simulator euler", "euler"),
        ("predict births.proppa counts --until 1", "not a fit"),
    ],
)
def test_bad_input_is_status_2(proppa, line, message):
    status, _, err = proppa(line)
    assert status == 2
    assert message in err


@pytest.mark.slow
def test_ctrl_c_ends_an_endless_run_and_writes_nothing(proppa):
    # The notice about the truncated prior says that the imports are over.
    Path("m.proppa").write_text(MODEL.replace("Gamma(2, 1)", "Normal(5, 1)"))
    line = f"simulate m.proppa --until 1e15 --max-events {10**15} -o paths.nc"
    with subprocess.Popen(
        [sys.executable, "-m", "proppa_jax", *line.split()], stderr=subprocess.PIPE
    ) as child:
        assert b"Note" in child.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(3)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 130
    assert not list(Path().glob("*paths*"))


def test_a_checkpoint_gives_the_same_fit_again_and_refuses_another(proppa):
    first = proppa("infer births.proppa --checkpoint saved --executor xla")
    assert first[0] == 0
    assert proppa("infer births.proppa --checkpoint saved --executor xla") == first
    status, _, error = proppa("infer births.proppa --checkpoint saved --executor xla --samples 500")
    assert status == 2
    assert "n_samples was 400, and is now 500" in error


def test_distributed_joins_the_job_and_only_its_first_process_writes(proppa, monkeypatch):
    initialize = mock.Mock(side_effect=[ValueError("coordinator_address should be defined."), None])
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    status, _, error = proppa("infer births.proppa --distributed")
    assert status == 2
    assert "srun" in error
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert proppa("simulate births.proppa --until 1 -o paths.csv --distributed") == (0, "", "")
    assert initialize.call_count == 2
    assert not Path("paths.csv").exists()


@pytest.mark.slow
def test_an_installed_wheel_fits_the_example_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, ROOT], check=True
    )
    shutil.copytree(ROOT / "models", tmp_path / "models")
    fitted = subprocess.run(
        [site / "bin" / "proppa", "infer", "models/rumour.proppa", "--seed", "1"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert fitted.returncode == 0, fitted.stderr
    assert "k_spread" in fitted.stdout


def test_moments_are_printed_or_written(proppa):
    line = "moments births.proppa --until 2 --points 3 --set k=4"
    table = pd.read_csv(io.StringIO(proppa(line)[1]))
    np.testing.assert_allclose(table[["mean(X)", "var(X)"]], [[0, 0], [4, 4], [8, 8]], atol=1e-6)
    assert proppa(f"{line} -o moments.nc")[0] == 0
    np.testing.assert_allclose(xr.load_dataset("moments.nc")["mean"].squeeze(), table["mean(X)"])
    assert "k" in proppa("moments births.proppa --equations")[1]


def test_a_nuts_fit_feeds_a_forecast_and_labels_stay_text(proppa):
    Path("runs.csv").write_text("series,time,X\n=1+1,2,7\nb,1,2\n")
    status, printed, _ = proppa("infer births.proppa --data runs.csv --method exact --seed 1 -o fit.nc")
    assert status == 0
    assert all(word in printed for word in ("r_hat", "ess", "0 divergences"))
    table = pd.read_csv(
        io.StringIO(proppa("forecast births.proppa fit.nc --until 4 --points 3 --paths 20")[1])
    )
    assert (table.query("time == 2").groupby("series")["X"].min() >= pd.Series({"'=1+1": 7, "b": 2})).all()


def test_a_fit_stored_in_format_1_opens_whole(proppa):
    stored = ROOT / "tests" / "stored" / "fit-1.nc"
    fit = xr.load_datatree(stored)
    assert fit.attrs["format_version"] == 1
    assert set(fit.children) == {"posterior", "sample_stats", "log_likelihood", "observed_data"}
    assert pj.summary(fit).loc["k", "mean"] == pytest.approx(fit["posterior"]["k"].mean().item())
    table = pd.read_csv(io.StringIO(proppa(f"forecast births.proppa {stored} --until 2 --points 2")[1]))
    assert table["X"].tolist() == [0, 7] * 40
