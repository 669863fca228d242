"""The arguments and options that commands share."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from proppa_jax.errors import ProppaError

if TYPE_CHECKING:
    from proppa_jax.api.model import Model

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A .proppa, .biopepa or SBML file.")]
FitFile = Annotated[Path, Argument(metavar="FIT", help="What `proppa infer -o` wrote.")]
Output = Annotated[Path | None, Option("-o", "--out", help="A .nc (NetCDF) or .csv file.")]
Seed = Annotated[int | None, Option(help="By default a fresh one, which is reported.")]
Until = Annotated[float, Option(help="The last output time.")]
Points = Annotated[int, Option(min=1, help="How many evenly spaced output times, from 0.")]
Values = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Set a number. May be repeated.")
]
MoleculesPerUnit = Annotated[
    float | None, Option(metavar="N", help="How many molecules an SBML file's unit of substance holds.")
]
PathsFromDraws = Annotated[int | None, Option(min=1, help="By default, one for each draw.")]
MaxEvents = Annotated[int | None, Option(help="A path that needs more events fails.")]
Checkpoint = Annotated[
    Path | None, Option(metavar="DIR", help="Save the run's state in this folder, and resume from it.")
]
Executor = Annotated[str | None, Option(help="What runs the paths: auto, vector, fused or xla.")]
Distributed = Annotated[
    bool, Option("--distributed", help="Share the work among the processes of a Slurm or MPI job.")
]
DataFiles = Annotated[
    list[Path] | None, Option("--data", help="In place of the observe lines. May be repeated.")
]
TimeColumn = Annotated[str | None, Option("--time", help="The data's column of times.")]
SeriesColumns = Annotated[list[str] | None, Option("--series", help="A column that separates runs.")]
Renamings = Annotated[
    list[str] | None, Option("--column", metavar="HEADER=NAME", help="The model's name for a data column.")
]
Snapshots = Annotated[bool | None, Option(help="Whether each row of --data is a cell of its own.")]


def pairs(option: str, entries: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries or []:
        name, equals, value = (part.strip() for part in entry.rpartition("="))
        if not (name and equals and value):
            raise ProppaError(f"{option} takes two parts joined by '='; found '{entry}'.")
        if found.setdefault(name, value) != value:
            raise ProppaError(f"{option} gives '{name}' twice, as {found[name]} and as {value}.")
    return found


def values(entries: list[str] | None) -> dict[str, float]:
    numbers = {}
    for name, text in pairs("--set", entries).items():
        try:
            numbers[name] = float(text)
        except ValueError:
            raise ProppaError(f"--set needs a number for '{name}'; found '{text}'.") from None
    return numbers


def grid(until: float, points: int) -> list[float]:
    if not 0 <= until < math.inf:
        raise ProppaError(f"--until must be a finite time, 0 or later; found {until:g}.")
    return [until * index / (points - 1) for index in range(points - 1)] + [until]


def threshold(text: str | None) -> float | str | None:
    try:
        return text if text in (None, "auto") else float(str(text))
    except ValueError:
        raise ProppaError(f"--eps takes a number, or auto; found {text!r}.") from None


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that the API's defaults stand for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def layout(
    time: str | None, series: list[str] | None, columns: list[str] | None, snapshots: bool | None
) -> dict[str, Any]:
    return given(time=time, series=series or None, columns=pairs("--column", columns), snapshots=snapshots)


def fit_inputs(path: Path, model: "Model", data: list[Path] | None) -> list[Path]:
    """The files that a fit's output must not replace."""
    return [path, *(data or []), *model.settings.data, *model.settings.snapshots]
