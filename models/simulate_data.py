"""Simulate the data of the example models: `python models/simulate_data.py [FOLDER]`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

import proppa_jax as pj

MODELS = Path(__file__).parent


@dataclass(frozen=True)
class Experiment:
    truth: Mapping[str, float]
    times: np.ndarray
    columns: Sequence[str]
    n_series: int = 1
    # The constants that differ between series, with a value for each.
    conditions: Mapping[str, Sequence[float]] = field(default_factory=dict)
    seed: int = 1


EXPERIMENTS = {
    "rumour": Experiment(
        truth={"k_spread": 0.3, "k_stifle": 0.08},
        times=np.arange(11) / 4,
        columns=["Ignorant", "Spreader", "Stifler"],
    ),
    "sir": Experiment(truth={"beta": 0.6, "gamma": 0.2}, times=np.arange(3, 43, 3), columns=["cases"]),
    "lotka_volterra": Experiment(
        truth={"birth": 1.0, "predation": 0.005, "death": 0.6},
        times=np.arange(1, 16),
        columns=["prey_seen", "predators_seen"],
    ),
    "schlogl": Experiment(
        truth={"inflow": 200.0, "outflow": 3.5},
        times=np.arange(1, 7) / 2,
        columns=["X"],
        n_series=4,
        conditions={"x0": [100, 200, 300, 400]},
    ),
    "toggle": Experiment(
        truth={"expression": 5.0, "degradation": 0.25},
        times=np.arange(4, 44, 4),
        columns=["green", "red"],
        n_series=3,
    ),
}


def simulate_table(name: str) -> pd.DataFrame:
    experiment = EXPERIMENTS[name]
    conditions = {constant: np.asarray(values, float) for constant, values in experiment.conditions.items()}
    observed = pj.simulate(
        pj.load(MODELS / f"{name}.proppa"),
        experiment.times,
        params={**experiment.truth, **conditions},
        n_paths=experiment.n_series,
        seed=experiment.seed,
    )["observed"]
    n_times = len(experiment.times)
    table = (
        {"series": np.repeat(np.arange(experiment.n_series) + 1, n_times)} if experiment.n_series > 1 else {}
    )
    table |= {constant: np.repeat(values, n_times) for constant, values in conditions.items()}
    table["time"] = np.tile(experiment.times, experiment.n_series)
    table |= {column: observed.sel(column=column).to_numpy().ravel() for column in experiment.columns}
    return pd.DataFrame(table).round(2)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in EXPERIMENTS:
        simulate_table(name).to_csv(folder / f"{name}.csv", index=False, float_format="%.12g")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else MODELS / "data")
