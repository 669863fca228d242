"""Snapshots: simulate a cell for each cell of the data, and compare the two samples at each time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.inference.abc.comparison import Params, followed_by, worst
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation import uncertainty
from proppa_jax.simulation.generator import path_seeds
from proppa_jax.simulation.observers import Recorder
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.sampler import Options, PathSampler

# A trial simulates this many cells at a time, which bounds memory and lets a failure spare the rest.
_CHUNK = 256


def cell_groups(data: Observations) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The series and row of each cell, and the cells' places in groups (table, cell) of one length."""
    series, rows = np.nonzero(~np.isnan(data.values).all(axis=2))
    times = data.times[series, rows]
    firsts = np.flatnonzero((np.diff(series, prepend=-1) != 0) | (np.diff(times, prepend=-1) != 0))
    sizes = np.diff(firsts, append=len(times))
    return series, rows, [firsts[sizes == size, None] + np.arange(size) for size in np.unique(sizes)]


class CellTables:
    """A table (cell, column) for each time and set of constants. Cells with nothing observed are left out."""

    def __init__(self, network: Network, data: Observations, options: Options) -> None:
        self._network = network
        self._sampler = PathSampler(network, Recorder(network, (), data.columns), options)
        series, rows, self._groups = cell_groups(data)
        times, self._values = data.times[series, rows], data.values[series, rows]
        self.data = [self._values[cells] for cells in self._groups]

        n_chunks = -(-len(times) // _CHUNK)
        index = np.arange(n_chunks * -(-len(times) // n_chunks)).reshape(n_chunks, -1)
        cells = np.minimum(index, len(times) - 1)
        self._chunks = cells, times[cells], {name: own[series[cells]] for name, own in data.constants.items()}
        self.executor = self._sampler.executor
        bytes_per_cell = 8 * (len(network.numbers) + len(network.species) + 8) + self._sampler.scratch_bytes
        self.bytes_per_trial = 24 * self._values.size + index.shape[1] * bytes_per_cell

    def simulate(self, seed: jax.Array, params: Params, max_events: jax.Array) -> tuple[list[Any], Ending]:
        def chunk(so_far: Ending, cells: Any) -> tuple[Ending, jax.Array]:
            def one(index: jax.Array, time: jax.Array, constants: Params) -> tuple[jax.Array, Ending]:
                own = path_seeds(seed, index)
                numbers = uncertainty.complete(self._network, {**params, **constants}, own)
                records, ending, _ = self._sampler(own, numbers, time[None], budget)
                return records[0][0], ending

            budget = jnp.where(so_far.status == 0, max_events, -1)
            rows, endings = jax.vmap(one)(*cells)
            return followed_by(so_far, worst(endings), so_far.status == 0), rows

        ending, rows = lax.scan(chunk, Ending.of_no_events(), self._chunks)
        rows = rows.reshape(-1, rows.shape[-1])[: len(self._values)]
        rows = jnp.where(np.isnan(self._values), jnp.nan, rows)
        return [rows[cells] for cells in self._groups], ending


class DistributionComparison:
    """The sum over tables and columns of the 1-Wasserstein distance between the two samples."""

    def __init__(self, tables: CellTables) -> None:
        self._tables, self._sorted = tables, [np.sort(group, axis=1) for group in tables.data]
        self.executor, self.bytes_per_trial = tables.executor, tables.bytes_per_trial
        self.n_scales = tables.data[0].shape[2]
        self._n_samples = np.maximum(sum((~np.isnan(group[:, 0])).sum(axis=0) for group in self._sorted), 1)

    def distance(
        self, seed: jax.Array, params: Params, max_events: jax.Array, threshold: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Ending]:
        totals, ending = self._by_column(seed, params, max_events)
        return totals @ weights, ending

    def deviations(self, seed: jax.Array, params: Params, max_events: jax.Array) -> jax.Array:
        totals, ending = self._by_column(seed, params, max_events)
        return jnp.where(ending.status == 0, totals / self._n_samples, jnp.nan)

    def _by_column(self, seed: jax.Array, params: Params, max_events: jax.Array) -> tuple[jax.Array, Ending]:
        groups, ending = self._tables.simulate(seed, params, max_events)
        totals = jnp.zeros(self.n_scales)
        for group, target in zip(groups, self._sorted, strict=True):
            # Both samples lack the same cells, and NaN sorts last, so the order statistics pair up.
            present = ~np.isnan(target)
            gaps = jnp.where(present, jnp.abs(jnp.sort(group, axis=1, stable=False) - target), 0.0)
            totals += (gaps.sum(axis=1) / np.maximum(present.sum(axis=1), 1)).sum(axis=0)
        return totals, ending
