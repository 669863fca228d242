"""The cells of a data file or a DataFrame, each traceable to its line, as text or as numbers."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from proppa_jax.errors import ProppaError, notify

_SEPARATORS = ("\t", ";", ",", "|", " ")
_MAX_TITLE_LINES = 100
_COMMENT = "# "  # NumPy writes its header as a comment
_MISSING = {
    spelling
    for word in ("", "NA", "N/A", "#N/A", "<NA>", "NaN", "Null", "None")
    for spelling in (word, word.lower(), word.upper())
}
_NUMBER = r"[+-]?(\d+([.,]\d+|\.)?|\.\d+)([eE][+-]?\d+)?"
_DATE_OR_CLOCK = r"\d+[-/.]\w+[-/.]\d+|\d+:\d\d"


@dataclass(frozen=True, eq=False)
class Cells:
    """Columns are found by position, since their names may repeat or be absent."""

    source: str
    names: tuple[str, ...]
    frame: pd.DataFrame  # indexed by a file's line numbers, or by a DataFrame's own labels
    separator: str | None = None  # None for a DataFrame
    has_header: bool = True
    original: bool = False  # in the format of the original ProPPA, which puts the time first

    def place(self, row: int) -> str:
        return f"{self.source}, {'line' if self.separator else 'row'} {self.frame.index[row]}"

    def part(self, rows: np.ndarray) -> "Cells":
        """Some of the rows. The whole table still says how decimals are written."""
        part = replace(self, frame=self.frame.take(rows))
        vars(part)["_decimal_marks"] = self._decimal_marks
        return part

    def without(self, column: int) -> "Cells":
        names = self.names[:column] + self.names[column + 1 :]
        frame = self.frame.drop(columns=column).set_axis(range(len(names)), axis="columns")
        return replace(self, names=names, frame=frame)

    def refuse(self, bad: np.ndarray, column: int, problem: str) -> None:
        """Raise an error at the first bad cell of a column, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            found = self.text(column)[row]
            shown = repr(found[:60]) if found else "an empty cell"
            raise ProppaError(f"{self.place(row)}, column '{self.names[column]}': {shown} {problem}")

    def text(self, column: int) -> np.ndarray:
        cells = self.frame[column]
        if self.separator:
            written = cells.to_numpy()
        else:
            written = map(str, cells.to_numpy(dtype=object, na_value="", copy=True))
        return np.fromiter(map(str.strip, written), dtype=object, count=len(cells))

    def numbers(self, column: int) -> np.ndarray:
        """Finite numbers, and NaN where a cell is missing."""
        if self.frame[column].dtype.kind in "biuf":
            values = self.frame[column].to_numpy(dtype=float, na_value=np.nan)
        else:
            values = self._parse(column)
        self.refuse(np.isinf(values), column, "is not finite. Leave the cell empty if it is missing.")
        return values

    def _parse(self, column: int) -> np.ndarray:
        text = pd.Series(self.text(column), dtype=object)
        text = text.mask(text.isin(_MISSING), "nan")
        joined = "\n".join(text.to_numpy())
        for mark in ",.":
            if mark in joined and re.search(f"^{_grouped(mark)}$", joined, re.MULTILINE):
                self._refuse_thousands(text, column, mark)
        for typed, plain in ((",", "."), ("\N{MINUS SIGN}", "-")):
            if typed in joined:
                text = text.str.replace(typed, plain)
        try:
            return text.to_numpy().astype(float)
        except ValueError:
            bad = ((text != "nan") & pd.to_numeric(text, errors="coerce").isna()).to_numpy()
            if re.search(_DATE_OR_CLOCK, text.iloc[bad.argmax()]):
                advice = "Write dates and clock times as the time since the start, in the model's unit."
            else:
                advice = "Write a plain number, leave a missing cell empty, and keep notes out of the rows."
            self.refuse(bad, column, f"is not a number. {advice}")
            raise

    def _refuse_thousands(self, text: pd.Series, column: int, mark: str) -> None:
        """`1,234` is a decimal only if other cells of the table prove that it writes decimals so.

        `1.234` needs that proof only beside semicolons or decimal commas.
        """
        is_plain = mark == "." and self.separator != ";" and "," not in self._decimal_marks
        if not is_plain and self._decimal_marks != {mark}:
            self.refuse(
                text.str.fullmatch(_grouped(mark)).to_numpy(dtype=bool),
                column,
                f"is ambiguous: '{mark}' may mark decimals or thousands. "
                "Save the table with commas between cells, decimal points and no thousands separators.",
            )

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that some cell uses in a way that cannot group thousands."""
        written = (column for column in self.frame if self.frame[column].dtype.kind == "O")
        joined = "\n".join("\n".join(self.text(column)) for column in written)
        return {
            mark
            for mark in ".,"
            if mark in joined
            and re.search(rf"^(?!{_grouped(mark)}$)[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$", joined, re.MULTILINE)
        }


def _grouped(mark: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+"


def frame_cells(frame: pd.DataFrame, source: str) -> Cells:
    """A named index counts as a column, so that a DataFrame may be indexed by its times."""
    row_labels = frame.index
    levels = [name for name in row_labels.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels).set_axis(row_labels)
    names = [re.sub(r"^Unnamed: \d+$", "", str(name)) for name in frame.columns]
    frame = frame.set_axis(range(len(names)), axis="columns").dropna(how="all")
    return Cells(source, *_named_columns(names, frame))


def file_cells(path: Path, is_time: Callable[[str], bool], may_lack_time: bool = False) -> Cells:
    """Read a text table. `is_time` knows the time column's name, which tells the header from a title."""
    lines = _read_lines(path)
    first, separator, has_header = _find_start(path, lines, is_time, may_lack_time)
    lines = [lines[first].removeprefix(_COMMENT), *lines[first + 1 :]]
    original = separator.isspace() and path.suffix.lower() not in (".csv", ".tsv")
    if original and separator == "\t" and _is_block_of_numbers(lines):
        separator = " "
    rows, line_numbers = _split_rows(path, lines, first, separator)
    if has_header:
        names, rows, line_numbers = list(rows[0]), rows[1:], line_numbers[1:]
    else:
        names = [f"column {position + 1}" for position in range(len(rows[0]))]
    frame = _lay_out(path, rows, line_numbers, names, separator)
    return Cells(str(path), *_named_columns(names, frame), separator, has_header, original)


