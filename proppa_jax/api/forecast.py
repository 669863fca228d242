"""Paths given the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from proppa_jax.api import arguments
from proppa_jax.api.data import observations_of
from proppa_jax.api.likelihood import ALIASES, likelihood_for
from proppa_jax.api.model import Model
from proppa_jax.api.predict import chosen_draws
from proppa_jax.api.provenance import provenance
from proppa_jax.api.simulate import MAX_EVENTS, labelled
from proppa_jax.errors import ProppaError, notify
from proppa_jax.executors.host import Compiled
from proppa_jax.formats.results import group_of
from proppa_jax.inference.forecasting import Forecaster
from proppa_jax.inference.history import history_of, sources_of
from proppa_jax.inference.posterior import observations_in
from proppa_jax.likelihood.joint import LIKELIHOODS, JointLikelihood
from proppa_jax.master_equation.states import SpaceTooLarge
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.network.printing import event_text, number_text
from proppa_jax.simulation.generator import path_seeds
from proppa_jax.simulation.uncertainty import complete

_BATCH = 32
# With a fit that has no likelihood of its own, the exact filter serves spaces up to this size.
_MODEST_SPACE = 20_000


def forecast(
    model: Model,
    fit: Any,
    times: Any,
    *,
    data: Any = None,
    method: str | None = None,
    n_paths: int | None = None,
    seed: int | None = None,
    max_events: int = MAX_EVENTS,
    **options: Any,
) -> xr.Dataset:
    """As `predict`, but given the data: hidden states up to the last row, and the process onward from there.

    With several series, every variable but `params` gains a first dimension `series`. The model may have
    events that the fit lacked, as an intervention.

    Args:
        fit: What `infer` returns, any ArviZ result, or a dict of draws.
        data: By default, those that the fit holds, or else the model's own.
        method: The likelihood that conditions on the data. By default the fit's; failing that, "exact" if
            its state space is modest, and otherwise "lna".
        options: Those of `log_likelihood`.
    """
    network, grid = arguments.network_of(model), arguments.output_times(times)
    seed, max_events = arguments.chosen_seed(seed), arguments.whole_number("max_events", max_events)
    draws, n_paths = arguments.params_per_path(network, chosen_draws(network, fit, n_paths), None)
    series = _time_series(model, fit, data)
    network.require_inputs_until(grid[-1])
    fitted = getattr(group_of(fit, "posterior"), "attrs", {})
    if not method:
        method = fitted["method"] if fitted.get("method") in LIKELIHOODS else network.deterministic and "ode"
    with jax.enable_x64():
        missing, given = [name for name in network.priors if name not in draws], draws
        draws = _with_prior_draws(network, given, missing, n_paths, seed)
        history = history_of(network, series, draws)
        if set(missing) & sources_of(history):
            arguments.complete_params(network, given)
        if missing:
            notify(f"The fit has no draws of {', '.join(missing)}, so each path draws from the prior.")
        _report_new_events(history, fitted)
        if ALIASES.get(str(method).casefold(), str(method).casefold()) == "ode":
            history = network  # one path serves before and after the last row
        else:
            _require_timed_history(history, series)
        likelihood = _conditioning(history, series, method, draws, options)
        one = Forecaster(network, history, series, likelihood.parts[0], grid, likelihood.is_one_path)
        batch = Compiled(
            lambda index, params: jax.lax.map(
                lambda path: one(path[0], path[1], max_events), (path_seeds(jnp.uint64(seed), index), params)
            )
        )
        indices = (np.arange(first, first + _BATCH) for first in range(0, n_paths, _BATCH))
        batches = [
            batch(i, {name: values.take(i, mode="clip") for name, values in draws.items()}) for i in indices
        ]
    paths = jax.tree.map(lambda *parts: np.concatenate(parts)[:n_paths].swapaxes(0, 1), *batches)
    attrs = {"method": likelihood.method, "max_events": max_events, **provenance(seed)}
    result = labelled(network, grid, replace(paths, params=draws), attrs, series=series.labels)
    return result.isel(series=0, drop=True) if len(series.labels) == 1 else result


def _time_series(model: Model, fit: Any, data: Any) -> Observations:
    stored = group_of(fit, "observed_data")
    if data is None and stored is not None and "start" in stored:
        return observations_in(stored, model.network)
    if data is None and not model.settings.data:
        raise ProppaError("A forecast needs time series to continue. Pass data=, or use pj.predict.")
    series = observations_of(model, data)[0]
    if series.snapshots:
        raise ProppaError("Snapshots are separate cells, with no path to continue. Use pj.predict.")
    return series


def _with_prior_draws(
    network: Network, draws: Mapping[str, np.ndarray], missing: list[str], n_paths: int, seed: int
) -> Mapping[str, np.ndarray]:
    """An intervention may have uncertain parameters of its own, on which the data are silent."""
    if not missing:
        return draws
    seeds = path_seeds(jnp.uint64(seed), jnp.arange(n_paths))
    drawn = jax.vmap(lambda seed, given: complete(network, given, seed))(seeds, draws)
    return {**draws, **{name: np.asarray(drawn[name]) for name in missing}}


def _report_new_events(history: Network, fitted: Mapping[str, Any]) -> None:
    if fitted.get("method") not in LIKELIHOODS and "events" not in fitted:
        return  # nothing says what model the draws are from
    known = fitted.get("events", "").split("; ")
    for event in [event for event in history.events if event_text(event) not in known][:1]:
        notify(
            f"The fit was made without '{event_text(event)}', which can come by the last row. The hidden "
            "states are those of the changed model given the same data, which is not what would have "
            "happened with the change. For that, use pj.predict."
        )


def _require_timed_history(history: Network, series: Observations) -> None:
    for event in history.events:
        if event.time is None:
            raise ProppaError(
                f"A forecast cannot tell whether '{event.label}' fired before the last row, since the hidden "
                "path is known only at the rows. To apply it from there on, add "
                f"'time > {number_text(series.times.max())} &' to its condition. Otherwise use pj.predict."
            )


def _conditioning(
    network: Network,
    series: Observations,
    method: Any,
    draws: Mapping[str, np.ndarray],
    options: dict[str, Any],
) -> JointLikelihood:
    try:
        chosen = options if method else {"max_states": _MODEST_SPACE, **options}
        return likelihood_for(network, (series,), method or "exact", chosen).serving(draws)
    except SpaceTooLarge:
        if method:
            raise
    notify("The state space is large, so hidden states come from the linear noise approximation.")
    return likelihood_for(network, (series,), "lna", options)
