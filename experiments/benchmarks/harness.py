"""What the benchmarks share: pinned child processes, timing and tables."""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
REPEATS = 5


def command_line(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has peers.txt installed")
    parser.add_argument("--shared", type=Path, default=HERE.parents[2] / "shared", help="workloads and data")
    parser.add_argument("--only", nargs="*", help="the cases to run")
    return parser.parse_args()


def in_child(python: str, script: str, job: Mapping[str, Any], n_cores: int = 1) -> Any:
    """Run a script's `measure(**job)` in a process of its own, pinned before any thread pool starts.

    With `n_cores` at 0 it gets them all. Otherwise it is kept off any GPU.
    """
    cores = sorted(os.sched_getaffinity(0))[-n_cores:]
    module = script.removesuffix(".py").replace("/", ".")
    code = f"import json, sys, {module} as m; print(json.dumps(m.measure(**json.load(sys.stdin))))"
    child = subprocess.run(
        [python, "-c", code],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=HERE,
        env=os.environ | ({"JAX_PLATFORMS": "cpu"} if n_cores else {}),
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    return json.loads(child.stdout.splitlines()[-1])


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best_time(function: Callable[[], Any], repeats: int = REPEATS) -> float:
    return min(timed(function)[0] for _ in range(repeats))


def moments(names: Sequence[str], samples: Any) -> dict[str, Any]:
    """Of amounts with axes (path, species), by name."""
    table = np.array(samples, float)
    mean, sd = (dict(zip(names, column.tolist(), strict=True)) for column in (table.mean(0), table.std(0)))
    return {"mean": mean, "sd": sd, "n_paths": len(table)}


def largest_difference(ours: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Between two sets of `moments`, in standard errors. One path may always differ by a molecule."""
    scale = math.sqrt(1 / ours["n_paths"] + 1 / other["n_paths"])
    return max(
        abs(mean - other["mean"][name]) / (scale * max(ours["sd"][name], other["sd"][name]) + scale**2)
        for name, mean in ours["mean"].items()
        if name in other["mean"]
    )


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """In Markdown, as the manual has it."""

    def cell(value: Any) -> str:
        return (
            (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}")
            if isinstance(value, float)
            else str(value)
        )

    for line in (list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)):
        print("| " + " | ".join(line) + " |")
    print(flush=True)
