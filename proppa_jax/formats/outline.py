"""A model's names and definitions, which are enough to tell what an expression reads and what is fixed."""

import math
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from proppa_jax.formats import syntax
from proppa_jax.formats.description import Description
from proppa_jax.formats.source import Place
from proppa_jax.formats.translation import Scope
from proppa_jax.network import priors
from proppa_jax.network.expressions import TIME, Expr, evaluate, names_followed, names_in, symbol, tally_name
from proppa_jax.network.functions import table
from proppa_jax.network.network import Network
from proppa_jax.network.printing import name_text

# How far arithmetic on constants may leave a number from the whole number that was meant.
ROUNDING = 1e-9


def is_distribution(node: syntax.Node) -> bool:
    if isinstance(node, syntax.Call):
        return node.function in priors.FAMILIES
    return isinstance(node, syntax.Given | syntax.Truncation)


class Outline:
    def __init__(
        self, description: Description, species: tuple[str, ...], reactions: Mapping[str, Sequence[str]]
    ) -> None:
        self.scope = Scope(dict.fromkeys([*description.names, *species]), reactions, description.copies)
        self.tallies = {tally_name(name) for variants in reactions.values() for name in variants}
        # What changes along a path, apart from the numbers that events set.
        self.state = {*species, *self.tallies, TIME}
        # Where an event first sets each name.
        self.targets = {
            self.scope.resolved(target): target.place
            for event in reversed(description.events)
            for target, _ in event.assignments
        }
        self.structural: dict[str, str] = {}
        self.network = self._define(description.definitions, species)
        with np.errstate(all="ignore"):
            self.values = self.network.resolve({}, np)
        # For each number that an event sets, and each definition that follows one: that number.
        self._leaders = {name: name for name in self.targets if name not in self.state}
        for name, definition in self.network.definitions.items():
            if leader := self.leader(definition):
                self._leaders.setdefault(name, leader)

    def _define(self, written: Mapping[str, syntax.Definition], species: tuple[str, ...]) -> Network:
        constants, definitions = {}, {}
        for name, definition in written.items():
            is_output = definition.observable or definition.is_amount
            if isinstance(rows := definition.value, syntax.Table):
                definitions[name] = table(name, rows.times, rows.levels, rows.is_linear)(symbol(TIME))
            elif is_output or not is_distribution(definition.value):
                expression = self.scope.translate(definition.value)
                if is_output or expression.free_symbols:
                    definitions[name] = expression
                else:
                    constants[name] = float(expression)
        reads = {name: sorted(names_in(value) & definitions.keys()) for name, value in definitions.items()}
        try:
            order = list(TopologicalSorter(reads).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise written[cycle[0]].place.error(
                f"'{cycle[0]}' is defined in terms of itself: {' -> '.join(cycle)}. Break the cycle."
            ) from None
        ruled = {name for name, definition in written.items() if definition.is_amount}
        amounts = ruled.union(species)
        return Network(
            species=species,
            reactions=(),
            initial={},
            constants=constants,
            definitions={name: definitions[name] for name in _keeping_order(list(definitions), order, reads)},
            observables=tuple(name for name, definition in written.items() if definition.observable),
            listing=tuple(name for name in self.scope.names if name in amounts) if ruled else (),
        )

    def first_read(self, expression: Expr, among: Collection[str]) -> str | None:
        """One of these names that the expression reads, also through definitions, as a model spells it."""
        read = [name for name in self.network.sources(*names_in(expression)) if name in among]
        return name_text(min(read)) if read else None

    def refuse_reading(self, expression: Expr, banned: Collection[str], place: Place, message: str) -> None:
        if name := self.first_read(expression, banned):
            raise place.error(message.format(name))

    def leader(self, expression: Expr) -> str | None:
        """A number that an event sets, and that the expression follows."""
        followed = names_followed(expression) & self._leaders.keys() if self._leaders else ()
        return self._leaders[min(followed)] if followed else None

    def value_if_fixed(self, expression: Expr) -> float | None:
        """With every number as it starts."""
        if not names_in(expression) <= self.values.keys():
            return None
        with np.errstate(all="ignore"):
            return float(evaluate(expression, self.values, np))

    def fold(self, node: syntax.Node, purpose: str) -> float:
        """The value of an expression that is fixed when the model is built."""
        if isinstance(node, syntax.Number) and math.isfinite(node.value):
            return node.value
        expression = self.scope.translate(node)
        sources = sorted(self.network.sources(*names_in(expression)))
        value = self.value_if_fixed(expression)
        if value is None:
            varying = next(name for name in sources if name not in (*self.values, *self.network.definitions))
            raise node.place.error(
                f"Only numbers and constants may set {purpose}, and '{name_text(varying)}' is not fixed."
            )
        if leader := self.leader(expression):
            raise self.targets[leader].error(
                f"An event cannot set '{leader}', because it fixes {purpose} ({node.place}). "
                f"Use another name, or write initial({leader}) there."
            )
        for name in sources:
            self.structural.setdefault(name, purpose)
        return value

    def limit(self, node: syntax.Node, purpose: str) -> float:
        """As `fold`, for the end of a range, which may be `inf`."""
        match node:
            case syntax.Name(name="inf") if "inf" not in self.scope.names:
                return math.inf
            case syntax.Sum(terms=(("-", operand),)):
                return -self.limit(operand, purpose)
        return self.fold(node, purpose)

    def check_starts(self) -> None:
        """Call this once everything is translated."""
        for node in self.scope.starts:
            self.refuse_reading(
                self.scope.translate(node),
                self.state,
                node.place,
                f"initial takes a number, and '{node.name}' changes along a path. "
                "Give the starting value a name of its own, and read that.",
            )


def _keeping_order(declared: list[str], order: list[str], reads: Mapping[str, list[str]]) -> list[str]:
    """The declared order where that already puts each name after those that it reads."""
    position = {name: index for index, name in enumerate(declared)}
    ordered = all(position[read] < position[name] for name in declared for read in reads[name])
    return declared if ordered else order
