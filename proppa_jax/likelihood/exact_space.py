"""A compiled filter with its truncation, and how that grows to serve more parameter values."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.likelihood import exact_points
from proppa_jax.likelihood.base import Params
from proppa_jax.likelihood.exact_filter import Failure, Filter, Outcome
from proppa_jax.likelihood.exact_plan import Plan, Planner
from proppa_jax.likelihood.exact_points import Points
from proppa_jax.likelihood.exact_rows import RowReader
from proppa_jax.likelihood.exact_snapshots import Histograms
from proppa_jax.likelihood.exact_timed import TimedFilter
from proppa_jax.likelihood.measures import RowDensity
from proppa_jax.master_equation import events
from proppa_jax.master_equation.lattice import Lattice, on_host
from proppa_jax.master_equation.states import EVERY_ENTRY, FEW_STATES, SpaceTooLarge, entry_bits
from proppa_jax.network.expressions import Expr, names_in
from proppa_jax.network.observations import Observations

# How far a truncation grows on a guess, as for data that look impossible.
GUESS_STATES = 20_000
_GUESS_ROUNDS = 4
_MOST_NEW_POINTS = 64
_MOST_BLAMED_POINTS = 4


@dataclass(frozen=True)
class Problem:
    """What stays the same as a truncation grows."""

    lattice: Lattice
    density: RowDensity
    reader: RowReader
    data: Observations
    fixed_values: bool
    tolerance: float
    typical: Points  # of the priors


class CompiledSpace:
    """`growth` scales each entry's margins. With None, a small finite space is kept whole."""

    def __init__(
        self, problem: Problem, served: list[Points], growth: np.ndarray | None, max_states: int
    ) -> None:
        self.problem, self.served, self.growth = problem, served, growth
        if growth is None:
            try:
                self.plan = self._planned(np.inf, min(FEW_STATES, max_states))
            except SpaceTooLarge:
                self.growth = np.ones(len(problem.lattice.entries))
        if self.growth is not None:
            self.plan = self._planned(self.growth, max_states)
        self.n_states = max(self.plan.links.shape[1], self.plan.first_links.shape[1])
        data = problem.data
        self._histograms = (
            Histograms(problem.reader, data, self.plan, problem.fixed_values) if data.snapshots else None
        )
        self._reshaping: dict[str, bool] = {}
        self.evaluate = jax.jit(self._evaluate)

    def filter(self, params: Params, series: jax.Array, watched: jax.Array | None) -> Filter:
        problem = self.problem
        parts = (problem.lattice, problem.density, problem.data, self.plan, params, series, watched)
        return (
            TimedFilter(*parts, tolerance=problem.tolerance) if problem.lattice.is_timed else Filter(*parts)
        )

    def reshapes(self, name: str) -> bool:
        """Whether this is a number that no served point sets, and other values of it need other states."""
        if name in self.problem.data.constants or any(name in points for points in self.served):
            return False
        if name not in self._reshaping:
            with on_host():
                self._reshaping[name] = (
                    self._moves_start(name) or self._moves_events(name) or self._opens_jumps(name)
                )
        return self._reshaping[name]

    def _evaluate(self, params: Params, values: jax.Array, watched: jax.Array) -> Outcome:
        def of_series(series: jax.Array) -> Outcome:
            walk = self.filter(params, series, watched)
            return (
                self._histograms.run(walk, values[series]) if self._histograms else walk.run(values[series])
            )

        return lax.map(of_series, jnp.arange(len(values)))

    def _planned(self, growth: Any, max_states: int) -> Plan:
        problem = self.problem
        rows = problem.data.values if problem.fixed_values else np.full_like(problem.data.values, np.nan)
        planner = Planner(problem.lattice, problem.reader, problem.data, rows, growth, max_states)
        return planner.plan(self.served, problem.typical)

    def _moves_start(self, name: str) -> bool:
        network, is_read = self.problem.lattice.network, np.isnan(self.problem.data.starts).any(axis=0)
        initials = (network.initial[species] for species in np.array(network.species)[is_read])
        return name in network.sources(*names_in(*(each for each in initials if isinstance(each, Expr))))

    def _moves_events(self, name: str) -> bool:
        """Whether it says when, or to what, an event sets a species."""
        network = self.problem.lattice.network
        return any(
            name in events.landing_influences(network, event)
            or (
                name in (timing := events.time_influences(network, event))
                and not timing & network.priors.keys()
            )
            for event in events.moving_events(network).values()
        )

    def _opens_jumps(self, name: str) -> bool:
        """By trial. What the trials miss is caught as a failure when it happens."""
        lattice, plan = self.problem.lattice, self.plan
        if name not in events.influences(lattice.network, *(each.law for each in lattice.network.reactions)):
            return False
        states = np.vstack([plan.origins.states[0], plan.windows.states[0], plan.windows.states[-1]])
        first = exact_points.chosen(self.served[0], [0])
        constants = {name: values[0] for name, values in self.problem.data.constants.items()}
        usual = exact_points.numbers_at(lattice.network, [first, self.problem.typical], constants)
        value = usual[name][0]
        trials = [{**first, name: np.array([trial])} for trial in (2 * abs(value) + 1, value / 2)]
        tried = exact_points.numbers_at(lattice.network, trials, constants)
        probes = functools.partial(events.with_variables, lattice.network)
        return any(
            (laws.enabled(probes(tried), states) & ~laws.enabled(probes(usual), states)).any()
            for laws in {lattice, lattice.at_outset if lattice.network.stationary else lattice}
        )


