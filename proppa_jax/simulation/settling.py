"""Bring a path to its stationary law before time 0.

A path runs in ever longer windows until two in a row show it well mixed. That test biases the state where it
stops, so it runs on for a time that is fixed in advance, with fresh random numbers, and forgets that state.
Since the windows are the path's own past, a process that can end in several ways keeps the chance of each.
A first-order network needs no windows: its rates give the time.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from proppa_jax.errors import ProppaError
from proppa_jax.executors.batch import Runner
from proppa_jax.executors.program import Program
from proppa_jax.network.network import Network
from proppa_jax.simulation.extinction import Extinction
from proppa_jax.simulation.generator import path_seeds, seeded
from proppa_jax.simulation.kinetics import jump_laws, propensities
from proppa_jax.simulation.relaxation import is_first_order, relaxation
from proppa_jax.simulation.rule import Ending, Redraw, Start
from proppa_jax.simulation.ssa import DirectMethod, Jumping
from proppa_jax.simulation.status import Status
from proppa_jax.simulation.uncertainty import JUMP_STREAM

_GROWTH, _MOST_WINDOWS = 4, 64
# A window passes if no combination of counts keeps this correlation over this fraction of it. It then spans
# some 90 relaxation times.
_LAGS_PER_WINDOW, _MOST_CORRELATION = 64, 0.5
# A random walk that lingers at a boundary passes one window now and then.
_PASSES = 2
# Counts that have not moved look mixed, so each direction that can move must be due this many jumps.
_LEAST_JUMPS = 10
# A few dozen jumps in all can look uncorrelated by chance.
_LEAST_TOTAL = 256
_RUN_ON = 0.25  # of the window that passed


def checked_burn_in(network: Network, burn_in: Any) -> float | str:
    """A user's `burn_in`, as `Options` holds it."""
    if isinstance(burn_in, str) and burn_in == "auto":
        return burn_in
    if isinstance(burn_in, bool) or not isinstance(burn_in, Real) or not 0 <= float(burn_in) < np.inf:
        raise ProppaError(f"burn_in must be 'auto' or a finite time, 0 or more; found {burn_in!r}.")
    if not network.stationary:
        raise ProppaError("burn_in is for a stationary start. Add start(stationary); to the model.")
    return float(burn_in)


class Settled(NamedTuple):
    counts: jax.Array
    burn_in: jax.Array  # the time still to run from these counts
    ending: Ending


class _Search(NamedTuple):
    counts: jax.Array
    window: jax.Array
    n_windows: jax.Array
    n_passes: jax.Array  # in a row
    ending: Ending

    @property
    def is_open(self) -> jax.Array:
        return (self.n_passes < _PASSES) & (self.ending.status == 0)


class _Watched(NamedTuple):
    process: Jumping
    end: jax.Array
    exposures: tuple[jax.Array, ...]  # each reaction's propensity, integrated over the window


