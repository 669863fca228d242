"""MathML to the text of an expression, with function definitions written out."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import libsbml

from proppa_jax.errors import ProppaError
from proppa_jax.network.printing import number_text

# SBML Level 3 fixes this value, which is not today's.
_AVOGADRO = 6.02214179e23
# Functions that call one another can double a formula's length at each level.
_LONGEST = 200_000
_MOST_PIECES_IN_A_CHAIN = 6

_COSH = "((exp({0}) + exp(-{0})) / 2)"
_TRUNCATED = "if({0} / {1} < 0, ceil({0} / {1}), floor({0} / {1}))"
_ARCSINH = "(if({0} < 0, -1, 1) * log(if({0} < 0, -{0}, {0}) + sqrt({0} ** 2 + 1)))"
# Every argument arrives as an atom or in parentheses, and every result leaves so.
_UNARY = {
    **{name: f"{name}({{0}})" for name in ("abs", "exp", "floor", "sin", "cos", "tanh")},
    "ceiling": "ceil({0})",
    "ln": "log({0})",
    "tan": "(sin({0}) / cos({0}))",
    "cosh": _COSH,
    "sinh": f"(tanh({{0}}) * {_COSH})",
    "arcsinh": _ARCSINH,
    "arccosh": "log({0} + sqrt({0} ** 2 - 1))",
    "arctanh": "(log((1 + {0}) / (1 - {0})) / 2)",
}
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan", "sech": "cosh", "csch": "sinh", "coth": "tanh"}
_BINARY = {
    "divide": "({0} / {1})",
    "power": "({0} ** {1})",
    "log": "(log({1}) / log({0}))",
    "quotient": _TRUNCATED,
    "rem": f"({{0}} - {{1}} * {_TRUNCATED})",
}
# No formula in the language's functions gives these.
_OF_NUMBERS_ONLY: dict[str, Callable[[float], float]] = {
    "arcsin": math.asin,
    "arccos": math.acos,
    "arctan": math.atan,
}
_RELATIONS = {"eq": "==", "neq": "!=", "gt": ">", "geq": ">=", "lt": "<", "leq": "<="}
_TRUTHS = {"true": "0 == 0", "false": "0 == 1"}
_LOGIC = ("and", "or", "xor", "not", "implies")
_CONSTANTS = {
    libsbml.AST_CONSTANT_E: math.e,
    libsbml.AST_CONSTANT_PI: math.pi,
    libsbml.AST_NAME_AVOGADRO: _AVOGADRO,
}
_CSYMBOLS = {libsbml.AST_FUNCTION_DELAY: "delay", libsbml.AST_FUNCTION_RATE_OF: "rateOf"}


def literal(value: float) -> str:
    return f"({number_text(value)})" if value < 0 else number_text(abs(value))


@dataclass(frozen=True)
class MathReader:
    """Errors are worded to follow the name of the element that holds the formula."""

    functions: Mapping[str, Any]  # each lambda, by its id
    meaning: Callable[[str], str]  # the text for an id
    clock: str
    value_of: Callable[[str], float | None]  # of text that reads no name
    undefined: Callable[[], str]
    # Within a function: each argument, with the reader of the formula that passed it.
    bound: Mapping[str, tuple[Any, "MathReader"]] = field(default_factory=dict)
    calls: tuple[str, ...] = ()

    def number(self, node: Any) -> str:
        node, reader = self._resolved(node)
        text = reader._number(node)
        if len(text) > _LONGEST:
            raise ProppaError("is too long once its functions are written out. Give parts of it rules.")
        return text

    def condition(self, node: Any) -> str:
        node, reader = self._resolved(node)
        return f"({reader._condition(node)})"

    def _resolved(self, node: Any) -> tuple[Any, "MathReader"]:
        """What a function's argument or a call stands for, which may be a number or a condition."""
        name = node.getName()
        if node.getType() == libsbml.AST_NAME and name in self.bound:
            argument, caller = self.bound[name]
            return caller._resolved(argument)
        if node.getType() != libsbml.AST_FUNCTION:
            return node, self
        if name not in self.functions:
            raise ProppaError(f"calls '{name}', which has no function definition. Give it one.")
        *parameters, body = _children(self.functions[name])
        if name in self.calls or len(parameters) != node.getNumChildren():
            raise ProppaError(f"calls '{name}' within itself, or with the wrong number of arguments.")
        bound = {one.getName(): (other, self) for one, other in zip(parameters, _children(node), strict=True)}
        return replace(self, bound=bound, calls=(*self.calls, name))._resolved(body)

    def _number(self, node: Any) -> str:
        kind, name = node.getType(), _operator(node)
        if kind == libsbml.AST_NAME:
            return self.meaning(node.getName())
        if kind == libsbml.AST_NAME_TIME:
            return self.clock
        if kind in _CONSTANTS or node.isNumber():
            return literal(_CONSTANTS.get(kind) or _finite(node))
        if kind in _CSYMBOLS:
            raise ProppaError(f"uses the csymbol {name}, which is not supported. Write it without.")
        if name in (*_RELATIONS, *_LOGIC, *_TRUTHS):
            return f"if({self._condition(node)}, 1, 0)"
        if name == "piecewise":
            return self._piecewise(_children(node))
        if name in ("plus", "times"):
            joined = (" + " if name == "plus" else " * ").join(map(self.number, _chain(node)))
            return f"({joined or int(name == 'times')})"
        return self._applied(name, [self.number(child) for child in _children(node)])

    def _applied(self, name: str, arguments: Sequence[str]) -> str:
        match name, arguments:
            case "minus", [only]:
                return f"(-{only})"
            case "minus", [left, right]:
                return f"({left} - {right})"
            case "min" | "max", [only]:
                return only
            case "min" | "max", [_, *_]:
                return f"{name}({', '.join(arguments)})"
            case "root", [degree, x]:
                # An odd root of a negative number is real, though the power is not.
                odd = f"{x} < 0 & {degree} - 2 * floor({degree} / 2) == 1"
                if (fixed := self.value_of(degree)) is not None and fixed % 2 != 1:
                    return f"sqrt({x})" if fixed == 2 else f"({x} ** (1 / {degree}))"
                return f"(if({odd}, -1, 1) * if({odd}, -{x}, {x}) ** (1 / {degree}))"
            case "factorial", [n]:
                return self._factorial(n)
            case _, [x] if name in _UNARY:
                return _UNARY[name].format(x)
            case _, [x] if name in _RECIPROCALS:
                return f"(1 / {self._applied(_RECIPROCALS[name], arguments)})"
            case _, [x] if name.removeprefix("arc") in _RECIPROCALS:
                return self._applied(f"arc{_RECIPROCALS[name[3:]]}", [f"(1 / {x})"])
            case _, [x] if name in _OF_NUMBERS_ONLY:
                return self._folded(name, x)
            case _, [left, right] if name in _BINARY:
                return _BINARY[name].format(left, right)
        raise ProppaError(f"applies {name} to {len(arguments)} argument(s), which is not supported.")

    def _factorial(self, n: str) -> str:
        """A product up to 20, and from there Stirling's series, which is then exact to rounding."""
        product = " * ".join(f"if({n} >= {factor}, {factor}, 1)" for factor in range(2, 21))
        z = f"max({n}, 20)"
        series = f"1 / (12 * {z}) - 1 / (360 * {z} ** 3) + 1 / (1260 * {z} ** 5) - 1 / (1680 * {z} ** 7)"
        stirling = f"sqrt({2 * math.pi} * {z}) * exp({z} * (log({z}) - 1) + {series})"
        return f"if({n} >= 0 & {n} == floor({n}), if({n} <= 20, {product}, {stirling}), {self.undefined()})"

    def _folded(self, name: str, argument: str) -> str:
        if (value := self.value_of(argument)) is None:
            raise ProppaError(f"uses {name}, which is supported only of plain numbers. Write it without.")
        try:
            return literal(_OF_NUMBERS_ONLY[name](value))
        except ValueError:
            raise ProppaError(f"takes {name} of {value:g}, which is undefined. Check its numbers.") from None

    def _piecewise(self, children: Sequence[Any]) -> str:
        pieces: list[tuple[str, str]] = []
        last = children[-1] if len(children) % 2 else None
        for value, node in zip(children[::2], children[1::2], strict=False):
            # A piece that cannot be taken may be undefined, and the parser would refuse it.
            holds = self.value_of(f"if({(test := self.condition(node))}, 1, 0)")
            if holds is None:
                pieces.append((test, self.number(value)))
            elif holds:
                last = value
                break
        return _choice(pieces, self.undefined() if last is None else self.number(last))

    def _condition(self, node: Any) -> str:
        name = _operator(node)
        if name in _TRUTHS:
            return _TRUTHS[name]
        if name in _RELATIONS:
            pairs = itertools.pairwise(map(self.number, _children(node)))
            return (
                " & ".join(f"{left} {_RELATIONS[name]} {right}" for left, right in pairs) or _TRUTHS["true"]
            )
        if name not in _LOGIC:
            return f"{self.number(node)} != 0"
        tests = [self.condition(child) for child in (_chain if name in ("and", "or") else _children)(node)]
        match name, tests:
            case "and" | "or" | "xor", []:
                return _TRUTHS["true" if name == "and" else "false"]
            case "and" | "or", _:
                return (" & " if name == "and" else " | ").join(tests)
            case "xor", _:
                return f"{' * '.join(f'if({test}, -1, 1)' for test in tests)} < 0"
            case "not", [only]:
                return f"!{only}"
            case "implies", [premise, conclusion]:
                return f"!{premise} | {conclusion}"
        raise ProppaError(f"applies {name} to {len(tests)} argument(s), which is not valid MathML.")


