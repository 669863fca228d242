"""The law that a start settles to, by eliminating states along a band (Grassmann, Taksar and Heyman 1985).

The elimination never subtracts, so it keeps relative accuracy however far apart the rates are. One pass finds
the time spent in each transient state, and each closed class's law relative to its last state. Jumps that
leave the truncation are ignored within a closed class, and lose their mass from a transient state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse
from scipy.sparse import csgraph

from proppa_jax.executors.one_kernel import as_one_kernel
from proppa_jax.master_equation import logs
from proppa_jax.master_equation.states import OFF, Space, refuse_size
from proppa_jax.master_equation.uniformisation import MAX_WORK

_MAX_BAND_ENTRIES = 3 * 10**7
# Along such a band, dispatching a step's operations costs more than their arithmetic.
_NARROW_BAND = 8


class Chain(NamedTuple):
    """A space's structure. States are in the order of elimination, and padding counts as closed classes."""

    targets: np.ndarray | jax.Array  # (reaction, state), as in `Space`
    cuts: np.ndarray | jax.Array
    classes: np.ndarray | jax.Array  # (state,): the last state of its closed class, or -1 if it is transient
    is_certain: np.ndarray | jax.Array  # whether all mass ends in one class, whatever the rates


class Settled(NamedTuple):
    log_probabilities: jax.Array
    log_doubt: jax.Array  # of the mass at the truncation's edge, or lost through it
    is_solved: jax.Array  # False if rates of zero leave a state with no way on


def banded(space: Space) -> tuple[Space, Chain, int]:
    """The space reordered so that jumps span few places, its structure, and the longest span."""
    n = len(space)
    reactions, origins = np.nonzero(space.targets >= 0)
    ends = space.targets[reactions, origins]
    graph = sparse.csr_array((np.ones(len(ends)), (origins.astype(np.int32), ends.astype(np.int32))), (n, n))
    _, components = csgraph.connected_components(graph, connection="strong")
    transient = np.isin(components, components[origins[components[origins] != components[ends]]])
    is_certain = len(set(components[~transient])) == 1 and not (space.cuts[:, transient] > 0).any()
    groups = np.where(transient, -1, components)
    inner = (groups[origins] == groups[ends]) & ~(is_certain & transient[origins])

    def span(order: np.ndarray) -> int:
        places = np.argsort(order)
        return int(np.abs(places[origins[inner]] - places[ends[inner]]).max(initial=1))

    ranks = [*space.states.T, np.argsort(csgraph.reverse_cuthill_mckee(graph))]
    order = min((np.lexsort((rank, groups)) for rank in ranks), key=span)
    width = span(order)
    if n * width**2 > MAX_WORK or n * width > _MAX_BAND_ENTRIES:
        refuse_size(f"a band {width:,} wide over {n:,} states for its stationary law")
    ordered, groups = Space(space.states[order], space.cuts[:, order], space.changes), groups[order]
    classes = np.where(groups < 0, -1, np.searchsorted(groups, groups, side="right") - 1)
    return ordered, Chain(ordered.targets, ordered.cuts, classes, np.array(is_certain)), width


