"""Tables as data: rows sorted into series and by time, before any model gives the columns a meaning."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from proppa_jax.errors import ProppaError, notify, suggestion
from proppa_jax.formats.cells import Cells, file_cells, frame_cells

_SUMMARY_LABELS = ("total", "totals", "grand total", "sum", "mean", "average")


@dataclass(frozen=True)
class Layout:
    """What a user says about the columns, in the table's own names."""

    time: str | None = None
    series: tuple[str, ...] | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)
    snapshots: bool = False

    def is_time(self, name: str) -> bool:
        if self.time is not None:
            return name.casefold() == self.time.casefold()
        return name.casefold() in ("t", "time") and name not in self.renamed


@dataclass(frozen=True, eq=False)
class Table:
    """The rows of one file or DataFrame, in order of series and then of time."""

    cells: Cells
    time_column: int | None  # snapshots may have none, and are then at time 0
    time_is_guessed: bool
    series_columns: tuple[int, ...]
    renamed: Mapping[int, str]
    labels: tuple[str, ...]  # (series,)
    series: np.ndarray  # (row,), an index into the labels
    times: np.ndarray  # (row,)
    origin: tuple[Cells, Layout]  # as it was given
    snapshots: bool = False  # whether each row is a cell of its own

    @property
    def other_columns(self) -> list[int]:
        taken = (self.time_column, *self.series_columns)
        return [column for column in range(len(self.cells.names)) if column not in taken]

    def name(self, column: int) -> str:
        return self.renamed.get(column, self.cells.names[column])

    def outline(self) -> str:
        n_rows = len(self.times)
        size = f"{n_rows} cells" if self.snapshots else f"{len(self.labels)} series, {n_rows} rows"
        span = "at time 0"
        if self.time_column is not None:
            span = f"{self.cells.names[self.time_column]} from {self.times.min():g} to {self.times.max():g}"
        return f"{self.cells.source}: {size}, {span}; columns {', '.join(map(self.name, self.other_columns))}"


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Independent series and snapshots, which any model with matching names can use."""

    tables: tuple[Table, ...]

    @property
    def kinds(self) -> tuple["Data", ...]:
        """The time series, then the snapshots, leaving out a kind that is absent."""
        split = (tuple(table for table in self.tables if table.snapshots == kind) for kind in (False, True))
        return tuple(Data(tables) for tables in split if tables)

    @property
    def labels(self) -> tuple[str, ...]:
        """A distinct name for each series."""
        labels = [
            f"{Path(table.cells.source).name}: {label}"
            if table.series_columns and len(self.tables) > 1
            else label
            for table in self.tables
            for label in table.labels
        ]
        uses = Counter(labels)
        return tuple(
            f"{label} ({position})" if uses[label] > 1 else label for position, label in enumerate(labels, 1)
        )

    def __repr__(self) -> str:
        lines = [f"  {table.outline()}" for table in self.tables[:10]]
        if len(self.tables) > len(lines):
            lines.append(f"  and {len(self.tables) - len(lines)} more tables")
        sizes = (
            f"{sum(len(table.times) for table in kind.tables)} cells"
            if kind.tables[0].snapshots
            else f"{len(kind.labels)} series"
            for kind in self.kinds
        )
        return "\n".join([f"Data with {' and '.join(sizes)}", *lines])


Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Data


def read_tables(sources: Source | Sequence[Source], layout: Layout | None = None) -> Data:
    """Read each path and DataFrame. Data that were read before pass through."""
    return read_each(with_layout(sources, layout))


def with_layout(
    sources: Source | Sequence[Source], layout: Layout | None = None
) -> list[tuple[Source, Layout]]:
    listed = sources if isinstance(sources, list | tuple) else [sources]
    return [(source, layout or Layout()) for source in listed]


def read_each(listed: Sequence[tuple[Source, Layout]]) -> Data:
    """As `read_tables`, with a layout for each source."""
    return Data(tuple(each if isinstance(each, Table) else arrange(*each) for each in _opened(listed)))


def unarranged(listed: Sequence[tuple[Source, Layout]]) -> list[tuple[Cells, Layout]]:
    """Each table's rows in the order in which they were given, before any is checked."""
    return [each.origin if isinstance(each, Table) else each for each in _opened(listed)]


def _opened(listed: Sequence[tuple[Source, Layout]]) -> list[Table | tuple[Cells, Layout]]:
    if not listed:
        raise ProppaError(
            "There are no data. Give a file or a DataFrame, or add observe(FILE); or snapshots(FILE); "
            "to the model."
        )
    tables: list[Table | tuple[Cells, Layout]] = []
    for position, (source, layout) in enumerate(listed, 1):
        if isinstance(source, pd.DataFrame):
            name = f"DataFrame {position}" if len(listed) > 1 else "DataFrame"
            tables.append((frame_cells(source, name), layout))
        elif isinstance(source, str | os.PathLike):
            tables.append((file_cells(Path(source), layout.is_time, layout.snapshots), layout))
        elif not isinstance(source, Data):
            raise ProppaError(
                f"Data must be a path, a pandas DataFrame or a list of them; found {type(source).__name__}."
            )
        elif layout != Layout():
            raise ProppaError("These data are read already. Give the options with the file or the DataFrame.")
        else:
            tables += source.tables
    sheets = [each.cells if isinstance(each, Table) else each[0] for each in tables]
    for old in dict.fromkeys(old for _, layout in listed for old in layout.renamed):
        if all(_find(cells, old) is None for cells in sheets):
            names = (name for cells in sheets for name in cells.names)
            raise ProppaError(f"columns= renames '{old}', which the data lack. {suggestion(old, names)}")
    return tables


