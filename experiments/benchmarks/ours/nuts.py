"""A whole call of `infer` on a likelihood: compiling, the search for the mode, the warm-up and the draws."""

from typing import Any

from harness import timed

import proppa_jax as pj


def measure(path: str, data: str | None, method: str) -> dict[str, Any]:
    model, infer = pj.load(path), pj.infer
    seconds, fit = timed(lambda: infer(model, data, method=method, n_samples=1000, seed=1))
    return {"seconds": seconds, "ess": pj.summary(fit)["ess"].min()}