def _read_lines(path: Path) -> list[str]:
    try:
        return io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except OSError as error:
        raise ProppaError(f"Cannot read the data file {path}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise ProppaError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _find_start(
    path: Path, lines: list[str], is_time: Callable[[str], bool], may_lack_time: bool
) -> tuple[int, str, bool]:
    """The index of the table's first line, its separator, and whether that line is a header."""
    filled = (index for index, line in enumerate(lines) if line.strip().strip("".join(_SEPARATORS)))
    head = list(islice(filled, _MAX_TITLE_LINES))
    if not head:
        raise ProppaError(f"{path} is empty. It needs a header, such as 'time,S,I', and a row for each time.")
    top = lines[head[0]]
    if len(top.split()) > 1 and _are_numbers(top.split()):
        return head[0], " ", False

    def has_time(names: list[str], cells: list[str]) -> bool:
        pairs = zip(names, cells, strict=False)
        return len(names) > 1 and any(is_time(name) and re.match(_NUMBER, cell) for name, cell in pairs)

    for is_header in (has_time, _heads_numbers) if may_lack_time else (has_time,):
        for index, below in pairwise(head):
            header = lines[index].removeprefix(_COMMENT)
            for separator in _separators_in(header):
                if is_header(_split_line(header, separator), _split_line(lines[below], separator)):
                    if index != head[0]:
                        notify(
                            f"{path}: the header is on line {index + 1}, and the lines above it are ignored."
                        )
                    return index, separator, True
    separator = next((mark for mark in _SEPARATORS if mark in top.strip()), ",")
    if _are_numbers(_split_line(top, separator)):
        raise ProppaError(
            f"{path}, line {head[0] + 1}: found numbers where the header belongs. "
            "Add a first line that names the columns, such as 'time,S,I'."
        )
    return head[0], separator, True


def _separators_in(header: str) -> list[str]:
    """A table of one column has none, and a comma then splits nothing."""
    return [mark for mark in _SEPARATORS if len(_split_line(header, mark)) > 1] or [","]


