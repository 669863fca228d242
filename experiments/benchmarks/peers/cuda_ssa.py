"""Compile and run direct_method.cu for one network."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import sympy
from harness import moments
from sympy.codegen.rewriting import create_expand_pow_optimization


def header(
    laws: list[str],
    changes: list[list[int]],
    initial: dict[str, int],
    until: float,
    n_times: int,
    n_paths: int,
) -> str:
    counts = {sympy.Symbol(f"x{place}"): sympy.Symbol(f"x[{place}]") for place in range(len(initial))}
    multiplied_out = create_expand_pow_optimization(4)
    in_c = (sympy.ccode(multiplied_out(sympy.S(law).xreplace(counts))) for law in laws)
    branches = (
        f"if (target <= sums[{j}]) {{ {' '.join(f'x[{i}] += {n};' for i, n in enumerate(row) if n)} }}"
        for j, row in enumerate(changes)
    )
    macros = {
        "N_SPECIES": len(initial),
        "N_REACTIONS": len(laws),
        "N_TIMES": n_times,
        "N_PATHS": f"{n_paths}L",
        "UNTIL": float(until),
        "INITIAL": f"{{{', '.join(map(str, initial.values()))}}}",
        "LAWS": f"{{{', '.join(in_c)}}}",
        "FIRE": " else ".join(branches),
    }
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def measure(**job: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.h").write_text(header(**job))
        source = Path(__file__).with_name("direct_method.cu")
        subprocess.run(["nvcc", "-O3", "-arch=native", "-I.", source, "-o", "paths"], cwd=folder, check=True)
        seconds = float(subprocess.check_output(["./paths", "middles"], cwd=folder))
        middles = np.fromfile(Path(folder, "middles")).reshape(job["n_paths"], -1)
    return {**moments(list(job["initial"]), middles), "seconds_per_path": seconds / job["n_paths"]}
