"""pyABC on the rumour model, with a Numba simulator and the same distance."""

import logging
import tempfile
from typing import Any

import numba
import numpy as np
import pyabc
from harness import timed


@numba.njit
def simulate(k_s: float, k_r: float, times: np.ndarray) -> np.ndarray:
    ignorant, spreading, stifling, clock = 10, 5, 0, 0.0
    counts, row = np.empty((len(times), 3)), 0
    while row < len(times):
        spread = k_s * ignorant * spreading
        total = spread + k_r * spreading * (spreading + stifling)
        clock += np.random.exponential(1 / total) if total > 0 else np.inf
        while row < len(times) and times[row] < clock:
            counts[row] = ignorant, spreading, stifling
            row += 1
        if np.random.random() * total < spread:
            ignorant, spreading = ignorant - 1, spreading + 1
        else:
            spreading, stifling = spreading - 1, stifling + 1
    return counts


def measure(observations: str, eps: float, n_samples: int) -> dict[str, Any]:
    logging.disable(logging.INFO)
    table = np.genfromtxt(observations, names=True)
    times, data = table["t"].copy(), np.column_stack([table[name] for name in "ISR"])
    simulate(0.5, 0.1, times)
    run = pyabc.ABCSMC(
        lambda draw: {"counts": simulate(draw["k_s"], draw["k_r"], times)},
        pyabc.Distribution(k_s=pyabc.RV("uniform", 0, 1), k_r=pyabc.RV("uniform", 0, 1)),
        lambda first, second: np.linalg.norm(first["counts"] - second["counts"], axis=1).sum(),
        population_size=n_samples,
        eps=pyabc.ListEpsilon([40, 20, 12, 8, eps]),
        sampler=pyabc.SingleCoreSampler(),
    )
    with tempfile.TemporaryDirectory() as folder:
        run.new(f"sqlite:///{folder}/history.db", {"counts": data})
        seconds, history = timed(lambda: run.run(minimum_epsilon=eps, max_nr_populations=5))
        draws, weights = history.get_distribution()
        means = {name: float(weights @ draws[name]) for name in ("k_s", "k_r")}
        return {"seconds": seconds, "n_simulations": int(history.total_nr_simulations), **means}
