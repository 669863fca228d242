"""The fits of a batch as labelled arrays, as a table, and in files."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from proppa_jax.errors import ProppaError
from proppa_jax.formats import results as files
from proppa_jax.formats.starts import set_apart
from proppa_jax.formats.trees import storable
from proppa_jax.inference.posterior import summary_columns
from proppa_jax.network.network import Network
from proppa_jax.workflow.data_sets import DataSet

OK, DOUBTFUL, FAILED, BAD_DATA = "ok", "doubtful", "failed", "bad data"
# What NUTS keeps of each draw.
STATISTICS = ("diverging", "lp", "n_steps")

_DRAWS = ("chain", "draw")
_TAKEN = (*_DRAWS, "parameter", "status", "reason", "notices", "set_by_data", "divergences", *STATISTICS)
_COLUMNS = ("mean", "sd", "ess", "r_hat")
_SUMMARISED_AT_ONCE = 256


@storable
@dataclass(frozen=True)
class Fit:
    status: str
    reason: str = ""
    points: np.ndarray | None = None  # (chain, draw, parameter)
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)  # each (chain, draw)
    notices: tuple[str, ...] = ()


def check_axis(network: Network, by: Any) -> str:
    if not isinstance(by, str) or not by.strip():
        raise ProppaError(f"by= is the name of the column that separates the data sets; found {by!r}.")
    if (name := by.strip()) in (*_TAKEN, *_COLUMNS, *network.priors, *network.columns) or "/" in name:
        raise ProppaError(f"The result cannot have an axis called '{name}'. Rename that column of the data.")
    return name


def groups(
    network: Network,
    labels: xr.DataArray,
    data_sets: Sequence[DataSet],
    fits: Sequence[Fit],
    shape: tuple[int, int],
) -> dict[str, xr.Dataset]:
    """`shape` is that of a fit's (chain, draw), should none have draws."""
    shapes = [fit.points.shape[:2] for fit in fits if fit.points is not None] or [shape]
    shape, [by] = tuple(np.max(shapes, axis=0)), labels.dims
    coords: dict[Any, Any] = {
        by: labels,
        **{name: np.arange(size) for name, size in zip(_DRAWS, shape, strict=True)},
    }

    def per_draw(arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
        return xr.Dataset({name: ((by, *_DRAWS), values) for name, values in arrays.items()}, coords)

    points = _stacked([fit.points for fit in fits], (*shape, len(network.priors)))
    draws = dict(zip(network.priors, np.moveaxis(points, -1, 0), strict=True))
    names = dict.fromkeys(name for fit in fits for name in fit.statistics)
    derived = {name: values for name, values in _derived(network, draws, data_sets).items() if name != by}
    verdicts = {
        "status": [fit.status for fit in fits],
        "reason": [fit.reason for fit in fits],
        "notices": [
            " ".join((*each.notices, *fit.notices)) for each, fit in zip(data_sets, fits, strict=True)
        ],
        "set_by_data": [" ".join(sorted(_set_by_data(network, each))) for each in data_sets],
    }
    return {
        "posterior": per_draw(draws | derived),
        "sample_stats": per_draw(
            {name: _stacked([fit.statistics.get(name) for fit in fits], shape) for name in names}
        ),
        "fits": xr.Dataset(
            {name: (by, np.array(texts, object)) for name, texts in verdicts.items()}, {by: labels}
        ),
    }


def tally(fits: Sequence[Fit]) -> str:
    counts = Counter(fit.status for fit in fits)
    listed = ", ".join(
        f"{counts[each]:,} {each}" for each in (OK, DOUBTFUL, FAILED, BAD_DATA) if counts[each]
    )
    return f"{len(fits):,} data set{'s' * (len(fits) != 1)}: {listed}."


def table(result: Any) -> pd.DataFrame:
    """A row for each fit and parameter."""
    draws, verdicts, statistics = (
        files.group_of(result, name) for name in ("posterior", "fits", "sample_stats")
    )
    assert draws is not None
    assert verdicts is not None
    [by], names = verdicts["status"].dims, list(draws.data_vars)
    values = np.stack([draws[name].transpose(*_DRAWS, by).values for name in names], axis=-1)
    # A run of ABC that met its budget may have fewer draws than the others.
    lengths = (~np.isnan(values).all(axis=(0, 3))).sum(axis=0)
    lengths[lengths == 0] = len(values[0])
    columns: dict[str, np.ndarray] = {}
    for length in np.unique(lengths):
        fits = np.flatnonzero(lengths == length)
        for part in np.array_split(fits, len(fits) // _SUMMARISED_AT_ONCE + 1):
            for name, column in summary_columns(values[:, :length, part]).items():
                columns.setdefault(name, np.empty(values.shape[2:]))[part] = column
    own = {name: verdicts[name].values for name in ("status", "reason")}
    if statistics is not None and "diverging" in statistics:
        own = {"divergences": statistics["diverging"].sum(_DRAWS).values, **own}
    return pd.DataFrame(
        {name: column.ravel() for name, column in columns.items()}
        | {name: column.repeat(len(names)) for name, column in own.items()},
        pd.MultiIndex.from_product([verdicts[by].values, names], names=[by, "parameter"]),
    )


def write(result: xr.DataTree, path: Path | None) -> None:
    """The whole result as NetCDF, or else its table as CSV. With no path, that is printed."""
    if path is not None and path.suffix.lower() != ".csv":
        files.write_fit(result, path)
        return
    rows = table(result).rename(index=files.as_text, level=0)
    rows["reason"] = rows["reason"].map(files.as_text)
    if path is None:
        rows.to_csv(sys.stdout)
    else:
        files.atomically(path, rows.to_csv)


def _set_by_data(network: Network, data_set: DataSet) -> set[str]:
    used = (
        {**dict(zip(network.species, x.starts.T, strict=True)), **x.constants} for x in data_set.observations
    )
    return {name for values in used for name in set_apart(network, values)}


def _stacked(arrays: Sequence[np.ndarray | None], shape: tuple[int, ...]) -> np.ndarray:
    """What is absent is NaN, or zero among counts and flags."""
    dtype = next((array.dtype for array in arrays if array is not None), np.dtype(float))
    stacked = np.full((len(arrays), *shape), np.nan if dtype.kind == "f" else 0, dtype)
    for row, array in zip(stacked, arrays, strict=True):
        if array is not None:
            row[tuple(map(slice, array.shape))] = array
    return stacked


def _derived(
    network: Network, draws: Mapping[str, np.ndarray], data_sets: Sequence[DataSet]
) -> dict[str, np.ndarray]:
    """Under each data set's own constants. A number that differs between a fit's series is NaN there."""
    names = [name for name in network.derived if network.sources(name) & network.priors.keys()]
    derived = {name: np.full(next(iter(draws.values())).shape, np.nan) for name in names}
    for place, data_set in enumerate(data_sets if names else ()):
        own, kinds = {name: values[place] for name, values in draws.items()}, data_set.observations
        with np.errstate(all="ignore"):
            usual, constants = network.resolve(own, np), {}
            for name in {name for kind in kinds for name in kind.constants}:
                values = np.unique(
                    np.concatenate([np.ravel(kind.constants.get(name, usual[name])) for kind in kinds])
                )
                constants[name] = values[0] if len(values) == 1 else np.nan
            numbers = network.resolve(own | constants, np) if constants else usual
        has_draws = ~np.isnan(next(iter(own.values())))
        for name in names:
            derived[name][place] = np.where(has_draws, numbers[name], np.nan)
    return {name: values for name, values in derived.items() if not np.isnan(values).all()}
