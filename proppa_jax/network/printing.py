"""Expressions, reactions and distributions as model text."""

from collections.abc import Mapping
from enum import IntEnum

import sympy
from numpyro.distributions import Distribution

from proppa_jax.network import priors
from proppa_jax.network.expressions import TIME, Expr, as_written, variable_name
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
from proppa_jax.network.network import Event, Network, Random, Reaction

_FUNCTION_NAMES = {
    sympy.ceiling: "ceil",
    sympy.Abs: "abs",
    sympy.Min: "min",
    sympy.Max: "max",
    Initially: "initial",
}
# Each comparison's operator, and the one that says the same of its sides swapped.
_OPERATORS = {Above: (">", "<"), AtLeast: (">=", "<="), Equals: ("==", None)}


class _Binding(IntEnum):
    SUM = 0
    PRODUCT = 1
    POWER = 2
    ATOM = 3


def expression_text(expression: Expr) -> str:
    with as_written():
        return _text(sympy.S(expression) if isinstance(expression, int | float) else expression, _Binding.SUM)


def condition_text(condition: Expr) -> str:
    if isinstance(condition, Both | Either):
        # A chain reads back as a balanced tree, so only `&` under `|` goes without parentheses.
        parts = (
            f"({condition_text(part)})" if isinstance(part, Either | condition.func) else condition_text(part)
            for part in condition.args
        )
        return (" & " if isinstance(condition, Both) else " | ").join(parts)
    if isinstance(condition, Not):
        [denied] = condition.args
        if isinstance(denied, Equals):
            return " != ".join(map(expression_text, denied.args))
        return f"!({condition_text(denied)})"
    if not isinstance(condition, Condition):
        return f"{expression_text(condition)} != 0"
    (left, right), (operator, swapped) = condition.args, _OPERATORS[condition.func]
    if swapped and (left.is_Number or (right.is_Symbol and right.name == TIME)):
        left, operator, right = right, swapped, left
    return f"{expression_text(left)} {operator} {expression_text(right)}"


def events_text(network: Network) -> str:
    """As a fit records them, so that a forecast can tell which are new."""
    return "; ".join(map(event_text, network.events))


def event_text(event: Event) -> str:
    """The statement, without its semicolon."""
    if event.condition is None:
        trigger = f"at {expression_text(event.time)}"
    else:
        trigger = f"when {'initially ' * event.fires_initially}{condition_text(event.condition)}"
    assignments = (f"{name} = {expression_text(value)}" for name, value in event.assignments.items())
    return f"{trigger} : {', '.join(assignments)}"


def input_text(table: type[Table], most_rows: int | None = None) -> str:
    """What follows `input u =`. A table that is cut to `most_rows` does not read back."""
    rows = [f"{number_text(t)}: {number_text(v)}" for t, v in zip(table.times, table.levels, strict=True)]
    if most_rows and len(rows) > most_rows:
        rows[most_rows - 1 : -1] = [f"... {len(rows) - most_rows:,} more"]
    return f"{'linear' if table.is_linear else 'step'}({', '.join(rows)})"


def bounds_text(lower: float, upper: float) -> str:
    """What follows `species A :`."""
    return f"lower = {number_text(lower)}, upper = {number_text(upper)}"


def reaction_text(reaction: Reaction) -> str:
    def side(species: Mapping[str, int]) -> str:
        return " + ".join(name if count == 1 else f"{count} {name}" for name, count in species.items())

    return f"{side(reaction.reactants)} -> {side(reaction.products)}".strip()


def random_text(random: Random) -> str:
    # The columns that Distance compares stand on the left of its measure.
    arguments = random.arguments[:1] if random.family == "Distance" else random.arguments
    return f"{random.family}({', '.join(map(expression_text, arguments))})"