def _heads_numbers(names: list[str], cells: list[str]) -> bool:
    """Whether these are names above a row of data. A title leaves some of the cells below it unnamed."""
    if len(names) != len(cells) or any(re.fullmatch(_NUMBER, name) for name in names):
        return False
    pairs = list(zip(names, cells, strict=True))
    return all(name or not cell for name, cell in pairs[1:]) and _has_number(c for name, c in pairs if name)


def _has_number(cells: Iterable[str]) -> bool:
    return any(_are_numbers([cell]) for cell in cells)


def _are_numbers(cells: Iterable[str]) -> bool:
    return all(cell in _MISSING or re.fullmatch(_NUMBER, cell) for cell in cells)


def _split_line(line: str, separator: str) -> list[str]:
    cells = line.split(None if separator == " " else separator)
    return [cell.strip().strip('"').strip() for cell in cells]


def _is_block_of_numbers(lines: list[str]) -> bool:
    """Whether no cell is empty or holds a space, so that tabs and spaces only align the columns."""
    widths = set(map(len, map(str.split, lines))) - {0}
    return len(widths) == 1 and not re.search(r"[^-+.\deE\s]", "".join(lines[1:]))


def _split_rows(
    path: Path, lines: list[str], n_skipped: int, separator: str
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """The rows that hold anything, and the line on which each begins."""
    if separator == " ":
        lines = list(map(str.strip, "".join(lines).replace("\t", " ").split("\n")))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        # Tuples, because the garbage collector would walk a million lists again and again.
        rows = np.fromiter(map(tuple, reader), dtype=object)
    except csv.Error as error:
        raise ProppaError(f"{path}, line {n_skipped + reader.line_num}: {error}. Check the quotes.") from None
    joined = list(map("".join, rows))
    heights = np.ones(len(rows), dtype=int)
    if len(rows) != len(lines):
        heights += pd.Series(joined).str.count("\n").to_numpy()
    line_numbers = n_skipped + 1 + np.cumsum(heights) - heights
    filled = np.fromiter(map(bool, map(str.strip, joined)), dtype=bool, count=len(rows))
    if not filled.any():
        raise ProppaError(f"{path} has only empty cells. It needs a header and a row for each time.")
    return rows[filled].tolist(), line_numbers[filled]


def _lay_out(
    path: Path, rows: list[tuple[str, ...]], line_numbers: np.ndarray, names: list[str], separator: str
) -> pd.DataFrame:
    """The rows under their header, once it is clear which cell belongs to which column."""
    widths = np.fromiter(map(len, rows), dtype=int, count=len(rows))
    grid = np.full((len(rows), widths.max(initial=len(names))), "", dtype=object)
    grid[np.arange(grid.shape[1]) < widths[:, None]] = np.fromiter(chain.from_iterable(rows), dtype=object)

    def first_of(flagged: np.ndarray) -> str:
        row = flagged.argmax()
        return f"{path}, line {line_numbers[row]}: found {widths[row]} cells for {len(names)} columns."

    long = (grid[:, len(names) :] != "").any(axis=1)
    if long.any():
        raise ProppaError(f"{first_of(long)} Name every column, and keep {separator!r} out of the cells.")
    n_named = max((position + 1 for position, name in enumerate(names) if name.strip()), default=0)
    short = (widths < n_named) & (widths > 1)
    if short.any() and separator == " ":
        raise ProppaError(f"{first_of(short)} Write NA for a missing value, and no spaces inside names.")
    if short.any():
        notify(f"{first_of(short)} The last cells of a short row are taken as missing.")
    return pd.DataFrame(grid[:, : len(names)], index=line_numbers, dtype=object)


def _named_columns(names: list[str], frame: pd.DataFrame) -> tuple[tuple[str, ...], pd.DataFrame]:
    """Drop what a spreadsheet or pandas adds without a name: empty columns, and row numbers in front."""
    kept = {}
    for position, name in enumerate(map(str.strip, names)):
        if not name:
            cells = frame[position].astype(object).fillna("")
            if cells.eq("").all() or (position == 0 and cells.is_unique):
                continue
        kept[position] = name or f"column {position + 1}"
    return tuple(kept.values()), frame[list(kept)].set_axis(range(len(kept)), axis="columns")
