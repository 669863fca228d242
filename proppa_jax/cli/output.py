"""Results on standard output and in files."""

import sys
from collections.abc import Iterable
from pathlib import Path

import xarray as xr

from proppa_jax.api.summary import summary
from proppa_jax.cli.cluster import first_process_only
from proppa_jax.cli.console import FAILED, say
from proppa_jax.formats import results


def prepare(out: Path | None, inputs: Iterable[Path], any_extension: bool = False) -> None:
    if out is None:
        return
    results.check_destination(out, None if any_extension else results.EXTENSIONS)
    results.check_not_input(out, inputs)


@first_process_only
def paths(simulated: xr.Dataset, out: Path | None) -> None:
    if out is None:
        results.paths_table(simulated).to_csv(sys.stdout)
    else:
        results.write_dataset(simulated, out, results.paths_table)
    count, destination = simulated.sizes["path"], f", written to {out}" if out else ""
    say(f"{count:,} path{'s' * (count != 1)}, seed {simulated.attrs['seed']}{destination}.")
    if simulated["status"].any() or simulated["observed"].isnull().any():
        sys.exit(FAILED)


def moments(solved: xr.Dataset, out: Path | None) -> None:
    if out is None:
        results.moments_table(solved).to_csv(sys.stdout)
    else:
        results.write_dataset(solved, out, results.moments_table)
        say(f"Written to {out}.")
    if solved.attrs["failure"]:
        sys.exit(FAILED)


@first_process_only
def posterior(fit: xr.DataTree, out: Path | None, uncertain: list[str]) -> None:
    sizes = fit["posterior"].sizes
    print(f"{fit.attrs['method']}: {sizes['chain'] * sizes['draw']:,} draws, seed {fit.attrs['seed']}.")
    print(fit.attrs["report"], end="\n\n")
    formats = {"ess": "{:.0f}".format, "r_hat": "{:.3f}".format}
    print(summary(fit).to_string(float_format="{:.4g}".format, formatters=formats))
    if out is not None:
        if out.suffix.lower() in results.EXTENSIONS:
            results.write_fit(fit, out)
        else:
            results.write_original(fit, uncertain, out)
        say(f"Written to {out}.")
    if not fit.attrs["target_met"]:
        sys.exit(FAILED)
