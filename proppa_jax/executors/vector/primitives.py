"""Lower a jaxpr to LLVM instructions over lanes. Nothing here depends on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from llvmlite import ir

from proppa_jax.executors import maths
from proppa_jax.executors.vector import arrays, control
from proppa_jax.executors.vector.arrays import Array, is_array
from proppa_jax.executors.vector.ir import Builder, UnsupportedError, scalar_type


@dataclass(frozen=True)
class Lowering:
    builder: Builder
    n_lanes: int | None = None  # None for plain scalars
    active: ir.Value | None = None  # the lanes whose results matter, if not all

    def type(self, dtype: np.dtype) -> ir.Type:
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or dtype == np.float16:
            raise UnsupportedError(f"values of type {dtype}")
        return scalar_type(dtype) if self.n_lanes is None else ir.VectorType(scalar_type(dtype), self.n_lanes)

    def constant(self, value: Any, dtype: np.dtype) -> ir.Value:
        if np.size(value) != 1:
            return Array.constant(self.builder, np.asarray(value, dtype))
        number = np.asarray(value, dtype).item()
        return ir.Constant(self.type(dtype), number if dtype.kind == "f" else int(number))

    def within(self, mask: ir.Value) -> ir.Value:
        return mask if self.active is None else self.builder.and_(mask, self.active)

    def any(self, mask: ir.Value) -> ir.Value:
        return self.builder.nonzero(self.builder.lane_bits(mask))

    def call(self, function: ClosedJaxpr, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Emit a function's body in place, and return its results."""
        jaxpr = function.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, function.consts, strict=True):
            values[variable] = self.constant(constant, _dtype(variable))

        def read(atom: Any) -> ir.Value:
            value = self.constant(atom.val, _dtype(atom)) if isinstance(atom, Literal) else values[atom]
            if isinstance(value, Array) and value.is_stale:
                raise UnsupportedError("an array that is read after it has been changed")
            return value

        for equation in jaxpr.eqns:
            name, rule = equation.primitive.name, _RULES.get(equation.primitive.name)
            if rule is None:
                raise UnsupportedError(f"the primitive {name}")
            shapes = [
                atom.aval.shape for atom in (*equation.invars, *equation.outvars) if is_array(atom.aval)
            ]
            if shapes and (name not in _ON_ARRAYS or max(map(len, shapes)) > 1):
                raise UnsupportedError(f"{name} of an array")
            if self.n_lanes and any(is_array(result.aval) for result in equation.outvars):
                raise UnsupportedError("a new array in many lanes")
            results = rule(self, equation, *map(read, equation.invars))
            listed = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, listed, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def convert(self, value: ir.Value, old: np.dtype, new: np.dtype) -> ir.Value:
        builder, target = self.builder, self.type(new)
        if old == new:
            return value
        if new.kind == "b":
            return self.compare("!=", value, self.constant(0, old), old)
        if old.kind == "f" and new.kind == "f":
            return (builder.fpext if new.itemsize > old.itemsize else builder.fptrunc)(value, target)
        if old.kind == "f":
            raise UnsupportedError("a conversion from float to integer")
        if new.kind == "f":
            return (builder.sitofp if old.kind == "i" else builder.uitofp)(value, target)
        if new.itemsize < old.itemsize:
            return builder.trunc(value, target)
        return (builder.sext if old.kind == "i" else builder.zext)(value, target)

    def compare(self, relation: str, left: ir.Value, right: ir.Value, dtype: np.dtype) -> ir.Value:
        builder = self.builder
        if dtype.kind == "f":
            return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(
                relation, left, right
            )
        return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(relation, left, right)


Rule = Callable[..., Any]


def _dtype(atom: Any) -> np.dtype:
    return atom.aval.dtype


def _operand_type(equation: JaxprEqn, place: int = 0) -> np.dtype:
    return _dtype(equation.invars[place])


def _result_type(equation: JaxprEqn) -> np.dtype:
    return _dtype(equation.outvars[0])


def _by_kind(**names: str) -> Rule:
    """One instruction or `llvm.` intrinsic for each kind of operand: f, i, u or b, as NumPy has them."""
    by_kind = {kind: name for kinds, name in names.items() for kind in kinds}

    def rule(lowering: Lowering, equation: JaxprEqn, *operands: ir.Value) -> ir.Value:
        name = by_kind.get(_operand_type(equation).kind)
        if name is None:
            raise UnsupportedError(f"{equation.primitive.name} of {_operand_type(equation)}")
        if name.startswith("llvm."):
            return lowering.builder.intrinsic(name.removeprefix("llvm."), *operands)
        return getattr(lowering.builder, name)(*operands)

    return rule


def _comparison(relation: str) -> Rule:
    return lambda lowering, equation, a, b: lowering.compare(relation, a, b, _operand_type(equation))


