"""Data as arguments of compiled code, padded to a few sizes. A data set's sizes depend on it alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.likelihood import series
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.likelihood.joint import LIKELIHOODS
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

Options = tuple[tuple[str, Any], ...]

# A padded row needs no solve, so it costs a fraction of a real one, and far less than another compilation.
_RATIO, _FEWEST_ROWS, _FEWEST_CELLS = 4, 32, 256


class Scorer(Protocol):
    """A method's likelihood for any data of one layout."""

    failures: tuple[str, ...]
    cut_entries: tuple[int, ...]  # the entries of the state that are truncated
    hidden_entries: tuple[int, ...]  # those of them that no column points to
    width: int  # about how many numbers an evaluation holds beside the data

    def __hash__(self) -> int: ...

    def score(self, params: Params, arrays: Any, watched: jax.Array) -> Score:
        """Flat terms, and one failure code. Only the edges of the `watched` entries count as truncation."""

    def times(self, arrays: Any) -> jax.Array:
        """Of each term, for a search that fits the early rows first."""

    def explain(self, arrays: Any) -> str | None:
        """On the host: a sentence that names data that cannot happen, where the method can tell."""


class Padded(NamedTuple):
    scorer: Scorer
    arrays: Any

    @property
    def bucket(self) -> Any:
        """Data sets with equal buckets share their compiled code."""
        leaves, structure = jax.tree.flatten(self.arrays)
        return self.scorer, structure, tuple(leaf.shape for leaf in leaves)


def rung(size: float, least: int, ratio: int) -> int:
    """The first of `least`, `least * ratio`, ... that holds `size`."""
    while least < size:
        least *= ratio
    return least


def repeating_last(array: np.ndarray, *sizes: int) -> np.ndarray:
    """With its leading axes lengthened to these sizes."""
    for axis, size in enumerate(sizes):
        array = array.take(np.arange(size), axis, mode="clip")
    return array


def for_moments(network: Network, method: str, data: Sequence[Observations], options: Options) -> Padded:
    layout = tuple((kind.columns, kind.snapshots) for kind in data)
    return Padded(_moment_scorer(network, method, layout, options), [_arrays(kind) for kind in data])


def blank(network: Network, columns: tuple[str, ...], snapshots: bool, n_series: int = 1) -> Observations:
    """Series of one empty row at time 0."""
    return Observations(
        columns=columns,
        labels=("",) * n_series,
        n_rows=np.ones(n_series, int),
        times=np.zeros((n_series, 1)),
        values=np.full((n_series, 1, len(columns)), np.nan),
        constants={},
        starts=np.full((n_series, len(network.species)), np.nan),
        snapshots=snapshots,
    )


@dataclass(eq=False)
class _MomentScorer:
    parts: list[tuple[Any, Observations]]  # each kind's likelihood, and its blank data
    is_one_path: bool
    failures: tuple[str, ...]
    width: int
    cut_entries: tuple[int, ...] = ()
    hidden_entries: tuple[int, ...] = ()

    def score(self, params: Params, arrays: Any, watched: jax.Array) -> Score:
        scores = [
            part.score(params, data=series.Traced(kind.columns, (), snapshots=kind.snapshots, **own))
            for (part, kind), own in zip(self.parts, arrays, strict=True)
        ]
        terms, codes = (
            jnp.concatenate([each.ravel() for each in field]) for field in zip(*scores, strict=True)
        )
        return Score(terms, codes.max())

    def times(self, arrays: Any) -> jax.Array:
        return (
            jnp.concatenate([own["times"].ravel() for own in arrays]) if self.is_one_path else jnp.zeros(())
        )

    def explain(self, arrays: Any) -> str | None:
        return None


@lru_cache(maxsize=16)
def _moment_scorer(network: Network, method: str, layout: tuple, options: Options) -> _MomentScorer:
    kinds = [blank(network, *each) for each in layout]
    parts = [(LIKELIHOODS[method](network, kind, **dict(options)), kind) for kind in kinds]
    width = 32 * (1 + len(network.species) + len(network.counted)) ** 2
    return _MomentScorer(parts, method == "ode", parts[0][0].failures, width)


def _arrays(data: Observations) -> dict[str, Any]:
    """A series that only pads has no rows, and stays at time 0."""
    n_real, least = len(data.n_rows), _FEWEST_CELLS if data.snapshots else _FEWEST_ROWS
    n_series, n_rows = rung(n_real, 1, _RATIO), rung(data.times.shape[1], least, _RATIO)
    is_real = np.arange(n_series) < n_real
    arrays = {
        "n_rows": repeating_last(data.n_rows, n_series) * is_real,
        "times": repeating_last(data.times, n_series, n_rows) * is_real[:, None],
        "values": repeating_last(data.values, n_series, n_rows),
        "constants": {name: repeating_last(values, n_series) for name, values in data.constants.items()},
        "starts": repeating_last(data.starts, n_series),
    }
    if not data.snapshots:
        return arrays
    grid, places = series.distinct_times(replace(data, times=np.asarray(arrays["times"])))
    return {**arrays, "distinct": (repeating_last(grid, n_series, rung(grid.shape[1], 4, _RATIO)), places)}