def settle(
    start: jax.Array,
    rates: jax.Array,
    chain: Chain,
    width: int,
    watched: jax.Array | int,
    always_certain: bool,
    is_forward_only: bool = False,
) -> Settled:
    """From log probabilities at the `start`. The doubt counts the edges of the `watched` entries."""
    n, (targets, cuts, classes, is_certain) = len(start), map(jnp.asarray, chain)
    places, transient, is_cut = jnp.arange(n), classes < 0, cuts > 0
    # Where the end is certain, the transient states are passed over, however long they hold their mass.
    passed = transient & is_certain
    entered = jnp.where(targets >= 0, classes[targets], -1)
    inner = (targets >= 0) & (targets != places) & (entered == classes) & ~passed
    absorbed = transient & (entered >= 0)
    pinned = (classes == places) | passed
    leaks = jnp.where(pinned, 1.0, jnp.where(absorbed | transient & is_cut, rates, 0.0).sum(axis=0))
    sources = jnp.where(transient & ~passed, jnp.exp(start), pinned)
    scan = _scan_as_one_kernel if is_forward_only and width <= _NARROW_BAND else lax.scan
    times, is_solved = _occupancy(jnp.where(inner, rates, 0.0), targets, leaks, sources, width, scan)

    groups, first_class = jnp.where(transient, n, classes), classes[jnp.argmin(transient)]
    closed = jnp.where(transient, -jnp.inf, times)
    is_watched, lost = is_cut & (cuts & watched > 0), jnp.array(-jnp.inf)
    if always_certain:
        law = jnp.where(classes == first_class, closed, -jnp.inf)
        law -= logs.log_sum(law)
    else:
        flows = times + logs.log(rates)
        arrivals = jnp.vstack([jnp.where(absorbed, flows, -jnp.inf), start])
        weights = logs.log_sum_by(
            arrivals.ravel(), jnp.vstack([jnp.where(absorbed, entered, n), groups]).ravel(), n
        )
        weights = jnp.where(is_certain, jnp.where(places == first_class, 0.0, -jnp.inf), weights)
        law = logs.divided(closed + weights[classes], logs.log_sum_by(closed, groups, n)[classes])
        lost = logs.log_sum(jnp.where(transient & is_watched, flows, -jnp.inf).ravel())
    doubt = logs.log_add(lost, logs.log_sum(jnp.where(is_watched.any(axis=0), law, -jnp.inf)))
    return Settled(law, doubt, is_solved & ~(passed & (cuts != OFF) & (rates == 0)).any())


def _scan_as_one_kernel(*arguments: Any, **options: Any) -> Any:
    return as_one_kernel(lambda: lax.scan(*arguments, **options))


def _occupancy(
    rates: jax.Array,
    targets: jax.Array,
    leaks: jax.Array,
    sources: jax.Array,
    width: int,
    scan: Callable[..., Any],
) -> tuple[jax.Array, jax.Array]:
    """The log of the time spent in each state by mass that enters at `sources` and leaves by `leaks`.

    State k has slot k % m in a window of the m = width + 1 states that are next to go. One more slot stands
    for the outside: its row holds the sources and its column the leaks.
    """
    n, m = len(leaks), width + 1
    origins = jnp.broadcast_to(jnp.arange(n), targets.shape)
    # A jump enters the window with the later of its two states, in that state's row (0) or column (1).
    later, earlier = jnp.maximum(origins, targets), jnp.minimum(origins, targets)
    arriving = jnp.zeros((n + m, 2, m + 1)).at[later, 1 * (targets > origins), earlier % m].add(rates)
    arriving = arriving.at[:n, :, m].set(jnp.stack([leaks, sources], axis=1))
    slots = jnp.arange(m + 1)

    def eliminate(window: jax.Array, step: tuple) -> tuple:
        slot, (row, column) = step
        own = slots == slot
        outward, inward = jnp.where(own, 0.0, window[slot]), jnp.where(own, 0.0, window[:, slot])
        pivot = outward.sum()
        merged = window + inward[:, None] * (outward / jnp.where(pivot > 0, pivot, 1.0))
        return jnp.where(own[:, None], row, jnp.where(own, column[:, None], merged)), jnp.where(
            own, pivot, inward
        )

    turns = jnp.arange(n + m, dtype=jnp.uint32) % m
    records = logs.log(scan(eliminate, jnp.zeros((m + 1, m + 1)), (turns, arriving))[1][m:])
    is_own = slots == turns[:n, None]
    pivots = jnp.where(is_own, records, 0.0).sum(axis=1)
    shares = jnp.where(is_own, -jnp.inf, logs.divided(records, pivots[:, None]))

    def substitute(recent: jax.Array, step: tuple) -> tuple:
        slot, share = step
        time = logs.log_sum(recent + share)
        return jnp.where(slots == slot, time, recent), time

    outside = jnp.where(slots == m, 0.0, -jnp.inf)
    return scan(substitute, outside, (turns[:n], shares), reverse=True)[1], jnp.isfinite(pivots).all()
