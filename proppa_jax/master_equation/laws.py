"""Transient and stationary laws on truncations that grow until they are accurate. These run on the host."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from proppa_jax.errors import ProppaError, RunError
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
    explore,
    refuse_size,
)
from proppa_jax.master_equation.stationary import banded, settle
from proppa_jax.master_equation.uniformisation import generator, propagate
from proppa_jax.network.expressions import Expr
from proppa_jax.network.network import Network
from proppa_jax.simulation.uncertainty import check_fixed_starts

_GROWTH = 1.7
# Long intervals go in legs of about this many steps, so that a truncation that leaks is given up early.
_LEG_STEPS = 2000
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
    """Each probability is a lower bound, and together they fall short by `lost`, at most `tolerance`."""
    if network.stationary:
        states, law, doubt = stationary_law(network, params, tolerance, max_states)
        return Law(states, np.tile(law, (len(times), 1)), np.full(len(times), doubt))
    with on_host():
        return _Search(network, params, tolerance, max_states).transient(times)


def stationary_law(network: Network, params: Mapping[str, float], tolerance: float, max_states: int) -> Law:
    """The probabilities sum to one. `lost` is the mass at the truncation's edge, an estimate of its error."""
    with on_host():
        return _Search(network, params, tolerance, max_states).stationary()


class _Search:
    def __init__(
        self, network: Network, params: Mapping[str, float], tolerance: float, max_states: int
    ) -> None:
        check_fixed_starts(network, params)
        self._lattice: Lattice = lattice_of(network)
        self._tolerance, self._max_states = tolerance, max_states
        self._numbers = {name: np.float64(value) for name, value in network.resolve(params, np).items()}
        self._points = {name: np.array([value]) for name, value in self._numbers.items()}
        self._given = np.full(len(network.species), np.nan)
        self._bits = entry_bits(len(network.species))
        self._anchor = start_range(self._lattice, self._points, self._given)
        self._growth, self._may_end = np.ones(len(network.species)), True

    def transient(self, times: np.ndarray) -> Law:
        while True:
            inner, start, start_lost = self._truncation()
            if len(times) * len(inner) > _MAX_STORED:
                refuse_size(f"{len(inner):,} states at each of {len(times):,} times")
            # The states just outside keep what reaches them, which says how much each entry's edge loses.
            outside = distinct((inner.states + inner.changes[:, None])[inner.cuts > 0])
            cuts = np.pad(inner.cuts, ((0, 0), (0, len(outside))), constant_values=OFF)
            laws = self._evolved(Space(np.vstack([inner.states, outside]), cuts, inner.changes), start, times)
            lost = laws[:, len(inner) :].sum(axis=1) + start_lost
            if lost[-1] <= self._tolerance:
                return Law(inner.states, laws[:, : len(inner)], lost)
            by_entry = laws[-1, len(inner) :] @ self._box().beyond(outside)
            self._growth *= np.where(by_entry >= by_entry.max() / 1000, _GROWTH, 1)

    def stationary(self) -> Law:
        while True:
            space, start, start_lost = self._truncation()
            if space.cut_entries and len(space) < min(_LEAST_STATIONARY_STATES, self._max_states // 4):
                self._growth *= _GROWTH
                continue
            ordered, chain, width = banded(space)
            rates, start = self._rates(ordered), np.log(start[space.locate(ordered.states)])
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

    def _truncation(self) -> tuple[Space, np.ndarray, float]:
        """The states, their initial probabilities, and what the initial law loses."""
        lattice, points, (starts, law, lost) = self._lattice, self._points, self._start()
        space = None
        if self._may_end:
            with contextlib.suppress(SpaceTooLarge):
                space = explore(lattice, points, starts, self._box(np.inf), min(FEW_STATES, self._max_states))
        if space is None:
            space, self._may_end = explore(lattice, points, starts, self._box(), self._max_states), False
        start = np.zeros(len(space))
        start[space.locate(starts)] = law
        return space, start, lost

    def _start(self) -> tuple[np.ndarray, np.ndarray, float]:
        lattice, given = self._lattice, self._given
        while True:
            starts, edges = start_states(lattice, self._points, given, self._box(), self._max_states)
            if not len(starts):
                raise ProppaError("An initial count is negative or undefined. Check its expression.")
            if all(isinstance(initial, Expr) for initial in lattice.network.initial.values()):
                return starts, np.ones(1), 0.0
            padded = np.resize(starts * 1.0, (_padded(len(starts)), starts.shape[1]))
            law = np.exp(_start_law(lattice, self._numbers, given, padded)[0])[: len(starts)]
            lost = max(1 - law.sum(), 0.0)
            if lost <= self._tolerance / 2:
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

    def _rates(self, space: Space) -> np.ndarray:
        rates = self._lattice.propensities_at(self._points, space.states)[0]
        for reaction, state in np.argwhere(~((rates >= 0) & (rates < np.inf)))[:1]:
            counts = ", ".join(
                f"{name} = {n}" for name, n in zip(self._lattice.entries, space.states[state], strict=True)
            )
            raise ProppaError(
                f"The propensity of '{self._lattice.network.reactions[reaction].name}' is "
                f"{rates[reaction, state]:g} at {counts}, which the process can reach. It must be 0 or more."
            )
        return rates

    def _evolved(self, space: Space, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The law at each time. It stops early if too much reaches the states after those of `start`."""
        n = len(start)
        size = _padded(len(space))
        rates, sources, law = (
            np.zeros((len(space.cuts), size)),
            np.full((len(space.cuts), size), -1),
            np.zeros(size),
        )
        rates[:, :n] = self._rates(Space(space.states[:n], space.cuts[:, :n], space.changes))
        sources[:, : len(space)], law[:n] = space.sources, start
        rates, sources, fastest = jax.device_put(rates), jax.device_put(sources), rates.sum(axis=0).max()
        if fastest * times[-1] * size > _STEPS_AT_MOST_STATES * max(self._max_states, MAX_STATES):
            refuse_size(f"about {fastest * times[-1]:.2g} steps over {n:,} states")
        laws = []
        for duration in np.diff(times, prepend=0):
            left = duration
            while left > 0 and fastest > 0:
                leg = min(left, _LEG_STEPS / fastest)
                law, left = np.asarray(_leg(law, rates, sources, leg)), left - leg
                if law[n:].sum() > self._tolerance:
                    return law[None, : len(space)]
            laws.append(law[: len(space)])
        return np.array(laws)


def _padded(n: int) -> int:
    """Few different lengths mean few compilations."""
    grain = max(1024, 2 ** (n.bit_length() - 2))
    return -(-n // grain) * grain


@jax.jit
def _leg(law: jax.Array, rates: jax.Array, sources: jax.Array, duration: jax.Array) -> jax.Array:
    total = propagate(law, generator(rates * duration, sources), floor=1e-25)[0]
    # No jump leaves these states, so this also removes the series' rounding from the total.
    return total * (law.sum() / total.sum())
