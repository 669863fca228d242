"""Species amounts from libRoadRunner, for experiments/biomodels.py."""

import itertools
from typing import Any

import numpy as np
import roadrunner


def measure(
    path: str, species: list[str], until: float, n_times: int, n_paths: int, pulses: list
) -> dict[str, Any]:
    """With no paths, the rate equations. Otherwise the mean and variance of exact paths.

    libRoadRunner's Gillespie method fires a timed event only at the next reaction. So for exact paths,
    `pulses` of (time, id, value) stand in for the file's events.
    """
    runner = roadrunner.RoadRunner(path)
    for event in runner.model.getEventIds() if n_paths else ():
        runner.removeEvent(event)
    runner.timeCourseSelections = species  # an id without brackets is an amount
    if not n_paths:
        runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = 1e-11, 1e-13
        runner.integrator.maximum_num_steps = 10**7
        return {"mean": np.array(runner.simulate(0, until, n_times)).tolist()}
    runner.integrator = "gillespie"
    runner.integrator.variable_step_size, runner.integrator.seed = False, 1
    paths = [_path(runner, np.linspace(0, until, n_times), pulses) for _ in range(n_paths)]
    return {"mean": np.mean(paths, axis=0).tolist(), "variance": np.var(paths, axis=0, ddof=1).tolist()}


def _path(runner: Any, times: np.ndarray, pulses: list) -> list[np.ndarray]:
    runner.resetAll()
    rows = {}
    for start, end in itertools.pairwise(sorted({*times, *(time for time, _, _ in pulses)})):
        for time, name, value in pulses:
            if time == start:
                runner[name] = value
        rows[start], rows[end] = np.array(runner.simulate(start, end, 2))
    return [rows[time] for time in times]
