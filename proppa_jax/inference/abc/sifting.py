"""Count a batch's outcomes and pick out the few trials that matter, where the batch lies.

On an accelerator only those trials reach the host. On a CPU the arrays are the host's own, so the same
functions run in NumPy and nothing is compiled.
"""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.simulation.failures import N_CODES
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.status import Status

_SMALLEST_LENGTH = 256


class Tally(NamedTuple):
    n_simulated: Any
    n_passed: Any
    n_capped: Any
    n_undefined: Any
    least_distance: Any  # or 0, if none is negative
    last_failure: Any  # the highest code among the failures, or 0


class Sieve:
    """The first `n` trials of a batch. Those with a negative budget were not simulated."""

    def __init__(self, n: int, budgets: Any, distances: Any, ending: Ending, threshold: float) -> None:
        self._on_device = on_device()
        batch = budgets, distances, ending
        if not self._on_device:
            batch = jax.tree.map(lambda array: np.asarray(array).ravel()[:n], batch)
        mark: Any = _marked_on_device if self._on_device else partial(_marked, np)
        tally, *marks = mark(n, *batch, threshold)
        self.tally = Tally(*(number.item() for number in jax.device_get(tally)))
        self._passed, self._capped, self._failures = marks

    def passed(self, arrays: Any) -> Any:
        return self._picked(self._passed, self.tally.n_passed, arrays)

    def capped(self, arrays: Any, at_most: int) -> Any:
        """The first that met the cap on events."""
        return self._picked(self._capped, min(self.tally.n_capped, at_most), arrays)

    def failures(self) -> list[tuple[int, int, int]]:
        """Each status and culprit that occurred, and how often."""
        if not self.tally.last_failure:
            return []
        if self._on_device:
            counts = np.asarray(_counted(self._failures, _padded(self.tally.last_failure)))
        else:
            counts = np.bincount(self._failures)[1:]
        codes = (np.flatnonzero(counts) + 1).tolist()
        return [(code % N_CODES, code // N_CODES - 1, int(counts[code - 1])) for code in codes]

    def _picked(self, marks: Any, count: int, arrays: Any) -> Any:
        if self._on_device:
            return jax.tree.map(lambda array: np.array(array)[:count], _taken(marks, arrays, _padded(count)))
        places = np.flatnonzero(marks)[:count]
        return jax.tree.map(lambda array: np.asarray(array)[places], arrays)


def on_device() -> bool:
    return jax.default_backend() != "cpu"


def _marked(xp: ModuleType, n: Any, budgets: Any, distances: Any, ending: Ending, threshold: Any) -> Any:
    """The tally; which trials passed; which met the cap; and a code for each failure."""
    budgets, distances, status, culprit = map(xp.ravel, (budgets, distances, ending.status, ending.culprit))
    counts = xp.arange(len(status), dtype=xp.int32) < n
    simulated, finished = counts & (budgets >= 0), counts & (status == 0)
    passed = finished & (distances < threshold)
    capped = simulated & ((status == int(Status.EVENT_BUDGET)) | (status == int(Status.UNSETTLED)))
    failures = (N_CODES * (culprit + 1) + status) * (simulated & ~finished)
    totals = map(xp.count_nonzero, (simulated, passed, capped, finished & xp.isnan(distances)))
    tally = *totals, xp.where(finished & (distances < 0), distances, 0.0).min(), failures.max()
    return Tally(*map(xp.asarray, tally)), passed, capped, failures


_marked_on_device = jax.jit(partial(_marked, jnp))


@partial(jax.jit, static_argnums=2)
def _taken(marks: jax.Array, arrays: Any, length: int) -> Any:
    """The marked rows, then padding. A search needs no scatter, which threads would contend for."""
    places = jnp.searchsorted(jnp.cumsum(marks, dtype=jnp.int32), jnp.arange(1, length + 1, dtype=jnp.int32))
    return jax.tree.map(lambda array: jnp.take(array, places, axis=0, mode="clip"), arrays)


@partial(jax.jit, static_argnums=1)
def _counted(codes: jax.Array, length: int) -> jax.Array:
    """How often each code from 1 occurs."""
    return jnp.zeros(length, jnp.int32).at[jnp.where(codes > 0, codes - 1, length)].add(1, mode="drop")


def _padded(length: int) -> int:
    """One of a few lengths, each of which is compiled once."""
    padded = _SMALLEST_LENGTH
    while padded < length:
        padded *= 8
    return padded
