import _thread
import ctypes
import platform
import shutil
import subprocess
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import proppa_jax as pj
from proppa_jax.executors import batch, xla
from proppa_jax.executors.program import Program, trace
from proppa_jax.executors.vector import abi
from proppa_jax.executors.vector.kernel import compile_kernel
from tests.reference import random_network

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the vector executor needs Linux x86-64",
)
EDGES = np.array(
    [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, -2.5, 70.0, 71.0, 1e300, -800.0, 800.0, np.inf, -np.inf, np.nan]
)


def in_one_step(function, *arrays):
    """Apply a function in the vector loop."""
    program = Program(
        begin=lambda inputs: (inputs, jnp.float64(0), jnp.asarray(False)),
        step=lambda state, until: (state[0], function(*state[0]), jnp.asarray(True)),
        due=lambda state, until: state[2],
        visit=lambda state, time, cells: (state, (), jnp.asarray(False)),
        finish=lambda state: state[1],
    )
    kernel = compile_kernel(trace(program, tuple(array[0] for array in arrays), ()))
    return np.asarray(kernel([*map(jnp.asarray, arrays), jnp.zeros((1, 1))])[0])


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("exp", -700, 700), ("exp", -1, 1), ("log", 0.5, 2), ("log", 0, 1e300), ("log1p", -1e-3, 1)],
)
def test_vector_functions_match_numpy(x64, name, low, high):
    x = np.concatenate([np.random.default_rng(0).uniform(low, high, 50_000), EDGES])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(in_one_step(getattr(jnp, name), x), getattr(np, name)(x), rtol=7e-16)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh"])
def test_vector_waves_match_numpy(x64, name):
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=50_000) * 10 ** rng.uniform(-20, 5, 50_000), EDGES[EDGES != 1e300])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(in_one_step(getattr(jnp, name), x), getattr(np, name)(x), rtol=1e-15)


def test_vector_powers_match_numpy_and_whole_ones_are_exact(x64):
    rng = np.random.default_rng(0)
    edges = np.meshgrid(EDGES[-np.inf != EDGES], EDGES)
    x, y = (
        np.append(rng.uniform(*span, 5000), edge)
        for span, edge in zip([(0, 1e3), (-5, 5)], edges, strict=True)
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(in_one_step(jnp.power, x, y), x**y, rtol=2e-13, atol=1e-300)
    whole = np.arange(1000.0)
    np.testing.assert_array_equal(in_one_step(jnp.power, whole, np.full(1000, 3.0)), whole * whole * whole)


@pytest.mark.parametrize("seed", range(10, 16))
def test_the_executors_agree_on_random_networks(seed):
    model, _, _ = random_network(np.random.default_rng(seed))
    vector, reference = (
        pj.simulate(model, [0, 0.2, 1, 4], n_paths=200, seed=1, executor=e) for e in ("vector", "xla")
    )
    assert (vector.attrs["executor"], reference.attrs["executor"]) == ("vector", "xla")
    assert vector.equals(reference)


def test_the_executors_agree_on_noise_redraws_and_failures():
    model = pj.parse("""
        k = Gamma(2, 4); kineticLawOf up : k * (5 - X); kineticLawOf down : X;
        X = up >> + down <<; X[Poisson(3)]
        measure y ~ NegativeBinomial(1 + 9 * X, 2); measure ups ~ Binomial(count(up), 0.5);
    """)
    with pytest.warns(pj.ProppaWarning):
        vector, reference = [
            pj.simulate(
                model, [1, 3], n_paths=200, seed=1, uncertainty="imprecise", max_events=12, executor=e
            )
            for e in ("vector", "xla")
        ]
    assert set(vector["status"].values) == {0, 1, 2}
    assert vector.equals(reference)


@pytest.mark.parametrize("width", [4, 8, 16])
def test_every_width_runs_paths_with_their_own_rows(x64, width):
    program = Program(
        begin=lambda stride: (jnp.float64(0), stride),
        step=lambda state, until: (state[0] + state[1], state[1]),
        due=lambda state, until: state[0] >= until,
        visit=lambda state, time, limit: (state, ((state[0], time),), state[0] > limit),
        finish=lambda state: state[0],
    )
    rng, traced = np.random.default_rng(0), trace(program, np.float64(0), np.float64(0))
    operands = [rng.uniform(0.01, 1, 301), np.sort(rng.uniform(0, 9, (301, 5))), np.full((1, 5), 7.0)]
    operands = list(map(jnp.asarray, operands))
    records, ends = compile_kernel(traced, width)(operands)
    assert 0 < np.isnan(records).mean() < 0.5
    for actual, expected in zip((records, ends), xla.execute(traced, operands), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_xla_serves_what_the_vector_executor_cannot(monkeypatch):
    model = pj.Model({"die": ("X -> ", "k * X")}, {"X": 5}, {"k": dist.Weibull(1.0, 2.0)})
    assert pj.simulate(model, [1], uncertainty="imprecise").attrs["executor"] == "xla"
    monkeypatch.setattr(batch, "obstacle", lambda *_: "this platform")
    assert pj.simulate(model, [1]).attrs["executor"] == "xla"
    with pytest.raises(pj.ProppaError, match="cannot serve this platform"):
        pj.simulate(model, [1], executor="vector")


def test_ctrl_c_stops_an_endless_path_and_the_next_run_works():
    model = pj.Model({"birth": (" -> X", "1")}, {"X": 0})
    before = pj.simulate(model, [10], seed=1)
    n_threads = threading.active_count()
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        pj.simulate(model, [1e15], seed=1, max_events=10**15)
    assert pj.simulate(model, [10], seed=1).equals(before)
    for thread in threading.enumerate()[n_threads:]:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_mirrored_offsets_match_the_header(tmp_path):
    structs = [
        value
        for value in vars(abi).values()
        if isinstance(value, type) and issubclass(value, ctypes.Structure)
    ]
    facts = {f"offsetof(XLA_FFI_Api, XLA_FFI_{name})": abi.function_offset(name) for name in abi.ARGUMENTS}
    facts |= {
        "XLA_FFI_Extension_Metadata": abi.METADATA_EXTENSION,
        "XLA_FFI_Error_Code_CANCELLED": abi.CANCELLED,
        "XLA_FFI_Error_Code_INTERNAL": abi.INTERNAL,
    }
    for struct in [*structs, *abi.ARGUMENTS.values()]:
        for name, _ in struct._fields_:
            nested = struct is abi.Metadata_Extension and name != "metadata"
            path = f"extension_base.{name}" if nested else name
            facts[f"offsetof(XLA_FFI_{struct.__name__}, {path})"] = getattr(struct, name).offset
    checks = (f'static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items())
    source = tmp_path / "offsets.cc"
    source.write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *checks]))
    command = ["cc", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", source]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
