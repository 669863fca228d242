"""`taylor.summed` as machine code, with a value and its derivatives in the lanes of one vector.

XLA gathers each derivative apart, and copies the earlier terms at every step. This reads a state's value and
slopes with one load, which makes a gradient several times faster.
"""

import functools
from collections.abc import Iterable

from llvmlite import ir

from proppa_jax.executors.vector.ffi import buffer_at, open_handler
from proppa_jax.executors.vector.ir import BIT, INT32, INT64, NULL, Builder
from proppa_jax.executors.vector.kernel import register, target_name
from proppa_jax.master_equation.uniformisation import SHARE

_DOUBLE = ir.DoubleType()
_STEPS_BETWEEN_TESTS = 8
_TILE_ENTRIES = 256
# Far enough from overflow for the steps between two tests.
_LARGEST_SUM = 1e100
_UNDERFLOW = 1e-300


@functools.cache
def compiled(parts: tuple[int, ...], n_parts: int, n_powers: int, width: int) -> str:
    """The name of an FFI target. `parts` says to which generator each jump belongs, and 0 is the steady one.

    Operands: start (state, lane), exits (part, state, lane), inflows (jump, state, lane), polynomials
    (part - 1, power, lane), sources (jump, state), and the limit and the floor.
    Results: total (state, lane), size (state), the log of their unit and the steps, and room to work in
    (power + part - 1, state, lane).
    """
    module = ir.Module("series")
    frame = open_handler(module)
    buffers = [buffer_at(frame, side, i) for side, count in (("args", 6), ("rets", 4)) for i in range(count)]
    n_states = frame.builder.read(buffers[0]["dims"], 0, INT64)
    _Series(frame.builder, parts, n_parts, n_powers, width, n_states, [x["data"] for x in buffers]).emit()
    frame.builder.ret(NULL)
    code = str(module)
    register(target := target_name(code), "cpu", lambda: code)
    return target


