"""Paths under a posterior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.api.simulate import simulate
from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.results import posterior_of
from proppa_jax.network.network import Network


def predict(
    model: Model,
    fit: Any,
    times: Any,
    *,
    params: Mapping[str, Any] | None = None,
    n_paths: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> xr.Dataset:
    """As `simulate`, with a path for each draw, from time 0. Each path keeps its draw's parameters together.

    Args:
        fit: What `infer` returns, any ArviZ result, or a dict of draws.
        params: Values that take the place of the draws or of the model's constants, such as a dose.
        n_paths: If not the number of draws, the draws are taken at even spacing.
        options: Those of `simulate`.
    """
    network = arguments.network_of(model)
    given = arguments.known_params(network, params)
    draws = _joint_draws(network, fit)
    n_draws = len(next(iter(draws.values())))
    n_paths = n_draws if n_paths is None else arguments.whole_number("n_paths", n_paths)
    if missing := [name for name in network.priors if name not in draws and name not in given]:
        notify(f"The fit has no draws of {', '.join(missing)}, so each path draws from the prior.")
    chosen = {name: values[np.arange(n_paths) * n_draws // n_paths] for name, values in draws.items()}
    return simulate(model, times, params={**chosen, **given}, n_paths=n_paths, seed=seed, **options)


def _joint_draws(network: Network, fit: Any) -> dict[str, np.ndarray]:
    posterior = posterior_of(fit)
    source = fit if posterior is None else posterior.transpose("chain", "draw", ...)
    if not hasattr(source, "items"):
        raise ProppaError(
            f"fit must be what pj.infer returns, or a dict of draws; found {type(fit).__name__}."
        )
    # A number that the model now fixes is a scenario, which our own fit must not undo. Draws from
    # elsewhere may be for a constant, as a NumPyro model can put its own prior on one.
    ours = getattr(source, "attrs", {}).get("inference_library") == "proppa_jax"
    wanted = (*network.priors, *(() if ours else network.constants))
    draws = {
        str(name): arguments.numbers(f"The draws of {name}", values)
        for name, values in source.items()
        if name in wanted
    }
    if not draws:
        raise ProppaError(
            f"The fit has draws of {', '.join(map(str, source.keys())) or 'nothing'}, "
            f"and the model needs {', '.join(wanted) or 'none'}."
        )
    shapes = {name: values.shape for name, values in draws.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) > 2 or 0 in shape for shape in shapes.values()):
        raise ProppaError(f"Draws need one shape, (draw) or (chain, draw); found {shapes}.")
    return {name: values.ravel() for name, values in draws.items()}
