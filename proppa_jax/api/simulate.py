"""Simulation, as a labelled result or as a pure function."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.api.provenance import provenance
from proppa_jax.errors import ProppaError, notify
from proppa_jax.executors.batch import EXECUTORS
from proppa_jax.network.network import Network
from proppa_jax.simulation.ensemble import Ensemble, Paths, ensemble_for
from proppa_jax.simulation.failures import count_failures, failure_text
from proppa_jax.simulation.generator import seed_of
from proppa_jax.simulation.sampler import PRECISIONS, STEP_RULES, Options
from proppa_jax.simulation.uncertainty import check_fixed_starts, redrawn_names

if TYPE_CHECKING:
    import xarray as xr

MAX_EVENTS = 10**8
_PLANNED_METHODS = ("tau-leap", "cle", "hybrid", "ode")


def simulate(
    model: Model,
    times: Any,
    *,
    params: Mapping[str, Any] | None = None,
    n_paths: int | None = None,
    method: str = "ssa",
    seed: int | None = None,
    max_events: int = MAX_EVENTS,
    precision: str = "double",
    uncertainty: str = "once",
    executor: str = "auto",
) -> "xr.Dataset":
    """Simulate paths from time 0, and record them at `times`.

    Args:
        params: Values for any named numbers: one for all paths, or an array with one for each.
            An uncertain parameter that is not given is drawn from its prior.
        n_paths: By default the length of the arrays in `params`, or else 1.
        seed: Path i depends only on the seed and on i. With none, the result records a fresh one.
        max_events: A path that needs more events fails.
        precision: "single" keeps counts and propensities in float32.
        uncertainty: Draw uncertain parameters "once" for each path, or, if "imprecise", after every jump.
        executor: "vector" or "xla"; "auto" takes the faster of those that can run the model here.

    Returns:
        `counts` (path, time, species), `observed` (path, time, column), `params` (path, parameter),
        `n_events` (path) and `status` (path), which is 0 where the path finished.
    """
    options = simulation_options(method, precision, uncertainty, executor)
    return labelled_paths(arguments.network_of(model), times, params, n_paths, seed, max_events, options)


def simulator(
    model: Model,
    times: Any,
    *,
    method: str = "ssa",
    max_events: int = MAX_EVENTS,
    precision: str = "double",
    uncertainty: str = "once",
    executor: str = "auto",
) -> Callable[..., Paths]:
    """A pure function `run(key, params=None)` for one path, with the options of `simulate`.

    It works under `jit` and `vmap`, and needs JAX's 64-bit mode. Its result has `counts` (time, species),
    `observed` (time, column), `params`, `n_events` and `status`.
    """
    network, grid = arguments.network_of(model), arguments.output_times(times)
    options = simulation_options(method, precision, uncertainty, executor)
    budget = arguments.whole_number("max_events", max_events, least=0)
    check_fixed_starts(network, {})

    @jax.jit
    def run_checked(key: jax.Array, params: dict[str, jax.Array]) -> Paths:
        return _ensemble(network, options, params).path(seed_of(key), params, grid, budget)

    def run(key: jax.Array, params: Mapping[str, Any] | None = None) -> Paths:
        arguments.require_x64()
        given = arguments.known_params(network, params)
        given = {name: jnp.asarray(value, jnp.float64) for name, value in given.items()}
        if not hasattr(key, "dtype") or key.shape != ((2,) if key.dtype == np.uint32 else ()):
            raise ProppaError("run takes one key, such as jax.random.key(0). For many, use jax.vmap(run).")
        for name, value in given.items():
            if value.ndim:
                raise ProppaError(f"run takes one value for '{name}'. For many, use jax.vmap(run).")
        return run_checked(key, given)

    return run


def simulation_options(
    method: str = "ssa", precision: str = "double", uncertainty: str = "once", executor: str = "auto"
) -> Options:
    return Options(
        method=arguments.choice("simulation method", method, STEP_RULES, _PLANNED_METHODS),
        precision=arguments.choice("precision", precision, PRECISIONS),
        uncertainty=arguments.choice("reading of uncertainty", uncertainty, ("once", "imprecise")),
        executor=arguments.choice("executor", executor, EXECUTORS),
    )


def labelled_paths(
    network: Network,
    times: Any,
    params: Any,
    n_paths: Any,
    seed: Any,
    max_events: Any,
    options: Options,
) -> "xr.Dataset":
    import xarray as xr  # the pure functions do without it

    grid, seed = arguments.output_times(times), arguments.chosen_seed(seed)
    params, n_paths = arguments.params_per_path(network, params, n_paths)
    max_events = arguments.whole_number("max_events", max_events, least=0)
    check_fixed_starts(network, params)
    with jax.enable_x64():
        ensemble = _ensemble(network, options, params)
        paths = ensemble.paths(seed, n_paths, params, grid, max_events)
    _report(network, paths, max_events)
    values = np.stack(list(paths.params.values()), axis=1) if paths.params else np.empty((n_paths, 0))
    labels = {"species": network.species, "column": network.columns, "parameter": list(paths.params)}
    return xr.Dataset(
        {
            "counts": (("path", "time", "species"), paths.counts),
            "observed": (("path", "time", "column"), paths.observed),
            "params": (("path", "parameter"), values),
            "status": ("path", paths.status),
            "n_events": ("path", paths.n_events),
        },
        coords={"time": grid, **{name: np.array(names, dtype=str) for name, names in labels.items()}},
        attrs={**vars(options), "executor": ensemble.executor, "max_events": max_events, **provenance(seed)},
    )


def _ensemble(network: Network, options: Options, params: Mapping[str, Any]) -> Ensemble:
    return ensemble_for(
        network, options, redrawn_names(network, params) if options.uncertainty == "imprecise" else ()
    )


def _report(network: Network, paths: Paths, max_events: int) -> None:
    if reasons := count_failures(network, paths.status, paths.culprit, max_events):
        notify(
            f"{reasons.total():,} of {len(paths.status):,} paths failed, and their later outputs are NaN: "
            f"{failure_text(reasons)}."
        )
    if paths.readings.size:
        undefined = np.isnan(paths.readings).any(axis=1)[paths.status == 0].sum(axis=0)
        for column in np.flatnonzero(undefined):
            notify(
                f"The column '{network.columns[column]}' is undefined, and NaN, somewhere in "
                f"{undefined[column]:,} paths. Check its definition and the arguments of its measure."
            )
