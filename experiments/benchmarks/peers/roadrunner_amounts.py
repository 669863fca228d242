"""Species amounts from libRoadRunner, for experiments/biomodels.py."""

from typing import Any

import numpy as np
import roadrunner


def measure(path: str, species: list[str], until: float, n_times: int, n_paths: int) -> dict[str, Any]:
    """With no paths, the rate equations. Otherwise the mean and variance of exact paths."""
    runner = roadrunner.RoadRunner(path)
    runner.timeCourseSelections = species  # an id without brackets is an amount
    if not n_paths:
        runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = 1e-11, 1e-13
        runner.integrator.maximum_num_steps = 10**7
        return {"mean": np.array(runner.simulate(0, until, n_times)).tolist()}
    runner.integrator = "gillespie"
    runner.integrator.variable_step_size, runner.integrator.seed = False, 1
    runner.integrator.maximum_num_steps = 10**9
    paths = []
    for _ in range(n_paths):
        runner.resetAll()
        paths.append(np.array(runner.simulate(0, until, n_times)))
    return {"mean": np.mean(paths, axis=0).tolist(), "variance": np.var(paths, axis=0, ddof=1).tolist()}
