"""Agreement with libRoadRunner on the BioModels files, and on SBML features that the test suites lack.

The ODE columns give the largest difference as a share of that species' peak: on the file itself, and with
libRoadRunner on the file that `convert` writes. The SSA column gives the largest difference of means, in
standard errors.
"""

import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.harness import command_line, in_child, print_table

import proppa_jax as pj

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.sbml_files import write_sbml

N_ODE_TIMES, N_SSA_TIMES, N_PATHS = 51, 5, 300
# The last time for the rate equations, and for exact paths where amounts are counts.
BIOMODELS = {
    10: (4000, None),
    12: (500, 20),
    26: (1000, None),
    35: (100, 4),
    91: (100, 0.2),
    105: (20_000, 1000),
    188: (20_000, 8000),
    189: (20_000, 8000),
    462: (1e8, 1e6),
}
# The events of 188 and 189, the only ones that meet exact paths here.
IRRADIATION = [(3600, "IR", 25), (3660, "IR", 0)]
_A, _B = {"initialConcentration": 3}, {"initialConcentration": 1}
FEATURES: dict[str, dict[str, Any]] = {
    "growing compartment": {
        "species": {"A": _A, "B": _B, "T": _B},
        "reactions": {"r": ("2 A <-> B", "cell * (A^2 - B / 2)")},
        "rules": {"cell": "2 + time / 3", "T": "A + 2 * B"},
    },
    "rate rules": {
        "species": {"A": _A, "B": _B},
        "reactions": {"r": ("A -> ", "cell * A * p^2")},
        "parameters": {"p": 0.5},
        "rates": {"p": "cos(time) - p / 4", "B": "A - B"},
        "size": 2,
    },
    "timed events": {
        "species": {"A": _A, "B": _B},
        "reactions": {"r": ("A -> B", "cell * k * A")},
        "parameters": {"k": 0.4, "T": 2.1, "start": None},
        "assignments": {"start": "A * k"},
        "events": {
            "dose": ("time >= T", {"A": "A + start", "k": "k / 2"}),
            "dilute": ("time > 4", {"cell": "5"}),
            "early": ("time >= 5.1", {"B": "A"}, {"delay": "1"}),
            "late": ("time >= 6.5 && time < 7", {"A": "B"}, {"delay": "T / 2", "early": False}),
            "first": ("time >= 0", {"B": "2"}, {"initial": False}),
        },
        "size": 2,
    },
    "conditional events": {
        "species": {"A": _A, "B": _B},
        "reactions": {"r": ("A -> B", "piecewise(A, A > 2, A^2 / 2, A <= 2)")},
        "parameters": {"next": 1.3},
        "events": {
            "repeat": ("time >= next", {"A": "A + 2", "next": "next + 2"}),
            "spill": ("B > 4", {"B": "B / 3"}),
        },
    },
    "Level 2 stoichiometries": {
        "species": {"A": _A, "B": _B, "C": 0},
        "reactions": {"r": ("A -> n B + 0.5 C", "k * A", {"k": 0.3})},
        "parameters": {"k": 9, "n": 2},
        "level": 2,
    },
    "MathML": {
        "species": {"A": 3, "B": 1},
        "reactions": {
            "r": ("A -> B", "f(A, time) * sech(B / 5)"),
            "s": (" -> A", "piecewise(root(3, B), time < 3.1, log(2, 1 + B), time < 6.1, r / 2)"),
        },
        "functions": {"f": "lambda(x, t, arcsinh(x) * (1 + rem(t, 4) / 4))"},
    },
}


def ask_peer(python: str, job: dict[str, Any]) -> dict[str, np.ndarray]:
    # The harness forks, which is not safe in a process where JAX has started its threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        answer = pool.submit(in_child, python, "peers/roadrunner_amounts.py", job).result()
    return {key: np.array(value) for key, value in answer.items()}


def compare(path: Path, until: float, jump_until: float | None, python: str, scratch: Path) -> dict[str, Any]:
    model = pj.load(path)

    def peer(file: Path, end: float, n_times: int, n_paths: int = 0) -> dict[str, np.ndarray]:
        job = {
            "path": str(file),
            "species": model.species,
            "until": end,
            "n_times": n_times,
            "n_paths": n_paths,
            "pulses": IRRADIATION if model.network.events else [],
        }
        return ask_peer(python, job)

    ours = pj.simulate(model, np.linspace(0, until, N_ODE_TIMES), method="ode")["counts"].values[0]
    pj.convert(model, scratch / "converted.xml")
    row: dict[str, Any] = {"Model": path.stem}
    for title, file in (("ODE", path), ("ODE, converted", scratch / "converted.xml")):
        theirs = peer(file, until, N_ODE_TIMES)["mean"]
        row[title] = f"{(np.abs(ours - theirs) / np.maximum(np.abs(theirs).max(axis=0), 1e-9)).max():.0e}"
    if jump_until is None:
        return row | {"SSA": "", "Means compared": ""}
    times = np.linspace(0, jump_until, N_SSA_TIMES)
    paths = pj.simulate(model, times, n_paths=N_PATHS, seed=1)["counts"].values
    exact = peer(path, jump_until, N_SSA_TIMES, N_PATHS)
    error = np.sqrt((paths.var(axis=0, ddof=1) + exact["variance"]) / N_PATHS)
    scores = np.abs(paths.mean(axis=0) - exact["mean"]) / np.maximum(error, 1e-9)
    return row | {"SSA": f"{scores.max():.1f}", "Means compared": int((error > 0).sum())}


def main() -> None:
    arguments = command_line(__doc__)
    warnings.filterwarnings("ignore", ".*(states no unit|SBML has no such rule)")
    with tempfile.TemporaryDirectory() as folder:
        scratch, files = Path(folder), arguments.shared.resolve() / "data" / "biomodels"
        cases = {str(number): (files / f"BIOMD{number:010}.xml", *ends) for number, ends in BIOMODELS.items()}
        cases |= {
            name: (write_sbml(scratch / f"{name}.xml", **parts), 10, None) for name, parts in FEATURES.items()
        }
        print_table([compare(*cases[name], arguments.peers, scratch) for name in arguments.only or cases])


if __name__ == "__main__":
    main()
