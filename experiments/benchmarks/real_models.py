"""Leaping, large networks and the hybrid method, beside their peers."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from exact_simulation import initial_counts, mass_action, time_rebop
from harness import command_line, in_child, largest_difference, print_table

import proppa_jax as pj

_PEER_SECONDS = 1.0
_MILLION = "beta = 1e-7; S[999000] <*> I[1000] <*> R[0]"


def generated(n_reactions: int) -> pj.Model:
    """Reversible conversions and exchanges among half as many species, with rates spread over two decades."""
    generator, names = np.random.default_rng(0), [f"X{place}" for place in range(n_reactions // 2)]
    reactions, rates = {}, {}
    for pair in range(n_reactions // 2):
        order = 1 + pair % 2
        sides = generator.choice(names, (2, order), replace=False)
        for name, (left, right) in {f"f{pair}": sides, f"b{pair}": sides[::-1]}.items():
            reactions[name] = (f"{' + '.join(left)} -> {' + '.join(right)}", " * ".join([f"k_{name}", *left]))
            rates[f"k_{name}"] = generator.lognormal() / 100 ** (order - 1)
    return pj.Model(reactions, dict.fromkeys(names, 100), rates)


def ours(job: dict[str, Any], method: str, n_paths: int, **options: Any) -> dict[str, Any]:
    return in_child(sys.executable, "ours/paths.py", {**job, "method": method, "n_paths": n_paths, **options})


def peer(python: str, job: dict[str, Any], name: str, **options: Any) -> dict[str, Any]:
    return in_child(
        python, "peers/sbml_simulators.py", {**job, "peer": name, "seconds": _PEER_SECONDS, **options}
    )


def leaping(options: argparse.Namespace, folder: Path) -> None:
    job = {"path": str(folder / "sir.xml"), "until": 250, "n_times": 51}
    model = pj.load(options.shared / "workloads/sir.proppa").extend(_MILLION)
    pj.convert(model, job["path"])
    network = {"reactions": mass_action(model.network, split=False), "initial": initial_counts(model.network)}
    exact = ours(job, "ssa", 1024, repeats=1)
    results = {
        "GillesPy2": peer(options.peers, job, "gillespy2", network=network),
        "COPASI, `tauleap`": peer(options.peers, job, "copasi", method="tauleap"),
        "COPASI, `adaptivesa`": peer(options.peers, job, "copasi", method="adaptivesa"),
    }
    fastest = min(result["seconds_per_path"] for result in results.values())
    results |= {f"`{method}`": ours(job, method, 4096) for method in ("tau-leap", "hybrid", "cle")}
    print_table(
        [
            {
                "Simulator": name,
                "Paths a second": 1 / result["seconds_per_path"],
                "Speed-up": fastest / result["seconds_per_path"],
                "Error in the mean of I, %": 100 * (result["mean"]["I"] / exact["mean"]["I"] - 1),
                "In its sd, %": 100 * (result["sd"]["I"] / exact["sd"]["I"] - 1),
            }
            for name, result in {**results, "`ssa`": exact}.items()
        ]
    )


def large(options: argparse.Namespace, folder: Path) -> None:
    jobs = {"BioModels 105": (options.shared / "data/biomodels/BIOMD0000000105.xml", 86_400, 256)}
    for size in (250, 1000):
        jobs[f"Generated, {size:,}"] = (folder / f"{size}.xml", 1, 64)
        pj.convert(generated(size), folder / f"{size}.xml")
    rows = []
    for name, (path, until, n_paths) in jobs.items():
        job = {"path": str(path), "until": until, "n_times": 11}
        own = ours(job, "ssa", n_paths)
        peers = {
            "rebop": time_rebop(options.peers, {**job, "n_paths": 4}),
            "bngsim": peer(options.peers, job, "bngsim"),
            "libRoadRunner": peer(options.peers, job, "roadrunner"),
            "COPASI": peer(options.peers, job, "copasi", method="stochastic"),
        }
        for label, result in peers.items():
            assert largest_difference(own, result) < 5, f"{label} disagrees on {name}"
        costs = {
            label: 1e9 * result["seconds_per_path"] / own["events_per_path"]
            for label, result in {**peers, "Ours": own}.items()
        }
        speed_up = min(costs[label] for label in peers) / costs["Ours"]
        rows.append({"Network": name, **costs, "Speed-up": speed_up, "Compiling, s": own["compile"]})
    print_table(rows)


def hybrid(options: argparse.Namespace, folder: Path) -> None:
    job = {"path": str(options.shared / "data/biomodels/BIOMD0000000091.xml"), "until": 2000, "n_times": 11}
    results = {"ssa": ours(job, "ssa", 16, repeats=1), "hybrid": ours(job, "hybrid", 256, repeats=1)}
    print_table(
        [
            {
                "Heat shock": f"`{method}`",
                "Steps a path": result["events_per_path"],
                "Seconds a path": result["seconds_per_path"],
                "Speed-up": results["ssa"]["seconds_per_path"] / result["seconds_per_path"],
                "Compiling, s": result["compile"],
            }
            for method, result in results.items()
        ]
    )
    short = (ours({**job, "until": 20}, method, 1024, repeats=1) for method in results)
    print(f"At time 10 the means differ by {largest_difference(*short):.1f} standard errors at most.\n")


def main() -> None:
    options = command_line(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        for case in (leaping, large, hybrid):
            if case.__name__ in (options.only or [case.__name__]):
                case(options, Path(folder))


if __name__ == "__main__":
    main()
