"""What happens when a path reaches an output time."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.network.network import Network
from proppa_jax.simulation.noise import ColumnReader

Records = tuple[tuple[jax.Array, ...], ...]


class Observer(Protocol):
    """Functions of one path's scalars. `memory` starts as the caller gives it, and is carried along."""

    columns: ColumnReader
    example_memory: Any
    example_cells: Any

    def visit(
        self, memory: Any, values: Mapping[str, jax.Array], row: Sequence[jax.Array], cells: Any
    ) -> tuple[Any, Records, jax.Array]:
        """Given the state's `values` and the observed `row`: new memory, records, and whether to stop."""

    def finish(self, memory: Any) -> Any: ...


class Recorder:
    """Records the counts of some species, then some observed columns. An empty group is left out."""

    example_memory = example_cells = ()

    def __init__(self, network: Network, species: Sequence[str], columns: Sequence[str]) -> None:
        self._species, self.columns = species, ColumnReader(network, columns)

    def visit(
        self, memory: Any, values: Mapping[str, jax.Array], row: Sequence[jax.Array], cells: Any
    ) -> tuple[Any, Records, jax.Array]:
        groups = (tuple(values[name] for name in self._species), tuple(row))
        return memory, tuple(group for group in groups if group), jnp.asarray(False)

    def finish(self, memory: Any) -> Any:
        return ()


class Gap(NamedTuple):
    total: Any
    threshold: Any
    weights: tuple[Any, ...]  # one for each column


class DistanceMeter:
    """Adds up each row's Euclidean distance from the data, and stops a path that reaches the threshold."""

    def __init__(self, network: Network, columns: Sequence[str]) -> None:
        self.columns = ColumnReader(network, columns)
        self.example_cells = (np.float64(0),) * len(columns)
        self.example_memory = Gap(np.float64(0), np.float64(0), self.example_cells)

    def visit(
        self, memory: Gap, values: Mapping[str, jax.Array], row: Sequence[jax.Array], cells: Any
    ) -> tuple[Gap, Records, jax.Array]:
        total = memory.total + _row_distance(row, cells, memory.weights)
        return memory._replace(total=total), (), ~(total < memory.threshold)

    def finish(self, memory: Gap) -> jax.Array:
        return memory.total


def _row_distance(simulated: Sequence[Any], data: Sequence[Any], weights: Sequence[Any]) -> jax.Array:
    """Each argument has an entry for each column. Missing cells are skipped."""
    squares = (
        jnp.where(jnp.isnan(cell), 0.0, jnp.square(weight * (value - cell)))
        for value, cell, weight in zip(simulated, data, weights, strict=True)
    )
    return jnp.sqrt(functools.reduce(operator.add, squares))
