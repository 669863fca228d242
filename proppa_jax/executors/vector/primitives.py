"""Lower a jaxpr over scalars to LLVM instructions over lanes. Nothing here depends on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from llvmlite import ir

from proppa_jax.executors import maths
from proppa_jax.executors.vector.ir import Builder, scalar_type


class UnsupportedError(Exception):
    """The program, or this platform, needs the XLA executor."""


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
        number = np.asarray(value, dtype).item()
        return ir.Constant(self.type(dtype), number if dtype.kind == "f" else int(number))

    def within(self, mask: ir.Value) -> ir.Value:
        return mask if self.active is None else self.builder.and_(mask, self.active)

    def any(self, mask: ir.Value) -> ir.Value:
        return self.builder.nonzero(self.builder.lane_bits(mask))

    def call(self, function: ClosedJaxpr, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Emit a function's body in place, and return its results."""
        jaxpr = function.jaxpr
        made = (variable for equation in jaxpr.eqns for variable in equation.outvars)
        if any(variable.aval.shape for variable in (*jaxpr.constvars, *jaxpr.invars, *made)):
            raise UnsupportedError("arrays inside a step")
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, function.consts, strict=True):
            values[variable] = self.constant(constant, _dtype(variable))

        def read(atom: Any) -> ir.Value:
            return self.constant(atom.val, _dtype(atom)) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            rule = _RULES.get(equation.primitive.name)
            if rule is None:
                raise UnsupportedError(f"the primitive {equation.primitive.name}")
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


def _inline(lowering: Lowering, equation: JaxprEqn, *operands: ir.Value) -> list[ir.Value]:
    if equation.params.get("name") == "multiply_add":
        return [lowering.builder.intrinsic("fmuladd", *operands)]
    return lowering.call(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)


def _cond(lowering: Lowering, equation: JaxprEqn, which: ir.Value, *operands: ir.Value) -> list[ir.Value]:
    """Run each branch that some lane takes."""
    builder, dtype = lowering.builder, _operand_type(equation)
    results = [builder.variable(lowering.constant(0, _dtype(result))) for result in equation.outvars]
    for index, branch in enumerate(equation.params["branches"]):
        taken = lowering.within(lowering.compare("==", which, lowering.constant(index, dtype), dtype))
        with builder.if_then(lowering.any(taken)):
            values = replace(lowering, active=taken).call(branch, operands)
            for result, value in zip(results, values, strict=True):
                result.set(builder.select(taken, value, result.get()))
    return [result.get() for result in results]


def _while(lowering: Lowering, equation: JaxprEqn, *operands: ir.Value) -> list[ir.Value]:
    """Repeat the body until the last lane is done, and hold the others still."""
    builder, params = lowering.builder, equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    carry = [builder.variable(value) for value in operands[carry_start:]]
    with builder.loop() as go_on_if:
        old = [variable.get() for variable in carry]
        [going] = lowering.call(params["cond_jaxpr"], [*operands[:body_start], *old])
        going = lowering.within(going)
        go_on_if(lowering.any(going))
        new = replace(lowering, active=going).call(
            params["body_jaxpr"], [*operands[body_start:carry_start], *old]
        )
        for variable, after, before in zip(carry, new, old, strict=True):
            variable.set(builder.select(going, after, before))
    return [variable.get() for variable in carry]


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
    **{name: _by_kind(f=f"llvm.{name}") for name in ("sqrt", "floor", "ceil", "sin", "cos", "tanh")},
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "exp": _from_maths(maths.exp),
    "log": _from_maths(maths.log),
    "log1p": _from_maths(maths.log1p),
    "pow": _from_maths(maths.power),
    "integer_pow": _integer_power,
    "square": _integer_power,
    "round": _round,
    "is_finite": _is_finite,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "jit": _inline,
    "custom_jvp_call": _inline,
    "cond": _cond,
    "while": _while,
}
