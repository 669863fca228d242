"""One attempt at each fit of a chunk: find the modes, check any truncation, sample, and judge the draws."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from proppa_jax.formats.trees import storable
from proppa_jax.inference import gradient_fit
from proppa_jax.inference.density import Density
from proppa_jax.inference.nuts import Tuning
from proppa_jax.inference.posterior import LARGEST_R_HAT, summary_columns
from proppa_jax.likelihood.exact_filter import FAILURES, Failure
from proppa_jax.master_equation.states import entry_bits
from proppa_jax.simulation.failures import failure_text
from proppa_jax.workflow.chains import Chains, Trace
from proppa_jax.workflow.lanes import Lanes
from proppa_jax.workflow.padding import Padded
from proppa_jax.workflow.results import DOUBTFUL, FAILED, OK, STATISTICS, Fit
from proppa_jax.workflow.search import Candidates, Modes, find_modes, product

# Gradients for each iteration, on average. They bound how long one fit can hold up its chunk.
_BUDGET, _CAREFUL_BUDGET = 48, 256
_MOST_GUESSES, _MOST_BLAMED_POINTS = 3, 4
# A truncation must serve this many standard deviations around each mode.
_REACH = 4
_LEAST_EFFICIENCY = 0.05
_OUTSIDE = FAILURES[Failure.OUTSIDE - 1]


@storable
@dataclass(frozen=True)
class Attempt:
    """How a fit is to be tried next."""

    is_careful: bool = False
    doubled: tuple[int, ...] = ()  # an entry of the state for each doubling of its truncation
    n_guesses: int = 0  # how often the truncation grew because the data looked impossible
    is_alone: bool = False  # whether it needs a program of its own


class Task(NamedTuple):
    place: int  # among the job's data sets
    attempt: Attempt
    data: Padded
    horizons: Sequence[float]
    seed: int


class Method(NamedTuple):
    """What all the fits of a job share."""

    prior: Density  # which has no likelihood
    candidates: Candidates
    tuning: Tuning
    is_adaptive: bool


def attempt_all(
    method: Method, lanes: Lanes, tasks: Sequence[Task], progress: Callable[[float], None]
) -> list[Fit | Attempt]:
    """For each task its fit, or how to try again."""
    with np.errstate(all="ignore"):
        return _Chunk(method, lanes, tasks).run(progress)


class _Chunk:
    def __init__(self, method: Method, lanes: Lanes, tasks: Sequence[Task]) -> None:
        self._method, self._lanes, self._tasks = method, lanes, tasks
        self._is_careful = np.array([task.attempt.is_careful for task in tasks])
        self._streams = [np.random.default_rng([task.seed, task.attempt.is_careful]) for task in tasks]
        self._outcomes: dict[int, Fit | Attempt] = {}

    @property
    def _is_open(self) -> np.ndarray:
        return np.array([fit not in self._outcomes for fit in range(len(self._tasks))])

    def run(self, progress: Callable[[float], None]) -> list[Fit | Attempt]:
        method, horizons = self._method, np.array([task.horizons for task in self._tasks])
        modes = find_modes(self._lanes, method.candidates, horizons, self._is_careful)
        self._explain(np.flatnonzero(modes.n_modes == 0))
        if self._lanes.scorer.cut_entries:
            self._check_surroundings(modes)
        budget = np.where(self._is_careful, _CAREFUL_BUDGET, _BUDGET if method.is_adaptive else np.inf)
        chains = Chains(self._lanes, modes, self._tunings(modes), self._streams, budget)
        for stage in range(3):
            progress(0.1 * (1 + stage))
            self._check(chains.warm_up(stage, self._is_open))
        self._check(trace := chains.sample(self._is_open, lambda share: progress(0.4 + 0.6 * share)))
        if (fits := np.flatnonzero(self._is_open)).size:
            table = summary_columns(np.moveaxis(trace.position[fits], 0, 2))
            for row, fit in enumerate(fits.tolist()):
                r_hat = table["r_hat"][row] if "r_hat" in table else np.ones(self._lanes.size)
                self._outcomes[fit] = self._judged(fit, trace, modes, r_hat, table["ess"][row])
        return [self._outcomes[fit] for fit in range(len(self._tasks))]

    def _tunings(self, modes: Modes) -> list[Tuning]:
        usual = self._method.tuning
        tunings = [gradient_fit.careful(usual) if is_careful else usual for is_careful in self._is_careful]
        fits = np.flatnonzero(
            self._is_open & ~self._is_careful & (modes.n_modes == 1) & self._method.is_adaptive
        )
        shape = (gradient_fit.GAUSSIAN_TRIALS, self._lanes.size)
        normals = np.reshape([self._streams[fit].normal(size=shape) for fit in fits], (-1, *shape))
        points = modes.position[fits, :1] + product(modes.spread[fits, :1], normals)
        errors = self._lanes(fits[:, None], points).energy - np.square(normals).sum(axis=-1) / 2
        for fit in fits[errors.std(axis=1) < gradient_fit.GAUSSIAN_ERROR]:
            tunings[fit] = gradient_fit.brief(usual)
        return tunings

    def _explain(self, fits: np.ndarray) -> None:
        """For those with no density anywhere."""
        scorer, positions = self._lanes.scorer, self._method.candidates.positions[-32:]
        for fit, codes in zip(fits.tolist(), self._lanes(fits[:, None], positions).failure, strict=True):
            _, attempt, data, *_ = self._tasks[fit]
            reasons = Counter(scorer.failures[code - 1] if code else "had no finite value" for code in codes)
            outcome: Fit | Attempt = Fit(FAILED, gradient_fit.no_density_text(reasons))
            if impossible := scorer.explain(data.arrays):
                outcome = Fit(FAILED, impossible)
            elif _OUTSIDE in reasons:
                outcome = Attempt(is_alone=True)
            if scorer.hidden_entries and attempt.n_guesses < _MOST_GUESSES:
                doubled = (*attempt.doubled, *scorer.hidden_entries)
                outcome = replace(attempt, doubled=doubled, n_guesses=attempt.n_guesses + 1)
            self._outcomes[fit] = outcome

    def _check_surroundings(self, modes: Modes) -> None:
        """Along each mode's axes, as far as the posterior has any mass."""
        fits, places = np.nonzero(np.arange(modes.energy.shape[1]) < modes.n_modes[:, None])
        axes = modes.spread[fits, places].mT
        steps = [side * _REACH * share * axes for side in (1, -1) for share in (1, 0.7, 0.5, 0.25)]
        points = modes.position[fits, places, None] + np.concatenate([0 * axes[:, :1], *steps], axis=1)
        values = self._lanes(fits[:, None], points)
        is_unserved = (values.failure > 0) & (values.energy < modes.energy[fits, :1] + _REACH**2)
        self._grow(
            {fits[row]: points[row, is_unserved[row]] for row in np.flatnonzero(is_unserved.any(axis=1))}
        )

    def _check(self, trace: Trace) -> None:
        """With a finite density, a failure can only be a truncation that is too small."""
        is_unserved = trace.reports["failure"] > 0
        fits = np.flatnonzero(is_unserved.any(axis=(1, 2))).tolist()
        self._grow({fit: trace.position[fit, is_unserved[fit]] for fit in fits})
        for fit in np.flatnonzero(trace.is_spent & self._is_open).tolist():
            reason = (
                f"Its chains needed over {_CAREFUL_BUDGET} gradients an iteration, and were stopped. "
                "Narrow the priors, or fit it with pj.infer."
            )
            self._outcomes[fit] = self._retry(fit) or Fit(FAILED, reason)

    def _grow(self, unserved: dict[int, np.ndarray]) -> None:
        """Double the entries whose edges are to blame at these positions."""
        if not unserved:
            return
        entries = np.array(self._lanes.scorer.cut_entries)
        points = np.array(
            [np.resize(each, (_MOST_BLAMED_POINTS, each.shape[1])) for each in unserved.values()]
        )
        owners = np.array(list(unserved))[:, None]
        bits = entry_bits(entries.max() + 1)[entries]
        blame = np.transpose([self._lanes(owners, points, watched=bit).failure.any(axis=1) for bit in bits])
        for fit, is_blamed in zip(owners[:, 0].tolist(), blame, strict=True):
            attempt, more = self._tasks[fit].attempt, entries[is_blamed] if is_blamed.any() else entries
            self._outcomes[fit] = replace(attempt, doubled=(*attempt.doubled, *more.tolist()))

    def _retry(self, fit: int) -> Attempt | None:
        attempt = self._tasks[fit].attempt
        if self._method.prior.may_jump:  # which a fit on its own handles better
            return Attempt(is_alone=True)
        return (
            replace(attempt, is_careful=True) if self._method.is_adaptive and not attempt.is_careful else None
        )

    def _judged(
        self, fit: int, trace: Trace, modes: Modes, r_hat: np.ndarray, ess: np.ndarray
    ) -> Fit | Attempt:
        position, reports = trace.position[fit], {name: values[fit] for name, values in trace.reports.items()}
        codes, n_samples = reports["cut_off"].astype(int), position[..., 0].size
        cut_off = Counter(self._lanes.scorer.failures[code - 1] for code in codes[codes > 0])
        n_divergent = int(reports["diverging"].sum()) - cut_off.total()
        if _OUTSIDE in cut_off:
            return Attempt(is_alone=True)
        can_judge = position.shape[1] >= gradient_fit.FEWEST_DRAWS_TO_JUDGE
        is_doubtful = gradient_fit.is_doubtful(r_hat, ess / n_samples, n_divergent / n_samples)
        if can_judge and is_doubtful and (again := self._retry(fit)):
            return again

        def named(flagged: np.ndarray, values: np.ndarray) -> str:
            names = self._method.prior.space.names
            return ", ".join(f"{names[axis]} ({values[axis]:.3g})" for axis in np.flatnonzero(flagged))

        problems, notices = [], []
        if position.shape[1] >= 4 and (stuck := named(~(r_hat < LARGEST_R_HAT), r_hat)):
            problems.append(f"The chains have not mixed: R-hat is too high for {stuck}.")
        if can_judge and (slow := named(~(ess >= _LEAST_EFFICIENCY * n_samples), ess)):
            problems.append(f"The effective sample size is too low for {slow}.")
        if n_divergent > gradient_fit.MOST_DIVERGENCES * n_samples:
            problems.append(f"{n_divergent:,} of {n_samples:,} trajectories diverged.")
        if modes.has_more[fit]:
            problems.append("The posterior has more modes than the chains can jump between.")
        if cut_off:
            notices.append(f"Trajectories were cut off where the likelihood failed: {failure_text(cut_off)}.")
        if modes.n_modes[fit] > 1:
            notices.append(f"The posterior has {modes.n_modes[fit]} separate modes.")
        kept = (reports["diverging"] > 0, -reports["energy"], reports["n_steps"].astype(int))
        statistics = dict(zip(STATISTICS, kept, strict=True))
        points = self._method.prior.points(np.concatenate(position)).reshape(position.shape)
        return Fit(DOUBTFUL if problems else OK, " ".join(problems), points, statistics, tuple(notices))
