"""Syntax nodes to SymPy expressions. No text is ever evaluated."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import sympy

from proppa_jax.errors import suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.syntax import Role
from proppa_jax.formats.syntax_errors import MISPLACED_CONDITION, TABLE_OUTSIDE_INPUT
from proppa_jax.network.expressions import TIME, Expr, as_written, evaluate, symbol, tally_name
from proppa_jax.network.functions import Above, AtLeast, Both, Condition, Either, Equals, If, Initially, Not
from proppa_jax.network.priors import FAMILIES

# SymPy and JAX both recurse over an expression, with several frames a level.
_DEEPEST = 50
_LARGEST_EXACT = 2**53
_LARGEST_EXPONENT = math.log(np.finfo(float).max)

_UNARY = {
    "exp": sympy.exp,
    "log": sympy.log,
    "floor": sympy.floor,
    "ceil": sympy.ceiling,
    "abs": sympy.Abs,
    "tanh": sympy.tanh,
    "sin": sympy.sin,
    "cos": sympy.cos,
}
_EXTREMES = {"min": sympy.Min, "max": sympy.Max}
_ARITIES = dict.fromkeys([*_UNARY, "sqrt", "H", "heaviside", "count", "initial", "fMA"], 1)
_ARITIES |= {"pow": 2, "fMM": 2, "if": 3}
_INSTEAD = {
    "size": "A location's own name reads its size.",
    "linear": TABLE_OUTSIDE_INPUT,
    "step": f"A step at zero is H(x). {TABLE_OUTSIDE_INPUT}",
}
_COMPARISONS = {">": Above, ">=": AtLeast, "<": Above, "<=": AtLeast, "==": Equals, "!=": Equals}


@dataclass(frozen=True)
class Participant:
    species: str
    role: Role
    stoichiometry: int


@dataclass(frozen=True)
class Scope:
    """What an expression may read. Only a law has `participants`, which `fMA` and `fMM` need."""

    names: Collection[str]
    # For each reaction as written, the reactions that cooperation makes of it.
    reactions: Mapping[str, Sequence[str]]
    # For each species that has locations, its name in each.
    copies: Mapping[str, Sequence[str]]
    participants: Sequence[Participant] | None = None
    site: str | None = None  # the location of this copy of a reaction that runs in several
    # Every name that `initial` has been given, for a check that needs all the definitions.
    starts: list[syntax.Name] = field(default_factory=list)

    def translate(self, node: syntax.Node) -> Expr:
        with as_written():
            return self._translate(node, 0)

    def condition(self, node: syntax.Node) -> Expr:
        with as_written():
            return self._condition(node, 0)

    def _condition(self, node: syntax.Node, depth: int) -> Expr:
        _check_depth(node, depth)
        match node:
            case syntax.Comparison(left=left, operator=operator, right=right):
                sides = [self._translate(side, depth + 1) for side in (left, right)]
                test = _decided(_COMPARISONS[operator], *(sides[::-1] if "<" in operator else sides))
                return _decided(Not, test) if operator == "!=" else test
            case syntax.Logic(operator="!", operands=(operand,)):
                return _decided(Not, self._condition(operand, depth + 1))
            case syntax.Logic(operator=operator, operands=operands):
                tests = [self._condition(operand, depth + 1) for operand in operands]
                return _joined(Both if operator == "&" else Either, tests)
        raise node.place.error("Expected a condition, such as X > 0. A number alone is not one.")

    def _translate(self, node: syntax.Node, depth: int) -> Expr:
        _check_depth(node, depth)

        def inner(child: syntax.Node) -> Expr:
            return self._translate(child, depth + 1)

        match node:
            case syntax.Number(value=value):
                return _number(value, node)
            case syntax.Name():
                return symbol(self.resolved(node))
            case syntax.Sum(terms=terms):
                result = sympy.Add(*(inner(term) if sign == "+" else -inner(term) for sign, term in terms))
            case syntax.Product(factors=factors):
                result = sympy.Mul(
                    *(
                        inner(item) if sign == "*" else _reciprocal(inner(item), item)
                        for sign, item in factors
                    )
                )
            case syntax.Power(base=base, exponent=exponent):
                result = _power(inner(base), inner(exponent), node)
            case syntax.Call(function="if", arguments=(condition, then, otherwise)):
                test, branches = self._condition(condition, depth + 1), (inner(then), inner(otherwise))
                result = branches[test == 0] if test.is_Number else If(test, *branches, evaluate=False)
            case syntax.Comparison() | syntax.Logic():
                raise node.place.error(MISPLACED_CONDITION)
            case syntax.Call():
                result = self._call(node, inner)
            case _:
                raise node.place.error(
                    "Expected an expression. Give a distribution a name, and use the name."
                )
        return _in_float_range(result, node)

    def resolved(self, node: syntax.Name) -> str:
        """What the network calls a name."""
        name = node.name
        if name in self.names:
            return name
        if copies := self.copies.get(name):
            here = f"{name}@{self.site}" if copies[1:] else copies[0]
            if here in copies:
                return here
            raise node.place.error(f"'{name}' is in several locations. Write {' or '.join(copies)}.")
        if name == "time":
            return TIME
        if name in self.reactions:
            hint = f"It is a reaction: a measure or an observable reads its firings as count({name})."
        else:
            hint = "The time is called 'time'." if name == "t" else suggestion(name, self.names)
        raise node.place.error(f"Unknown name '{name}'. {hint}")

    def _call(self, node: syntax.Call, inner: Callable[[syntax.Node], Expr]) -> Expr:
        self._check_call(node)
        function = node.function
        if function == "count":
            return self._count(node.arguments[0])
        arguments = [inner(argument) for argument in node.arguments]
        if function == "initial":
            if not isinstance(node.arguments[0], syntax.Name):
                raise node.place.error("initial takes the name of a number, as in initial(k).")
            self.starts.append(node.arguments[0])
            return Initially(arguments[0])
        if function in ("fMA", "fMM"):
            if self.participants is None:
                raise node.place.error(
                    f"{function} belongs in a reaction's law, as in 'r = [{function}(...)];'."
                )
            kinetics = _mass_action if function == "fMA" else _michaelis_menten
            return kinetics(node, self.participants, *arguments)
        if function in ("sqrt", "pow"):
            return _power(arguments[0], arguments[1] if function == "pow" else sympy.S.Half, node)
        # Left to itself, SymPy rewrites some calls into functions of complex numbers.
        if function in _EXTREMES:
            result = _EXTREMES[function](*arguments, evaluate=False)
        elif function in _UNARY:
            result = _UNARY[function](_unsplittable(arguments[0]), evaluate=False)
        else:
            result = sympy.Heaviside(arguments[0], 0, evaluate=False)
        return result if result.free_symbols or result.is_Number else _folded(result, node)

    def _check_call(self, node: syntax.Call) -> None:
        function, given = node.function, len(node.arguments)
        if function in FAMILIES:
            raise node.place.error(
                f"A distribution cannot be part of an expression. Name it, as in 'k = {function}(...);'."
            )
        if function in _EXTREMES:
            if given < 2:
                raise node.place.error(f"{function} takes two or more arguments, not {given}.")
        elif function not in _ARITIES:
            if function in self.names:
                raise node.place.error(
                    f"'{function}' is not a function. To multiply, write {function} * (...)."
                )
            nearest = suggestion("log" if function == "ln" else function, [*_ARITIES, *_EXTREMES, *FAMILIES])
            raise node.place.error(f"Unknown function '{function}'. {_INSTEAD.get(function, nearest)}")
        elif given != _ARITIES[function]:
            wanted = ("one argument", "two arguments", "a condition and two values")[_ARITIES[function] - 1]
            raise node.place.error(f"{function} takes {wanted}, not {given}.")

    def _count(self, node: syntax.Node) -> Expr:
        name = node.name if isinstance(node, syntax.Name) else ""
        if name not in self.reactions:
            raise node.place.error(f"count takes the name of a reaction. {suggestion(name, self.reactions)}")
        return sympy.Add(*(symbol(tally_name(reaction)) for reaction in self.reactions[name]))


def _check_depth(node: syntax.Node, depth: int) -> None:
    if depth > _DEEPEST:
        raise node.place.error(f"This nests over {_DEEPEST} levels deep. Name a part of it in a definition.")


def _decided(kind: type[Condition], *arguments: Expr) -> Expr:
    """The condition, or its value if it reads no name."""
    if all(argument.is_Number for argument in arguments):
        return sympy.Integer(int(kind.holds(np, *map(float, arguments))))
    return kind(*arguments, evaluate=False)


def _joined(kind: type[Condition], tests: Sequence[Expr]) -> Expr:
    """A balanced tree, so that a long chain stays shallow."""
    half = (len(tests) + 1) // 2
    return _decided(kind, _joined(kind, tests[:half]), _joined(kind, tests[half:])) if tests[1:] else tests[0]


def _number(value: float, node: syntax.Node) -> Expr:
    if not math.isfinite(value):
        problem = "is undefined" if math.isnan(value) else "is infinite, or too large for a float"
        raise node.place.error(f"This value {problem}. Check its numbers.")
    return (
        sympy.Integer(int(value))
        if value.is_integer() and abs(value) <= _LARGEST_EXACT
        else sympy.Float(value)
    )


def _folded(call: Expr, node: syntax.Node) -> Expr:
    """The value of a function of plain numbers, computed as a simulator computes it."""
    standing_in = {sympy.Dummy(f"x{index}"): float(argument) for index, argument in enumerate(call.args)}
    values = {dummy.name: np.float64(value) for dummy, value in standing_in.items()}
    with np.errstate(all="ignore"):
        return _number(float(evaluate(call.func(*standing_in, evaluate=False), values, np)), node)


def _reciprocal(divisor: Expr, node: syntax.Node) -> Expr:
    if divisor.is_Number and divisor.is_zero:
        raise node.place.error("This divides by zero, so its value is undefined.")
    return sympy.Pow(divisor, -1)


def _power(base: Expr, exponent: Expr, node: syntax.Node) -> Expr:
    if not exponent.is_Number:
        return sympy.Pow(base, exponent)
    if base.is_Number:
        with np.errstate(all="ignore"):
            return _number(float(np.power(float(base), float(exponent))), node)
    # SymPy raises a product's coefficient at once, and in exact arithmetic that may never end.
    coefficient = base.as_coeff_Mul()[0]
    if abs(float(exponent) * float(sympy.log(abs(sympy.Float(coefficient))))) > _LARGEST_EXPONENT:
        raise node.place.error("This power is too large for a float. Name its base in a definition.")
    return sympy.Pow(base, exponent if abs(exponent) <= 64 else sympy.Float(exponent))


def _unsplittable(argument: Expr) -> Expr:
    """SymPy splits exp(X - 800.5) into two factors that overflow, unless the offset is a fraction."""
    offset, rest = argument.as_coeff_Add()
    return sympy.Rational(offset) + rest if offset.is_Float and 100 < abs(offset) < 1e15 else argument


def _in_float_range(expression: Expr, node: syntax.Node) -> Expr:
    """Exact fractions grow without limit, and SymPy's floats have no largest value."""
    coefficient, rest = expression.as_coeff_Mul()
    if coefficient.is_Rational and max(abs(coefficient.p), coefficient.q) <= _LARGEST_EXACT:
        return expression
    return _number(float(coefficient), node) * rest


def _mass_action(node: syntax.Call, participants: Sequence[Participant], rate: Expr) -> Expr:
    inputs = (entry for entry in participants if entry.role is not Role.PRODUCT)
    return sympy.Mul(rate, *(symbol(entry.species) ** entry.stoichiometry for entry in inputs))


def _michaelis_menten(node: syntax.Call, participants: Sequence[Participant], rate: Expr, half: Expr) -> Expr:
    substrates, products, enzymes = (
        [symbol(entry.species) for entry in participants if entry.role in roles]
        for roles in ([Role.REACTANT], [Role.PRODUCT], [Role.ACTIVATOR, Role.MODIFIER])
    )
    if not len(substrates) == len(products) == len(enzymes) == 1 or len(participants) != 3:
        raise node.place.error(
            "fMM needs one reactant, one enzyme, with the role (+), and one product. "
            "For any other reaction, write the law out: v * E * S / (K + S)."
        )
    return rate * enzymes[0] * substrates[0] / (half + substrates[0])
