"""When a trigger that reads only the time and fixed numbers fires."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from proppa_jax.network.expressions import TIME, Expr, names_in, symbol
from proppa_jax.network.functions import Above, AtLeast, Both, Equals, Not
from proppa_jax.network.printing import condition_text, expression_text, number_text

# The first time after 0 that no device rounds to 0.
_JUST_AFTER_ZERO = 1e-300
# The language refuses a time that is negative or infinite at the model's own numbers.
NEVER = 1e300


@dataclass(frozen=True)
class Span:
    """A trigger that holds from the latest of `starts`, while all `ends` and `guards` do, as text."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]  # each compares a time that stands before it
    guards: tuple[str, ...]

    def firing_time(self, fires_initially: bool, delay: str) -> str:
        """`NEVER` if it does not fire."""
        first = f"max({', '.join(self.starts)})" if self.starts[1:] else (*self.starts, "0")[0]
        time = f"max({first}, 0)" if fires_initially else first
        tests = [*self.guards, *(f"{time} {end}" for end in self.ends)]
        tests += [] if fires_initially else [f"{first} > 0"]
        return f"if({' & '.join(tests)}, {time} + {delay}, {NEVER})" if tests else f"{time} + {delay}"


def span_of(trigger: Expr) -> Span | None:
    """None unless the trigger is a conjunction whose parts are linear in time."""
    starts, ends, guards = [], [], []
    for test in _conjuncts(trigger):
        if TIME not in names_in(test):
            guards.append(f"({condition_text(test)})")
            continue
        if not isinstance(test, Above | AtLeast | Equals):
            return None
        offset, rest = (test.args[0] - test.args[1]).as_independent(symbol(TIME), as_Add=True)
        if not (slope := rest / symbol(TIME)).is_Number or slope.is_zero:
            return None
        edge, is_strict = -offset / slope, isinstance(test, Above)
        if slope > 0 or isinstance(test, Equals):
            starts.append(_just_after(edge) if is_strict else f"({expression_text(edge)})")
        if slope < 0 or isinstance(test, Equals):
            ends.append(f"{'<' if is_strict else '<='} {expression_text(edge)}")
    return Span(tuple(starts), tuple(ends), tuple(guards))


def _conjuncts(test: Expr) -> Iterator[Expr]:
    if isinstance(test, Both):
        for part in test.args:
            yield from _conjuncts(part)
    elif isinstance(test, Not) and isinstance(denied := test.args[0], Above | AtLeast):
        yield (AtLeast if isinstance(denied, Above) else Above)(*denied.args[::-1], evaluate=False)
    else:
        yield test


def _just_after(edge: Expr) -> str:
    """`time > 5` is still false at an output at 5."""
    if edge.is_Number:
        return f"({number_text(math.nextafter(float(edge), math.inf) if float(edge) else _JUST_AFTER_ZERO)})"
    return f"({number_text(math.nextafter(1, 2))} * ({expression_text(edge)}) + {_JUST_AFTER_ZERO})"
