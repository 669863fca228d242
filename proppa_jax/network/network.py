"""The checked, symbolic form of a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import sympy
from numpyro.distributions import Distribution

from proppa_jax.errors import ProppaError
from proppa_jax.network.expressions import (
    TIME,
    Expr,
    evaluate,
    names_followed,
    names_in,
    substituted,
    symbol,
    tally_name,
    variable_name,
)
from proppa_jax.network.functions import Table
from proppa_jax.network.intervals import may_hold

COUNT_FAMILIES = ("Poisson", "Binomial", "NegativeBinomial")


@dataclass(frozen=True)
class Reaction:
    """`law` is the whole propensity. A species may stand on both sides."""

    name: str
    reactants: Mapping[str, int]
    products: Mapping[str, int]
    law: Expr

    def change(self, species: str) -> int:
        return self.products.get(species, 0) - self.reactants.get(species, 0)


@dataclass(frozen=True)
class Random:
    """A distribution whose arguments are expressions, such as `Poisson(2 * m)`."""

    family: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Measure:
    """The noise on one data column, or for `Distance` on several at once."""

    columns: tuple[str, ...]
    noise: Random


@dataclass(frozen=True)
class Event:
    """Sets species and numbers, all at once, from the values just before it.

    Events of one instant run in the order of their declaration. A timed event has a `time`, an expression
    of numbers as they start. Any other fires each time that its `condition` becomes true.
    """

    label: str  # as in "at 5", for messages
    assignments: Mapping[str, Expr]
    time: Expr | None = None
    condition: Expr | None = None
    fires_initially: bool = False  # if the condition already holds at the start


@dataclass(frozen=True, eq=False)
class Network:
    """Species, constants, priors, definitions and observables share one namespace.

    Networks compare by identity, so that compiled code can be cached for each.
    """

    species: tuple[str, ...]
    reactions: tuple[Reaction, ...]
    initial: Mapping[str, Expr | Random | Distribution]
    constants: Mapping[str, float] = field(default_factory=dict)
    priors: Mapping[str, Distribution] = field(default_factory=dict)
    # Each reads only the entries before it. One that reads a species or the time tracks the state.
    definitions: Mapping[str, Expr] = field(default_factory=dict)
    # The definitions that are also data columns.
    observables: tuple[str, ...] = ()
    measures: tuple[Measure, ...] = ()
    # The variance of Gaussian noise on every column that has no measure.
    obs_noise: float | None = None
    # The numbers that were folded into a stoichiometry or a prior, each with what it fixes.
    structural: Mapping[str, str] = field(default_factory=dict)
    # Whether time 0 finds the process in the law that the initial state settles to.
    stationary: bool = False
    events: tuple[Event, ...] = ()
    # The least and the most of each species that has bounds. The most may be infinite.
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The order of the amounts in results, where some are definitions rather than species.
    listing: tuple[str, ...] = ()
    # Why the amounts are not counts, if so. It follows "This model has only rate equations:".
    deterministic: str | None = None

    @cached_property
    def amounts(self) -> tuple[str, ...]:
        """What results call species: those that reactions or events may change, and those that rules give."""
        return self.listing or self.species

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The numbers that events change. Each starts as its number, and is read as its `variable_name`."""
        targets = (name for event in self.events for name in event.assignments)
        return tuple(dict.fromkeys(name for name in targets if name not in self.species))

    @cached_property
    def laws_read_time(self) -> bool:
        return TIME in self.sources(*names_in(*(reaction.law for reaction in self.reactions)))

    @cached_property
    def inputs(self) -> tuple[type[Table], ...]:
        return tuple(type(value) for value in self.definitions.values() if isinstance(value, Table))

    @cached_property
    def stoichiometry(self) -> np.ndarray:
        """The net changes, with axes (reaction, species)."""
        places = {name: place for place, name in enumerate(self.species)}
        changes = np.zeros((len(self.reactions), len(places)), np.int64)
        for row, reaction in zip(changes, self.reactions, strict=True):
            for name in (*reaction.reactants, *reaction.products):
                row[places[name]] = reaction.change(name)
        return changes

    @cached_property
    def dynamic(self) -> frozenset[str]:
        """The names whose values change along a path. A number that events change names only its start."""
        tallies = (tally_name(reaction.name) for reaction in self.reactions)
        names = {*self.species, TIME, *tallies, *map(variable_name, self.variables)}
        for name, definition in self.definitions.items():
            if names_in(definition) & names:
                names.add(name)
        return frozenset(names)

    @cached_property
    def derived(self) -> tuple[str, ...]:
        """The definitions that are numbers."""
        return tuple(name for name in self.definitions if name not in self.dynamic)

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """Every name that `params` may set."""
        return (*self.priors, *self.constants, *self.derived)

    @cached_property
    def measured(self) -> tuple[str, ...]:
        return tuple(column for measure in self.measures for column in measure.columns)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Everything that data can hold. A measure hides its namesake."""
        return tuple(dict.fromkeys((*self.measured, *self.observables, *self.amounts)))

    @cached_property
    def counted(self) -> tuple[Reaction, ...]:
        """The reactions whose firings a measure or an observable reads."""
        arguments = (argument for measure in self.measures for argument in measure.noise.arguments)
        read = names_in(*self.definitions.values(), *arguments)
        return tuple(reaction for reaction in self.reactions if tally_name(reaction.name) in read)

    @cached_property
    def entries(self) -> tuple[str, ...]:
        """What a path's state holds: the species, then a tally for each counted reaction."""
        return (*self.species, *(tally_name(reaction.name) for reaction in self.counted))

    @cached_property
    def changes(self) -> np.ndarray:
        """What each reaction adds to each of the `entries`, with axes (reaction, entry)."""
        fired = [[reaction is counted for counted in self.counted] for reaction in self.reactions]
        return np.hstack(
            [self.stoichiometry, np.array(fired, np.int64).reshape(len(fired), len(self.counted))]
        )

    @cached_property
    def held(self) -> "Network":
        """The same with the time held at 0, and so with no events."""
        before = replace(self, events=())
        laws = (substituted(before.expanded(each.law), {TIME: sympy.S.Zero}) for each in self.reactions)
        reactions = tuple(replace(each, law=law) for each, law in zip(self.reactions, laws, strict=True))
        return replace(before, reactions=reactions) if self.events or self.laws_read_time else self

    def sources(self, *names: str, given: Collection[str] = ()) -> set[str]:
        """The names, and all that they read through definitions other than the `given` ones."""
        found, waiting = set(), list(names)
        while waiting:
            name = waiting.pop()
            if name not in found and name in self.definitions and name not in given:
                waiting += names_in(self.definitions[name])
            found.add(name)
        return found

    def expanded(self, expression: Expr) -> Expr:
        """The expression in species, tallies, variables, time and numbers only."""
        return substituted(expression, self._expansions)

    @cached_property
    def _expansions(self) -> dict[str, Expr]:
        found: dict[str, Expr] = {name: symbol(variable_name(name)) for name in self.variables}
        for name, definition in self.definitions.items():
            if name not in self.variables and (
                name in self.dynamic or names_followed(definition) & found.keys()
            ):
                found[name] = substituted(definition, found)
        return found

    @cached_property
    def limits(self) -> np.ndarray:
        """The least, then the most, of each species."""
        return np.array([self.bounds.get(name, (0, np.inf)) for name in self.species], float).T

    def on_range(self, reaction: Reaction, species: str) -> tuple[float, float]:
        """The least and the most of a species at which a jump process lets a reaction fire."""
        (lower, upper), change = self.bounds.get(species, (0, np.inf)), reaction.change(species)
        least = max(reaction.reactants.get(species, 0), lower - change if change < 0 else 0)
        return least, upper - change if change > 0 else np.inf

    def require_counts(self, method: str) -> None:
        if self.deterministic:
            raise ProppaError(
                f"The method '{method}' needs a jump process. This model has only rate equations: "
                f"{self.deterministic}"
            )

    def require_timed_events(self, method: str) -> None:
        for event in self.events:
            if event.time is None:
                raise ProppaError(
                    f"The method '{method}' cannot honour '{event.label}', which depends on the exact path. "
                    "Use 'ssa' to simulate and 'abc' to fit, or 'ode' for either."
                )

    def require_rest_without_events(self, advice: str) -> None:
        for event in self.events:
            if event.condition is not None and may_hold(self.expanded(event.condition), {}, 0.0):
                raise ProppaError(
                    f"'{event.label}' may fire before time 0, so a stationary start cannot be found. "
                    f"Add '& time > 0' to its condition, or {advice}."
                )

    def require_inputs_until(self, end: float) -> None:
        for table in self.inputs:
            if table.times[0] > 0 or table.times[-1] < end:
                raise ProppaError(
                    f"The input '{table.label}' runs from {table.times[0]:g} to {table.times[-1]:g}, "
                    f"but the process runs from 0 to {end:g}. Add rows to its table."
                )

    def resolve(self, params: Mapping[str, Any], xp: ModuleType = jnp) -> dict[str, Any]:
        """The value of every number that follows from `params` and the model's constants."""
        values = {**self.constants, **params}
        for name in self.derived:
            if name not in values and names_in(self.definitions[name]) <= values.keys():
                values[name] = evaluate(self.definitions[name], values, xp)
        return values
