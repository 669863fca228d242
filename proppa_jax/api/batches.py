"""A stream of simulations, in bounded memory."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.api.simulate import Simulation
from proppa_jax.errors import ProppaError
from proppa_jax.simulation.ensemble import record_bytes

if TYPE_CHECKING:
    import xarray as xr

_MOST_PATHS, _MOST_BYTES = 10**6, 256 << 20
_LAST_NUMBER = 2**62


def simulate_batches(
    model: Model,
    times: Any,
    *,
    n_paths: int | None = None,
    batch_size: int | None = None,
    start: int = 0,
    summary: Callable[[Any], Any] | None = None,
    seed: int | None = None,
    params: Mapping[str, Any] | None = None,
    **options: Any,
) -> Iterator["xr.Dataset"]:
    """The paths of `simulate`, a batch at a time. Each batch's `path` coordinate holds their numbers.

    Args:
        n_paths: How many paths to yield. By default the length of the arrays in `params`, or else no end.
        batch_size: By default a million, or as many as fill 256 MB.
        start: The number of the first path. A path depends only on the seed and its number, so jobs with
            one seed can split a range of paths, or resume it. Arrays in `params` begin at that path.
        summary: A JAX function from one path's `observed`, (time, column), to an array. It runs on the
            device, and batches then hold `summary` in place of `counts` and `observed`.
        options: Those of `simulate`.
    """
    first = arguments.whole_number("start", start, least=0)
    if first and seed is None:
        raise ProppaError("start goes on with the paths of one seed, so give that seed too.")
    if summary is not None and not callable(summary):
        raise ProppaError(f"summary must be a function written with jax.numpy; found {summary!r}.")
    is_empty = n_paths is not None and not arguments.whole_number("n_paths", n_paths, least=0)
    given, total = arguments.params_per_path(
        arguments.network_of(model), params, None if is_empty else n_paths
    )
    if n_paths is None and not any(value.ndim for value in given.values()):
        total = _LAST_NUMBER
    total = 0 if is_empty else min(total, _LAST_NUMBER - first)
    # Compiled code is kept for each function, and the same one may read other values in a later stream.
    traced_afresh = summary and functools.partial(summary)
    arguments.known_options("simulate_batches", options, list(inspect.signature(Simulation).parameters)[2:])
    job, chosen = Simulation(model, times, **options), arguments.chosen_seed(seed)
    job.check(given)
    affordable = min(_MOST_PATHS, max(_MOST_BYTES // record_bytes(job.network, job.times), 1))
    size = affordable if batch_size is None else arguments.whole_number("batch_size", batch_size)

    def batch(done: int) -> "xr.Dataset":
        n = min(size, total - done)
        own = {name: value[done : done + n] if value.ndim else value for name, value in given.items()}
        return job.run(chosen, own, n, first + done, traced_afresh).assign_coords(
            path=first + done + np.arange(n)
        )

    return map(batch, range(0, total, size))
