"""Exact simulation beside rebop, in nanoseconds per event."""

import math
import statistics
import sys
from typing import Any

import numpy as np
import sympy
from harness import HERE, command_line, in_child, largest_difference, print_table
from sympy.functions.combinatorial.numbers import stirling

import proppa_jax as pj
from proppa_jax.network.expressions import evaluate, names_in, symbol
from proppa_jax.network.network import Network, Reaction

# The last time, the number of outputs, and the paths in an ensemble.
WORKLOADS = {
    "rumour": (5, 11, 1_000_000),
    "sir": (250, 51, 100_000),
    "lv": (30, 16, 20_000),
    "schlogl": (5, 11, 20_000),
    "toggle": (100, 21, 200_000),
    "vilar": (200, 201, 256),
}
# Models whose paths keep a steady pace, each with a time by which one has about 10^7 events.
LONG_PATHS = {"birth_death": 5_000, "toggle": 2_000_000, "vilar": 4_000}


def fixed_numbers(network: Network) -> dict[str, Any]:
    return network.resolve({}, np) | initial_counts(network, moving=False)


def numeric_law(network: Network, numbers: dict[str, Any], reaction: Reaction) -> sympy.Expr:
    law = network.expanded(reaction.law)
    return law.xreplace({symbol(name): sympy.Float(numbers[name]) for name in names_in(law) & numbers.keys()})


def rebop_reactions(network: Network, numbers: dict[str, Any], reaction: Reaction, split: bool) -> list[Any]:
    """Mass action where the law is a falling factorial or, if `split`, a sum of them. Otherwise text."""
    law = numeric_law(network, numbers, reaction)
    species = [name for name in network.species if symbol(name) in law.free_symbols]

    def entry(rate: Any, orders: dict[str, int]) -> list[Any]:
        after = {name: orders.get(name, 0) + reaction.change(name) for name in network.species}
        return [rate, *([name for name, n in side.items() for _ in range(n)] for side in (orders, after))]

    as_text = [entry(str(law).replace("**", "^"), dict(reaction.reactants))]
    if not species:
        return [entry(float(law), {})]
    if not law.is_polynomial():
        return as_text
    rates: dict[tuple[int, ...], float] = {}
    for powers, coefficient in sympy.Poly(law, *map(symbol, species)).terms():
        for orders in np.ndindex(*(power + 1 for power in powers)):
            rates[orders] = rates.get(orders, 0) + float(
                coefficient * math.prod(map(stirling, powers, orders))
            )
    rates = {orders: rate for orders, rate in rates.items() if abs(rate) > 1e-12 * max(rates.values())}
    if min(rates.values()) < 0 or (len(rates) > 1 and not split):
        return as_text
    return [entry(rate, dict(zip(species, orders, strict=True))) for orders, rate in rates.items()]


def mass_action(network: Network, split: bool) -> list[Any]:
    numbers = fixed_numbers(network)
    return [entry for each in network.reactions for entry in rebop_reactions(network, numbers, each, split)]


def initial_counts(network: Network, moving: bool = True) -> dict[str, int]:
    """Of the species that reactions change, or of the others, which rebop wants as numbers."""
    numbers, moves = network.resolve({}, np), network.stoichiometry.any(axis=0)
    names = np.array(network.species)[moves == moving].tolist()
    return {name: round(evaluate(network.initial[name], numbers, np)) for name in names}


def time_rebop(python: str, job: dict[str, Any]) -> dict[str, Any]:
    network = pj.load(job["path"]).network
    forms, initial = [mass_action(network, split) for split in (False, True)], initial_counts(network)
    sizes = {name: job[name] for name in ("until", "n_times", "n_paths")}
    return in_child(
        python,
        "peers/rebop_ssa.py",
        {"forms": forms[: 1 + (forms[0] != forms[1])], "initial": initial, **sizes},
    )


def main() -> None:
    options, rows = command_line(__doc__), []
    for name in [name for name in WORKLOADS if name in (options.only or WORKLOADS)]:
        job = dict(zip(("until", "n_times", "n_paths"), WORKLOADS[name], strict=True))
        job["path"] = str(options.shared / "workloads" / f"{name}.proppa")
        n_peer_paths = job["n_paths"] // 16
        peer = time_rebop(options.peers, {**job, "n_paths": n_peer_paths})
        one, two = (in_child(sys.executable, "ours/ssa.py", job, n_cores) for n_cores in (1, 2))
        assert largest_difference(one, peer) <= 4.5, f"{name} disagrees"
        rebop = 1e9 * peer["seconds_per_path"] / one["events_per_path"]
        rows.append(
            {
                "Model": name,
                "rebop": rebop,
                "`simulate`": one["simulate"],
                "Speed-up": rebop / one["simulate"],
                "`jit(vmap)`": one["vmap"],
                "Two cores, `simulate`": one["simulate"] / two["simulate"],
                "Two cores, `jit(vmap)`": one["vmap"] / two["vmap"],
                "Compiling, s": one["compile"],
            }
        )
    print_table(rows)
    print(f"Geometric mean speed-up: {statistics.geometric_mean(row['Speed-up'] for row in rows):.1f}\n")

    rows, folders = [], {**dict.fromkeys(WORKLOADS, options.shared / "workloads"), "birth_death": HERE}
    for name in [name for name in LONG_PATHS if name in (options.only or LONG_PATHS)]:
        job = {
            "path": str(folders[name] / f"{name}.proppa"),
            "until": LONG_PATHS[name],
            "n_times": 101,
            "n_paths": 1,
        }
        ours, peer = in_child(sys.executable, "ours/ssa.py", job), time_rebop(options.peers, job)
        rebop = 1e9 * peer["seconds_per_path"] / ours["events_per_path"]
        rows.append(
            {
                "One long path": name,
                "rebop": rebop,
                "`simulate`": ours["single"],
                "Speed-up": rebop / ours["single"],
            }
        )
    if rows:
        print_table(rows)


if __name__ == "__main__":
    main()
