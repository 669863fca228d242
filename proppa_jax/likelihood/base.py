"""What every likelihood offers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

Params = Mapping[str, jax.Array]


class Score(NamedTuple):
    # (series), or (series, row) where rows are independent: `ode` and snapshots. Padding scores 0.
    pointwise: jax.Array
    # 0, or one plus an index into `Likelihood.failures`. A failed series scores -inf, never NaN.
    failure: jax.Array


class Likelihood(Protocol):
    """Built from a network and its `Observations`. The methods are pure, and forward-differentiable.

    `params` holds a scalar for every uncertain parameter, and may override other numbers. A series' own
    constants win over it.
    """

    failures: tuple[str, ...]  # each completes "The evaluation ..."

    def score(self, params: Params, values: jax.Array | None = None) -> Score:
        """`values`, which may be traced, stand in for the data's cells."""

    def hidden(self, key: jax.Array, params: Params, times: np.ndarray) -> jax.Array:
        """A joint draw of each series' state at `times` (series, time), given all of its rows.

        No time is after the series' last row. The axes are (series, time, entry), and the entries are the
        species, the carried variables, then the firings since time 0 of each of `network.counted`.
        """


def in_both_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `grad` to a function of (params, *rest) that has only forward derivatives.

    Adaptive loops cannot be run backwards, but a Jacobian, once computed, serves either direction.
    """
    wrapped = jax.custom_jvp(function)

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        structure: Any
        leaves, structure = jax.tree.flatten(primals)
        directions = structure.flatten_up_to(tangents)
        moving = [place for place, leaf in enumerate(directions) if not isinstance(leaf, SymbolicZero)]
        edges = np.cumsum([0, *(jnp.size(leaves[place]) for place in moving)])

        def of_moving(flat: jax.Array) -> Any:
            moved = list(leaves)
            for place, start, stop in zip(moving, edges, edges[1:], strict=False):
                moved[place] = flat[start:stop].reshape(jnp.shape(leaves[place]))
            return function(*structure.unflatten(moved))

        point, direction = (
            jnp.concatenate([jnp.ravel(tree[p]) for p in moving]) for tree in (leaves, directions)
        )
        push = jax.vmap(lambda basis: jax.jvp(of_moving, (point,), (basis,)), out_axes=(None, -1))
        result, jacobian = push(jnp.eye(len(point)))

        def along(value: jax.Array, slopes: Any) -> Any:
            if not jnp.issubdtype(value.dtype, jnp.floating):
                return np.zeros(value.shape, jax.dtypes.float0)
            # A rejected point has no slope, and a NaN here would spread to every other series.
            return jnp.where(jnp.isfinite(value)[..., None], slopes, 0.0) @ direction

        return result, jax.tree.map(along, result, jacobian)

    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped
