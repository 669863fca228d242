"""The same filter as a SciPy user would write it, with `solve_ivp` from each row to the next."""

from typing import Any

import numpy as np
from harness import best_time
from scipy.integrate import solve_ivp

START, CAPACITY, NOISE = (80, 120), 5000, 10**2 * np.eye(2)


def slope(_: float, state: np.ndarray, birth: float, predation: float, death: float) -> list[float]:
    x, y, xx, xy, yy = state.tolist()
    breed, crowd, hunt, starve = birth * x, birth * x * x / CAPACITY, predation * x * y, death * y
    a, b = birth * (1 - 2 * x / CAPACITY) - predation * y, -predation * x
    c, d = predation * y, predation * x - death
    return [
        breed - crowd - hunt,
        hunt - starve,
        2 * (a * xx + b * xy) + breed + crowd + hunt,
        c * xx + (a + d) * xy + b * yy - hunt,
        2 * (c * xy + d * yy) + hunt + starve,
    ]


def log_likelihood(rates: list[float], table: np.ndarray, method: str, rtol: float) -> float:
    state, now, total = np.array([*START, 0, 0, 0], float), 0.0, 0.0
    for time, *cells in table:
        state = solve_ivp(slope, (now, time), state, method, args=rates, rtol=rtol, atol=rtol).y[:, -1]
        mean, covariance = state[:2], state[[[2, 3], [3, 4]]]
        precision, error = np.linalg.inv(covariance + NOISE), cells - mean
        total += (np.log(np.linalg.det(precision)) - error @ precision @ error) / 2 - np.log(2 * np.pi)
        gain = covariance @ precision
        state, now = np.append(mean + gain @ error, (covariance - gain @ covariance).ravel()[[0, 1, 3]]), time
    return total


def measure(data: str, points: list[list[float]], values: list[float]) -> dict[str, Any]:
    """The fastest method, at the loosest tolerance whose error is no more than that of `values`."""
    table = np.loadtxt(data, delimiter=",", skiprows=1)

    def at_points(method: str, rtol: float) -> np.ndarray:
        return np.array([log_likelihood(point, table, method, rtol) for point in points])

    truth = at_points("DOP853", 1e-12)
    our_error, runs = np.abs(values - truth).max(), []
    for method in ("RK45", "DOP853", "LSODA"):
        for rtol in 10 ** np.arange(-3, -12, -0.5):
            if (error := np.abs(at_points(method, rtol) - truth).max()) <= our_error:
                seconds = best_time(lambda method=method, rtol=rtol: at_points(method, rtol)) / len(points)
                runs.append({"method": method, "rtol": rtol, "error": error, "seconds": seconds})
                break
    return {"our_error": our_error, "runs": sorted(runs, key=lambda run: run["seconds"])}
