"""The LNA or the normal closure as a filter, restarted at each row (Fearnhead, Giagos and Sherlock, 2014).

The means and covariances are exact for a linear network up to the first row. From there on, the state given
the rows so far is taken to be Gaussian.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.approximation.paths import moment_path, without_tallies
from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.solver import Accuracy, Progress
from proppa_jax.approximation.starts import start
from proppa_jax.approximation.stops import proceed
from proppa_jax.approximation.system import MomentSystem, system_for
from proppa_jax.errors import ProppaError
from proppa_jax.likelihood import series
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.likelihood.gaussian_draws import Stop, draw_backwards, merged_stops
from proppa_jax.likelihood.gaussian_rows import ROUNDING_VARIANCE, RowUpdate, within_range
from proppa_jax.likelihood.gaussian_totals import Redundancy
from proppa_jax.network.expressions import names_in, substituted
from proppa_jax.network.functions import If
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

# Drawn paths pass close enough to an exact count to round to it.
_DRAWN_ROUNDING = 1e-4


class GaussianLikelihood:
    def __init__(
        self,
        network: Network,
        data: Observations,
        closure: str = "lna",
        *,
        rtol: float = series.RTOL,
        max_steps: int = series.MAX_STEPS,
    ) -> None:
        if closure not in ("lna", "normal"):
            raise ProppaError(
                f"A Gaussian likelihood takes the closure 'lna' or 'normal'; found {closure!r}."
            )
        self._network, self._data, self._accuracy = network, data, Accuracy(rtol, max_steps)
        self._system = system_for(network, closure, counting=True, restarted=not data.snapshots)
        self._update = RowUpdate(self._system, data.columns)
        self._redundancy = Redundancy(self._system, self._update.exact)
        self._leaky = _leaky_species(network)
        self.failures = series.likelihood_failures(self._accuracy)

    def score(
        self, params: Params, values: jax.Array | None = None, data: Observations | None = None
    ) -> Score:
        """`data` of the same columns and kind stand in for the likelihood's own."""
        data = data or self._data
        cells = series.cells_of(data, values)
        if data.snapshots:
            parts = series.each_series(
                self._network, data, params, self._score_cells, *series.distinct_times(data), cells
            )
        else:
            parts = self._system.fused(
                lambda: series.each_series(self._network, data, params, self._score_run, data.times, cells)
            )
        return series.scored(data, *parts)

    def hidden(self, key: jax.Array, params: Params, times: np.ndarray) -> jax.Array:
        """Draws are real numbers, and may be negative. For snapshots, the path is a new cell's."""
        data = self._data
        system = system_for(self._network, self._system.closure, True, True, with_transition=True)
        grid, rows, asked = merged_stops(data, np.asarray(times, float))

        def of_series(
            one: series.Series, key: Any, grid: Any, rows: Any, asked: Any, row_times: Any, cells: Any
        ) -> jax.Array:
            is_row = rows >= 0
            cells = jnp.where(is_row[:, None], self._redundancy(one, row_times, cells)[0][rows], jnp.nan)
            end, (_, stops) = system.fused(
                lambda: self._filter(system, one, grid, cells, is_row, _DRAWN_ROUNDING)
            )
            path = draw_backwards(key, stops, is_row, len(system.lasting))
            return jnp.where(end.failure == 0, path[asked], jnp.nan)

        keys = jax.random.split(key, len(grid))
        return series.each_series(
            self._network, data, params, of_series, keys, grid, rows, asked, data.times, data.values
        )

    def _score_run(self, one: series.Series, times: jax.Array, cells: jax.Array) -> tuple[Any, Any]:
        cells, broken = self._redundancy(one, times, cells)
        end, (log_densities, _) = self._filter(self._system, one, times, cells, np.ones(len(times), bool))
        return (log_densities + broken).sum(), end.failure

    def _score_cells(self, one: series.Series, grid: Any, places: Any, cells: jax.Array) -> tuple[Any, Any]:
        cells, broken = self._redundancy(one, grid[places], cells)
        problem = MomentProblem(self._system, one.numbers, self._leaky)
        path = moment_path(problem, one.mean, one.variance, grid, self._accuracy)
        rows = (grid[places], path.mean[places], path.covariance[places], cells)
        return jax.vmap(lambda *row: self._update(one.numbers, *row).log_density)(
            *rows
        ) + broken, path.failure

    def _filter(
        self,
        system: MomentSystem,
        one: series.Series,
        times: jax.Array,
        cells: jax.Array,
        is_row: Any,
        rounding: float = ROUNDING_VARIANCE,
    ) -> tuple[Progress, tuple[jax.Array, Stop]]:
        problem = MomentProblem(system, one.numbers, self._leaky)

        def to_next(progress: Progress, stop: tuple) -> tuple[Progress, tuple[jax.Array, Stop]]:
            time, cells, is_row = stop
            progress = proceed(problem, progress, time, self._accuracy)
            ahead, spread, transition = system.unpack(progress.state)
            mean, covariance, log_density = self._update(one.numbers, time, ahead, spread, cells, rounding)
            mean = within_range(mean, covariance, system.ranges)
            state = system.pack(mean, covariance, jnp.eye(len(mean)))
            state = jnp.where(is_row, without_tallies(system, state), state)
            progress = progress.failing(jnp.where(jnp.isfinite(log_density), 0, series.IMPOSSIBLE))
            return progress._replace(state=state), (
                log_density,
                Stop(ahead, spread, transition, mean, covariance),
            )

        return jax.lax.scan(
            to_next, start(problem, one.mean, one.variance, self._accuracy), (times, cells, is_row)
        )


def _leaky_species(network: Network) -> tuple[int, ...]:
    """Those that some reaction may take when there are none, or move when they are at a bound.

    Only these fail a solve. Another dips below zero by approximation alone, and the next row lifts it.
    """
    leaky = set()
    for reaction, changes in zip(network.reactions, network.stoichiometry, strict=True):
        law = network.expanded(reaction.law)
        positive = {name: sympy.Dummy(positive=True) for name in names_in(law)}
        for place in np.flatnonzero(changes).tolist():
            name = network.species[place]
            limit = network.bounds.get(name, (0, np.inf))[int(changes[place] > 0)]
            if limit == np.inf:
                continue
            there = substituted(law, positive | {name: sympy.Rational(limit)})
            there = there.replace(If, lambda condition, a, b: a if a == b else If(condition, a, b))
            if not there.replace(sympy.Heaviside, lambda x, _: sympy.Heaviside(x, 0)).doit().is_zero:
                leaky.add(place)
    return tuple(sorted(leaky))
