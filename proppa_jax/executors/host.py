"""Driving compiled batches from the host: their sizes, their compilation, and Ctrl-C."""

import concurrent.futures as futures
import ctypes
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from proppa_jax.executors.devices import accelerator_bytes, replicated

Item = TypeVar("Item")
Result = TypeVar("Result")

# Every vector kernel watches this byte, and fails when it is set.
INTERRUPT_FLAG = ctypes.c_byte(0)

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0

# A batch is padded to one of a few sizes, so that most new path counts need no compiling.
_BATCH_SIZES = (16, 256, 4096, 32768)
_BATCH_BYTES = 16 << 20
_ACCELERATOR_SIZES = (256, 32768, 1 << 17, 1 << 20, 1 << 22)
# A batch of this size fills any card, so several are better than a larger one that is mostly padding.
_FULL_CARD = 1 << 17
# Two batches may be in flight, and XLA keeps some copies of each.
_BATCHES_IN_MEMORY = 16


def batch_size(n_wanted: int, bytes_each: int) -> int:
    """The size of the batches that serve `n_wanted` paths."""
    memory = accelerator_bytes()
    sizes, budget = (
        (_ACCELERATOR_SIZES, memory // _BATCHES_IN_MEMORY) if memory else (_BATCH_SIZES, _BATCH_BYTES)
    )
    affordable = max(_BATCH_SIZES[0], 1 << (budget // bytes_each).bit_length())
    enough = (size for size in sizes if size * (4 if size >= _FULL_CARD else 1) >= n_wanted)
    return min(affordable, next(enough, sizes[-1]))


class Compiled:
    """As `jax.jit`, but compiled on the calling thread, so that other threads only ever run it.

    If `shared`, every device of the job takes part, and every process must make the same calls.
    """

    def __init__(self, function: Callable[..., Any], shared: bool = False) -> None:
        everywhere = replicated() if shared else None
        self._function = jax.jit(function, out_shardings=everywhere) if everywhere else jax.jit(function)
        self._versions: dict[Any, jax.stages.Compiled] = {}

    def for_arguments(self, *arguments: Any) -> jax.stages.Compiled:
        leaves, structure = jax.tree.flatten(arguments)
        signature = (structure, *((np.shape(leaf), jax.dtypes.result_type(leaf)) for leaf in leaves))
        if signature not in self._versions:
            self._versions[signature] = self._function.lower(*arguments).compile()
        return self._versions[signature]

    def __call__(self, *arguments: Any) -> Any:
        """Run it within reach of Ctrl-C."""
        compiled = self.for_arguments(*arguments)
        return interruptibly(lambda given: compiled(*given), [arguments])[0]


def interruptibly(
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int = 1
) -> list[Result]:
    """Apply a function that runs compiled code to each item, while this thread stays free for Ctrl-C.

    Vector kernels stop at once. XLA's own loops cannot be stopped, and finish their batch unattended.
    """

    def apply(item: Item) -> Result:
        with jax.enable_x64():  # threads do not inherit it
            return jax.block_until_ready(function(item))

    pool = futures.ThreadPoolExecutor(n_threads)
    tasks: list[futures.Future[Result]] = []
    try:
        tasks.extend(pool.submit(apply, item) for item in items)
        for task in tasks:
            while not futures.wait([task], _POLL_SECONDS).done:
                pass
            task.result()
        return [task.result() for task in tasks]
    except KeyboardInterrupt:
        try:
            INTERRUPT_FLAG.value = 1
            futures.wait([task for task in reversed(tasks) if not task.cancel()], _GRACE_SECONDS)
        finally:
            INTERRUPT_FLAG.value = 0
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
