"""Fits that are broken off at chosen steps. `python -m tests.interruption` stores this format's fixtures."""

import itertools
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import proppa_jax as pj
from proppa_jax.formats import checkpoints
from proppa_jax.formats.results import group_of
from proppa_jax.inference.checkpoint import Checkpoint

STORED = Path(__file__).parent / "stored" / "checkpoints"

# With a Gamma(2, 1) prior, 7 births in 2 time units give a Gamma(9, 3) posterior.
BIRTHS = pj.parse("k = Gamma(2, 1); kineticLawOf birth : k; X = birth >>; X[0]")
SEVEN = pd.DataFrame({"time": [1, 2], "X": [3, 7]})
# The posterior has modes at b = 1 and -1, with odds of exp(0.4).
SQUARE = pj.parse(
    "b = Normal(0.2, 1); kineticLawOf r : 10 * b ^ 2; X = r >>; X[0] measure y ~ Gaussian(X, 0.5);"
)
LINE = pd.DataFrame({"time": [1, 2], "y": [10.0, 20.0]})

_ABC = {"model": BIRTHS, "data": SEVEN, "eps": 0, "n_samples": 400, "n_particles": 100}
FITS = {
    **{method: {**_ABC, "method": method} for method in ("abc-smc", "abc-rejection", "abc-mcmc")},
    "nuts": {"model": SQUARE, "data": LINE, "method": "ode", "n_samples": 200, "n_chains": 2},
}


@contextmanager
def interrupted(when):
    """Break off after each state that is kept and for which `when(steps so far, state)` holds."""
    keep, steps = Checkpoint.keep, itertools.count(1)

    def keep_and_stop(checkpoint, state):
        keep(checkpoint, state)
        if when(next(steps), state):
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "keep", keep_and_stop):
        yield


def in_attempts(folder, every, **call):
    """The fit, the number of attempts of `every` steps that it took, and all the parts that they kept."""
    parts = set()

    def is_due(step, state):
        parts.update(state)
        return step >= every

    for attempt in range(1, 1000):
        with suppress(KeyboardInterrupt), interrupted(is_due):
            return pj.infer(**call, checkpoint=folder), attempt, " ".join(parts)
    raise AssertionError("The attempts make no progress.")


def assert_same_fit(fit, other):
    np.testing.assert_equal(dict(fit.attrs), dict(other.attrs))
    for name in ("posterior", "sample_stats", "log_likelihood", "observed_data"):
        if group_of(other, name) is not None:
            assert group_of(fit, name).identical(group_of(other, name)), name


def _store():
    """Never replace a fixture: each stands for checkpoints that users hold."""
    stops = {
        "abc-smc": ("abc-smc", "generation/", 3),
        "abc-rejection": ("abc-rejection", "sample/work/", 1),
        "abc-mcmc": ("abc-mcmc", "draws/", 1),
        "nuts": ("nuts", "chain 1/", 500),
        "nuts search": ("nuts", "modes/work/", 40),
        "nuts finished": ("nuts", "/fit/", 1),
    }
    for name, (fit, part, count) in stops.items():
        folder = STORED / f"{checkpoints.FORMAT_VERSION} {name}".replace(" ", "-")
        seen = itertools.count(1)

        def is_due(_, state, part=part, count=count, seen=seen):
            return any(path.endswith(part) for path in state) and next(seen) >= count

        if not folder.exists():
            with suppress(KeyboardInterrupt), interrupted(is_due), warnings.catch_warnings(action="ignore"):
                pj.infer(**FITS[fit], seed=7, checkpoint=folder)
            (folder / checkpoints.LOCK).unlink()


if __name__ == "__main__":
    _store()
