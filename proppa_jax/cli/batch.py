"""`proppa batch`: one model fitted to many data sets."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import proppa_jax as pj
from proppa_jax.cli import options as opt
from proppa_jax.cli.console import FAILED, reporting, resumable, say


@reporting()
def batch(
    model: opt.ModelFile,
    by: Annotated[str, Option(metavar="COLUMN", help="The column whose values separate the data sets.")],
    data: opt.DataFiles = None,
    method: Annotated[str | None, Option(help="In place of the infer line.")] = None,
    samples: Annotated[int | None, Option(min=1, help="How many draws for each fit.")] = None,
    seed: opt.Seed = None,
    out: opt.Output = None,
    checkpoint: opt.Checkpoint = None,
    distributed: opt.Distributed = False,
    time: opt.TimeColumn = None,
    series: opt.SeriesColumns = None,
    columns: opt.Renamings = None,
    snapshots: opt.Snapshots = None,
) -> None:
    """Fit a model to each of many data sets. With no -o, the summary is printed as CSV."""
    from proppa_jax.api.data import declared_sources
    from proppa_jax.api.many import fit_many
    from proppa_jax.cli import cluster, output

    cluster.join(distributed)
    loaded = pj.load(model)
    output.prepare(out, opt.fit_inputs(model, loaded, data))
    layout = opt.layout(time, series, columns, snapshots)
    sources = declared_sources(loaded, data, **layout)
    with resumable(checkpoint):
        fits = fit_many(loaded, sources, by, method, samples, seed, True, {}, checkpoint)
        cluster.first_process_only(_report)(fits, out)


def _report(fits: Any, out: Path | None) -> None:
    from proppa_jax.workflow import results

    results.write(fits, out)
    destination = f" Written to {out}." if out else ""
    say(f"{fits.attrs['method']}, seed {fits.attrs['seed']}. {fits.attrs['report']}{destination}")
    if not fits.attrs["target_met"]:
        sys.exit(FAILED)
