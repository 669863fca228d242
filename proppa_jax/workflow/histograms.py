"""The exact likelihood of snapshots, for histograms that are arguments of the compiled code.

The state space cannot follow the data here. It is a box from zero to a power of two in each entry, which
all data sets with such counts share.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.formats.starts import fixed_counts
from proppa_jax.likelihood import exact_points
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.likelihood.exact import TOLERANCE
from proppa_jax.likelihood.exact_filter import FAILURES, Belief, Failure, Filter
from proppa_jax.likelihood.exact_plan import Planner
from proppa_jax.likelihood.exact_rows import RowReader, check_exact_columns, counted_by
from proppa_jax.likelihood.exact_snapshots import score_bins
from proppa_jax.likelihood.exact_space import GUESS_STATES
from proppa_jax.likelihood.measures import RowDensity
from proppa_jax.master_equation.lattice import lattice_of, on_host
from proppa_jax.master_equation.starts import check_whole_starts, start_range
from proppa_jax.master_equation.states import Box, entry_bits
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.uncertainty import check_fixed_starts
from proppa_jax.workflow.padding import Options, Padded, blank, repeating_last, rung

_LOWEST_TOP, _MARGIN = 32, 1.5


def can_batch(network: Network, data: tuple[Observations, ...]) -> bool:
    """The states of a time series follow its rows, and those of a timed model its times."""
    return all(kind.snapshots for kind in data) and not lattice_of(network).is_timed


def for_exact(network: Network, data: Observations, doublings: Mapping[int, int], options: Options) -> Padded:
    """`doublings` says how often each entry's truncation has proved too small."""
    with on_host():
        return _family(network, data.columns, options).padded(data, doublings)


class _Family:
    """What the data sets with the same columns share."""

    def __init__(self, network: Network, columns: tuple[str, ...], options: Options) -> None:
        self.network, self.columns, self.density = network, columns, RowDensity(network, columns)
        self.tolerance = dict(options).get("tolerance", TOLERANCE)
        # A data set with vast counts must not hold up a batch for days.
        self.max_states = dict(options).get("max_states", GUESS_STATES)
        check_whole_starts(network)
        check_exact_columns(network, columns, self.density.exact)
        self.lattice = lattice_of(network, counted_by(network, columns))
        self.reader = RowReader(self.lattice, columns, self.density.exact)
        self.typical = exact_points.quartiles(network)
        self._scorers: dict[tuple, _Scorer] = {}

    def numbers(self, constants: Mapping[str, Any]) -> dict[str, Any]:
        """At the middle of the priors."""
        return self.network.resolve({**exact_points.chosen(self.typical, 0), **constants}, np)

    def padded(self, data: Observations, doublings: Mapping[int, int]) -> Padded:
        network = self.network
        check_fixed_starts(network, self.numbers(data.constants))
        starts, highest = fixed_counts(network, data.constants, len(data.n_rows)), np.zeros(1)
        settings, classes = {}, []
        for series, rows in enumerate(data.values):
            constants = {name: values[series] for name, values in data.constants.items()}
            numbers = self.numbers(constants)
            start = start_range(self.lattice, numbers, data.starts[series]).high
            highest = np.fmax(np.fmax(highest, start), np.fmax.reduce(self.reader.hints(numbers, rows)))
            # Constants shape the space through the start, and by turning reactions off.
            classes.append((starts[series].tobytes(), tuple(np.sign(list(constants.values())).tolist())))
            settings[classes[-1]] = constants
        ends = Box(highest, highest).widened(self.lattice, np.array(_MARGIN)).high
        tops = tuple(rung(end, _LOWEST_TOP, 2) << doublings.get(entry, 0) for entry, end in enumerate(ends))
        order, takes_time = sorted(settings), bool(data.times.any())
        key = (tops, takes_time, tuple(data.constants), *order)
        if key not in self._scorers:
            self._scorers[key] = _Scorer(self, tops, takes_time, [settings[each] for each in order])
        scorer = self._scorers[key]
        return Padded(scorer, scorer.arrays(data, np.array(list(map(order.index, classes)))))


_family = lru_cache(maxsize=8)(_Family)


class _Filter(Filter):
    is_forward_only = True


class _Corners(RowReader):
    """Points a planner to a box that is given."""

    tops: tuple[int, ...]

    def hints(self, numbers: Mapping[str, Any], rows: np.ndarray) -> np.ndarray:
        return np.array([np.zeros(len(self.tops)), self.tops], float)


