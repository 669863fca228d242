"""What would be observed along a path whose states came from elsewhere: a solver, or a smoother."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from proppa_jax.network.expressions import TIME
from proppa_jax.network.network import Network
from proppa_jax.simulation.generator import path_seeds, seeded
from proppa_jax.simulation.noise import ColumnReader
from proppa_jax.simulation.uncertainty import NOISE_STREAM


def read_path(
    network: Network, columns: Sequence[str], numbers: Mapping[str, Any], times: Any, states: Any, seed: Any
) -> jax.Array:
    """(time, column), from states (time, entry): the species, then each counted reaction's firings so far."""
    reader, n_species = ColumnReader(network, columns, continuous=True), len(network.species)
    recounted = jnp.diff(states[:, n_species:], axis=0, prepend=0.0)
    states = jnp.concatenate([states[:, :n_species], recounted], axis=1)

    def read_row(time: jax.Array, state: jax.Array, seed: jax.Array) -> jax.Array:
        values = {**numbers, **dict(zip(network.entries, state, strict=True)), TIME: time}
        return jnp.stack(reader(values, seeded(seed, NOISE_STREAM))[0])

    if not columns:
        return states[:, :0]
    return jax.vmap(read_row)(jnp.asarray(times), states, path_seeds(seed, jnp.arange(len(states))))
