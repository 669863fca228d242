"""The direct method for large networks, with tables in place of written-out laws.

A jump updates only the propensities that read what it changed (Gibson and Bruck, 2000), and a binary tree
of their sums finds the next reaction in logarithmic time. Each sum is recomputed from its two parts, so no
rounding builds up.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax import lax

from proppa_jax.network.expressions import Expr, as_written, names_in, symbol, variable_name
from proppa_jax.network.forms import form_of, slot_name
from proppa_jax.network.network import Network
from proppa_jax.simulation.generator import Generator
from proppa_jax.simulation.kinetics import JumpLaw
from proppa_jax.simulation.packed import Packed, stacked
from proppa_jax.simulation.rule import Ending, Numbers, Start
from proppa_jax.simulation.ssa import jump_draws, uncounted
from proppa_jax.simulation.status import Status

_LARGEST_EXACT = 2.0**53
_Index = np.uint32  # JAX spends no test on an index that cannot be negative


class _Sparse(NamedTuple):
    values: jax.Array  # the counts, the numbers, the rates and the literals
    sums: jax.Array  # node i sums nodes 2i and 2i + 1, and the propensities are the leaves
    chosen: jax.Array  # the reaction that fires at `clock`
    clock: jax.Array
    generator: Generator
    n_events: jax.Array
    max_events: jax.Array
    largest: jax.Array  # the largest count so far


class SparseMethod:
    is_continuous = is_differentiable = False

    def __init__(self, network: Network, laws: Mapping[int, JumpLaw]) -> None:
        """`laws` holds those to run, by the index of their reaction."""
        self._network, self._indices = network, np.array(list(laws), np.int32)
        self.reads = names_in(*(part for law in laws.values() for part in (law.rate, law.shape)))
        self._names = (*network.entries, *network.numbers, *map(variable_name, network.variables))
        rates = list(dict.fromkeys(law.rate for law in laws.values() if not law.rate.is_Atom))
        stored = {rate: symbol(f"rate({place})") for place, rate in enumerate(rates)}
        self._places: dict[Any, int] = {
            name: place for place, name in enumerate([*self._names, *map(str, stored.values())])
        }
        self._rates = _LawTable([JumpLaw(rate, sympy.S.One, {}, False) for rate in rates], self._places)
        self._laws = _LawTable(
            [replace(law, rate=stored.get(law.rate, law.rate)) for law in laws.values()], self._places
        )
        self._depth = max(len(laws) - 1, 1).bit_length()

        readers = defaultdict(set)
        for place, law in enumerate(laws.values()):
            for name in names_in(law.shape) | law.gates.keys():
                readers[self._places[name]].add(place)

        def affected(entries: Iterable[int]) -> list[int]:
            places = set().union(*(readers[entry] for entry in entries))
            return sorted(places, key=lambda place: (self._laws.forms[place], place))

        # Two more reactions change nothing. One follows the reactions that are not ours, and one anything.
        changes = network.changes[self._indices]
        changed = [np.flatnonzero(row).tolist() for row in changes]
        foreign = np.flatnonzero(np.delete(network.changes, self._indices, axis=0).any(axis=0)).tolist()
        self._foreign = {network.entries[entry] for entry in foreign}
        self._after_foreign, self._after_anything = len(laws), len(laws) + 1
        self._changed = _Lists([*changed, [], []])
        self._steps = np.append(changes[changes != 0], 0.0)
        self._affected = _Lists([*map(affected, changed), affected(foreign), range(len(laws))])

    def prepare(self, start: Start) -> Start:
        counts, others = jnp.asarray(start.counts), list(self._places)[len(self._network.species) :]
        rest = stacked([start.numbers.get(key, 0.0) if isinstance(key, str) else key for key in others])
        return start._replace(numbers={}, counts=(jnp.concatenate([counts, rest]), counts.max()))

    def begin(self, start: Start) -> _Sparse:
        values, largest = start.counts
        return _Sparse(
            values=self._with_rates(values),
            sums=jnp.zeros(2 << self._depth),
            chosen=jnp.asarray(self._after_anything, _Index),
            clock=jnp.where((largest < _LARGEST_EXACT) & (start.max_events >= 0), start.time, jnp.nan),
            generator=start.generator,
            n_events=jnp.int64(-1),
            max_events=start.max_events,
            largest=largest,
        )

    def step(self, state: _Sparse, until: jax.Array) -> _Sparse:
        def change(carry: tuple[jax.Array, jax.Array], place: jax.Array, entry: jax.Array) -> Any:
            values, largest = carry
            count = values[entry] + jnp.asarray(self._steps)[place]
            return _with(values, entry, count), jnp.where(count > largest, count, largest)

        def refresh(sums: jax.Array, place: jax.Array, reaction: jax.Array) -> jax.Array:
            propensity = self._laws.value(reaction, values)
            node, total = reaction + (1 << self._depth), jnp.where(propensity >= 0, propensity, jnp.nan)
            for _ in range(self._depth):
                sums = _with(sums, node, total)
                node, total = node >> 1, total + sums[node ^ 1]
            return _with(sums, node, total)

        values, largest = self._changed.fold(state.chosen, change, (state.values, state.largest))
        sums = self._affected.fold(state.chosen, refresh, state.sums)
        waiting, uniform, generator = jump_draws(state.generator, sums[1])
        node, target = jnp.asarray(1, _Index), uniform * sums[1]
        for _ in range(self._depth):
            left, right = sums[2 * node], sums[2 * node + 1]
            goes_right = (target >= left) & (right > 0)
            node, target = 2 * node + goes_right, target - left * goes_right

        n_events = state.n_events + 1
        sound = (sums[1] < jnp.inf) & (n_events <= state.max_events) & (largest < _LARGEST_EXACT)
        clock = jnp.where(sound, state.clock + waiting, jnp.nan)
        chosen = node - (1 << self._depth)
        return _Sparse(values, sums, chosen, clock, generator, n_events, state.max_events, largest)

    def resume(self, state: _Sparse, time: jax.Array, changes: Numbers, jumped: Any = False) -> _Sparse:
        values, largest = state.values, state.largest
        for name, value in changes.items():
            values = _with(values, _Index(self._places[name]), value)
            largest = jnp.maximum(largest, value) if name in self._network.entries else largest
        is_foreign = changes.keys() <= self._foreign
        return state._replace(
            values=values if is_foreign else self._with_rates(values),
            chosen=jnp.maximum(state.chosen, self._after_foreign if is_foreign else self._after_anything),
            clock=time,
            n_events=uncounted(state, time, jumped),
            largest=largest,
        )

    def _with_rates(self, values: jax.Array) -> jax.Array:
        def store(place: jax.Array, values: jax.Array) -> jax.Array:
            return _with(values, place + len(self._names), self._rates.value(place, values))

        return _for_each(0, len(self._rates.forms), store, values) if self._rates.forms else values

    def clock(self, state: _Sparse) -> jax.Array:
        return state.clock

    def due(self, state: _Sparse, until: jax.Array) -> jax.Array:
        return ~(state.clock <= until)

    def failed(self, state: _Sparse) -> jax.Array:
        return jnp.isnan(state.clock)

    def values(self, state: _Sparse) -> Numbers:
        return Packed(self._places, state.values)

    def restart_tallies(self, state: _Sparse) -> _Sparse:
        values = state.values
        for place in range(len(self._network.species), len(self._network.entries)):
            values = _with(values, _Index(place), 0.0)
        return state._replace(values=values)

    def finish(self, state: _Sparse) -> Ending:
        def first_bad(place: jax.Array, culprit: jax.Array) -> jax.Array:
            is_bad = (culprit < 0) & ~(state.sums[place + (1 << self._depth)] < jnp.inf)
            return jnp.where(is_bad, jnp.asarray(self._indices)[place], culprit)

        status = jnp.where(state.n_events > state.max_events, Status.EVENT_BUDGET, Status.BAD_PROPENSITY)
        status = jnp.where(state.largest < _LARGEST_EXACT, status, Status.COUNT_OVERFLOW)
        status = jnp.where(self.failed(state), status, Status.FINISHED).astype(jnp.int32)
        n_suspects = jnp.where(status == Status.BAD_PROPENSITY, len(self._indices), 0)
        culprit = _for_each(0, n_suspects, first_bad, jnp.int32(-1))
        return Ending(status, jnp.maximum(jnp.minimum(state.n_events, state.max_events), 0), culprit)


class _LawTable:
    """Laws as a few forms, and for each law the places of the values that fill its form's slots."""

    def __init__(self, laws: Sequence[JumpLaw], places: dict[Any, int]) -> None:
        """Literals are added to `places`."""
        templates: dict[Any, int] = {}
        self.forms: list[int] = []
        filled = []
        with as_written():
            for law in laws:
                slots: list[Any] = list(law.gates)
                gates = tuple((slot_name(place), ends) for place, ends in enumerate(law.gates.values()))
                rate = _slot(law.rate, slots) if law.rate.is_Atom else form_of(law.rate, slots)
                template = (rate, _shape(law, slots), gates, len(slots))
                self.forms.append(templates.setdefault(template, len(templates)))
                filled.append([places.setdefault(key, len(places)) for key in slots])
        self._templates = list(templates)
        self._width = max(map(len, filled), default=0)
        self._slots = np.array([row + [0] * (self._width - len(row)) for row in filled], _Index).ravel()

    def value(self, index: jax.Array, values: jax.Array) -> jax.Array:
        def of_form(rate: Expr, shape: Expr, gates: Any, n_slots: int) -> jax.Array:
            places = (jnp.asarray(self._slots)[index * self._width + slot] for slot in range(n_slots))
            read = {slot_name(slot): values[place] for slot, place in enumerate(places)}
            return JumpLaw(rate, shape, dict(gates), False).propensity(read, np.dtype(np.float64))[0]

        branches = [functools.partial(of_form, *template) for template in self._templates]
        return lax.switch(jnp.asarray(np.array(self.forms, np.int32))[index], branches)


