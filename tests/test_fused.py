"""The GPU executor, as far as a machine with no GPU can try it."""

import ctypes
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest

import proppa_jax as pj
from proppa_jax.executors import batch
from proppa_jax.executors.fused import kernel, ptx
from proppa_jax.executors.vector.ir import NULL
from proppa_jax.executors.vector.kernel import compile_for_host

EVERYTHING = """
    k = Gamma(2, 4); input u = linear(0: 1, 1: 3, 9: 2);
    make = [u * (1 + sin(time)) + tanh(X)]; decay = [k * X ^ 1.5]; X = make >> + decay <<; X[Poisson(3)]
    at 2 : X = X + 10; measure y ~ Binomial(count(make), 0.5);
"""


@pytest.mark.parametrize("method", ["ssa", "tau-leap", "cle", "hybrid"])
def test_the_kernel_compiles_for_cuda(method, monkeypatch, tmp_path):
    listings = []

    def compile_and_decline(runner, executor):
        listings.append(ptx.ptx_of(runner._program))
        raise InterruptedError

    monkeypatch.setattr(batch.Runner, "_choose", compile_and_decline)
    with pytest.raises(InterruptedError):
        pj.simulate(pj.parse(EVERYTHING), [1], method=method)
    assert f".entry {ptx.ENTRY}" in listings[0]
    assert ".extern" not in listings[0]
    if shutil.which("ptxas"):
        (tmp_path / "paths.ptx").write_text(listings[0])
        command = ["ptxas", "-v", "-O1", "-arch=sm_90", "paths.ptx"]
        assembled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert assembled.returncode == 0, assembled.stderr
        assert re.search(r"Used \d+ registers", assembled.stderr)


class Driver:
    """Stands in for CUDA: a launch runs the same kernel, compiled for this CPU, as a single thread."""

    def __init__(self):
        self.modules, self.engines, self.grids, self.fails = [], [], [], False
        words = [ctypes.c_size_t, *[ctypes.c_uint] * 7, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
        self.cuLaunchKernel = ctypes.CFUNCTYPE(ctypes.c_int, *words)(self._launch)

    def cuLibraryLoadData(self, library, code, *options):
        self.engines.append((compile_for_host(self.modules[-1][0]), self.modules[-1][1]))
        return 0

    def cuLibraryGetKernel(self, handle, library, name):
        handle.contents.value = len(self.engines)
        return 0

    def _launch(self, handle, *arguments):
        engine, n_parameters = self.engines[handle - 1]
        self.grids.append(arguments[:6])
        addresses = ctypes.cast(arguments[8], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * n_parameters)(
            engine.get_function_address(ptx.ENTRY)
        )
        entry(*(addresses[place][0] for place in range(n_parameters)))
        return int(self.fails)


def test_launches_give_the_paths_of_the_reference(monkeypatch, x64):
    driver, build = Driver(), ptx.build_module

    def build_and_keep(program):
        module = build(program)
        driver.modules.append((str(module), len(module.get_global(ptx.ENTRY).args)))
        return module

    monkeypatch.setattr(ptx, "build_module", build_and_keep)
    for name, value in {
        "PLATFORM": "cpu",
        "load_driver": lambda: driver,
        "stream_of": lambda frame: NULL,
    }.items():
        monkeypatch.setattr(kernel, name, value)
    monkeypatch.setattr(batch, "compile_vector", kernel.compile_kernel)
    model, keys = pj.parse(EVERYTHING), jax.random.split(jax.random.key(0), 300)
    fused, reference = (jax.jit(jax.vmap(pj.simulator(model, [1, 3], executor=e))) for e in ("vector", "xla"))
    for _ in range(2):  # each launch has a fresh counter
        np.testing.assert_array_equal(fused(keys).observed, reference(keys).observed)
    assert driver.grids[-1] == (3, 1, 1, 128, 1, 1)
    driver.fails = True
    with pytest.raises((RuntimeError, ValueError), match="could not launch"):
        jax.block_until_ready(fused(keys))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
def test_asking_for_it_without_a_gpu_says_so():
    with pytest.raises(pj.ProppaError, match="needs an NVIDIA GPU"):
        pj.simulate(pj.parse("r = [1]; X = r >>; X[0]"), [1], executor="fused")
