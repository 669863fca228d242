"""From a model and data to a posterior."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import xarray as xr

from proppa_jax.api import arguments, checkpoints, likelihood
from proppa_jax.api.abc import AbcOptions, fit_by_abc, fit_program_by_abc
from proppa_jax.api.data import observations_of
from proppa_jax.api.model import Model
from proppa_jax.api.nuts import fit_by_nuts
from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.results import as_arviz, fit_tree
from proppa_jax.formats.settings import Settings
from proppa_jax.inference import posterior
from proppa_jax.inference.abc.driver import SAMPLERS
from proppa_jax.inference.journal import Journal
from proppa_jax.inference.program import ProgramSpace
from proppa_jax.inference.progress import progress_bar
from proppa_jax.likelihood.joint import LIKELIHOODS
from proppa_jax.network.printing import events_text

N_SAMPLES = 1000

_ALIASES = {**dict.fromkeys(("abc", "abc_enhanced", "enhanced_abc"), "abc-smc"), **likelihood.ALIASES}
_PLANNED = ("auto", "pmmh", "gibbs", "roulette-mh", "roulettegibbs")


def infer(
    model: Model | Callable[..., Any],
    data: Any = None,
    *,
    method: str | None = None,
    n_samples: int | None = None,
    seed: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Draw from the posterior of a model's uncertain parameters.

    Arguments win over the model's `observe`, `infer` and `configure` lines, which supply the defaults.

    Args:
        model: A `Model`, or for ABC a NumPyro program.
        data: A path, a DataFrame with a time column, a list of either, or what `read_data` returns.
            For a program, its argument, or a tuple of them.
        method: NUTS on the likelihood "exact", "lna", "normal" or "ode"; or else "abc-smc" (= "abc"),
            "abc-rejection" or "abc-mcmc".
        n_samples: The total number of draws returned.
        seed: With none, the result records a fresh one, or takes the checkpoint's.
        checkpoint: A folder in which the run saves its state. The same call resumes from it, and ends
            with the draws of an unbroken run.
        options: The method's own, such as `n_chains` for NUTS, or `eps` and `summary` for ABC.

    Returns:
        The installed ArviZ's container. Its attributes say how the run went.
    """
    run = _fit_program if callable(model) else fit
    return as_arviz(run(model, data, method, n_samples, seed, progress, options, checkpoint))


def fit(
    model: Any,
    data: Any,
    method: str | None,
    n_samples: Any,
    seed: Any,
    progress: bool,
    options: dict[str, Any],
    checkpoint: Any = None,
) -> xr.DataTree:
    """`infer` for a model, as a plain tree."""
    network, chosen = arguments.inferable(model), arguments.chosen_seed(seed)
    settings = settings_for(model.settings, method, n_samples, options)
    posterior.check_names([*network.priors, *network.derived])
    observations = observations_of(model, data)

    def work(seed: int, journal: Journal) -> posterior.Result:
        if settings.method in SAMPLERS:
            return fit_by_abc(network, observations, settings, seed, bar, AbcOptions(**options), journal)
        return fit_by_nuts(network, observations, settings, seed, bar, journal, **options)

    def identify() -> dict[str, str]:
        return of_settings(settings, options) | checkpoints.of_model_and_data(network, observations, options)

    with jax.enable_x64(), progress_bar(progress) as bar:
        result = checkpoints.run_fit(work, checkpoint, identify, chosen, seed is None)
    result = replace(result, attrs={**result.attrs, "events": events_text(network)})
    groups = {"posterior": posterior.posterior(network, observations, result.points)}
    for kind in observations:
        groups["snapshots" if kind.snapshots else "observed_data"] = posterior.observed_data(network, kind)
    return _finished(result, groups, list(network.priors), settings)


def _fit_program(
    program: Any,
    data: Any,
    method: str | None,
    n_samples: Any,
    seed: Any,
    progress: bool,
    options: dict[str, Any],
    checkpoint: Any = None,
) -> xr.DataTree:
    chosen, method = arguments.chosen_seed(seed), method or "abc"
    if _ALIASES.get(str(method).casefold(), method) in LIKELIHOODS:
        raise ProppaError("pj.infer fits a NumPyro program by ABC only. For NUTS, use numpyro.infer.MCMC.")
    settings = settings_for(Settings(), method, n_samples, options)
    with jax.enable_x64(), progress_bar(progress) as bar:
        space = ProgramSpace(program, () if data is None else data if isinstance(data, tuple) else (data,))
        posterior.check_names(space.reported)
        result = checkpoints.run_fit(
            lambda seed, kept: fit_program_by_abc(space, settings, seed, bar, AbcOptions(**options), kept),
            checkpoint,
            lambda: of_settings(settings, options) | checkpoints.of_program(space, options),
            chosen,
            seed is None,
        )
        groups = {
            "posterior": posterior.per_draw(space.sites(result.points)),
            "observed_data": posterior.arrays(space.data),
        }
    return _finished(result, groups, space.latent, settings)


def settings_for(
    declared: Settings, method: str | None, n_samples: Any, options: Mapping[str, Any]
) -> Settings:
    built = dict.fromkeys([*LIKELIHOODS, *SAMPLERS, *_ALIASES])
    method = arguments.choice("method", method or declared.method or "auto", built, _PLANNED)
    method = _ALIASES.get(method, method)
    arguments.known_options(method, options, list(_default_options(method)))
    n_samples = (declared.n_samples or N_SAMPLES) if n_samples is None else n_samples
    return replace(declared, method=method, n_samples=arguments.whole_number("n_samples", n_samples))


def _default_options(method: str | None) -> dict[str, Any]:
    return inspect.getfullargspec(AbcOptions if method in SAMPLERS else fit_by_nuts).kwonlydefaults or {}


def of_settings(settings: Settings, options: Mapping[str, Any]) -> dict[str, str]:
    return checkpoints.of_settings(settings, options, _default_options(settings.method))


def _finished(
    result: posterior.Result, groups: dict[str, xr.Dataset], sampled: list[str], settings: Settings
) -> xr.DataTree:
    groups["sample_stats"] = posterior.per_draw(result.statistics)
    if result.log_likelihood is not None:
        terms = result.log_likelihood.assign_coords(groups["sample_stats"].coords)
        groups["log_likelihood"] = terms.to_dataset(name="observed")
    problems = [*result.problems, *posterior.mixing_problems(groups["posterior"][sampled])]
    for message in (*result.notices, *problems):
        notify(message)
    verdict = {"target_met": int(not problems), "problems": " ".join(problems), "report": result.report}
    return fit_tree(groups, {"method": settings.method, **verdict, **result.attrs})