class _Scorer:
    """Its plan has a series for each of the `settings`, which stands for all series of that class."""

    failures: tuple[str, ...] = FAILURES

    def __init__(
        self, family: _Family, tops: tuple[int, ...], takes_time: bool, settings: list[dict[str, float]]
    ) -> None:
        self._family, self._blank = family, blank(family.network, family.columns, True, len(settings))
        constants = {name: np.array([each[name] for each in settings]) for name in settings[0]}
        template = replace(self._blank, times=self._blank.times + takes_time, constants=constants)
        reader = _Corners(family.lattice, family.columns, family.density.exact)
        reader.tops = tops
        planner = Planner(family.lattice, reader, template, template.values, np.zeros(1), family.max_states)
        self._plan = plan = planner.plan([exact_points.chosen(family.typical, [0])], family.typical)
        self.cut_entries = tuple(np.flatnonzero(entry_bits(len(tops)) & plan.cut_entries).tolist())
        hints = family.reader.hints(family.numbers(settings[0]), np.ones((1, len(family.columns))))[0]
        self.hidden_entries = tuple(entry for entry in self.cut_entries if np.isnan(hints[entry]))
        self._fitting: dict[tuple[int, bytes], np.ndarray] = {}
        self.width = plan.links.shape[1] * (8 * (plan.width + 2) + 4 * len(family.network.reactions))
        self._fewest_bins = max(tops)

    def arrays(self, data: Observations, classes: np.ndarray) -> dict[str, Any]:
        """With axes (series, time, bin). What only pads is a copy with no cells in it."""
        own = zip(data.times, data.values, data.n_rows, strict=True)
        histograms = [_histograms(times[:n], rows[:n]) for times, rows, n in own]
        shape = (
            rung(len(histograms), 1, 2),
            rung(max(map(len, histograms)), 1, 2),
            rung(max(len(counts) for each in histograms for *_, counts in each), self._fewest_bins, 2),
        )
        times, weights = np.zeros(shape[:2]), np.zeros(shape)
        cells = np.full((*shape, len(data.columns)), np.nan)
        for series, each in enumerate(histograms):
            for step, (time, rows, counts) in enumerate(each):
                times[series, step:], cells[series:, step:] = time, repeating_last(rows, shape[2])
                weights[series, step, : len(counts)] = counts
        classes = repeating_last(classes, shape[0])
        return {
            "classes": classes,
            "constants": {name: repeating_last(values, shape[0]) for name, values in data.constants.items()},
            "times": times,
            "cells": cells,
            "weights": weights,
            "fitting": self._table(classes, cells) if self._family.reader.certain else None,
        }

    def score(self, params: Params, arrays: Any, watched: jax.Array) -> Score:
        family = self._family

        def of_series(own: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
            numbers, place = (
                {**params, **own["constants"]},
                own["classes"] if len(self._blank.labels) > 1 else jnp.array(0),
            )
            walk = _Filter(family.lattice, family.density, self._blank, self._plan, numbers, place, watched)
            first = walk.step_at(jnp.array(0))

            def visit(belief: Belief, parts: tuple) -> tuple:
                time, duration, cells, fitting = parts
                step = first._replace(time=time, duration=duration)
                return score_bins(walk, belief, step, cells, fitting)

            steps = (own["times"], jnp.diff(own["times"], prepend=0.0), own["cells"], own["fitting"])
            by_bin: tuple[jax.Array, jax.Array]
            belief, by_bin = lax.scan(visit, walk.start(), steps)
            lower, upper = by_bin
            total, gap = (
                jnp.where(own["weights"] > 0, own["weights"] * terms, 0.0).sum()
                for terms in (lower, lax.stop_gradient(jnp.abs(upper - lower)))
            )
            is_truncated = bool(self.cut_entries) & ~(gap + belief.dropped <= family.tolerance)
            failure = jnp.where(
                belief.failure > 0, belief.failure, is_truncated * np.int32(Failure.TRUNCATED)
            )
            return jnp.where(belief.failure > 0, -jnp.inf, total), failure

        terms, failures = lax.map(of_series, arrays)
        return Score(terms, failures.max())

    def times(self, arrays: Any) -> jax.Array:
        return jnp.zeros(())

    def explain(self, arrays: Any) -> str | None:
        if arrays["fitting"] is None:
            return None
        for row in arrays["cells"][(arrays["fitting"][..., 0] < 0) & (arrays["weights"] > 0)][:1]:
            cells = zip(self._family.columns, row, strict=True)
            seen = ", ".join(f"{name} = {cell:.12g}" for name, cell in cells if not np.isnan(cell))
            return f"A cell with {seen} cannot happen. Check it, or give its columns a measure."
        return None

    def _table(self, classes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The states that each bin's exact cells allow, padded with -1."""
        windows = self._plan.steps.window[classes, 0].tolist()
        found = [
            self._allowed(window, row)
            for window, rows in zip(windows, cells, strict=True)
            for row in rows.reshape(-1, cells.shape[-1])
        ]
        lengths = np.array(list(map(len, found)))
        table = np.full((len(found), rung(lengths.max(), 1, 2)), -1, np.int32)
        table[np.arange(table.shape[1]) < lengths[:, None]] = np.concatenate(found)
        return table.reshape(*cells.shape[:-1], -1)

    def _allowed(self, window: int, row: np.ndarray) -> np.ndarray:
        if (key := (window, row.tobytes())) not in self._fitting:
            windows = self._plan.windows
            states = windows.states[window, : windows.n_states[window]]
            self._fitting[key] = np.flatnonzero(self._family.reader.compatible(states, row))
        return self._fitting[key]


def _histograms(times: np.ndarray, rows: np.ndarray) -> list[tuple[float, np.ndarray, np.ndarray]]:
    """Each time with its distinct rows and their counts. Blank rows say nothing."""
    found = []
    for time in np.unique(times):
        own = rows[(times == time) & ~np.isnan(rows).all(axis=1)]
        distinct, counts = np.unique(np.nan_to_num(own, nan=np.inf), axis=0, return_counts=True)
        if len(counts):
            found.append((time, np.where(np.isinf(distinct), np.nan, distinct), counts))
    return found
