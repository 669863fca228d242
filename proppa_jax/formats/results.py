"""Fits in memory and on disk. This module alone knows how ArviZ's versions differ."""

import os
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from proppa_jax.errors import ProppaError

FORMAT_VERSION = 1
EXTENSIONS = (".nc", ".csv")


def fit_tree(groups: Mapping[str, xr.Dataset], attrs: Mapping[str, Any]) -> xr.DataTree:
    """The attributes stand on the root and on the posterior, since ArviZ's tools keep one or the other."""
    attrs = {**attrs, "inference_library": "proppa_jax", "format_version": FORMAT_VERSION}
    posterior = groups["posterior"].assign_attrs(attrs)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups, "posterior": posterior})


def as_arviz(tree: xr.DataTree) -> Any:
    """The installed ArviZ's own container: the tree itself from version 1, and `InferenceData` before."""
    if not version("arviz").startswith("0."):
        return tree
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # it announces version 1 on import
        import arviz

    container: Any = arviz.InferenceData
    return container(attrs=tree.attrs, **{name: node.to_dataset() for name, node in tree.children.items()})


def group_of(fit: Any, name: str) -> xr.Dataset | None:
    """A group of either container, if there is one."""
    group = getattr(fit, name, None)
    return group.to_dataset() if isinstance(group, xr.DataTree) else group


def read_draws(path: Path) -> Any:
    """A fit that was written as NetCDF, or the columns of a CSV file of draws."""
    try:
        if path.suffix.lower() == ".csv":
            table = pd.read_csv(path)
            return {name.strip(): column.to_numpy() for name, column in table.items()}
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            return tree.load()
    except (OSError, ValueError) as error:
        reason = "there is no such file" if not path.exists() else "it is not a fit in NetCDF or CSV"
        raise ProppaError(f"Cannot read {path}: {reason}.") from error


def check_destination(path: Path, extensions: tuple[str, ...] | None = EXTENSIONS) -> None:
    """Refuse, before any work is done, a file that could not be written."""
    if extensions and path.suffix.lower() not in extensions:
        raise ProppaError(
            f"The output goes by its extension, {' or '.join(extensions)}; found '{path.name}'."
        )
    if path.is_dir():
        raise ProppaError(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ProppaError(f"Cannot write {path}: its folder is missing or read-only.")


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(os.path.exists(file) and path.samefile(file) for file in inputs):
        raise ProppaError(f"The output would overwrite the input {path}. Choose another name.")


def write_fit(tree: xr.DataTree, path: Path) -> None:
    _write(tree, path, lambda: tree["posterior"].to_dataset().to_dataframe())


def write_dataset(result: xr.Dataset, path: Path, as_table: Callable[[xr.Dataset], pd.DataFrame]) -> None:
    _write(result.assign_attrs(format_version=FORMAT_VERSION), path, lambda: as_table(result))


def write_original(tree: xr.DataTree, names: list[str], path: Path) -> None:
    """The original tool's output: a row for each draw, a column for each parameter, and no header."""
    draws = np.stack([np.ravel(tree["posterior"][name]) for name in names], axis=1)
    atomically(path, lambda temporary: np.savetxt(temporary, draws))


def paths_table(paths: xr.Dataset) -> pd.DataFrame:
    """A row for each path and time. Noise on a species' own column is headed `observed(X)`."""
    if "series" in paths.dims:
        tables = {as_text(label): paths_table(paths.sel(series=label)) for label in paths["series"].values}
        return pd.concat(tables, names=["series"])
    n_paths, n_times = paths.sizes["path"], paths.sizes["time"]
    columns = {name: paths["counts"].sel(species=name).values.ravel() for name in paths["species"].values}
    for name in paths["column"].values:
        values = paths["observed"].sel(column=name).values.ravel()
        if name not in columns or not np.array_equal(values, columns[name], equal_nan=True):
            columns[f"observed({name})" if name in columns else name] = values
    for name in paths["parameter"].values:
        values = np.repeat(paths["params"].sel(parameter=name).values, n_times)
        columns[f"param({name})" if name in columns else name] = values
    table = pd.DataFrame({name: _whole_if_possible(values) for name, values in columns.items()})
    for place, (name, values) in enumerate(
        {
            "path": np.repeat(np.arange(n_paths), n_times),
            "time": np.tile(paths["time"].values, n_paths),
            "status": np.repeat(paths["status"].values, n_times),
        }.items()
    ):
        table.insert(place, f"{name}()" if name in table else name, values)
    return table.set_index(list(table.columns[:2]))


def moments_table(moments: xr.Dataset) -> pd.DataFrame:
    """A row for each time: `mean(X)` for each species, then `var(X)`, then `cov(X Y)` for each pair."""
    names, covariance = moments["species"].values, moments["covariance"].values
    columns = {f"mean({name})": moments["mean"].values[:, i] for i, name in enumerate(names)}
    columns |= {f"var({name})": covariance[:, i, i] for i, name in enumerate(names)}
    pairs = zip(*np.triu_indices(len(names), 1), strict=True)
    columns |= {f"cov({names[i]} {names[j]})": covariance[:, i, j] for i, j in pairs}
    return pd.DataFrame(columns, moments["time"].to_index())


def as_text(label: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = label.startswith(("=", "+", "-", "@")) and np.isnan(pd.to_numeric(label, errors="coerce"))
    return f"'{label}" if is_formula else str(label)


def _whole_if_possible(values: np.ndarray) -> Any:
    present = values[~np.isnan(values)]
    return (
        pd.array(values, "Int64")
        if ((np.abs(present) < 2**53) & (np.floor(present) == present)).all()
        else values
    )


def _write(result: xr.Dataset | xr.DataTree, path: Path, table: Callable[[], pd.DataFrame]) -> None:
    if path.suffix.lower() == ".csv":
        atomically(path, lambda temporary: table().to_csv(temporary))
    else:
        atomically(path, lambda temporary: result.to_netcdf(temporary, engine="h5netcdf"))


def atomically(path: Path, write: Callable[[Path], Any]) -> None:
    """A reader sees the old file or the new one, never half of it, even after a power cut."""
    if path.exists() and not path.is_file():
        write(path)  # a device or a pipe, which a rename would destroy
        return
    path = path.resolve()  # a link stays a link
    temporary = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.part")
    try:
        write(temporary)
        _sync(temporary, os.O_RDWR)
        with suppress(OSError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
        with suppress(OSError):  # not every system can sync a folder
            _sync(path.parent, os.O_RDONLY)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
