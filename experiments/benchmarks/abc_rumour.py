"""ABC on the original's rumour file beside pyABC, and memory against the budget."""

import sys

from harness import command_line, in_child, print_table


def main() -> None:
    options = command_line(__doc__)
    folder = options.shared / "data" / "proppa-original"

    def ours(**settings: object) -> dict[str, float]:
        return in_child(
            sys.executable, "ours/abc.py", {"path": str(folder / "rumour.proppa"), "options": settings}
        )

    job = {"observations": str(folder / "obs_rumour"), "eps": 6, "n_samples": 1000}
    runs = {"pyABC": in_child(options.peers, "peers/pyabc_rumour.py", job)}
    runs |= {f"`{method}`": ours(method=method) for method in ("abc-smc", "abc-rejection")}
    runs["`abc-mcmc`"] = ours(method="abc-mcmc", n_samples=40_000)
    rates = {name: run["n_simulations"] / run["seconds"] for name, run in runs.items()}
    print_table(
        [
            {
                "Sampler": name,
                "Simulations": f"{run['n_simulations']:,}",
                "Seconds": run["seconds"],
                "First call, s": run.get("first", ""),
                "Simulations a second": rates[name],
                "Speed-up": rates[name] / rates["pyABC"],
                "Mean `k_s`": run["k_s"],
                "Mean `k_r`": run["k_r"],
            }
            for name, run in runs.items()
        ]
    )
    # Too few paths pass this threshold, so each run spends its whole budget.
    runs = {n: ours(method="abc-rejection", eps=0, max_simulations=n) for n in (10**6, 10**7, 5 * 10**7)}
    print_table([{"Budget": f"{n:,}", "Peak memory, MB": run["megabytes"]} for n, run in runs.items()])


if __name__ == "__main__":
    main()