class _Series:
    def __init__(
        self,
        builder: Builder,
        parts: tuple[int, ...],
        n_parts: int,
        n_powers: int,
        width: int,
        n_states: ir.Value,
        buffers: list[ir.Value],
    ) -> None:
        self._b, self._parts, self._n_parts, self._n_powers = builder, parts, n_parts, n_powers
        self._vector, self._n = ir.VectorType(_DOUBLE, width), n_states
        self._start, self._exits, self._inflows, self._polynomials, self._sources = buffers[:5]
        self._settings, self._total, self._size, self._outcome, self._room = buffers[5:]

    def emit(self) -> None:
        b, nothing = self._b, ir.Constant(self._vector, None)
        with b.count(INT64(0), self._n) as state:
            for slot in range(self._n_powers):
                term = nothing if slot else self._get(self._start, state)
                self._put(self._row(self._room, slot), state, term)
            self._put(self._total, state, nothing)
            b.write(self._size, state, _DOUBLE(0))
        n_steps, scale = b.variable(INT64(0)), b.variable(_DOUBLE(0))
        peak, ended = b.variable(_DOUBLE(0)), b.variable(BIT(0))
        reach = self._reach()
        with b.loop() as go_on_if:
            first = n_steps.get()
            is_within = b.fcmp_ordered("<", b.sitofp(first, _DOUBLE), b.read(self._settings, 0, _DOUBLE))
            go_on_if(b.and_(is_within, b.not_(ended.get())))
            n_steps.set(b.add(first, INT64(_STEPS_BETWEEN_TESTS)))
            self._sweep(first, reach)
            with b.count(INT64(0), self._n) as state:
                size = b.read(self._size, state, _DOUBLE)
                peak.set(b.select(b.fcmp_ordered(">", size, peak.get()), size, peak.get()))
            ended.set(self._has_ended(peak.get()))
            with b.if_then(b.fcmp_ordered(">", peak.get(), _DOUBLE(_LARGEST_SUM))):
                self._rescale(b.fdiv(_DOUBLE(1), peak.get()))
                scale.set(b.fadd(scale.get(), b.intrinsic("log", peak.get())))
                peak.set(_DOUBLE(1))
        b.write(self._outcome, 0, scale.get())
        b.write(self._outcome, 1, b.sitofp(n_steps.get(), _DOUBLE))

    def _reach(self) -> ir.Value:
        """The most places that a jump spans."""
        b, most = self._b, self._b.variable(INT64(0))
        with b.count(INT64(0), self._n) as state:
            for jump in range(len(self._parts)):
                span = b.sub(self._source(jump, state), state)
                most.set(b.intrinsic("smax", most.get(), b.intrinsic("smax", span, b.neg(span))))
        return most.get()

    def _sweep(self, first: ir.Value, reach: ir.Value) -> None:
        """Several steps over one tile of states after another, while it is in the cache.

        Each half of a step trails the one before by `reach`, so what it reads is ready and not yet replaced.
        """
        b, size = self._b, INT64(max(_TILE_ENTRIES // self._vector.count, 1))
        length = b.add(self._n, b.mul(reach, INT64(2 * _STEPS_BETWEEN_TESTS)))
        with (
            b.count(INT64(0), b.add(b.sdiv(length, size), INT64(1))) as tile,
            b.count(INT64(0), INT64(_STEPS_BETWEEN_TESTS)) as step,
        ):
            low = b.sub(b.mul(tile, size), b.mul(reach, b.add(step, step)))
            halves = [
                (b.intrinsic("smax", start, INT64(0)), b.intrinsic("smin", b.add(start, size), self._n))
                for start in (low, b.sub(low, reach))
            ]
            self._step(b.add(first, step), *halves)

    def _source(self, jump: int, state: ir.Value) -> ir.Value:
        b = self._b
        return b.sext(b.read(self._sources, b.add(b.mul(INT64(jump), self._n), state), INT32), INT64)

    def _step(self, step: ir.Value, summed: tuple, moved: tuple) -> None:
        """Each half has its range of states. Term n is in slot n % n_powers, before the weighted sums."""
        b, n_powers = self._b, self._n_powers
        terms = [
            self._row(self._room, b.urem(b.add(step, INT64(n_powers - lag)), INT64(n_powers)))
            for lag in range(n_powers)
        ]
        masses = [terms[0], *(self._row(self._room, n_powers + place) for place in range(self._n_parts - 1))]
        weights = [self._dual(self._polynomials, INT64(place)) for place in range(n_powers * len(masses[1:]))]
        with b.count(*summed) as state:
            earlier = [self._dual(term, state) for term in terms]
            for place, mass in enumerate(masses[1:]):
                own = weights[place * n_powers : (place + 1) * n_powers]
                self._put(mass, state, self._dot(zip(own, earlier, strict=True), _DOUBLE(1)))
            self._put(self._total, state, b.fadd(self._get(self._total, state), earlier[0][0]))
            b.write(self._size, state, b.fadd(b.read(self._size, state, _DOUBLE), self._abs(terms[0], state)))

        share = b.fdiv(_DOUBLE(1), b.sitofp(b.add(step, INT64(1)), _DOUBLE))
        with b.count(*moved) as state:
            products = [
                (tuple(map(b.fneg, self._dual(self._row(self._exits, part), state))), self._dual(mass, state))
                for part, mass in enumerate(masses)
            ]
            for jump, part in enumerate(self._parts):
                inflow = self._dual(self._row(self._inflows, jump), state)
                products.append((inflow, self._dual(masses[part], self._source(jump, state))))
            self._put(terms[-1], state, self._dot(products, share))

    def _has_ended(self, peak: ir.Value) -> ir.Value:
        b = self._b
        floor = b.fmul(b.fadd(b.read(self._settings, 1, _DOUBLE), _DOUBLE(_UNDERFLOW)), peak)
        place = b.variable(INT64(0))
        with b.loop() as go_on_if:
            state = place.get()
            go_on_if(b.icmp_signed("<", state, self._n))
            sizes = (self._abs(self._row(self._room, slot), state) for slot in range(self._n_powers))
            most = b.fadd(b.fmul(_DOUBLE(SHARE), b.read(self._size, state, _DOUBLE)), floor)
            go_on_if(b.fcmp_ordered("<=", functools.reduce(b.fadd, sizes), most))
            place.set(b.add(state, INT64(1)))
        return b.icmp_signed("==", place.get(), self._n)

    def _rescale(self, factor: ir.Value) -> None:
        b = self._b
        with b.count(INT64(0), self._n) as state:
            for row in (self._total, *(self._row(self._room, slot) for slot in range(self._n_powers))):
                self._put(row, state, b.fmul(self._get(row, state), self._spread(factor)))
            b.write(self._size, state, b.fmul(b.read(self._size, state, _DOUBLE), factor))

    def _dot(self, pairs: Iterable[tuple], factor: ir.Value) -> ir.Value:
        """A multiple of a sum of products. The product rule counts the values' own lane twice."""
        b, width = self._b, self._vector.count
        sums = [ir.Constant(self._vector, [-0.0] * width)] * 2
        for (x, x_value), (y, y_value) in pairs:
            sums = [b.intrinsic("fmuladd", x, y_value, sums[0]), b.intrinsic("fmuladd", y, x_value, sums[1])]
        if width == 1:
            return b.fmul(sums[0], self._spread(factor))
        halving = ir.Constant(self._vector, [0.5] + [1.0] * (width - 1))
        return b.fmul(b.fadd(*sums), b.fmul(halving, self._spread(factor)))

    def _row(self, array: ir.Value, row: ir.Value | int) -> ir.Value:
        return self._at(array, self._b.mul(INT64(row) if isinstance(row, int) else row, self._n))

    def _at(self, array: ir.Value, place: ir.Value) -> ir.Value:
        return self._b.offset(array, self._b.mul(place, INT64(self._vector.count)), _DOUBLE)

    def _get(self, array: ir.Value, place: ir.Value) -> ir.Value:
        return self._b.load(self._at(array, place), typ=self._vector, align=8)

    def _put(self, array: ir.Value, place: ir.Value, vector: ir.Value) -> None:
        self._b.store(vector, self._at(array, place), align=8)

    def _dual(self, array: ir.Value, place: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A vector, and its value in every lane."""
        return self._get(array, place), self._spread(self._b.read(self._at(array, place), 0, _DOUBLE))

    def _abs(self, array: ir.Value, place: ir.Value) -> ir.Value:
        return self._b.intrinsic("fabs", self._b.read(self._at(array, place), 0, _DOUBLE))

    def _spread(self, value: ir.Value) -> ir.Value:
        first = self._b.insert_element(ir.Constant(self._vector, None), value, INT32(0))
        return self._b.shuffle_vector(
            first, first, ir.Constant(ir.VectorType(INT32, self._vector.count), None)
        )
