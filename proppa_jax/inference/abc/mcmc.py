"""ABC-MCMC (Marjoram, Molitor, Plagnol and Tavaré, 2003), in many chains at once.

The chains start from a sequential sampler's population, so each satisfies the threshold and needs no
burn-in. A rejection leaves a chain where it was, so a batch tries several steps from the same point and
the chain takes the first that passes: exactly the chain that would have tried them in turn.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from proppa_jax.errors import ProppaError
from proppa_jax.inference.abc import smc
from proppa_jax.inference.abc.goal import Goal, Sample, out_of_budget
from proppa_jax.inference.abc.proposals import Walk, spread_of
from proppa_jax.inference.abc.trials import Particles, Trials

# Between two draws, a chain's squared moves add up to this many posterior variances in each parameter.
_TRAVEL_PER_DRAW = 4
_PILOT_STEPS = 4096

Stepper = Callable[[np.ndarray], Particles]


def sample(trials: Trials, goal: Goal) -> Sample:
    n_chains = _chain_count(goal)
    # With no eps, the descent must leave enough of the budget for the thinned chains.
    population, stopped, thresholds = smc.descend(trials, replace(goal, n_samples=_TRAVEL_PER_DRAW * goal.n_samples))
    fallback = smc.resampled(trials, goal, population, stopped, thresholds)
    if not trials.remaining or (goal.eps is not None and population.threshold > goal.threshold):
        return fallback

    def members(n: int) -> Particles:
        return population.particles[trials.rng.permutation(smc.resample(trials.rng, population.weights, n))]

    trials.bar.stage(f"{n_chains} chains")
    step = _stepper(trials, goal, population)
    n_pilot = int(np.clip(20 / population.acceptance_rate, _PILOT_STEPS, 16 * _PILOT_STEPS))
    rate, steps_per_variance = _pilot(step, members(min(n_pilot, trials.remaining // 10 + 1)).points)
    thinning = int(max(1, min(_TRAVEL_PER_DRAW * steps_per_variance, trials.remaining / (2 * goal.n_samples))))
    n_ahead = int(np.clip(1 / rate, 1, thinning))
    draws, rate = _run_chains(trials, step, members(n_chains), goal.n_samples // n_chains, thinning, n_ahead)
    if not draws.size:
        return fallback
    complete = draws.size == goal.n_samples
    return Sample(
        draws=draws,
        threshold=population.threshold,
        acceptance_rate=rate,
        stopped=stopped if complete else out_of_budget(trials.max_simulations),
        complete=complete,
        n_chains=n_chains,
        details={"thinning": thinning},
    )


def _chain_count(goal: Goal) -> int:
    if goal.n_chains is None:
        most = int(np.clip(goal.n_samples // 250, 4, 128))
        return max(n for n in range(1, most + 1) if goal.n_samples % n == 0)
    if goal.n_samples % goal.n_chains:
        raise ProppaError(f"{goal.n_chains} chains cannot share {goal.n_samples} draws equally.")
    return goal.n_chains


def _stepper(trials: Trials, goal: Goal, population: smc.Population) -> Stepper:
    """A function that tries one step from each of some points."""
    space, points = trials.problem.space, population.particles.points
    spread = steps = None
    if goal.proposals:
        own = np.linalg.norm(spread_of(points[:, space.continuous], population.weights), axis=1)
        steps = np.array([goal.proposals.get(space.names[p], sd) for p, sd in zip(space.continuous, own, strict=True)])
    else:
        size = max(len(space.continuous), 1)
        spread = spread_of(smc.positions_of(space, points), population.weights) * min(1.0, 2.38 / np.sqrt(size))

    def step(origins: np.ndarray) -> Particles:
        size, batches = trials.batch_size(len(origins)), []
        for first in range(0, len(origins), size):
            n = min(size, len(origins) - first)
            lanes = origins.take(first + np.arange(trials.batch_size(n)), axis=0, mode="clip")
            batches.append(trials.run(Walk(lanes, spread, steps), n, population.threshold))
        return Particles.joined(batches)

    return step


def _pilot(step: Stepper, origins: np.ndarray) -> tuple[float, float]:
    """The acceptance rate, and the steps that the slowest parameter takes to travel its own variance."""
    tried = step(origins)
    moved = np.isfinite(tried.distances)
    rate = (moved.sum() + 1) / (len(moved) + 1)
    travel = np.square(tried.points - origins)[moved].sum(axis=0) / len(moved)
    return rate, max((origins.var(axis=0)[travel > 0] / travel[travel > 0]).tolist(), default=1 / rate)


def _run_chains(
    trials: Trials, step: Stepper, current: Particles, n_draws: int, thinning: int, n_ahead: int
) -> tuple[Particles, float]:
    """The draws, chain after chain, and the acceptance rate. If the budget runs out there are fewer."""
    n_chains, goal = current.size, n_draws * thinning
    draws = current[np.repeat(np.arange(n_chains)[:, None], n_draws, axis=1)]
    n_steps, n_moves = np.zeros(n_chains, int), 0
    while (live := np.flatnonzero(n_steps < goal)).size and trials.remaining >= len(live) * n_ahead:
        tried = step(np.repeat(current.points[live], n_ahead, axis=0))
        passed = np.isfinite(tried.distances).reshape(len(live), n_ahead)
        moved, first = passed.any(axis=1), passed.argmax(axis=1)
        # Draw j is the state after (j + 1) * thinning - 1 steps. A round passes at most one such point.
        slot = n_steps[live] // thinning
        n_steps[live] += np.where(moved, first + 1, n_ahead)
        drawn = n_steps[live] // thinning > slot
        accepted = tried[np.flatnonzero(moved) * n_ahead + first[moved]]
        for stored, state, new in zip(draws, current, accepted, strict=True):
            stored[live[drawn], slot[drawn]] = state[live[drawn]]
            state[live[moved]] = new
        n_moves += moved.sum()
        trials.report(n_steps.mean() / goal)
    kept = draws[:, : n_steps.min() // thinning]
    return Particles(*(np.concatenate(field) for field in kept)), n_moves / max(n_steps.sum(), 1)