def _from_maths(function: Callable[..., jax.Array]) -> Rule:
    double = np.dtype(np.float64)

    @cache
    def traced(n_operands: int) -> ClosedJaxpr:
        return jax.make_jaxpr(function)(*[np.float64(1)] * n_operands)

    def rule(lowering: Lowering, equation: JaxprEqn, *operands: ir.Value) -> ir.Value:
        doubles = [lowering.convert(x, _operand_type(equation, i), double) for i, x in enumerate(operands)]
        [result] = lowering.call(traced(len(operands)), doubles)
        return lowering.convert(result, double, _result_type(equation))

    return rule


def _convert(lowering: Lowering, equation: JaxprEqn, value: ir.Value) -> ir.Value:
    return lowering.convert(value, _operand_type(equation), _result_type(equation))


def _bitcast(lowering: Lowering, equation: JaxprEqn, value: ir.Value) -> ir.Value:
    return lowering.builder.bitcast(value, lowering.type(_result_type(equation)))


def _integer_power(lowering: Lowering, equation: JaxprEqn, base: ir.Value) -> ir.Value:
    exponent, multiply = equation.params.get("y", 2), _RULES["mul"]
    result = one = lowering.constant(1, _result_type(equation))
    for digit in f"{abs(exponent):b}":
        result = multiply(lowering, equation, result, result)
        if digit == "1":
            result = multiply(lowering, equation, result, base)
    return _RULES["div"](lowering, equation, one, result) if exponent < 0 else result


def _round(lowering: Lowering, equation: JaxprEqn, value: ir.Value) -> ir.Value:
    to_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return lowering.builder.intrinsic("roundeven" if to_even else "round", value)


def _is_finite(lowering: Lowering, equation: JaxprEqn, value: ir.Value) -> ir.Value:
    size, dtype = lowering.builder.intrinsic("fabs", value), _operand_type(equation)
    return lowering.compare("<", size, lowering.constant(np.inf, dtype), dtype)


def _select(lowering: Lowering, equation: JaxprEqn, which: ir.Value, *cases: ir.Value) -> ir.Value:
    result, dtype = cases[0], _operand_type(equation)
    for index, case in enumerate(cases[1:], 1):
        chosen = lowering.compare("==", which, lowering.constant(index, dtype), dtype)
        result = lowering.builder.select(chosen, case, result)
    return result


def _clamp(
    lowering: Lowering, equation: JaxprEqn, low: ir.Value, value: ir.Value, high: ir.Value
) -> ir.Value:
    return _RULES["min"](lowering, equation, _RULES["max"](lowering, equation, low, value), high)


def _inline(lowering: Lowering, equation: JaxprEqn, *operands: ir.Value) -> list[ir.Value]:
    if equation.params.get("name") == "multiply_add":
        return [lowering.builder.intrinsic("fmuladd", *operands)]
    return lowering.call(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)


_ON_ARRAYS: dict[str, Rule] = {
    "slice": arrays.lower_slice,
    "dynamic_slice": arrays.lower_slice,
    "dynamic_update_slice": arrays.lower_update,
    **dict.fromkeys(("broadcast_in_dim", "squeeze", "reshape"), arrays.lower_broadcast),
    "jit": _inline,
    "custom_jvp_call": _inline,
    "cond": control.lower_cond,
    "while": control.lower_while,
}

_RULES: dict[str, Rule] = {
    "add": _by_kind(f="fadd", iu="add"),
    "sub": _by_kind(f="fsub", iu="sub"),
    "mul": _by_kind(f="fmul", iu="mul"),
    "div": _by_kind(f="fdiv"),
    "neg": _by_kind(f="fneg", iu="neg"),
    "max": _by_kind(f="llvm.maximum", i="llvm.smax", u="llvm.umax"),
    "min": _by_kind(f="llvm.minimum", i="llvm.smin", u="llvm.umin"),
    "abs": _by_kind(f="llvm.fabs"),
    "and": _by_kind(iub="and_"),
    "or": _by_kind(iub="or_"),
    "xor": _by_kind(iub="xor"),
    "not": _by_kind(iub="not_"),
    "shift_left": _by_kind(iu="shl"),
    "shift_right_logical": _by_kind(iu="lshr"),
    "shift_right_arithmetic": _by_kind(iu="ashr"),
    **{name: _by_kind(f=f"llvm.{name}") for name in ("sqrt", "floor", "ceil")},
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    **{name: _from_maths(getattr(maths, name)) for name in ("exp", "log", "log1p", "sin", "cos", "tanh")},
    "pow": _from_maths(maths.power),
    "integer_pow": _integer_power,
    "square": _integer_power,
    "round": _round,
    "is_finite": _is_finite,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "clamp": _clamp,
    **_ON_ARRAYS,
}
