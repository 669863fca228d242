"""What every emitted FFI handler needs: XLA's structures, its functions, and a batch's buffers."""

import ctypes
from ctypes import c_void_p
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from proppa_jax.executors.program import Traced
from proppa_jax.executors.vector import abi
from proppa_jax.executors.vector.arrays import Array
from proppa_jax.executors.vector.ir import INT32, INT64, NULL, POINTER, VOID, Builder

HANDLER = "handler"


class Struct:
    """A C structure at an address in the emitted code."""

    def __init__(self, builder: Builder, layout: type[ctypes.Structure], address: ir.Value) -> None:
        self.builder, self.layout, self.address = builder, layout, address

    def address_of(self, path: str) -> ir.Value:
        return self.builder.offset(self.address, abi.field(self.layout, path)[0])

    def __getitem__(self, path: str) -> ir.Value:
        member = abi.field(self.layout, path)[1]
        of = POINTER if member is c_void_p else ir.IntType(8 * ctypes.sizeof(member))
        return self.builder.load(self.address_of(path), typ=of)

    def __setitem__(self, path: str, value: ir.Value) -> None:
        self.builder.store(value, self.address_of(path))


def open_handler(module: ir.Module) -> Struct:
    """Begin the handler, and return its call frame.

    XLA calls a handler once, on registering it, to ask which version of the interface it speaks.
    """
    b = Builder(module, HANDLER, POINTER, [POINTER])
    frame = Struct(b, abi.CallFrame, b.function.args[0])
    extension = Struct(b, abi.Metadata_Extension, frame["extension_start"])
    with (
        b.if_then(b.nonzero(extension.address)),
        b.if_then(b.icmp_signed("==", extension["type"], INT32(abi.METADATA_EXTENSION))),
    ):
        metadata = Struct(b, abi.Metadata, extension["metadata"])
        metadata["api_version.struct_size"] = INT64(ctypes.sizeof(abi.Api_Version))
        metadata["api_version.extension_start"] = NULL
        metadata["api_version.major_version"] = INT32(abi.API_VERSION[0])
        metadata["api_version.minor_version"] = INT32(abi.API_VERSION[1])
        metadata["traits"] = INT32(0)
        b.ret(NULL)
    return frame


class Buffers(NamedTuple):
    n_paths: ir.Value
    n_rows: ir.Value
    operands: list[ir.Value]
    outputs: list[ir.Value]
    strides: list[ir.Value]  # elements from one path to the next, or 0 where all share an operand


def buffer_at(frame: Struct, side: str, place: int) -> Struct:
    """`side` is "args" or "rets"."""
    return Struct(frame.builder, abi.Buffer, frame.builder.read(frame[f"{side}.{side}"], place, POINTER))


def buffers_of(frame: Struct, program: Traced) -> Buffers:
    b = frame.builder
    operands = [buffer_at(frame, "args", place) for place in range(program.n_operands)]
    outputs = [buffer_at(frame, "rets", place) for place in range(program.n_outputs)]
    n_rows, strides = b.read(operands[program.n_inputs]["dims"], 1, INT64), []
    for place, buffer in enumerate(operands):
        shared = b.icmp_signed("==", b.read(buffer["dims"], 0, INT64), INT64(1))
        stride = INT64(program.begin.in_avals[place].size) if place < program.n_inputs else n_rows
        strides.append(b.select(shared, INT64(0), stride))
    addresses = ([buffer["data"] for buffer in side] for side in (operands, outputs))
    return Buffers(b.read(outputs[0]["dims"], 0, INT64), n_rows, next(addresses), next(addresses), strides)


def call_xla(b: Builder, api: ir.Value, name: str, **fields: ir.Value) -> tuple[ir.Value, Struct]:
    """Call a function of XLA's. Returns its error, and its arguments, where it leaves any result."""
    layout = abi.ARGUMENTS[name]
    arguments = Struct(b, layout, b.reserve(ctypes.sizeof(layout)))
    for field, value in {
        "struct_size": INT64(ctypes.sizeof(layout)),
        "extension_start": NULL,
        **fields,
    }.items():
        arguments[field] = value
    signature = ir.FunctionType(VOID if name == "Error_Destroy" else POINTER, [POINTER])
    function = b.load(b.offset(api, abi.function_offset(name)), typ=signature.as_pointer())
    return b.call(function, [arguments.address]), arguments


def new_error(b: Builder, api: ir.Value, message: str, code: int) -> ir.Value:
    text = Array.constant(b, np.frombuffer(message.encode() + b"\0", np.uint8))
    return call_xla(b, api, "Error_Create", message=text.address, errc=INT32(code))[0]
