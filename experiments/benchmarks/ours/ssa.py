"""Exact simulation through both interfaces, with default settings."""

from functools import partial
from typing import Any

import jax
import numpy as np
from harness import best_time, moments, timed

import proppa_jax as pj


def measure(path: str, until: float, n_times: int, n_paths: int, executor: str = "auto") -> dict[str, Any]:
    model, times, simulate = (
        pj.load(path),
        np.linspace(0, until, n_times),
        partial(pj.simulate, executor=executor),
    )
    first, paths = timed(lambda: simulate(model, times, n_paths=n_paths, seed=1))
    result = moments(model.species, paths["counts"].values[:, n_times // 2])
    result |= {name: paths.attrs[name] for name in ("executor", "device")}
    n_events = paths["n_events"].values.sum().item()
    del paths
    ensemble = best_time(lambda: simulate(model, times, n_paths=n_paths, seed=1))
    alone = simulate(model, times, seed=1)["n_events"].item()
    single = best_time(lambda: simulate(model, times, seed=1))

    with jax.enable_x64():
        run, keys = (
            jax.jit(jax.vmap(pj.simulator(model, times, executor=executor))),
            jax.random.split(jax.random.key(1), n_paths),
        )
        n_mapped = run(keys).n_events.sum().item()
        mapped = best_time(lambda: jax.block_until_ready(run(keys)))
    return {
        **result,
        "events_per_path": n_events / n_paths,
        "compile": first - ensemble,
        "simulate": 1e9 * ensemble / n_events,
        "vmap": 1e9 * mapped / n_mapped,
        "single": 1e9 * single / alone,
    }
