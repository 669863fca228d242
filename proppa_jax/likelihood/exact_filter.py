"""The forward filter on a plan's windows.

Mass that jumps out of a truncation is lost, so the filter's likelihood is a lower bound. A second copy, with
no derivatives, holds that mass at the edge instead. The gap between the two estimates the truncation's error,
and because both are weighted by the data, it is a relative one however unlikely those are.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.likelihood.exact_plan import DROPPED, NO_ROW, Plan, Step, Windows
from proppa_jax.likelihood.exact_rows import agrees
from proppa_jax.likelihood.measures import RowDensity
from proppa_jax.master_equation import logs
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.master_equation.starts import start_log_probabilities
from proppa_jax.master_equation.states import OFF
from proppa_jax.master_equation.stationary import settle
from proppa_jax.master_equation.uniformisation import LEAST_PLAIN_LOG, Generator, advance, generator
from proppa_jax.network.expressions import TIME, evaluate
from proppa_jax.network.observations import Observations

# Stands in for the tail of an initial law, as a multiple of the probability of the last state that is kept.
_TAIL_WEIGHT = 32.0


class Failure(IntEnum):
    NONE = 0
    TRUNCATED = 1
    OUTSIDE = 2
    NEGATIVE = 3
    TOO_MANY_STEPS = 4
    UNSETTLED = 5
    BAD_EVENT = 6


FAILURES = (
    "needed a larger truncation of the state space",
    "started or jumped outside the state space that was compiled",
    "met a negative or undefined propensity",
    "needed too many steps, as its rates are too fast for the time between rows",
    "found no stationary law, as a rate is zero",
    "met an event that gives a negative, undefined or out-of-bounds count, or has an undefined time",
)


class Belief(NamedTuple):
    """Log probabilities over a window's states."""

    lower: jax.Array
    upper: jax.Array | None  # the copy that holds mass at the edge, if there is an edge
    dropped: jax.Array  # the share of the mass that links left out
    failure: jax.Array

    @property
    def is_live(self) -> jax.Array:
        """A series that has failed, or is impossible, takes no more steps."""
        return (self.failure == 0) & jnp.isfinite(self.lower.max())


class Outcome(NamedTuple):
    """Of one series."""

    log_likelihood: jax.Array  # of each cell, for snapshots
    error: jax.Array  # NaN if no path inside the truncation fits the data, and one outside it may
    failure: jax.Array  # never TRUNCATED, which is a judgement on the error
    impossible_row: jax.Array


def pick(tables: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda table: jnp.asarray(table)[index], tables)


def first_failure(*cases: tuple[jax.Array, Any]) -> jax.Array:
    return jnp.select([case for case, _ in cases], [jnp.int32(code) for _, code in cases], jnp.int32(0))


def has_digits(log_joint: jax.Array, densities: jax.Array) -> jax.Array:
    """Whether states that underflowed cannot matter beside this probability of a row."""
    most = densities.max(axis=-1)
    return ((log_joint - most > LEAST_PLAIN_LOG) | (most == -jnp.inf)).all()


