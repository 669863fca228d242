"""What an executor runs: five functions of one path's scalars, traced once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

Tree = Any

_MANY_OPERATIONS = 3000


@dataclass(frozen=True)
class Program:
    """Every executor gives each path the result of this loop:

        state = begin(inputs)
        for time, cells in rows:
            while not due(state, time):
                state = step(state, time)
            state, records, stop = visit(state, time, cells)
            if stop:
                break
            keep(records)
        results = finish(state)

    Leaves are scalars, or vectors that are read and changed an element at a time. `records` is a tuple of
    groups; a group is a tuple of floats of one type, and becomes an array with axes (row, member) that is
    NaN from a stop on. Lanes that have nothing to do may be stepped too, so an inner loop must end whatever
    its input.
    """

    begin: Callable[[Tree], Tree]
    step: Callable[[Tree, jax.Array], Tree]
    due: Callable[[Tree, jax.Array], jax.Array]
    visit: Callable[[Tree, jax.Array, Tree], tuple[Tree, tuple[tuple[jax.Array, ...], ...], jax.Array]]
    finish: Callable[[Tree], Tree]


@dataclass(frozen=True, eq=False)
class Traced:
    """A program's functions over flat lists of scalars, in the order of `Program`'s arguments."""

    begin: ClosedJaxpr
    step: ClosedJaxpr
    due: ClosedJaxpr
    visit: ClosedJaxpr
    finish: ClosedJaxpr
    groups: tuple[tuple[int, np.dtype], ...]  # the size and type of each group of records
    n_leaves: tuple[int, ...]  # in each group
    results: Any  # the tree structure of what `finish` returns

    @property
    def n_inputs(self) -> int:
        return len(self.begin.in_avals)

    @property
    def n_operands(self) -> int:
        return self.n_inputs + len(self.visit.in_avals) - len(self.begin.out_avals)

    @property
    def n_outputs(self) -> int:
        return len(self.groups) + len(self.finish.out_avals)

    @property
    def state_types(self) -> list[np.dtype]:
        return [aval.dtype for aval in self.begin.out_avals]

    @cached_property
    def is_large(self) -> bool:
        """If so, one copy of a step keeps a core busy, and further copies only take long to compile."""
        return _size(self.step.jaxpr) > _MANY_OPERATIONS

    @property
    def has_arrays(self) -> bool:
        return any(aval.shape for aval in self.begin.out_avals)

    def split_visit(self, values: Sequence[Any]) -> tuple[list[Any], list[list[Any]], Any]:
        """`visit`'s flat results as (state, groups of records, stop)."""
        remaining = iter(values)
        state = [next(remaining) for _ in self.begin.out_avals]
        return state, [[next(remaining) for _ in range(n)] for n in self.n_leaves], next(remaining)

    def output_shapes(self, operands: Sequence[jax.Array]) -> list[jax.ShapeDtypeStruct]:
        """The records, then the results, of a batch.

        The operands are the inputs (path, ...), the times (path, row) and the cells (path, row). One that
        all paths share has a first axis of length 1.
        """
        [n_paths] = np.broadcast_shapes(*(operand.shape[:1] for operand in operands))
        n_rows = operands[self.n_inputs].shape[1]
        records = [jax.ShapeDtypeStruct((n_paths, n_rows, size), dtype) for size, dtype in self.groups]
        return records + [jax.ShapeDtypeStruct((n_paths,), aval.dtype) for aval in self.finish.out_avals]


def trace(program: Program, inputs: Tree, cells: Tree) -> Traced:
    """Trace a program for scalars of the types of `inputs` and of one row's `cells`."""
    time = np.float64(0)
    begin, state = jax.make_jaxpr(program.begin, return_shape=True)(inputs)
    visit, (_, groups, _) = jax.make_jaxpr(program.visit, return_shape=True)(state, time, cells)
    finish, results = jax.make_jaxpr(program.finish, return_shape=True)(state)
    return Traced(
        begin=begin,
        step=jax.make_jaxpr(program.step)(state, time),
        due=jax.make_jaxpr(program.due)(state, time),
        visit=visit,
        finish=finish,
        groups=tuple((sum(leaf.size for leaf in group), group[0].dtype) for group in groups),
        n_leaves=tuple(map(len, groups)),
        results=jax.tree.structure(results),
    )


def _size(jaxpr: Jaxpr) -> int:
    inner = (each for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
    return len(jaxpr.eqns) + sum(map(_size, inner))


def changed_leaves(function: ClosedJaxpr, n_leaves: int) -> list[int]:
    """The places in the state that a function does not hand back untouched."""
    before, after = function.jaxpr.invars, function.jaxpr.outvars
    return [leaf for leaf in range(n_leaves) if after[leaf] is not before[leaf]]
