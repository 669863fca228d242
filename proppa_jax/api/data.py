"""Reading observations: a model's own, and those whose names or layout differ from a model's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from proppa_jax.api.model import Model
from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.binding import bind
from proppa_jax.formats.tables import Data, Layout, Source, read_each, read_tables, with_layout
from proppa_jax.network.observations import Observations


def read_data(
    table: Source | Sequence[Source],
    *,
    time: str | None = None,
    series: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    snapshots: bool = False,
) -> Data:
    """Read observations, to pass as `data` to any model.

    Args:
        table: A path, a DataFrame, or a list of them. Each holds one or more independent series.
        time: The column of times. By default it is the one called `t` or `time`, in any case.
        series: The column or columns whose values separate runs. By default, one called `series`.
        columns: The model's name for each column that the table calls something else.
        snapshots: Whether each row is an independent cell. With no time column, all are at time 0.
    """
    return read_tables(table, _layout(time, series, columns, snapshots))


def declared_data(model: Model, files: Sequence[Source] | None = None, **options: Any) -> Data:
    return read_each(declared_sources(model, files, **options))


def declared_sources(
    model: Model, files: Sequence[Source] | None = None, *, snapshots: bool | None = None, **options: Any
) -> list[tuple[Source, Layout]]:
    """The model's `observe` and `snapshots` files, or `files` in their place, with `read_data`'s options.

    Unless `snapshots` says which they are, `files` are snapshots if the model names only snapshots.
    """
    settings, layout = model.settings, _layout(**options, snapshots=bool(snapshots))
    if files:
        if snapshots is None and settings.snapshots and not settings.data:
            notify("The data are read as snapshots, like those that the model names.")
            layout = replace(layout, snapshots=True)
        return with_layout(files, layout)
    cells = replace(layout, snapshots=True, series=None if settings.data else layout.series)
    return with_layout(settings.data, layout) + with_layout(settings.snapshots, cells)


def observations_of(model: Model, data: Source | Sequence[Source] | None) -> tuple[Observations, ...]:
    """The time series, then the snapshots, leaving out a kind that is absent. None means the model's own."""
    tables = declared_data(model) if data is None else read_tables(data)
    return tuple(bind(model.network, kind) for kind in tables.kinds)


def _layout(time: Any = None, series: Any = None, columns: Any = None, snapshots: Any = False) -> Layout:
    if not isinstance(snapshots, bool | np.bool_):
        raise ProppaError(f"snapshots= is True or False; found {snapshots!r}. Give the table first.")
    if not isinstance(columns, Mapping | None):
        raise ProppaError(
            f"columns= maps the table's names to the model's, as in {{'aphids': 'N'}}; found {columns!r}."
        )
    if series is not None and not isinstance(series, list | tuple):
        series = [str(series)]
    return Layout(
        time=None if time is None else _as_name(time),
        series=None if series is None else tuple(map(_as_name, series)),
        renamed={_as_name(old): _as_name(new) for old, new in (columns or {}).items()},
        snapshots=bool(snapshots),
    )


def _as_name(label: object) -> str:
    """A DataFrame's labels need not be text, and a header's padding is no part of a name."""
    return str(label).strip()
