"""Data in the form that inference reads: padded arrays whose columns are a network's."""

from collections.abc import Mapping
from dataclasses import dataclass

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
