"""The GPU kernel. Each thread keeps one path in its registers, and claims another when that is over."""

from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

from proppa_jax.executors.program import Traced
from proppa_jax.executors.vector.ir import INT64, POINTER, VOID, Builder, UnsupportedError
from proppa_jax.executors.vector.kernel import optimised
from proppa_jax.executors.vector.lanes import Batch, LaneLoop

ENTRY = "paths"
# The driver compiles PTX for this architecture, or any later one.
ARCHITECTURE = "sm_75"
# The threads of a warp move together, so one that falls due waits for the rest of a burst.
_BURST = 8
_MOST_PARAMETERS = 4096 // 8


def build_module(program: Traced) -> ir.Module:
    """The parameters are the counter of claimed paths, the number of threads, then the `Buffers` in order."""
    if program.has_arrays:
        raise UnsupportedError("a network too large for a thread's registers")
    n_operands, n_buffers = program.n_operands, program.n_operands + program.n_outputs
    types = [POINTER, INT64, INT64, INT64, *[POINTER] * n_buffers, *[INT64] * n_operands]
    if len(types) > _MOST_PARAMETERS:
        raise UnsupportedError("more inputs than a kernel has parameters")
    b = Builder(ir.Module("kernel"), ENTRY, VOID, types)
    unclaimed, n_threads, n_paths, n_rows, *rest = b.function.args
    batch = Batch(
        n_paths=n_paths,
        n_rows=n_rows,
        n_lanes=INT64(1),
        n_threads=n_threads,
        unclaimed=unclaimed,
        interrupt=None,
        operands=rest[:n_operands],
        outputs=rest[n_operands:n_buffers],
        strides=rest[n_buffers:],
    )
    LaneLoop(b, program, 1, batch, _BURST).emit()
    b.ret_void()
    return b.module


def ptx_of(program: Traced) -> str:
    module = build_module(program)
    module.get_global(ENTRY).calling_convention = "ptx_kernel"
    return _machine().emit_assembly(optimised(str(module), _machine()))


@cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=ARCHITECTURE, opt=2)
