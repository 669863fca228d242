"""An SBML model as ProPPA text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats import syntax
from proppa_jax.formats.sbml import units
from proppa_jax.formats.sbml.annotation import Annotation, read_annotation
from proppa_jax.formats.sbml.document import Document
from proppa_jax.formats.sbml.events import events_of
from proppa_jax.formats.sbml.names import listed
from proppa_jax.formats.sbml.reactions import Flow, jump_process, rate_equations
from proppa_jax.formats.sbml.symbols import Symbols
from proppa_jax.network.network import Event
from proppa_jax.network.printing import event_text, expression_text

_LINE_WIDTH = 100
# The parser reads curly quotes as straight ones.
_QUOTES = str.maketrans('"\u201c\u201d', "'''")
# Rounding an initial amount by more than this share gets a notice.
_NOTABLE_ROUNDING = 0.01


def translate(document: Document, molecules_per_unit: float | None, folder: Path) -> str:
    kept, is_scaled = read_annotation(document.root), molecules_per_unit is not None
    symbols = Symbols(document, kept, molecules_per_unit)
    _check_species(symbols)
    found, events = rate_equations(symbols), events_of(symbols, is_ours=kept is not None)
    reason = next(iter(found.obstacles), None) or _why_not_counts(symbols, kept, is_scaled)
    if not reason:
        found = jump_process(found, symbols, trusts_flags=kept is not None)
        reason = next(iter(found.obstacles), None)
    if not reason and not is_scaled:
        units.tell_of_assumption(symbols, document.path)
    if count := symbols.model.getNumConstraints():
        notify(f"{document.path} has {count} constraint(s). They do not affect paths, and are not checked.")

    rounds = is_scaled and not reason
    events = [_with_whole_doses(symbols, event) for event in events] if rounds else events
    text = _Text(symbols, found.flows, _initial_state(symbols, rounds))
    restored = list(text.restore(kept.restored(symbols.taken, document.path.parent, folder) if kept else ()))
    title = _plain(symbols.model.getName() or symbols.model.getId() or "A model")
    sections = [
        [f"// {title}", f"// From SBML Level {symbols.model.getLevel()}. Each species' name is its amount."],
        [f'deterministic("{_plain(reason)}");'] if reason else [],
        list(text.numbers()),
        list(text.laws()),
        list(text.species()),
        [f"{event_text(event)};  // {event.label}" for event in events],
        [f"{statement}  // from the annotation" for statement in restored],
        _wrapped(text.initial.values(), " <*> "),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _plain(text: str) -> str:
    """One line that can end neither a comment nor a string."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).translate(_QUOTES).split())


def _check_species(symbols: Symbols) -> None:
    if not symbols.initial:
        raise ProppaError("The model has no species, other than any that rules define. Add one.")
    amounts = {symbols.name[key] for key in symbols.species}  # a parameter with a rate rule may be negative
    for name, amount in symbols.initial.items():
        if not math.isfinite(value := symbols.value(amount)) or (value < 0 and name in amounts):
            raise ProppaError(f"'{name}' starts at {value:g}. An amount must be finite, and 0 or more.")
    for key, species in symbols.species.items():
        compartment = symbols.compartment(key)
        if species.getConstant() and compartment and symbols.name.get(compartment) in symbols.varying:
            raise ProppaError(
                f"The constant concentration '{key}' is not supported in '{compartment}', whose size "
                "changes. Give it an assignment rule to hold its concentration, or make it a boundary "
                "species that is not constant to hold its amount."
            )


def _why_not_counts(symbols: Symbols, kept: Annotation | None, is_scaled: bool) -> str | None:
    if kept and kept.deterministic and not (is_scaled and kept.deterministic.startswith(units.NOT_COUNTS)):
        return kept.deterministic
    return units.why_not_counts(symbols, is_scaled)


def _initial_state(symbols: Symbols, rounds: bool) -> dict[str, str]:
    found, rounded = {}, []
    for key in symbols.state:
        if (name := symbols.name[key]) in symbols.initial:
            text = f"{symbols.scale if key in symbols.species else 1} * {symbols.text(symbols.initial[name])}"
            amount = symbols.expression(text, f"The initial amount of '{key}'")
            if rounds and amount != 0:
                value = symbols.value(amount)
                rounded += [key] if abs(math.floor(value + 0.5) - value) > _NOTABLE_ROUNDING * value else []
                amount = symbols.expression(f"floor({text} + 0.5)", f"The initial amount of '{key}'")
            found[name] = f"{name}[{expression_text(amount)}]"
    if rounded:
        notify(
            f"Rounding to whole molecules moves the initial amount of {listed(rounded)} by over "
            f"{_NOTABLE_ROUNDING:.0%}. A larger molecules_per_unit would move it less."
        )
    return found


