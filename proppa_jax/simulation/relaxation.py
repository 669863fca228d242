"""How long a first-order network takes to forget its start.

Where every propensity is affine in the counts, the mean follows a linear equation, and so does the effect of
one more jump on all later means. Squaring the propagator doubles the time, so rates far apart cost little.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import orth

from proppa_jax.network.expressions import names_in, symbol
from proppa_jax.network.network import Network
from proppa_jax.simulation.kinetics import JumpLaw, propensities

# The number of molecules by which the start may still move the means.
_TOLERANCE = 1e-4
# Each doubling also doubles the rounding error, which this keeps below a hundredth.
_MOST_DOUBLINGS = 44
_HUGE = 1e100


class Relaxation(NamedTuple):
    time: jax.Array
    is_known: jax.Array  # whether the start is forgotten by that time
    diverges: jax.Array  # whether a mean grows without bound


def is_first_order(network: Network, laws: Sequence[JumpLaw]) -> bool:
    def is_affine(law: JumpLaw) -> bool:
        moving = [symbol(name) for name in names_in(law.shape) & network.dynamic]
        return not any(names_in(law.shape.diff(species)) & network.dynamic for species in moving) and bool(
            not moving or law.shape.is_polynomial(*moving)
        )

    return all(not law.gates and is_affine(law) for law in laws)


def relaxation(
    network: Network, laws: Sequence[JumpLaw], numbers: Mapping[str, Any], counts: jax.Array
) -> Relaxation:
    n, changes = len(counts), network.stoichiometry.T.astype(float)

    def drift(state: jax.Array) -> jax.Array:
        return changes @ propensities(network, laws, numbers, state)

    slopes, inflow = jax.jacfwd(drift)(jnp.ones(n)), drift(jnp.zeros(n))
    # A last coordinate that stays 1 carries the inflow.
    generator = jnp.zeros((n + 1, n + 1)).at[:n].set(jnp.column_stack([slopes, inflow]))
    start, movable = jnp.append(counts, 1.0), orth(changes) if changes.any() else np.zeros((n, 1))
    speed = jnp.where(slopes.any(), jnp.abs(slopes).sum(), jnp.abs(inflow).sum())
    step = 0.25 / jnp.where(speed > 0, speed, 1.0)

    def is_forgotten(whole: jax.Array, memory: jax.Array) -> jax.Array:
        return jnp.abs(memory).sum() * (start.sum() + jnp.abs(whole @ start).sum()) < _TOLERANCE

    def goes_on(state: tuple) -> jax.Array:
        doublings, _, whole, memory = state
        return (doublings < _MOST_DOUBLINGS) & ~is_forgotten(whole, memory)

    def double(state: tuple) -> tuple:
        doublings, _, whole, memory = state
        return doublings + 1, whole @ start, _squared(whole), _squared(memory)

    first = (0, start, _exponential(step * generator), _exponential(step * movable.T @ slopes @ movable))
    doublings, halfway, whole, memory = lax.while_loop(goes_on, double, first)
    mean, is_known = whole @ start, is_forgotten(whole, memory)
    grows = ((mean > 1.5 * halfway + 1) | (mean > 2.0**53)).any()
    # A negative rate is for the simulator to report, by its reaction's name.
    is_sound = (propensities(network, laws, numbers, counts) >= 0).all()
    return Relaxation(step * 2.0**doublings, is_known, grows & is_sound & ~is_known)


def _exponential(small: jax.Array) -> jax.Array:
    result = identity = jnp.eye(len(small))
    for order in range(8, 0, -1):
        result = identity + small @ result / order
    return result


def _squared(matrix: jax.Array) -> jax.Array:
    """Kept finite, so that an unstable species that is absent adds zero and not NaN."""
    return jnp.clip(matrix @ matrix, -_HUGE, _HUGE)
