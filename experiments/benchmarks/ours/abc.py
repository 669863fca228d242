"""A whole call of `infer`."""

import resource
import warnings
from typing import Any

from harness import timed

import proppa_jax as pj


def measure(path: str, options: dict[str, Any]) -> dict[str, Any]:
    warnings.simplefilter("ignore", pj.ProppaWarning)
    model, infer = pj.load(path), pj.infer
    first, _ = timed(lambda: infer(model, seed=1, **options))
    seconds, fit = timed(lambda: infer(model, seed=1, **options))
    return {
        "first": first,
        "seconds": seconds,
        "n_simulations": int(fit.attrs["n_simulations"]),
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        **{name: fit.posterior[name].mean().item() for name in model.priors},
    }
