"""ABC-MCMC (Marjoram, Molitor, Plagnol and Tavaré, 2003), in many chains at once.

The chains start from a sequential sampler's population, so each satisfies the threshold and needs no burn-in.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from proppa_jax.inference.abc import smc
from proppa_jax.inference.abc.goal import Goal, Sample, out_of_budget
from proppa_jax.inference.abc.proposals import Walk, spread_of
from proppa_jax.inference.abc.trials import Particles, Trials
from proppa_jax.inference.journal import Journal, Rows

# Between two draws, a chain's squared moves add up to this many posterior variances in each parameter.
_TRAVEL_PER_DRAW = 4
_PILOT_MOVES = 200


def sample(trials: Trials, goal: Goal, journal: Journal) -> Sample:
    n_chains = goal.n_chains
    # With no eps, the descent must leave enough of the budget for the thinned chains.
    roomy = replace(goal, n_samples=_TRAVEL_PER_DRAW * goal.n_samples)
    population, stopped, thresholds = journal.once("descent", partial(smc.descend, trials, roomy))
    fallback = smc.resampled(trials, goal, population, stopped, thresholds)
    if trials.remaining < 2 * goal.n_samples or (
        goal.eps is not None and population.threshold > goal.threshold
    ):
        return replace(fallback, complete=False, stopped=out_of_budget(trials.max_simulations))

    trials.bar.stage(f"{n_chains} chains")
    chains = _Chains(trials, _walk(trials, goal, population), population, n_chains)
    variances = np.atleast_2d(np.cov(population.particles.points.T, aweights=population.weights)).diagonal()
    journal, most_steps = journal.carrying(trials, chains), trials.remaining // (10 * n_chains)
    steps_per_variance = journal.once("pilot", partial(chains.pilot, variances, most_steps))
    thinning = int(np.clip(_TRAVEL_PER_DRAW * steps_per_variance, 1, trials.remaining // goal.n_samples))
    return Sample(
        draws=chains.draws(goal.n_samples // n_chains, thinning, journal.part("draws")),
        threshold=population.threshold,
        acceptance_rate=chains.n_moves / (chains.n_steps * n_chains),
        stopped=stopped,
        complete=True,
        n_chains=n_chains,
        details={"thinning": thinning},
    )


class _Chains:
    def __init__(self, trials: Trials, walk: Walk, population: smc.Population, n_chains: int) -> None:
        self._trials, self._walk, self._threshold = trials, walk, population.threshold
        self._current = population.particles[smc.resample(trials.rng, population.weights, n_chains)]
        self.n_steps = self.n_moves = 0

    def snapshot(self) -> tuple[Particles, int, int]:
        return self._current, self.n_steps, self.n_moves

    def restore(self, snapshot: tuple[Particles, int, int]) -> None:
        self._current, self.n_steps, self.n_moves = snapshot

    def pilot(self, variances: np.ndarray, most_steps: int, journal: Journal) -> float:
        """The number of steps that the slowest parameter takes to travel its own variance."""
        travel = journal.recall(np.zeros_like(variances))
        while self.n_moves < _PILOT_MOVES and self.n_steps < most_steps:
            before = self._current.points[None]
            path = self._advance(most_steps - self.n_steps).points
            travel = travel + np.square(np.diff(path, axis=0, prepend=before)).mean(axis=1).sum(axis=0)
            journal.keep(travel)
        return max((self.n_steps * variances[travel > 0] / travel[travel > 0]).tolist(), default=np.inf)

    def draws(self, n_draws: int, thinning: int, journal: Journal) -> Particles:
        """Chain after chain."""
        so_far, done = journal.recall((None, 0))
        kept, total = Rows(so_far), n_draws * thinning
        while done < total:
            path = self._advance(total - done)
            kept.extend(path[np.arange((-done - 1) % thinning, path.size, thinning)])
            done += path.size
            journal.keep((kept.filled, done))
            self._trials.report(done / total)
        return Particles(*(np.concatenate(field.swapaxes(0, 1)) for field in kept.filled))

    def _advance(self, most_steps: int) -> Particles:
        path, n_moves = self._trials.walk(self._walk, self._current, most_steps, self._threshold)
        self._current, self.n_steps, self.n_moves = path[-1], self.n_steps + path.size, self.n_moves + n_moves
        return path


def _walk(trials: Trials, goal: Goal, population: smc.Population) -> Walk:
    space, points = trials.problem.space, population.particles.points
    if not goal.proposals:
        scale = min(1.0, 2.38 / math.sqrt(max(len(space.continuous), 1)))
        return Walk(spread=scale * spread_of(smc.positions_of(space, points), population.weights), steps=None)
    own = np.linalg.norm(spread_of(points[:, space.continuous], population.weights), axis=1)
    steps = [goal.proposals.get(place, sd) for place, sd in zip(space.continuous, own, strict=True)]
    return Walk(spread=None, steps=np.array(steps))
