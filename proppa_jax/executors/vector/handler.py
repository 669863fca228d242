"""The link to XLA: an FFI handler that spreads a batch over XLA's thread pool.

The handler returns a future and never waits, since it may itself run on a thread of that pool.
"""

import ctypes
import mmap
from ctypes import c_int64, c_void_p

from llvmlite import ir

from proppa_jax.executors.program import Traced
from proppa_jax.executors.vector import abi
from proppa_jax.executors.vector.ffi import Struct, buffers_of, call_xla, new_error, open_handler
from proppa_jax.executors.vector.ir import BYTE, INT32, INT64, NULL, POINTER, VOID, Builder
from proppa_jax.executors.vector.lanes import FEW_LANES, Batch, LaneLoop

INTERRUPT = "proppa_jax_interrupt"

_HUGE_PAGE = 2 << 20
# How many steps may pass between two looks at the interrupt flag.
_STEPS_PER_POLL = 1 << 12


class _Job(ctypes.Structure):
    """What the threads share. A pointer to each buffer follows, then each operand's stride."""

    _fields_ = (
        *((name, c_int64) for name in ("n_paths", "n_rows", "n_lanes", "n_threads")),
        *((name, c_int64) for name in ("unclaimed", "n_running", "abandoned")),
        ("api", c_void_p),
        ("future", c_void_p),
    )


def build_module(program: Traced, width: int) -> ir.Module:
    module = ir.Module("kernel")
    worker = _worker(module, program, width)

    frame = open_handler(module)
    b, job = frame.builder, _new_job(frame, program)
    n_workers = _share_out(frame, job, width)
    job["future"] = frame["future"] = call_xla(b, frame["api"], "Future_Create")[1]["future"]
    with b.count(INT64(1), n_workers):
        error, _ = call_xla(
            b, frame["api"], "ThreadPool_Schedule", ctx=frame["ctx"], task=worker, data=job.address
        )
        with b.if_then(b.nonzero(error)):
            call_xla(b, frame["api"], "Error_Destroy", error=error)
            b.call(worker, [job.address])
    b.call(worker, [job.address])
    b.ret(NULL)
    return module


def _worker(module: ir.Module, program: Traced, width: int) -> ir.Function:
    """One thread's task. The last to finish tells XLA."""
    b = Builder(module, "worker", VOID, [POINTER])
    b.function.attributes.add("noinline")
    job = Struct(b, _Job, b.function.args[0])
    tail = b.offset(job.address, ctypes.sizeof(_Job))
    n_operands, n_outputs = program.n_operands, program.n_outputs
    buffers = [b.read(tail, place, POINTER) for place in range(n_operands + n_outputs)]
    batch = Batch(
        n_paths=job["n_paths"],
        n_rows=job["n_rows"],
        n_lanes=job["n_lanes"],
        n_threads=job["n_threads"],
        unclaimed=job.address_of("unclaimed"),
        interrupt=ir.GlobalVariable(module, BYTE, INTERRUPT),
        operands=buffers[:n_operands],
        strides=[b.read(tail, len(buffers) + place, INT64) for place in range(n_operands)],
        outputs=buffers[n_operands:],
    )
    abandoned = LaneLoop(b, program, width, batch, _STEPS_PER_POLL).emit()
    b.atomic_rmw("or", job.address_of("abandoned"), b.zext(abandoned, INT64), "monotonic")
    n_running = b.atomic_rmw("sub", job.address_of("n_running"), INT64(1), "acq_rel")
    with b.if_then(b.icmp_signed("==", n_running, INT64(1))):
        with b.if_else(b.nonzero(job["abandoned"])) as (failed, succeeded):
            with failed:
                error = new_error(b, job["api"], "the simulation was interrupted", abi.CANCELLED)
                call_xla(b, job["api"], "Future_SetError", future=job["future"], error=error)
            with succeeded:
                call_xla(b, job["api"], "Future_SetAvailable", future=job["future"])
        b.external("free", VOID, job.address)
    b.ret_void()
    return b.function


def _new_job(frame: Struct, program: Traced) -> Struct:
    """Copy what the threads need out of the call frame, which does not outlive the call."""
    b = frame.builder
    buffers = buffers_of(frame, program)
    words = [*buffers.operands, *buffers.outputs, *buffers.strides]
    size = ctypes.sizeof(_Job) + 8 * len(words)
    job = Struct(b, _Job, b.external("calloc", POINTER, INT64(1), INT64(size)))
    job["api"], job["n_paths"], job["n_rows"] = frame["api"], buffers.n_paths, buffers.n_rows
    for place, word in enumerate(words):
        b.write(b.offset(job.address, ctypes.sizeof(_Job)), place, word)
    for data, (n_members, dtype) in zip(buffers.outputs, program.groups, strict=False):
        n_records = b.mul(buffers.n_paths, buffers.n_rows)
        _ask_for_huge_pages(b, data, b.mul(n_records, INT64(n_members * dtype.itemsize)))
    return job


def _ask_for_huge_pages(b: Builder, data: ir.Value, n_bytes: ir.Value) -> None:
    """Touching fresh memory a small page at a time costs more than simulating a short path."""
    with b.if_then(b.icmp_signed(">=", n_bytes, INT64(2 * _HUGE_PAGE))):
        skipped = b.and_(b.neg(b.ptrtoint(data, INT64)), INT64(mmap.PAGESIZE - 1))
        b.external(
            "madvise", INT32, b.offset(data, skipped), b.sub(n_bytes, skipped), INT32(mmap.MADV_HUGEPAGE)
        )


def _share_out(frame: Struct, job: Struct, width: int) -> ir.Value:
    """Choose threads and lanes from the size of the batch. Returns the number of threads."""
    b, n_paths = frame.builder, job["n_paths"]

    def share(total: ir.Value, parts: ir.Value, most: ir.Value) -> ir.Value:
        rounded_up = b.sdiv(b.add(total, b.sub(parts, INT64(1))), parts)
        return b.intrinsic("smax", b.intrinsic("smin", rounded_up, most), INT64(1))

    pool_size = b.reserve(8)
    b.write(pool_size, 0, INT64(1))
    error, _ = call_xla(b, frame["api"], "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=pool_size)
    with b.if_then(b.nonzero(error)):
        call_xla(b, frame["api"], "Error_Destroy", error=error)
    job["n_running"] = job["n_threads"] = n_workers = share(
        n_paths, INT64(FEW_LANES), b.read(pool_size, 0, INT64)
    )
    job["n_lanes"] = share(n_paths, n_workers, INT64(width))
    return n_workers
