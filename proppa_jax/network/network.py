"""The checked, symbolic form of a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in, substituted, tally_name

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

    @cached_property
    def stoichiometry(self) -> np.ndarray:
        """The net changes, with axes (reaction, species)."""
        changes = [[reaction.change(name) for name in self.species] for reaction in self.reactions]
        return np.array(changes, dtype=np.int64).reshape(len(self.reactions), len(self.species))

    @cached_property
    def dynamic(self) -> frozenset[str]:
        """The names whose values change along a path."""
        names = {*self.species, TIME, *(tally_name(reaction.name) for reaction in self.reactions)}
        for name, definition in self.definitions.items():
            if names_in(definition) & names:
                names.add(name)
        return frozenset(names)

    @cached_property
    def derived(self) -> tuple[str, ...]:
        """The definitions that stay constant along a path."""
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
        return tuple(dict.fromkeys((*self.measured, *self.observables, *self.species)))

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

    def sources(self, *names: str, given: Collection[str] = ()) -> set[str]:
        """The names, and all that they read through definitions other than the `given` ones."""
        found = set(names)
        for name, definition in reversed(list(self.definitions.items())):
            if name in found and name not in given:
                found |= names_in(definition)
        return found

    def expanded(self, expression: Expr) -> Expr:
        """The expression in species, tallies, time and numbers only."""
        while moving := names_in(expression) & self.dynamic & self.definitions.keys():
            expression = substituted(expression, {name: self.definitions[name] for name in moving})
        return expression

    def resolve(self, params: Mapping[str, Any], xp: ModuleType = jnp) -> dict[str, Any]:
        """The value of every number that follows from `params` and the model's constants."""
        values = {**self.constants, **params}
        for name in self.derived:
            if name not in values and names_in(self.definitions[name]) <= values.keys():
                values[name] = evaluate(self.definitions[name], values, xp)
        return values
