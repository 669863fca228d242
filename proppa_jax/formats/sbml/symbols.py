"""What each id of an SBML model stands for, along a path and at its start.

In model text a species' name is its amount, times `molecules_per_unit` if there is one. In SBML's formulas it
is an amount or a concentration, in the file's units.
"""

import math
import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

import libsbml
import numpy as np
import sympy

from proppa_jax.errors import ProppaError
from proppa_jax.formats.parser import parse_value
from proppa_jax.formats.sbml.annotation import GATE, Annotation
from proppa_jax.formats.sbml.document import Document
from proppa_jax.formats.sbml.mathml import MathReader, literal
from proppa_jax.formats.sbml.names import Names
from proppa_jax.formats.source import Source
from proppa_jax.formats.translation import Scope
from proppa_jax.network.expressions import TIME, Expr, evaluate, names_followed, names_in, substituted, symbol
from proppa_jax.network.printing import expression_text


class _Explained(ProppaError):
    """Its message already names an element."""


def references(reaction: Any) -> Iterator[tuple[Any, int]]:
    """Each reactant with -1, and each product with 1."""
    yield from ((reference, -1) for reference in reaction.getListOfReactants())
    yield from ((reference, 1) for reference in reaction.getListOfProducts())


def _by_id(*lists: Any) -> dict[str, Any]:
    return {element.getId(): element for elements in lists for element in elements if element.isSetId()}


def _formulas(elements: Any, target: str) -> dict[str, Any]:
    """An element with no formula has no effect."""
    return {getattr(element, target)(): element.getMath() for element in elements if element.isSetMath()}


