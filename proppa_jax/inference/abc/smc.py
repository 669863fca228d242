"""Sequential ABC by importance sampling (Beaumont, Cornuet, Marin and Robert, 2009).

Each generation proposes around the last and halves its acceptance region. Weights are exact for the
proposal that was used, so the last generation targets the ABC posterior whatever came before it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from proppa_jax.formats.trees import storable
from proppa_jax.inference.abc.goal import REACHED, Goal, Sample, out_of_budget
from proppa_jax.inference.abc.proposals import N_CENTRES, Mixture, spread_of
from proppa_jax.inference.abc.trials import Particles, Prior, Trials
from proppa_jax.inference.journal import Journal, Rows
from proppa_jax.inference.space import Space

# A generation that holds this many particles for each effective one has collapsed.
_COLLAPSE = 100
_BLOCK = 1024
# The running ESS and the final one round differently.
_ROUNDING = 1e-3


@storable
@dataclass(frozen=True)
class Population:
    threshold: float
    proposal: Any
    particles: Particles
    log_weights: np.ndarray
    n_simulations: int

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weights - self.log_weights.max())

    @property
    def ess(self) -> float:
        return _effective_size(self.weights) if self.particles.size else 0.0

    @property
    def acceptance_rate(self) -> float:
        return self.particles.size / self.n_simulations


def sample(trials: Trials, goal: Goal, journal: Journal) -> Sample:
    population, stopped, thresholds = journal.once("descent", partial(descend, trials, goal))
    trials.bar.stage("Final population")
    population = _grow(trials, population, goal.n_samples, journal.part("final"))
    return resampled(trials, goal, population, stopped, thresholds)


def descend(trials: Trials, goal: Goal, journal: Journal) -> tuple[Population, str, list[float]]:
    """The last good population, why it is the last, and the thresholds on the way."""
    population, thresholds = journal.recall((None, []))
    if population is None:
        trials.bar.stage("Sampling the prior")
        population = _grow(trials, _empty(trials, np.inf, Prior()), goal.n_particles, journal.part("prior"))
        if not population.particles.size:
            raise trials.failure()
        journal.keep((population, thresholds))
    while not (stopped := _reason_to_stop(trials, goal, population)):
        threshold = max(goal.threshold, _next_threshold(population))
        trials.bar.stage(f"Generation {len(thresholds) + 1}, threshold {threshold:.4g}")
        start = _empty(trials, threshold, _proposal(trials, population, threshold))
        # With no eps, a generation is given up once it is plainly below the stated acceptance rate.
        allowance = (
            np.inf
            if goal.eps is not None
            else min(4 * goal.n_particles / goal.min_acceptance, trials.remaining / 2)
        )
        candidate = _grow(trials, start, goal.n_particles / 2, journal.part("generation"), allowance)
        if candidate.ess < goal.n_particles / 2:
            return population, _reason_for_shortfall(trials, goal, candidate), thresholds
        population, thresholds = candidate, [*thresholds, threshold]
        journal.keep((population, thresholds))
    return population, stopped, thresholds


def resampled(
    trials: Trials, goal: Goal, population: Population, stopped: str, thresholds: list[float]
) -> Sample:
    chosen = resample(trials.rng, population.weights, goal.n_samples)
    reached = goal.eps is None or population.threshold <= goal.threshold
    filled = population.ess >= goal.n_samples
    return Sample(
        draws=population.particles[chosen],
        threshold=population.threshold,
        acceptance_rate=population.acceptance_rate,
        stopped=_reason_for_shortfall(trials, goal, population) if reached and not filled else stopped,
        complete=reached and filled,
        details={"ess": _effective_size(np.bincount(chosen)), "thresholds": np.array([np.inf, *thresholds])},
    )


def resample(rng: np.random.Generator, weights: np.ndarray, n: int) -> np.ndarray:
    """Systematic resampling, in order."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges[:-1], (rng.random() + np.arange(n)) * edges[-1] / n, side="right")


def positions_of(space: Space, points: np.ndarray) -> np.ndarray:
    """Finite even for a point on the edge of its support."""
    return np.nan_to_num(_in_blocks(partial(_positions, space), points), posinf=40.0, neginf=-40.0)


def _reason_to_stop(trials: Trials, goal: Goal, population: Population) -> str | None:
    if population.threshold <= goal.threshold:
        return REACHED
    if not trials.remaining:
        return out_of_budget(trials.max_simulations)
    if goal.eps is None:
        if population.acceptance_rate < goal.min_acceptance and population.threshold < np.inf:
            return f"the acceptance rate fell below {goal.min_acceptance:g}"
        final_cost = max(goal.n_samples, goal.n_particles) * population.n_simulations / population.ess
        if trials.remaining < 4 * final_cost:
            return f"a lower threshold would not fit the budget of {trials.max_simulations:,} simulations"
    return None


