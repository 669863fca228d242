"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import proppa_jax as pj
from proppa_jax.cli import options as opt
from proppa_jax.cli.batch import batch
from proppa_jax.cli.console import reporting, resumable, say

ORIGINAL_FORM = "MODEL"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(pj.__version__)
        raise typer.Exit


@app.callback()
def proppa(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Probabilistic programming for stochastic reaction networks.

    The exit status is 0 for success, 2 for bad input, and 1 for a run that failed or missed its target.
    """


@app.command("check")
@reporting()
def check(model: opt.ModelFile) -> None:
    """Show a model as it is understood, and check its data."""
    from proppa_jax.cli.describe import describe

    print(describe(pj.load(model)))


@app.command("simulate")
@reporting()
def simulate(
    model: opt.ModelFile,
    until: opt.Until,
    points: opt.Points = 101,
    paths: Annotated[int, Option(min=1, help="How many paths.")] = 1,
    values: opt.Values = None,
    method: Annotated[str, Option(help="ssa, tau-leap, cle, hybrid or ode.")] = "ssa",
    seed: opt.Seed = None,
    out: opt.Output = None,
    max_events: opt.MaxEvents = None,
    precision: Annotated[str, Option(help="double or single.")] = "double",
    uncertainty: Annotated[str, Option(help="once a path, or imprecise: after every jump.")] = "once",
    executor: opt.Executor = None,
    distributed: opt.Distributed = False,
) -> None:
    """Simulate paths. With no -o, they are printed as CSV."""
    from proppa_jax.cli import cluster, output

    cluster.join(distributed)
    output.prepare(out, [model])
    chosen = opt.given(
        method=method, max_events=max_events, precision=precision, uncertainty=uncertainty, executor=executor
    )
    times, params = opt.grid(until, points), opt.values(values)
    output.paths(pj.simulate(pj.load(model), times, params=params, n_paths=paths, seed=seed, **chosen), out)


@app.command("infer")
@reporting()
def infer(
    model: opt.ModelFile,
    data: opt.DataFiles = None,
    method: Annotated[str | None, Option(help="In place of the infer line.")] = None,
    samples: Annotated[int | None, Option(min=1, help="How many draws.")] = None,
    seed: opt.Seed = None,
    out: opt.Output = None,
    time: opt.TimeColumn = None,
    series: opt.SeriesColumns = None,
    columns: opt.Renamings = None,
    snapshots: opt.Snapshots = None,
    eps: Annotated[str | None, Option(help="ABC's threshold, or auto.")] = None,
    max_simulations: Annotated[float | None, Option(metavar="N", help="ABC's budget.")] = None,
    simulator: Annotated[str | None, Option(help="What ABC runs: ssa, tau-leap, cle or hybrid.")] = None,
    max_events: opt.MaxEvents = None,
    checkpoint: opt.Checkpoint = None,
    executor: opt.Executor = None,
    distributed: opt.Distributed = False,
) -> None:
    """Draw from the posterior, and print its summary."""
    from proppa_jax.api.data import declared_data
    from proppa_jax.api.infer import fit
    from proppa_jax.cli import cluster, output

    cluster.join(distributed)
    loaded = pj.load(model)
    output.prepare(out, opt.fit_inputs(model, loaded, data))
    layout = opt.layout(time, series, columns, snapshots)
    tables = declared_data(loaded, data, **layout)
    chosen = opt.given(
        eps=opt.threshold(eps),
        max_simulations=max_simulations,
        simulator=simulator,
        max_events=max_events,
        executor=executor,
    )
    with resumable(checkpoint):
        fitted = fit(loaded, tables, method, samples, seed, True, chosen, checkpoint)
        output.posterior(fitted, out, list(loaded.priors))


app.command("batch")(batch)


@app.command("predict")
@reporting()
def predict(
    model: opt.ModelFile,
    fit: opt.FitFile,
    until: opt.Until,
    points: opt.Points = 101,
    paths: opt.PathsFromDraws = None,
    values: opt.Values = None,
    method: Annotated[str | None, Option(help="ssa, tau-leap, cle, hybrid or ode.")] = None,
    seed: opt.Seed = None,
    out: opt.Output = None,
    max_events: opt.MaxEvents = None,
    executor: opt.Executor = None,
    distributed: opt.Distributed = False,
) -> None:
    """Simulate a path from time 0 for each draw of a fit."""
    from proppa_jax.cli import cluster, output
    from proppa_jax.formats.results import read_draws

    cluster.join(distributed)
    output.prepare(out, [model, fit])
    chosen = opt.given(
        params=opt.values(values),
        n_paths=paths,
        method=method,
        seed=seed,
        max_events=max_events,
        executor=executor,
    )
    output.paths(pj.predict(pj.load(model), read_draws(fit), opt.grid(until, points), **chosen), out)


@app.command("forecast")
@reporting()
def forecast(
    model: opt.ModelFile,
    fit: opt.FitFile,
    until: opt.Until,
    points: opt.Points = 101,
    paths: opt.PathsFromDraws = None,
    data: opt.DataFiles = None,
    method: Annotated[
        str | None, Option(help="The likelihood that reads the data. By default, the fit's.")
    ] = None,
    seed: opt.Seed = None,
    out: opt.Output = None,
    max_events: opt.MaxEvents = None,
) -> None:
    """Draw hidden states given the data, and paths onward from the last row."""
    from proppa_jax.cli import output
    from proppa_jax.formats.results import read_draws

    loaded = pj.load(model)
    output.prepare(out, [model, fit, *(data or []), *loaded.settings.data])
    chosen = opt.given(data=data or None, method=method, n_paths=paths, seed=seed, max_events=max_events)
    output.paths(pj.forecast(loaded, read_draws(fit), opt.grid(until, points), **chosen), out)


@app.command("moments")
@reporting()
def moments(
    model: opt.ModelFile,
    until: Annotated[float | None, Option(help="The last output time.")] = None,
    points: opt.Points = 101,
    values: opt.Values = None,
    method: Annotated[str, Option(help="ode, lna, normal, lognormal or exact.")] = "lna",
    equations: Annotated[bool, Option("--equations", help="Print the equations, and solve nothing.")] = False,
    out: opt.Output = None,
) -> None:
    """Solve for means and covariances. With no -o, they are printed as CSV."""
    from proppa_jax.cli import output

    if equations:
        print(pj.equations(pj.load(model), method))
        return
    if until is None:
        raise pj.ProppaError("Give the last output time with --until, or ask for --equations.")
    output.prepare(out, [model])
    output.moments(
        pj.moments(pj.load(model), opt.grid(until, points), params=opt.values(values), method=method), out
    )


@app.command("convert")
@reporting()
def convert(
    model: opt.ModelFile,
    destination: Annotated[
        Path | None, Argument(metavar="OUT", help="A .xml, .sbml or .proppa file.")
    ] = None,
    out: Annotated[Path | None, Option("-o", "--out", help="The same as OUT.")] = None,
    molecules_per_unit: opt.MoleculesPerUnit = None,
) -> None:
    """Write a model as SBML, or an SBML file as model text."""
    outputs = [path for path in (destination, out) if path is not None]
    if len(outputs) != 1:
        raise pj.ProppaError(
            "Name the output once: proppa convert MODEL OUT, or proppa convert MODEL -o OUT."
        )
    pj.convert(model, outputs[0], molecules_per_unit=molecules_per_unit)
    say(f"Written to {outputs[0]}.")


@app.command(ORIGINAL_FORM, options_metavar="[infer] [-o FILE] [--seed N]")
@reporting()
def original_form(
    model: opt.ModelFile,
    action: Annotated[str, Argument(hidden=True)] = "infer",
    out: Annotated[Path | None, Option("-o", "--out", help="By default, MODEL_out.")] = None,
    seed: opt.Seed = None,
) -> None:
    """Infer as the original ProPPA does, into MODEL_out."""
    from proppa_jax.api.infer import fit
    from proppa_jax.cli import output

    if action != "infer":
        raise pj.ProppaError(f"Only 'infer' may follow the model; found '{action}'. See proppa --help.")
    loaded, out = pj.load(model), out or Path(f"{model}_out")
    output.prepare(out, [model, *loaded.settings.data, *loaded.settings.snapshots], any_extension=True)
    output.posterior(fit(loaded, None, None, None, seed, True, {}), out, list(loaded.priors))
