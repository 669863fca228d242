"""Structured control flow and memory access on top of llvmlite's builder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()
VOID = ir.VoidType()
NULL = ir.Constant(POINTER, None)


class UnsupportedError(Exception):
    """The program, or this platform, needs the XLA executor."""


def scalar_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return {4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    return BIT if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def retyped(like: ir.Type, element: ir.Type) -> ir.Type:
    """`element`, in as many lanes as `like` has."""
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def element_type(of: ir.Type) -> ir.Type:
    return of.element if isinstance(of, ir.VectorType) else of


class Builder(ir.IRBuilder):
    """Builds one function."""

    def __init__(self, module: ir.Module, name: str, returns: ir.Type, arguments: Sequence[ir.Type]) -> None:
        function = ir.Function(module, ir.FunctionType(returns, arguments), name)
        self._stack = ir.IRBuilder(function.append_basic_block("stack"))
        super().__init__(function.append_basic_block("body"))
        self._stack.position_before(self._stack.branch(self.block))

    def reserve(self, n_bytes: int, align: int = 8) -> ir.Value:
        """Stack memory. It is reserved on entry, where LLVM can turn it into registers."""
        return self._reserve(ir.ArrayType(BYTE, n_bytes), align)

    def variable(self, initial: ir.Value) -> "Variable":
        variable = Variable(self, self._reserve(initial.type, None), initial.type)
        variable.set(initial)
        return variable

    def _reserve(self, of: ir.Type, align: int | None) -> ir.Value:
        address = self._stack.alloca(of)
        address.align, address.type = align, POINTER
        return address

    def offset(self, base: ir.Value, index: ir.Value | int, element: ir.Type = BYTE) -> ir.Value:
        return self.gep(base, [INT64(index) if isinstance(index, int) else index], source_etype=element)

    def read(self, base: ir.Value, index: ir.Value | int, of: ir.Type) -> ir.Value:
        """A scalar or a vector from an array of its elements. A Boolean takes a byte."""
        if element_type(of) == BIT:
            return self.trunc(self.read(base, index, retyped(of, BYTE)), of)
        return self.load(self.offset(base, index, element_type(of)), typ=of)

    def write(self, base: ir.Value, index: ir.Value | int, value: ir.Value) -> None:
        if element_type(value.type) == BIT:
            value = self.zext(value, retyped(value.type, BYTE))
        self.store(value, self.offset(base, index, element_type(value.type)))

    def external(self, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call a function of the C library, or an intrinsic by its full name."""
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.call(
            self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments
        )

    def intrinsic(self, name: str, *arguments: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic whose result has the type of its first argument."""
        of = arguments[0].type
        lanes = f"v{of.count}" if isinstance(of, ir.VectorType) else ""
        return self.external(f"llvm.{name}.{lanes}{element_type(of).intrinsic_name}", of, *arguments)

    def lane_bits(self, mask: ir.Value) -> ir.Value:
        """A mask as an integer with a bit for each lane."""
        n_lanes = mask.type.count if isinstance(mask.type, ir.VectorType) else 1
        return self.zext(self.bitcast(mask, ir.IntType(n_lanes)), INT64)

    def nonzero(self, value: ir.Value) -> ir.Value:
        return self.icmp_unsigned("!=", value, ir.Constant(value.type, None))

    @contextmanager
    def loop(self) -> Iterator[Callable[[ir.Value], None]]:
        """Repeat the body. It is given a function that leaves the loop unless a condition holds."""
        top, after = self.append_basic_block("loop"), self.append_basic_block("after")

        def go_on_if(condition: ir.Value) -> None:
            rest = self.append_basic_block("rest")
            self.cbranch(condition, rest, after)
            self.position_at_end(rest)

        self.branch(top)
        self.position_at_end(top)
        yield go_on_if
        self.branch(top)
        self.position_at_end(after)

    @contextmanager
    def count(self, start: ir.Value, stop: ir.Value) -> Iterator[ir.Value]:
        """Run the body for each index in a range."""
        counter = self.variable(start)
        with self.loop() as go_on_if:
            index = counter.get()
            go_on_if(self.icmp_signed("<", index, stop))
            yield index
            counter.set(self.add(index, INT64(1)))


class Variable:
    def __init__(self, builder: Builder, address: ir.Value, of: ir.Type) -> None:
        self._builder, self._address, self._type = builder, address, of

    def get(self) -> ir.Value:
        return self._builder.load(self._address, typ=self._type)

    def set(self, value: ir.Value) -> None:
        self._builder.store(value, self._address)
