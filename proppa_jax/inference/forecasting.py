"""One path given the data: hidden states up to each series' last row, and the process onward from there."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.likelihood.base import Likelihood
from proppa_jax.network.conservation import conservation_laws
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.ensemble import Paths
from proppa_jax.simulation.generator import key_of, path_seeds
from proppa_jax.simulation.observers import Recorder
from proppa_jax.simulation.readings import read_path
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.sampler import Options, PathSampler
from proppa_jax.simulation.status import Status


class Forecaster:
    """If `deterministic`, the likelihood's own path serves throughout. Otherwise exact jumps take over."""

    def __init__(
        self,
        network: Network,
        data: Observations,
        likelihood: Likelihood,
        times: np.ndarray,
        deterministic: bool,
    ) -> None:
        self._network, self._data, self._likelihood, self._times = network, data, likelihood, times
        self._last = np.full(len(data.labels), times[-1]) if deterministic else data.times[:, -1]
        self._onward = None
        if not deterministic:
            # The start is always given, so its own law, whether uncertain or stationary, plays no part.
            resumed = replace(network, stationary=False, initial=dict.fromkeys(network.species, sympy.S.Zero))
            self._onward = PathSampler(resumed, Recorder(resumed, network.entries, ()), Options())

    def __call__(self, seed: jax.Array, params: Mapping[str, Any], max_events: Any) -> Paths:
        """Every array has the series as its first axis."""
        last = self._last[:, None]
        stops = np.concatenate([np.minimum(self._times, last), last], axis=1)
        hidden = self._likelihood.hidden(key_of(~seed), params, stops)

        def of_series(seed: jax.Array, hidden: jax.Array, last: Any, constants: Any) -> Paths:
            network, numbers = self._network, self._network.resolve({**params, **constants})
            states, ending = self._continued(seed, numbers, hidden, last, max_events)
            lost = jnp.isnan(hidden).any()
            states, culprit = jnp.where(lost, jnp.nan, states), jnp.where(lost, -1, ending.culprit)
            status = jnp.where(lost, np.int32(Status.NO_HIDDEN_PATH), ending.status)
            readings = read_path(network, network.columns, numbers, self._times, states, seed)
            counts = states[:, : len(network.species)]
            return Paths(counts, readings, {}, status, ending.n_events, culprit, plain=())

        seeds = path_seeds(seed, jnp.arange(len(last)))
        return jax.vmap(of_series)(seeds, hidden, self._last, dict(self._data.constants))

    def _continued(
        self, seed: Any, numbers: Any, hidden: jax.Array, last: Any, max_events: Any
    ) -> tuple[Any, Ending]:
        if self._onward is None:
            return hidden[:-1], Ending.of_no_events()
        n_species = len(self._network.species)
        counts = jax.vmap(_Rounding(self._network))(hidden[:, :n_species])
        firings = jax.lax.cummax(jnp.maximum(jnp.round(hidden[:, n_species:]), 0.0), axis=0)
        outcome = self._onward(
            seed, numbers, jnp.maximum(self._times - last, 0.0), max_events, starts=counts[-1]
        )
        [later] = outcome.records
        later = later.at[:, n_species:].set(firings[-1] + jnp.cumsum(later[:, n_species:], axis=0))
        earlier = jnp.concatenate([counts, firings], axis=1)[:-1]
        return jnp.where((self._times <= last)[:, None], earlier, later), outcome.ending


class _Rounding:
    """Amounts from a Gaussian as counts. Each conserved total is restored from its largest member."""

    def __init__(self, network: Network) -> None:
        self._laws = conservation_laws(network).astype(float)

    def __call__(self, amounts: jax.Array) -> jax.Array:
        counts = jnp.maximum(jnp.round(amounts), 0.0)
        for law in self._laws:
            # Only a species that no other law holds can take up the difference freely.
            free = (np.abs(law) == 1) & ((self._laws != 0).sum(axis=0) == 1)
            if free.any():
                largest = jnp.argmax(jnp.where(free, counts, -1.0))
                counts = counts.at[largest].add(
                    jnp.asarray(law)[largest] * (jnp.round(law @ amounts) - law @ counts)
                )
        return jnp.maximum(counts, 0.0)
