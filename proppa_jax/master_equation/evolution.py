"""One distribution taken through time on one truncation. The host leads, so it can stop early and say why."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.errors import ProppaError
from proppa_jax.master_equation import logs, varying
from proppa_jax.master_equation.events import landed, moving_events
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.master_equation.states import OFF, Space, refuse_size
from proppa_jax.master_equation.timing import Leg, Timing
from proppa_jax.master_equation.uniformisation import BLOCK, generator, propagate

# Long intervals go in runs of about this many steps, so that a truncation that leaks is given up early.
_RUN_STEPS = 2000
# Probabilities below this share of the greatest keep no relative accuracy.
FLOOR = 1e-25
_ACCURACY = varying.Accuracy(relative=1e-9, floor=FLOOR)
_MOST_LEGS = 10**6


class Evolution:
    """The states of `space` after those of `start` lie outside the truncation, and keep what reaches them."""

    def __init__(
        self,
        lattice: Lattice,
        numbers: Mapping[str, Any],
        space: Space,
        start: np.ndarray,
        tolerance: float,
        max_work: float,
    ) -> None:
        self._lattice, self._numbers, self._space, self._tolerance = lattice, dict(numbers), space, tolerance
        self._n, self._size = len(start), padded(len(space))
        self._law, self._steps_left = np.pad(start, (0, self._size - len(start))), max_work / self._size
        padding = ((0, 0), (0, self._size - len(space)))
        self._sources = jax.device_put(np.pad(space.sources, padding, constant_values=-1))
        # Beside what lies outside: the bound from approximating rates, and the paths that events failed.
        self._error = 0.0

    def at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The law (time, state) and its further error. These end early if too much gets outside."""
        laws, errors = [], []
        for _ in self._timed(times) if self._lattice.is_timed else self._steady(times):
            laws.append(self._law[: len(self._space)])
            errors.append(self._error)
            if self._leaks:
                break
        return np.array(laws), np.array(errors)

    @property
    def _leaks(self) -> bool:
        return bool(self._law[self._n :].sum() > self._tolerance)

    def _steady(self, times: np.ndarray) -> Iterator[None]:
        rates = checked_rates(self._lattice, self._numbers, self._space.states[: self._n])
        rates = np.pad(rates, ((0, 0), (0, self._size - self._n)))
        fastest = rates.sum(axis=0).max()
        self._spend(fastest * times[-1])
        rates = jax.device_put(rates)
        for duration in np.diff(times, prepend=0):
            self._run(rates, fastest, duration)
            yield

    def _run(self, rates: Any, fastest: float, duration: float) -> None:
        while duration > 0 and fastest > 0 and not self._leaks:
            part = min(duration, _RUN_STEPS / fastest)
            self._law, duration = np.asarray(_run(self._law, rates, self._sources, part)), duration - part

    def _timed(self, times: np.ndarray) -> Iterator[None]:
        lattice, inner = self._lattice, self._space.states[: self._n]
        setting = (
            lattice,
            self._numbers,
            jax.device_put(np.resize(inner * 1.0, (self._size, inner.shape[1]))),
        )
        is_on = np.pad(self._space.cuts != OFF, ((0, 0), (0, self._size - len(self._space))))
        leg, n_legs = _outset(*setting), 0
        for time in times:
            is_last = False
            while not (is_last or self._leaks):
                leg, shapes = jax.device_get(_following(*setting, leg, time))
                is_last, n_legs = leg.is_last, n_legs + 1
                if n_legs > _MOST_LEGS:
                    refuse_size(f"a new start at each of more than {_MOST_LEGS:,} switches")
                if leg.stop > leg.start and lattice.smooth:
                    self._vary(setting, leg, is_on, self._tolerance / (2 * times[-1] * len(lattice.smooth)))
                elif leg.stop > leg.start:
                    self._hold(leg, shapes, is_on)
                if int(leg.event) in moving_events(lattice.network):
                    self._fire(leg, {**self._numbers, **leg.at_event})
            yield

    def _hold(self, leg: Leg, rates: np.ndarray, is_on: np.ndarray) -> None:
        is_valid, had_mass = (rates >= 0) & (rates < np.inf), self._law > 0
        used = np.where(is_valid & is_on, rates, 0.0)
        fastest, duration = used.sum(axis=0).max(), float(leg.stop - leg.start)
        self._spend(fastest * duration + BLOCK)
        self._run(jax.device_put(used), fastest, duration)
        self._check(~is_valid & (had_mass | (self._law > 0)), leg)

    def _vary(self, setting: tuple, leg: Leg, is_on: np.ndarray, budget: float) -> None:
        carried = jax.device_get(
            _varied(*setting, leg, self._law, self._sources, is_on, self._n, self._steps_left, budget)
        )
        self._check(carried.is_invalid, leg)
        self._spend(carried.n_steps if carried.ended else self._steps_left + 1)
        law = np.exp(carried.laws[0])
        self._law, self._error = law * (self._law.sum() / law.sum()), self._error + carried.error

    def _fire(self, leg: Leg, numbers: Mapping[str, Any]) -> None:
        event, held = self._lattice.network.events[int(leg.event)], np.flatnonzero(self._law[: self._n])
        before = self._space.states[held]
        after = landed(self._lattice, event, numbers, before * 1.0, np)
        fails, mass = np.isnan(after).any(axis=1), self._law[held]
        if mass[fails].sum() > self._tolerance / 100:
            raise ProppaError(
                f"'{event.label}' gives a count that is negative, undefined or past a bound, with "
                f"probability {mass[fails].sum():.3g}, as from "
                f"{_counts(self._lattice, before[np.argmax(mass * fails)])}. Limit it with max() or min()."
            )
        law = np.bincount(self._space.locate(after[~fails].astype(np.int64)), mass[~fails], self._size)
        self._law = law + self._law * (np.arange(self._size) >= self._n)
        self._error += mass[fails].sum()

    def _check(self, is_invalid: np.ndarray, leg: Leg) -> None:
        for reaction, state in np.argwhere(is_invalid[:, : self._n])[:1]:
            value = f"negative or undefined between the times {leg.start:g} and {leg.stop:g},"
            _refuse_rate(self._lattice, reaction, value, self._space.states[state])

    def _spend(self, n_steps: float) -> None:
        if n_steps > self._steps_left:
            refuse_size(f"about {n_steps:.2g} steps or more over {self._n:,} states")
        self._steps_left -= n_steps


