"""What every step rule offers. A rule is plain `jax.numpy` on one path's scalars."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from proppa_jax.network.expressions import TIME
from proppa_jax.simulation.generator import Generator
from proppa_jax.simulation.status import Status

Numbers = Mapping[str, jax.Array]
Redraw = Callable[[Numbers, Generator], tuple[Numbers, Generator]]


class Start(NamedTuple):
    """All that a path starts from."""

    numbers: Numbers  # with the `variable_name` of each number that events change
    counts: Any  # one for each species
    time: jax.Array  # below 0 for a burn-in, during which laws read the time as 0
    generator: Generator
    max_events: jax.Array  # negative for a path that is not to run


class Ending(NamedTuple):
    status: jax.Array
    n_events: jax.Array
    culprit: jax.Array  # the reaction whose propensity was bad, the event that failed, or -1

    @staticmethod
    def of_no_events() -> "Ending":
        return Ending(jnp.int32(Status.FINISHED), jnp.int64(0), jnp.int32(-1))

    def unless(self, culprit: jax.Array, status: Status) -> "Ending":
        """This ending, or a failure with that status if there is a `culprit`."""
        return self._replace(
            status=jnp.where(culprit >= 0, jnp.int32(status), self.status),
            culprit=jnp.where(culprit >= 0, culprit, self.culprit),
        )


class StepRule(Protocol):
    """A rule knows reactions, and laws that read time. `Eventful` adds the model's events to any rule."""

    reads: set[str]  # the names that the laws read
    is_continuous: bool  # whether amounts may be fractional
    is_differentiable: bool

    def begin(self, start: Start) -> Any: ...

    def step(self, state: Any, until: jax.Array) -> Any:
        """Move a path that is not `due`."""

    def due(self, state: Any, until: jax.Array) -> jax.Array:
        """Whether `values` are those at the time `until`, or the path has failed."""

    def failed(self, state: Any) -> jax.Array: ...

    def values(self, state: Any) -> Numbers:
        """What expressions can read: the numbers and the network's `entries`, as a dict or `Packed`."""

    def resume(self, state: Any, time: jax.Array, changes: Numbers) -> Any:
        """Go on from `time`, at which the path is due, with new values for some species and numbers."""

    def restart_tallies(self, state: Any) -> Any: ...

    def finish(self, state: Any) -> Ending: ...


class ExactRule(StepRule, Protocol):
    """A step fires one jump at most, and then finds the time of the next."""

    def prepare(self, start: Start) -> Start:
        """The start that `begin` takes, from one with a vector of counts. It runs outside the executor."""

    def clock(self, state: Any) -> jax.Array:
        """The time of the next step, or NaN once the path has failed."""

    def resume(self, state: Any, time: jax.Array, changes: Numbers, jumped: Any = False) -> Any:
        """If `jumped`, the changes are a reaction's, and count as a jump."""


def idle_budget(max_events: jax.Array) -> jax.Array:
    """How many steps may fire no reaction, so that a path's work is bounded."""
    return 4 * jnp.clip(max_events, 0, 2**60) + 2**20


def at_time(values: Any, time: jax.Array) -> Numbers:
    """A rule's `values`, with the time as expressions read it."""
    return values | {TIME: jnp.maximum(time, 0.0)}


def unstacked(start: Start) -> Start:
    """From a vector of counts to the scalars that most rules begin with."""
    return start._replace(counts=tuple(start.counts))


def all_of(conditions: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.and_, conditions, jnp.asarray(True))