def _operator(node: Any) -> str:
    if node.isName():
        return ""
    return _CSYMBOLS.get(node.getType()) or node.getOperatorName() or node.getName() or ""


def _children(node: Any) -> list[Any]:
    return [node.getChild(index) for index in range(node.getNumChildren())]


def _chain(node: Any) -> list[Any]:
    """libSBML nests a long sum or product in pairs, which would be too deep for the parser."""
    operands, waiting = [], [node]
    while waiting:
        if (part := waiting.pop()).getType() == node.getType():
            waiting += reversed(_children(part))
        else:
            operands.append(part)
    return operands


def _finite(node: Any) -> float:
    value = node.getValue()
    if node.getType() == libsbml.AST_REAL_E:
        value = float(f"{node.getMantissa():.20f}e{node.getExponent()}")  # libSBML's own product rounds
    if not math.isfinite(value):
        word = "notanumber" if math.isnan(value) else "infinity"
        raise ProppaError(f"uses {word}, which is not supported. Use a finite number.")
    return value


def _choice(pieces: Sequence[tuple[str, str]], otherwise: str) -> str:
    """The first piece whose test holds. A long list is halved, so that it stays shallow."""
    if len(pieces) <= _MOST_PIECES_IN_A_CHAIN:
        return "".join(f"if({test}, {value}, " for test, value in pieces) + otherwise + ")" * len(pieces)
    first, second = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
    any_of_first = " | ".join(test for test, _ in first)
    return f"if({any_of_first}, {_choice(first[:-1], first[-1][1])}, {_choice(second, otherwise)})"