def checked_rates(lattice: Lattice, numbers: Mapping[str, Any], states: np.ndarray) -> np.ndarray:
    """Of laws that are constant in time."""
    rates = lattice.propensities_at({name: np.array([value]) for name, value in numbers.items()}, states)[0]
    for reaction, state in np.argwhere(~((rates >= 0) & (rates < np.inf)))[:1]:
        _refuse_rate(lattice, reaction, f"{rates[reaction, state]:g}", states[state])
    return rates


def padded(n: int) -> int:
    """Few different lengths mean few compilations."""
    grain = max(1024, 2 ** (n.bit_length() - 2))
    return -(-n // grain) * grain


def _refuse_rate(lattice: Lattice, reaction: int, value: str, state: np.ndarray) -> NoReturn:
    raise ProppaError(
        f"The propensity of '{lattice.network.reactions[reaction].name}' is {value} at "
        f"{_counts(lattice, state)}, which the process can reach. It must be 0 or more."
    )


def _counts(lattice: Lattice, state: np.ndarray) -> str:
    return ", ".join(f"{name} = {n}" for name, n in zip(lattice.entries, state, strict=True))


@jax.jit
def _run(law: jax.Array, rates: jax.Array, sources: jax.Array, duration: jax.Array) -> jax.Array:
    total = propagate(law, generator(rates * duration, sources), floor=FLOOR)[0]
    # No jump leaves these states, so this also removes the series' rounding from the total.
    return total * (law.sum() / total.sum())


def _outset(lattice: Lattice, numbers: dict, states: jax.Array) -> Leg:
    timing = Timing(lattice, numbers, states)
    for event, time in zip(lattice.network.events, np.asarray(timing.event_times), strict=True):
        if np.isnan(time):
            raise ProppaError(f"The time of '{event.label}' is undefined. Check its expression.")
    return jax.device_get(timing.outset())


@functools.partial(jax.jit, static_argnums=0)
def _following(lattice: Lattice, numbers: dict, states: jax.Array, leg: Leg, end: Any) -> tuple[Leg, Any]:
    timing = Timing(lattice, numbers, states)
    leg = timing.following(leg, end)
    return leg, None if lattice.smooth else timing.rates(leg).shapes


@functools.partial(jax.jit, static_argnums=0)
def _varied(
    lattice: Lattice,
    numbers: dict,
    states: jax.Array,
    leg: Leg,
    law: jax.Array,
    sources: jax.Array,
    is_on: jax.Array,
    n_inner: Any,
    limit: Any,
    budget: Any,
) -> varying.Carried:
    rates = Timing(lattice, numbers, states).rates(leg)
    rates = rates._replace(shapes=jnp.where(jnp.arange(len(law)) < n_inner, rates.shapes, 0.0))
    return varying.carry([logs.log(law)], rates, sources, is_on, _ACCURACY, limit, budget=budget)
