"""Derivatives of laws that stay finite at zero, and the values of many expressions at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.network.expressions import Expr, as_written, evaluate, names_in, rebuilt, symbol
from proppa_jax.network.forms import form_of, slot_name
from proppa_jax.network.functions import If

# Power(x, n, k) is the k-th derivative of x ** n, and Reciprocal(x) is 1 / x, or 0 at 0.
Power, Reciprocal = sympy.Function("Power", real=True), sympy.Function("Reciprocal", real=True)

# Below this an amount is zero, so that a few divisions by it cannot overflow.
_TINY = 1e-60

_SLOPES: dict[Any, Callable[[Expr], Expr]] = {
    sympy.exp: lambda x: sympy.exp(x, evaluate=False),
    sympy.log: lambda x: 1 / x,
    sympy.sin: lambda x: sympy.cos(x, evaluate=False),
    sympy.cos: lambda x: -sympy.sin(x, evaluate=False),
    sympy.tanh: lambda x: 1 - sympy.tanh(x, evaluate=False) ** 2,
    sympy.Abs: lambda x: _step(x) - _step(-x),
}


def guarded(expression: Expr, moving: frozenset[str]) -> Expr:
    """The expression with `Power` for each power of the state whose exponent may not be whole."""
    if expression.is_Atom or not names_in(expression) & moving:
        return expression
    parts = [guarded(part, moving) for part in expression.args]
    with as_written():
        if not expression.is_Pow:
            return rebuilt(expression, parts)
        base, exponent = parts
        if exponent.is_Number and float(exponent).is_integer():
            return base ** int(exponent)
        return Power(base, exponent, 0)


def unguarded(expression: Expr) -> Expr:
    """The same in ordinary notation, for reading."""
    plain = expression.replace(Power, lambda x, n, k: sympy.prod(n - i for i in range(k)) * x ** (n - k))
    return plain.replace(Reciprocal, lambda x: 1 / x)


def derivative(expression: Expr, name: str) -> Expr:
    """Of a `guarded` expression. Steps such as `floor` are flat, where SymPy would give them spikes."""

    def slope(node: Expr) -> Expr:
        if name not in names_in(node):
            return sympy.S.Zero
        parts = node.args
        if node.is_Symbol:
            return sympy.S.One
        if node.is_Add:
            return sympy.Add(*map(slope, parts))
        if node.is_Mul:
            return sympy.Add(*(sympy.Mul(*parts[:i], slope(x), *parts[i + 1 :]) for i, x in enumerate(parts)))
        if node.is_Pow:
            return node.exp * node.base ** (node.exp - 1) * slope(node.base)
        if node.func == Power:
            base, exponent, order = parts
            if name not in names_in(exponent):
                return Power(base, exponent, order + 1) * slope(base)
            by_exponent = node * sympy.log(base, evaluate=False)
            if order:
                by_exponent += Power(base, exponent - 1, 0)  # laws are differentiated twice at most
            return Power(base, exponent, order + 1) * slope(base) + by_exponent * slope(exponent)
        if isinstance(node, If):
            then, otherwise = map(slope, parts[1:])
            return then if then == otherwise else If(parts[0], then, otherwise)
        if isinstance(node, sympy.Min | sympy.Max):
            first, rest = parts[0], node.func(*parts[1:], evaluate=False) if parts[2:] else parts[1]
            wins = _step(rest - first if isinstance(node, sympy.Min) else first - rest)
            return wins * slope(first) + (1 - wins) * slope(rest)
        return _SLOPES[node.func](parts[0]) * slope(parts[0]) if node.func in _SLOPES else sympy.S.Zero

    with as_written():
        return slope(expression)


def value_of(expression: Expr, values: Mapping[str, Any]) -> Any:
    """As `evaluate`, for `guarded` expressions."""
    calls = sorted(expression.atoms(Power, Reciprocal), key=sympy.default_sort_key)
    if not calls:
        return evaluate(expression, values)
    known, stand_ins = dict(values), {call: symbol(f"call({call})") for call in calls}
    for call, stand_in in stand_ins.items():
        function = _power if call.func == Power else _reciprocal
        known[stand_in.name] = function(*(value_of(argument, values) for argument in call.args))

    def replaced(node: Expr) -> Expr:
        if node in stand_ins or node.is_Atom:
            return stand_ins.get(node, node)
        return rebuilt(node, list(map(replaced, node.args)))

    with as_written():
        return evaluate(replaced(expression), known)


def vectorised(expressions: Sequence[Expr], names: Sequence[str]) -> Callable[[jax.Array], jax.Array]:
    """A function from the values of `names` to those of the expressions.

    Expressions of one form, such as a product of three names, are computed together. The code then grows with
    the number of forms, which is small even in a large network.
    """
    places: dict[Any, int] = {name: place for place, name in enumerate(names)}
    groups: dict[Expr, dict[int, list[int]]] = {}

    with as_written():
        for place, expression in enumerate(expressions):
            slots: list[Any] = []
            members = groups.setdefault(form_of(expression, slots), {})
            members[place] = [
                places[key] if isinstance(key, str) else places.setdefault(key, len(places)) for key in slots
            ]
    literals = np.array(list(places)[len(names) :], float)
    order = np.argsort([place for members in groups.values() for place in members])

    def function(values: jax.Array) -> jax.Array:
        table, results = jnp.concatenate([values, literals]), []
        for shape, members in groups.items():
            columns = np.array(list(members.values()), int).T
            result = value_of(shape, {slot_name(i): table[column] for i, column in enumerate(columns)})
            results.append(jnp.broadcast_to(result, len(members)))
        return jnp.concatenate(results)[order] if results else jnp.zeros(0)

    return function


def _step(x: Expr) -> Expr:
    return sympy.Heaviside(x, evaluate=False)


def _power(base: Any, exponent: Any, order: float) -> jax.Array:
    """Rounding can leave an amount just below zero, where a fractional power counts as at zero."""
    factor = functools.reduce(lambda product, i: product * (exponent - i), range(int(order)), 1.0)
    left = exponent - order
    regular = (base > _TINY) | ((base < -_TINY) & (left == jnp.round(left)))
    sign = jnp.where(base < 0, 1 - 2 * (jnp.round(left) % 2), 1.0)
    away = sign * jnp.where(regular, jnp.abs(base), 1.0) ** left
    at_zero = jnp.where(left == 0, 1.0, jnp.where((left < 0) & (order == 0), jnp.inf, 0.0))
    return factor * jnp.where(regular, away, at_zero)


def _reciprocal(x: Any) -> jax.Array:
    return jnp.where(x > _TINY, 1 / jnp.where(x > _TINY, x, 1.0), 0.0)
