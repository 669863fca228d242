"""Sets of species that can die out for good (siphons). While one lives, a path has not settled."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.network.expressions import evaluate, names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation.kinetics import JumpLaw, propensities

# Siphons can be exponentially many. The search takes the smallest first.
_MOST_CANDIDATES = 500
_N_PROBES = 64


class _Siphon(NamedTuple):
    members: np.ndarray  # a flag for each species
    inner: np.ndarray  # the members of the smaller siphons within it, which have to go first
    exits: np.ndarray  # the reactions that could take its last molecules


class Extinction:
    def __init__(self, network: Network, laws: Sequence[JumpLaw]) -> None:
        self._network, self._laws = network, laws
        self._siphons = list(_mortal_siphons(network, laws))

    def is_pending(self, numbers: Mapping[str, Any], counts: jax.Array) -> jax.Array:
        """Whether some species that are present can still die out, under these numbers."""
        changes, pending = self._network.stoichiometry, jnp.asarray(False)

        def rates(state: jax.Array) -> jax.Array:
            return propensities(self._network, self._laws, numbers, state)

        for members, inner, exits in self._siphons:
            makers = (changes[:, members] > 0).any(axis=1)
            is_final = (rates(jnp.where(members, 0.0, counts + 1))[makers] == 0).all()
            last = [rates(jnp.where(members, -changes[index], counts))[index] for index in exits]
            is_next = counts[members].any() & ~counts[inner].any()
            pending |= is_next & is_final & (jnp.stack(last) > 0).any()
        return pending


def _mortal_siphons(network: Network, laws: Sequence[JumpLaw]) -> Iterator[_Siphon]:
    changes, places = network.stoichiometry, {name: place for place, name in enumerate(network.species)}
    generator = np.random.default_rng(0)
    draws = {name: generator.uniform(0.1, 0.9, _N_PROBES) for name in network.priors}
    with np.errstate(all="ignore"):
        probes = network.resolve(draws, np)
    probes |= {name: np.floor(10 ** generator.uniform(0, 4, _N_PROBES)) - 1 for name in places}

    def is_off(index: int, absent: frozenset[str]) -> bool:
        if absent & network.reactions[index].reactants.keys():
            return True
        values = probes | dict.fromkeys(absent, np.float64(0))
        with np.errstate(all="ignore"):
            return not np.any(
                evaluate(laws[index].rate, values, np) * evaluate(laws[index].shape, values, np)
            )

    queue: list[tuple[int, tuple[str, ...]]] = sorted((1, (name,)) for name in places)
    seen, found, immortal = set(queue), list[frozenset[str]](), list[frozenset[str]]()
    for _ in range(len(places) + _MOST_CANDIDATES):
        if not queue:
            return
        absent = frozenset(heapq.heappop(queue)[1])
        if any(other <= absent for other in immortal):
            continue
        members = np.isin(network.species, list(absent))
        makes = (changes[:, members] > 0).any(axis=1)
        leak = next((index for index in np.flatnonzero(makes).tolist() if not is_off(index, absent)), None)
        if leak is not None:
            needs = names_in(laws[leak].shape) | network.reactions[leak].reactants.keys()
            for name in (needs & places.keys()) - absent:
                if (larger := (len(absent) + 1, tuple(sorted({name, *absent})))) not in seen:
                    seen.add(larger)
                    heapq.heappush(queue, larger)
        elif (exits := np.flatnonzero(~makes & changes[:, members].any(axis=1))).size:
            inner = [name for other in found if other < absent for name in other]
            found.append(absent)
            yield _Siphon(members, np.isin(network.species, inner), exits)
        else:
            immortal.append(absent)