class Settler:
    def __init__(self, network: Network, example: Start, executor: str, redraw: Redraw | None) -> None:
        network.require_rest_without_events("set burn_in")
        network = network.held
        self._network, self._laws = network, jump_laws(network)
        rule = DirectMethod(network, dict(enumerate(self._laws)), np.dtype(np.float64), redraw)
        self._has_formula = not redraw and is_first_order(network, self._laws)
        self._extinction = Extinction(network, self._laws)
        # Chance correlations grow with the number of species, and more samples hold them down.
        self._lag = len(network.species) // 2 + 2
        self._grid = np.linspace(0, 1, _LAGS_PER_WINDOW * self._lag + 1)[1:]
        self._runner = Runner(_watching(network, rule), (example, np.float64(0)), (), executor)
        self.bytes_per_path = 8 * len(self._grid) * (len(network.species) + 1)

    def __call__(
        self, seed: jax.Array, numbers: Mapping[str, Any], counts: jax.Array, budget: Any
    ) -> Settled:
        total = propensities(self._network, self._laws, numbers, counts).sum()
        window = 1 / jnp.where((total > 0) & (total < jnp.inf), total, 1.0)
        ending = Ending.of_no_events()
        search = _Search(counts, window, jnp.int64(0), jnp.int64(0), ending)
        if self._has_formula:
            time, is_known, diverges = relaxation(self._network, self._laws, numbers, counts)
            search = search._replace(
                window=jnp.where(is_known, time / _RUN_ON, window),
                n_passes=jnp.where(is_known, _PASSES, search.n_passes),
                ending=ending._replace(status=jnp.where(diverges, np.int32(Status.DIVERGES), ending.status)),
            )

        def goes_on(search: _Search) -> jax.Array:
            return search.is_open & (search.n_windows < _MOST_WINDOWS) & (budget >= 0)

        def extend(search: _Search) -> _Search:
            # Under vmap this runs for the paths that are done too, and no budget makes that free.
            left = jnp.where(goes_on(search), budget - search.ending.n_events, -1)
            return self._watch(search, seed, numbers, left)

        search = lax.while_loop(goes_on, extend, search)
        gave_up = search.is_open | (search.ending.status == Status.EVENT_BUDGET)
        status = jnp.where(gave_up, np.int32(Status.UNSETTLED), search.ending.status)
        return Settled(search.counts, _RUN_ON * search.window, search.ending._replace(status=status))

    def _watch(self, search: _Search, seed: jax.Array, numbers: Mapping[str, Any], budget: Any) -> _Search:
        window = jnp.where(search.n_passes > 0, 1, _GROWTH) * search.window
        generator = seeded(path_seeds(seed, search.n_windows), JUMP_STREAM)
        start = Start(numbers, tuple(search.counts), jnp.float64(0), generator, budget)
        [samples], (ending, exposures) = self._runner((start, window), window * self._grid, ())
        samples = samples.astype(jnp.float64)
        is_mixed = (
            _is_explored(self._network.stoichiometry, jnp.array(exposures))
            & _is_uncorrelated(samples, self._lag)
            & ~self._extinction.is_pending(numbers, samples[-1])
        )
        ending = ending._replace(n_events=search.ending.n_events + ending.n_events)
        n_passes = jnp.where(is_mixed, search.n_passes + 1, 0)
        return _Search(samples[-1], window, search.n_windows + 1, n_passes, ending)


def _watching(network: Network, rule: DirectMethod) -> Program:
    def begin(inputs: tuple[Start, jax.Array]) -> _Watched:
        start, end = inputs
        return _Watched(rule.begin(start), end, tuple(jnp.zeros_like(end) for _ in network.reactions))

    def step(path: _Watched, until: jax.Array) -> _Watched:
        process = rule.step(path.process, until)
        held = jnp.minimum(process.clock, path.end) - path.process.clock
        pairs = zip(path.exposures, rule.propensities(process), strict=True)
        return _Watched(process, path.end, tuple(exposure + held * rate for exposure, rate in pairs))

    def visit(path: _Watched, time: jax.Array, cells: Any) -> tuple[_Watched, Any, jax.Array]:
        values = rule.values(path.process)
        return path, (tuple(values[name] for name in network.species),), rule.failed(path.process)

    return Program(
        begin=begin,
        step=step,
        due=lambda path, until: rule.due(path.process, until),
        visit=visit,
        finish=lambda path: (rule.finish(path.process), path.exposures),
    )


def _is_explored(changes: np.ndarray, exposures: jax.Array) -> jax.Array:
    """Whether each reaction that could fire was due often, or moves the counts as others do that were."""
    diffusion = (changes.T * jnp.minimum(exposures, 1e6)) @ changes
    scaled = _whitened(changes.astype(float), diffusion, floor=1e-3)
    is_busy = (_LEAST_JUMPS * jnp.square(scaled).sum(axis=1) < 1) & (exposures.sum() >= _LEAST_TOTAL)
    return ((exposures == 0) | is_busy).all()


def _is_uncorrelated(samples: jax.Array, lag: int) -> jax.Array:
    """By the largest canonical correlation, which sees oscillations and slow sums of fast species too."""
    centred = samples - samples.mean(axis=0)
    white = _whitened(centred, centred.T @ centred, floor=1e-4)
    correlation = white[:-lag].T @ white[lag:]
    margin = _MOST_CORRELATION**2 * jnp.eye(len(correlation)) - correlation.T @ correlation
    return jnp.isfinite(jnp.linalg.cholesky(margin)).all()


def _whitened(rows: Any, spread: jax.Array, floor: float) -> jax.Array:
    """The rows in units of `spread`. The floor stands in along the directions that never move."""
    factor = jnp.linalg.cholesky(spread + jnp.diag(floor + 1e-13 * jnp.diag(spread)))
    return solve_triangular(factor, rows.T, lower=True).T
