"""A network as SBML Level 3 Version 2, with every species an amount in one compartment of size 1."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import sympy

from proppa_jax.formats.sbml import mathml_writer as mathml
from proppa_jax.formats.sbml.annotation import GATE, Annotation
from proppa_jax.formats.sbml.extras import Extras, reads_tally, typical
from proppa_jax.formats.sbml.names import Names, is_name
from proppa_jax.formats.sbml.splitting import has_difference
from proppa_jax.formats.settings import Settings
from proppa_jax.network.expressions import TIME, Expr, names_followed, names_in, substituted, symbol
from proppa_jax.network.functions import AtLeast, Both, Initially
from proppa_jax.network.network import Event, Network, Reaction
from proppa_jax.network.printing import number_text

_CORE = "http://www.sbml.org/sbml/level3/version2/core"
_ID = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NOT_IN_IDS = r"[^A-Za-z0-9_]"


@dataclass(frozen=True)
class Written:
    text: str
    kept: list[str]  # what only the annotation holds
    dropped: list[str]


def write(network: Network, settings: Settings, title: str, folder: Path) -> Written:
    """The paths of data files start in `folder`."""
    writer = _Writer(network)
    extras = Extras(network, settings, folder, writer.renamed)
    annotation = Annotation(writer.spellings(), extras.statements, network.deterministic)
    root = _element("sbml", writer.model(title, annotation), xmlns=_CORE, level=3, version=2)
    ElementTree.indent(root)
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
    return Written(text, extras.kept, extras.dropped)


def _element(tag: str, *children: Element, **attributes: object) -> Element:
    """An attribute that is None is left out."""
    made = mathml.element(tag, *children)
    for key, value in attributes.items():
        if value is not None:
            made.set(key, str(value).lower() if isinstance(value, bool) else str(value))
    return made


def _list(kind: str, elements: Iterable[Element]) -> list[Element]:
    listing = _element(f"listOf{kind}", *elements)
    return [listing] if len(listing) else []


class _Writer:
    def __init__(self, network: Network) -> None:
        self._network = network
        # SBML has no tallies, so only the annotation holds what reads one.
        self._rules = {
            name: value for name, value in network.definitions.items() if not reads_tally(network, name)
        }
        self._values: dict[str, Expr] = {
            **{name: sympy.Float(value) for name, value in network.constants.items()},
            **{name: typical(prior) for name, prior in network.priors.items()},
            **{name: self._rules.pop(name) for name in network.variables if name in self._rules},
            **{
                name: typical(start, is_count=not network.deterministic)
                for name, start in network.initial.items()
            },
        }
        self._locals = self._local_names()
        names = [name for name in dict.fromkeys([*self._values, *self._rules]) if name not in self._locals]
        reactions = [reaction.name for reaction in network.reactions]
        # SBML has one namespace. Names that are ids already keep them, and reactions give way.
        self._taken = Names([*filter(_ID.fullmatch, [*names, *network.definitions]), GATE])
        self._ids = {
            name: name if _ID.fullmatch(name) and name != GATE else self._new_id(name) for name in names
        }
        self._reaction_ids = {name: self._new_id(name) for name in reactions}
        self._taken.update(self._locals.values())
        self.renamed = {name: key for name, key in self._reaction_ids.items() if not is_name(name)}
        self._compartment = self._new_id("default_compartment")
        self._starts: dict[str, str] = {}
        self._math = mathml.MathWriter(lambda name: self._locals.get(name) or self._ids[name], self._start_of)

    def _new_id(self, name: str) -> str:
        spelt = re.sub(_NOT_IN_IDS, "_", name.removesuffix("]"))
        return self._taken.fresh(spelt if _ID.fullmatch(spelt) else f"_{spelt}")

    def _local_names(self) -> dict[str, str]:
        """Each `J0.V1` that only the law of J0 reads, with its local id."""
        network, found = self._network, {}
        elsewhere = set(network.variables) | names_in(*self._rules.values(), *self._values.values())
        for event in network.events:
            elsewhere |= names_in(
                *event.assignments.values(), event.condition if event.time is None else event.time
            )
        for reaction in network.reactions:
            elsewhere |= {name for name in names_in(reaction.law) if name.partition(".")[0] != reaction.name}
        for reaction in network.reactions:
            read = names_followed(reaction.law) - {
                start.args[0].name for start in reaction.law.atoms(Initially)
            }
            # A local id hides its namesake from the law, and may not be that of a species in the reaction.
            hidden = {
                re.sub(_NOT_IN_IDS, "_", name) for name in (*names_in(reaction.law), *network.amounts, GATE)
            }
            for name in sorted(read - elsewhere):
                local = name.partition(".")[2]
                is_plain = name in network.constants or name in network.priors
                if is_plain and _ID.fullmatch(local) and local not in hidden:
                    found[name] = local
        return found

    def spellings(self) -> dict[str, str]:
        pairs = [*self._ids.items(), *self._reaction_ids.items()]
        return {key: name for name, key in pairs if key != name and is_name(name)}

    def _start_of(self, name: str) -> str:
        if name not in self._starts:
            self._starts[name] = self._new_id(f"{name}_initial")
        return self._starts[name]

    def _formula(self, expression: Expr) -> Element:
        return mathml.math(self._math.number(expression))

    def model(self, title: str, annotation: Annotation) -> Element:
        network, ids = self._network, self._ids
        rules = [
            _element("assignmentRule", self._formula(value), variable=ids[name])
            for name, value in self._rules.items()
        ]
        assignments = [
            _element("initialAssignment", self._formula(value), symbol=ids[name])
            for name, value in self._values.items()
            if not value.is_Number
        ]
        reactions, events = list(map(self._reaction, network.reactions)), list(self._events())
        # Only now is it known which starting values the formulas read.
        starts = [(key, mathml.math(mathml.identifier(ids[name]))) for name, key in self._starts.items()]
        assignments += [_element("initialAssignment", formula, symbol=key) for key, formula in starts]
        parameters = [self._parameter(name) for name in ids if name not in network.amounts]
        parameters += [_element("parameter", id=key, constant=True) for key, _ in starts]
        unit = None if network.deterministic else "item"
        return _element(
            "model",
            _element("annotation", annotation.element()),
            *_list("FunctionDefinitions", [_gate()] if network.bounds else []),
            *_list(
                "Compartments",
                [_element("compartment", id=self._compartment, spatialDimensions=3, size=1, constant=True)],
            ),
            *_list("Species", (self._species(name) for name in network.amounts if name in ids)),
            *_list("Parameters", parameters),
            *_list("InitialAssignments", assignments),
            *_list("Rules", rules),
            *_list("Reactions", reactions),
            *_list("Events", events),
            id=self._new_id(title),
            substanceUnits=unit,
            extentUnits=unit,
        )

    def _plain_value(self, name: str) -> str | None:
        value = self._values.get(name)
        return number_text(float(value)) if value is not None and value.is_Number else None

    def _named(self, name: str, key: str) -> dict[str, str | None]:
        return {"id": key, "name": None if key == name else name}

    def _species(self, name: str) -> Element:
        return _element(
            "species",
            **self._named(name, self._ids[name]),
            compartment=self._compartment,
            initialAmount=self._plain_value(name),
            hasOnlySubstanceUnits=True,
            boundaryCondition=False,
            constant=False,
        )

    def _parameter(self, name: str) -> Element:
        is_constant = name not in self._rules and name not in self._network.variables
        names = self._named(name, self._ids[name])
        return _element("parameter", **names, value=self._plain_value(name), constant=is_constant)

    def _reaction(self, reaction: Reaction) -> Element:
        network, read = self._network, names_in(reaction.law)
        law, gates = self._math.number(reaction.law), list(self._gates(reaction))
        if gates:
            is_open = mathml.applied("and", *gates) if gates[1:] else gates[0]
            law = mathml.element("apply", mathml.identifier(GATE), is_open, law)
        local = (
            _element("localParameter", id=self._locals[name], value=self._plain_value(name))
            for name in sorted(read & self._locals.keys())
        )
        reactants, products = (
            [
                _element("speciesReference", species=self._ids[name], stoichiometry=count, constant=True)
                for name, count in side.items()
            ]
            for side in (reaction.reactants, reaction.products)
        )
        onlookers = sorted(read.intersection(network.amounts) - {*reaction.reactants, *reaction.products})
        return _element(
            "reaction",
            *_list("Reactants", reactants),
            *_list("Products", products),
            *_list(
                "Modifiers", (_element("modifierSpeciesReference", species=self._ids[n]) for n in onlookers)
            ),
            _element("kineticLaw", mathml.math(law), *_list("LocalParameters", local)),
            **self._named(reaction.name, self._reaction_ids[reaction.name]),
            reversible=bool(network.deterministic) and has_difference(network.expanded(reaction.law)),
        )

    def _gates(self, reaction: Reaction) -> Iterator[Element]:
        for name in self._network.bounds:
            least, most = self._network.on_range(reaction, name)
            for relation, edge, matters in (("geq", least, least > 0), ("leq", most, most < math.inf)):
                if matters:
                    yield mathml.applied(relation, self._math.number(symbol(name)), mathml.constant(edge))

    def _events(self) -> Iterator[Element]:
        events = self._network.events
        for place, event in enumerate(events):
            trigger = _element(
                "trigger",
                mathml.math(self._math.condition(self._trigger(event))),
                initialValue=event.time is None and not event.fires_initially,
                persistent=True,
            )
            priority = _element("priority", mathml.math(mathml.constant(len(events) - place)))
            assignments = (
                _element("eventAssignment", self._formula(value), variable=self._ids[name])
                for name, value in event.assignments.items()
            )
            yield _element(
                "event",
                trigger,
                *([priority] if events[1:] else []),
                *_list("EventAssignments", assignments),
                id=self._new_id(f"event_{place + 1}"),
                # Each event of an instant sees what the one before it did.
                useValuesFromTriggerTime=False,
            )

    def _trigger(self, event: Event) -> Expr:
        if event.time is None:
            return event.condition
        network = self._network
        changing = [
            name for name in names_followed(event.time) if network.expanded(symbol(name)) != symbol(name)
        ]
        time = substituted(event.time, {name: Initially(symbol(name)) for name in changing})
        has_come = AtLeast(symbol(TIME), time, evaluate=False)
        if time.is_Number and time >= 0:
            return has_come
        return Both(has_come, AtLeast(time, 0, evaluate=False), evaluate=False)


def _gate() -> Element:
    variables = (mathml.element("bvar", mathml.identifier(name)) for name in ("open", "rate"))
    body = mathml.choice(mathml.identifier("open"), mathml.identifier("rate"), mathml.constant(0))
    return _element("functionDefinition", mathml.math(mathml.element("lambda", *variables, body)), id=GATE)
