"""A fit on a differentiable likelihood: find the modes, size any truncation, sample, and check."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np

from proppa_jax.errors import ProppaError, RunError
from proppa_jax.inference import nuts
from proppa_jax.inference.density import Density
from proppa_jax.inference.journal import NO_JOURNAL, CarriedGenerator, Journal
from proppa_jax.inference.modes import Mode, descend, distinct_modes, find_modes
from proppa_jax.inference.posterior import per_draw, summarise
from proppa_jax.inference.progress import Bar
from proppa_jax.inference.replay import remembered
from proppa_jax.inference.space import ParameterSpace
from proppa_jax.inference.walls import confined
from proppa_jax.likelihood.joint import JointLikelihood
from proppa_jax.network import priors
from proppa_jax.network.expressions import names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation.failures import failure_text

MOST_DIVERGENCES = 0.01
# A truncation is first sized for this many standard deviations around each mode.
_REACH = 4
_SHORT_WARMUP, GAUSSIAN_TRIALS, GAUSSIAN_ERROR = 60, 32, 0.5
_DOUBTFUL_R_HAT = 1.05
FEWEST_DRAWS_TO_JUDGE = 50


@lru_cache(maxsize=8)
def density_for(network: Network, likelihood: JointLikelihood) -> Density:
    for name, prior in network.priors.items():
        if prior.is_discrete:
            raise ProppaError(
                f"Gradients need continuous parameters, and the prior of {name} is discrete. "
                "Write an uncertain count in the initial state itself, as in X[Poisson(50)], or use 'abc'."
            )
    timing = network.sources(*names_in(*(event.time for event in network.events if event.time is not None)))
    return Density(ParameterSpace(network.priors), likelihood, may_jump=not timing.isdisjoint(network.priors))


def located(
    network: Network,
    likelihood: JointLikelihood,
    rng: np.random.Generator,
    bar: Bar,
    journal: Journal = NO_JOURNAL,
) -> tuple[Density, list[Mode]]:
    """The modes, and a density whose truncation serves their surroundings."""
    density = density_for(network, likelihood)
    modes = _search(journal, "modes", find_modes, density, rng, bar)
    if not modes:
        raise _no_density(density, rng)
    for size in count(1) if likelihood.is_truncated else ():
        around = _search(journal, f"surroundings {size}", _surroundings, density, modes)
        if not (larger := density.likelihood.grown(density.params(around))):
            break
        bar.stage("Growing the state space")
        density = density_for(network, larger)
        modes = _search(journal, f"modes {size}", _followed, density, modes, rng)
    return density, modes


def sample(
    network: Network,
    likelihood: JointLikelihood,
    tuning: nuts.Tuning,
    adaptive: bool,
    seed: int,
    bar: Bar,
    journal: Journal = NO_JOURNAL,
) -> tuple[Density, list[Mode], nuts.Tuning, nuts.Draw]:
    """If `adaptive`, a run that diverges or does not mix is repeated once, with more care."""
    rng = np.random.default_rng(seed)
    journal = journal.carrying(CarriedGenerator(rng))
    density, modes = located(network, likelihood, rng, bar, journal.part("search"))
    if walls := _search(journal, "walls", _walls, density, network, modes):
        narrowed = {name: priors.truncated(network.priors[name], *ends) for name, ends in walls.items()}
        network = replace(network, priors={**network.priors, **narrowed})
        density, modes = located(network, density.likelihood, rng, bar, journal.part("confined search"))
    second = careful(tuning)
    if (
        adaptive
        and len(modes) == 1
        and _search(journal, "shape", _is_nearly_gaussian, density, modes[0], rng)
    ):
        tuning = brief(tuning)

    def grown(positions: np.ndarray) -> Density | None:
        larger = density.likelihood.grown(density.params(positions))
        return density_for(network, larger) if larger else None

    # A state space is not stored, but built again from the points that it grew to serve.
    rounds = journal.part("rounds")
    tuning, adaptive, served = rounds.recall((tuning, adaptive, []))
    for positions in served:
        density = grown(positions) or density
    while True:
        draws = rounds.once("draws", partial(nuts.sample, density, modes, tuning, rng, bar))
        # With a finite density, a failure can only be a truncation that is too small.
        unserved = draws.position[draws.at.failure > 0]
        if len(unserved) and (larger := grown(unserved)):
            density, served = larger, [*served, unserved]
        elif adaptive and _is_doubtful(draws):
            tuning, adaptive = second, False
        else:
            return density, modes, tuning, draws
        rounds.keep((tuning, adaptive, served))


def careful(tuning: nuts.Tuning) -> nuts.Tuning:
    return replace(tuning, n_warmup=2 * tuning.n_warmup, target_accept=0.97, thinning=3)


def brief(tuning: nuts.Tuning) -> nuts.Tuning:
    """For a posterior that is nearly Gaussian."""
    return replace(tuning, n_warmup=_SHORT_WARMUP, adapts_metric=False)


def is_doubtful(r_hat: Any, efficiency: Any, divergent_share: float) -> bool:
    """From each parameter's R-hat and its effective samples per draw."""
    unmixed = not np.all(r_hat < _DOUBTFUL_R_HAT)
    return bool(unmixed or np.any(efficiency < 0.1) or divergent_share > MOST_DIVERGENCES / 2)


