"""`taylor.summed` as a primitive, which gathers the directions of `jacfwd` for `taylor_code`.

Second derivatives, and machines that cannot run that code, use the plain series.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from proppa_jax.executors.vector.kernel import compile_kernel
from proppa_jax.executors.vector.probe import obstacle
from proppa_jax.master_equation import taylor, taylor_code
from proppa_jax.master_equation.lattice import on_host
from proppa_jax.master_equation.uniformisation import Generator

# The operands are those of `taylor_code` without lanes, then any slopes of the first four, with the
# directions as their last axis. The results are a `Sum`, then any slopes of its total.
_N_MOVING, _N_PLAIN = 4, 6
_series = Primitive("taylor_series")
_series.multiple_results = True


def summed(start: jax.Array, flow: taylor.Flow, limit: jax.Array, floor: float) -> taylor.Sum:
    generators = (flow.steady, *flow.varying)
    sources, inflows, exits = map(jnp.vstack, zip(*generators, strict=True))
    settings = jax.lax.stop_gradient(jnp.array([limit, floor]))
    parts = tuple(part for part, each in enumerate(generators) for _ in range(len(each.sources)))
    operands = (start, exits, inflows, flow.polynomials, sources.astype(jnp.int32), settings)
    with on_host():
        is_native = obstacle(compile_kernel, "cpu") is None
    return taylor.Sum(*_series.bind(*operands, parts=parts, is_native=is_native))


def _plainly(*operands: jax.Array, parts: tuple[int, ...], **_: Any) -> list[jax.Array]:
    sources, (limit, floor) = operands[_N_MOVING:_N_PLAIN]

    def of(start: Any, exits: Any, inflows: Any, polynomials: Any) -> tuple[jax.Array, tuple]:
        rows = (np.flatnonzero(np.equal(parts, part)) for part in range(len(exits)))
        steady, *varying = (Generator(sources[own], inflows[own], exits[i]) for i, own in enumerate(rows))
        found = taylor.summed(start, taylor.Flow(steady, tuple(varying), polynomials), limit, floor)
        return found.total, found

    if len(operands) == _N_PLAIN:
        return list(of(*operands[:_N_MOVING])[1])
    push = jax.vmap(
        lambda *slopes: jax.jvp(of, operands[:_N_MOVING], slopes, has_aux=True), -1, (None, -1, None)
    )
    _, slopes, found = push(*operands[_N_PLAIN:])
    return [*found, slopes]


def _on_cpu(*operands: jax.Array, parts: tuple[int, ...], is_native: bool) -> list[jax.Array]:
    if not is_native:
        return _plainly(*operands, parts=parts)
    lanes = [each[..., None] for each in operands[:_N_MOVING]]
    n_slopes = operands[-1].shape[-1] if len(operands) > _N_PLAIN else 0
    width = 1 << n_slopes.bit_length() if n_slopes < 8 else -(-(n_slopes + 1) // 8) * 8
    for place, slopes in enumerate(operands[_N_PLAIN:]):
        unused = jnp.zeros((*slopes.shape[:-1], width - 1 - n_slopes))
        lanes[place] = jnp.concatenate([lanes[place], slopes, unused], axis=-1)
    (n_parts, n), n_powers = operands[1].shape, operands[3].shape[1]
    shapes = [(n, width), (n,), (2,), (n_powers + n_parts - 1, n, width)]
    total, size, (scale, n_steps), _ = jax.ffi.ffi_call(
        taylor_code.compiled(parts, n_parts, n_powers, width),
        [jax.ShapeDtypeStruct(shape, jnp.float64) for shape in shapes],
    )(*lanes, *operands[_N_MOVING:_N_PLAIN])
    peak = jnp.maximum(size.max(), np.finfo(float).tiny)
    found = [total[:, 0] / peak, size / peak, scale + jnp.log(peak), n_steps]
    return [*found, total[:, 1 : 1 + n_slopes] / peak] if n_slopes else found


def _shapes(start: Any, *others: Any, **_: Any) -> list[Any]:
    vector, scalar = (start.update(shape=shape, weak_type=False) for shape in (start.shape, ()))
    return [vector, vector, scalar, scalar, *others[_N_PLAIN - 1 : _N_PLAIN]]


def _differentiated(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    if len(primals) > _N_PLAIN:
        return jax.jvp(functools.partial(_plainly, **params), tuple(primals), tangents)
    *found, slopes = _series.bind(*primals, *(each[..., None] for each in tangents[:_N_MOVING]), **params)
    return found, [slopes[:, 0], *(ad.Zero(jax.typeof(each).to_tangent_aval()) for each in found[1:])]


def _batched(operands: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    if min(mapped) < _N_PLAIN:
        # Series differ in their steps, and in turn none waits for another.
        results = jax.lax.map(
            lambda own: _series.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params), mapped
        )
        return results, [0] * len(results)
    size, directions = len(mapped[min(mapped)]), []
    for place in range(_N_PLAIN, len(operands)):
        slopes = (
            mapped[place]
            if place in mapped
            else jnp.broadcast_to(operands[place], (size, *operands[place].shape))
        )
        directions.append(jnp.moveaxis(slopes, 0, -2).reshape(*slopes.shape[1:-1], -1))
    *found, slopes = _series.bind(*operands[:_N_PLAIN], *directions, **params)
    return [*found, slopes.reshape(len(slopes), size, -1)], [*[None] * len(found), 1]


_series.def_impl(_plainly)
_series.def_abstract_eval(_shapes)
ad.primitive_jvps[_series] = _differentiated
batching.primitive_batchers[_series] = _batched
mlir.register_lowering(_series, mlir.lower_fun(_plainly))
mlir.register_lowering(_series, mlir.lower_fun(_on_cpu), platform="cpu")
