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
from proppa_jax.network.expressions import TIME, symbol, variable_name
from proppa_jax.network.functions import Above, Both
from proppa_jax.network.network import Event, Network
from proppa_jax.network.observations import Observations
from proppa_jax.network.timeline import starting_variables
from proppa_jax.simulation.ensemble import Paths
from proppa_jax.simulation.generator import key_of, path_seeds
from proppa_jax.simulation.observers import Recorder
from proppa_jax.simulation.readings import amounts_along, read_path, state_names, values_at
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.sampler import Options, PathSampler
from proppa_jax.simulation.status import Status

# A number that no model can name: the instant just after a series' last row.
_RESUMED = "resumed()"


class Forecaster:
    """If `deterministic`, the likelihood's own path serves throughout. Otherwise exact jumps take over.

    The likelihood is of the `history`, a network that may lack the events after the last row.
    """

    def __init__(
        self,
        network: Network,
        history: Network,
        data: Observations,
        likelihood: Likelihood,
        times: np.ndarray,
        deterministic: bool,
    ) -> None:
        self._network, self._data, self._likelihood, self._times = network, data, likelihood, times
        self._last = np.full(len(data.labels), times[-1]) if deterministic else data.times[:, -1]
        self._history, self._onward = history, None
        if not deterministic:
            # The start is always given, so its own law, whether uncertain or stationary, plays no part.
            resumed = replace(
                network,
                stationary=False,
                initial=dict.fromkeys(network.species, sympy.S.Zero),
                constants={**network.constants, _RESUMED: 0.0},
                events=tuple(map(_once_resumed, network.events)),
            )
            self._onward = PathSampler(resumed, Recorder(resumed, state_names(network), ()), Options())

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
            counts = amounts_along(network, numbers, self._times, states)
            return Paths(counts, readings, {}, status, ending.n_events, culprit, plain=())

        seeds = path_seeds(seed, jnp.arange(len(last)))
        return jax.vmap(of_series)(seeds, hidden, self._last, dict(self._data.constants))

    def _continued(
        self, seed: Any, numbers: Any, hidden: jax.Array, last: Any, max_events: Any
    ) -> tuple[Any, Ending]:
        if self._onward is None:
            return hidden[:-1], Ending.of_no_events()
        network, n_species = self._network, len(self._network.species)
        names, n_tallies = state_names(network), len(network.counted)
        n_lasting, tallies = len(names) - n_tallies, hidden[:, hidden.shape[1] - n_tallies :]
        counts = jax.vmap(_Rounding(network))(hidden[:, :n_species])
        firings = jax.lax.cummax(jnp.maximum(jnp.round(tallies), 0.0), axis=0)

        def variables_at(time: jax.Array, state: jax.Array) -> dict[str, jax.Array]:
            starts = starting_variables(network, numbers)
            values = starts | values_at(self._history, numbers, time, state, starts)
            return {name: values[name] for name in starts}

        variables = jax.vmap(variables_at)(jnp.append(jnp.minimum(self._times, last), last), hidden)
        outcome = self._onward(
            seed,
            {**numbers, _RESUMED: last * (1 + 1e-14) + 1e-100},
            jnp.maximum(self._times, last),
            max_events,
            starts=counts[-1],
            since=last,
            variables={name: variables[variable_name(name)][-1] for name in network.variables},
        )
        [later] = outcome.records
        later = later.at[:, n_lasting:].set(firings[-1] + jnp.cumsum(later[:, n_lasting:], axis=0))
        earlier = jnp.column_stack(
            [counts, *(variables[name] for name in names[n_species:n_lasting]), firings]
        )
        return jnp.where((self._times <= last)[:, None], earlier[:-1], later), outcome.ending


def _once_resumed(event: Event) -> Event:
    """A condition is false until the last row, so the path must see it false first, or it would not fire."""
    if event.condition is None:
        return event
    return replace(event, condition=Both(Above(symbol(TIME), symbol(_RESUMED)), event.condition))


class _Rounding:
    """Amounts from a Gaussian as counts. Each conserved total is restored from the member with most room.

    Events may have changed a total, so it is taken from the amounts themselves.
    """

    def __init__(self, network: Network) -> None:
        self._laws = conservation_laws(network).astype(float)
        self._ranges = network.limits

    def __call__(self, amounts: jax.Array) -> jax.Array:
        counts = jnp.clip(jnp.round(amounts), *self._ranges)
        for law in self._laws:
            # Only a species that no other law holds can take up the difference freely.
            free = (np.abs(law) == 1) & ((self._laws != 0).sum(axis=0) == 1)
            if free.any():
                largest = jnp.argmax(
                    jnp.where(free, jnp.minimum(counts - self._ranges[0], self._ranges[1] - counts), -1.0)
                )
                counts = counts.at[largest].add(
                    jnp.asarray(law)[largest] * (jnp.round(law @ amounts) - law @ counts)
                )
        return jnp.clip(counts, *self._ranges)