def arrange(cells: Cells, layout: Layout) -> Table:
    if cells.frame.empty:
        raise ProppaError(f"{cells.source} has no rows of data. It needs a header and a row for each time.")
    if layout.time is None:
        time_column = _guess_time_column(cells, layout)
    else:
        time_column = require_column(cells, layout.time, "time")
    times = _times(cells, time_column)

    if layout.series is not None:
        series_columns = tuple(require_column(cells, name, "series") for name in layout.series)
    else:
        found = _find(cells, "series")
        series_columns = () if found is None else (found,)
    if time_column is not None and time_column in series_columns:
        raise ProppaError(
            f"{cells.source}: '{cells.names[time_column]}' is both time= and series=. Pick one."
        )
    if layout.snapshots:
        _refuse_summary_rows(cells)
    labels, series = _split_series(cells, () if layout.snapshots else series_columns)

    order = np.lexsort((times, series))
    renamed = {_find(cells, old): new for old, new in layout.renamed.items()}
    return Table(
        cells=replace(cells, frame=cells.frame.take(order).copy()),
        time_column=time_column,
        time_is_guessed=layout.time is None and not (cells.original and time_column == 0),
        series_columns=series_columns,
        renamed={column: new for column, new in renamed.items() if column is not None},
        labels=labels,
        series=series[order],
        times=times[order],
        origin=(cells, layout),
        snapshots=layout.snapshots,
    )


def _times(cells: Cells, column: int | None) -> np.ndarray:
    if column is None:
        return np.zeros(len(cells.frame))
    times = cells.numbers(column)
    cells.refuse(np.isnan(times), column, "is not a time. Give the row its time, or remove the row.")
    cells.refuse(times < 0, column, "is before time 0, where the process starts. Shift the times.")
    return times


def _refuse_summary_rows(cells: Cells) -> None:
    """With no time to give it away, a row of totals would pass for one more cell."""
    for column in range(len(cells.names)):
        if cells.frame[column].dtype.kind not in "biuf":
            _refuse_summaries(cells, column, *pd.factorize(cells.text(column)))


def _find(cells: Cells, name: str) -> int | None:
    """The column with this name, or else the one that differs from it only in case."""
    for fold in (str, str.casefold):
        found = [column for column, other in enumerate(cells.names) if fold(other) == fold(name)]
        if len(found) > 1:
            raise ProppaError(f"{cells.source}: {len(found)} columns are called '{name}'. Keep only one.")
        if found:
            return found[0]
    return None


def require_column(cells: Cells, name: str, option: str) -> int:
    column = _find(cells, name)
    if column is None:
        raise ProppaError(
            f"{cells.source} has no column '{name}' for {option}=. {suggestion(name, cells.names)}"
        )
    return column


def _guess_time_column(cells: Cells, layout: Layout) -> int | None:
    found = [column for column, name in enumerate(cells.names) if layout.is_time(name)]
    if not cells.has_header or (cells.original and 0 in found):
        return 0
    # A capital T is as often a species, so any other candidate beats it.
    if cells.original or len(found) > 1:
        found = [column for column in found if cells.names[column] != "T"]
    if len(found) == 1:
        return found[0]
    if layout.snapshots and not found:
        return None
    if cells.original and not found:
        notify(f"{cells.source}: the first column, '{cells.names[0]}', is taken as the time.")
        return 0
    raise ProppaError(
        f"{cells.source} has {'several time columns' if found else 'no time column'} among "
        f"{', '.join(map(repr, cells.names[:12]))}. Call one column 'time', "
        "or name it with read_data(..., time=NAME)."
    )


def _split_series(cells: Cells, columns: tuple[int, ...]) -> tuple[tuple[str, ...], np.ndarray]:
    """The labels, sorted so that the order of the rows is immaterial, and the series of each row."""
    series = np.zeros(len(cells.frame), dtype=np.int64)
    if not columns:
        return (Path(cells.source).name,), series
    texts = [_series_labels(cells, column) for column in columns]
    for text in texts:
        labels = sorted(pd.unique(text), key=_natural_order)
        combined = series * len(labels) + pd.Index(labels, dtype=object).get_indexer(text)
        _, first_rows, series = np.unique(combined, return_index=True, return_inverse=True)
    return tuple(map(", ".join, zip(*(text[first_rows] for text in texts), strict=True))), series


def _series_labels(cells: Cells, column: int) -> np.ndarray:
    codes, written = pd.factorize(cells.text(column))
    # Labels that look alike are one series, whatever kind of space they hold.
    labels = np.array([" ".join(label.split()) for label in written], dtype=object)
    cells.refuse((labels == "")[codes], column, "names no series. Repeat the label on each of its rows.")
    _refuse_summaries(cells, column, codes, labels)
    return labels[codes]


def _refuse_summaries(cells: Cells, column: int, codes: np.ndarray, labels: np.ndarray) -> None:
    is_summary = np.array([label.casefold() in _SUMMARY_LABELS for label in labels]) & (
        np.bincount(codes) == 1
    )
    cells.refuse(is_summary[codes], column, "marks a summary of other rows. Remove the row, or relabel it.")


def _natural_order(label: str) -> tuple[str, str]:
    """Puts 'run 2' before 'run 10'."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label
