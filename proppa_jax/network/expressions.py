"""SymPy expressions over a model's names, and their values in NumPy or JAX."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import sympy
from sympy import Expr as Expr
from sympy.core.parameters import distribute

from proppa_jax.network.functions import Computed, Initially

# No identifier can spell this name, so a model is free to define its own `time`.
TIME = "time()"

_FUNCTION_NAMES = {
    sympy.exp: "exp",
    sympy.log: "log",
    sympy.floor: "floor",
    sympy.ceiling: "ceil",
    sympy.tanh: "tanh",
    sympy.sin: "sin",
    sympy.cos: "cos",
    sympy.Abs: "abs",
}


@functools.lru_cache(maxsize=1 << 16)  # SymPy empties its own cache at each `as_written`
def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, real=True)


def tally_name(reaction: str) -> str:
    """The name under which expressions read how often a reaction fired since the last row."""
    return f"count({reaction})"


def variable_name(number: str) -> str:
    """The name under which expressions read the present value of a number that events change."""
    return f"now({number})"


def names_in(*expressions: Expr) -> set[str]:
    return {free.name for expression in expressions for free in expression.free_symbols}


def names_followed(expression: Expr) -> set[str]:
    """The names that an expression reads other than through `initial`."""
    if isinstance(expression, Initially):
        return set()
    return {expression.name} if expression.is_Symbol else set().union(*map(names_followed, expression.args))


def as_written() -> Any:
    """A context in which SymPy keeps `(3 - X) / 10` whole. Multiplied out, it is not zero at X = 3."""
    return distribute(False)


def rebuilt(node: Expr, parts: Iterable[Expr]) -> Expr:
    """Calls are left unevaluated, or SymPy would rewrite some into functions of complex numbers."""
    return node.func(*parts, evaluate=node.is_Add or node.is_Mul or node.is_Pow)


def substituted(expression: Expr, replacements: Mapping[str, Expr]) -> Expr:
    """A name inside `initial` stays as it is."""

    def replaced(node: Expr) -> Expr:
        if isinstance(node, Initially):
            return node
        if node.is_Symbol or not names_in(node) & replacements.keys():
            return replacements.get(node.name, node) if node.is_Symbol else node
        return rebuilt(node, map(replaced, node.args))

    if not names_in(expression) & replacements.keys():
        return expression
    with as_written():
        return replaced(expression)


def evaluate(expression: Expr, values: Mapping[str, Any], xp: ModuleType = jnp) -> Any:
    """The value of an expression, computed by the array library `xp` from the values of its names."""

    def value(node: Expr) -> Any:
        if node.is_Symbol:
            return values[node.name]
        if isinstance(node, Computed):
            return node.compute(xp, *map(value, node.args))
        if node.is_number and not node.has(Computed, sympy.Heaviside):
            return float(node) if node.is_extended_real else float("nan")
        if node.is_Add:
            return _fold(operator.add, map(value, node.args))
        if node.is_Mul or node.is_Pow:
            return quotient(node)
        if isinstance(node, sympy.Heaviside):
            argument = value(node.args[0])
            return xp.where(argument > 0, xp.ones_like(argument), xp.zeros_like(argument))
        if isinstance(node, sympy.Min | sympy.Max):
            return _fold(xp.minimum if isinstance(node, sympy.Min) else xp.maximum, map(value, node.args))
        return getattr(xp, _FUNCTION_NAMES[node.func])(value(node.args[0]))

    def quotient(node: Expr) -> Any:
        # SymPy stores X / 49 as X * (1 / 49), which falls short of 1 at X = 49. Divide for real.
        above, below = [], []
        for factor in sympy.Mul.make_args(node):
            base, exponent = factor.args if factor.is_Pow else (factor, sympy.S.One)
            if factor.is_Rational:
                above += [float(factor.p)] if factor.p != 1 else []
                below += [float(factor.q)] if factor.q != 1 else []
            elif exponent.is_Number and exponent < 0:
                below.append(power(base, -exponent))
            else:
                above.append(power(base, exponent))
        numerator = _fold(operator.mul, above) if above else 1.0
        return xp.divide(numerator, _fold(operator.mul, below)) if below else numerator

    def power(base: Expr, exponent: Expr) -> Any:
        if exponent == 1:
            return value(base)
        if exponent.is_Number and float(exponent) == 0.5:
            return xp.sqrt(value(base))
        if exponent.is_Number and float(exponent).is_integer() and exponent < 64:
            return xp.power(value(base), int(exponent))
        return xp.power(value(base), value(exponent))

    return value(expression)


def _fold(combine: Callable[[Any, Any], Any], terms: Iterable[Any]) -> Any:
    return functools.reduce(combine, terms)
