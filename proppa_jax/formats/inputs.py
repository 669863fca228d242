"""The table of an input, from a file, from model text or from Python."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from proppa_jax.errors import ProppaError, notify, suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.cells import Cells, file_cells, frame_cells
from proppa_jax.formats.nodes import NUMBER
from proppa_jax.formats.parser import COMMENT
from proppa_jax.formats.source import Place
from proppa_jax.formats.tables import Layout

_KINDS = ("linear", "step")
_FORMS = "Give a file, as in linear(table.csv), or rows of 'time: value', as in linear(0: 1.5, 10: 3)."


def read_table(call: syntax.TableCall, name: str, folder: Path) -> syntax.Table:
    written = COMMENT.sub(" ", call.argument).strip().removesuffix(",")
    if not written or re.match(rf"{NUMBER}\s*([:,]|$)", written):
        rows = [re.fullmatch(rf"\s*({NUMBER})\s*:\s*({NUMBER})\s*", row) for row in written.split(",")]
        if not all(rows):
            raise call.place.error(f"Row {rows.index(None) + 1} is not two numbers around a colon. {_FORMS}")
        times, levels = ([float(row[part]) for row in rows if row] for part in (1, 2))
        return given_table(call.place, name, times, levels, call.function)
    return _table(call.place, name, folder / call.argument, call.function)


def given_table(place: Place, name: str, times: Any, levels: Any, kind: str) -> syntax.Table:
    try:
        frame = pd.DataFrame({"time": np.atleast_1d(times), "value": np.atleast_1d(levels)})
    except ValueError:
        raise place.error("An input needs a list of times and a list of as many values.") from None
    return _table(place, name, frame.set_axis(frame.index + 1), kind)


def _table(place: Place, name: str, source: Path | pd.DataFrame, kind: str) -> syntax.Table:
    if kind not in _KINDS:
        raise place.error(f"Unknown kind of input '{kind}'. {suggestion(kind, _KINDS)}")
    try:
        if isinstance(source, Path):
            cells = file_cells(source, Layout().is_time)
            columns = _columns(cells, name)
        else:
            cells, columns = frame_cells(source, f"The table of '{name}'"), (0, 1)
        times, levels = _rows(cells, *columns, is_linear=kind == "linear")
    except ProppaError as error:
        raise place.error(str(error)) from None
    return syntax.Table(place, tuple(times.tolist()), tuple(levels.tolist()), kind == "linear")


def _columns(cells: Cells, name: str) -> tuple[int, int]:
    """The positions of the times and of the values."""

    def called(*spellings: str, skipped: int | None) -> int | None:
        for fold in (str, str.casefold):
            for spelling in spellings:
                found = [i for i, it in enumerate(cells.names) if fold(it) == fold(spelling) and i != skipped]
                if len(found) > 1:
                    raise ProppaError(
                        f"{cells.source}: {len(found)} columns are called '{spelling}'. Keep one."
                    )
                if found:
                    return found[0]
        return None

    time = called("time", skipped=None)
    level = called(name, skipped=time)
    time = called("t", skipped=level) if time is None else time
    if len(cells.names) == 2:
        if not cells.has_header:
            return 0, 1
        if time is not None:
            return time, 1 - time
        if level is not None:
            return 1 - level, level
    if time is None or level is None:
        raise ProppaError(
            f"{cells.source} needs a column called 'time', and either one other or one called '{name}'. "
            f"It has {', '.join(map(repr, cells.names[:12]))}."
        )
    return time, level


def _rows(cells: Cells, time: int, level: int, is_linear: bool) -> tuple[np.ndarray, np.ndarray]:
    """Distinct times in order, and their values."""
    times, levels = cells.numbers(time), cells.numbers(level)
    timed, filled = ~np.isnan(times), ~np.isnan(levels)
    cells.refuse(filled & ~timed, time, "is not a time. Give the row its time, or remove the row.")
    blank = timed & ~filled
    if not is_linear:
        cells.refuse(blank, level, "could mean zero or no change. Write the value, or remove the row.")
    elif blank.any():
        notify(
            f"{cells.place(int(blank.argmax()))}: a row with no value in '{cells.names[level]}' is skipped, "
            f"so the input runs straight across it. The table has {blank.sum()} such."
        )
    distinct, first, slots = np.unique(times[filled], return_index=True, return_inverse=True)
    clashes = np.zeros(len(times), dtype=bool)
    clashes[filled] = levels[filled] != levels[filled][first][slots]
    cells.refuse(
        clashes, time, "repeats an earlier time with another value. Keep one; for jumps, use step(...)."
    )
    if len(distinct) < 2:
        raise ProppaError(
            f"{cells.source} needs values at two or more times, since its last time is where the input ends."
        )
    return distinct, levels[filled][first]
