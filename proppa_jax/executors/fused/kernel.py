"""Load a program's PTX with the CUDA driver, and register an FFI handler that launches it on XLA's stream."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from llvmlite import ir

from proppa_jax.executors.fused.ptx import ENTRY, ptx_of
from proppa_jax.executors.program import Traced
from proppa_jax.executors.vector import abi, ffi
from proppa_jax.executors.vector.ir import INT32, INT64, NULL, POINTER, UnsupportedError
from proppa_jax.executors.vector.kernel import register, target_name

PLATFORM = "CUDA"
_THREADS_PER_BLOCK = 128
# Enough to fill the largest cards. A block that finds no path left ends at once.
_MOST_BLOCKS = 2048


@dataclass(frozen=True)
class Kernel:
    program: Traced
    target: str

    def __call__(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        shapes, unclaimed = self.program.output_shapes(operands), jnp.zeros(1, jnp.int64)
        call = jax.ffi.ffi_call(
            self.target, [*shapes, unclaimed], input_output_aliases={len(operands): len(shapes)}
        )
        return list(call(*operands, unclaimed))[:-1]


def compile_kernel(program: Traced) -> Kernel:
    driver, ptx = load_driver(), ptx_of(program)
    target = target_name(ptx)
    register(target, PLATFORM, lambda: str(_launcher(program, driver, _loaded(driver, ptx))))
    return Kernel(program, target)


def load_driver() -> Any:
    try:
        jax.devices(PLATFORM.lower())  # this starts the driver
        return ctypes.CDLL("libcuda.so.1")
    except (OSError, RuntimeError) as error:
        raise UnsupportedError(str(error)) from error


def _loaded(driver: Any, ptx: str) -> int:
    """A handle that serves every device. The library is never unloaded, since XLA may call it at any time."""
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    code = driver.cuLibraryLoadData(ctypes.pointer(library), ptx.encode(), None, None, 0, None, None, 0)
    code = code or driver.cuLibraryGetKernel(ctypes.pointer(kernel), library, ENTRY.encode())
    if code or not kernel.value:
        raise UnsupportedError(f"a kernel that the CUDA driver refuses with error {code}")
    return kernel.value


def _launcher(program: Traced, driver: Any, kernel: int) -> ir.Module:
    frame = ffi.open_handler(ir.Module("launcher"))
    b, buffers = frame.builder, ffi.buffers_of(frame, program)
    filled = b.sdiv(b.add(buffers.n_paths, INT64(_THREADS_PER_BLOCK - 1)), INT64(_THREADS_PER_BLOCK))
    n_blocks = b.intrinsic("smax", b.intrinsic("smin", filled, INT64(_MOST_BLOCKS)), INT64(1))
    parameters = [
        ffi.buffer_at(frame, "rets", program.n_outputs)["data"],
        b.mul(n_blocks, INT64(_THREADS_PER_BLOCK)),
        *(buffers.n_paths, buffers.n_rows, *buffers.operands, *buffers.outputs, *buffers.strides),
    ]
    values, addresses = b.reserve(8 * len(parameters)), b.reserve(8 * len(parameters))
    for place, parameter in enumerate(parameters):
        b.write(values, place, parameter)
        b.write(addresses, place, b.offset(values, 8 * place))

    grid, block = (
        [size, INT32(1), INT32(1)] for size in (b.trunc(n_blocks, INT32), INT32(_THREADS_PER_BLOCK))
    )
    arguments = [
        b.inttoptr(INT64(kernel), POINTER),
        *grid,
        *block,
        INT32(0),
        stream_of(frame),
        addresses,
        NULL,
    ]
    signature = ir.FunctionType(INT32, [argument.type for argument in arguments])
    launch = INT64(ctypes.cast(driver.cuLaunchKernel, ctypes.c_void_p).value)
    with b.if_then(b.nonzero(b.call(b.inttoptr(launch, signature.as_pointer()), arguments))):
        b.ret(ffi.new_error(b, frame["api"], "the CUDA driver could not launch the kernel", abi.INTERNAL))
    b.ret(NULL)
    return b.module


def stream_of(frame: ffi.Struct) -> ir.Value:
    b = frame.builder
    error, arguments = ffi.call_xla(b, frame["api"], "Stream_Get", ctx=frame["ctx"])
    with b.if_then(b.nonzero(error)):
        b.ret(error)
    return arguments["stream"]
