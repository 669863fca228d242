"""Independent cells, scored as histograms: one solve for a series, and one sum for each distinct row."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.likelihood.exact_filter import Belief, Filter, Outcome, has_digits, pick
from proppa_jax.likelihood.exact_plan import NO_ROW, Plan, Step
from proppa_jax.likelihood.exact_rows import RowReader
from proppa_jax.master_equation import logs
from proppa_jax.master_equation.states import refuse_size
from proppa_jax.network.observations import Observations

_MAX_PAIRS = 5 * 10**7


class Histograms:
    """A bin is the cells with one time and equal rows. Unless values are fixed, each cell has its own."""

    def __init__(self, reader: RowReader, data: Observations, plan: Plan, fixed_values: bool) -> None:
        bins: dict[tuple[int, int], list[int]] = {}
        # For each cell, its step and its bin.
        self._places = np.zeros((2, *data.times.shape), int)
        for series, n_rows in enumerate(data.n_rows):
            steps = np.unique(data.times[series, :n_rows], return_inverse=True)[1]
            seen: dict[tuple[int, bytes | int], int] = {}
            for row, step in enumerate(steps.tolist()):
                members = bins.setdefault((series, step), [])
                key = (step, data.values[series, row].tobytes() if fixed_values else row)
                if key not in seen:
                    seen[key] = len(members)
                    members.append(row)
                self._places[:, series, row] = step, seen[key]
        self._is_cell = np.arange(data.times.shape[1]) < data.n_rows[:, None]
        # A row that stands for each bin.
        self._rows = np.zeros((*plan.steps.row.shape, max(map(len, bins.values()))), int)
        for place, members in bins.items():
            self._rows[place] = np.resize(members, self._rows.shape[-1])
        self._states = self._fitting(reader, data, plan) if fixed_values and reader.certain else None
        n_states = plan.links.shape[1] if self._states is None else self._states.shape[-1]
        if self._rows.shape[-1] * n_states > _MAX_PAIRS:
            refuse_size(f"{n_states:,} states for each of {self._rows.shape[-1]:,} different cells")

    def _fitting(self, reader: RowReader, data: Observations, plan: Plan) -> np.ndarray | None:
        """The states that each bin's exact cells allow, padded with -1."""
        found = {}
        for place in np.ndindex(self._rows.shape[:2]):
            window = plan.steps.window[place]
            states = plan.windows.states[window, : plan.windows.n_states[window]]
            for index, row in enumerate(self._rows[place]):
                found[(*place, index)] = np.flatnonzero(reader.compatible(states, data.values[place[0], row]))
        most = max(1, *map(len, found.values()))
        if self._rows.size * most > _MAX_PAIRS:
            return None
        table = np.full((*self._rows.shape, most), -1, np.int32)
        for entry, fitting in found.items():
            table[entry][: len(fitting)] = fitting
        return table

    def run(self, walk: Filter, rows: jax.Array) -> Outcome:
        def visit(belief: Belief, place: jax.Array) -> tuple:
            cells = rows[jnp.asarray(self._rows)[walk.series, place]]
            fitting = None if self._states is None else jnp.asarray(self._states)[walk.series, place]
            return score_bins(walk, belief, walk.step_at(place), cells, fitting)

        by_bin: tuple[jax.Array, jax.Array]
        belief, by_bin = lax.scan(visit, walk.start(), jnp.arange(self._rows.shape[1]))
        steps, bins = jnp.asarray(self._places)[:, walk.series]
        lower, upper = (
            jnp.where(pick(self._is_cell, walk.series), each[steps, bins], 0.0) for each in by_bin
        )
        impossible = jnp.where((lower == -jnp.inf).any(), jnp.argmin(lower), NO_ROW)
        doubt = jnp.where(walk.step_at(jnp.array(0)).is_truncated, jnp.nan, 0.0)
        error = jnp.where(impossible == NO_ROW, jnp.abs(upper - lower).sum() + belief.dropped, doubt)
        return Outcome(lower, lax.stop_gradient(error), belief.failure, impossible)


def score_bins(
    walk: Filter, belief: Belief, step: Step, cells: jax.Array, fitting: jax.Array | None
) -> tuple:
    """The belief at the step's time, and the lower and upper log probability of a cell in each bin."""
    states = walk.window(step).states
    if fitting is None:
        densities = jax.vmap(lambda row: walk.densities(states, step.time, row))(cells)
    else:
        densities = jax.vmap(walk.densities, (0, None, 0))(states[fitting], step.time, cells)
        densities = jnp.where(fitting >= 0, densities, -jnp.inf)
    fixed = lax.stop_gradient(densities)

    def scores(law: jax.Array, densities: jax.Array) -> jax.Array:
        return logs.log_sum((law if fitting is None else law[fitting]) + densities)

    belief = walk.predict(belief, step, lambda law: has_digits(scores(law, fixed), fixed))
    lower = scores(belief.lower, densities)
    return belief, (lower, lower if belief.upper is None else scores(belief.upper, fixed))
