"""Where expressions jump, kink or change quickly in time, found by enclosures so that no pulse is missed."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax.lax import stop_gradient

from proppa_jax.network.expressions import TIME, Expr, as_written, evaluate, names_in, rebuilt, symbol
from proppa_jax.network.functions import Above, AtLeast, Equals, Table
from proppa_jax.network.intervals import enclose

COMPARISONS = (Above, AtLeast, Equals)
_JUMPS = (sympy.Heaviside, sympy.floor, sympy.ceiling, *COMPARISONS)

# Enclosures never settle a switch such as H(a * time - b * time) at a = b. Once they have failed this
# often, on spans below this share of the whole, samples decide.
_MOST_DOUBTS, _SHORT = 2000, 1e-4
# A step may change the argument of an exponential or a sine by this much.
_WIDEST_PHASE = 3.0
# Beyond this argument an exponential is lost in rounding beside 1, or 1 beside it.
_SATURATED = 40.0
# Where in a span its held values are read. No model switches at this share of a round number.
_INSIDE = 2**0.5 - 1


class _Search(NamedTuple):
    start: jax.Array  # nothing switches up to here
    width: jax.Array
    doubts: jax.Array  # for each switch
    was_clear: jax.Array
    found: jax.Array


class Switches:
    """Those of some expressions. The names in `moving` change between events, so are not known in advance.

    A jump is a part that is constant between breaks, such as `H(time - 3)` or a step table. A solver that
    reads its `held` value instead sees a smooth law right up to both ends of a span.
    """

    def __init__(self, expressions: Sequence[Expr], moving: Collection[str]) -> None:
        timed = list(dict.fromkeys(node for expression in expressions for node in _timed_parts(expression)))
        known = [node for node in timed if not names_in(node) & set(moving)]
        self.tables = list(dict.fromkeys(type(node) for node in known if isinstance(node, Table)))
        # Inner ones come first.
        self.jumps = [x for x in known if isinstance(x, _JUMPS) or (isinstance(x, Table) and not x.is_linear)]
        self.names = [f"held({place})" for place in range(len(self.jumps))]
        with as_written():
            kinks = [side for node in known for side in _sides(node)]
            self._watched = [node for node in self.jumps if not isinstance(node, Table)] + kinks
            smooth = (node for expression in expressions for node in _timed_parts(self.holding(expression)))
            phases = [phase for node in smooth for phase in _phases(node)]
            # A step may cross one of the switches that move with the state, but not both edges of a pulse.
            unknown = [self.holding(node) for node in timed if node not in known and isinstance(node, _JUMPS)]
            phases += [(2 * sympy.Add(*unknown), np.inf)] if unknown else []
        self._phases = list(dict.fromkeys(phases))

    @property
    def has_breaks(self) -> bool:
        return bool(self.tables or self._watched)

    @property
    def has_pulses(self) -> bool:
        """Whether `longest_step` can shorten a step."""
        return bool(self._phases)

    def holding(self, expression: Expr) -> Expr:
        """The expression with one of `names` for each jump."""
        if not self.jumps or TIME not in names_in(expression) or expression.is_Atom:
            return expression
        if expression in self.jumps:
            return symbol(self.names[self.jumps.index(expression)])
        with as_written():
            return rebuilt(expression, map(self.holding, expression.args))

    def held_at(self, values: Mapping[str, Any], time: Any) -> jax.Array:
        return stop_gradient(_values_at(self.jumps, values, time))

    def held_inside(self, values: Mapping[str, Any], start: Any, end: Any) -> jax.Array:
        """The value of each jump over a span with no break."""
        return self.held_at(values, start + _INSIDE * (end - start))

    def named(self, held: jax.Array) -> dict[str, jax.Array]:
        return {name: held[place] for place, name in enumerate(self.names)}

    def held_over(self, values: Mapping[str, Any], start: Any, end: Any) -> dict[str, jax.Array]:
        return self.named(self.held_inside(values, start, end))

    def shifts(self, values: Mapping[str, Any], time: Any, changed: jax.Array) -> jax.Array:
        """For each jump that `changed` at `time`: zero, with the derivative of that instant."""
        shifts: list[Any] = []
        for place, jump in enumerate(self.jumps):
            shift: Any = 0.0
            if not isinstance(jump, Table):
                gap = gap_of(jump)
                now = jnp.asarray(stop_gradient(time), float)
                value, speed = jax.jvp(
                    lambda t, gap=gap: _values_at([gap], values, t)[0], (now,), (jnp.ones_like(now),)
                )
                shift = root_shift(value, speed)
            # A jump inside the argument takes the whole across with it.
            for inner in range(place):
                shift = (
                    jnp.where(changed[inner], shifts[inner], shift) if jump.has(self.jumps[inner]) else shift
                )
            shifts.append(jnp.where(changed[place], shift, 0.0))
        return jnp.array(shifts, float)

    def next_break(self, values: Mapping[str, Any], time: Any, end: Any) -> jax.Array:
        """As `next_instant`, with its derivative by `values`.

        Of jumps that coincide, one that reads a number gives the derivative.
        """
        instant = self.next_instant(values, time, end)
        movable = np.array([names_in(jump) != {TIME} for jump in self.jumps], bool)
        if not movable.any():
            return instant
        at = jnp.where(instant < jnp.inf, instant, stop_gradient(time))
        before, after = self.held_inside(values, stop_gradient(time), at), self.held_at(values, at)
        # Where the span is a sliver, a point inside it may already have switched.
        before = jnp.where((before == after).all(), self.held_at(values, time), before)
        changed = before != after
        return instant + self.shifts(values, at, changed)[jnp.argmax(changed & movable)]

    def next_instant(self, values: Mapping[str, Any], time: Any, end: Any) -> jax.Array:
        """The first break after `time` and by `end`, or infinity. It is just on the switch's far side."""
        values, time, end = stop_gradient((dict(values), jnp.asarray(time, float), jnp.asarray(end, float)))
        instant = jnp.full((), jnp.inf)
        for table in self.tables:
            following = jnp.asarray(np.append(table.times[1:], np.inf))[table.row_at(jnp, time)]
            instant = jnp.minimum(instant, following)
        if self._watched:
            instant = jnp.minimum(instant, self._searched(values, time, jnp.minimum(instant, end)))
        return jnp.where(instant <= end, instant, jnp.inf)

    def longest_step(self, values: Mapping[str, Any], time: Any, step: Any) -> jax.Array:
        """`step`, halved until the stages of a solver must see any pulse. `values` has the held ones."""
        phases = [(phase, limit) for phase, limit in self._phases if names_in(phase) <= {*values, TIME}]
        if not phases:
            return step
        values, time, step = stop_gradient((dict(values), time, jnp.asarray(step, float)))
        shortest = 1e-14 * time + 1e-22 * step

        def is_too_long(step: jax.Array) -> jax.Array:
            widths = []
            for phase, limit in phases:
                low, high = enclose(phase, values, time, time + step)
                widths.append(jnp.clip(high, -limit, limit) - jnp.clip(low, -limit, limit))
            return (jnp.array(widths) > _WIDEST_PHASE).any() & (step > shortest)

        return jax.lax.while_loop(is_too_long, lambda step: step / 2, step)

    def _searched(self, values: Mapping[str, Any], time: jax.Array, end: jax.Array) -> jax.Array:
        """Clears ever longer spans, and halves one that may hold a break."""
        first = jnp.nan_to_num(_values_at(self._watched, values, time))

        def narrow(search: _Search) -> _Search:
            start, stop = search.start, jnp.minimum(search.start + search.width, end)
            spans = (enclose(switch, values, start, stop) for switch in self._watched)
            unsure = jnp.array([low != high for low, high in spans]) & (search.doubts < _MOST_DOUBTS)
            differs = (jnp.nan_to_num(_values_at(self._watched, values, stop)) != first).any()
            is_sliver = stop - start <= jnp.maximum(4e-16 * stop, 1e-25 * end)
            is_clear = ~differs & (is_sliver | ~unsure.any())
            found = differs & is_sliver
            return _Search(
                jnp.where(is_clear | found, stop, start),
                (stop - start) * jnp.where(is_clear, jnp.where(search.was_clear | is_sliver, 2.0, 1.0), 0.5),
                search.doubts + (unsure & ~differs & (stop - start < _SHORT * (end - time))),
                is_clear,
                found,
            )

        begun = _Search(time, end - time, jnp.zeros(len(first), int), jnp.array(False), jnp.array(False))
        ended = jax.lax.while_loop(lambda x: ~x.found & (x.start < end), narrow, begun)
        return jnp.where(ended.found, ended.start, jnp.inf)