def prior_text(distribution: Distribution) -> str:
    """A family that the language lacks goes by its NumPyro name."""
    base = priors.untruncated(distribution)
    if base is not distribution:
        low, high = map(number_text, priors.bounds(distribution))
        return f"{prior_text(base)} in [{low}, {high}]"
    if written := priors.family_and_arguments(distribution):
        return f"{written[0]}({', '.join(map(number_text, written[1]))})"
    arguments = (f"{name}={value}" for name, value in distribution.get_args().items())
    return f"{type(distribution).__name__}({', '.join(arguments)})"


def name_text(name: str) -> str:
    """A symbol's name as a model spells it."""
    inner = name.partition("(")[2][:-1]
    return "time" if name == TIME else inner if name == variable_name(inner) else name


def number_text(value: float) -> str:
    """The shortest text that reads back as the same float."""
    return repr(float(value)).removesuffix(".0")


def _text(node: Expr, needed: _Binding) -> str:
    text, binding = _text_and_binding(node)
    return text if binding >= needed else f"({text})"


def _text_and_binding(node: Expr) -> tuple[str, _Binding]:
    if node.is_Symbol:
        return name_text(node.name), _Binding.ATOM
    if isinstance(node, Table):
        return node.label, _Binding.ATOM
    if isinstance(node, Condition):
        return f"if({condition_text(node)}, 1, 0)", _Binding.ATOM
    if isinstance(node, If):
        branches = ", ".join(_text(branch, _Binding.SUM) for branch in node.args[1:])
        return f"if({condition_text(node.args[0])}, {branches})", _Binding.ATOM
    if _is_negative(node):
        return f"-{_text(-node, _Binding.PRODUCT)}", _Binding.SUM
    if node.is_Add:
        return _sum(node), _Binding.SUM
    if node.is_Mul or (node.is_Rational and node.q != 1) or is_divisor(node):
        return _quotient(node), _Binding.PRODUCT
    if node.is_Atom:
        return number_text(node), _Binding.ATOM
    if node.is_Pow:
        if node.exp == sympy.S.Half:
            return f"sqrt({_text(node.base, _Binding.SUM)})", _Binding.ATOM
        return f"{_text(node.base, _Binding.ATOM)} ** {_text(node.exp, _Binding.ATOM)}", _Binding.POWER
    if isinstance(node, sympy.Heaviside):
        return f"H({_text(node.args[0], _Binding.SUM)})", _Binding.ATOM
    arguments = ", ".join(_text(argument, _Binding.SUM) for argument in node.args)
    return f"{_FUNCTION_NAMES.get(node.func, node.func.__name__)}({arguments})", _Binding.ATOM


def _is_negative(node: Expr) -> bool:
    return bool(node.as_coeff_Mul()[0].is_negative)


def is_divisor(node: Expr) -> bool:
    return bool(node.is_Pow and node.exp.is_Number and node.exp.is_negative)


def _sum(node: Expr) -> str:
    first, *others = sorted(node.args, key=lambda term: (_is_negative(term), bool(term.is_Number)))
    signed = (
        f" - {_text(-term, _Binding.PRODUCT)}" if _is_negative(term) else f" + {_text(term, _Binding.SUM)}"
        for term in others
    )
    return _text(first, _Binding.SUM) + "".join(signed)


def _quotient(node: Expr) -> str:
    above, below = [], []
    for factor in sorted(sympy.Mul.make_args(node), key=_factor_order):
        if factor.is_Rational:
            above += [str(factor.p)] if factor.p != 1 else []
            below += [str(factor.q)] if factor.q != 1 else []
        elif is_divisor(factor):
            below.append(_text(sympy.Pow(factor.base, -factor.exp), _Binding.POWER))
        else:
            above.append(_text(factor, _Binding.POWER))
    numerator = " * ".join(above) or "1"
    if len(below) > 1:
        return f"{numerator} / ({' * '.join(below)})"
    return " / ".join([numerator, *below])


def _factor_order(factor: Expr) -> tuple[bool, bool, bool]:
    """Numbers, then rate constants, which by custom are in lower case, then species, then the rest."""
    base = factor.base if factor.is_Pow else factor
    return not factor.is_Number, not base.is_Symbol, bool(base.is_Symbol and base.name[0].isupper())