def cut_off(likelihood: JointLikelihood, draws: nuts.Draw) -> Counter[str]:
    """The trajectories that ended at a point where the likelihood failed, by reason."""
    codes = draws.statistics["failure"][draws.statistics["diverging"]]
    return Counter(likelihood.failures[code - 1] for code in codes[codes > 0])


def unexplained_divergences(draws: nuts.Draw) -> np.ndarray:
    return draws.statistics["diverging"] & (draws.statistics["failure"] == 0)


def _search(journal: Journal, name: str, search: Callable[..., Any], density: Density, *given: Any) -> Any:
    """A stage that evaluates the density from the host."""
    return journal.once(name, lambda part: search(remembered(density, part), *given))


def _followed(density: Density, modes: Sequence[Mode], rng: np.random.Generator) -> list[Mode]:
    """Where the modes of a smaller truncation lie under this one."""
    ends = [descend(density, mode.position)[::-1] for mode in modes]
    return distinct_modes(density, ends, density.prior_positions(rng, 256).std(axis=0))


def _walls(density: Density, network: Network, modes: Sequence[Mode]) -> dict[str, tuple[float, float]]:
    """The new ends of each prior that is confined."""
    narrowed = confined(network, density, modes).priors
    return {
        name: priors.bounds(prior) for name, prior in narrowed.items() if prior is not network.priors[name]
    }


def _is_nearly_gaussian(density: Density, mode: Mode, rng: np.random.Generator) -> bool:
    """If so, a warm-up could not improve on the Laplace approximation's shape."""
    offsets = rng.normal(size=(GAUSSIAN_TRIALS, density.size))
    errors = np.array([density(mode.position + mode.spread @ z).energy - z @ z / 2 for z in offsets])
    return bool(np.isfinite(errors).all() and errors.std() < GAUSSIAN_ERROR)


def _is_doubtful(draws: nuts.Draw) -> bool:
    n_chains, n_draws, size = draws.position.shape
    if n_draws < FEWEST_DRAWS_TO_JUDGE:
        return False
    table = summarise(per_draw({str(axis): draws.position[..., axis] for axis in range(size)}))
    efficiency = table["ess"] / (n_chains * n_draws)
    return is_doubtful(table.get("r_hat", 1.0), efficiency, unexplained_divergences(draws).mean())


def _surroundings(density: Density, modes: Sequence[Mode]) -> list[np.ndarray]:
    """Each mode, and the ends of its axes, drawn in where the posterior falls faster than a Gaussian."""
    points = []
    for mode in modes:
        points.append(mode.position)
        for step in _REACH * np.vstack([mode.spread.T, -mode.spread.T]):
            while not density(mode.position + step).energy < mode.energy + _REACH**2:
                step = 0.7 * step
            points.append(mode.position + step)
    return points


def _no_density(density: Density, rng: np.random.Generator) -> ProppaError:
    positions, likelihood = density.prior_positions(rng, 32), density.likelihood
    middle = {name: values[0] for name, values in density.params([np.median(positions, axis=0)]).items()}
    if impossible := likelihood.explain(middle):
        return ProppaError(impossible)
    codes = (int(density(position).failure) for position in positions)
    reasons = Counter(
        likelihood.failures[code - 1] if code else "had no finite value or gradient" for code in codes
    )
    return RunError(no_density_text(reasons))


def no_density_text(reasons: Counter[str]) -> str:
    return (
        f"No parameters were found under which the data are possible. Of {reasons.total()} evaluations from "
        f"the prior, {failure_text(reasons)}."
    )
