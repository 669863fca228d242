"""The reference executor: plain JAX loops over a fixed set of lanes. It runs on any device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from proppa_jax.executors.program import Traced, changed_leaves

_CPU_LANES = 64
_ACCELERATOR_LANES = 1 << 16
# Steps between two visits to the lanes. A lane that falls due waits for the rest of the burst.
_BURST = 32


class _Lanes(NamedTuple):
    state: list[jax.Array]
    path: jax.Array  # past the last path where a lane is idle
    row: jax.Array
    next_path: jax.Array
    outputs: list[jax.Array]


def execute(program: Traced, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Run a batch, refilling each finished lane with the next path."""
    shapes = program.output_shapes(operands)
    inputs, tables = operands[: program.n_inputs], operands[program.n_inputs :]
    n_paths, n_rows = shapes[0].shape[0], tables[0].shape[1]
    n_groups = len(program.groups)
    n_lanes = min(n_paths, _CPU_LANES if jax.default_backend() == "cpu" else _ACCELERATOR_LANES)
    moving = changed_leaves(program.step, len(program.state_types))

    def across_lanes(function: ClosedJaxpr) -> Callable[..., list[jax.Array]]:
        return jax.vmap(jaxpr_as_fun(function), axis_size=n_lanes)

    def begin(path: jax.Array) -> list[jax.Array]:
        return across_lanes(program.begin)(*(operand.at[path].get(mode="clip") for operand in inputs))

    def advance(state: list[jax.Array], until: jax.Array, busy: jax.Array) -> list[jax.Array]:
        def whole(leaves: list[jax.Array]) -> list[jax.Array]:
            moved = dict(zip(moving, leaves, strict=True))
            return [moved.get(place, leaf) for place, leaf in enumerate(state)]

        def running(leaves: list[jax.Array]) -> jax.Array:
            return busy & ~across_lanes(program.due)(*whole(leaves), until)[0]

        def step(carry: tuple[int, list[jax.Array]]) -> tuple[int, list[jax.Array]]:
            taken, leaves = carry
            stepped = across_lanes(program.step)(*whole(leaves), until)
            return taken + 1, _where(running(leaves), [stepped[place] for place in moving], leaves)

        start = (0, [state[place] for place in moving])
        return whole(lax.while_loop(lambda c: (c[0] < _BURST) & running(c[1]).any(), step, start)[1])

    def serve(lanes: _Lanes) -> _Lanes:
        until, *cells = (table.at[lanes.path, lanes.row].get(mode="clip") for table in tables)
        busy = lanes.path < n_paths
        state = advance(lanes.state, until, busy)
        due = busy & across_lanes(program.due)(*state, until)[0]
        visited, groups, stop = program.split_visit(across_lanes(program.visit)(*state, until, *cells))
        state = _where(due, visited, state)
        done = due & (stop | (lanes.row == n_rows - 1))
        records = [
            output.at[jnp.where(due & ~stop, lanes.path, n_paths), lanes.row].set(
                jnp.column_stack(group), mode="drop"
            )
            for output, group in zip(lanes.outputs[:n_groups], groups, strict=True)
        ]
        results = [
            output.at[jnp.where(done, lanes.path, n_paths)].set(result, mode="drop")
            for output, result in zip(
                lanes.outputs[n_groups:], across_lanes(program.finish)(*state), strict=True
            )
        ]
        path = jnp.where(done, lanes.next_path + jnp.cumsum(done) - 1, lanes.path)
        return _Lanes(
            state=_where(done, begin(path), state),
            path=path,
            row=jnp.where(done, 0, lanes.row + due),
            next_path=lanes.next_path + done.sum(),
            outputs=records + results,
        )

    first = jnp.arange(n_lanes)
    outputs = [jnp.full(shape.shape, jnp.nan if shape.ndim > 1 else 0, shape.dtype) for shape in shapes]
    start = _Lanes(begin(first), first, jnp.zeros_like(first), jnp.asarray(n_lanes), outputs)
    return lax.while_loop(lambda lanes: (lanes.path < n_paths).any(), serve, start).outputs


def _where(mask: jax.Array, new: Sequence[jax.Array], old: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.where(mask, after.T, before.T).T for after, before in zip(new, old, strict=True)]
