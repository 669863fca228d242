"""Rejection ABC: independent draws from the ABC posterior, at the prior's acceptance rate."""

import numpy as np

from proppa_jax.inference.abc.goal import REACHED, Goal, Sample, out_of_budget
from proppa_jax.inference.abc.trials import Particles, Prior, Trials
from proppa_jax.inference.journal import Journal


def sample(trials: Trials, goal: Goal, journal: Journal) -> Sample:
    """The closest draws so far are kept too, as the answer where `eps` is absent or out of reach."""
    n, spent = goal.n_samples, trials.n_simulations
    n_planned = (
        trials.remaining if goal.eps is not None else min(trials.remaining, round(n / goal.min_acceptance))
    )
    trials.bar.stage("Rejection")
    kept, bar, n_tried, n_passed = journal.recall(([], np.inf, 0, 0))
    while n_passed < n and n_tried < n_planned:
        still_needed = 1.1 * (n - n_passed) * max(n_tried, 1) / max(n_passed, 1)
        batch, _ = trials.run(Prior(), min(n_planned - n_tried, still_needed + 16), bar)
        kept = [*kept, batch]
        n_tried, n_passed = trials.n_simulations - spent, n_passed + (batch.distances < goal.threshold).sum()
        if n_passed < n and (sum(part.size for part in kept) >= 1.5 * n or len(kept) > 256):
            kept = [_closest(Particles.joined(kept), n)]
            bar = kept[0].distances.max() if kept[0].size == n else bar
        journal.keep((kept, bar, n_tried, n_passed))
        trials.report(max(n_passed / n, n_tried / n_planned))

    pool = Particles.joined(kept)
    if n_passed >= n:
        # The first to pass, since the closest would be draws for a lower threshold.
        return Sample(
            pool[pool.distances < goal.threshold][:n], goal.threshold, n_passed / n_tried, REACHED, True
        )
    if not pool.size:
        raise trials.failure()
    draws = _closest(pool, n)
    stopped = f"the acceptance rate fell to {goal.min_acceptance:g}"
    return Sample(
        draws[np.arange(n) * draws.size // n],
        threshold=np.nextafter(draws.distances.max(), np.inf),
        acceptance_rate=draws.size / n_tried,
        stopped=stopped if trials.remaining else out_of_budget(trials.max_simulations),
        complete=goal.eps is None and draws.size == n,
    )


def _closest(pool: Particles, n: int) -> Particles:
    return pool[np.sort(np.argsort(pool.distances, kind="stable")[:n])]
