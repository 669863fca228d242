"""Data checked against a network and laid out as the arrays that inference reads."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.cells import Cells
from proppa_jax.formats.column_names import match_columns
from proppa_jax.formats.starts import before_events, choose_starts, fixed_counts
from proppa_jax.formats.tables import Data, Source, Table, read_tables
from proppa_jax.network.expressions import names_in, symbol, tally_name
from proppa_jax.network.network import COUNT_FAMILIES, Network, Random
from proppa_jax.network.observations import Observations
from proppa_jax.network.printing import number_text

_MAX_PADDED_CELLS = 250_000_000


def bind(network: Network, data: Source | Sequence[Source]) -> Observations:
    """The observations of a network in `data`. Columns come in the order of `network.columns`."""
    data = read_tables(data)
    if len(data.kinds) > 1:
        raise ProppaError("These data mix time series and snapshots. Give one kind here.")
    matches = match_columns(network, data.tables)
    columns = tuple(name for name in network.columns if any(name in match for match in matches))
    network.require_inputs_until(max(table.times.max() for table in data.tables))
    return (_bind_cells if data.tables[0].snapshots else _bind_series)(network, data, matches, columns)


def _bind_series(
    network: Network, data: Data, matches: Sequence[Mapping[str, int]], columns: tuple[str, ...]
) -> Observations:
    tables = data.tables
    n_rows = np.concatenate([np.bincount(table.series) for table in tables])
    _check_size(n_rows, len(columns))
    n_series = len(n_rows)

    times = np.zeros((n_series, n_rows.max()))
    values = np.full((*times.shape, len(columns)), np.nan)
    given: dict[str, np.ndarray] = {}
    origins: list[tuple[Cells, int]] = []  # each series' first row
    for table, match in zip(tables, matches, strict=True):
        _check_repeated_times(network, table, match.keys() & set(columns))
        first_rows = np.flatnonzero(np.diff(table.series, prepend=-1))
        series, rows = len(origins) + table.series, np.arange(len(table.times)) - first_rows[table.series]
        times[series, rows] = table.times
        for name, column in match.items():
            if name in columns:
                values[series, rows, columns.index(name)] = _observed(network, table, name, column)
            else:
                setting = given.setdefault(name, np.full(n_series, np.nan))
                setting[series[first_rows]] = _constant(network, table, name, column, first_rows)
        origins += [(table.cells, row) for row in first_rows.tolist()]
    _check_filled(values, tables[0], columns)
    times = np.maximum.accumulate(times, axis=1)
    constants = _complete_constants(
        network, given, lambda series: f"Series '{data.labels[series]}'", "series"
    )

    def place(series: int) -> str:
        cells, row = origins[series]
        return cells.place(row)

    # A stationary start is random, so a row at time 0 is evidence like any other.
    settable = () if network.stationary or network.deterministic else network.species
    exact = [name for name in columns if name in settable and not _is_noisy(network, name)]
    in_values, in_species = list(map(columns.index, exact)), list(map(network.species.index, exact))
    seen = np.full((n_series, len(network.species)), np.nan)
    seen[:, in_species] = np.where(times[:, :1] == 0, values[:, 0, in_values], np.nan)
    fixed = fixed_counts(network, constants, n_series)
    starts = choose_starts(network, before_events(network, constants, seen, fixed, place), fixed, place)
    values[:, 0, in_values] = np.where(np.isnan(starts[:, in_species]), values[:, 0, in_values], np.nan)
    return Observations(columns, data.labels, n_rows, times, values, constants, starts)


def _bind_cells(
    network: Network, data: Data, matches: Sequence[Mapping[str, int]], columns: tuple[str, ...]
) -> Observations:
    """Snapshots. The cells that share their constants form a series, whichever table they come from."""
    times = np.concatenate([table.times for table in data.tables])
    edges = np.cumsum([0, *(len(table.times) for table in data.tables)])
    values = np.full((len(times), len(columns)), np.nan)
    given: dict[str, np.ndarray] = {}
    for table, match, first, end in zip(data.tables, matches, edges[:-1], edges[1:], strict=True):
        for name, column in match.items():
            if name in columns:
                values[first:end, columns.index(name)] = _observed(network, table, name, column)
            else:
                setting = given.setdefault(name, np.full(len(times), np.nan))
                setting[first:end] = _settings(network, table, name, column)
    _check_filled(values, data.tables[0], columns)

    def place(cell: int) -> str:
        table = np.searchsorted(edges, cell, side="right") - 1
        return f"{data.tables[table].cells.place(cell - edges[table])}: this cell"

    constants = _complete_constants(network, given, place, "cell")
    settings = np.column_stack([np.zeros(len(times)), *constants.values()])
    distinct, series, n_rows = np.unique(settings, axis=0, return_inverse=True, return_counts=True)
    _check_size(n_rows, len(columns))
    order, rows = np.lexsort((times, series.ravel())), np.arange(n_rows.max())
    cells = order[(np.cumsum(n_rows) - n_rows)[:, None] + np.minimum(rows, n_rows[:, None] - 1)]
    labels = (
        ", ".join(f"{name}={number_text(value)}" for name, value in zip(constants, row, strict=True))
        for row in distinct[:, 1:].tolist()
    )
    return Observations(
        columns=columns,
        labels=tuple(label or "cells" for label in labels),
        n_rows=n_rows,
        times=times[cells],
        values=np.where((rows < n_rows[:, None])[..., None], values[cells], np.nan),
        constants={name: setting[cells[:, 0]] for name, setting in constants.items()},
        starts=np.full((len(n_rows), len(network.species)), np.nan),
        snapshots=True,
    )


def _check_filled(values: np.ndarray, table: Table, columns: Sequence[str]) -> None:
    if np.isnan(values).all():
        raise ProppaError(f"{table.cells.source}: every cell of {', '.join(columns)} is empty. Fill some in.")


def _check_size(n_rows: np.ndarray, n_columns: int) -> None:
    n_cells = len(n_rows) * int(n_rows.max()) * n_columns
    if n_cells > _MAX_PADDED_CELLS:
        raise ProppaError(
            f"{len(n_rows)} series, each padded to the longest one's {n_rows.max()} rows, make {n_cells:,} "
            f"cells, and the limit is {_MAX_PADDED_CELLS:,}. Thin the longest series, or fit fewer at once."
        )


def _noise(network: Network, column: str) -> Random | None:
    return next((measure.noise for measure in network.measures if column in measure.columns), None)


def _is_noisy(network: Network, column: str) -> bool:
    return column in network.measured or network.obs_noise is not None


def _reads_count(network: Network, column: str) -> bool:
    noise = _noise(network, column)
    read = network.sources(*(names_in(*noise.arguments) if noise else [column]))
    return any(tally_name(reaction.name) in read for reaction in network.counted)


def _check_repeated_times(network: Network, table: Table, observed: Collection[str]) -> None:
    repeated = (np.diff(table.times, prepend=-1) == 0) & (np.diff(table.series, prepend=-1) == 0)
    if table.time_column is None or not repeated.any():
        return
    advice = (
        "If the rows are separate runs, label them in a series column, or use read_data(..., series=NAME). "
        "If each is a cell of its own, use snapshots(FILE); or read_data(..., snapshots=True)."
    )
    for name in sorted(observed):
        if _reads_count(network, name):
            reason = "counts the reactions since the row before"
        elif not _is_noisy(network, name):
            reason = "is observed without noise"
        else:
            continue
        table.cells.refuse(repeated, table.time_column, f"repeats a time, but '{name}' {reason}. {advice}")
    if not table.series_columns:
        place = table.cells.place(int(repeated.argmax()))
        notify(f"{place}: rows with one time are read as repeated measurements of one run. {advice}")


def _observed(network: Network, table: Table, name: str, column: int) -> np.ndarray:
    """A column's values, all of which its measure can produce."""
    values, noise = table.cells.numbers(column), _noise(network, name)
    if noise is None:
        return values

    def refuse(
        bad: np.ndarray, reason: str, advice: str = "Correct the cell, or change the measure."
    ) -> None:
        table.cells.refuse(bad, column, f"cannot come from a {noise.family} measure, {reason}. {advice}")

    if noise.family == "LogNormal":
        refuse(values <= 0, "which is always positive")
    if noise.family in COUNT_FAMILIES:
        refuse((values < 0) | (values % 1 > 0), "which gives whole numbers, zero or more")
        size = network.expanded(noise.arguments[0])
        if noise.family == "Binomial" and size.is_number:
            refuse(values > float(size), f"which gives at most {float(size):g}")
        if size.xreplace({symbol(tally_name(reaction.name)): 0 for reaction in network.counted}) == 0:
            refuse(
                (values > 0) & (table.times == 0),
                "which has nothing to count at time 0",
                "Give each row the time at which its interval ends.",
            )
    return values


