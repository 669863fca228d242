"""Many fits, in rounds of chunks. A fit that needs more states or more care goes on to the next round."""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import jax
import numpy as np

from proppa_jax.errors import ProppaError, RunError
from proppa_jax.executors.devices import replicated
from proppa_jax.executors.host import batch_size, interruptibly
from proppa_jax.inference import gradient_fit, modes
from proppa_jax.inference.checkpoint import Checkpoint
from proppa_jax.inference.nuts import Tuning
from proppa_jax.inference.progress import Bar
from proppa_jax.likelihood.joint import effort
from proppa_jax.master_equation.states import SpaceTooLarge
from proppa_jax.network.network import Network
from proppa_jax.workflow import chains, histograms, padding
from proppa_jax.workflow.attempts import Attempt, Method, Task, attempt_all
from proppa_jax.workflow.data_sets import DataSet
from proppa_jax.workflow.lanes import Lanes, compile_for
from proppa_jax.workflow.results import BAD_DATA, FAILED, Fit
from proppa_jax.workflow.search import Candidates

# On a CPU every chunk has room for this many fits, so that no rounding depends on the size of the job.
_CPU_FITS, _FEWEST_ACCELERATOR_FITS = 16, 64


@dataclass(frozen=True)
class Job:
    network: Network
    method: str
    data_sets: Sequence[DataSet]
    alone: Callable[[DataSet, int], Fit]  # fits one data set by itself, from a seed
    tuning: Tuning | None  # None for a method that has no batches
    is_adaptive: bool = True
    options: padding.Options = ()  # the likelihood's


class _Chunk(NamedTuple):
    tasks: list[Task]
    capacity: int


def fit_all(job: Job, saved: Checkpoint, bar: Bar) -> list[Fit]:
    return _Run(job, saved, bar).fits()