class Filter:
    """One series under one set of parameters. Only the edges of the `watched` entries count as error."""

    is_forward_only = False  # whether no derivative is ever taken backwards

    def __init__(
        self,
        lattice: Lattice,
        density: RowDensity,
        data: Observations,
        plan: Plan,
        params: Mapping[str, Any],
        series: jax.Array,
        watched: jax.Array | None,
    ) -> None:
        self.plan, self.series = plan, series
        self._lattice, self._density, self._given = lattice, density, pick(data.starts, series)
        self._numbers = lattice.network.resolve({**params, **pick(dict(data.constants), series)})
        self._watched = watched if plan.cut_entries else None

    def run(self, rows: jax.Array) -> Outcome:
        def visit(place: jax.Array, state: tuple) -> tuple:
            belief, total, impossible = state
            step = self.step_at(place)
            belief, score = self.update(belief, step, rows)
            impossible = jnp.where((impossible == NO_ROW) & (score == -jnp.inf), place, impossible)
            return self.follow(belief, pick(self.plan.links, step.link)), total + score, impossible

        n_steps = pick(self.plan.n_steps, self.series)
        belief, total, impossible = lax.fori_loop(0, n_steps, visit, (self.start(), 0.0, NO_ROW))
        gap = 0.0 if belief.upper is None else logs.log_sum(belief.upper)
        in_doubt = self.step_at(impossible).is_truncated
        error = jnp.where(
            impossible == NO_ROW, jnp.abs(gap) + belief.dropped, jnp.where(in_doubt, jnp.nan, 0.0)
        )
        return Outcome(total, error, belief.failure, impossible)

    def step_at(self, place: jax.Array) -> Step:
        return jax.tree.map(lambda table: jnp.asarray(table)[self.series, place], self.plan.steps)

    def window(self, step: Step) -> Windows:
        return pick(self.plan.windows, step.window)

    def start(self) -> Belief:
        """Time 0, in the first window."""
        plan, watched = self.plan, 0 if self._watched is None else self._watched
        origin = pick(plan.origins, pick(plan.origin, self.series))
        is_real, at_edge = jnp.arange(len(origin.edges)) < origin.n_states, origin.edges & watched > 0
        lower, matches = start_log_probabilities(self._lattice, self._numbers, self._given, origin.states)
        lower = jnp.where(is_real, lower, -jnp.inf)
        tails = jnp.where(at_edge, lower + np.log(_TAIL_WEIGHT), -jnp.inf)
        failure = first_failure((~(matches & is_real).any(), Failure.OUTSIDE))
        if origin.chain is not None and plan.origins.chain is not None:
            rates = self._lattice.at_outset.shapes(self._numbers, origin.states)
            rates, faults = _screened(rates, origin.chain.cuts, is_real)
            is_certain = bool(np.all(plan.origins.chain.is_certain))
            lower, doubt, is_solved = settle(
                lower, rates, origin.chain, plan.width, watched, is_certain, self.is_forward_only
            )
            # The mass in doubt might belong to any state.
            tails = logs.log_add(doubt, logs.log_sum(tails))
            fault = faults.max()
            failure = first_failure(
                (failure > 0, failure), (fault > 0, fault), (~is_solved, Failure.UNSETTLED)
            )
        upper = None if self._watched is None else lax.stop_gradient(logs.log_add(lower, tails))
        return self.follow(Belief(lower, upper, jnp.zeros(()), failure), pick(plan.first_links, self.series))

    def update(self, belief: Belief, step: Step, rows: jax.Array) -> tuple[Belief, jax.Array]:
        """The belief after the step's row, and that row's log probability given the earlier ones."""
        cells = jnp.where(step.row == NO_ROW, jnp.nan, rows[step.row])
        densities = self.densities(self.window(step).states, step.time, cells)
        fixed = lax.stop_gradient(densities)
        belief = self.predict(belief, step, lambda law: has_digits(logs.log_sum(law + fixed), fixed))
        score = logs.log_sum(belief.lower + densities)
        upper = None if belief.upper is None else belief.upper + fixed - logs.finite(score)
        return belief._replace(lower=logs.divided(belief.lower + densities, score), upper=upper), score

    def predict(self, belief: Belief, step: Step, is_enough: Callable[[jax.Array], jax.Array]) -> Belief:
        if not self.plan.steps.duration.any():
            return belief
        window = self.window(step)
        rates = self._lattice.shapes(self._numbers, window.states)
        return self._at_steady_rates(belief, window, rates, step.duration, is_enough)

    def look_back(
        self, later: jax.Array, step: Step, is_enough: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The log probability of something from each state at a step's start, given that from its end."""
        window = self.window(step)
        rates = self._lattice.shapes(self._numbers, window.states)
        return self._back_at_steady_rates(later, window, rates, step.duration, is_enough)

    def _at_steady_rates(
        self,
        belief: Belief,
        window: Windows,
        rates: jax.Array,
        duration: jax.Array,
        is_enough: Callable[[jax.Array], jax.Array],
    ) -> Belief:
        sizes = self.plan.sizes
        flow, rates, faults = _flow(window, rates, jnp.where(belief.is_live, duration, 0.0))
        lower, ended = advance(belief.lower, flow, is_enough, sizes, window.size)
        upper = belief.upper
        if upper is not None:
            held = jnp.where(self._is_held(window), 0.0, rates)
            holding = lax.stop_gradient(flow._replace(exits=held.sum(axis=0)))
            upper, upper_ended = advance(upper, holding, is_enough, sizes, window.size)
            ended &= upper_ended
        fault = jnp.where((jnp.maximum(lower, belief.lower) > -jnp.inf) & (duration > 0), faults, 0).max()
        failure = first_failure(
            (~belief.is_live, belief.failure), (fault > 0, fault), (~ended, Failure.TOO_MANY_STEPS)
        )
        return Belief(lower, upper, belief.dropped, failure)

    def _back_at_steady_rates(
        self,
        later: jax.Array,
        window: Windows,
        rates: jax.Array,
        duration: jax.Array,
        is_enough: Callable[[jax.Array], jax.Array],
    ) -> tuple[jax.Array, jax.Array]:
        flow = _flow(window, rates, duration)[0].transposed()
        return advance(later, flow, is_enough, self.plan.sizes, window.size)

    def _is_held(self, window: Windows) -> jax.Array:
        """The jumps that the upper copy does not take."""
        return (window.cuts > 0) & (window.cuts & self._watched > 0)

    def _numbers_at(self, time: jax.Array) -> dict[str, Any]:
        return {**self._numbers, TIME: time}

    def densities(self, states: jax.Array, time: jax.Array, cells: jax.Array) -> jax.Array:
        """The log density of a row in each state."""
        values = self._lattice.values(self._numbers_at(time), states)
        densities = jnp.broadcast_to(self._density(values, cells), len(states))
        for place, column in self._density.exact.items():
            densities = jnp.where(agrees(evaluate(column, values), cells[place]), densities, -jnp.inf)
        return densities

    def follow(self, belief: Belief, link: jax.Array) -> Belief:
        n = self.plan.links.shape[1]
        places = jnp.where(link < 0, n, link)

        def moved(law: jax.Array) -> jax.Array:
            if self._lattice.is_tally.any():
                return logs.log_sum_by(law, places, n)
            return jnp.full(n, -jnp.inf).at[places].set(law, mode="drop")

        if belief.upper is None:
            return belief._replace(lower=moved(belief.lower))
        dropped = jnp.where(link == DROPPED, jnp.exp(lax.stop_gradient(belief.lower)), 0.0).sum()
        return Belief(moved(belief.lower), moved(belief.upper), belief.dropped + dropped, belief.failure)


def _flow(window: Windows, rates: jax.Array, duration: jax.Array) -> tuple[Generator, jax.Array, jax.Array]:
    """The generator over a duration, its rates, and each state's failure, should it hold mass."""
    rates, faults = _screened(rates, window.cuts, jnp.arange(len(window.states)) < window.n_states)
    return generator(rates * duration, window.sources), rates * duration, faults


def _screened(rates: jax.Array, cuts: jax.Array, is_real: jax.Array) -> tuple[jax.Array, jax.Array]:
    is_valid = (rates >= 0) & (rates < jnp.inf)
    is_unforeseen = (rates > 0) & (cuts == OFF)
    faults = first_failure((~is_valid, Failure.NEGATIVE), (is_unforeseen, Failure.OUTSIDE)).max(axis=0)
    return jnp.where(is_valid & (cuts != OFF), rates, 0.0), faults * is_real