def comparisons_in(*conditions: Expr) -> list[Expr]:
    """Those that the conditions join, leaving out any inside the things compared."""
    found: list[Expr] = []
    for condition in conditions:
        found += [condition] if isinstance(condition, COMPARISONS) else comparisons_in(*condition.args)
    return list(dict.fromkeys(found))


def gap_of(jump: Expr) -> Expr:
    """What passes through a fixed level at the instant of a jump."""
    with as_written():
        return jump.args[0] - jump.args[1] if isinstance(jump, COMPARISONS) else jump.args[0]


def root_shift(gap: jax.Array, speed: jax.Array) -> jax.Array:
    """Zero, with the derivative of the instant at which `gap`, moving at `speed`, passes its level."""
    speed = stop_gradient(speed)
    crosses = jnp.isfinite(gap + speed) & (speed != 0)
    return jnp.where(crosses, (stop_gradient(gap) - gap) / jnp.where(crosses, speed, 1.0), 0.0)


def _values_at(expressions: Sequence[Expr], values: Mapping[str, Any], time: Any) -> jax.Array:
    return jnp.array([evaluate(expression, {**values, TIME: time}) for expression in expressions], float)


def _timed_parts(node: Expr) -> Iterator[Expr]:
    if node.args and TIME in names_in(node):
        for part in node.args:
            yield from _timed_parts(part)
        yield node


