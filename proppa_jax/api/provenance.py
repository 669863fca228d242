"""What a result needs to say for someone to repeat it."""

from functools import cache
from importlib.metadata import version
from typing import Any

from proppa_jax.executors.devices import device_name

_PACKAGES = ("proppa_jax", "jax", "numpyro", "llvmlite")


def provenance(seed: int) -> dict[str, Any]:
    return {"seed": seed, "device": device_name(), **_versions()}


@cache
def _versions() -> dict[str, str]:
    return {f"{package}_version": version(package) for package in _PACKAGES}
