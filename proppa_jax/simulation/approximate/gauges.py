"""The quantities that must change little in a step, if the propensities are to.

They are the species that laws read, the distances to bounds, each factor of a law that is not mass action,
and the distance to each threshold at which a law switches.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.network import functions
from proppa_jax.network.expressions import Expr, as_written, evaluate, names_in, symbol
from proppa_jax.network.network import Network
from proppa_jax.simulation.approximate.scalars import Sparse, dot, scaled, sparse_rows, total
from proppa_jax.simulation.kinetics import JumpLaw

_HIGHEST_PLAIN_POWER = 3


class Gauge(NamedTuple):
    room: jax.Array  # how far it is from zero
    slopes: Sparse  # by species
    changes: Sparse  # by reaction
    species: int = -1  # if it is the amount of one


class Gauges:
    def __init__(self, network: Network, laws: Sequence[JumpLaw]) -> None:
        self._network = network
        self._changes = sparse_rows(network.stoichiometry.T)
        self._places = {name: place for place, name in enumerate(network.species) if self._changes[place]}
        # For each law, the (species, k) of each of its factors X - k.
        self.plain: list[list[tuple[int, int]]] = [[] for _ in laws]
        others: list[Expr] = []
        for plain, law in zip(self.plain, laws, strict=True):
            for factor in filter(self.species_in, sympy.Mul.make_args(law.shape)):
                found = self._as_plain(factor)
                plain += found
                others += [] if found else [factor]
        self._factors = list(dict.fromkeys(others))
        with as_written():
            gaps = (gap for factor in self._factors for gap in _gaps(factor))
            self._gaps = list(dict.fromkeys(filter(self.species_in, gaps)))
        gated = {self._places[name] for law in laws for name in law.gates if name in self._places}
        self.reads = [self.species_in(law.shape) for law in laws]
        self.read = sorted(set().union(*self.reads))
        self.watched = sorted({*self.read, *gated})
        # The species that only laws of mass action read.
        self.simple = set(self.read) - gated - set(self.species_in(*self._factors))

    def species_in(self, *expressions: Expr) -> list[int]:
        """The places of those that reactions change."""
        return sorted(self._places[name] for name in names_in(*expressions) if name in self._places)

    def __call__(self, values: Mapping[str, Any]) -> list[Gauge]:
        others = (self._of(expression, values) for expression in (*self._factors, *self._gaps))
        return [*self._of_species(values), *(gauge._replace(room=jnp.abs(gauge.room)) for gauge in others)]

    def walls(self, values: Mapping[str, Any]) -> list[Gauge]:
        """Those that no step may take below zero. A factor such as N - X is one, while it is not negative."""
        gauges = (self._of(factor, values) for factor in self._factors if self._is_wall(factor))
        factors = (gauge._replace(room=jnp.where(gauge.room >= 0, gauge.room, np.inf)) for gauge in gauges)
        return [*self._of_species(values), *factors]

    def _of_species(self, values: Mapping[str, Any]) -> Iterator[Gauge]:
        for place in self.watched:
            name, changes = self._network.species[place], self._changes[place]
            lower, upper = self._network.bounds.get(name, (0, np.inf))
            yield Gauge(values[name] - lower if lower else values[name], {place: 1}, changes, place)
            if upper < np.inf:
                yield Gauge(upper - values[name], {place: -1}, {j: -step for j, step in changes.items()})

    def _of(self, expression: Expr, values: Mapping[str, Any]) -> Gauge:
        """A slope is the effect of one more molecule, which is finite even for a root at zero."""
        value, slopes = jnp.float64(evaluate(expression, values)), {}
        for place in self.species_in(expression):
            name = self._network.species[place]
            slopes[place] = evaluate(expression, {**values, name: values[name] + 1}) - value
        reactions = sorted({j for place in slopes for j in self._changes[place]})
        steps = {j: {i: self._changes[i][j] for i in slopes if j in self._changes[i]} for j in reactions}
        return Gauge(value, slopes, {j: dot(step, slopes) for j, step in steps.items()})

    def _as_plain(self, factor: Expr) -> list[tuple[int, int]]:
        base, power = factor.args if factor.is_Pow else (factor, sympy.S.One)
        shift, rest = base.as_coeff_Add()
        if not (rest.is_Symbol and power.is_Number):
            return []
        is_plain = float(power) in range(1, _HIGHEST_PLAIN_POWER + 1) and float(-shift) in range(8)
        return [(self._places[rest.name], int(-shift))] * int(power) if is_plain else []

    def _is_wall(self, factor: Expr) -> bool:
        if not factor.is_Add or not any(term.could_extract_minus_sign() for term in factor.args):
            return False
        species = [symbol(self._network.species[place]) for place in self.species_in(factor)]
        return bool(factor.is_polynomial(*species)) and sympy.Poly(factor, *species).total_degree() == 1


def _gaps(factor: Expr) -> Iterator[Expr]:
    """What is zero where the factor jumps or kinks."""
    comparisons = functions.Above | functions.AtLeast | functions.Equals | sympy.Min | sympy.Max
    for node in sympy.preorder_traversal(factor):
        if isinstance(node, sympy.Heaviside):
            yield node.args[0]
        elif isinstance(node, comparisons):
            yield from (node.args[0] - other for other in node.args[1:])


def traffic(gauge: Gauge, rates: Sequence[Any], power: int = 1) -> jax.Array:
    """How fast reactions move a gauge, whatever the direction. With power 2, how fast its variance grows."""
    return total(scaled(abs(change) ** power, rates[j]) for j, change in gauge.changes.items())
