"""The exact likelihood of an SIR epidemic by `expm_multiply`. Only the rates change between evaluations."""

import itertools

import numpy as np
from harness import best_time
from scipy import sparse
from scipy.sparse.linalg import expm_multiply


def interval(before: np.ndarray, after: np.ndarray, first: np.ndarray, space: str) -> tuple:
    """The generator's two parts at unit rates, the start, and the index of the end. A row is (S, I, R)."""
    if space == "whole":
        ranges = range(first[0] + 1), range(first.sum() + 1)
    else:
        ranges = range(after[0], before[0] + 1), range(before[2], after[2] + 1)
    index = {
        state: k for k, state in enumerate(x for x in itertools.product(*ranges) if sum(x) <= first.sum())
    }
    infection, removal = (sparse.dok_array((len(index), len(index))) for _ in range(2))
    for (s, r), k in index.items():
        i = first.sum() - s - r
        for part, rate, target in ((infection, s * i, (s - 1, r)), (removal, i, (s, r + 1))):
            part[k, k] = -rate
            if target in index:
                part[index[target], k] = rate
    start = np.zeros(len(index))
    start[index[before[0], before[2]]] = 1
    return infection.tocsr(), removal.tocsr(), start, index[after[0], after[2]]


def measure(path: str, alpha: float, beta: float, space: str) -> dict[str, float]:
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    durations, rows = np.diff(table[:, 0]), table[:, 1:].astype(int)
    intervals = [interval(before, after, rows[0], space) for before, after in itertools.pairwise(rows)]

    def score() -> float:
        return sum(
            np.log(expm_multiply(duration * (beta * infection + alpha * removal), start)[end])
            for duration, (infection, removal, start, end) in zip(durations, intervals, strict=True)
        )

    return {"value": score(), "seconds": best_time(score, repeats=3)}
