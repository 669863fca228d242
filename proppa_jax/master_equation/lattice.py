"""A network as moves between whole-number states."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.network.expressions import TIME, Expr, as_written, names_in, tally_name
from proppa_jax.network.intervals import enclose
from proppa_jax.network.network import Network, Reaction
from proppa_jax.network.switches import Switches
from proppa_jax.network.timeline import starting_variables
from proppa_jax.simulation.kinetics import JumpLaw, jump_laws

# The host asks about states in batches of one size, so that one compiled function serves.
BATCH = 1024
# Later than any data, yet zero times it is zero.
_EVER = 1e30
_DOUBLE = np.dtype(np.float64)
_IDLE = Reaction("", {}, {}, sympy.S.Zero)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Compute now, in float64, even while the caller is being traced."""
    with jax.core.eval_context(), jax.enable_x64(), np.errstate(all="ignore"):
        yield


class Lattice:
    """A state's entries are the species, then the firings of each `counted` reaction.

    A law is the product of the factors that read the time and of those that do not.
    """

    def __init__(self, network: Network, counted: tuple[str, ...], is_held: bool = False) -> None:
        # Tables have a row for each reaction, and need one at least.
        network = network if network.reactions else replace(network, reactions=(_IDLE,))
        self.network, self._counted = network, counted
        self.entries = (*network.species, *map(tally_name, counted))
        fired = [[reaction.name == name for name in counted] for reaction in network.reactions]
        self.changes = np.hstack([network.stoichiometry, np.array(fired, dtype=np.int64)])
        self.is_tally = np.arange(len(self.entries)) >= len(network.species)
        self._is_held, self.is_timed = (
            is_held,
            not is_held and (bool(network.events) or network.laws_read_time),
        )
        splits = (_split(law) if self.is_timed else (law, sympy.S.One) for law in jump_laws(network))
        self._laws, timed = zip(*splits, strict=True)
        self._timed = {place: factor for place, factor in enumerate(timed) if factor != 1}
        self.switches = Switches(list(self._timed.values()), ())
        self.times_read_state = bool(names_in(*timed) & set(network.species))
        self._held = {place: self.switches.holding(factor) for place, factor in self._timed.items()}
        # The factors that vary between breaks, each with its reactions.
        self.smooth: dict[Expr, list[int]] = {}
        for place in [place for place, factor in self._held.items() if TIME in names_in(factor)]:
            self.smooth.setdefault(self._held.pop(place), []).append(place)
        self._at_each_probe = jax.jit(jax.vmap(self._possible, (0, None)))

    @functools.cached_property
    def at_outset(self) -> "Lattice":
        """With the time held at 0, before any event."""
        return Lattice(self.network, self._counted, is_held=True) if self.is_timed else self

    @functools.cached_property
    def untallied(self) -> "Lattice":
        """The same entries, with firings that leave the tallies as they are."""
        twin = copy.copy(self)
        twin.changes = self.changes * ~self.is_tally
        return twin

    def values(self, numbers: Mapping[str, Any], states: Any) -> dict[str, Any]:
        """What expressions read. The last axis of `states` runs over the entries."""
        if self._is_held:
            numbers = {**numbers, **starting_variables(self.network, numbers), TIME: 0.0}
        return {**numbers, **{name: states[..., place] for place, name in enumerate(self.entries)}}

    def shapes(self, numbers: Mapping[str, Any], states: jax.Array) -> jax.Array:
        """The propensities (reaction, state) without their `smooth` factors. `numbers` has the held jumps."""
        values = self.values(numbers, states)
        rows = self._timeless(values, len(states))
        for place, factor in self._held.items():
            law = self._laws[place]
            rows[place] = law.gated(rows[place] * _value(law, factor, values), values)
        return jnp.stack(rows)

    def factors(self, numbers: Mapping[str, Any], states: jax.Array, times: jax.Array) -> list[jax.Array]:
        """Each `smooth` factor, with axes (time, state), or (time, 1) if it reads no state."""
        values = self.values({**numbers, TIME: times[:, None]}, states)
        return [_value(self._laws[group[0]], factor, values) for factor, group in self.smooth.items()]

    def _timeless(self, values: Mapping[str, Any], n_states: int) -> list[jax.Array]:
        return [jnp.broadcast_to(law.propensity(values, _DOUBLE)[0], n_states) for law in self._laws]

    def _possible(self, numbers: Mapping[str, Any], states: jax.Array) -> jax.Array:
        """The propensities. For a law that reads the time, 1 if it may ever be positive, and else 0."""
        values = self.values(numbers, states)
        rows = self._timeless(values, len(states))
        for place, factor in self._timed.items():
            low, high = enclose(factor, values, jnp.float64(0), jnp.float64(_EVER))
            rows[place] = 1.0 * ((rows[place] > 0) & ~(high <= 0) | (rows[place] < 0) & ~(low >= 0))
        return jnp.stack(rows)

    def propensities_at(self, probes: Mapping[str, np.ndarray], states: np.ndarray) -> np.ndarray:
        """On the host, with axes (probe, reaction, state), for laws that do not read the time.

        `probes` holds an array for every number and variable.
        """
        return np.concatenate(list(self._batches(probes, states)), axis=-1)[..., : len(states)]

    def enabled(self, probes: Mapping[str, np.ndarray], states: np.ndarray) -> np.ndarray:
        """Whether each reaction can fire in each state, at any time and under any of the `probes`."""
        return np.hstack([(batch > 0).any(axis=0) for batch in self._batches(probes, states)])[
            :, : len(states)
        ]

    def _batches(self, probes: Mapping[str, np.ndarray], states: np.ndarray) -> Iterator[np.ndarray]:
        padded = np.zeros((len(states) // BATCH + 1, BATCH, len(self.entries)))
        padded.reshape(-1, len(self.entries))[: len(states)] = states
        probes = dict(probes) or {"": np.zeros(1)}
        return (np.asarray(self._at_each_probe(probes, batch)) for batch in padded)


def _split(law: JumpLaw) -> tuple[JumpLaw, Expr]:
    """The law without the factors that read the time, and those."""
    timed, others = sympy.sift(sympy.Mul.make_args(law.shape), lambda x: TIME in names_in(x), binary=True)
    with as_written():
        return replace(law, shape=sympy.Mul(*others)) if timed else law, sympy.Mul(*timed)


def _value(law: JumpLaw, factor: Expr, values: Mapping[str, Any]) -> jax.Array:
    """Of one of a law's factors, rounded as the whole law would be."""
    return replace(law, rate=sympy.S.One, shape=factor, gates={}).propensity(values, _DOUBLE)[0]


@functools.lru_cache(maxsize=32)
def lattice_of(network: Network, counted: tuple[str, ...] = ()) -> Lattice:
    return Lattice(network, counted)
