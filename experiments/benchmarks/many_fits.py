"""Fits a second from `infer_many`, on one CPU core and on everything that the machine has."""

import shutil
import sys

from harness import command_line, in_child, print_table

# With a GPU: the size of the job, and of the sample of it that one core is timed on. Then the size without.
SIZES = {"lna": (1000, 100, 8), "genes": (5000, 200, 6)}


def main() -> None:
    options, rows, has_gpu = command_line(__doc__), [], shutil.which("nvidia-smi")
    for job in [job for job in SIZES if job in (options.only or SIZES)]:
        whole, sample, small = SIZES[job]
        core, everything = (
            in_child(sys.executable, "ours/many.py", {"job": job, "n_fits": n_fits}, n_cores)
            for n_fits, n_cores in ((sample if has_gpu else small, 1), (whole if has_gpu else small, 0))
        )
        # What one core would take for as many fits, with its compilation counted once.
        on_one_core = core["compiling"] + everything["n_fits"] / core["rate"]
        for device, run, speed_up in (
            ("one core", core, 1.0),
            (everything["device"], everything, on_one_core / everything["seconds"]),
        ):
            rows.append(
                {
                    "Job": f"`{job}`",
                    "Device": device,
                    "Fits": run["n_fits"],
                    "Not ok": run["n_not_ok"],
                    "Median ESS": run["ess"],
                    "Seconds": run["seconds"],
                    "Of which compiling": run["compiling"],
                    "Fits a second after that": run["rate"],
                    "Speed-up of the whole job": speed_up,
                }
            )
    print_table(rows)


if __name__ == "__main__":
    main()
