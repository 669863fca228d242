"""Every device of a job, on this machine or, under `jax.distributed`, on several."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "batch"


def replicated() -> NamedSharding | None:
    """A copy on every device, or None where one device does the work.

    One CPU device already uses every core, so further ones in the same process would add nothing.
    """
    is_alone = jax.process_count() == 1 and (jax.device_count() == 1 or jax.default_backend() == "cpu")
    return None if is_alone else NamedSharding(Mesh(np.array(jax.devices()), (_AXIS,)), PartitionSpec())


def spread(function: Callable[..., Any], mapping: Callable[..., Any] = jax.vmap) -> Callable[..., Any]:
    """As `mapping`, with an equal share of the batch on each device. Call it inside a shared `Compiled`."""
    mapped, everywhere = mapping(function), replicated()
    if everywhere is None:
        return mapped
    # The executors' loops start from constants, which the check of varying axes would refuse.
    split = PartitionSpec(_AXIS)
    sharded = jax.shard_map(mapped, mesh=everywhere.mesh, in_specs=split, out_specs=split, check_vma=False)

    def run(*arguments: Any) -> Any:
        size = len(jax.tree.leaves(arguments)[0])
        padded = np.arange(size + -size % jax.device_count()).clip(max=size - 1)
        if len(padded) > size:
            arguments = jax.tree.map(lambda leaf: jnp.asarray(leaf)[padded], arguments)
        return jax.tree.map(lambda leaf: leaf[:size], sharded(*arguments))

    return run


def agreed(number: int) -> int:
    """The first process's number, from 0 to 2**64 - 1, in every process."""
    if jax.process_count() == 1:
        return number
    halves = multihost_utils.broadcast_one_to_all(np.array([number], np.uint64).view(np.uint32))
    return np.asarray(halves).view(np.uint64).item()


def accelerator_bytes() -> int | None:
    """The memory that JAX may use on one device, or None on a CPU."""
    if jax.default_backend() == "cpu":
        return None
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def device_name() -> str:
    """As results record it: "cpu", or "gpu (2 x NVIDIA H100)"."""
    backend, kind = jax.default_backend(), jax.local_devices()[0].device_kind
    return backend if kind == backend and not replicated() else f"{backend} ({jax.device_count()} x {kind})"
