import gc
import os
import signal
from pathlib import Path

import jax
import pytest

from proppa_jax.executors.batch import Runner

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Compiled code piles up over a run, and the collector would keep walking through all of it.
gc.set_threshold(100_000, 50, 100)
# A background job starts with Ctrl-C ignored, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-executor", choices=["fused", "xla"], help="run on a GPU, with this executor for all"
    )


@pytest.fixture(scope="session", autouse=True)
def _gpu_executor(request):
    if wanted := request.config.getoption("--gpu-executor"):
        if jax.default_backend() != "gpu":
            pytest.exit("JAX finds no GPU.", returncode=1)
        choose = Runner._choose
        Runner._choose = lambda runner, asked: choose(runner, asked if asked == "xla" else wanted)


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's models and data, which lies beside the checkout."""
    if not (SHARED / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED / 'data'} is absent")
    return SHARED


@pytest.fixture
def x64():
    """64-bit mode, which the pure functions need and the high-level calls set for themselves."""
    with jax.enable_x64():
        yield
