"""What happens when a path reaches an output time."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.network.expressions import evaluate, names_in, symbol
from proppa_jax.network.network import Network
from proppa_jax.simulation.noise import ColumnReader
from proppa_jax.simulation.packed import leading

Records = tuple[tuple[jax.Array, ...], ...]


class Observer(Protocol):
    """Functions of one path's scalars. `memory` starts as the caller gives it, and is carried along."""

    columns: ColumnReader
    reads: set[str]
    example_memory: Any
    example_cells: Any

    def visit(
        self, memory: Any, values: Mapping[str, jax.Array], row: Sequence[jax.Array], cells: Any
    ) -> tuple[Any, Records, jax.Array]:
        """Given the state's `values` and the observed `row`: new memory, records, and whether to stop."""

    def finish(self, memory: Any) -> Any: ...


class Recorder:
    """Records the present values of some names, then some observed columns. An empty group is left out."""

    example_memory = example_cells = ()

    def __init__(self, network: Network, names: Sequence[str], columns: Sequence[str]) -> None:
        self._names = names
        self._recorded = [network.expanded(symbol(name)) for name in names]
        self.columns, self.reads = ColumnReader(network, columns), names_in(*self._recorded)

    def visit(
        self, memory: Any, values: Mapping[str, jax.Array], row: Sequence[jax.Array], cells: Any
    ) -> tuple[Any, Records, jax.Array]:
        whole = leading(values, self._names)
        recorded = (
            [jnp.asarray(evaluate(each, values)) for each in self._recorded] if whole is None else [whole]
        )
        dtype = functools.reduce(np.promote_types, (value.dtype for value in recorded), np.dtype(np.float32))
        groups = (tuple(value.astype(dtype) for value in recorded), tuple(row))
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
        self.columns, self.reads = ColumnReader(network, columns), set[str]()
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
