"""Named values that lie in one vector, as a large network's do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclass(frozen=True)
class Packed(Mapping[str, jax.Array]):
    """Reads only what is asked for."""

    places: Mapping[Any, int]
    vector: jax.Array
    extra: Mapping[str, jax.Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> jax.Array:
        if name in self.extra:
            return self.extra[name]
        return lax.index_in_dim(self.vector, self.places[name], keepdims=False)

    def __iter__(self) -> Iterator[str]:
        return iter({**self.places, **self.extra})

    def __len__(self) -> int:
        return len({**self.places, **self.extra})

    def __or__(self, extra: Mapping[str, jax.Array]) -> "Packed":
        return replace(self, extra={**self.extra, **extra})


def leading(values: Mapping[str, Any], names: Sequence[Any]) -> jax.Array | None:
    """The values of these names as one slice, if that is how they lie."""
    if isinstance(values, Packed) and names and list(values.places)[: len(names)] == list(names):
        return values.vector[: len(names)]
    return None


def stacked(values: Sequence[Any]) -> jax.Array:
    """A float64 vector. Only the values that JAX holds cost an operation."""
    traced = [place for place, value in enumerate(values) if isinstance(value, jax.Array)]
    if len(traced) == len(values):
        return jnp.array(values, jnp.float64)
    known = jnp.array([0.0 if isinstance(value, jax.Array) else value for value in values], jnp.float64)
    return known.at[np.array(traced)].set(jnp.stack([values[place] for place in traced])) if traced else known
