"""Branches and loops over lanes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from proppa_jax.executors.vector.arrays import Array, borrowed, is_array
from proppa_jax.executors.vector.ir import UnsupportedError

if TYPE_CHECKING:
    from proppa_jax.executors.vector.primitives import Lowering


def lower_cond(lowering: "Lowering", equation: Any, which: ir.Value, *operands: ir.Value) -> list[ir.Value]:
    """Run each branch that some lane takes."""
    builder, dtype = lowering.builder, equation.invars[0].aval.dtype
    results = [Slot(lowering, result.aval) for result in equation.outvars]
    # Only one branch runs on a lane's arrays, so each may change them.
    given = [
        [replace(x) if isinstance(x, Array) else x for x in operands] for _ in equation.params["branches"]
    ]
    for index, branch in enumerate(equation.params["branches"]):
        taken = lowering.within(lowering.compare("==", which, lowering.constant(index, dtype), dtype))
        with builder.if_then(lowering.any(taken)):
            values = replace(lowering, active=taken).call(branch, given[index])
            for result, value in zip(results, values, strict=True):
                result.set(value, taken)
    for operand, *copies in zip(operands, *given, strict=True):
        if isinstance(operand, Array):
            operand.is_stale = any(copy.is_stale for copy in copies)
    return [result.get() for result in results]


def lower_while(lowering: "Lowering", equation: Any, *operands: ir.Value) -> list[ir.Value]:
    """Repeat the body until the last lane is done, and hold the others still."""
    builder, params = lowering.builder, equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    carry = [Slot(lowering, result.aval) for result in equation.outvars]
    for slot, value in zip(carry, operands[carry_start:], strict=True):
        slot.set(value)
    fixed = borrowed(operands[:carry_start])
    if any(isinstance(operand, Array) and operand.is_stale for operand in fixed):
        raise UnsupportedError("a loop that reads an array as it was before the loop changed it")
    with builder.loop() as go_on_if:
        old = [slot.get() for slot in carry]
        [going] = lowering.call(params["cond_jaxpr"], [*fixed[:body_start], *borrowed(old)])
        going = lowering.within(going)
        go_on_if(lowering.any(going))
        new = replace(lowering, active=going).call(params["body_jaxpr"], [*fixed[body_start:], *old])
        for slot, value in zip(carry, new, strict=True):
            slot.set(value, going)
    return [slot.get() for slot in carry]


class Slot:
    """Holds a value where branches meet. An array keeps the memory of the first one that is put in."""

    def __init__(self, lowering: "Lowering", aval: Any) -> None:
        self._builder = lowering.builder
        self._array: Any = None
        self._variable = None if is_array(aval) else self._builder.variable(lowering.constant(0, aval.dtype))

    def set(self, value: Any, lanes: ir.Value | None = None) -> None:
        if self._variable:
            self._variable.set(value if lanes is None else self._builder.select(lanes, value, self.get()))
        elif self._array is None:
            self._array = value.taken(self._builder)
        elif value.taken(self._builder).address is not self._array.address:
            raise UnsupportedError("an array that moves between branches or turns of a loop")

    def get(self) -> Any:
        return self._variable.get() if self._variable else replace(self._array)
