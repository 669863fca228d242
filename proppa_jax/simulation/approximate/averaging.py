"""When an implicit step may pass over a species' fluctuations, and keep only their mean.

Laws of mass action need no more than that mean, if the species that they multiply are independent and each is
near a Poisson law. All is judged species by species, from the slopes of the laws.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from proppa_jax.simulation.approximate.gauges import Gauge, Gauges
from proppa_jax.simulation.approximate.scalars import Sparse, any_of, largest, scaled, total

# A step must last this many lifetimes of a scarce species, and see this many of it made.
_LEAST_LIFETIMES, _LEAST_ARRIVALS = 4, 12
# The product of two amounts below which their reaction is too rare to matter.
_LEAST_PRODUCT = 0.01


class Local(NamedTuple):
    """The laws near a state."""

    amounts: Sparse
    rates: Sequence[jax.Array]
    slopes: Sequence[Sparse]  # by reaction, then by species


class Averaging:
    def __init__(self, gauges: Gauges, changes: Sequence[Sparse]) -> None:
        self._changes, self._simple = changes, gauges.simple
        self._reads = [[species for species, _ in plain] for plain in gauges.plain]
        self._pairs = [
            (j, pair)
            for j, reads in enumerate(self._reads)
            for pair in sorted(set(itertools.combinations(sorted(reads), 2)))
            if self._simple.issuperset(pair)
        ]
        # Beyond pairs, errors of independence are not estimated.
        self.candidates = sorted(self._simple - {i for reads in self._reads if len(reads) > 2 for i in reads})

    def relaxation(self, local: Local, species: int, blocked: Sequence[Any] | None = None) -> jax.Array:
        """The rate at which an excess of a species decays, other than by `blocked` reactions."""
        return total(
            jnp.where(blocked[j], 0.0, term) if blocked and step < 0 else term
            for j, step in self._changes[species].items()
            if species in local.slopes[j]
            for term in [scaled(-step, local.slopes[j][species])]
        )

    def error(self, local: Local, relaxations: Sparse, passed: Mapping[int, jax.Array]) -> jax.Array:
        """The worst relative error of a law that multiplies two `passed` species, from their covariance."""

        def error(j: int, x: int, y: int) -> jax.Array:
            product = jnp.maximum(local.amounts[x] * local.amounts[y], _LEAST_PRODUCT)
            # What ties them: their own reaction, being made together, and one helping to change the other.
            constant = (
                local.slopes[j][x] / local.amounts[y]
                if j in {**self._changes[x], **self._changes[y]}
                else 0.0
            )
            ties = total(scaled(weight, local.rates[k]) for k, weight in self._ties(x, y).items())
            estimate = (largest([constant]) + ties / product) / (relaxations[x] + relaxations[y])
            return jnp.where(passed[x] & passed[y], estimate, 0.0)

        return largest(error(j, *pair) for j, pair in self._pairs if passed.keys() >= set(pair))

    def _ties(self, x: int, y: int) -> dict[int, int]:
        def weight(j: int) -> int:
            dx, dy, reads = self._changes[x].get(j, 0), self._changes[y].get(j, 0), self._reads[j]
            together = dx * (dy - (x == y)) if dx > 0 and dy > 0 else 0
            return together + abs(dx) * (y in reads and dy >= 0) + abs(dy) * (x in reads and dx >= 0)

        return {j: weight(j) for j in sorted({*self._changes[x], *self._changes[y]}) if weight(j)}

    def short_lived(
        self,
        local: Local,
        gauges: Sequence[Gauge],
        lows: Sequence[Mapping[int, jax.Array]],
        passed: Mapping[int, jax.Array],
        length: jax.Array,
    ) -> dict[int, jax.Array]:
        """By gauge, the scarce species that may be fractions: made often, and soon drained into plenty.

        A reaction that makes another scarce species is no drain. It may only pass the same few molecules to
        and fro, as an enzyme and its complex do, and their number has to stay whole.
        """
        found = {}
        for place, gauge in enumerate(gauges):
            if gauge.species in passed:
                arrivals = total(local.rates[j] for j, step in gauge.changes.items() if step > 0)
                is_scarce = any_of(lows[j][place] for j in gauge.changes)
                found[place] = passed[gauge.species] & is_scarce & (arrivals * length >= _LEAST_ARRIVALS)
        for _ in range(2):  # a partner in a drain has to qualify too
            blocked = [
                any_of(
                    is_low & ~found[place] if place in found and gauges[place].changes[j] < 0 else is_low
                    for place, is_low in low.items()
                )
                for j, low in enumerate(lows)
            ]
            drains = {place: self.relaxation(local, gauges[place].species or 0, blocked) for place in found}
            found = {place: found[place] & (drains[place] * length >= _LEAST_LIFETIMES) for place in found}
        return found
