"""The gradient methods of `infer`, and the MAP estimate: their options, and their account of a run."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from proppa_jax.api import arguments
from proppa_jax.api.data import observations_of
from proppa_jax.api.likelihood import ALIASES, likelihood_for
from proppa_jax.api.model import Model
from proppa_jax.api.provenance import provenance
from proppa_jax.formats.settings import Settings
from proppa_jax.inference import gradient_fit, modes, nuts
from proppa_jax.inference.journal import NO_JOURNAL, Journal
from proppa_jax.inference.posterior import Result
from proppa_jax.inference.progress import Bar, progress_bar
from proppa_jax.likelihood.joint import LIKELIHOODS
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.failures import failure_text

_N_CHAINS, _N_WARMUP, _TARGET_ACCEPT, _MAX_TREE_DEPTH = 4, 200, 0.85, 10


def fit_by_nuts(
    network: Network,
    data: tuple[Observations, ...],
    settings: Settings,
    seed: int,
    bar: Bar,
    journal: Journal = NO_JOURNAL,
    *,
    n_chains: int | None = None,
    n_warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = _MAX_TREE_DEPTH,
    rtol: float | None = None,
    max_steps: int | None = None,
    tolerance: float | None = None,
    max_states: int | None = None,
) -> Result:
    assert settings.n_samples is not None
    tuning, adaptive = tuning_for(network, settings, n_chains, n_warmup, target_accept, max_tree_depth)
    options = {"rtol": rtol, "max_steps": max_steps, "tolerance": tolerance, "max_states": max_states}
    chosen = {name: value for name, value in options.items() if value is not None}
    likelihood = likelihood_for(network, data, settings.method, chosen)
    density, found, tuning, draws = gradient_fit.sample(
        network, likelihood, tuning, adaptive, seed, bar, journal
    )

    n_samples, n_divergent = settings.n_samples, int(gradient_fit.unexplained_divergences(draws).sum())
    cut_off = gradient_fit.cut_off(likelihood, draws)
    notices, problems = [], []
    if cut_off:
        notices.append(
            f"{cut_off.total():,} of {n_samples:,} trajectories were cut off where the likelihood failed, "
            f"which counts as density zero: {failure_text(cut_off)}."
        )
    if n_divergent > gradient_fit.MOST_DIVERGENCES * n_samples:
        problems.append(
            f"{n_divergent:,} of {n_samples:,} trajectories diverged, so the draws may miss part of the "
            "posterior. Raise target_accept, or narrow the priors."
        )
    if len(found) > 1:
        notices.append(f"The posterior has {len(found)} separate modes, so a mean may describe none of them.")
    n_gradients = int(draws.statistics["n_steps"].sum())
    return Result(
        points=density.points(np.concatenate(draws.position)).reshape(draws.position.shape),
        statistics={name: values for name, values in draws.statistics.items() if name != "failure"},
        attrs={
            "n_divergences": int(draws.statistics["diverging"].sum()),
            "n_cut_off": cut_off.total(),
            "n_modes": len(found),
            **{name: getattr(tuning, name) for name in ("n_warmup", "target_accept", "thinning")},
        },
        report=(
            f"NUTS, {tuning.n_chains} chains, {n_gradients / n_samples:.1f} gradients a draw; "
            f"{draws.statistics['diverging'].sum():,} divergences."
        ),
        notices=notices,
        problems=problems,
        log_likelihood=xr.DataArray(
            draws.at.pointwise,
            {"series": ("observation", likelihood.labels), "time": ("observation", likelihood.times)},
            ("chain", "draw", "observation"),
        ),
    )


def tuning_for(
    network: Network,
    settings: Settings,
    n_chains: int | None = None,
    n_warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = _MAX_TREE_DEPTH,
) -> tuple[nuts.Tuning, bool]:
    """The tuning, and whether a fit may depart from it."""
    assert settings.n_samples is not None
    n_chains = arguments.chain_count(n_chains, settings.n_samples, _N_CHAINS)
    tuning = nuts.Tuning(
        n_chains=n_chains,
        n_draws=settings.n_samples // n_chains,
        n_warmup=arguments.optional_whole_number("n_warmup", n_warmup, 20)
        or _N_WARMUP + 10 * len(network.priors),
        target_accept=arguments.real_number("target_accept", target_accept or _TARGET_ACCEPT, 0.1, 0.9999),
        max_tree_depth=arguments.whole_number("max_tree_depth", max_tree_depth),
    )
    return tuning, n_warmup is None and target_accept is None


def map_estimate(
    model: Model,
    data: Any = None,
    *,
    method: str | None = None,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> xr.Dataset:
    """The parameters with the highest posterior density, in the units that the model writes them in.

    `method` and `options` are those of `log_likelihood`. The default is the likelihood that the model's
    `infer` line names, or else "lna", or "ode" where the amounts are not counts.

    Returns:
        `estimate` (parameter), the Laplace approximation's `covariance` (parameter, parameter_2),
        `log_likelihood` and `log_posterior`, which lacks the evidence.
    """
    network, seed = arguments.inferable(model), arguments.chosen_seed(seed)
    declared, usual = model.settings.method, "ode" if network.deterministic else "lna"
    method = method or (declared if declared in (*LIKELIHOODS, *ALIASES) else usual)
    with jax.enable_x64(), progress_bar(progress) as bar:
        likelihood = likelihood_for(network, observations_of(model, data), method, options)
        density, found = gradient_fit.located(network, likelihood, np.random.default_rng(seed), bar)
        objective = partial(density, jacobian=0.0)
        peaks = [(*modes.descend(objective, mode.position), mode) for mode in found]
        position, energy, mode = min(peaks, key=lambda peak: peak[1])
        # The map to a point acts on each parameter alone, so a small difference gives its slope.
        step = 1e-3 * np.linalg.norm(mode.spread, axis=1)
        estimate, above, below = density.points([position, mode.position + step, mode.position - step])
        spread = ((above - below) / (2 * step))[:, None] * mode.spread
        log_likelihood = math.fsum(objective(position).pointwise)
    names = np.array(list(network.priors), str)
    return xr.Dataset(
        {
            "estimate": ("parameter", estimate),
            "covariance": (("parameter", "parameter_2"), spread @ spread.T),
            "log_likelihood": log_likelihood,
            "log_posterior": -energy,
        },
        coords={"parameter": names, "parameter_2": names},
        attrs={"method": likelihood.method, **provenance(seed)},
    )
