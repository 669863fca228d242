"""On a GPU: exact ensembles beside crn-jax and a plain CUDA kernel, and the rate of ABC."""

import sys
from typing import Any

from exact_simulation import WORKLOADS, fixed_numbers, initial_counts, numeric_law
from harness import HERE, command_line, in_child, largest_difference, print_table

import proppa_jax as pj
from proppa_jax.network.expressions import symbol

# Enough to fill a large card several times, with records of under 4 GB.
N_PATHS = {**dict.fromkeys(WORKLOADS, 1 << 20), "vilar": 1 << 17}
EXECUTORS = ("fused", "xla")


def peer_job(path: str) -> dict[str, Any]:
    network = pj.load(path).network
    initial, numbers = initial_counts(network), fixed_numbers(network)
    renamed = {symbol(name): symbol(f"x{place}") for place, name in enumerate(initial)}
    return {
        "laws": [str(numeric_law(network, numbers, each).xreplace(renamed)) for each in network.reactions],
        "changes": [[each.change(name) for name in initial] for each in network.reactions],
        "initial": initial,
    }


def main() -> None:
    options, rows = command_line(__doc__), []
    for name in [name for name in WORKLOADS if name in (options.only or WORKLOADS)]:
        path = str(options.shared / "workloads" / f"{name}.proppa")
        sizes = {"until": WORKLOADS[name][0], "n_times": WORKLOADS[name][1], "n_paths": N_PATHS[name]}
        ours = {
            executor: in_child(
                sys.executable, "ours/ssa.py", {"path": path, "executor": executor, **sizes}, 0
            )
            for executor in EXECUTORS
        }
        peers = {
            label: in_child(options.peers, f"peers/{script}.py", {**peer_job(path), **sizes}, 0)
            for label, script in {"crn-jax": "crn_jax_ssa", "CUDA": "cuda_ssa"}.items()
        }
        fused = ours["fused"]
        assert fused["executor"] == "fused"
        for label, result in {**peers, **ours}.items():
            assert largest_difference(fused, result) < 5, f"{label} disagrees on {name}"
        costs = {
            label: 1e12 * peer["seconds_per_path"] / fused["events_per_path"] for label, peer in peers.items()
        }
        rows.append(
            {
                "Picoseconds an event": name,
                **costs,
                **{f"`{executor}`": 1e3 * result["vmap"] for executor, result in ours.items()},
                "`fused`, `simulate`": 1e3 * fused["simulate"],
                **{f"Speed-up over {label}": cost / (1e3 * fused["vmap"]) for label, cost in costs.items()},
            }
        )
    print(fused["device"])
    print_table(rows)

    rows = []
    for executor in EXECUTORS:
        settings = {
            "method": "abc-rejection",
            "eps": 0,
            "max_simulations": 10**9 if executor == "fused" else 10**8,
        }
        job = {
            "path": str(HERE.parents[1] / "models/rumour.proppa"),
            "options": {**settings, "executor": executor},
        }
        run = in_child(sys.executable, "ours/abc.py", job, 0)
        rows.append(
            {"ABC on rumour": f"`{executor}`", "Simulations a second": run["n_simulations"] / run["seconds"]}
        )
    print_table(rows)


if __name__ == "__main__":
    main()
