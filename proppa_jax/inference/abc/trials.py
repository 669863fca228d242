"""Batches of trials on the device, with the account of what they cost and which were cut off."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.errors import ProppaError, RunError
from proppa_jax.executors.devices import spread
from proppa_jax.executors.host import Compiled, batch_size
from proppa_jax.formats.trees import storable
from proppa_jax.inference.abc.comparison import Comparison
from proppa_jax.inference.abc.sifting import Sieve
from proppa_jax.inference.journal import CarriedGenerator
from proppa_jax.inference.progress import Bar
from proppa_jax.inference.space import Space
from proppa_jax.simulation.failures import failure_text
from proppa_jax.simulation.generator import path_seeds, scramble

_PILOT_SIZE, _AUDIT_SIZE = 256, 16
# Padding a small batch costs less than compiling another size.
_SMALLEST_BATCH = 4096
# If this many trials fail before one succeeds, the model cannot be simulated.
_PATIENCE = 4096
_COUNTERS = ("n_simulations", "n_over_budget", "max_events", "_n_proposed", "_n_measured")


@storable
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


@storable
class Prior(NamedTuple):
    """A proposal is a tree of arrays with a `draw`, which gives a point and whether to simulate it."""

    def draw(self, space: Space, seed: jax.Array) -> tuple[jax.Array, Any]:
        return space.draw(seed), True


class _Numbering(NamedTuple):
    """The next `n` trials of a run. The device works out their seeds, so the host sends it no array."""

    seed: Any
    first: Any
    n: Any
    max_events: Any
    layout: Any  # empty, with the batch's shape and then an axis of length 0

    def seeds_and_budgets(self) -> tuple[jax.Array, jax.Array]:
        shape = self.layout.shape[:-1]
        lanes = jnp.arange(np.prod(shape)).reshape(shape)
        return path_seeds(self.seed, self.first + lanes), jnp.where(lanes < self.n, self.max_events, -1)


class Problem:
    """The compiled functions of one model and data set. `describe` counts failures by their reason.

    A trial whose budget of events is negative is padding, and is not simulated. All devices share a batch.
    """

    def __init__(self, space: Space, comparison: Comparison, describe: Callable[..., Counter[str]]) -> None:
        self.space, self.comparison, self.describe = space, comparison, describe
        self.propose = Compiled(self._propose, shared=True)
        self.measure = Compiled(self._measure, shared=True)
        self.walk = Compiled(self._walk, shared=True)
        self.deviations = Compiled(self._deviations, shared=True)

    def _propose(self, proposal: Any, numbering: _Numbering) -> tuple[Any, ...]:
        seeds, budgets = numbering.seeds_and_budgets()
        points, wanted = spread(partial(proposal.draw, self.space))(scramble(~seeds))
        return seeds, points, jnp.where(wanted, budgets, -1)

    def _measure(self, seeds: Any, points: Any, budgets: Any, threshold: Any, weights: Any) -> Any:
        return spread(partial(self._distance, threshold, weights))(seeds, points, budgets)

    def _distance(self, threshold: Any, weights: Any, seed: Any, point: Any, budget: Any) -> Any:
        return self.comparison.distance(seed, self.space.named(point), budget, threshold, weights)

    def _walk(self, walk: Any, start: Particles, numbering: _Numbering, threshold: Any, weights: Any) -> Any:
        """A device takes whole chains, so the devices meet once a batch and not at every step."""

        def step(current: Particles, trial: tuple[jax.Array, jax.Array]) -> tuple[Particles, Any]:
            seed, budget = trial
            point, wanted = walk.draw(self.space, scramble(~seed), current.points)
            budget = jnp.where(wanted, budget, -1)
            distance, ending = self._distance(threshold, weights, seed, point, budget)
            moved = (ending.status == 0) & (distance < threshold)
            proposed = Particles(point, distance, ending.n_events)
            current = jax.tree.map(partial(jnp.where, moved), proposed, current)
            return current, (current, budget, distance, ending)

        def swapped(tree: Any) -> Any:
            return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)

        chains = spread(lambda first, trials: jax.lax.scan(step, first, trials)[1])
        return swapped(chains(start, swapped(numbering.seeds_and_budgets())))

    def _deviations(self, seeds: Any, points: Any, budgets: Any) -> jax.Array:
        return spread(self.comparison.deviations)(seeds, jax.vmap(self.space.named)(points), budgets)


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

    def snapshot(self) -> dict[str, Any]:
        return {
            **{name.strip("_"): getattr(self, name) for name in _COUNTERS},
            "rng": CarriedGenerator(self.rng).snapshot(),
            "weights": self.weights.copy(),
            "cut_off": dict(self.cut_off),
            "capped": list(self._capped),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        vars(self).update({name: snapshot[name.strip("_")] for name in _COUNTERS})
        CarriedGenerator(self.rng).restore(snapshot["rng"])
        self.weights, self.cut_off = snapshot["weights"].copy(), Counter(snapshot["cut_off"])
        self._capped = list(snapshot["capped"])

    @property
    def remaining(self) -> int:
        return self.max_simulations - self.n_simulations

    def run(self, proposal: Any, n_wanted: float, threshold: float) -> tuple[Particles, int]:
        """One batch, of `n_wanted` trials at most. Returns those that passed, and how many there were."""
        seeds, points, budgets, n = self._propose(proposal, n_wanted)
        distances, ending = self.problem.measure(seeds, points, budgets, np.float64(threshold), self.weights)
        self._account(sieve := Sieve(n, budgets, distances, ending, threshold))
        if sieve.tally.n_capped and (room := _AUDIT_SIZE - len(self._capped)):
            self._capped += zip(*sieve.capped((seeds, points), room), strict=True)
        return sieve.passed(Particles(points, distances, ending.n_events)), n

    def walk(self, walk: Any, start: Particles, most_steps: int, threshold: float) -> tuple[Particles, int]:
        """One batch of Metropolis steps. Returns the states (step, chain) and the number of moves."""
        n_rows = max(1, self._batch_size(self.max_simulations) // start.size)
        n = min(n_rows, most_steps)
        numbering = self._number(n * start.size, n_rows, start.size)
        walked = self.problem.walk(walk, start, numbering, np.float64(threshold), self.weights)
        states, budgets, distances, ending = walked
        self._account(sieve := Sieve(n * start.size, budgets, distances, ending, threshold))
        return Particles(*(np.asarray(field)[:n] for field in states)), sieve.tally.n_passed

    def capped_look_plausible(self, max_events: int) -> bool:
        """Whether any of the first trials that met the cap beats the prior's median under a higher one."""
        size = self._batch_size(_AUDIT_SIZE)
        if not self._capped or self.remaining < 8 * _AUDIT_SIZE:
            return False
        passed, _ = self.run(Prior(), 4 * _AUDIT_SIZE, np.inf)
        median = np.median(passed.distances) if passed.size else np.inf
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

    def _number(self, n: int, *shape: int) -> _Numbering:
        """The next `n` trials, padded to a batch of this shape."""
        counts = np.array([self._n_proposed, n, self.max_events], np.int64)
        self._n_proposed += n
        return _Numbering(self._seed, counts[0], counts[1], counts[2], np.empty((*shape, 0)))

    def _propose(self, proposal: Any, n_wanted: float) -> tuple[Any, Any, Any, int]:
        size = self._batch_size(n_wanted)
        n = min(size, max(int(n_wanted), 1), self.remaining)
        arguments = (proposal, self._number(n, size))
        seeds, points, budgets = self.problem.propose.for_arguments(*arguments)(*arguments)
        return seeds, points, budgets, n

    def _account(self, sieve: Sieve) -> None:
        tally = sieve.tally
        if tally.least_distance < 0:
            raise ProppaError(f"distance must not be negative, but it gave {tally.least_distance:g}.")
        self.n_simulations += tally.n_simulated
        self._n_measured += tally.n_simulated
        self.n_over_budget += tally.n_capped
        for status, culprit, count in sieve.failures():
            [reason] = self.problem.describe(np.array([status]), np.array([culprit]), self.max_events)
            self.cut_off[reason] += count
        self.cut_off += Counter({"had an undefined distance": tally.n_undefined})
        if self.cut_off.total() >= max(_PATIENCE, self._n_measured):
            raise self.failure()

    def failure(self) -> RunError:
        return RunError(f"No simulation could be compared with the data: {failure_text(self.cut_off)}.")
