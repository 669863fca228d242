"""Recorded paths: one as a pure function, or any number in batches driven from the host."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.errors import ProppaError
from proppa_jax.executors.devices import replicated, spread
from proppa_jax.executors.host import Compiled, batch_size, interruptibly
from proppa_jax.network.network import Network
from proppa_jax.simulation import uncertainty
from proppa_jax.simulation.generator import path_seeds
from proppa_jax.simulation.observers import Recorder
from proppa_jax.simulation.sampler import Options, PathSampler


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paths:
    """One path, or under `vmap` many. Outputs after a failure are NaN."""

    counts: Any  # (time, species)
    readings: Any  # (time, column), for the columns that are not plain counts
    params: dict[str, Any]  # the uncertain and the given
    status: Any
    n_events: Any
    culprit: Any  # the reaction or event at fault, or -1
    plain: tuple[int, ...] = field(metadata={"static": True})  # the species that are columns as they stand
    summary: Any = None  # where a stream has one, it takes the place of the counts and the readings

    @property
    def observed(self) -> Any:
        """(time, column), in the order of the model's columns. Plain counts are not stored twice."""
        if self.readings.shape[-1] == 0:
            return self.counts
        xp = np if isinstance(self.counts, np.ndarray) else jnp
        return xp.concatenate([self.readings, self.counts[..., np.array(self.plain, int)]], axis=-1)


class Ensemble(ABC):
    executor: str
    _scratch_bytes = 0  # what a path needs beside its records

    def __init__(self, network: Network) -> None:
        self._network = network
        read = {*network.measured, *network.observables, *(network.amounts if network.obs_noise else ())}
        self._plain = tuple(place for place, name in enumerate(network.amounts) if name not in read)
        plain = set(network.amounts) - read
        self._read_columns = [name for name in network.columns if name not in plain]
        self._compiled_batch = functools.lru_cache(maxsize=8)(
            lambda summary: Compiled(functools.partial(self._batch, summary), shared=True)
        )

    @abstractmethod
    def path(self, seed: Any, params: Mapping[str, Any], times: Any, max_events: Any) -> Paths:
        """A pure function. A negative `max_events` marks padding."""

    def paths(
        self,
        seed: int,
        n_paths: int,
        params: Mapping[str, np.ndarray],
        times: np.ndarray,
        max_events: int,
        first: int = 0,
        summary: Callable[[jax.Array], Any] | None = None,
    ) -> Paths:
        """Paths numbered from `first`, as NumPy arrays. A parameter has one value, or one for each path."""
        size = batch_size(n_paths, record_bytes(self._network, times) + self._scratch_bytes)
        varying = {name: value for name, value in params.items() if value.ndim}
        numbers: dict[str, Any] = {**self._network.constants, **params}
        shared = {name: np.float64(value) for name, value in numbers.items() if name not in varying}

        def arguments(done: int) -> tuple[Any, ...]:
            index = np.arange(done, done + size)
            own = {name: value.take(index, mode="clip") for name, value in varying.items()}
            return (
                np.uint64(seed),
                first + index,
                np.where(index < n_paths, max_events, -1),
                own,
                shared,
                times,
            )

        batch = self._compiled_batch(summary).for_arguments(*arguments(0))
        paths = jax.tree.map(lambda leaf: np.empty((n_paths, *leaf.shape[1:]), leaf.dtype), batch.out_info)

        def fill(done: int) -> None:
            for whole, part in zip(*map(jax.tree.leaves, (paths, batch(*arguments(done)))), strict=True):
                whole[done : done + size] = np.asarray(part)[: n_paths - done]

        # A second thread copies one batch out while the next runs. Several devices must keep one order.
        interruptibly(fill, range(0, n_paths, size), n_threads=1 if replicated() else 2)
        drawn = {name: paths.params.get(name) for name in self._network.priors}
        given = {name: np.broadcast_to(value, n_paths) for name, value in params.items()}
        return replace(paths, params={**drawn, **given})

    def _batch(
        self, summary: Any, seed: Any, index: Any, budgets: Any, varying: Any, shared: Any, times: Any
    ) -> Paths:
        drawn = [name for name in self._network.priors if name not in varying and name not in shared]

        def one(seed: jax.Array, own: Any, budget: jax.Array) -> Paths:
            path = self.path(seed, {**shared, **own}, times, budget)
            if summary:
                path = replace(path, counts=None, readings=None, summary=_summarised(summary, path))
            return replace(path, params={name: path.params[name] for name in drawn})

        return spread(one)(path_seeds(seed, index), varying, budgets)

    def _reported(self, numbers: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, jax.Array]:
        names = (name for name in self._network.numbers if name in self._network.priors or name in given)
        return {name: jnp.asarray(numbers[name], jnp.float64) for name in names}


def record_bytes(network: Network, times: np.ndarray) -> int:
    return 8 * len(times) * (len(network.amounts) + len(network.columns))


def _summarised(summary: Callable[[jax.Array], Any], path: Paths) -> jax.Array:
    """NaN for a path that failed, whatever the function makes of its outputs."""
    try:
        return jnp.where(path.status == 0, jnp.asarray(summary(path.observed)), jnp.nan)
    except (TypeError, IndexError, AttributeError, ValueError) as error:
        raise ProppaError(
            f"summary must be written with jax.numpy, take an array (time, column) of shape "
            f"{path.observed.shape}, and return one array. It raised: {str(error).splitlines()[0]}"
        ) from error


class JumpEnsemble(Ensemble):
    def __init__(self, network: Network, options: Options, redrawn: tuple[str, ...]) -> None:
        super().__init__(network)
        self._redrawn = redrawn
        self._sampler = PathSampler(
            network, Recorder(network, network.amounts, self._read_columns), options, redrawn
        )
        self.executor, self._scratch_bytes = self._sampler.executor, self._sampler.scratch_bytes

    def path(self, seed: Any, params: Mapping[str, Any], times: Any, max_events: Any) -> Paths:
        numbers = uncertainty.complete(self._network, params, seed)
        records, ending, _ = self._sampler(seed, numbers, times, max_events)
        reported = self._reported({**numbers, **dict.fromkeys(self._redrawn, np.nan)}, params)
        readings = records[1] if len(records) > 1 else records[0][:, :0]
        return Paths(records[0], readings, reported, *ending, plain=self._plain)


jump_ensemble_for = functools.lru_cache(maxsize=64)(JumpEnsemble)
