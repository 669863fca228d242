"""Which of a network's names each column of a table stands for."""

import difflib
from collections.abc import Sequence

from proppa_jax.errors import ProppaError, notify, suggestion
from proppa_jax.formats.tables import Table
from proppa_jax.network.network import Network


def match_columns(network: Network, tables: Sequence[Table]) -> list[dict[str, int]]:
    """For each table, the column that holds each observed name or constant."""
    matches = [_match_table(network, table) for table in tables]
    recased, ignored = {}, {}
    for table, match in zip(tables, matches, strict=True):
        meanings = {column: name for name, column in match.items()}
        for column in table.other_columns:
            written = table.name(column)
            if column not in meanings:
                ignored[written] = _with_near_name(written, [*network.columns, *network.constants], match)
            elif table.cells.has_header and written != meanings[column]:
                recased[written] = f"'{written}' as '{meanings[column]}'"
        if table.time_column is None and set(table.other_columns) - meanings.keys():
            notify(
                f"{table.cells.source} has no column called 'time', so every cell is at time 0. "
                "If another holds the times, name it with read_data(..., time=NAME)."
            )
    if recased:
        notify(f"Reading data columns whose case differs from the model's: {', '.join(recased.values())}.")
    if ignored:
        notify(f"Ignoring data columns that the model does not name: {', '.join(ignored.values())}.")
    return matches


def _match_table(network: Network, table: Table) -> dict[str, int]:
    if not table.cells.has_header:
        return _match_headerless(network, table)
    _check_time_column(network, table)
    source, known = table.cells.source, dict.fromkeys((*network.columns, *network.numbers))
    # A column that separates the runs may set a constant as well: a dose, say.
    columns = table.other_columns + [
        column
        for column in table.series_columns
        if table.name(column) in (*network.constants, *network.derived)
    ]
    unclaimed = known.keys() - network.priors.keys() - set(map(table.name, columns))
    match: dict[str, int] = {}
    for column in columns:
        written = table.name(column)
        if written not in known and column in table.renamed:
            raise ProppaError(
                f"columns= names '{written}', which the model lacks. {suggestion(written, known)}"
            )
        if written in known:
            names = [written]
        else:
            names = sorted(name for name in unclaimed if name.casefold() == written.casefold())
        if len(names) > 1:
            raise ProppaError(f"{source}: column '{written}' could be {' or '.join(names)}. Match the case.")
        if names and match.setdefault(names[0], column) != column:
            raise ProppaError(
                f"{source}: columns '{table.cells.names[match[names[0]]]}' and '{table.cells.names[column]}' "
                f"both stand for '{names[0]}'. Keep one, and label separate runs in a series column."
            )
    if not match.keys() & set(network.columns):
        found = [
            _with_near_name(table.name(column), network.columns, match) for column in table.other_columns
        ]
        raise ProppaError(
            f"{source} has no column that the model observes; found {', '.join(found[:12]) or 'none'}. "
            f"The model has {', '.join(network.columns[:12])}. Give each its own column, "
            "or map the names with read_data(..., columns={OLD: NEW})."
        )
    return match


def _match_headerless(network: Network, table: Table) -> dict[str, int]:
    species = sorted(network.species)
    if len(table.other_columns) != len(species):
        raise ProppaError(
            f"{table.cells.source} has no header, so it must hold the time and all {len(species)} species "
            f"({', '.join(species[:12])}); found {len(table.other_columns)} columns after the time. "
            "Add a first line that names the columns."
        )
    return dict(zip(species, table.other_columns, strict=True))


def _check_time_column(network: Network, table: Table) -> None:
    if table.time_column is None:
        return
    name = table.cells.names[table.time_column]
    clashes = name in network.columns or (name in network.numbers and table.time_column > 0)
    if table.time_is_guessed and clashes and name != "time":
        raise ProppaError(
            f"{table.cells.source}: column '{name}' could be the time or the model's '{name}'. "
            "Call the time column 'time', or name it with read_data(..., time=NAME)."
            + " If there is none, add one that holds 0."
            * table.snapshots
        )


def _with_near_name(written: str, known: Sequence[str], taken: dict[str, int]) -> str:
    free = {name.casefold(): name for name in known if name not in taken}
    nearest = difflib.get_close_matches(written.casefold(), free, n=1)
    return f"'{written}' (did you mean '{free[nearest[0]]}'?)" if nearest else f"'{written}'"