def _shape(law: JumpLaw, slots: list[Any]) -> Expr:
    """Mass action up to second order is one form, padded with ones, which spares the CPU a guess."""
    factors = [] if law.shape == 1 else sympy.Mul.make_args(law.shape)
    if len(factors) <= 2 and all(factor.is_Symbol for factor in factors):
        return sympy.Mul(*(_slot(factor, slots) for factor in (*factors, sympy.S.One, sympy.S.One)[:2]))
    return form_of(law.shape, slots)


def _slot(atom: Expr, slots: list[Any]) -> Expr:
    slots.append(atom.name if atom.is_Symbol else float(atom))
    return symbol(slot_name(len(slots) - 1))


class _Lists:
    """Lists of indices of any lengths, end to end."""

    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        self._starts = np.cumsum([0, *map(len, lists)]).astype(_Index)
        self._members = np.array([*(member for each in lists for member in each), 0], _Index)

    def fold(self, which: jax.Array, body: Callable[..., Any], carry: Any) -> Any:
        """`body` takes the carry, a member's place among all members, and the member."""
        starts, members = jnp.asarray(self._starts), jnp.asarray(self._members)
        return _for_each(starts[which], starts[which + 1], lambda i, last: body(last, i, members[i]), carry)


def _for_each(start: Any, stop: Any, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    """`lax.fori_loop` would make a scan of a fixed range, which the vector executor does not lower."""
    first, end = jnp.asarray(start, _Index), jnp.asarray(stop, _Index)
    return lax.while_loop(lambda at: at[0] < end, lambda at: (at[0] + 1, body(*at)), (first, carry))[1]


def _with(array: jax.Array, index: Any, value: Any) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, jnp.asarray(value, array.dtype), index, 0)