def _settings(network: Network, table: Table, name: str, column: int) -> np.ndarray:
    """A column's values for a number that data may set."""
    where = f"{table.cells.source}: column '{table.cells.names[column]}'"
    if name in network.priors:
        raise ProppaError(
            f"{where} would set '{name}', which is uncertain. Remove or rename the column, "
            f"or make '{name}' a constant in the model."
        )
    if fixes := network.structural.get(name):
        raise ProppaError(f"{where} would set '{name}', which fixes {fixes}. Remove or rename the column.")
    return table.cells.numbers(column)


def _constant(network: Network, table: Table, name: str, column: int, first_rows: np.ndarray) -> np.ndarray:
    """The value that a column gives a number in each series, or NaN where it gives none."""
    values = _settings(network, table, name, column)
    filled = np.flatnonzero(~np.isnan(values))
    series, first_filled = np.unique(table.series[filled], return_index=True)
    per_series = np.full(len(first_rows), np.nan)
    per_series[series] = values[filled[first_filled]]
    table.cells.refuse(
        ~np.isnan(values) & (values != per_series[table.series]),
        column,
        f"differs from an earlier row, but '{name}' is constant within a series. "
        "Label separate runs in a series column, or rename this column.",
    )
    return per_series


def _complete_constants(
    network: Network, given: Mapping[str, np.ndarray], describe: Callable[[int], str], unit: str
) -> dict[str, np.ndarray]:
    """Give the model's value to each series or cell that sets none. A derived one follows the others."""
    constants: dict[str, np.ndarray] = {}
    for name in network.numbers:
        if name not in given or np.isnan(given[name]).all():
            continue
        default = network.resolve(constants, np).get(name, np.nan)
        constants[name] = np.where(np.isnan(given[name]), default, given[name])
        unset = np.isnan(constants[name])
        if unset.any():
            raise ProppaError(
                f"{describe(int(unset.argmax()))} does not set '{name}', and the model's own value is "
                f"uncertain. Give '{name}' for every {unit} or for none."
            )
    return constants
