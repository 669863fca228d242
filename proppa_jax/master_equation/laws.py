"""Transient and stationary laws on truncations that grow until they are accurate. These run on the host."""

import contextlib
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from proppa_jax.errors import ProppaError, RunError
from proppa_jax.master_equation.events import Reach, Reached, check_network, with_variables
from proppa_jax.master_equation.evolution import FLOOR, Evolution, checked_rates, padded
from proppa_jax.master_equation.lattice import Lattice, lattice_of, on_host
from proppa_jax.master_equation.starts import start_log_probabilities, start_range, start_states
from proppa_jax.master_equation.states import (
    FEW_STATES,
    MAX_STATES,
    OFF,
    Box,
    Space,
    SpaceTooLarge,
    distinct,
    entry_bits,
    refuse_size,
)
from proppa_jax.master_equation.stationary import banded, settle
from proppa_jax.network.expressions import Expr
from proppa_jax.network.network import Network
from proppa_jax.simulation.uncertainty import check_fixed_starts

_GROWTH = 1.7
# Work is limited to this many steps over the largest space allowed.
_STEPS_AT_MOST_STATES = 20_000
# NumPyro's probabilities can miss a total of one by 1e-7.
_ROUNDING = 1e-6
_MAX_STORED = 10**8
# A stationary law can have a second mode behind a deep valley, and looking this far for one costs little.
_LEAST_STATIONARY_STATES = 2000

_start_law = jax.jit(start_log_probabilities, static_argnums=0)
_settle = jax.jit(settle, static_argnames=("width", "always_certain"))


class Law(NamedTuple):
    states: np.ndarray  # (state, species)
    probabilities: np.ndarray  # (time, state), or (state,) for a stationary law
    lost: np.ndarray  # (time,), or ()


def transient_law(
    network: Network, times: np.ndarray, params: Mapping[str, float], tolerance: float, max_states: int
) -> Law:
    """`lost` bounds the error in the probability of any event. It is at most `tolerance`, rounding aside."""
    check_network(network, times[-1])
    settled = None
    if network.stationary:
        is_timed = lattice_of(network).is_timed
        settled = stationary_law(network, params, tolerance / (4 if is_timed else 1), max_states)
        if not is_timed:
            law = np.tile(settled.probabilities, (len(times), 1))
            return Law(settled.states, law, np.full(len(times), settled.lost))
    with on_host():
        return _Search(lattice_of(network), params, tolerance, max_states, settled).transient(times)


def stationary_law(network: Network, params: Mapping[str, float], tolerance: float, max_states: int) -> Law:
    """The probabilities sum to one. `lost` is the mass at the truncation's edge, an estimate of its error.

    The time is held at 0, and no event has fired.
    """
    check_network(network, 0.0)
    with on_host():
        return _Search(lattice_of(network).at_outset, params, tolerance, max_states).stationary()


