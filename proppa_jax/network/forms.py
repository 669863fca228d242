"""Expressions sorted by form. Even a large network has few, so code for each form stays small."""

from typing import Any

import sympy

from proppa_jax.network.expressions import Expr, as_written, rebuilt, symbol

# Whole numbers up to this are part of a form, as the 1 in X * (X - 1) is.
_LARGEST_KEPT = 4


def slot_name(place: int) -> str:
    return f"slot{place}"


def form_of(expression: Expr, slots: list[Any]) -> Expr:
    """The expression with a slot for each name and number. What fills each slot is added to `slots`."""

    def form(node: Expr) -> Expr:
        if node.is_Symbol or node.is_Float or (node.is_Integer and abs(node) > _LARGEST_KEPT):
            slots.append(node.name if node.is_Symbol else abs(float(node)))
            slot = symbol(slot_name(len(slots) - 1))
            return -slot if node.is_Number and node < 0 else slot
        if node.is_Atom:
            return node
        if node.is_Pow and node.exp.is_Number:
            return form(node.base) ** node.exp
        return rebuilt(node, [form(part) for part in node.args])

    with as_written():
        return form(sympy.S(expression))
