"""The link to XLA: an FFI handler that spreads a batch over XLA's thread pool.

The handler returns a future and never waits, since it may itself run on a thread of that pool.
"""

import ctypes
import mmap
from ctypes import c_int64, c_void_p

from llvmlite import ir

from proppa_jax.executors.program import Traced
from proppa_jax.executors.vector import abi
from proppa_jax.executors.vector.ir import BYTE, INT32, INT64, NULL, POINTER, VOID, Builder
from proppa_jax.executors.vector.lanes import FEW_LANES, Batch, LaneLoop

HANDLER = "handler"
INTERRUPT = "proppa_jax_interrupt"

_HUGE_PAGE = 2 << 20


class _Job(ctypes.Structure):
    """What the threads share. A pointer to each buffer follows, then each operand's stride."""

    _fields_ = (
        *((name, c_int64) for name in ("n_paths", "n_rows", "n_lanes", "n_threads")),
        *((name, c_int64) for name in ("unclaimed", "n_running", "abandoned")),
        ("api", c_void_p),
        ("future", c_void_p),
    )


class _Struct:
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


def build_module(program: Traced, width: int) -> ir.Module:
    module = ir.Module("kernel")
    n_operands = program.n_inputs + len(program.visit.in_avals) - len(program.state_types)
    n_outputs = len(program.groups) + len(program.finish.out_avals)
    worker = _worker(module, program, width, n_operands, n_outputs)

    b = Builder(module, HANDLER, POINTER, [POINTER])
    frame = _Struct(b, abi.CallFrame, b.function.args[0])
    _answer_metadata_query(frame)
    job = _new_job(frame, program, n_operands, n_outputs)
    n_workers = _share_out(frame, job, width)
    job["future"] = frame["future"] = _call(b, frame["api"], "Future_Create")[1]["future"]
    with b.count(INT64(1), n_workers):
        error, _ = _call(
            b, frame["api"], "ThreadPool_Schedule", ctx=frame["ctx"], task=worker, data=job.address
        )
        with b.if_then(b.nonzero(error)):
            _call(b, frame["api"], "Error_Destroy", error=error)
            b.call(worker, [job.address])
    b.call(worker, [job.address])
    b.ret(NULL)
    return module


def _worker(module: ir.Module, program: Traced, width: int, n_operands: int, n_outputs: int) -> ir.Function:
    """One thread's task. The last to finish tells XLA."""
    b = Builder(module, "worker", VOID, [POINTER])
    b.function.attributes.add("noinline")
    job = _Struct(b, _Job, b.function.args[0])
    tail = b.offset(job.address, ctypes.sizeof(_Job))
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
    abandoned = LaneLoop(b, program, width, batch).emit()
    b.atomic_rmw("or", job.address_of("abandoned"), b.zext(abandoned, INT64), "monotonic")
    n_running = b.atomic_rmw("sub", job.address_of("n_running"), INT64(1), "acq_rel")
    with b.if_then(b.icmp_signed("==", n_running, INT64(1))):
        with b.if_else(b.nonzero(job["abandoned"])) as (failed, succeeded):
            with failed:
                message = _text(module, "the simulation was interrupted")
                error, _ = _call(b, job["api"], "Error_Create", message=message, errc=INT32(abi.CANCELLED))
                _call(b, job["api"], "Future_SetError", future=job["future"], error=error)
            with succeeded:
                _call(b, job["api"], "Future_SetAvailable", future=job["future"])
        b.external("free", VOID, job.address)
    b.ret_void()
    return b.function


def _answer_metadata_query(frame: _Struct) -> None:
    """XLA calls a handler once, on registering it, to ask which version of the interface it speaks."""
    b = frame.builder
    extension = _Struct(b, abi.Metadata_Extension, frame["extension_start"])
    with (
        b.if_then(b.nonzero(extension.address)),
        b.if_then(b.icmp_signed("==", extension["type"], INT32(abi.METADATA_EXTENSION))),
    ):
        metadata = _Struct(b, abi.Metadata, extension["metadata"])
        metadata["api_version.struct_size"] = INT64(ctypes.sizeof(abi.Api_Version))
        metadata["api_version.extension_start"] = NULL
        metadata["api_version.major_version"] = INT32(abi.API_VERSION[0])
        metadata["api_version.minor_version"] = INT32(abi.API_VERSION[1])
        metadata["traits"] = INT32(0)
        b.ret(NULL)


