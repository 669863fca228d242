"""Data in the form that inference reads: padded arrays whose columns are a network's."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Observations:
    """Independent series. A short one is padded with its last time and with missing cells."""

    columns: tuple[str, ...]
    labels: tuple[str, ...]  # (series,)
    n_rows: np.ndarray  # (series,), without the padding
    times: np.ndarray  # (series, row), never decreasing
    values: np.ndarray  # (series, row, column), NaN where a cell is missing or was taken as the start
    constants: Mapping[str, np.ndarray]  # each (series,)
    starts: np.ndarray  # (series, species), NaN where the model's own initial count stands
    # Whether each row is a cell of its own. A series is then the cells that share their constants.
    snapshots: bool = False

    @cached_property
    def digest(self) -> str:
        arrays = (self.n_rows, self.times, self.values, self.starts, *self.constants.values())
        names = repr((self.columns, self.labels, tuple(self.constants), self.values.shape, self.snapshots))
        return hashlib.sha256(b"".join([names.encode(), *(array.tobytes() for array in arrays)])).hexdigest()

    # Equal data share compiled code.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Observations) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)
