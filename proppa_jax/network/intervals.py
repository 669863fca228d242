"""Bounds on an expression over a span of time, by interval arithmetic.

Samples can miss a pulse, and these bounds cannot. They may be too wide, but close in as the span shrinks.
"""

import functools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.network import functions
from proppa_jax.network.expressions import TIME, Expr, as_written, evaluate, names_in, symbol

_RISING = (sympy.exp, sympy.floor, sympy.ceiling, sympy.tanh, sympy.Heaviside, sympy.Min, sympy.Max)


class Interval(NamedTuple):
    """Where nothing is known, an end is infinite or NaN."""

    low: Any
    high: Any


def enclose(
    expression: Expr, values: Mapping[str, Any], start: Any, end: Any, xp: ModuleType = jnp
) -> Interval:
    """The values that an expression can take from `start` to `end`, with all but the time held."""
    with as_written():
        return _Enclosure(values, Interval(start, end), xp).of(expression)


def may_hold(condition: Expr, numbers: Mapping[str, Any], until: Any) -> bool:
    """Whether the time and these concrete numbers leave a condition a chance, from time 0 to `until`."""
    if names_in(condition) <= {*numbers, TIME}:
        return not np.all(enclose(condition, numbers, 0 * until, until, np).high == 0)
    if isinstance(condition, functions.Both | functions.Either):
        parts = [may_hold(part, numbers, until) for part in condition.args]
        return all(parts) if isinstance(condition, functions.Both) else any(parts)
    return True


class _Enclosure:
    def __init__(self, values: Mapping[str, Any], span: Interval, xp: ModuleType) -> None:
        self._values, self._span, self._xp = values, span, xp

    def of(self, node: Expr) -> Interval:
        if TIME not in names_in(node):
            value = self._xp.asarray(evaluate(node, self._values, self._xp), float)
            return Interval(value, value)
        if node.is_Symbol:
            return self._span
        if node.is_Mul:
            return self._product(node)
        parts = [self.of(part) for part in node.args]
        if node.is_Add:
            return Interval(*map(sum, zip(*parts, strict=True)))
        if node.is_Pow:
            return self._power(*parts)
        if isinstance(node, sympy.Heaviside):
            return Interval(*(functions.Above.compute(self._xp, end, 0) for end in parts[0]))
        if isinstance(node, _RISING):
            return Interval(*(self._call(node.func, *ends) for ends in zip(*parts, strict=True)))
        if isinstance(node, functions.Condition):
            return self._condition(node.func, *parts)
        if isinstance(node, functions.Table):
            return self._table(node.func, parts[0])
        return self._other(node.func, *parts)

    def _call(self, function: Any, *arguments: Any) -> Any:
        named = {f"x{place}": argument for place, argument in enumerate(arguments)}
        return evaluate(function(*map(symbol, named), evaluate=False), named, self._xp)

    def _hull(self, *values: Any) -> Interval:
        return Interval(*(functools.reduce(pick, values) for pick in (self._xp.minimum, self._xp.maximum)))

    def _product(self, node: Expr) -> Interval:
        """Divides where `evaluate` does, so that floor(time / 49) steps at the same instant in both."""
        xp, (coefficient, rest) = self._xp, node.as_coeff_Mul(rational=True)
        above, below = [sympy.Integer(coefficient.p)], [sympy.Integer(coefficient.q)]
        for factor in sympy.Mul.make_args(rest):
            divides = factor.is_Pow and factor.exp.is_Number and factor.exp < 0
            (below if divides else above).append(factor.base**-factor.exp if divides else factor)
        top = self._multiplied(above)
        if all(factor == 1 for factor in below):
            return top
        bottom = self._multiplied(below)
        low, high = self._hull(*(x / y for x in _ends(top) for y in _ends(bottom)))
        has_pole = (bottom.low < 0) & (bottom.high >= 0)
        return Interval(xp.where(has_pole, -math.inf, low), xp.where(has_pole, math.inf, high))

    def _multiplied(self, factors: list[Expr]) -> Interval:
        moving, fixed = sympy.sift(factors, lambda factor: TIME in names_in(factor), binary=True)
        parts = [self.of(factor) for factor in (*([sympy.Mul(*fixed)] if set(fixed) != {1} else []), *moving)]
        return functools.reduce(
            lambda a, b: self._hull(*(x * y for x in _ends(a) for y in _ends(b))),
            parts or [Interval(1.0, 1.0)],
        )

    def _power(self, base: Interval, exponent: Interval) -> Interval:
        xp = self._xp
        is_whole = (exponent.low == exponent.high) & (xp.floor(exponent.low) == exponent.low)
        bases = [xp.where(is_whole, end, xp.maximum(end, 0.0)) for end in _ends(base)]
        bases.append(xp.minimum(xp.maximum(bases[0], 0.0), bases[-1]))
        low, high = self._hull(*(xp.power(x, y) for x in bases for y in _ends(exponent)))
        return Interval(
            xp.where((bases[0] < 0) & (base.high >= 0) & (exponent.low < 0), -math.inf, low), high
        )

    def _condition(self, condition: Any, a: Interval, b: Interval | None = None) -> Interval:
        xp = self._xp
        if b is None:
            return Interval(1 - a.high, 1 - a.low)
        if condition in (functions.Both, functions.Either):
            return Interval(*(condition.compute(xp, x, y) for x, y in zip(a, b, strict=True)))
        if condition is functions.Equals:
            surely = (a.low >= b.high) & (a.high <= b.low)
            return Interval(
                xp.where(surely, 1.0, 0.0), xp.where((a.low > b.high) | (a.high < b.low), 0.0, 1.0)
            )
        return Interval(condition.compute(xp, a.low, b.high), condition.compute(xp, a.high, b.low))

    def _table(self, table: Any, span: Interval) -> Interval:
        """Tight over two rows, and the range of the whole table over more."""
        xp = self._xp
        first, last = (table.row_at(xp, end) for end in span)
        ends = [table.compute(xp, end) for end in span]
        low, high = self._hull(*ends, xp.where(last > first, xp.asarray(table.levels)[last], ends[0]))
        is_near = last - first <= 1
        return Interval(
            xp.where(is_near, low, table.levels.min()), xp.where(is_near, high, table.levels.max())
        )

    def _other(self, function: Any, x: Interval, *branches: Interval) -> Interval:
        xp = self._xp
        if function is functions.If:
            then, otherwise = branches
            either = self._hull(*then, *otherwise)
            return Interval(
                *(
                    xp.where(x.low > 0, a, xp.where(x.high > 0, both, b))
                    for a, b, both in zip(then, otherwise, either, strict=True)
                )
            )
        if function is sympy.log:
            return Interval(xp.log(xp.maximum(x.low, 0.0)), xp.log(x.high))
        if function is sympy.Abs:
            return Interval(xp.maximum(xp.maximum(x.low, -x.high), 0.0), xp.maximum(-x.low, x.high))
        crest = {sympy.sin: math.pi / 2, sympy.cos: 0.0}[function]
        low, high = self._hull(*(self._call(function, end) for end in x))

        def passes(phase: float) -> Any:
            return xp.floor((x.high - phase) / math.tau) > xp.floor((x.low - phase) / math.tau)

        return Interval(xp.where(passes(crest + math.pi), -1.0, low), xp.where(passes(crest), 1.0, high))


def _ends(interval: Interval) -> tuple[Any, ...]:
    return (interval.low,) if interval.low is interval.high else interval
