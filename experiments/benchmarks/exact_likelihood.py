"""The exact likelihood of the Eyam plague, and its gradient, beside SciPy's `expm_multiply`."""

import sys

from harness import command_line, in_child, print_table

RAGGETT = {"alpha": 3.39, "beta": 0.0212}
SPACES = {"between": "the states between two rows", "whole": "every state"}


def main() -> None:
    options = command_line(__doc__)
    job = {"path": str(options.shared / "data" / "observations" / "eyam_plague_1666.csv"), **RAGGETT}
    ours = in_child(sys.executable, "ours/exact.py", job)
    rows = []
    for space in options.only or SPACES:
        peer = in_child(sys.executable, "peers/scipy_eyam.py", {**job, "space": space})
        rows.append(
            {
                "SciPy on": SPACES[space],
                "SciPy, ms": 1e3 * peer["seconds"],
                "Ours, ms": 1e3 * ours["seconds"],
                "Speed-up": peer["seconds"] / ours["seconds"],
                "Difference": abs(ours["value"] - peer["value"]),
            }
        )
    print_table(rows)
    print_table(
        [
            {
                "Log-likelihood": f"{ours['value']:.5f}",
                "Gradient, ms": 1e3 * ours["gradient_seconds"],
                "Gradient over value": ours["gradient_seconds"] / ours["seconds"],
                "Set-up, s": ours["set_up"],
                "Compiling the value, s": ours["compile"],
                "Compiling the gradient, s": ours["gradient_compile"],
            }
        ]
    )


if __name__ == "__main__":
    main()
