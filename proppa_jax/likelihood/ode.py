"""Measures around the solution of the rate equations. It suits data whose process noise is negligible."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.approximation.paths import moment_path
from proppa_jax.approximation.problem import MomentProblem
from proppa_jax.approximation.solver import Accuracy
from proppa_jax.approximation.system import system_for
from proppa_jax.errors import ProppaError
from proppa_jax.likelihood import series
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.likelihood.measures import RowDensity
from proppa_jax.network.expressions import Expr
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.readings import values_at


class OdeLikelihood:
    def __init__(
        self,
        network: Network,
        data: Observations,
        *,
        rtol: float = series.RTOL,
        max_steps: int = series.MAX_STEPS,
    ) -> None:
        self._network, self._data, self._accuracy = network, data, Accuracy(rtol, max_steps)
        self._system = system_for(network, "ode", counting=True)
        self._density = RowDensity(network, data.columns)
        self.failures = series.likelihood_failures(self._accuracy)
        for place in self._density.exact:
            name = data.columns[place]
            raise ProppaError(
                f"The method 'ode' has no noise of its own, and the column '{name}' is observed exactly. "
                f"Add a line such as 'measure {name} ~ Gaussian({name}, 1);', set obs_noise, or use 'lna'."
            )
        for place, name in enumerate(network.species):
            if not isinstance(network.initial[name], Expr) and np.isnan(data.starts[:, place]).any():
                raise ProppaError(
                    f"The method 'ode' follows one path, and cannot average over the uncertain initial "
                    f"count of {name}. Make it a parameter, as in {name}[{name}0], or use 'lna'."
                )

    def score(
        self, params: Params, values: jax.Array | None = None, data: Observations | None = None
    ) -> Score:
        """`data` of the same columns and kind stand in for the likelihood's own."""
        data = data or self._data
        grid, places = series.distinct_times(data) if data.snapshots else (data.times, None)

        def of_series(one: series.Series, grid: jax.Array, places: Any, cells: jax.Array) -> tuple[Any, Any]:
            def of_row(time: jax.Array, state: jax.Array, cells: jax.Array) -> jax.Array:
                values = values_at(self._network, one.numbers, time, state, self._density.reads)
                return self._density(values, cells)

            states, failure = self._solve(one, grid, recount=not data.snapshots)
            rows = (grid, states) if places is None else (grid[places], states[places])
            return jax.vmap(of_row)(*rows, cells), failure

        cells = series.cells_of(data, values)
        return series.scored(
            data, *series.each_series(self._network, data, params, of_series, grid, places, cells)
        )

    def hidden(self, key: jax.Array, params: Params, times: np.ndarray) -> jax.Array:
        """The parameters fix the path, so the key and the rows go unused."""
        order = np.argsort(times, axis=1)

        def of_series(one: series.Series, grid: jax.Array, back: jax.Array) -> jax.Array:
            return self._solve(one, grid, recount=False)[0][back]

        return series.each_series(
            self._network, self._data, params, of_series, np.sort(times), np.argsort(order)
        )

    def _solve(self, one: series.Series, times: jax.Array, recount: bool) -> tuple[jax.Array, jax.Array]:
        n_species = len(self._network.species)
        problem = MomentProblem(self._system, one.numbers, guarded=tuple(range(n_species)))
        path = moment_path(problem, one.mean, one.variance, times, self._accuracy, recount=recount)
        # What is left below zero is rounding, which a Poisson mean cannot bear.
        places = np.arange(path.mean.shape[1])
        is_tally = places >= len(self._system.lasting)
        rounded = (path.mean < 0) & ((places < n_species) | (is_tally & (path.mean > -1e-6)))
        return jnp.where(rounded, 0.0, path.mean), path.failure
