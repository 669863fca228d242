"""From a model and data to a posterior."""

import inspect
from dataclasses import replace
from typing import Any

import jax
import xarray as xr

from proppa_jax.api import arguments
from proppa_jax.api.abc import fit_by_abc
from proppa_jax.api.model import Model
from proppa_jax.api.provenance import provenance
from proppa_jax.errors import ProppaError, notify, suggestion
from proppa_jax.formats.binding import bind
from proppa_jax.formats.results import as_arviz, fit_tree
from proppa_jax.inference import posterior
from proppa_jax.inference.abc.driver import SAMPLERS
from proppa_jax.inference.progress import progress_bar

N_SAMPLES = 1000

_FITTERS = dict.fromkeys(SAMPLERS, fit_by_abc)
_ALIASES = {"abc": "abc-smc", "abc_enhanced": "abc-smc", "enhanced_abc": "abc-smc"}
_PLANNED = (
    "auto",
    "exact",
    "direct",
    "lna",
    "normal",
    "ode",
    "fluid",
    "pmmh",
    "gibbs",
    "roulette-mh",
    "roulettegibbs",
)


def infer(
    model: Model,
    data: Any = None,
    *,
    method: str | None = None,
    n_samples: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Draw from the posterior of a model's uncertain parameters.

    Arguments win over the model's `observe`, `infer` and `configure` lines, which supply the defaults.

    Args:
        data: A path, a DataFrame with a time column, a list of either, or what `read_data` returns.
        method: "abc-smc" (or "abc"), "abc-rejection" or "abc-mcmc".
        n_samples: The total number of draws returned.
        seed: With none, the result records a fresh one.
        options: The method's own. ABC takes `eps`, `max_simulations`, `summary`, `distance` and others.

    Returns:
        The installed ArviZ's container. Its attributes say how the run went.
    """
    return as_arviz(fit(model, data, method, n_samples, seed, progress, options))


def fit(
    model: Model,
    data: Any,
    method: str | None,
    n_samples: Any,
    seed: Any,
    progress: bool,
    options: dict[str, Any],
) -> xr.DataTree:
    """`infer`, as a plain tree."""
    network = arguments.network_of(model)
    method = arguments.choice(
        "method", method or model.settings.method or "auto", [*_ALIASES, *_FITTERS], _PLANNED
    )
    method = _ALIASES.get(method, method)
    fitter = _FITTERS[method]
    known = inspect.getfullargspec(fitter).kwonlyargs
    for name in options.keys() - {*known}:
        raise ProppaError(f"The method {method} has no option '{name}'. {suggestion(name, known)}")
    if not network.priors:
        raise ProppaError(
            "The model has nothing to infer. Give a parameter a prior, as in k = Uniform(0, 1);"
        )
    if data is None and not model.settings.data:
        raise ProppaError(
            "There are no data. Pass some, or add a line such as observe(counts.csv); to the model."
        )
    posterior.check_names(network)
    n_samples = (model.settings.n_samples or N_SAMPLES) if n_samples is None else n_samples
    settings = replace(
        model.settings, method=method, n_samples=arguments.whole_number("n_samples", n_samples)
    )
    seed = arguments.chosen_seed(seed)
    observations = bind(network, list(settings.data) if data is None else data)

    with jax.enable_x64(), progress_bar(progress) as bar:
        result = fitter(network, (observations,), settings, seed, bar, **options)
    groups = {
        "posterior": posterior.posterior(network, observations, result.points),
        "sample_stats": posterior.per_draw(result.statistics),
        "observed_data": posterior.observed_data(network, observations),
    }
    problems = [*result.problems, *posterior.mixing_problems(groups["posterior"][list(network.priors)])]
    for message in (*result.notices, *problems):
        notify(message)
    verdict = {"target_met": int(not problems), "problems": " ".join(problems), "report": result.report}
    return fit_tree(groups, {"method": method, **verdict, **result.attrs, **provenance(seed)})
