"""Exact cells that a conservation law fixes, given the others in their row, such as R beside S and I."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from proppa_jax.approximation.system import MomentSystem
from proppa_jax.likelihood.series import Series
from proppa_jax.network import timeline
from proppa_jax.network.expressions import Expr, evaluate, names_in, symbol


class Redundancy:
    """Such a cell carries no evidence if it agrees with the law, and is impossible if it does not.

    An event may move a total to another fixed value, or make it random, and so end its law.
    """

    def __init__(self, system: MomentSystem, exact: Mapping[int, Expr]) -> None:
        network, self._names = system.network, system.names
        self._network = network
        weights = {
            place: [expression.diff(symbol(name)) for name in system.names]
            for place, expression in exact.items()
            if names_in(expression) <= {*system.names, *network.numbers}
        }
        self._linear = {p: exact[p] for p, row in weights.items() if all(weight.is_Number for weight in row)}
        # A state can leave the initial mean along a reaction, an uncertain count, or a tally's restart.
        loose = [not isinstance(network.initial.get(name), Expr) for name in system.names]
        rows = np.array([weights[place] for place in self._linear], float).reshape(-1, len(loose))

        def gram_of(directions: np.ndarray) -> np.ndarray:
            span = scipy.linalg.orth(np.vstack([directions, np.zeros(len(loose))]).T)
            return (rows @ span) @ (rows @ span).T

        self._gram = gram_of(np.vstack([system.changes, np.diag(loose)]))
        self._event_grams = np.array(
            [gram_of(timeline.random_directions(network, event, system.names)) for event in network.events]
        )
        self._lengths = (rows**2).sum(axis=1)
        self._is_possible = (
            bool(self._linear) and np.linalg.eigvalsh(self._gram)[0] <= 1e-9 * self._lengths.max()
        )

    def __call__(self, series: Series, times: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A series' cells with the redundant ones blank, and for each row 0 or -inf."""
        if not self._is_possible:
            return cells, jnp.zeros(len(cells))
        network, (numbers, mean) = self._network, jax.lax.stop_gradient((series.numbers, series.mean))
        start = dict(zip(self._names, jnp.pad(mean, (0, len(self._names) - len(mean))), strict=True))
        start |= timeline.starting_variables(network, numbers)

        def of_row(time: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            # The totals that are fixed are the same as on a path with no reactions.
            values = {**numbers, **timeline.through_events(network, numbers, start, time)}
            anchor = jnp.array([evaluate(expression, values) for expression in self._linear.values()], float)
            gram, slack = jnp.asarray(self._gram), 1e-6 + 1e-12 * jnp.abs(anchor).max()
            if self._event_grams.any():
                has_fired = timeline.event_times(network, numbers) <= time
                gram += jnp.where(has_fired[:, None, None], self._event_grams, 0.0).sum(axis=0)

            def eliminate(carry: tuple, column: tuple) -> tuple[tuple, tuple]:
                (expected, gram), (place, cell, length) = carry, column
                seen, is_free = ~jnp.isnan(cell), gram[place, place] > 1e-9 * length
                gain = jnp.where(seen & is_free, gram[place] / gram[place, place], 0.0)
                error = jnp.where(seen, cell - expected[place], 0.0)
                carry = (expected + gain * error, gram - jnp.outer(gain, gram[place]))
                return carry, (~is_free, ~is_free & (jnp.abs(error) > slack))

            return jax.lax.scan(eliminate, (anchor, gram), (np.arange(len(row)), row, self._lengths))[1]

        places = np.array(list(self._linear))
        redundant, broken = jax.vmap(of_row)(times, jax.lax.stop_gradient(cells[:, places]))
        blank = (redundant[:, :, None] & (places[:, None] == np.arange(cells.shape[1]))).any(axis=1)
        return jnp.where(blank, jnp.nan, cells), jnp.where(broken.any(axis=1), -jnp.inf, 0.0)
