"""How a sampler resumes: it runs from its first line again, and skips what its journal holds.

    start = journal.once("start", find_start)         # a stage, which gets a journal of its own
    steps = journal.part("steps")
    state = steps.recall(start)                       # a loop
    while not finished(state):
        state = advanced(state, steps.part("step"))
        steps.keep(state)

What changes in place, such as a generator, is `carried`: it is noted with each state and put back with it.
So the code between two entries meets the same values in every attempt. Stored checkpoints hold the names
of the parts and the shapes of their states.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from proppa_jax.inference.checkpoint import Checkpoint

State = TypeVar("State")


class Carried(Protocol):
    def snapshot(self) -> Any:
        """A tree that later changes leave alone."""

    def restore(self, snapshot: Any) -> None: ...


class Journal:
    """With no checkpoint it keeps nothing. Each part may be used by a thread of its own."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self._checkpoint, self._lock = checkpoint, threading.Lock()
        self._entries: dict[str, Any] = dict((checkpoint and checkpoint.load()) or {})
        self._path = "/"
        self._carried: tuple[Carried, ...] = ()

    @property
    def is_kept(self) -> bool:
        return self._checkpoint is not None

    def part(self, name: str) -> "Journal":
        part = copy.copy(self)
        part._path = f"{self._path}{name}/"
        return part

    def carrying(self, *carried: Carried) -> "Journal":
        """The same part, with these in place of what it carried."""
        part = copy.copy(self)
        part._carried = carried
        return part

    def recall(self, otherwise: Any = None) -> Any:
        if self._path not in self._entries:
            return otherwise
        state, snapshots = self._entries[self._path]
        for carried, snapshot in zip(self._carried, snapshots, strict=True):
            carried.restore(snapshot)
        return state

    def keep(self, state: Any = None) -> None:
        """The state supersedes all that was kept in this one's parts. It must not change afterwards."""
        if self._checkpoint is None:
            return
        with self._lock:
            for path in [path for path in self._entries if path.startswith(self._path)]:
                del self._entries[path]
            self._entries[self._path] = state, [carried.snapshot() for carried in self._carried]
            self._checkpoint.keep(dict(self._entries))

    def once(self, name: str, work: Callable[["Journal"], State]) -> State:
        stage = self.part(name)
        if not (done := stage.recall()):
            stage.keep(done := [work(stage.part("work"))])
        return done[0]


NO_JOURNAL = Journal()


class CarriedGenerator:
    def __init__(self, rng: np.random.Generator) -> None:
        self._bits: Any = rng.bit_generator

    def snapshot(self) -> Any:
        return self._bits.state, self._bits.seed_seq.n_children_spawned

    def restore(self, snapshot: Any) -> None:
        self._bits.state, n_spawned = snapshot
        self._bits.seed_seq.spawn(n_spawned - self._bits.seed_seq.n_children_spawned)


class Rows:
    """A tree of arrays that only grow, so that `filled` can be kept at each step without a copy."""

    def __init__(self, filled: Any = None) -> None:
        self.filled = filled
        self._room = jax.tree.leaves(filled)
        self.size = len(self._room[0]) if self._room else 0

    def extend(self, rows: Any) -> None:
        leaves, structure = jax.tree.flatten(rows)
        room, end = self._room or [leaf[:0] for leaf in leaves], self.size + len(leaves[0])
        if end > len(room[0]):
            room = [np.concatenate([old, np.empty((end, *old.shape[1:]), old.dtype)]) for old in room]
        for array, leaf in zip(room, leaves, strict=True):
            array[self.size : end] = leaf
        self._room, self.size = room, end
        self.filled = jax.tree.unflatten(structure, [array[:end] for array in room])

    def append(self, row: Any) -> None:
        self.extend(jax.tree.map(lambda leaf: np.asarray(leaf)[None], row))
