"""Batches of trials on the device, with the account of what they cost and which were cut off."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.errors import ProppaError, RunError
from proppa_jax.executors.host import Compiled, batch_size
from proppa_jax.inference.abc.comparison import Comparison
from proppa_jax.inference.progress import Bar
from proppa_jax.inference.space import Space
from proppa_jax.simulation.failures import failure_text
from proppa_jax.simulation.generator import path_seeds, scramble
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.status import Status

_AT_THE_CAP = (Status.EVENT_BUDGET, Status.UNSETTLED)
_PILOT_SIZE, _AUDIT_SIZE = 256, 16
# Padding a small batch costs less than compiling another size.
_SMALLEST_BATCH = 4096
# If this many trials fail before one succeeds, the model cannot be simulated.
_PATIENCE = 4096


class Particles(NamedTuple):
    points: Any  # (particle, parameter)
    distances: Any
    n_events: Any

    def __getitem__(self, which: Any) -> "Particles":  # type: ignore[override]
        return Particles(*(field[which] for field in self))

    @property
    def size(self) -> int:
        return len(self.distances)

    @staticmethod
    def joined(parts: Iterable["Particles"]) -> "Particles":
        return Particles(*map(np.concatenate, zip(*parts, strict=True)))


class Prior(NamedTuple):
    """A proposal is a tree of arrays with a `draw`, which gives a point and whether to simulate it."""

    def draw(self, space: Space, seed: jax.Array) -> tuple[jax.Array, Any]:
        return space.draw(seed), True


class Problem:
    """The compiled functions of one model and data set. `describe` counts failures by their reason.

    A trial whose budget of events is negative is padding, and is not simulated.
    """

    def __init__(self, space: Space, comparison: Comparison, describe: Callable[..., Counter[str]]) -> None:
        self.space, self.comparison, self.describe = space, comparison, describe
        self.propose = Compiled(self._propose)
        self.measure = Compiled(self._measure)
        self.walk = Compiled(self._walk)
        self.deviations = Compiled(self._deviations)

    def _propose(
        self, proposal: Any, seed: jax.Array, index: jax.Array, budgets: jax.Array
    ) -> tuple[Any, ...]:
        seeds = path_seeds(seed, index)
        points, wanted = jax.vmap(partial(proposal.draw, self.space))(scramble(~seeds))
        return seeds, points, jnp.where(wanted, budgets, -1)

    def _measure(self, seeds: Any, points: Any, budgets: Any, threshold: Any, weights: Any) -> Any:
        def one(seed: jax.Array, point: jax.Array, budget: jax.Array) -> Any:
            return self.comparison.distance(seed, self.space.named(point), budget, threshold, weights)

        return jax.vmap(one)(seeds, points, budgets)

    def _walk(
        self, walk: Any, start: Particles, seed: Any, index: Any, budgets: Any, threshold: Any, weights: Any
    ) -> Any:
        def step(current: Particles, row: tuple[jax.Array, jax.Array]) -> tuple[Particles, Any]:
            seeds, budgets = row
            points, wanted = jax.vmap(partial(walk.draw, self.space))(scramble(~seeds), current.points)
            distances, ending = self._measure(
                seeds, points, jnp.where(wanted, budgets, -1), threshold, weights
            )
            moved = (ending.status == 0) & (distances < threshold)
            current = Particles(
                jnp.where(moved[:, None], points, current.points),
                jnp.where(moved, distances, current.distances),
                jnp.where(moved, ending.n_events, current.n_events),
            )
            return current, (current, moved, wanted, distances, ending)

        return jax.lax.scan(step, start, (path_seeds(seed, index), budgets))[1]

    def _deviations(self, seeds: Any, points: Any, budgets: Any) -> jax.Array:
        return jax.vmap(self.comparison.deviations)(seeds, jax.vmap(self.space.named)(points), budgets)


class Trials:
    """One run's use of a problem. Each trial has its own stream, fixed by the seed and its number."""

    def __init__(self, problem: Problem, seed: int, max_simulations: int, max_events: int, bar: Bar) -> None:
        self.problem, self.max_simulations, self.max_events, self.bar = (
            problem,
            max_simulations,
            max_events,
            bar,
        )
        self.rng = np.random.default_rng(seed)
        self.weights = np.ones(problem.comparison.n_scales)
        self.n_simulations = self._n_proposed = 0
        self._seed = np.uint64(seed)
        self.forget_failures()

    def forget_failures(self) -> None:
        self.cut_off: Counter[str] = Counter()
        self._capped: list[tuple[np.uint64, np.ndarray]] = []
        self.n_over_budget = self._n_measured = 0

    @property
    def remaining(self) -> int:
        return self.max_simulations - self.n_simulations

    def run(self, proposal: Any, n_wanted: float, threshold: float) -> Particles:
        """One batch, of `n_wanted` trials at most. A distance that does not pass is infinite."""
        seeds, points, budgets, n = self._propose(proposal, n_wanted)
        measured = self.problem.measure(seeds, points, budgets, np.float64(threshold), self.weights)
        seeds, points, budgets, distances, ending = _first(n, (seeds, points, budgets, *measured))
        self._account(budgets >= 0, distances, ending)
        capped = np.flatnonzero(np.isin(ending.status, _AT_THE_CAP) & (budgets >= 0))
        self._capped += [
            (seeds[trial], points[trial].copy()) for trial in capped[: _AUDIT_SIZE - len(self._capped)]
        ]
        passed = (ending.status == 0) & (distances < threshold)
        return Particles(points, np.where(passed, distances, np.inf), ending.n_events)

    def walk(self, walk: Any, start: Particles, most_steps: int, threshold: float) -> tuple[Particles, int]:
        """One batch of Metropolis steps. Returns the states (step, chain) and the number of moves."""
        n_rows = max(1, self._batch_size(self.max_simulations) // start.size)
        n = min(n_rows, most_steps)
        index, budgets = (
            array.reshape(n_rows, -1) for array in self._number(n * start.size, n_rows * start.size)
        )
        walked = self.problem.walk(
            walk, start, self._seed, index, budgets, np.float64(threshold), self.weights
        )
        states, moved, *outcomes = _first(n, walked)
        self._account(*jax.tree.map(np.ravel, outcomes))
        return states, int(moved.sum())

    def capped_look_plausible(self, max_events: int) -> bool:
        """Whether any of the first trials that met the cap beats the prior's median under a higher one."""
        size = self._batch_size(_AUDIT_SIZE)
        if not self._capped or self.remaining < 8 * _AUDIT_SIZE:
            return False
        distances = self.run(Prior(), 4 * _AUDIT_SIZE, np.inf).distances
        median = np.median(distances[np.isfinite(distances)]) if np.isfinite(distances).any() else np.inf
        seeds, points = (
            np.array(part).take(np.arange(size), 0, mode="clip") for part in zip(*self._capped, strict=True)
        )
        budgets = np.where(np.arange(size) < len(self._capped), max_events, -1)
        distances, ending = self.problem.measure(
            seeds, points, budgets, np.nextafter(median, np.inf), self.weights
        )
        self.n_simulations += len(self._capped)
        return bool(np.any((np.asarray(ending.status) == 0) & (np.asarray(distances) <= median)))

    def fix_scales(self) -> None:
        """Weigh each part of the distance by the inverse of its median size under the prior."""
        n_wanted = min(_PILOT_SIZE, self.remaining // 10)
        if not self.weights.size or not n_wanted:
            return
        pilots: list[np.ndarray] = []
        while (n_done := sum(len(pilot) for pilot in pilots)) < n_wanted:
            *batch, n = self._propose(Prior(), n_wanted - n_done)
            pilots.append(np.asarray(self.problem.deviations(*batch))[:n])
        self.n_simulations += n_wanted
        for part, sizes in enumerate(np.concatenate(pilots).T):
            sizes = sizes[np.isfinite(sizes)]
            if sizes.any():
                self.weights[part] = 1 / (np.median(sizes) or sizes.mean())

    def report(self, fraction: float) -> None:
        self.bar.update(fraction, f"{self.n_simulations:,} simulations")

    def _batch_size(self, n_wanted: float) -> int:
        return batch_size(max(int(n_wanted), _SMALLEST_BATCH), self.problem.comparison.bytes_per_trial)

    def _number(self, n: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers and budgets of the next `n` trials, padded to `size`."""
        lanes, first = np.arange(size), self._n_proposed
        self._n_proposed += n
        return first + lanes, np.where(lanes < n, self.max_events, -1)

    def _propose(self, proposal: Any, n_wanted: float) -> tuple[Any, Any, Any, int]:
        size = self._batch_size(n_wanted)
        n = min(size, max(int(n_wanted), 1), self.remaining)
        arguments = (proposal, self._seed, *self._number(n, size))
        seeds, points, budgets = self.problem.propose.for_arguments(*arguments)(*arguments)
        return seeds, points, budgets, n

    def _account(self, simulated: np.ndarray, distances: np.ndarray, ending: Ending) -> None:
        status = ending.status * simulated
        if (distances[ending.status == 0] < 0).any():
            raise ProppaError(f"distance must not be negative, but it gave {np.nanmin(distances):g}.")
        self.n_simulations += int(simulated.sum())
        self._n_measured += int(simulated.sum())
        self.n_over_budget += int(np.isin(status, _AT_THE_CAP).sum())
        self.cut_off += self.problem.describe(status, ending.culprit, self.max_events)
        self.cut_off += Counter(
            {"had an undefined distance": int(np.isnan(distances[ending.status == 0]).sum())}
        )
        if self.cut_off.total() >= max(_PATIENCE, self._n_measured):
            raise self.failure()

    def failure(self) -> RunError:
        return RunError(f"No simulation could be compared with the data: {failure_text(self.cut_off)}.")


def _first(n: int, arrays: Any) -> Any:
    return jax.tree.map(lambda array: np.asarray(array)[:n], arrays)