class _Search:
    def __init__(
        self,
        lattice: Lattice,
        params: Mapping[str, float],
        tolerance: float,
        max_states: int,
        settled: Law | None = None,
    ) -> None:
        """The process starts from `settled`, if that is given."""
        self._lattice, network = lattice, lattice.network
        check_fixed_starts(network, params)
        self._tolerance, self._max_states = tolerance, max_states
        self._numbers = {name: np.float64(value) for name, value in network.resolve(params, np).items()}
        self._points = {name: np.array([value]) for name, value in self._numbers.items()}
        self._given = np.full(len(network.species), np.nan)
        self._bits = entry_bits(len(network.species))
        self._reach, self._probes = Reach(lattice, self._points), with_variables(network, self._points)
        self._events: tuple[int, ...] = ()
        self._anchor, self._settled = start_range(lattice, self._points, self._given), None
        if settled is not None:
            is_kept = settled.probabilities > FLOOR
            starts, lost = settled.states[is_kept], settled.lost + settled.probabilities[~is_kept].sum()
            self._settled = starts, settled.probabilities[is_kept], float(lost)
            self._anchor = Box(starts.min(axis=0), starts.max(axis=0))
        self._growth, self._may_end = np.ones(len(network.species)), True

    def transient(self, times: np.ndarray) -> Law:
        self._events = self._reach.within(-np.inf, times[-1])
        self._anchor = self._reach.around(self._anchor, self._events)
        # Rates that vary smoothly take half of the tolerance.
        tolerance = self._tolerance / (2 if self._lattice.smooth else 1)
        max_work = _STEPS_AT_MOST_STATES * max(self._max_states, MAX_STATES)
        while True:
            (inner, _, landings), start, start_lost = self._truncation()
            if len(times) * len(inner) > _MAX_STORED:
                refuse_size(f"{len(inner):,} states at each of {len(times):,} times")
            # The states just outside keep what reaches them, which says how much each entry's edge loses.
            outside = distinct(np.vstack([(inner.states + inner.changes[:, None])[inner.cuts > 0], landings]))
            cuts = np.pad(inner.cuts, ((0, 0), (0, len(outside))), constant_values=OFF)
            space = Space(np.vstack([inner.states, outside]), cuts, inner.changes)
            laws, errors = Evolution(self._lattice, self._numbers, space, start, tolerance, max_work).at(
                times
            )
            lost = laws[:, len(inner) :].sum(axis=1) + start_lost
            if lost[-1] <= tolerance:
                return Law(inner.states, laws[:, : len(inner)], lost + errors)
            by_entry = laws[-1, len(inner) :] @ self._box().beyond(outside)
            self._growth *= np.where(by_entry >= by_entry.max() / 1000, _GROWTH, 1)

    def stationary(self) -> Law:
        while True:
            (space, _, _), start, start_lost = self._truncation()
            if space.cut_entries and len(space) < min(_LEAST_STATIONARY_STATES, self._max_states // 4):
                self._growth *= _GROWTH
                continue
            ordered, chain, width = banded(space)
            rates = checked_rates(self._lattice, self._numbers, ordered.states)
            start = np.log(start[space.locate(ordered.states)])
            is_certain = bool(chain.is_certain)
            settled = [_settle(start, rates, chain, width, bit, is_certain) for bit in self._bits]
            if not settled[0].is_solved:
                raise RunError("The stationary law is out of reach: some states are left too rarely.")
            doubts = np.exp([each.log_doubt for each in settled])
            if doubts.sum() + start_lost <= self._tolerance:
                law = np.exp(settled[0].log_probabilities)[ordered.locate(space.states)]
                return Law(space.states, law, np.array(doubts.sum() + start_lost))
            self._growth *= np.where(doubts >= doubts.max() / 1000, 2 * _GROWTH, 1)

    def _box(self, growth: float = 1) -> Box:
        return self._anchor.widened(self._lattice, growth * self._growth)

    def _truncation(self) -> tuple[Reached, np.ndarray, float]:
        """The states, their initial probabilities, and what the initial law loses."""
        starts, law, lost = self._settled or self._start()
        explore = functools.partial(
            self._reach.explore, self._probes, starts, np.zeros(len(starts), int), self._events
        )
        reached = None
        if self._may_end:
            with contextlib.suppress(SpaceTooLarge):
                reached = explore(self._box(np.inf), min(FEW_STATES, self._max_states))
        if reached is None:
            reached, self._may_end = explore(self._box(), self._max_states), False
        start = np.zeros(len(reached.space))
        start[reached.space.locate(starts)] = law
        return reached, start, lost

    def _start(self) -> tuple[np.ndarray, np.ndarray, float]:
        lattice, given = self._lattice, self._given
        while True:
            starts, edges = start_states(lattice, self._points, given, self._box(), self._max_states)
            if not len(starts):
                raise ProppaError("An initial count is negative or undefined. Check its expression.")
            if all(isinstance(initial, Expr) for initial in lattice.network.initial.values()):
                return starts, np.ones(1), 0.0
            filled = np.resize(starts * 1.0, (padded(len(starts)), starts.shape[1]))
            law = np.exp(_start_law(lattice, self._numbers, given, filled)[0])[: len(starts)]
            lost = max(1 - law.sum(), 0.0)
            if lost <= self._tolerance / (4 if lattice.smooth else 2):
                return starts, law, lost
            is_cut = self._bits & np.bitwise_or.reduce(edges[law > self._tolerance * 1e-8]) > 0
            if is_cut.any():
                self._growth *= np.where(is_cut, _GROWTH, 1)
            elif lost < _ROUNDING:
                return starts, law / law.sum(), 0.0
            else:
                raise ProppaError(
                    f"The initial counts are negative or undefined with probability {lost:.3g}. Check the "
                    "arguments of their distributions, and use ones that stay at zero or above."
                )
