"""The likelihood of the jump process itself, from the master equation."""

import contextlib
import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.errors import ProppaError
from proppa_jax.likelihood import exact_points
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.likelihood.exact_filter import FAILURES, Failure, Outcome, pick
from proppa_jax.likelihood.exact_hidden import draw_states, with_stops
from proppa_jax.likelihood.exact_plan import NO_ROW
from proppa_jax.likelihood.exact_rows import RowReader, check_exact_columns, counted_by
from proppa_jax.likelihood.exact_space import GUESS_STATES, CompiledSpace, Problem, serving
from proppa_jax.likelihood.measures import RowDensity
from proppa_jax.master_equation.events import check_network, check_whole_events
from proppa_jax.master_equation.lattice import lattice_of, on_host
from proppa_jax.master_equation.starts import check_whole_starts
from proppa_jax.master_equation.states import EVERY_ENTRY, MAX_STATES, SpaceTooLarge
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.uncertainty import check_fixed_starts

TOLERANCE = 1e-6

# A draw is wrong with about this probability at most, so it needs less care than a likelihood.
_DRAW_TOLERANCE = 1e-3
_ROOM = (5, 2)


class ExactLikelihood:
    """A forward filter by uniformisation. It follows the `Likelihood` protocol, and never changes.

    Args:
        around: Values, or arrays of them, that the state space must serve. By default it serves the middle
            of the priors, if a modest one can.
        tolerance: An evaluation fails where truncation may move a series' log-likelihood by more.
        fixed_values: With False, nothing relies on the data's cells, and `score` takes other `values`.
        max_states: For any one row. Beyond it, `SpaceTooLarge` is raised.
        all_counts: Track the reactions that the model counts even where no column of the data reads them.
    """

    failures: tuple[str, ...] = FAILURES

    def __init__(
        self,
        network: Network,
        data: Observations,
        *,
        around: Mapping[str, Any] | None = None,
        tolerance: float = TOLERANCE,
        fixed_values: bool = True,
        max_states: int = MAX_STATES,
        all_counts: bool = False,
    ) -> None:
        if not 1e-9 <= tolerance < 1:
            raise ProppaError(f"tolerance must be at least 1e-9 and below 1; found {tolerance!r}.")
        self.network, self.data, self.tolerance, self._max_states = network, data, tolerance, max_states
        check_network(network, data.times.max())
        density = RowDensity(network, data.columns)
        check_whole_starts(network)
        check_whole_events(network)
        check_exact_columns(network, data.columns, density.exact)
        lattice = lattice_of(network, counted_by(network, network.columns if all_counts else data.columns))
        with on_host():
            reader, typical = RowReader(lattice, data.columns, density.exact), exact_points.quartiles(network)
            self._problem = Problem(lattice, density, reader, data, fixed_values, tolerance, typical)
            points = self._points(around or {})
            self._space = CompiledSpace(self._problem, [exact_points.extremes(points)], None, max_states)
            if not around and network.priors:
                # The posterior may lie far from this guess, so it is worth only so much.
                with contextlib.suppress(SpaceTooLarge):
                    if self.is_truncated:
                        self._space = serving(self._space, points, min(GUESS_STATES // 4, max_states))
            elif self.is_truncated or exact_points.count(points) > 1:
                self._space = serving(self._space, points, max_states)

    @property
    def n_states(self) -> int:
        """The most states that any row, or the start, needs."""
        return self._space.n_states

    @property
    def is_truncated(self) -> bool:
        return bool(self._space.plan.cut_entries)

    def score(self, params: Params, values: jax.Array | None = None, *, strict: bool = True) -> Score:
        """Unless `strict`, a series whose only failure is its truncation scores what lies inside that."""
        outcome = self._outcome(params, values)
        failure = self._failure(outcome, self.tolerance)
        failed = (failure if strict else outcome.failure) > 0
        if self.data.snapshots:
            failed = failed[:, None] & (np.arange(self.data.times.shape[1]) < self.data.n_rows[:, None])
        return Score(jnp.where(failed, -jnp.inf, outcome.log_likelihood), failure)

    def truncation_error(self, params: Params, values: jax.Array | None = None) -> jax.Array:
        """For each series, an estimate of how far truncation moves its log-likelihood."""
        error = self._outcome(params, values).error
        return jnp.where(jnp.isnan(error), jnp.inf, error)

    def hidden(self, key: jax.Array, params: Params, times: np.ndarray) -> jax.Array:
        """As in `Likelihood`. A series that is impossible, or fails, is NaN."""
        if self.data.snapshots:
            raise ProppaError("Snapshots are separate cells, so they have no hidden path. Use pj.predict.")
        is_tally = self._problem.lattice.is_tally
        if is_tally.sum() < len(self.network.counted):
            return self._counting.hidden(key, params, times)
        steps, places = with_stops(self._space.plan, np.asarray(times, float))
        outcome, params = self._outcome(params, None), self._checked(params)

        def of_series(inputs: tuple) -> jax.Array:
            series, key = inputs
            walk, rows = self._space.filter(params, series, None), pick(self.data.values, series)
            return draw_states(walk, key, pick(steps, series), rows, is_tally)[pick(places, series)]

        n_series = len(self.data.labels)
        draws = lax.map(of_series, (jnp.arange(n_series), jax.random.split(key, n_series)))
        failure = self._failure(outcome, max(self.tolerance, _DRAW_TOLERANCE))
        return jnp.where(((failure == 0) & (outcome.impossible_row == NO_ROW))[:, None, None], draws, jnp.nan)

    def explain(self, params: Mapping[str, Any], values: np.ndarray | None = None) -> str | None:
        """A sentence that names the first row that cannot happen under these concrete `params`, if any."""
        with on_host():
            outcome = jax.device_get(self._outcome(params, values))
        for series in np.flatnonzero((outcome.impossible_row != NO_ROW) & (outcome.failure == 0))[:1]:
            data, row = self.data, outcome.impossible_row[series]
            cells = zip(
                data.columns, np.asarray(data.values if values is None else values)[series, row], strict=True
            )
            seen = ", ".join(f"{name} = {cell:.12g}" for name, cell in cells if not np.isnan(cell))
            return (
                f"Row {row + 1} of series '{data.labels[series]}' ({seen or 'blank'}, at time "
                f"{data.times[series, row]:g}) cannot happen"
                f"{'' if data.snapshots else ' between its start and the other rows'}"
                f"{', within the states that were tried' if np.isnan(outcome.error[series]) else ''}. "
                "Check the row and the reactions, or give its columns a measure."
            )
        return None

    def grown(self, points: Mapping[str, Any]) -> "ExactLikelihood | None":
        """A likelihood whose state space also serves these concrete points, or None if this one does.

        Points that fail for a reason that no space cures are passed over. Raises `SpaceTooLarge`.
        """
        with on_host():
            space, checked = self._space, self._points(points)
            if any(map(space.reshapes, checked)):
                served = [*space.served, exact_points.extremes(checked)]
                space = CompiledSpace(self._problem, served, space.growth, self._max_states)
            space = serving(space, checked, self._max_states)
        return None if space is self._space else self._with_space(space)

    @cached_property
    def roomy(self) -> "ExactLikelihood":
        """With wider margins, as far as they stay cheap, for traced parameters that cannot ask for more."""
        space = self._space
        for factor in _ROOM if self.is_truncated and space.growth is not None else ():
            with on_host(), contextlib.suppress(SpaceTooLarge):
                most = min(GUESS_STATES // 4, self._max_states)
                return self._with_space(
                    CompiledSpace(self._problem, space.served, factor * np.asarray(space.growth), most)
                )
        return self

    def _with_space(self, space: CompiledSpace) -> "ExactLikelihood":
        larger = copy.copy(self)
        larger._space = space
        for cached in ("_counting", "roomy"):
            vars(larger).pop(cached, None)
        return larger

    def _points(self, given: Mapping[str, Any]) -> exact_points.Points:
        points = exact_points.as_points(self.network, given, self._problem.typical)
        by_series = {name: values[:, None] for name, values in points.items()} | dict(self.data.constants)
        check_fixed_starts(self.network, by_series, self.data.starts)
        return points

    def _outcome(self, params: Mapping[str, Any], values: Any) -> Outcome:
        if values is not None and self._problem.fixed_values:
            raise ProppaError("This likelihood relies on its data's cells. Build it with fixed_values=False.")
        if values is not None and np.shape(values) != self.data.values.shape:
            raise ProppaError(f"values must have shape {self.data.values.shape}; found {np.shape(values)}.")
        cells = jnp.asarray(self.data.values if values is None else values, float)
        return self._space.evaluate(self._checked(params), cells, EVERY_ENTRY)

    def _checked(self, params: Mapping[str, Any]) -> dict[str, jax.Array]:
        for name in sorted(self.network.priors.keys() - params.keys()):
            raise ProppaError(f"params needs a value for the uncertain parameter '{name}'.")
        for name in filter(self._space.reshapes, params):
            raise ProppaError(
                f"params cannot set '{name}', because it shapes the state space that was compiled. "
                f"Name its values in advance, as in around={{'{name}': [...]}}, or use model.extend."
            )
        return {name: jnp.asarray(value, float) for name, value in params.items()}

    def _failure(self, outcome: Outcome, tolerance: float) -> Any:
        is_truncated = (outcome.failure == 0) & ~(outcome.error <= tolerance)
        return outcome.failure + is_truncated * np.int32(Failure.TRUNCATED)

    @cached_property
    def _counting(self) -> "ExactLikelihood":
        """A twin for hidden draws, which report every counted reaction."""
        first, *others = self._space.served
        twin = ExactLikelihood(
            self.network,
            self.data,
            around=first,
            tolerance=self.tolerance,
            fixed_values=self._problem.fixed_values,
            max_states=self._max_states,
            all_counts=True,
        )
        for points in others:
            twin = twin.grown(points) or twin
        return twin