def _reason_for_shortfall(trials: Trials, goal: Goal, population: Population) -> str:
    if not trials.remaining:
        return out_of_budget(trials.max_simulations)
    if population.particles.size > _COLLAPSE * population.ess:
        return "the importance weights collapsed"
    if not population.particles.size:
        return "no simulation came any closer"
    return f"the next threshold accepted only {population.acceptance_rate:.2g} of its simulations"


def _next_threshold(population: Population) -> float:
    """The median distance, or just above the least if that is the median too. Ties cannot stall it."""
    distances = population.particles.distances
    median = np.quantile(distances, 0.5, weights=population.weights, method="inverted_cdf")
    if median == distances.min() and (median < distances.max() or population.threshold == np.inf):
        return float(np.nextafter(median, np.inf))
    return float(median)


def _proposal(trials: Trials, population: Population, threshold: float) -> Any:
    space = trials.problem.space
    if not space.continuous.size:
        return Prior()
    weights = population.weights * (population.particles.distances < threshold)
    if not weights.any() or _effective_size(weights) < len(space.continuous) + 2:
        weights = population.weights
    positions = positions_of(space, population.particles.points)
    spread = spread_of(positions, weights)
    chosen = resample(trials.rng, weights, N_CENTRES)
    log_priors = _in_blocks(partial(_log_priors, space), population.particles.points[chosen])
    least = np.nan_to_num(log_priors, nan=np.inf, neginf=np.inf).min(initial=0.0)
    return Mixture(positions[chosen], spread, np.linalg.inv(spread), least)


def _empty(trials: Trials, threshold: float, proposal: Any) -> Population:
    none = Particles(np.empty((0, trials.problem.space.size)), np.empty(0), np.empty(0, int))
    return Population(threshold, proposal, none, np.empty(0), 0)


def _grow(
    trials: Trials, population: Population, wanted_ess: float, journal: Journal, allowance: float = np.inf
) -> Population:
    """Add particles from the same proposal until the population is worth `wanted_ess` independent draws."""
    moments = _log_moments(population.log_weights)
    population, moments, ess = journal.recall((population, moments, population.ess))
    kept, n_tried = Rows((population.particles, population.log_weights)), population.n_simulations
    while (
        ess < wanted_ess + _ROUNDING
        and trials.remaining
        and n_tried < allowance
        and kept.size < _COLLAPSE * wanted_ess
    ):
        still_needed = 1.05 * (wanted_ess - ess) * max(n_tried, 1) / max(ess, 1)
        passed, n = trials.run(
            population.proposal, min(still_needed + 16, allowance - n_tried), population.threshold
        )
        n_tried += n
        if passed.size:
            log_weights = _weigh(trials.problem.space, population.proposal, passed.points)
            kept.extend((passed, log_weights))
            moments = np.logaddexp(moments, _log_moments(log_weights))
            ess = np.exp(2 * moments[0] - moments[1])
        particles, log_weights = kept.filled
        population = replace(population, particles=particles, log_weights=log_weights, n_simulations=n_tried)
        journal.keep((population, moments, ess))
        trials.report(ess / wanted_ess)
    return population


def _log_moments(log_weights: np.ndarray) -> np.ndarray:
    return np.array([np.logaddexp.reduce(power * log_weights) for power in (1, 2)])


def _weigh(space: Space, proposal: Any, points: np.ndarray) -> np.ndarray:
    if isinstance(proposal, Prior):
        return np.zeros(len(points))
    return _in_blocks(partial(_log_weights, space, proposal), points)


@partial(jax.jit, static_argnums=0)
def _log_weights(space: Space, proposal: Mixture, points: jax.Array) -> jax.Array:
    return jax.vmap(partial(proposal.log_weight, space))(points)


@partial(jax.jit, static_argnums=0)
def _positions(space: Space, points: jax.Array) -> jax.Array:
    return jax.vmap(space.position)(points)


@partial(jax.jit, static_argnums=0)
def _log_priors(space: Space, points: jax.Array) -> jax.Array:
    return jax.vmap(lambda point: space.log_prior(point) + space.log_jacobian(space.position(point)))(points)


def _in_blocks(function: Callable[[np.ndarray], jax.Array], points: np.ndarray) -> np.ndarray:
    """Blocks of one size, so that any number of points needs one compilation."""
    starts = range(0, len(points), _BLOCK)
    blocks = [
        function(points.take(np.arange(start, start + _BLOCK), axis=0, mode="clip")) for start in starts
    ]
    return np.concatenate(blocks)[: len(points)]


def _effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())
