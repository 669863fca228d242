"""Expressions as MathML. It is written here because libSBML rounds numbers to 15 digits."""

from collections.abc import Callable
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement

import sympy

from proppa_jax.network.expressions import TIME, Expr, as_written, symbol
from proppa_jax.network.functions import (
    Above,
    AtLeast,
    Both,
    Condition,
    Either,
    Equals,
    If,
    Initially,
    Not,
    Table,
)
from proppa_jax.network.printing import is_divisor, number_text

_MATHML = "http://www.w3.org/1998/Math/MathML"
_CLOCK = {"encoding": "text", "definitionURL": "http://www.sbml.org/sbml/symbols/time"}
_FUNCTIONS = {
    sympy.exp: "exp",
    sympy.log: "ln",
    sympy.floor: "floor",
    sympy.ceiling: "ceiling",
    sympy.tanh: "tanh",
    sympy.sin: "sin",
    sympy.cos: "cos",
    sympy.Abs: "abs",
    sympy.Min: "min",
    sympy.Max: "max",
    sympy.Pow: "power",
}
_RELATIONS = {Above: "gt", AtLeast: "geq", Equals: "eq"}
_LOGIC = {Both: "and", Either: "or", Not: "not"}


def element(tag: str, *children: Element, text: str | None = None) -> Element:
    made = Element(tag)
    made.text = text
    made.extend(children)
    return made


def math(content: Element) -> Element:
    made = element("math", content)
    made.set("xmlns", _MATHML)
    return made


def applied(operator: str, *arguments: Element) -> Element:
    return element("apply", Element(operator), *arguments)


def choice(test: Element, then: Element, otherwise: Element) -> Element:
    return element("piecewise", element("piece", then, test), element("otherwise", otherwise))


def identifier(name: str) -> Element:
    return element("ci", text=name)


def constant(value: float) -> Element:
    mantissa, _, exponent = number_text(value).partition("e")
    made = element("cn", text=mantissa)
    if exponent:
        made.set("type", "e-notation")
        SubElement(made, "sep").tail = str(int(exponent))
    return made


@dataclass(frozen=True)
class MathWriter:
    id_of: Callable[[str], str]
    start_of: Callable[[str], str]  # the id that holds `initial` of a name

    def number(self, node: Expr) -> Element:
        with as_written():
            return self._number(node)

    def condition(self, node: Expr) -> Element:
        if node.func in _RELATIONS:
            return applied(_RELATIONS[node.func], *map(self.number, node.args))
        if node.func in _LOGIC:
            return applied(_LOGIC[node.func], *map(self.condition, node.args))
        return applied("neq", self.number(node), constant(0))

    def _number(self, node: Expr) -> Element:
        if node.is_Symbol:
            return _clock() if node.name == TIME else identifier(self.id_of(node.name))
        if node.is_Add:
            return self._sum(node)
        if node.is_Mul or (node.is_Rational and node.q != 1) or is_divisor(node):
            return self._quotient(node)
        if node.is_Atom:
            return constant(float(node))
        if isinstance(node, Initially):
            return identifier(self.start_of(node.args[0].name))
        if isinstance(node, Table):
            return self._table(type(node))
        if isinstance(node, If):
            return choice(self.condition(node.args[0]), *map(self._number, node.args[1:]))
        if isinstance(node, Condition | sympy.Heaviside):
            test = node if isinstance(node, Condition) else Above(node.args[0], 0, evaluate=False)
            return choice(self.condition(test), constant(1), constant(0))
        return applied(_FUNCTIONS[node.func], *map(self._number, node.args))

    def _joined(self, operator: str, parts: list[Expr]) -> Element:
        return applied(operator, *map(self._number, parts)) if parts[1:] else self._number(parts[0])

    def _sum(self, node: Expr) -> Element:
        less = [term for term in node.args if term.as_coeff_Mul()[0].is_negative]
        more = [term for term in node.args if term not in less]
        if not (less and more):
            return self._joined("plus", list(node.args))
        return applied("minus", self._joined("plus", more), self._joined("plus", [-term for term in less]))

    def _quotient(self, node: Expr) -> Element:
        above, below = [], []
        for factor in sympy.Mul.make_args(node):
            if factor.is_Rational:
                above += [sympy.Integer(factor.p)] * (factor.p != 1)
                below += [sympy.Integer(factor.q)] * (factor.q != 1)
            elif is_divisor(factor):
                below.append(sympy.Pow(factor.base, -factor.exp))
            else:
                above.append(factor)
        numerator = self._joined("times", above or [sympy.S.One])
        return applied("divide", numerator, self._joined("times", below)) if below else numerator

    def _table(self, table: type[Table]) -> Element:
        """A binary search, which stays shallow. Beyond its ends, the table holds its level."""
        time, times, levels = symbol(TIME), table.times, table.levels

        def piece(row: int) -> Element:
            if not table.is_linear or not 0 <= row < len(times) - 1:
                return constant(levels[max(row, 0)])
            slope = (levels[row + 1] - levels[row]) / (times[row + 1] - times[row])
            elapsed = applied("minus", self._number(time), constant(times[row]))
            return applied("plus", constant(levels[row]), applied("times", constant(slope), elapsed))

        def search(first: int, last: int) -> Element:
            if first == last:
                return piece(first)
            middle = (first + last + 1) // 2
            is_before = applied("lt", self._number(time), constant(times[middle]))
            return choice(is_before, search(first, middle - 1), search(middle, last))

        return search(-1 if table.is_linear and times[0] > 0 else 0, len(times) - 1)


def _clock() -> Element:
    made = Element("csymbol", _CLOCK)
    made.text = "time"
    return made
