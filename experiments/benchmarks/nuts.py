"""Effective samples a second, for the parameter that mixes worst."""

import sys

from harness import HERE, command_line, in_child, print_table


def main() -> None:
    options, rows = command_line(__doc__), []
    original = options.shared / "data" / "proppa-original"
    cases = {
        "SIR": (original / "SIR.proppa", None, "exact"),
        "predPrey": (original / "predPrey.proppa", None, "ode"),
        "Eyam": (
            HERE / "eyam.proppa",
            str(options.shared / "data/observations/eyam_plague_1666.csv"),
            "exact",
        ),
        "Lotka-Volterra": (HERE.parents[1] / "models" / "lotka_volterra.proppa", None, "lna"),
    }
    for name in options.only or cases:
        path, data, method = cases[name]
        run = in_child(sys.executable, "ours/nuts.py", {"path": str(path), "data": data, "method": method})
        rows.append(
            {
                "Fit": name,
                "Method": f"`{method}`",
                "ESS": run["ess"],
                "Seconds": run["seconds"],
                "ESS a second": run["ess"] / run["seconds"],
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