def _sides(node: Expr) -> list[Expr]:
    """Conditions that change where the node has a kink."""
    if isinstance(node, sympy.Abs):
        return [Above(node.args[0], 0)]
    pairs = itertools.combinations(node.args, 2) if isinstance(node, sympy.Min | sympy.Max) else ()
    return [Above(*pair) for pair in pairs if TIME in names_in(*pair)]


def _phases(node: Expr) -> list[tuple[Expr, float]]:
    """What must change little in a step for the node to look like a polynomial, and where it saturates."""
    if isinstance(node, sympy.sin | sympy.cos):
        return [(node.args[0], np.inf)]
    if isinstance(node, sympy.exp | sympy.tanh):
        return [(node.args[0] * (1 if isinstance(node, sympy.exp) else 2), _SATURATED)]
    if not node.is_Pow:
        return []
    base, exponent = node.args
    size = sympy.log(sympy.Abs(base, evaluate=False), evaluate=False)
    if TIME in names_in(exponent) or exponent.is_negative:
        return [(exponent * size, _SATURATED)]
    # A positive power hides nothing near zero, but a high one sharpens the crests of a wave.
    waves = [wave.args[0] for wave in base.atoms(sympy.sin, sympy.cos) if TIME in names_in(wave)]
    phases = [(sympy.sqrt(sympy.Abs(exponent)) * wave, np.inf) for wave in sorted(waves, key=str)]
    return (
        phases
        if exponent.is_Number
        else [*phases, (sympy.Min(exponent, 0, evaluate=False) * size, _SATURATED)]
    )
