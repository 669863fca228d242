import os
from pathlib import Path

import jax
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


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
