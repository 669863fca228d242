"""SBML's events, as `at` and `when` statements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy

from proppa_jax.errors import ProppaError
from proppa_jax.formats.sbml.symbols import Symbols
from proppa_jax.formats.sbml.triggers import NEVER, span_of
from proppa_jax.network.expressions import TIME, Expr, names_followed, symbol
from proppa_jax.network.functions import Condition, Equals, If, Not
from proppa_jax.network.network import Event


def events_of(symbols: Symbols, is_ours: bool) -> list[Event]:
    """In the order in which those of one instant run. Each is labelled with its id."""
    read = [
        entry
        for number, element in enumerate(symbols.model.getListOfEvents(), start=1)
        # Level 3 lets an event go without a trigger, and then it never fires.
        if element.isSetTrigger() and element.getTrigger().isSetMath()
        if (entry := _Reading(symbols, element, element.getId() or f"event_{number}")).values
    ]
    read = _by_priority(read, is_ours)
    holds: list[Event] = []
    events = []
    for place, entry in enumerate(read):
        if entry.element.getUseValuesFromTriggerTime() and entry.goes_stale(read[:place]):
            holds += entry.hold_values()
        events.append(replace(entry.execution, assignments=entry.assignments()))
    return [event for event in (*holds, *events) if event.assignments and not _is_never(event)]


def _is_never(event: Event) -> bool:
    return event.time is not None and event.time.is_Number and float(event.time) == NEVER


def _by_priority(read: list["_Reading"], is_ours: bool) -> list["_Reading"]:
    """A fixed order is all that priorities say, unless they tie, vary, or let one event interrupt others."""
    ranked = [entry for entry in read if entry.priority is not None]
    ranks = {entry.priority for entry in ranked if isinstance(entry.priority, sympy.Number)}
    is_timed = all(entry.trigger.time is not None for entry in read)
    if ranked and len(read) > 1 and not (len(ranks) == len(ranked) and (is_timed or is_ours)):
        raise ProppaError(
            f"The priority of the event '{ranked[0].label}' is not supported: priorities must be distinct "
            "numbers, in a model whose events are all timed. Remove them, and list the events in order."
        )
    return sorted(ranked, key=lambda entry: -entry.symbols.value(entry.priority)) + [
        entry for entry in read if entry.priority is None
    ]


class _Reading:
    def __init__(self, symbols: Symbols, element: Any, label: str) -> None:
        self.symbols, self.element, self.label = symbols, element, label
        # In the file's terms, by id.
        self.values = {
            part.getVariable(): self._formula(part, f"assignment to '{part.getVariable()}' in")
            for part in element.getListOfEventAssignments()
            if part.isSetMath()
        }
        self.priority = self._optional(element.getPriority(), "priority of")
        self.trigger, self.execution = self._timing(self._optional(element.getDelay(), "delay of"))

    def _formula(self, part: Any, what: str) -> Expr:
        where = f"The {what} the event '{self.label}'"
        return self.symbols.expression(self.symbols.formula(part.getMath(), where), where)

    def _optional(self, part: Any, what: str) -> Expr | None:
        return self._formula(part, what) if part is not None and part.isSetMath() else None

    def _timing(self, delay: Expr | None) -> tuple[Event, Event]:
        """When the trigger turns true, and when the event takes effect."""
        symbols, trigger = self.symbols, self.element.getTrigger()
        condition = _as_condition(self._formula(trigger, "trigger of"))
        fires_initially = trigger.getLevel() > 2 and not trigger.getInitialValue()
        expanded, delay = symbols.expanded(condition), sympy.S.Zero if delay is None else delay
        span = span_of(expanded) if symbols.varying & names_followed(expanded) <= {TIME} else None
        can_lapse = span and span.ends and trigger.getLevel() > 2 and not trigger.getPersistent()
        if delay != 0 and (
            span is None or can_lapse or symbols.varies(delay) or not symbols.value(delay) >= 0
        ):
            raise ProppaError(
                f"The delay of the event '{self.label}' is not supported: a delay must be fixed, and follow "
                "a persistent trigger that compares the time with fixed numbers. Remove it."
            )
        if span is None:
            return (Event(self.label, {}, None, condition, fires_initially),) * 2
        where = f"The trigger of the event '{self.label}'"
        first, second = (
            Event(self.label, {}, symbols.expression(span.firing_time(fires_initially, wait), where))
            for wait in ("0", symbols.text(delay))
        )
        if not math.isfinite(symbols.value(second.time)):
            raise ProppaError(f"{where} gives no finite time. Check its numbers.")
        return first, second

    def goes_stale(self, earlier: Sequence["_Reading"]) -> bool:
        """Whether what its assignments read can change between its trigger and its turn."""
        if self.trigger != self.execution:
            return True
        read = set().union(*(names_followed(self.symbols.expanded(value)) for value in self.values.values()))
        return any(
            self._may_meet(other) and not read.isdisjoint(self.symbols.name[key] for key in other.values)
            for other in earlier
        )

    def _may_meet(self, other: "_Reading") -> bool:
        times = self.execution.time, other.execution.time
        if times[0] is None or times[1] is None:
            return True
        return self.symbols.value(times[0]) == self.symbols.value(times[1])

    def hold_values(self) -> Iterator[Event]:
        """An event at the trigger, which keeps the values in numbers of their own."""
        held = {}
        for key, value in self.values.items():
            if self.symbols.varies(value):
                name = self.symbols.define(f"{self.label}_{key}", "0")
                held[name], self.values[key] = value, symbol(name)
        yield replace(self.trigger, assignments=held)

    def assignments(self) -> dict[str, Expr]:
        symbols, found = self.symbols, {}
        targets = {symbols.name[key] for key in self.values}
        for key, value in self.values.items():
            where, compartment = f"The event '{self.label}'", symbols.compartment(key)
            if key in symbols.rules or not (key in symbols.state or symbols.name[key] in symbols.definitions):
                raise ProppaError(f"{where} sets '{key}', which follows a rule or has no initial value.")
            if compartment and targets & names_followed(symbols.expanded(symbol(symbols.name[compartment]))):
                raise ProppaError(
                    f"{where} sets the concentration '{key}' and the size of its compartment at once, "
                    "which is not supported. Use two events."
                )
            named = symbols.expression(symbols.as_named(key, symbols.text(value)), where)
            least, fixed = 0 if key in symbols.species else -math.inf, symbols.value(named)
            if not symbols.varies(named) and not (math.isfinite(fixed) and fixed >= least):
                raise ProppaError(
                    f"{where} sets '{key}' to {fixed:g}, which it cannot be. Check its numbers."
                )
            found[symbols.name[key]] = named
        return found


def _as_condition(value: Expr) -> Expr:
    """A formula arrives as a number, and a condition as `if(condition, 1, 0)`."""
    if isinstance(value, If) and value.args[1:] == (1, 0) and isinstance(value.args[0], Condition):
        return value.args[0]
    return Not(Equals(value, sympy.S.Zero, evaluate=False), evaluate=False)
