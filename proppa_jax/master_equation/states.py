"""The states that a process can reach, found on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from proppa_jax.errors import ProppaError
from proppa_jax.master_equation.lattice import BATCH, Lattice

MAX_STATES = 250_000
# A space that ends by itself within this many states is not worth truncating.
FEW_STATES = 4096
# In `Space.cuts`, a reaction that cannot fire.
OFF = -1
EVERY_ENTRY = np.int32(2**31 - 1)


class SpaceTooLarge(ProppaError):
    """The master equation needs more states or steps than are allowed. Another method may serve."""


def refuse_size(need: str) -> NoReturn:
    raise SpaceTooLarge(
        f"The master equation needs {need}. Use an approximation, such as method='lna', "
        "or simulation, as in pj.simulate and method='abc'."
    )


def entry_bits(n_entries: int) -> np.ndarray:
    """Sets of entries are bits of an int32. Entries that share a bit only grow together."""
    return (1 << np.arange(n_entries) % 31).astype(np.int32)


class Box(NamedTuple):
    """The least and greatest count of each entry."""

    low: np.ndarray
    high: np.ndarray

    def beyond(self, states: np.ndarray) -> np.ndarray:
        return (states < self.low) | (states > self.high)

    def crossed(self, states: np.ndarray, axis: int | None = -1) -> Any:
        """The bits of the entries that are beyond the box."""
        return np.bitwise_or.reduce(self.beyond(states) * entry_bits(len(self.low)), axis=axis)

    def hull(self, other: "Box") -> "Box":
        """NaN stands for no bound of its own."""
        return Box(np.fmin(self.low, other.low), np.fmax(self.high, other.high))

    def widened(self, lattice: Lattice, growth: np.ndarray) -> "Box":
        """By a few jumps and Poisson deviations, times each entry's `growth`, which may be inf."""
        margin = growth * (12 + 2 * np.abs(lattice.changes).max(axis=0) + 3 * np.sqrt(np.abs(self.high)))
        return Box(np.maximum(np.floor(self.low - margin), 0), np.ceil(self.high + margin))


@dataclass(frozen=True, eq=False)
class Space:
    states: np.ndarray  # (state, entry)
    # (reaction, state): OFF, or the bits of the entries in which the jump leaves the truncation, if any.
    cuts: np.ndarray
    changes: np.ndarray  # (reaction, entry)

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def cut_entries(self) -> int:
        return int(np.bitwise_or.reduce(self.cuts[self.cuts > 0]))

    @cached_property
    def targets(self) -> np.ndarray:
        """(reaction, state): where each jump lands, or -1 if that is nowhere in the space."""
        return np.where(self.cuts == OFF, -1, self.locate(self.states + self.changes[:, None]))

    @cached_property
    def sources(self) -> np.ndarray:
        """(reaction, state): where each jump comes from, or -1."""
        sources = np.full(self.cuts.shape, -1)
        reactions, states = np.nonzero(self.targets >= 0)
        sources[reactions, self.targets[reactions, states]] = states
        return sources

    def locate(self, states: np.ndarray) -> np.ndarray:
        """The index of each state, or -1."""
        own, wanted = state_keys(self.states), state_keys(states)
        if not len(own):
            return np.full(wanted.shape, -1)
        order = np.argsort(own)
        places = order[np.searchsorted(own[order], wanted).clip(max=len(own) - 1)]
        return np.where(own[places] == wanted, places, -1)


Useful = Callable[[np.ndarray], np.ndarray]


def all_useful(states: np.ndarray) -> np.ndarray:
    return np.ones(states.shape[:-1], bool)


def explore(
    lattice: Lattice,
    probes: Mapping[str, np.ndarray],
    starts: np.ndarray,
    box: Box,
    max_states: int,
    useful: Useful = all_useful,
) -> Space:
    """The states that `starts` reach inside `box`. A jump to one that is not `useful` is no loss."""
    seen: set[int] = set()
    found = [np.zeros((0, len(lattice.entries)), np.int64)]
    candidates = starts[useful(starts) & ~box.beyond(starts).any(axis=-1)]
    while len(candidates):
        keys, firsts = np.unique(state_keys(candidates), return_index=True)
        frontier = candidates[firsts[[key not in seen for key in keys.tolist()]]]
        seen.update(keys.tolist())
        found.append(frontier)
        if len(seen) > max_states:
            refuse_size(f"more than {max_states:,} states")
        reactions, origins = np.nonzero(lattice.enabled(probes, frontier))
        # A thin frontier repeats each jump many times at once, or a long chain would take a round a state.
        repeats = np.arange(1, max(BATCH // (len(origins) + 1), 1) + 1)
        runs = frontier[origins, None] + repeats[:, None] * lattice.changes[reactions, None]
        allowed = useful(runs) & ~box.beyond(runs).any(axis=-1)
        if len(repeats) > 1 and len(origins):
            onward = lattice.enabled(probes, runs.reshape(-1, runs.shape[-1])).reshape(-1, *allowed.shape)
            allowed[:, 1:] &= onward[reactions, np.arange(len(origins)), :-1]
        candidates = runs[np.logical_and.accumulate(allowed, axis=1)]

    return space_of(lattice, probes, distinct(np.concatenate(found)), box, useful)


def space_of(
    lattice: Lattice,
    probes: Mapping[str, np.ndarray],
    states: np.ndarray,
    box: Box,
    useful: Useful,
) -> Space:
    """The `states` must hold all that they reach inside `box`."""
    if lattice.smooth and len(states):
        # Sorted by the widest entry first, a jump spans few places, and the series stays in the cache.
        states = states[np.lexsort(states.T[np.argsort(np.ptp(states, axis=0))])]
    landings = states + lattice.changes[:, None]
    cuts = np.where(lattice.enabled(probes, states), box.crossed(landings) * useful(landings), OFF)
    return Space(states, cuts, lattice.changes)


def at_rest(lattice: Lattice, states: np.ndarray) -> Space:
    """States in which no time passes."""
    return Space(states, np.full((len(lattice.changes), len(states)), OFF), lattice.changes)


def distinct(states: np.ndarray) -> np.ndarray:
    """In lexical order, which keeps the two ends of a jump near in memory."""
    states = states[np.unique(state_keys(states), return_index=True)[1]]
    return states[np.lexsort(states.T[::-1])]


def state_keys(states: Any) -> Any:
    """A 64-bit hash. Two among a million states share one with probability 3e-8."""
    words = np.random.PCG64(0).random_raw(states.shape[-1]) | np.uint64(1)
    return states.astype(np.uint64) @ words
