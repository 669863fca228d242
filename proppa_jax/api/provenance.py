"""What a result needs to say for someone to repeat it."""

from functools import cache
from importlib.metadata import version
from typing import Any

import jax

_PACKAGES = ("proppa_jax", "jax", "numpyro", "llvmlite")


def provenance(seed: int) -> dict[str, Any]:
    return {"seed": seed, "device": jax.default_backend(), **_versions()}


@cache
def _versions() -> dict[str, str]:
    return {f"{package}_version": version(package) for package in _PACKAGES}