class Symbols:
    def __init__(self, document: Document, kept: Annotation | None, molecules_per_unit: float | None) -> None:
        model = self.model = document.model
        self.species, self.reactions = _by_id(model.getListOfSpecies()), _by_id(model.getListOfReactions())
        stoichiometries = [entry for reaction in self.reactions.values() for entry, _ in references(reaction)]
        self.numbers = _by_id(
            model.getListOfCompartments(),
            model.getListOfParameters(),
            stoichiometries if model.getLevel() > 2 else [],
        )
        self.rules = _formulas(
            (rule for rule in model.getListOfRules() if rule.isAssignment()), "getVariable"
        )
        self.rates = _formulas((rule for rule in model.getListOfRules() if rule.isRate()), "getVariable")
        self._assigned = _formulas(model.getListOfInitialAssignments(), "getSymbol")
        self._functions = _formulas(model.getListOfFunctionDefinitions(), "getId")
        if kept:
            self._functions[GATE] = libsbml.parseL3Formula("lambda(open, rate, rate)")
        self._choose_names(document, kept)
        # By name, in the order in which the text gives them.
        self.definitions: dict[str, Expr] = {}
        self.values: dict[str, Any] = {TIME: 0.0}  # at the start, with the file's numbers
        self.scale = "1"
        if molecules_per_unit is not None:
            self.scale = self.define("molecules_per_unit", literal(molecules_per_unit))
        self._undefined: str | None = None
        self._starts: dict[str, str] = {}
        self._inside: list[str] = []
        self._define_all()

    def _choose_names(self, document: Document, kept: Annotation | None) -> None:
        ids = (*self.species, *self.numbers, *self.reactions)
        self.name = {key: kept.names.get(key, key) if kept else key for key in ids}
        self.taken = Names(self.name.values())
        # A model that defines `time` hides the clock.
        has_clock = any(
            part.get("definitionURL", "").strip().endswith("/time") for part in document.root.iter()
        )
        for key in ("kineticLawOf", *(["time"] if has_clock and not kept else [])):
            if key in self.name:
                self.name[key] = self.taken.fresh(key)
        self._clock = self.taken.fresh("_clock")
        self._joined = [name for name in self.taken if ":" in name]
        self.locals = {
            key: {
                local.getId(): self.taken.fresh(f"{self.name[key]}.{local.getId()}")
                for local in reaction.getKineticLaw().getListOfParameters()
            }
            for key, reaction in self.reactions.items()
        }

    def _define_all(self) -> None:
        # What a rate rule drives is part of the state, so the text makes it a species.
        self.state = [
            key for key in (*self.species, *self.numbers) if key in self.species or key in self.rates
        ]
        for key, reaction in self.reactions.items():
            for local in reaction.getKineticLaw().getListOfParameters():
                if local.isSetValue() and math.isfinite(local.getValue()):
                    name = self.locals[key][local.getId()]
                    self.definitions[name] = self.expression(literal(local.getValue()), name)
        for key, node in self.rules.items():
            where = f"The assignment rule for '{key}'"
            self.definitions[self._known(key, where)] = self.expression(
                self.as_named(key, self.formula(node, where)), where
            )
        events = self.model.getListOfEvents()
        targets = (
            key for event in events for key in _formulas(event.getListOfEventAssignments(), "getVariable")
        )
        self.targets = {self._known(key, "An event") for key in targets}
        self.varying = {TIME, *self.targets, *(self.name[key] for key in self.state if key not in self.rules)}
        for name in self._in_order(self.definitions):
            if self.varies(self.definitions[name]):
                self.varying.add(name)
        for key in self.numbers:
            if key not in (*self.rules, *self.rates) and self._has_value(key):
                where = f"The initial value of '{key}'"
                self.definitions[self.name[key]] = self.expression(self._own_start(key), where)
        self.initial = {
            self.name[key]: self.expression(self._initial_amount(key), f"The initial amount of '{key}'")
            for key in self.state
            if key not in self.rules
        }
        for name in self._in_order(every := self.definitions | self.initial):
            self.values[name] = self.value(every[name])

    def _known(self, key: str, where: str) -> str:
        if key not in self.species and key not in self.numbers:
            raise ProppaError(f"{where} sets '{key}', which the model does not define.")
        return self.name[key]

    def _in_order(self, expressions: dict[str, Expr]) -> list[str]:
        reads = {name: names_in(value) & expressions.keys() for name, value in expressions.items()}
        try:
            return list(TopologicalSorter(reads).static_order())
        except CycleError as error:
            cycle = " -> ".join(error.args[1][::-1])
            raise ProppaError(f"Rules or initial assignments form a cycle: {cycle}. Break it.") from None

    def define(self, wanted: str, text: str) -> str:
        """A number that the file lacks."""
        name = self.taken.fresh(wanted)
        self.definitions[name] = self.expression(text, name)
        self.values[name] = self.value(self.definitions[name])
        return name

    def varies(self, expression: Expr) -> bool:
        return not self.varying.isdisjoint(names_followed(expression))

    def value(self, expression: Expr) -> float:
        with np.errstate(all="ignore"):
            return np.float64(evaluate(expression, self.values, np))

    def expanded(self, expression: Expr) -> Expr:
        """With the rules that vary written out."""
        ruled = self.varying.intersection(self.name[key] for key in self.rules)
        while read := names_followed(expression) & ruled:
            expression = substituted(expression, {name: self.definitions[name] for name in read})
        return expression

    def expression(self, text: str, where: str) -> Expr:
        try:
            parsed = Scope(self.taken, {}, {}).translate(parse_value(Source("", text), self._joined))
        except ProppaError as error:
            reason = re.sub(r"^.*?: ", "", str(error).partition("\n")[0])
            raise _Explained(f"{where} cannot be read. {reason}") from None
        if parsed.has(sympy.zoo):  # from 0 ** -x
            raise _Explained(f"{where} raises 0 to a negative power. Check its numbers.")
        return substituted(parsed, {self._clock: symbol(TIME)})

    def text(self, expression: Expr) -> str:
        """What `expression` reads back, even where the model defines `time`."""
        return f"({expression_text(substituted(expression, {TIME: symbol(self._clock)}))})"

    def formula(self, node: Any, where: str, at_start: bool = False, reaction: str | None = None) -> str:
        """The text of a formula, in the file's units. A kinetic law names its `reaction`."""
        meaning: Callable[[str], str] = self._at_start if at_start else self._now

        def in_law(key: str) -> str:
            name = self.locals[reaction].get(key) if reaction else None
            if name and name not in self.definitions:
                raise ProppaError(
                    f"reads its local parameter '{key}', which has no finite value. Give it one."
                )
            return name or meaning(key)

        def value_of(text: str) -> float | None:
            expression = self.expression(text, where)
            return float(expression) if expression.is_Number else None

        reader = MathReader(self._functions, in_law, "0" if at_start else self._clock, value_of, self._nan)
        try:
            return reader.number(node)
        except _Explained:
            raise
        except ProppaError as error:
            raise _Explained(f"{where} {error}") from None

    def number(self, key: str, where: str) -> str:
        """The text for an id that stands in an attribute."""
        node = libsbml.ASTNode(libsbml.AST_NAME)
        node.setName(key)
        return self.formula(node, where)

    def law(self, key: str, at_start: bool = False) -> str:
        where, node = f"The kinetic law of '{key}'", self.reactions[key].getKineticLaw().getMath()
        return self._guarded(key, lambda: self.formula(node, where, at_start, key))

    def _guarded(self, key: str, make: Callable[[], str]) -> str:
        if key in self._inside:
            cycle = " -> ".join([*self._inside[self._inside.index(key) :], key])
            raise _Explained(f"The value of '{key}' depends on itself: {cycle}. Break the cycle.")
        self._inside.append(key)
        text = make()
        self._inside.pop()
        return text

    def _nan(self) -> str:
        """The value of a function outside its domain, such as a piecewise one with no piece that holds."""
        self._undefined = self._undefined or f"sqrt({self.define('_minus_one', '-1')})"
        return self._undefined

    def compartment(self, key: str) -> str | None:
        """Where formulas read this id as a concentration, the compartment that holds it."""
        if key not in self.species or self.species[key].getHasOnlySubstanceUnits():
            return None
        compartment = self.species[key].getCompartment()
        is_point = (
            compartment in self.numbers and self.numbers[compartment].getSpatialDimensionsAsDouble() == 0
        )
        return None if is_point and not self._has_value(compartment) else compartment

    def _size(self, key: str, at_start: bool, always: bool = False) -> str:
        compartment = self.species[key].getCompartment() if always else self.compartment(key)
        if compartment is None:
            return "1"
        if compartment not in self.numbers or not self._has_value(compartment):
            raise _Explained(
                f"The species '{key}' is a concentration, but its compartment '{compartment}' has no size. "
                "Give it one."
            )
        return self._at_start(compartment) if at_start else self.name[compartment]

    def _unit(self, key: str) -> str:
        return f"({self.scale} * {self._size(key, at_start=False)})" if key in self.species else "1"

    def as_named(self, key: str, text: str) -> str:
        """From a value of this id in the file's terms to that of its name."""
        return f"{self._unit(key)} * {text}"

    def _now(self, key: str) -> str:
        if key in self.reactions:
            return self.law(key)
        self._require(key)
        return f"({self.name[key]} / {self._unit(key)})" if key in self.species else self.name[key]

    def _at_start(self, key: str) -> str:
        if key in self.reactions:
            return self.law(key, at_start=True)
        self._require(key)
        name = self.name[key]
        if key in self.state or (key in self.rules and name in self.varying):
            return self._own_start(key)
        return f"initial({name})" if name in self.targets else name

    def _require(self, key: str) -> None:
        if key not in self.name:
            raise ProppaError(f"reads '{key}', which the model does not define.")
        if key not in self.species and not self._has_value(key):
            raise ProppaError(f"reads '{key}', which has no finite value. Give it one.")

    def _has_value(self, key: str) -> bool:
        return key in self.rules or key in self._assigned or self._attribute(key) is not None

    def _attribute(self, key: str) -> float | None:
        element = self.species[key] if key in self.species else self.numbers[key]
        for attribute in ("InitialAmount", "InitialConcentration", "Size", "Value", "Stoichiometry"):
            if hasattr(element, f"isSet{attribute}") and getattr(element, f"isSet{attribute}")():
                value = getattr(element, f"get{attribute}")()
                return value if math.isfinite(value) else None
        return None

    def _own_start(self, key: str) -> str:
        if key not in self._starts:
            text = self._guarded(key, lambda: self._first_value(key))
            self._starts[key] = self.text(self.expression(text, f"The initial value of '{key}'"))
        return self._starts[key]

    def _first_value(self, key: str) -> str:
        if key in self.rules:
            return self.formula(self.rules[key], f"The assignment rule for '{key}'", at_start=True)
        if key in self._assigned:
            return self.formula(self._assigned[key], f"The initial assignment to '{key}'", at_start=True)
        if key in self.species and self.species[key].isSetInitialConcentration() and self.compartment(key):
            return self._given(key)
        return f"{self._given_amount(key)} / {self._size(key, at_start=True)}"

    def _given(self, key: str) -> str:
        if (value := self._attribute(key)) is None:
            raise _Explained(f"'{key}' has no finite initial value. Give it one.")
        return literal(value)

    def _given_amount(self, key: str) -> str:
        if key in self.species and self.species[key].isSetInitialConcentration():
            return f"{self._given(key)} * {self._size(key, at_start=True, always=True)}"
        return self._given(key)

    def _initial_amount(self, key: str) -> str:
        """In the file's units."""
        if key in self._assigned:
            return f"{self._own_start(key)} * {self._size(key, at_start=True)}"
        return self._given_amount(key)
