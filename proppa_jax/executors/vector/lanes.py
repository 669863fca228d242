"""The loop that one thread runs.

Vector code steps all lanes until one falls due. Scalar code then serves that lane: it visits the rows
that the path has passed, and refills the lane once the path is over.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from proppa_jax.executors.program import Traced, changed_leaves
from proppa_jax.executors.vector.arrays import Array, borrowed, is_array
from proppa_jax.executors.vector.control import Slot
from proppa_jax.executors.vector.ir import BIT, BYTE, INT64, Builder, scalar_type
from proppa_jax.executors.vector.primitives import Lowering

FEW_LANES = 2

_TIME = ir.DoubleType()
_VECTOR_ALIGNMENT = 64
_BLOCKS_PER_THREAD = 16


@dataclass(frozen=True)
class Batch:
    """A batch as the emitted code sees it. Buffers are in the order of `Traced.output_shapes`."""

    n_paths: ir.Value
    n_rows: ir.Value
    n_lanes: ir.Value  # how many of its lanes a thread may fill
    n_threads: ir.Value
    unclaimed: ir.Value  # the address of the first path that no thread has claimed
    interrupt: ir.Value | None  # the address of a byte that is set to abandon the batch
    operands: Sequence[ir.Value]
    strides: Sequence[ir.Value]  # elements from one path to the next, or 0 where all share an operand
    outputs: Sequence[ir.Value]


class LaneLoop:
    def __init__(self, builder: Builder, program: Traced, width: int, batch: Batch, burst: int) -> None:
        """The hot loop is left after `burst` steps, even if no lane is due."""
        self.burst = burst
        self.builder, self.program, self.width, self.batch = builder, program, width, batch
        self.scalar = Lowering(builder)
        self.types = [self.scalar.type(dtype) for dtype in program.state_types]

        def per_lane() -> ir.Value:
            memory = builder.reserve(8 * width, _VECTOR_ALIGNMENT)
            builder.write(memory, 0, ir.Constant(ir.VectorType(INT64, width), None))
            return memory

        self.state: list[Any] = [
            Array.reserved(builder, aval.size, aval.dtype) if is_array(aval) else per_lane()
            for aval in program.begin.out_avals
        ]
        self.until, self.path, self.row = per_lane(), per_lane(), per_lane()
        self.busy = builder.variable(INT64(0))  # a bit for each lane that holds a path
        self.next_path, self.block_end = builder.variable(INT64(0)), builder.variable(INT64(0))

    def emit(self) -> ir.Value:
        """Run paths until none is left. Returns whether the batch was abandoned."""
        b = self.builder
        waiting = b.variable(b.sub(b.shl(INT64(1), self.batch.n_lanes), INT64(1)))
        with b.loop() as go_on_if:
            with b.loop() as while_waiting:
                lanes = waiting.get()
                while_waiting(b.nonzero(lanes))
                self._serve(b.intrinsic("cttz", lanes, BIT(1)))
                waiting.set(b.and_(lanes, b.sub(lanes, INT64(1))))
            go_on_if(b.nonzero(self.busy.get()))
            if self.batch.interrupt is not None:
                go_on_if(b.not_(b.nonzero(b.load_atomic(self.batch.interrupt, "monotonic", 1, typ=BYTE))))
            if self.width <= FEW_LANES or self.program.is_large:
                waiting.set(self._step_until_due(self.width))
            else:
                # A single long path should not pay for empty lanes.
                with b.if_else(b.nonzero(b.lshr(self.busy.get(), INT64(FEW_LANES)))) as (many, few):
                    with many:
                        waiting.set(self._step_until_due(self.width))
                    with few:
                        waiting.set(self._step_until_due(FEW_LANES))
        return b.nonzero(self.busy.get())

    def _step_until_due(self, width: int) -> ir.Value:
        """The hot loop, over the first `width` lanes. Returns a bit for each lane that has fallen due."""
        b, busy = self.builder, self.busy.get()
        lowering = self.scalar
        if width > 1:
            lowering = Lowering(
                b, width, b.bitcast(b.trunc(busy, ir.IntType(width)), ir.VectorType(BIT, width))
            )
        moving = changed_leaves(self.program.step, len(self.types))
        until = b.read(self.until, 0, lowering.type(np.dtype(np.float64)))
        state = [Slot(lowering, aval) for aval in self.program.begin.out_avals]
        for slot, value in zip(state, self._state_of(0, lowering), strict=True):
            slot.set(value)
        fuel = b.variable(INT64(self.burst))
        with b.loop() as go_on_if:
            stepped = lowering.call(self.program.step, [*(leaf.get() for leaf in state), until])
            for place in moving:
                state[place].set(stepped[place])
            stepped = borrowed(leaf.get() for leaf in state)
            due = b.and_(b.lane_bits(lowering.call(self.program.due, [*stepped, until])[0]), busy)
            go_on_if(b.not_(b.nonzero(due)))
            fuel.set(b.sub(fuel.get(), INT64(1)))
            go_on_if(b.nonzero(fuel.get()))
        for place in moving:
            self._keep(place, 0, state[place].get())
        return due

    def _serve(self, lane: ir.Value) -> None:
        """Leave a lane with a path that is ready to step, or idle if there are none left."""
        b, bit = self.builder, self.builder.shl(INT64(1), lane)

        def occupied() -> ir.Value:
            return b.nonzero(b.and_(self.busy.get(), bit))

        with b.loop() as go_on_if:
            with b.if_then(occupied()), b.if_then(self._visit(lane)):
                self._finish(lane)
                self.busy.set(b.xor(self.busy.get(), bit))
            with b.if_then(b.not_(occupied())):
                path = self._claim()
                go_on_if(b.icmp_signed("<", path, self.batch.n_paths))
                self._begin(lane, path)
                self.busy.set(b.or_(self.busy.get(), bit))
            until = self._cell(self.program.n_inputs, lane, _TIME)
            b.write(self.until, lane, until)
            go_on_if(self.scalar.call(self.program.due, [*borrowed(self._state_of(lane)), until])[0])

    def _claim(self) -> ir.Value:
        """Large blocks keep threads off each other's pages, and small ones even out the end."""
        b, batch = self.builder, self.batch
        with b.if_then(b.icmp_signed("==", self.next_path.get(), self.block_end.get())):
            left = b.sub(batch.n_paths, b.load_atomic(batch.unclaimed, "monotonic", 8, typ=INT64))
            share = b.sdiv(left, b.mul(batch.n_threads, INT64(_BLOCKS_PER_THREAD)))
            size = b.intrinsic("smax", share, INT64(1))
            first = b.atomic_rmw("add", batch.unclaimed, size, "monotonic")
            self.next_path.set(first)
            self.block_end.set(b.add(first, size))
        path = self.next_path.get()
        self.next_path.set(b.add(path, INT64(1)))
        return path

    def _begin(self, lane: ir.Value, path: ir.Value) -> None:
        b, batch = self.builder, self.batch
        inputs = []
        for aval, operand, stride in zip(
            self.program.begin.in_avals, batch.operands, batch.strides, strict=False
        ):
            own = Array(
                b.offset(operand, b.mul(path, stride), self.scalar.type(aval.dtype)), aval.size, aval.dtype
            )
            inputs.append(own if is_array(aval) else own.read(b, INT64(0)))
        for place, value in enumerate(self.scalar.call(self.program.begin, inputs)):
            self._keep(place, lane, value)
        b.write(self.path, lane, path)
        b.write(self.row, lane, INT64(0))

    def _visit(self, lane: ir.Value) -> ir.Value:
        """Visit the lane's next row. Returns whether its path is over."""
        b, program = self.builder, self.program
        path, row = b.read(self.path, lane, INT64), b.read(self.row, lane, INT64)
        cells = [
            self._cell(place, lane, self.scalar.type(aval.dtype))
            for place, aval in enumerate(program.visit.in_avals[len(self.types) :], program.n_inputs)
        ]
        visited = self.scalar.call(program.visit, [*self._state_of(lane), *cells])
        state, groups, stop = program.split_visit(visited)
        self._record(path, row, groups)
        for place in changed_leaves(program.visit, len(self.types)):
            self._keep(place, lane, state[place])
        next_row = b.add(row, INT64(1))
        b.write(self.row, lane, b.select(stop, row, next_row))  # `_finish` blanks the records from here
        return b.or_(stop, b.icmp_signed("==", next_row, self.batch.n_rows))

    def _finish(self, lane: ir.Value) -> None:
        b, groups = self.builder, self.program.groups
        path, row = b.read(self.path, lane, INT64), b.read(self.row, lane, INT64)
        for start, (size, dtype) in zip(self._records_from(path, row), groups, strict=True):
            with b.count(INT64(0), b.mul(b.sub(self.batch.n_rows, row), INT64(size))) as place:
                b.write(start, place, scalar_type(dtype)(np.nan))
        results = self.scalar.call(self.program.finish, self._state_of(lane))
        for output, result in zip(self.batch.outputs[len(groups) :], results, strict=True):
            b.write(output, path, result)

    def _record(self, path: ir.Value, row: ir.Value, groups: Sequence[Sequence[Any]]) -> None:
        b = self.builder
        for start, group in zip(self._records_from(path, row), groups, strict=True):
            for value in group:
                if isinstance(value, Array):
                    replace(value, address=start).assign(b, value)
                    start = b.offset(start, value.size * value.dtype.itemsize)
                else:
                    b.write(start, 0, value)
                    start = b.offset(start, 1, value.type)

    def _records_from(self, path: ir.Value, row: ir.Value) -> list[ir.Value]:
        """Where each group's records for a row start."""
        b = self.builder
        place = b.add(b.mul(path, self.batch.n_rows), row)
        return [
            b.offset(output, b.mul(place, INT64(size)), scalar_type(dtype))
            for output, (size, dtype) in zip(self.batch.outputs, self.program.groups, strict=False)
        ]

    def _cell(self, operand: int, lane: ir.Value, of: ir.Type) -> ir.Value:
        b = self.builder
        start = b.mul(b.read(self.path, lane, INT64), self.batch.strides[operand])
        return b.read(self.batch.operands[operand], b.add(start, b.read(self.row, lane, INT64)), of)

    def _state_of(self, lane: ir.Value | int, lowering: Lowering | None = None) -> list[Any]:
        types = map((lowering or self.scalar).type, self.program.state_types)
        return [
            replace(memory) if isinstance(memory, Array) else self.builder.read(memory, lane, of)
            for memory, of in zip(self.state, types, strict=True)
        ]

    def _keep(self, place: int, lane: ir.Value | int, value: Any) -> None:
        if isinstance(value, Array):
            self.state[place].assign(self.builder, value)
        else:
            self.builder.write(self.state[place], lane, value)
