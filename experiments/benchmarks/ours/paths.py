"""An ensemble by any simulator, with default settings but for the cap on events."""

from typing import Any

import numpy as np
from harness import best_time, moments, timed

import proppa_jax as pj


def measure(
    path: str, method: str, until: float, n_times: int, n_paths: int, repeats: int = 3
) -> dict[str, Any]:
    model, times = pj.load(path), np.linspace(0, until, n_times)

    def ensemble(grid: np.ndarray = times) -> Any:
        return pj.simulate(model, grid, method=method, n_paths=n_paths, seed=1, max_events=10**12)

    compiling = timed(lambda: ensemble(0 * times))[0]
    seconds, paths = timed(ensemble)
    assert not paths["status"].any()
    seconds = min(seconds, best_time(ensemble, repeats - 1)) if repeats > 1 else seconds
    return {
        **moments(model.species, paths["counts"].values[:, n_times // 2]),
        "seconds_per_path": seconds / n_paths,
        "events_per_path": paths["n_events"].mean().item(),
        "compile": compiling,
    }