def _with_whole_doses(symbols: Symbols, event: Event) -> Event:
    """A jump process rounds the amounts that depend on the path by itself."""
    rounded = {
        name: symbols.expression(f"floor({symbols.text(value)} + 0.5)", f"The event '{event.label}'")
        for name, value in event.assignments.items()
        if name in symbols.initial and value != 0 and not symbols.varies(value)
    }
    return replace(event, assignments={**event.assignments, **rounded})


def _wrapped(parts: Iterable[str], joint: str, opening: str = "") -> list[str]:
    first, *others = parts
    lines = [opening + first]
    for part in others:
        if len(lines[-1] + joint + part) > _LINE_WIDTH:
            lines.append("   ")
        lines[-1] += joint + part
    return lines


class _Text:
    def __init__(self, symbols: Symbols, flows: Sequence[Flow], initial: dict[str, str]) -> None:
        self._symbols, self._flows, self.initial = symbols, flows, initial
        self._definitions = dict(symbols.definitions)
        self._replaced: dict[str, str] = {}

    def restore(self, statements: Iterable[tuple[syntax.Node, str]]) -> Iterator[str]:
        """Put each statement in place of its namesake, and yield the others."""
        for statement, text in statements:
            match statement:
                case syntax.Population(species=name) if name in self.initial:
                    self.initial[name] = text
                case syntax.Population(species=name):
                    raise ProppaError(f"The ProPPA annotation starts '{name}', which is not a species.")
                case syntax.Definition(name=name) if name in self._definitions:
                    self._replaced[name] = text
                case _:
                    yield text

    def _definition(self, name: str, keyword: str = "") -> str:
        if name in self._replaced:
            return f"{self._replaced[name]}  // from the annotation"
        return f"{keyword}{name} = {expression_text(self._definitions[name])};"

    def numbers(self) -> Iterator[str]:
        symbols = self._symbols
        local = {name for names in symbols.locals.values() for name in names.values()}
        declared = {symbols.name[key]: element for key, element in symbols.numbers.items()}
        species = {symbols.name[key] for key in symbols.species}
        for name in dict.fromkeys([*declared, *self._definitions]):
            if name in self._definitions and name not in local and name not in species:
                yield self._definition(name) + _remark(declared.get(name), name)

    def laws(self) -> Iterator[str]:
        waiting = {key: list(names.values()) for key, names in self._symbols.locals.items()}
        for flow in self._flows:
            yield from (
                self._definition(name) for name in waiting.pop(flow.origin, []) if name in self._definitions
            )
            remark = _remark(self._symbols.reactions.get(flow.origin), flow.name)
            yield f"kineticLawOf {flow.name} : {expression_text(flow.law)};{remark}"

    def species(self) -> Iterator[str]:
        symbols = self._symbols
        behaviours: dict[str, list[str]] = {name: [] for name in self.initial}
        for flow in self._flows:
            for name, sign, count in flow.changes:
                reaction = flow.name if count == 1 else f"({flow.name}, {expression_text(count)})"
                behaviours[name].append(f"{reaction} {'<<' if sign < 0 else '>>'}")
            if not flow.changes:
                # The language wants a species in every reaction, and a modifier does not change.
                behaviours[next(iter(behaviours))].append(f"{flow.name} (.)")
        for key in symbols.state:
            name = symbols.name[key]
            if name not in behaviours:
                statement = self._definition(name, "species ")
            elif behaviours[name]:
                statement = "\n".join(_wrapped(behaviours[name], " + ", f"{name} = ")) + ";"
            else:
                statement = f"species {name};"
            yield statement + _remark(symbols.species.get(key), name)


def _remark(element: Any, name: str) -> str:
    """The element's name for people, where that says more than its id."""
    label = _plain(element.getName()) if element is not None else ""
    return f"  // {label}" if label and label not in (name, element.getId()) else ""
