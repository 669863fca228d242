"""Compile a program for this CPU, and register it with JAX."""

import ctypes
import hashlib
import platform
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import jax
import llvmlite.binding as llvm

from proppa_jax.executors.host import INTERRUPT_FLAG
from proppa_jax.executors.program import Traced
from proppa_jax.executors.vector import handler
from proppa_jax.executors.vector.ffi import HANDLER
from proppa_jax.executors.vector.ir import UnsupportedError

# By target name. XLA may call a kernel until the process ends, so no engine is ever freed.
_ENGINES: dict[str, llvm.ExecutionEngine] = {}
_COMPILING = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    program: Traced
    target: str

    def __call__(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return list(jax.ffi.ffi_call(self.target, self.program.output_shapes(operands))(*operands))


def compile_kernel(program: Traced, width: int | None = None) -> Kernel:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UnsupportedError(f"{platform.system()} on {platform.machine()}")
    code = str(handler.build_module(program, width or _width_for(program)))
    target = target_name(code)
    register(target, "cpu", lambda: code)
    return Kernel(program, target)


def register(target: str, device: str, code: Callable[[], str]) -> None:
    """Compile a handler for this CPU, and register it for a kind of device, unless that is done already."""
    with _COMPILING:
        if target in _ENGINES:
            return
        engine = compile_for_host(code())
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(engine.get_function_address(HANDLER)))
        # A running back end raises a refusal here. One that has not started would fail to start.
        try:
            jax.devices(device.lower())
            jax.ffi.register_ffi_target(target, capsule, platform=device)
        except RuntimeError as refusal:
            raise UnsupportedError(f"this JAX refuses the kernel: {refusal}") from refusal
        _ENGINES[target] = engine


def target_name(code: str) -> str:
    """A name that depends only on the code keeps JAX's persistent cache valid."""
    return f"proppa_jax_{hashlib.sha256(code.encode()).hexdigest()[:32]}"


def _width_for(program: Traced) -> int:
    """Two registers of float64, since each step waits for the last, and a short one leaves the core idle."""
    if program.has_arrays:
        return 1  # gathering from an array in each lane is no faster than taking paths in turn
    features = _host_features()
    per_register = 8 if features.get("avx512f") else 4 if features.get("avx2") else 2
    return per_register if program.is_large else 2 * per_register


@cache
def _host_features() -> llvm.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.add_symbol(handler.INTERRUPT, ctypes.addressof(INTERRUPT_FLAG))
    return llvm.get_host_cpu_features()


def compile_for_host(code: str) -> llvm.ExecutionEngine:
    features = _host_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )
    engine = llvm.create_mcjit_compiler(optimised(code, machine), machine)
    engine.finalize_object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # never freed, even as the interpreter shuts down
    return engine


def optimised(code: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(code, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is vectorised already, and unrolling it only lengthens compilation.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module
