"""The chains of a chunk of fits: their starts, their warm-up and their draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from proppa_jax.inference.nuts import Tuning
from proppa_jax.workflow import stepping
from proppa_jax.workflow.lanes import Lanes
from proppa_jax.workflow.padding import repeating_last
from proppa_jax.workflow.search import MOST_MODES, Modes, product

_FIRST_STEP, _MOST_HALVINGS = 0.5, 60
# The Laplace approximation counts as this many draws for each parameter.
_PRIOR_DRAWS = 3


class Trace(NamedTuple):
    """With axes (fit, chain, draw), and NaN where a chain made no draw."""

    position: np.ndarray
    reports: dict[str, np.ndarray]  # as `stepping.REPORTED`
    is_spent: np.ndarray  # (fit,): whether a chain ran out of gradients


@dataclass
class Chains:
    """Every array has a first axis for the chunk's fits."""

    lanes: Lanes
    modes: Modes
    tunings: list[Tuning]
    streams: Sequence[np.random.Generator]
    budget: np.ndarray  # of gradients for each iteration, on average

    def __post_init__(self) -> None:
        self._spread, self._step_size = (
            self.modes.spread[:, 0].copy(),
            np.full(len(self.tunings), _FIRST_STEP),
        )
        self._position = self._starts()

    def warm_up(self, stage: int, is_wanted: np.ndarray) -> Trace:
        """One of three stages. The first two end by whitening anew, from all of a fit's chains."""
        n_warmup, adapts = self._of("n_warmup"), self._of("adapts_metric")
        quarter = n_warmup // 4
        lengths = np.where(adapts, n_warmup - 2 * quarter if stage == 1 else quarter, n_warmup * (stage == 0))
        lengths = lengths * is_wanted
        trace = self._run(lengths, np.ones_like(lengths), self._of("target_accept"), 0, lambda _: None)
        for fit in np.flatnonzero((lengths > 0) & ~trace.is_spent):
            self._step_size[fit] = np.exp(np.log(trace.reports["step_size"][fit, :, lengths[fit] - 1]).mean())
            settled = lengths[fit] // 3 * (stage == 0)
            trace.reports["failure"][fit, :, :settled] = 0
            if adapts[fit] and stage < 2:
                self._spread[fit] = _whitening(
                    self._spread[fit], trace.position[fit, :, settled : lengths[fit]]
                )
        return trace

    def sample(self, is_wanted: np.ndarray, progress: Callable[[float], None]) -> Trace:
        thinning = self._of("thinning")
        return self._run(
            self._of("n_draws") * thinning * is_wanted, thinning, 0.0, self.modes.n_modes, progress
        )

    def _of(self, setting: str) -> np.ndarray:
        return np.array([getattr(tuning, setting) for tuning in self.tunings])

    def _starts(self) -> np.ndarray:
        """Spread out, so that R-hat means something, but not onto a cliff."""
        size, centre = self.lanes.size, self.modes.position[:, 0]
        normals = np.array([stream.normal(size=(self.tunings[0].n_chains, size)) for stream in self.streams])
        offsets = 1.5 * product(self._spread[:, None], normals)
        fits, chains = np.nonzero(np.broadcast_to(self.modes.n_modes[:, None], offsets.shape[:2]))
        for _ in range(_MOST_HALVINGS):
            energy = self.lanes(fits, centre[fits] + offsets[fits, chains]).energy
            is_far = ~(energy < self.modes.energy[fits, 0] + 10 + 3 * size)
            fits, chains = fits[is_far], chains[is_far]
            offsets[fits, chains] /= 2
        offsets[fits, chains] = 0
        return centre[:, None] + offsets

    def _run(
        self, lengths: np.ndarray, thinning: np.ndarray, target: Any, n_modes: Any, progress: Callable
    ) -> Trace:
        lanes, (n_fits, n_chains, size), modes = self.lanes, self._position.shape, self.modes
        owners, n_reported = np.arange(n_fits).repeat(n_chains), len(stepping.REPORTED)

        def per_lane(values: Any) -> np.ndarray:
            return repeating_last(
                (np.full(n_fits, values) if np.isscalar(values) else values)[owners], lanes.n_lanes
            )

        seeds = np.concatenate(
            [stream.integers(2**64, size=n_chains, dtype=np.uint64) for stream in self.streams]
        )
        shapes = (modes.spread, np.linalg.inv(modes.spread), np.linalg.slogdet(modes.spread)[1])
        setup = stepping.Setup(
            repeating_last(seeds, lanes.n_lanes),
            *map(per_lane, (self._spread, self._step_size, target, n_modes, modes.position, *shapes)),
        )
        position = self._position.reshape(-1, size)
        wanted, values = repeating_last(position, lanes.n_lanes), np.zeros((lanes.n_lanes, 2 + size))
        chain = stepping.begin(setup, wanted, self.tunings[0].max_tree_depth)
        advance, setup = stepping.advance.for_arguments(setup, chain, values), jax.device_put(setup)

        kept = np.full((len(owners), (lengths // thinning).max(), n_reported + size), np.nan)
        n_done, n_ticks, is_spent = np.zeros(len(owners), int), 0, np.zeros(n_fits, bool)
        # One long tree early in a warm-up is no reason to give up.
        allowance = np.maximum(lengths, 1) * self.budget + 2.0 ** (self.tunings[0].max_tree_depth + 1)
        going = np.flatnonzero(lengths[owners])
        while len(going):
            values = values.copy()  # the last call may still hold the old one
            values[going] = lanes.packed(owners[going], wanted[going])
            chain, report = advance(setup, chain, values)
            report, n_ticks = np.asarray(report), n_ticks + 1
            wanted, ended = report[:, -size:], going[report[going, 0] > 0]
            n_done[ended] += 1
            position[ended] = report[ended, n_reported:-size]
            number, rest = np.divmod(n_done[ended], thinning[owners[ended]])
            kept[ended[rest == 0], number[rest == 0] - 1] = report[ended[rest == 0], :-size]
            fits = owners[going]
            is_short = n_done[going] < lengths[fits]
            is_spent[fits[is_short & (n_ticks > allowance[fits])]] = True
            going = going[is_short & ~is_spent[fits]]
            if n_ticks % 64 == 0:
                progress(n_done.sum() / (n_chains * lengths.sum()))
        kept = kept.reshape(n_fits, n_chains, *kept.shape[1:])
        reports = {name: kept[..., place] for place, name in enumerate(stepping.REPORTED)}
        return Trace(kept[..., n_reported:], reports, is_spent)


def compile_for(n_lanes: int, size: int, max_tree_depth: int) -> None:
    """On the calling thread, ahead of the threads that run chains."""
    real, vector = np.ones(n_lanes), np.zeros((n_lanes, size))
    matrices = np.zeros((n_lanes, MOST_MODES, size, size))
    modes = (real.astype(int), matrices[..., 0], matrices, matrices, matrices[..., 0, 0])
    setup = stepping.Setup(real.astype(np.uint64), matrices[:, 0], real, real, *modes)
    chain = stepping.begin(setup, vector, max_tree_depth)
    stepping.advance.for_arguments(setup, chain, np.zeros((n_lanes, 2 + size)))


def _whitening(spread: np.ndarray, draws: np.ndarray) -> np.ndarray:
    size = len(spread)
    whitened = np.linalg.solve(spread, (draws - draws.mean(axis=(0, 1))).reshape(-1, size).T)
    weight = _PRIOR_DRAWS * size
    covariance = (whitened @ whitened.T + weight * np.eye(size)) / (whitened.shape[1] + weight)
    return spread @ np.linalg.cholesky(covariance)
