"""Run an ABC sampler, with a cap on events that is high enough for the paths that matter."""

from dataclasses import replace
from functools import partial

import numpy as np

from proppa_jax.inference.abc import mcmc, rejection, smc
from proppa_jax.inference.abc.goal import Goal, Sample
from proppa_jax.inference.abc.trials import Prior, Problem, Trials
from proppa_jax.inference.journal import Journal
from proppa_jax.inference.progress import Bar

SAMPLERS = {"abc-smc": smc.sample, "abc-rejection": rejection.sample, "abc-mcmc": mcmc.sample}

# A wide prior holds explosive paths, which a low cap makes cheap.
_FIRST_CAP, _LAST_CAP = 10**6, 10**9
_HEADROOM = 10
_PROBE_SIZE = 16


def run(
    method: str,
    problem: Problem,
    goal: Goal,
    seed: int,
    max_simulations: int,
    max_events: int | None,
    bar: Bar,
    journal: Journal,
) -> tuple[Sample, Trials]:
    """With no `max_events`, the run is repeated under a higher cap while paths that matter may meet it."""
    trials = Trials(problem, seed, max_simulations, _FIRST_CAP if max_events is None else max_events, bar)

    def can_raise_cap() -> bool:
        return max_events is None and trials.max_events < _LAST_CAP

    def probe(journal: Journal) -> None:
        journal.recall()
        while can_raise_cap() and trials.remaining > 100 * _PROBE_SIZE:
            trials.forget_failures()
            trials.run(Prior(), _PROBE_SIZE, np.inf)
            if trials.n_over_budget < _PROBE_SIZE:
                break
            trials.max_events *= _HEADROOM
            journal.keep()

    journal = journal.carrying(trials)
    journal.once("probe", probe)
    rounds = journal.part("rounds")
    rounds.recall()
    while True:
        spent = trials.n_simulations
        if goal.eps is None:
            rounds.once("scales", lambda _: trials.fix_scales())
        sample = rounds.once("sample", partial(SAMPLERS[method], trials, goal))
        higher = min(_LAST_CAP, trials.max_events * _HEADROOM**2)
        biased = bool(trials.n_over_budget and _HEADROOM * sample.draws.n_events.max() > trials.max_events)
        biased = biased or (can_raise_cap() and trials.capped_look_plausible(higher))
        if not (biased and can_raise_cap() and trials.remaining > trials.n_simulations - spent):
            return replace(sample, cap_matters=biased), trials
        trials.max_events = higher
        trials.forget_failures()
        rounds.keep()
