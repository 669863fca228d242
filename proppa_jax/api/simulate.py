"""Simulation, as a labelled result or as a pure function."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.model import Model
from proppa_jax.api.notices import tell_if_outside
from proppa_jax.api.provenance import provenance
from proppa_jax.errors import ProppaError, notify
from proppa_jax.executors.batch import EXECUTORS
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.network.network import Network
from proppa_jax.simulation.ensemble import Ensemble, Paths, jump_ensemble_for
from proppa_jax.simulation.failures import count_failures, failure_text
from proppa_jax.simulation.generator import seed_of
from proppa_jax.simulation.methods import CONTINUOUS_RULES, STEP_RULES
from proppa_jax.simulation.sampler import PRECISIONS, Options
from proppa_jax.simulation.settling import checked_burn_in
from proppa_jax.simulation.uncertainty import check_fixed_starts, redrawn_names

if TYPE_CHECKING:
    import xarray as xr

MAX_EVENTS = 10**8
_CONTINUOUS = ("ode", *CONTINUOUS_RULES)  # these take fractional amounts, and have gradients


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
    burn_in: float | str = "auto",
    tolerance: float | None = None,
) -> "xr.Dataset":
    """Simulate paths from time 0, and record them at `times`.

    Args:
        params: Values for any named numbers: one for all paths, or an array with one for each.
            An uncertain parameter that is not given is drawn from its prior.
        n_paths: By default the length of the arrays in `params`, or else 1.
        method: "ssa" for the exact jump process; "tau-leap", "hybrid" or "cle" for an approximation that
            is fast at high counts; or "ode" for the rate equations.
        seed: Path i depends only on the seed and on i. With none, the result records a fresh one.
        max_events: A path that needs more events fails.
        precision: "single" keeps counts and propensities in float32.
        uncertainty: Draw uncertain parameters "once" for each path, or, if "imprecise", after every jump.
        executor: "vector" or "xla"; "auto" takes the faster of those that can run the model here.
            "fused" is for NVIDIA GPUs, and is never chosen unasked.
        burn_in: How long before time 0 a stationary start begins.
        tolerance: How far an approximate simulator lets propensities change in a step, as a share.

    Returns:
        `counts` (path, time, species), `observed` (path, time, column), `params` (path, parameter),
        `n_events` (path) and `status` (path), which is 0 where the path finished.
    """
    job = Simulation(model, times, method, max_events, precision, uncertainty, executor, burn_in, tolerance)
    params, n_paths = arguments.params_per_path(job.network, params, n_paths)
    job.check(params)
    return job.run(arguments.chosen_seed(seed), params, n_paths)


def simulator(
    model: Model,
    times: Any,
    *,
    method: str = "ssa",
    max_events: int = MAX_EVENTS,
    precision: str = "double",
    uncertainty: str = "once",
    executor: str = "auto",
    burn_in: float | str = "auto",
    tolerance: float | None = None,
) -> Callable[..., Paths]:
    """A pure function `run(key, params=None)` for one path, with the options of `simulate`.

    It works under `jit` and `vmap`, and needs JAX's 64-bit mode. Its result has `counts` (time, species),
    `observed` (time, column), `params`, `n_events` and `status`.
    """
    job = Simulation(model, times, method, max_events, precision, uncertainty, executor, burn_in, tolerance)
    job.check({})
    network = job.network

    def path(params: dict[str, jax.Array], key: jax.Array) -> Paths:
        return ensemble_of(network, job.options, params).path(seed_of(key), params, job.times, job.max_events)

    compiled = jax.jit(in_both_modes(path) if job.options.method in _CONTINUOUS else path)

    def run(key: jax.Array, params: Mapping[str, Any] | None = None) -> Paths:
        arguments.require_x64()
        if not hasattr(key, "dtype") or key.shape != ((2,) if key.dtype == np.uint32 else ()):
            raise ProppaError("run takes one key, such as jax.random.key(0). For many, use jax.vmap(run).")
        return compiled(arguments.one_each(arguments.as_arrays(arguments.known_params(network, params))), key)

    return run


class Simulation:
    """A model, output times and options, all checked."""

    def __init__(
        self,
        model: Model,
        times: Any,
        method: str = "ssa",
        max_events: int = MAX_EVENTS,
        precision: str = "double",
        uncertainty: str = "once",
        executor: str = "auto",
        burn_in: float | str = "auto",
        tolerance: float | None = None,
    ) -> None:
        self.network, self.times = arguments.network_of(model), arguments.output_times(times)
        self.options = simulation_options(
            self.network, method, precision, uncertainty, executor, burn_in, tolerance
        )
        self.network.require_inputs_until(self.times[-1])
        self.max_events = arguments.whole_number("max_events", max_events, least=0)

    def check(self, params: Mapping[str, np.ndarray]) -> None:
        if self.options.method not in _CONTINUOUS:
            check_fixed_starts(self.network, params)

    def run(
        self, seed: int, params: Mapping[str, np.ndarray], n_paths: int, first: int = 0, summary: Any = None
    ) -> "xr.Dataset":
        with jax.enable_x64():
            ensemble = ensemble_of(self.network, self.options, params)
            paths = ensemble.paths(seed, n_paths, params, self.times, self.max_events, first, summary)
        if self.options.method == "ode" and summary is None:
            stored = list(map(self.network.amounts.index, self.network.species))
            tell_if_outside(self.network, self.times, paths.counts[..., stored])
        chosen = {name: value for name, value in vars(self.options).items() if value is not None}
        attrs = {**chosen, "executor": ensemble.executor, "max_events": self.max_events, **provenance(seed)}
        return labelled(self.network, self.times, paths, attrs)


def simulation_options(
    network: Network,
    method: str,
    precision: str,
    uncertainty: str,
    executor: str,
    burn_in: float | str,
    tolerance: float | None = None,
) -> Options:
    options = Options(
        method=arguments.choice("simulation method", method, [*STEP_RULES, "ode"]),
        precision=arguments.choice("precision", precision, PRECISIONS),
        uncertainty=arguments.choice("reading of uncertainty", uncertainty, ("once", "imprecise")),
        executor=arguments.choice("executor", executor, EXECUTORS),
        burn_in=checked_burn_in(network, burn_in),
        tolerance=None if tolerance is None else arguments.real_number("tolerance", tolerance, 1e-9, 1),
    )
    if options.method == "ode":
        if options != Options("ode"):
            raise ProppaError(
                "The method 'ode' has no choice of precision, uncertainty, executor, burn_in or tolerance."
            )
        return options
    network.require_counts(options.method)
    if options.method != "ssa":
        network.require_timed_events(options.method)
        if options.uncertainty == "imprecise":
            raise ProppaError("Imprecise parameters change at every jump, so only the method 'ssa' has them.")
    elif tolerance is not None:
        raise ProppaError("The method 'ssa' is exact, so it has no tolerance.")
    return options


def ensemble_of(network: Network, options: Options, params: Mapping[str, Any]) -> Ensemble:
    if options.method == "ode":
        from proppa_jax.approximation.ensemble import rate_ensemble_for  # diffrax is slow to import

        return rate_ensemble_for(network)
    redrawn = redrawn_names(network, params) if options.uncertainty == "imprecise" else ()
    return jump_ensemble_for(network, options, redrawn)


def labelled(
    network: Network, times: np.ndarray, paths: Paths, attrs: dict[str, Any], series: Sequence[str] = ()
) -> "xr.Dataset":
    """Gives notice of failures too. With `series`, the arrays other than `params` have that axis first."""
    import xarray as xr  # the pure functions do without it

    _report(network, paths, attrs["max_events"])
    n_paths, each = paths.status.shape[-1], ("series", "path") if series else ("path",)
    values = np.stack(list(paths.params.values()), axis=1) if paths.params else np.empty((n_paths, 0))
    labels = {"species": network.amounts, "column": network.columns, "parameter": list(paths.params)}
    labels |= {"series": series} if series else {}
    if paths.summary is None:
        records = {
            "counts": ((*each, "time", "species"), paths.counts),
            "observed": ((*each, "time", "column"), paths.observed),
        }
    else:
        axes = ["statistic", *(f"statistic_{axis}" for axis in range(2, paths.summary.ndim))]
        records = {"summary": ((*each, *axes[: paths.summary.ndim - 1]), paths.summary)}
    return xr.Dataset(
        {
            **records,
            "params": (("path", "parameter"), values),
            "status": (each, paths.status),
            "n_events": (each, paths.n_events),
        },
        coords={"time": times, **{name: np.array(names, dtype=str) for name, names in labels.items()}},
        attrs=attrs,
    )


def _report(network: Network, paths: Paths, max_events: int) -> None:
    if reasons := count_failures(network, paths.status.ravel(), paths.culprit.ravel(), max_events):
        notify(
            f"{reasons.total():,} of {paths.status.size:,} paths failed, and their later outputs are NaN: "
            f"{failure_text(reasons)}."
        )
    if paths.summary is None and paths.readings.size:
        undefined = np.isnan(paths.readings).any(axis=-2)[paths.status == 0].sum(axis=0)
        for column in np.flatnonzero(undefined):
            notify(
                f"The column '{network.columns[column]}' is undefined, and NaN, somewhere in "
                f"{undefined[column]:,} paths. Check its definition and the arguments of its measure."
            )
