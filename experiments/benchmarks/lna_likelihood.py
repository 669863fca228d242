"""The Lotka-Volterra LNA likelihood beside SciPy's `solve_ivp`, at equal accuracy, on one core."""

import sys

from harness import HERE, command_line, in_child, print_table

MODELS = HERE.parents[1] / "models"
# Birth, predation and death: the rates behind the data, and points around them.
POINTS = [[1.0, 0.005, 0.6], [0.9, 0.0045, 0.65], [1.1, 0.0055, 0.6], [1.05, 0.005, 0.7]]
N_CALLS, N_BATCH = 250, 10_000


def main() -> None:
    options = command_line(__doc__)
    job = {"data": str(MODELS / "data" / "lotka_volterra.csv"), "points": POINTS}
    sizes = {"model": str(MODELS / "lotka_volterra.proppa"), "n_calls": N_CALLS, "n_batch": N_BATCH}
    # By default JAX hands each call to another thread, which costs as much as this likelihood does.
    ours, direct = (
        in_child(sys.executable, "ours/lna.py", job | sizes | {"queued": q}) for q in (True, False)
    )
    peer = in_child(options.peers, "peers/scipy_lna.py", job | {"values": ours["values"]})
    value, gradient, fastest = ours["value"], ours["gradient"], peer["runs"][0]
    rows = [
        (f"SciPy, {run['method']} at {run['rtol']:.0e}", run["seconds"], run["error"], "")
        for run in peer["runs"]
    ]
    rows += [
        ("Value", value["seconds"], peer["our_error"], value["first"]),
        ("Value, without asynchronous dispatch", direct["value"]["seconds"], peer["our_error"], ""),
        (f"Value, in a batch of {N_BATCH:,}", ours["batch_seconds"] / N_BATCH, peer["our_error"], ""),
    ]
    print_table(
        [
            {
                "Likelihood": name,
                "Microseconds": seconds * 1e6,
                "Speed-up": fastest["seconds"] / seconds,
                "Largest error": error,
                "First call, s": first,
            }
            for name, seconds, error, first in rows
        ]
    )
    costs = {
        "Value and gradient, microseconds": gradient["seconds"] * 1e6,
        "Over the value's time": gradient["seconds"] / value["seconds"],
        "Without asynchronous dispatch": direct["gradient"]["seconds"] / direct["value"]["seconds"],
        "Target": 2 + 1.5 * len(POINTS[0]),
        "First call, s": gradient["first"],
        f"{N_BATCH:,} values, s": ours["batch_seconds"],
    }
    print_table([costs])


if __name__ == "__main__":
    main()
