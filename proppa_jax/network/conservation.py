"""Weighted sums of species that no reaction changes."""

import itertools
import math

import numpy as np
import sympy
from sympy.polys.matrices import DomainMatrix

from proppa_jax.network.network import Network

# The non-negative laws can be exponentially many, and a basis needs few.
_MOST_CANDIDATES = 2000


def conservation_laws(network: Network) -> np.ndarray:
    """A basis of whole-number weights, with axes (law, species).

    It holds as many non-negative laws as are independent, with the fewest species first.
    """
    n_species = len(network.species)
    reduced, pivots = _exact(network.stoichiometry.tolist(), n_species).rref(method="GJ")
    if len(pivots) == n_species:
        return np.zeros((0, n_species), dtype=np.int64)
    signed = _whole_rows(reduced.nullspace_from_rref(pivots))
    # The reduced rows say the same as the reactions, and leave far fewer candidates along the way.
    non_negative = _non_negative_laws(_whole_rows(reduced), n_species)
    candidates = sorted(non_negative, key=_simplest_first) + sorted(signed, key=_simplest_first)
    _, independent = _exact(candidates, n_species).transpose().rref()
    return np.array([candidates[index] for index in independent], dtype=np.int64)


def _exact(rows: list[list[int]], width: int) -> DomainMatrix:
    entries = {i: {j: sympy.QQ(x) for j, x in enumerate(row) if x} for i, row in enumerate(rows) if any(row)}
    return DomainMatrix(entries, (len(rows), width), sympy.QQ)


def _whole_rows(matrix: DomainMatrix) -> list[list[int]]:
    """The rows that are not zero, each scaled to whole numbers that start with a positive one."""
    rows = []
    for fractions in filter(any, matrix.to_list()):
        scale = math.lcm(*(int(weight.denominator) for weight in fractions))
        sign = 1 if next(weight for weight in fractions if weight) > 0 else -1
        rows.append(_reduced([sign * int(weight * scale) for weight in fractions]))
    return rows


def _reduced(weights: list[int]) -> list[int]:
    divisor = math.gcd(*weights)
    return [weight // divisor for weight in weights]


def _simplest_first(law: list[int]) -> tuple[int, list[int]]:
    members = [index for index, weight in enumerate(law) if weight]
    return len(members), members


def _non_negative_laws(changes: list[list[int]], n_species: int) -> list[list[int]]:
    """Farkas's algorithm: cancel one change at a time, keeping the sums of minimal support."""
    # Each candidate is filed under its support, a bit for each species.
    laws = {1 << index: [int(other == index) for other in range(n_species)] for index in range(n_species)}
    for change in changes:
        touched = [(index, step) for index, step in enumerate(change) if step]
        effect = {support: sum(law[index] * step for index, step in touched) for support, law in laws.items()}
        gaining = [support for support in laws if effect[support] > 0]
        losing = [support for support in laws if effect[support] < 0]
        kept = {support: law for support, law in laws.items() if effect[support] == 0}
        pairs = sorted(itertools.product(gaining, losing), key=lambda pair: (pair[0] | pair[1]).bit_count())
        for up, down in pairs:
            support = up | down
            if len(kept) < max(_MOST_CANDIDATES, n_species) and all(other & ~support for other in kept):
                combined = zip(laws[up], laws[down], strict=True)
                kept[support] = _reduced([effect[up] * b - effect[down] * a for a, b in combined])
        laws = kept
    return list(laws.values())
