"""`at` and `when` statements as checked events."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from proppa_jax.formats import syntax
from proppa_jax.formats.outline import ROUNDING, Outline
from proppa_jax.network.expressions import TIME, Expr, symbol
from proppa_jax.network.functions import Above, AtLeast, Equals, If
from proppa_jax.network.network import Event
from proppa_jax.network.printing import condition_text, expression_text

_NEVER = sympy.S.NegativeOne
_NO_TALLIES = "An event cannot read {}. Add a species that counts instead."


@dataclass(frozen=True)
class Events:
    outline: Outline
    definitions: Mapping[str, syntax.Definition]
    bounds: Mapping[str, tuple[float, float]]
    least: float  # of a species that has no bounds

    def build(self, event: syntax.Event) -> Event:
        assignments = self._assignments(event)
        if event.keyword == "at":
            time = self._time(event.trigger)
            return Event(f"at {expression_text(time)}", assignments, time)
        condition = self.outline.scope.condition(event.trigger)
        self.outline.refuse_reading(condition, self.outline.tallies, event.trigger.place, _NO_TALLIES)
        label = f"when {condition_text(condition)}"
        if (time := self._as_time(condition, event.initially)) is not None:
            return Event(label, assignments, time)
        return Event(label, assignments, condition=condition, fires_initially=event.initially)

    def followers(self) -> dict[str, str]:
        """The derived numbers that laws read as formulas, so that a value given for one would be lost."""
        network = self.outline.network
        leaders = {name: self.outline.leader(network.definitions[name]) for name in network.derived}
        return {
            name: f"a formula in '{leader}', which an event sets"
            for name, leader in leaders.items()
            if leader
        }

    def _time(self, node: syntax.Node) -> Expr:
        time = self.outline.scope.translate(node)
        self.outline.refuse_reading(
            time,
            self.outline.state,
            node.place,
            "The time of an event reads '{}', which changes along a path. Use numbers, or write 'when'.",
        )
        value = self.outline.value_if_fixed(time)
        if value is not None and not value >= 0:
            raise node.place.error(f"This time is {value:g}, but the process starts at 0. Use 0 or more.")
        return time

    def _as_time(self, condition: Expr, initially: bool) -> Expr | None:
        """When a condition first holds, if it only compares the clock with a fixed time."""
        if not isinstance(condition, Above | AtLeast | Equals):
            return None
        clock, time = condition.args
        if isinstance(condition, Equals) and not self._is_clock(clock):
            clock, time = time, clock
        outline = self.outline
        if not self._is_clock(clock) or outline.first_read(time, outline.state) or outline.leader(time):
            return None
        if initially and not isinstance(condition, Equals):
            return max(time, sympy.S.Zero) if time.is_Number else sympy.Max(time, 0, evaluate=False)
        if initially or isinstance(condition, Above):
            return time
        # At a time of 0 the condition holds from the start, so it never becomes true.
        if time.is_Number:
            return time if time > 0 else _NEVER
        return If(Above(time, sympy.S.Zero, evaluate=False), time, _NEVER, evaluate=False)

    def _is_clock(self, expression: Expr) -> bool:
        definitions = self.outline.network.definitions
        while expression.is_Symbol and expression.name in definitions:
            expression = definitions[expression.name]
        return bool(expression == symbol(TIME))

    def _assignments(self, event: syntax.Event) -> dict[str, Expr]:
        assignments: dict[str, Expr] = {}
        for target, node in event.assignments:
            name, value = self._target(target), self.outline.scope.translate(node)
            if name in assignments:
                raise target.place.error(f"This event sets '{name}' twice. Remove one.")
            self.outline.refuse_reading(value, self.outline.tallies, node.place, _NO_TALLIES)
            fixed = None if self.outline.leader(value) else self.outline.value_if_fixed(value)
            if fixed is not None and (problem := self._problem(name, fixed)):
                raise node.place.error(f"This sets '{name}' to {fixed:g}. {problem}")
            assignments[name] = value
        return assignments

    def _problem(self, name: str, value: float) -> str | None:
        if not math.isfinite(value):
            return "It must be finite."
        if name not in self.outline.state:
            return None
        lower, upper = self.bounds.get(name, (self.least, math.inf))
        if lower - ROUNDING <= value <= upper + ROUNDING:
            return None
        return f"Its bounds are {lower:g} and {upper:g}." if name in self.bounds else "It must be 0 or more."

    def _target(self, target: syntax.Name) -> str:
        outline, name = self.outline, self.outline.scope.resolved(target)
        if name == TIME:
            raise target.place.error("An event cannot set the time. Set a species or a number.")
        value = outline.network.definitions.get(name)
        if value is None:
            return name
        if isinstance(self.definitions[name].value, syntax.Table):
            reason = "it is an input. Multiply it by a number, and set that"
        elif read := outline.first_read(value, outline.state):
            reason = f"its definition tracks '{read}'. Set a species or a number"
        elif self.definitions[name].is_amount or self.definitions[name].observable:
            reason = "a rule gives its value at all times. Set a number that the rule reads"
        elif leader := outline.leader(value):
            reason = (
                f"it also follows '{leader}', which an event sets, and so would have two values. "
                f"Define it with initial({leader}), or set only one of them"
            )
        else:
            return name
        raise target.place.error(f"An event cannot set '{name}', because {reason}.")
