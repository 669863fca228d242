"""Choose an executor for a program, and let `jax.vmap` reach it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from proppa_jax.errors import ProppaError
from proppa_jax.executors import xla
from proppa_jax.executors.fused.kernel import compile_kernel as compile_fused
from proppa_jax.executors.program import Program, Tree, trace
from proppa_jax.executors.vector.ir import UnsupportedError
from proppa_jax.executors.vector.kernel import compile_kernel as compile_vector
from proppa_jax.executors.vector.probe import obstacle

EXECUTORS = ("auto", "vector", "fused", "xla")

Execute = Callable[[Sequence[jax.Array]], list[jax.Array]]


class Runner:
    """A program as a pure function of one path. Under any nest of `vmap`s it becomes one batch.

    `inputs` and `cells` are examples of one path's inputs and one row's cells. If `differentiable`, the
    XLA executor gives forward derivatives.
    """

    def __init__(
        self,
        program: Program,
        inputs: Tree,
        cells: Tree,
        executor: str = "auto",
        differentiable: bool = False,
    ) -> None:
        self._program = trace(program, inputs, cells)
        self.executor, execute = self._choose(executor)
        guarded = jax.custom_jvp(_batchable(execute))
        guarded.defjvp(
            partial(jax.jvp, partial(xla.execute, self._program)) if differentiable else _refuse_gradient
        )
        self._execute = jax.jit(guarded)

    def __call__(self, inputs: Tree, times: jax.Array, cells: Tree) -> tuple[list[jax.Array], Tree]:
        """The groups of records, each (row, member), and what `finish` returned."""
        program = self._program
        types = [
            aval.dtype
            for aval in (*program.begin.in_avals, *program.visit.in_avals[len(program.state_types) :])
        ]
        leaves = jax.tree.leaves((inputs, times, cells))
        operands = [jnp.asarray(leaf, dtype)[None] for leaf, dtype in zip(leaves, types, strict=True)]
        outputs = [output[0] for output in self._execute(operands)]
        n_groups = len(program.groups)
        return outputs[:n_groups], program.results.unflatten(outputs[n_groups:])

    def _choose(self, executor: str) -> tuple[str, Execute]:
        reference = partial(xla.execute, self._program)
        if executor == "xla":
            return "xla", reference
        compile_kernel, device = (compile_fused, "cuda") if executor == "fused" else (compile_vector, "cpu")
        on_cpu = jax.default_backend() == "cpu"
        if executor == "fused" and (
            reason := "JAX runs on the CPU." if on_cpu else obstacle(compile_kernel, device)
        ):
            raise ProppaError(f"The fused executor needs an NVIDIA GPU, and JAX's CUDA plug-in: {reason}")
        try:
            if reason := obstacle(compile_kernel, device):
                raise UnsupportedError(reason)
            kernel = compile_kernel(self._program)
        except UnsupportedError as reason:
            if executor == "vector":
                raise ProppaError(
                    f"The vector executor cannot serve {reason}. Use executor='auto'."
                ) from None
            return "xla", reference
        if on_cpu:
            return "vector", kernel
        served = "fused" if executor == "fused" else "xla"
        return served, lambda operands: lax.platform_dependent(
            operands, default=reference, **{device: kernel}
        )


def _batchable(execute: Execute) -> Execute:
    """Fold each `vmap` axis into the batch's own, leaving an operand that all paths share as it is."""
    batched = custom_vmap(execute)

    @batched.def_vmap
    def fold(n_outer: int, mapped: list[list[bool]], operands: list[jax.Array]) -> tuple[Any, list[bool]]:
        nested = [
            operand if is_mapped else operand[None]
            for operand, is_mapped in zip(operands, mapped[0], strict=True)
        ]
        [n_inner] = np.broadcast_shapes(*(operand.shape[1:2] for operand in nested))

        def flat(operand: jax.Array) -> jax.Array:
            if operand.shape[:2] == (1, 1):
                return operand[0]
            whole = jnp.broadcast_to(operand, (n_outer, n_inner, *operand.shape[2:]))
            return whole.reshape(n_outer * n_inner, *operand.shape[2:])

        outputs = batched([flat(operand) for operand in nested])
        return [output.reshape(n_outer, n_inner, *output.shape[1:]) for output in outputs], [True] * len(
            outputs
        )

    return batched


def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise ProppaError(
        "A simulated jump path has no gradient. "
        "Use method='cle', or wrap its parameters in jax.lax.stop_gradient."
    )
