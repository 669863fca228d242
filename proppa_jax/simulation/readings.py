"""What would be observed along a path whose states came from elsewhere: a solver, or a smoother.

States have the axes (time, entry), and the entries are `state_names`. A tally holds the firings so far.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from proppa_jax.network import timeline
from proppa_jax.network.expressions import TIME, evaluate, names_in, symbol
from proppa_jax.network.network import Network
from proppa_jax.simulation.generator import path_seeds, seeded
from proppa_jax.simulation.noise import ColumnReader
from proppa_jax.simulation.uncertainty import NOISE_STREAM


def state_names(network: Network) -> tuple[str, ...]:
    return (*network.species, *timeline.carried_variables(network), *network.entries[len(network.species) :])


def values_at(
    network: Network, numbers: Mapping[str, Any], time: Any, state: Any, read: Collection[str]
) -> dict[str, Any]:
    """Enough for expanded expressions that `read` these names. The state may lack its tallies."""
    entries = dict(zip(state_names(network), state, strict=False))
    return {**numbers, **timeline.variables_at(network, numbers, time, read), **entries, TIME: time}


def amounts_at(network: Network, numbers: Mapping[str, Any], time: Any, state: Any) -> jax.Array:
    """The values of `network.amounts`."""
    rules = [network.expanded(symbol(name)) for name in network.amounts]
    values = values_at(network, numbers, time, state, names_in(*rules))
    return jnp.array([evaluate(rule, values) for rule in rules], float)


def amounts_along(network: Network, numbers: Mapping[str, Any], times: Any, states: Any) -> jax.Array:
    """(time, amount)."""
    if network.amounts == network.species:
        return states[:, : len(network.species)]
    return _where_known(
        states, jax.vmap(lambda *row: amounts_at(network, numbers, *row))(jnp.asarray(times), states)
    )


def read_path(
    network: Network, columns: Sequence[str], numbers: Mapping[str, Any], times: Any, states: Any, seed: Any
) -> jax.Array:
    """(time, column)."""
    reader, n_lasting = (
        ColumnReader(network, columns, continuous=True),
        states.shape[1] - len(network.counted),
    )
    recounted = jnp.diff(states[:, n_lasting:], axis=0, prepend=0.0)
    states = jnp.concatenate([states[:, :n_lasting], recounted], axis=1)

    def read_row(time: jax.Array, state: jax.Array, seed: jax.Array) -> jax.Array:
        values = values_at(network, numbers, time, state, reader.reads)
        return jnp.stack(reader(values, seeded(seed, NOISE_STREAM))[0])

    if not columns:
        return states[:, :0]
    seeds = path_seeds(seed, jnp.arange(len(states)))
    return _where_known(states, jax.vmap(read_row)(jnp.asarray(times), states, seeds))


def _where_known(states: jax.Array, outputs: jax.Array) -> jax.Array:
    """After a failure, even what reads only the time is NaN."""
    return jnp.where(jnp.isnan(states).any(axis=1, keepdims=True), jnp.nan, outputs)
