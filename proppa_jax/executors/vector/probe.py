"""A trial of the whole tool chain, before any result is trusted to it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.executors.program import Program, Traced, trace
from proppa_jax.executors.vector.ir import UnsupportedError

# Each path counts up from its start until it passes the row's time.
_COUNTER = Program(
    begin=lambda start: start,
    step=lambda count, time: count + 1,
    due=lambda count, time: count > time,
    visit=lambda count, time, cells: (count, ((count,),), jnp.asarray(False)),
    finish=lambda count: count,
)


@cache
def obstacle(compile_kernel: Callable[[Traced], Any], device: str) -> str | None:
    """Why such kernels cannot run on this kind of device, or None if they can."""
    starts, times = -np.arange(50) / 8, np.array([[1.0, 4.0, 9.0]])
    try:
        kernel = compile_kernel(trace(_COUNTER, starts[0], ()))
        with jax.default_device(jax.local_devices(backend=device)[0]):
            records, _ = jax.jit(kernel).lower([starts, times]).compile()([starts, times])
        counts = np.asarray(records)[..., 0]
    except (UnsupportedError, RuntimeError) as error:
        return str(error)
    expected = starts[:, None] + np.floor(times - starts[:, None]) + 1
    return None if np.array_equal(counts, expected) else "a trial kernel gave a wrong result"
