"""A whole solve, loops and all, as one piece of machine code on a CPU.

XLA does this by itself only for the tiniest loops. Otherwise it dispatches each operation apart, which on
short vectors costs ten times the arithmetic. An attribute on a call asks for it, but XLA aborts the process
if that call has an unused argument or needs a library. So a primitive carries the function through `jvp` and
`vmap`, and the attribute goes on only at lowering, when the final code can be checked.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

# Smaller constants stay in the code, where the compiler can fold them.
_LARGEST_INLINE = 256
# XLA hands a reduction of 4096 entries to a library.
_LARGEST_REDUCTION = 4000
_LIBRARY_CALLS = ("dot", "scatter", "sort", "cum", "lu", "eig", "chol", "triangular", "custom_linear", "ffi")

_kernel = Primitive("one_kernel")
_kernel.multiple_results = True


def as_one_kernel(function: Callable[[], Any]) -> Any:
    """The result of `function`, which may close over traced values. Derivatives are forward only."""
    return _bind(function, (), (0, 0)) if jax.default_backend() == "cpu" else function()


def _bind(function: Callable[..., Any], arguments: Sequence[Any], n_tangents: tuple[int, int]) -> Any:
    """`n_tangents` says how many of the last arguments and of the last results are tangents."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    passed = [i for i, x in enumerate(closed.consts) if isinstance(x, Tracer) or np.size(x) > _LARGEST_INLINE]
    inline = [None if i in passed else x for i, x in enumerate(closed.consts)]
    jaxpr, n_passed = closed.jaxpr, len(passed)

    def body(*inputs: Any) -> list[jax.Array]:
        given = dict(zip(passed, inputs, strict=False))
        return eval_jaxpr(jaxpr, [given.get(i, x) for i, x in enumerate(inline)], *inputs[n_passed:])

    outputs = _kernel.bind(
        *(closed.consts[i] for i in passed),
        *arguments,
        body=body,
        results=tuple(closed.out_avals),
        n_tangents=n_tangents,
        fits=not any(map(_may_need_library, _equations(jaxpr))),
    )
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _may_need_library(equation: Any) -> bool:
    name = equation.primitive.name
    if name.startswith("reduce"):
        return max(operand.aval.size for operand in equation.invars) > _LARGEST_REDUCTION
    return name.startswith(_LIBRARY_CALLS)


def _differentiated(primals: Any, tangents: Any, *, body: Any, results: Any, **_: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def pushed(*inputs: Any) -> tuple[Any, Any]:
        def of_moving(*moved: Any) -> list[jax.Array]:
            given = dict(zip(moving, moved, strict=True))
            return body(*(given.get(i, x) for i, x in enumerate(inputs[: len(primals)])))

        values, slopes = jax.jvp(of_moving, tuple(inputs[i] for i in moving), inputs[len(primals) :])
        return values, [None if slope.dtype == jax.dtypes.float0 else slope for slope in slopes]

    inputs = (*primals, *(tangents[i] for i in moving))
    n_real = sum(jnp.issubdtype(result.dtype, jnp.floating) for result in results)
    values, slopes = _bind(pushed, inputs, (len(moving), n_real))
    zeros = (ad.Zero(jax.typeof(value).to_tangent_aval()) for value in values)
    return values, [zero if slope is None else slope for slope, zero in zip(slopes, zeros, strict=True)]


def _batched(inputs: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
    mapped = {i: jnp.moveaxis(inputs[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    n_in, n_out = params["n_tangents"]
    if min(mapped) >= len(inputs) - n_in:
        # Directions share one solve, whose own results stay unbatched.
        out_axes = [*[None] * (len(params["results"]) - n_out), *[0] * n_out]
        return _bind(jax.vmap(params["body"], tuple(axes), out_axes), inputs, (n_in, n_out)), out_axes

    def in_turn(slices: dict[int, jax.Array]) -> list[jax.Array]:
        return _kernel.bind(*(slices.get(i, x) for i, x in enumerate(inputs)), **params)

    # Solves differ in their steps, and in turn none waits for another.
    return jax.lax.map(in_turn, mapped), [0] * len(params["results"])


def _on_cpu(*inputs: Any, body: Any, results: Any, fits: bool, **_: Any) -> list[jax.Array]:
    if not fits:
        return body(*inputs)

    @jax.jit
    def whole_solve(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        return vector[-1], _packed(body(*_unpacked(vector, inputs)))

    # The one argument cannot go unused, since its last entry comes back and is read. That entry also makes
    # the result a pair: XLA would split a lone large array among threads, which a kernel cannot do.
    outputs = whole_solve(jax.lax.optimization_barrier(_packed([*inputs, 1.0])))
    one, vector = set_xla_metadata(outputs, xla_cpu_small_call=True, inlineable=False)
    return _unpacked(one * vector, results)


def _packed(arrays: Sequence[Any]) -> jax.Array:
    return jnp.concatenate([jnp.asarray(array, jnp.float64).ravel() for array in arrays])


def _unpacked(vector: jax.Array, like: Sequence[Any]) -> list[jax.Array]:
    edges = np.cumsum([0, *(math.prod(x.shape) for x in like)])
    pieces = zip(like, edges, edges[1:], strict=False)
    return [vector[start:stop].reshape(x.shape).astype(x.dtype) for x, start, stop in pieces]


def _plainly(*inputs: Any, body: Any, **_: Any) -> list[jax.Array]:
    return body(*inputs)


_kernel.def_impl(_plainly)
_kernel.def_abstract_eval(lambda *_, results, **__: results)
ad.primitive_jvps[_kernel] = _differentiated
batching.primitive_batchers[_kernel] = _batched
mlir.register_lowering(_kernel, mlir.lower_fun(_plainly))
mlir.register_lowering(_kernel, mlir.lower_fun(_on_cpu), platform="cpu")
