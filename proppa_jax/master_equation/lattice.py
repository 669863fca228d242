"""A network as moves between whole-number states."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.network.expressions import tally_name
from proppa_jax.network.network import Network
from proppa_jax.simulation.kinetics import jump_laws

# The host asks about states in batches of one size, so that one compiled function serves.
BATCH = 1024


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Compute now, in float64, even while the caller is being traced."""
    with jax.core.eval_context(), jax.enable_x64(), np.errstate(all="ignore"):
        yield


class Lattice:
    """A state's entries are the species, then the firings of each `counted` reaction."""

    def __init__(self, network: Network, counted: tuple[str, ...]) -> None:
        self.network = network
        self.entries = (*network.species, *map(tally_name, counted))
        fired = [[reaction.name == name for name in counted] for reaction in network.reactions]
        self.changes = np.hstack([network.stoichiometry, np.array(fired, dtype=np.int64)])
        self.is_tally = np.arange(len(self.entries)) >= len(network.species)
        self._laws = jump_laws(network)
        self._at_each_probe = jax.jit(jax.vmap(self.propensities, (0, None)))

    @functools.cached_property
    def untallied(self) -> "Lattice":
        """The same entries, with firings that leave the tallies as they are."""
        twin = copy.copy(self)
        twin.changes = self.changes * ~self.is_tally
        return twin

    def values(self, numbers: Mapping[str, Any], states: Any) -> dict[str, Any]:
        """What expressions read. The last axis of `states` runs over the entries."""
        return {**numbers, **{name: states[..., place] for place, name in enumerate(self.entries)}}

    def propensities(self, numbers: Mapping[str, Any], states: jax.Array) -> jax.Array:
        """The axes are (reaction, state)."""
        values, dtype = self.values(numbers, states), np.dtype(np.float64)
        return jnp.stack(
            [jnp.broadcast_to(law.propensity(values, dtype)[0], len(states)) for law in self._laws]
        )

    def propensities_at(self, probes: Mapping[str, np.ndarray], states: np.ndarray) -> np.ndarray:
        """On the host, with axes (probe, reaction, state). `probes` holds an array for every number."""
        return np.concatenate(list(self._batches(probes, states)), axis=-1)[..., : len(states)]

    def enabled(self, probes: Mapping[str, np.ndarray], states: np.ndarray) -> np.ndarray:
        """Whether each reaction can fire in each state, under any of the `probes`."""
        return np.hstack([(batch > 0).any(axis=0) for batch in self._batches(probes, states)])[
            :, : len(states)
        ]

    def _batches(self, probes: Mapping[str, np.ndarray], states: np.ndarray) -> Iterator[np.ndarray]:
        padded = np.zeros((len(states) // BATCH + 1, BATCH, len(self.entries)))
        padded.reshape(-1, len(self.entries))[: len(states)] = states
        probes = dict(probes) or {"": np.zeros(1)}
        return (np.asarray(self._at_each_probe(probes, batch)) for batch in padded)


@functools.lru_cache(maxsize=32)
def lattice_of(network: Network, counted: tuple[str, ...] = ()) -> Lattice:
    return Lattice(network, counted)