def serving(space: CompiledSpace, points: Points, max_states: int) -> CompiledSpace:
    """A space that serves the points as far as any can: the same one if it already does."""
    problem, pending = space.problem, np.arange(exact_points.count(points))
    is_added, n_guesses, justified = np.zeros(len(pending), bool), 0, space
    while True:
        errors, is_outside = _trials(space, points, pending, EVERY_ENTRY)
        outside = pending[is_outside & ~is_added[pending]]
        if len(outside):
            outside = outside[:: len(outside) // _MOST_NEW_POINTS + 1]
            is_added[outside] = True
            served = [*space.served, exact_points.chosen(points, outside)]
            space = justified = CompiledSpace(problem, served, space.growth, max_states)
            continue
        failing = ~(errors <= problem.tolerance)
        if not failing.any() or space.growth is None:
            return space
        # Where no path fits the data, nothing says whether more states would help.
        is_guess = np.isnan(errors[failing]).all()
        if not is_guess or not failing.all():
            justified = space
        if is_guess and n_guesses == _GUESS_ROUNDS:
            return justified
        pending, errors, n_guesses = pending[failing], errors[failing], n_guesses + is_guess
        growth = space.growth * (3 if is_guess else _factors(space, points, pending, errors))
        try:
            space = CompiledSpace(
                problem, space.served, growth, min(GUESS_STATES, max_states) if is_guess else max_states
            )
        except SpaceTooLarge:
            if is_guess:
                return justified
            raise


def _factors(space: CompiledSpace, points: Points, pending: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """By how much each entry's margins should grow, judged at the worst points."""
    bits = entry_bits(len(space.problem.lattice.entries))
    is_cut = bits & space.plan.cut_entries > 0
    worst = pending[np.argsort(-errors)[: min(_MOST_BLAMED_POINTS, (~np.isnan(errors)).sum())]]
    shares = np.zeros(len(bits))
    for entry in np.flatnonzero(is_cut):
        shares[entry] = np.fmax.reduce(_trials(space, points, worst, bits[entry])[0], initial=0.0)
    is_blamed = shares > space.problem.tolerance / (2 * is_cut.sum())
    return np.where(is_blamed if is_blamed.any() else is_cut, np.where(shares > 0.01, 2.5, 1.5), 1.0)


def _trials(
    space: CompiledSpace, points: Points, indices: np.ndarray, watched: Any
) -> tuple[np.ndarray, np.ndarray]:
    """At each point: the worst error of a series with no other failure, and whether any left the space."""
    values = space.problem.data.values
    # Blank cells ask for the states that any data are likely to need.
    blank = [] if space.problem.fixed_values or np.isnan(values).all() else [np.full_like(values, np.nan)]
    errors, is_outside = np.zeros(len(indices)), np.zeros(len(indices), bool)
    for cells in map(jnp.asarray, (values, *blank)):
        for place, index in enumerate(indices):
            outcome = jax.device_get(space.evaluate(exact_points.chosen(points, index), cells, watched))
            own = np.append(outcome.error[outcome.failure == 0], errors[place])
            errors[place] = np.nanmax(own) if (own > space.problem.tolerance).any() else own.max()
            is_outside[place] |= (outcome.failure == Failure.OUTSIDE).any()
    return errors, is_outside
