"""The peers that read SBML, each through its leanest call. A peer gives names and a function of n paths."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from harness import moments, timed

Peer = tuple[Sequence[str], Callable[[int], Any]]


def roadrunner(path: str, until: float, n_times: int) -> Peer:
    from roadrunner import RoadRunner

    engine = RoadRunner(path)
    engine.integrator = "gillespie"
    engine.integrator.variable_step_size, engine.integrator.seed = False, 1
    engine.timeCourseSelections = names = engine.model.getFloatingSpeciesIds()

    def one() -> np.ndarray:
        engine.reset()
        return np.array(engine.simulate(0, until, n_times))[n_times // 2]

    return names, lambda n: [one() for _ in range(n)]


def bngsim(path: str, until: float, n_times: int) -> Peer:
    from bngsim import Model, Simulator

    engine = Simulator(Model.from_sbml(path), method="ssa")

    def many(n: int) -> list[np.ndarray]:
        results = engine.run_replicates(n, (0, until), n_times, seed=1, num_processors=1)
        return [np.asarray(result.species)[n_times // 2] for result in results]

    return engine.model.species_names, many


def copasi(path: str, until: float, n_times: int, method: str) -> Peer:
    import basico

    model = basico.load_model(path)
    options = {"method": method, "max_steps": 10**9, "use_numbers": True, "use_sbml_id": True}
    names = list(basico.run_time_course(until, n_times - 1, **options).columns)
    task = model.getTask("Time-Course")

    def one() -> list[float]:
        assert task.process(True)
        series = task.getTimeSeries()
        return [series.getData(n_times // 2, column + 1) for column in range(len(names))]

    return names, lambda n: [one() for _ in range(n)]


def gillespy2(path: str, until: float, n_times: int, network: dict[str, Any]) -> Peer:
    """It is given mass-action reactions, since its SBML import does not give this model's paths."""
    import gillespy2

    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # where it finds SCons
    model = gillespy2.Model()
    model.add_species([gillespy2.Species(name, n, mode="discrete") for name, n in network["initial"].items()])
    for place, (rate, reactants, products) in enumerate(network["reactions"]):
        model.add_parameter(gillespy2.Parameter(f"k{place}", rate))
        model.add_reaction(
            gillespy2.Reaction(f"r{place}", Counter(reactants), Counter(products), rate=f"k{place}")
        )
    model.timespan(np.linspace(0, until, n_times))
    names, solver = list(model.listOfSpecies), gillespy2.TauLeapingCSolver(model=model)

    def many(n: int) -> list[list[float]]:
        results = solver.run(number_of_trajectories=n, seed=1)
        return [[result[name][n_times // 2] for name in names] for result in results]

    return names, many


def measure(peer: str, seconds: float, **job: Any) -> dict[str, Any]:
    """Runs ever more paths until one call takes `seconds`."""
    names, run = globals()[peer](**job)
    n_paths, start = 4, time.perf_counter()
    while (outcome := timed(lambda n=n_paths: run(n)))[
        0
    ] < seconds and time.perf_counter() < start + 4 * seconds:
        n_paths *= 4
    return {**moments(names, outcome[1]), "seconds_per_path": outcome[0] / n_paths}