class _Run:
    def __init__(self, job: Job, saved: Checkpoint, bar: Bar) -> None:
        self._job, self._saved, self._bar = job, saved, bar
        # What came of each round for each data set. A resumed job replays them, and so forms the same chunks.
        self._outcomes: dict[str, Fit | Attempt] = dict(saved.load() or {})
        self._n_finished = sum(isinstance(outcome, Fit) for outcome in self._outcomes.values())
        self._under_way: dict[int, float] = {}
        self._lock, self._stop, self._round = threading.Lock(), threading.Event(), 0
        self._method = _method(job, job.tuning, saved.seed) if job.tuning else None

    def fits(self) -> list[Fit]:
        states: list[Fit | Attempt] = [
            Fit(BAD_DATA, each.fault) if each.fault else Attempt(is_alone=not self._can_batch(each))
            for each in self._job.data_sets
        ]
        self._n_finished += sum(isinstance(state, Fit) for state in states)
        for self._round in count():
            waiting = {place: state for place, state in enumerate(states) if isinstance(state, Attempt)}
            if not waiting:
                break
            # Fits on their own are slow, so they keep no batch waiting.
            if batched := {place: attempt for place, attempt in waiting.items() if not attempt.is_alone}:
                self._in_batches(batched)
            else:
                self._one_at_a_time(waiting)
            for place in batched or waiting:
                states[place] = self._outcomes[self._key(place)]
        return [state for state in states if isinstance(state, Fit)]

    def _can_batch(self, data_set: DataSet) -> bool:
        job = self._job
        return bool(job.tuning) and (
            job.method != "exact" or histograms.can_batch(job.network, data_set.observations)
        )

    def _one_at_a_time(self, waiting: dict[int, Attempt]) -> None:
        self._bar.stage("Fitting one at a time")
        for place in filter(self._is_due, waiting):
            self._show()
            data_set = self._job.data_sets[place]
            try:
                fit = self._job.alone(data_set, self._seed(data_set))
            except ProppaError as error:
                fit = _refused(error)
            self._record({place: fit})

    def _in_batches(self, waiting: dict[int, Attempt]) -> None:
        if not any(map(self._is_due, waiting)):
            return
        assert self._method
        self._bar.stage("Compiling")
        buckets: dict[Any, list[Task]] = {}
        refused: dict[int, Fit | Attempt] = {}
        for place, attempt in waiting.items():
            try:
                task = self._task(place, attempt)
                buckets.setdefault(task.data.bucket, []).append(task)
            except ProppaError as error:
                refused[place] = _refused(error)
        self._record({place: fit for place, fit in refused.items() if self._is_due(place)})
        # Several devices must keep one order.
        n_threads = _n_cores() if jax.default_backend() == "cpu" and not replicated() else 1
        ordered = sorted(buckets.values(), key=lambda tasks: tasks[0].data.scorer.width)
        chunks = [chunk for tasks in ordered for chunk in self._chunks(tasks, n_threads)]
        tuning, network = self._method.tuning, self._job.network
        for tasks, capacity in chunks:
            compile_for(network, tasks[0].data, capacity, capacity * tuning.n_chains)
            chains.compile_for(capacity * tuning.n_chains, len(network.priors), tuning.max_tree_depth)
        self._bar.stage("Fitting again" if self._round else "Fitting")
        try:
            interruptibly(self._attempt, chunks, n_threads)
        except BaseException:
            self._stop.set()
            raise

    def _task(self, place: int, attempt: Attempt) -> Task:
        job, data_set, horizons = self._job, self._job.data_sets[place], np.zeros(0)
        data = data_set.observations
        if job.method == "exact":
            padded = histograms.for_exact(job.network, data[0], Counter(attempt.doubled), job.options)
        else:
            padded = padding.for_moments(job.network, job.method, data, job.options)
        if job.method == "ode":
            times = np.concatenate([kind.times[~np.isnan(kind.values).all(axis=2)] for kind in data])
            horizons = np.quantile(times, modes.EARLY_SHARES)
        return Task(place, attempt, padded, horizons.tolist(), self._seed(data_set))

    def _chunks(self, tasks: list[Task], n_threads: int) -> list[_Chunk]:
        """Of those tasks of one bucket that are still due."""
        assert self._method
        due, n_chains = [task for task in tasks if self._is_due(task.place)], self._method.tuning.n_chains
        if jax.default_backend() == "cpu":
            capacity, length = _CPU_FITS, min(_CPU_FITS, len(due) // n_threads + 1)
        else:
            scorer, arrays = tasks[0].data
            n_numbers = scorer.width + 8 * sum(leaf.size for leaf in jax.tree.leaves(arrays))
            n_lanes = batch_size(len(tasks) * n_chains, 8 * n_numbers * (1 + self._method.prior.size))
            wanted = padding.rung(len(tasks), _FEWEST_ACCELERATOR_FITS, 2)
            capacity = length = max(1, min(wanted, n_lanes * jax.device_count() // n_chains))
        return [_Chunk(due[first : first + length], capacity) for first in range(0, len(due), length)]

    def _attempt(self, chunk: _Chunk) -> None:
        assert self._method
        tasks, capacity = chunk
        n_lanes = capacity * self._method.tuning.n_chains

        def progress(share: float) -> None:
            with self._lock:
                self._under_way[tasks[0].place] = share * len(tasks)
                self._show()

        try:
            lanes = Lanes(self._job.network, [task.data for task in tasks], capacity, n_lanes, self._stop)
            outcomes = attempt_all(self._method, lanes, tasks, progress)
        except np.linalg.LinAlgError:
            outcomes = [Fit(FAILED, "Its posterior is too narrow in some direction to find its shape.")]
            if len(tasks) > 1:
                # Halving finds the data set that is to blame.
                self._attempt(_Chunk(tasks[::2], capacity))
                return self._attempt(_Chunk(tasks[1::2], capacity))
        self._record({task.place: outcome for task, outcome in zip(tasks, outcomes, strict=True)})

    def _record(self, outcomes: dict[int, Fit | Attempt]) -> None:
        with self._lock:
            for place, outcome in outcomes.items():
                self._outcomes[self._key(place)] = outcome
                self._under_way.pop(place, None)
                self._n_finished += isinstance(outcome, Fit)
            # A mistyped option makes all data bad, and must not bind the corrected run.
            kept = self._outcomes.values()
            if outcomes and not all(isinstance(each, Fit) and each.status == BAD_DATA for each in kept):
                self._saved.keep(dict(self._outcomes))
            self._show()

    def _show(self) -> None:
        total = len(self._job.data_sets)
        share = (self._n_finished + sum(self._under_way.values())) / total
        self._bar.update(share, f"{self._n_finished:,} of {total:,}")

    def _key(self, place: int) -> str:
        return f"{self._round}/{place}"

    def _is_due(self, place: int) -> bool:
        return self._key(place) not in self._outcomes

    def _seed(self, data_set: DataSet) -> int:
        digest = hashlib.sha256(f"{self._saved.seed} {data_set.label}".encode(errors="replace")).digest()
        return int.from_bytes(digest[:6])


def _method(job: Job, tuning: Tuning, seed: int) -> Method:
    network = job.network
    prior = gradient_fit.density_for(network, None)
    positions = modes.draw_candidates(prior, np.random.default_rng(seed))
    costs = effort(network, prior.params(positions)) if job.method == "exact" else np.zeros(len(positions))
    prior.points(np.zeros((tuning.n_chains * tuning.n_draws, prior.size)))  # compiled here, for the threads
    return Method(prior, Candidates(positions, costs), tuning, job.is_adaptive)


def _refused(error: ProppaError) -> Fit:
    if isinstance(error, SpaceTooLarge):
        return Fit(FAILED, f"{error} Or raise max_states.")
    return Fit(FAILED if isinstance(error, RunError) else BAD_DATA, str(error))


def _n_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
