"""Reading observations whose names or layout differ from a model's."""

from collections.abc import Mapping, Sequence

from proppa_jax.errors import ProppaError
from proppa_jax.formats.tables import Data, Layout, Source, read_tables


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
        snapshots: Whether each row is an independent cell. This is not supported yet.
    """
    if snapshots:
        raise ProppaError(
            "snapshots=True is not supported yet. Give each cell its own label in a series column."
        )
    if not isinstance(columns, Mapping | None):
        raise ProppaError(
            f"columns= maps the table's names to the model's, as in {{'aphids': 'N'}}; found {columns!r}."
        )
    if series is not None and not isinstance(series, list | tuple):
        series = [str(series)]
    layout = Layout(
        time=None if time is None else _as_name(time),
        series=None if series is None else tuple(map(_as_name, series)),
        renamed={_as_name(old): _as_name(new) for old, new in (columns or {}).items()},
    )
    return read_tables(table, layout)


def _as_name(label: object) -> str:
    """A DataFrame's labels need not be text, and a header's padding is no part of a name."""
    return str(label).strip()
