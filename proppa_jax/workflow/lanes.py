"""The posteriors of a chunk of data sets, evaluated at many positions by one compiled program.

The search, the warm-up and the sampling all call it, so a bucket compiles its likelihood only once.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.executors.devices import replicated, spread
from proppa_jax.executors.host import Compiled
from proppa_jax.inference.density import Density
from proppa_jax.inference.space import ParameterSpace
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.master_equation.states import EVERY_ENTRY
from proppa_jax.network.network import Network
from proppa_jax.workflow.padding import Padded, Scorer


class Values(NamedTuple):
    energy: np.ndarray  # minus the log density, infinite where that is zero
    failure: np.ndarray
    gradient: np.ndarray


class Lanes:
    """A chunk's data on the device, with room for `capacity` data sets and `n_lanes` positions a call."""

    def __init__(
        self, network: Network, chunk: Sequence[Padded], capacity: int, n_lanes: int, stop: threading.Event
    ) -> None:
        self.scorer, self.size, self.n_lanes, self._stop = chunk[0].scorer, len(network.priors), n_lanes, stop
        filled = [each.arrays for each in chunk] + [chunk[0].arrays] * (capacity - len(chunk))
        self._data = jax.tree.map(lambda *leaves: _placed(np.stack(leaves)), *filled)
        # Requests are dealt out like cards, so that each device has its share of a short batch.
        self._idle = _idle(network, n_lanes)
        self._places = np.arange(len(self._idle)).reshape(_n_devices(), -1).T.ravel()
        self._compiled = compile_for(network, chunk[0], capacity, n_lanes)

    def __call__(
        self, owners: Any, positions: np.ndarray, horizon: Any = np.inf, watched: Any = EVERY_ENTRY
    ) -> Values:
        """Each position under the data set that its owner numbers. The leading axes broadcast."""
        results = self.packed(owners, positions, horizon, watched)
        return Values(results[..., 0], results[..., 1].astype(int), results[..., 2:])

    def packed(
        self, owners: Any, positions: np.ndarray, horizon: Any = np.inf, watched: Any = EVERY_ENTRY
    ) -> np.ndarray:
        """The `Values` side by side on the last axis."""
        shape = np.broadcast_shapes(np.shape(owners), positions.shape[:-1])
        requests = np.empty((*shape, 3 + self.size))
        for place, column in enumerate((owners, horizon, watched)):
            requests[..., place] = column
        requests[..., 3:] = positions
        requests = requests.reshape(-1, 3 + self.size)
        results = np.empty((len(requests), 2 + self.size))
        for first in range(0, len(requests), self.n_lanes):
            if self._stop.is_set():
                raise InterruptedError
            batch, part = self._idle.copy(), requests[first : first + self.n_lanes]
            places = self._places[: len(part)]
            batch[places] = part
            results[first : first + len(part)] = np.asarray(self._compiled(self._data, batch))[places]
        return results.reshape(*shape, 2 + self.size)


def compile_for(network: Network, example: Padded, capacity: int, n_lanes: int) -> jax.stages.Compiled:
    def stacked(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((capacity, *leaf.shape), leaf.dtype, sharding=replicated())

    return _program(network, example.scorer).for_arguments(
        jax.tree.map(stacked, example.arrays), _idle(network, n_lanes)
    )


def _idle(network: Network, n_lanes: int) -> np.ndarray:
    """A request is the data set's number, or -1, a horizon, the watched entries and a position."""
    return np.tile([-1, np.inf, 0, *[np.nan] * len(network.priors)], (n_lanes + -n_lanes % _n_devices(), 1))


def _n_devices() -> int:
    return jax.device_count() if replicated() else 1


@dataclass(frozen=True)
class _Likelihood:
    """As much of a likelihood as a `Density` reads."""

    scorer: Scorer
    arrays: Any
    watched: jax.Array

    @property
    def times(self) -> jax.Array:
        return self.scorer.times(self.arrays)

    def score(self, params: Params, strict: bool) -> Score:
        return self.scorer.score(params, self.arrays, self.watched)


@lru_cache(maxsize=1024)
def _program(network: Network, scorer: Scorer) -> Compiled:
    space = ParameterSpace(network.priors)

    def evaluate(data: Any, requests: jax.Array) -> jax.Array:
        def one(request: jax.Array) -> jax.Array:
            arrays = jax.tree.map(lambda leaf: leaf[jnp.maximum(request[0], 0).astype(int)], data)
            likelihood: Any = _Likelihood(scorer, arrays, request[2].astype(jnp.int32))
            at = Density(space, likelihood).traced(request[3:], request[1])
            return jnp.concatenate([jnp.stack([at.energy, at.failure.astype(float)]), at.gradient])

        # Side by side, an idle lane's position is NaN, so its solve fails at once and holds up no other.
        return spread(one, _in_turn if jax.default_backend() == "cpu" else jax.vmap)(requests)

    return Compiled(evaluate, shared=True)


def _in_turn(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """No solve waits for another, and the idle lanes, which come last, cost nothing."""

    def mapped(requests: jax.Array) -> jax.Array:
        def fill(lane: jax.Array, results: jax.Array) -> jax.Array:
            return results.at[lane].set(function(requests[lane]))

        return lax.fori_loop(0, (requests[:, 0] >= 0).sum(), fill, jnp.zeros_like(requests[:, 1:]))

    return mapped


def _placed(array: np.ndarray) -> jax.Array:
    if everywhere := replicated():
        return jax.make_array_from_callback(array.shape, everywhere, lambda index: array[index])
    return jax.device_put(array)
