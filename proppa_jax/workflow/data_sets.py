"""A table split into data sets by a column. Each is read by itself, so its faults stay its own."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from proppa_jax.errors import ProppaError, ProppaWarning
from proppa_jax.formats.binding import bind
from proppa_jax.formats.cells import Cells
from proppa_jax.formats.tables import Data, Layout, Source, arrange, require_column, unarranged
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations


@dataclass(frozen=True)
class DataSet:
    label: str
    tables: Data | None = None
    observations: tuple[Observations, ...] = ()  # the time series, then the snapshots
    fault: str = ""  # why it cannot be used
    notices: tuple[str, ...] = ()


def split(
    network: Network, sources: Sequence[tuple[Source, Layout]], by: str
) -> tuple[np.ndarray, list[DataSet]]:
    """The values of the column in order of first appearance, and the data set of each."""
    parts: dict[str, list[tuple[Cells, np.ndarray, Layout]]] = {}
    values: dict[str, Any] = {}
    for cells, layout in unarranged(sources):
        if cells.frame.empty:
            raise ProppaError(f"{cells.source} has no rows of data. It needs a row for each time or cell.")
        column = require_column(cells, by, "by")
        name = cells.names[column]
        # A column that separates the data sets may set a constant as well: a dose, say.
        is_constant = layout.renamed.get(name, name) in (*network.constants, *network.derived)
        groups = _groups(cells, column, is_constant)
        if layout.is_time(name):
            raise ProppaError(f"{cells.source}: '{name}' is both the time and by=. Pick another column.")
        if layout.series is not None:
            others = (each for each in layout.series if require_column(cells, each, "series") != column)
            layout = replace(layout, series=tuple(others))
        if not is_constant:
            cells = cells.without(column)
        for value, rows in groups:
            values.setdefault(str(value), value)
            parts.setdefault(str(value), []).append((cells, rows, layout))
    is_text = any(isinstance(value, str) for value in values.values())
    labels = np.array(list(values if is_text else values.values()))
    return labels, [_read(network, label, own) for label, own in parts.items()]


@contextmanager
def collected_notices() -> Iterator[list[str]]:
    """Notices go to the list, once the block has ended, and other warnings to the user."""
    notices: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ProppaWarning)
        yield notices
    for each in caught:
        if issubclass(each.category, ProppaWarning):
            notices.append(str(each.message))
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


def _groups(cells: Cells, column: int, is_constant: bool) -> list[tuple[Any, np.ndarray]]:
    """Each label with its rows. It is text, unless it is a constant's value or a DataFrame's number."""
    codes, written = pd.factorize(cells.text(column))
    labels: list[Any] = [" ".join(label.split()) for label in written]
    is_blank = np.array([not label for label in labels])
    cells.refuse(is_blank[codes], column, "names no data set. Repeat the label on each of its rows.")
    held = pd.Series(
        cells.numbers(column) if is_constant else np.asarray(cells.frame[column])
    ).infer_objects()
    if held.dtype.kind in "iuf":
        cells.refuse(held.isna().to_numpy(), column, "names no data set. Give it a number.")
        codes, numbers = pd.factorize(held)
        labels = [int(x) if x % 1 == 0 and abs(x) < 2**53 else x for x in numbers.tolist()]
    merged, distinct = pd.factorize(np.array(labels, object))
    order = np.argsort(merged[codes], kind="stable")
    return list(zip(distinct, np.split(order, np.cumsum(np.bincount(merged[codes]))[:-1]), strict=True))


def _read(network: Network, label: str, parts: Sequence[tuple[Cells, np.ndarray, Layout]]) -> DataSet:
    try:
        with collected_notices() as notices:
            tables = Data(tuple(arrange(cells.part(rows), layout) for cells, rows, layout in parts))
            observations = tuple(bind(network, kind) for kind in tables.kinds)
    except ProppaError as error:
        return DataSet(label, fault=str(error))
    return DataSet(label, tables, observations, notices=tuple(notices))