def _new_job(frame: _Struct, program: Traced, n_operands: int, n_outputs: int) -> _Struct:
    """Copy what the threads need out of the call frame, which does not outlive the call."""
    b = frame.builder
    operands = [_Struct(b, abi.Buffer, b.read(frame["args.args"], i, POINTER)) for i in range(n_operands)]
    outputs = [_Struct(b, abi.Buffer, b.read(frame["rets.rets"], i, POINTER)) for i in range(n_outputs)]
    size = ctypes.sizeof(_Job) + 8 * (2 * n_operands + n_outputs)
    job = _Struct(b, _Job, b.external("calloc", POINTER, INT64(1), INT64(size)))
    job["api"] = frame["api"]
    job["n_paths"] = n_paths = b.read(outputs[0]["dims"], 0, INT64)
    job["n_rows"] = n_rows = b.read(operands[program.n_inputs]["dims"], 1, INT64)
    tail = b.offset(job.address, ctypes.sizeof(_Job))
    for place, buffer in enumerate([*operands, *outputs]):
        b.write(tail, place, buffer["data"])
    for place, buffer in enumerate(operands):
        shared = b.icmp_signed("==", b.read(buffer["dims"], 0, INT64), INT64(1))
        stride = INT64(program.begin.in_avals[place].size) if place < program.n_inputs else n_rows
        b.write(tail, n_operands + n_outputs + place, b.select(shared, INT64(0), stride))
    for buffer, (n_members, dtype) in zip(outputs, program.groups, strict=False):
        _ask_for_huge_pages(
            b, buffer["data"], b.mul(b.mul(n_paths, n_rows), INT64(n_members * dtype.itemsize))
        )
    return job


def _ask_for_huge_pages(b: Builder, data: ir.Value, n_bytes: ir.Value) -> None:
    """Touching fresh memory a small page at a time costs more than simulating a short path."""
    with b.if_then(b.icmp_signed(">=", n_bytes, INT64(2 * _HUGE_PAGE))):
        skipped = b.and_(b.neg(b.ptrtoint(data, INT64)), INT64(mmap.PAGESIZE - 1))
        b.external(
            "madvise", INT32, b.offset(data, skipped), b.sub(n_bytes, skipped), INT32(mmap.MADV_HUGEPAGE)
        )


def _share_out(frame: _Struct, job: _Struct, width: int) -> ir.Value:
    """Choose threads and lanes from the size of the batch. Returns the number of threads."""
    b, n_paths = frame.builder, job["n_paths"]

    def share(total: ir.Value, parts: ir.Value, most: ir.Value) -> ir.Value:
        rounded_up = b.sdiv(b.add(total, b.sub(parts, INT64(1))), parts)
        return b.intrinsic("smax", b.intrinsic("smin", rounded_up, most), INT64(1))

    pool_size = b.reserve(8)
    b.write(pool_size, 0, INT64(1))
    error, _ = _call(b, frame["api"], "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=pool_size)
    with b.if_then(b.nonzero(error)):
        _call(b, frame["api"], "Error_Destroy", error=error)
    job["n_running"] = job["n_threads"] = n_workers = share(
        n_paths, INT64(FEW_LANES), b.read(pool_size, 0, INT64)
    )
    job["n_lanes"] = share(n_paths, n_workers, INT64(width))
    return n_workers


def _call(b: Builder, api: ir.Value, name: str, **fields: ir.Value) -> tuple[ir.Value, _Struct]:
    """Call a function of XLA's. Returns its error, and its arguments, where it leaves any result."""
    layout = abi.ARGUMENTS[name]
    arguments = _Struct(b, layout, b.reserve(ctypes.sizeof(layout)))
    for field, value in {
        "struct_size": INT64(ctypes.sizeof(layout)),
        "extension_start": NULL,
        **fields,
    }.items():
        arguments[field] = value
    signature = ir.FunctionType(VOID if name == "Error_Destroy" else POINTER, [POINTER])
    function = b.load(b.offset(api, abi.function_offset(name)), typ=signature.as_pointer())
    return b.call(function, [arguments.address]), arguments


def _text(module: ir.Module, text: str) -> ir.Value:
    encoded = bytearray(text.encode() + b"\0")
    constant = ir.GlobalVariable(module, ir.ArrayType(BYTE, len(encoded)), module.get_unique_name("text"))
    constant.initializer = ir.Constant(constant.value_type, encoded)
    constant.global_constant, constant.linkage = True, "private"
    return constant
