"""Arrays inside a step: constant tables, which all lanes read, and a single lane's own, changed in place.

JAX's updates return new arrays. One is made in place where nothing reads the old array afterwards.
"""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir

from proppa_jax.executors.vector.ir import (
    BIT,
    BYTE,
    INT32,
    INT64,
    POINTER,
    Builder,
    UnsupportedError,
    retyped,
    scalar_type,
)

if TYPE_CHECKING:
    from proppa_jax.executors.vector.primitives import Lowering


def is_array(aval: Any) -> bool:
    """An array of one element is lowered as that element."""
    return math.prod(aval.shape) != 1


@dataclass
class Array:
    address: ir.Value
    size: int
    dtype: np.dtype
    is_owned: bool = False  # or else it is copied before a change
    is_stale: bool = False  # once its memory has passed to a newer array

    @staticmethod
    def reserved(builder: Builder, size: int, dtype: np.dtype) -> "Array":
        return Array(builder.reserve(size * dtype.itemsize), size, dtype, is_owned=True)

    @staticmethod
    def constant(builder: Builder, values: np.ndarray) -> "Array":
        data, module = bytearray(values.tobytes()), builder.module
        name = f"table_{hashlib.sha256(data).hexdigest()[:16]}"
        if name not in module.globals:
            table = ir.GlobalVariable(module, ir.ArrayType(BYTE, len(data)), name)
            table.initializer = ir.Constant(table.value_type, data)
            table.global_constant, table.linkage, table.align, table.type = True, "private", 8, POINTER
        return Array(module.globals[name], values.size, values.dtype)

    def taken(self, builder: Builder) -> "Array":
        """The same values, in memory that may be changed."""
        if self.is_owned:
            self.is_stale = True
            return replace(self, is_stale=False)
        copy = Array.reserved(builder, self.size, self.dtype)
        copy.assign(builder, self)
        return copy

    def assign(self, builder: Builder, source: "Array") -> None:
        if source.address is not self.address:
            builder.external(
                "memcpy", POINTER, self.address, source.address, INT64(self.size * self.dtype.itemsize)
            )

    def read(self, builder: Builder, index: ir.Value) -> ir.Value:
        element = scalar_type(self.dtype)
        if not isinstance(index.type, ir.VectorType):
            return builder.read(self.address, index, element)
        addresses, lanes = builder.offset(self.address, index, element), retyped(index.type, element)
        addresses.type = retyped(index.type, POINTER)
        name = f"llvm.masked.gather.v{lanes.count}{element.intrinsic_name}.v{lanes.count}p0"
        everywhere = ir.Constant(retyped(index.type, BIT), 1)
        return builder.external(
            name, lanes, addresses, INT32(self.dtype.itemsize), everywhere, ir.Constant(lanes, None)
        )


def borrowed(values: Iterable[Any]) -> list[Any]:
    """The values, with each array's memory kept from being changed."""
    return [replace(value, is_owned=False) if isinstance(value, Array) else value for value in values]


def _index(lowering: "Lowering", equation: Any, index: ir.Value, size: int) -> ir.Value:
    """Held within the array, as XLA holds it."""
    dtype, wide = equation.invars[-1].aval.dtype, np.dtype(np.int64)
    index = lowering.convert(index, dtype, wide)
    index = (
        lowering.builder.intrinsic("smax", index, lowering.constant(0, wide)) if dtype.kind == "i" else index
    )
    return lowering.builder.intrinsic("umin", index, lowering.constant(size - 1, wide))


def lower_slice(lowering: "Lowering", equation: Any, array: Any, index: ir.Value | None = None) -> ir.Value:
    builder, result = lowering.builder, equation.outvars[0].aval
    if is_array(result):
        if index is not None or any(equation.params["start_indices"]) or equation.params["strides"]:
            raise UnsupportedError("a slice of several elements that are not the first")
        return replace(array, size=result.size, is_owned=False).taken(builder)
    if not isinstance(array, Array):
        return array
    if index is None:
        return array.read(
            lowering.builder, lowering.constant(equation.params["start_indices"][0], np.dtype(np.int64))
        )
    return array.read(lowering.builder, _index(lowering, equation, index, array.size))


def lower_update(lowering: "Lowering", equation: Any, array: Any, value: Any, index: ir.Value) -> Any:
    if isinstance(value, Array):
        raise UnsupportedError("an update of several elements")
    if not isinstance(array, Array):
        return value
    changed = array.taken(lowering.builder)
    lowering.builder.write(changed.address, _index(lowering, equation, index, array.size), value)
    return changed


def lower_broadcast(lowering: "Lowering", equation: Any, value: Any) -> Any:
    builder, result = lowering.builder, equation.outvars[0].aval
    if isinstance(value, Array) or not is_array(result):
        return value
    array = Array.reserved(builder, result.size, result.dtype)
    with builder.count(INT64(0), INT64(array.size)) as index:
        builder.write(array.address, index, value)
    return array
