"""Paths under a posterior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.api.simulate import simulate
from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.results import group_of
from proppa_jax.formats.starts import set_apart
from proppa_jax.inference.program import ProgramComparison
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
        options: Those of `simulate`. A model that has only rate equations takes the method "ode" unasked.
    """
    network = arguments.network_of(model)
    given = arguments.known_params(network, params)
    draws = chosen_draws(network, fit, n_paths)
    if missing := [name for name in network.priors if name not in draws and name not in given]:
        notify(f"The fit has no draws of {', '.join(missing)}, so each path draws from the prior.")
    if differing := _set_by_data(network, fit) - given.keys():
        notify(
            f"The fit took {', '.join(sorted(differing))} from the data, but a prediction takes the model's "
            "values. Give constants in params, or follow each series with pj.forecast."
        )
    n_paths = len(next(iter(draws.values())))
    options.setdefault("method", "ode" if network.deterministic else "ssa")
    return simulate(model, times, params={**draws, **given}, n_paths=n_paths, seed=seed, **options)


def chosen_draws(network: Network, fit: Any, n_paths: int | None) -> dict[str, np.ndarray]:
    """A draw for each path, evenly spaced."""
    draws = _joint_draws(network, fit)
    n_draws = len(next(iter(draws.values())))
    n_paths = n_draws if n_paths is None else arguments.whole_number("n_paths", n_paths)
    return {name: values[np.arange(n_paths) * n_draws // n_paths] for name, values in draws.items()}


def _set_by_data(network: Network, fit: Any) -> set[str]:
    """The initial counts and constants in which some series of the fit differs from the model."""
    if (verdict := group_of(fit, "fits")) is not None:
        return set(verdict["set_by_data"].item().split())
    stored = group_of(fit, "observed_data")
    if stored is None or "start" not in stored:
        return set()
    return set_apart(network, {**stored["start"].to_pandas(), **stored["constants"].T.to_pandas()})


def _check_one_fit(verdict: xr.Dataset, posterior: Any) -> None:
    """For a result of `infer_many`."""
    for by in verdict["status"].dims:
        raise ProppaError(
            f"This result holds a fit for each {by}. In Python, choose one, "
            f"as in fits.sel({by}={verdict[by].values.tolist()[0]!r}). Its to_netcdf writes it for "
            "the command."
        )
    if all(np.isnan(values).all() for values in posterior.values()):
        raise ProppaError(f"This fit has no draws. {verdict['reason'].item()}")


def _joint_draws(network: Network, fit: Any) -> dict[str, np.ndarray]:
    posterior = group_of(fit, "posterior")
    if (verdict := group_of(fit, "fits")) is not None:
        _check_one_fit(verdict, posterior)
    source = fit if posterior is None else posterior.transpose("chain", "draw", ...)
    if not hasattr(source, "items"):
        raise ProppaError(
            f"fit must be what pj.infer returns, or a dict of draws; found {type(fit).__name__}."
        )
    # A number that the model now fixes is a scenario, which our own fit must not undo. Draws from
    # elsewhere may be for a constant, as a NumPyro model can put its own prior on one.
    attrs = getattr(source, "attrs", {})
    ours = (
        attrs.get("inference_library") == "proppa_jax" and attrs.get("executor") != ProgramComparison.executor
    )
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
    if posterior is None and len(shape := next(iter(shapes.values()))) == 2:
        _check_two_axes(shape, next(iter(draws)), source)
    return {name: values.ravel() for name, values in draws.items()}


def _check_two_axes(shape: tuple[int, ...], name: str, sites: Any) -> None:
    """NumPyro gives (draw, member) for a site under a plate, which looks like (chain, draw)."""
    advice = f"For one member of a plate, pass {{'{name}': draws['{name}'][:, member]}}."
    others = (np.shape(values) for values in sites.values())
    if shape[0] > shape[1] > 1 or any(other[:1] == shape[:1] and other[:2] != shape for other in others):
        raise ProppaError(
            f"The draws of {name} have shape {shape}, which looks like a plate. {advice} "
            "If the axes are (chain, draw), flatten them."
        )
