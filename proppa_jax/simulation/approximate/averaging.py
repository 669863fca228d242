"""When an implicit step may pass over a species' fluctuations, and keep only their mean.

Laws of mass action need no more than that mean, if the species that they multiply are independent and each is
near a Poisson law. All is judged species by species, from the slopes of the laws.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from proppa_jax.simulation.approximate.gauges import Gauge, Gauges
from proppa_jax.simulation.approximate.scalars import Sparse, any_of, dot, largest, scaled, total

# A step passes over the fluctuations of a species if it lasts this many of its lifetimes.
_STIFF = 2.0
# A step must last this many lifetimes of a scarce species, and see this many of it made.
_LEAST_LIFETIMES, _LEAST_ARRIVALS = 4, 12


class Local(NamedTuple):
    """The laws near a state."""

    amounts: Sparse
    rates: Sequence[jax.Array]
    slopes: Sequence[Sparse]  # by reaction, then by species
    constants: Sparse  # of the laws that multiply a pair


class Averaging:
    def __init__(self, gauges: Gauges, changes: Sequence[Sparse]) -> None:
        self._changes = changes
        self._reads = [sorted(species for species, _ in plain) for plain in gauges.plain]
        # Only X, X Y and X (X - 1) have means that follow from those of the species.
        unfit = {
            species
            for plain in gauges.plain
            for species, _ in plain
            if len(plain) > 2
            or sorted(shift for other, shift in plain if other == species) not in ([0], [0, 1])
        }
        self.candidates = sorted(gauges.simple - unfit)
        self.pairs = {
            j: reads
            for j, reads in enumerate(self._reads)
            if len(reads) == 2 and {*reads} <= {*self.candidates}
        }

    def relaxation(self, local: Local, species: int, blocked: Sequence[Any] | None = None) -> jax.Array:
        """The rate at which an excess of a species decays, other than by `blocked` reactions."""
        return total(
            jnp.where(blocked[j], 0.0, term) if blocked and step < 0 else term
            for j, step in self._changes[species].items()
            if species in local.slopes[j]
            for term in [scaled(-step, local.slopes[j][species])]
        )

    def error(
        self, local: Local, relaxations: Sparse, passed: Mapping[int, jax.Array], horizon: jax.Array
    ) -> jax.Array:
        """The worst error of a law that multiplies two `passed` species, from their covariance.

        It is relative to the law's value, or for a rare reaction to one firing in the `horizon`.
        """

        def error(j: int, x: int, y: int) -> jax.Array:
            # What ties them: their own reaction, being made together, and one helping to change the other.
            ties = dot(self._ties(x, y), local.rates)
            covariance = ties / (relaxations[x] + relaxations[y])
            return jnp.where(
                passed[x] & passed[y], local.constants[j] * covariance / (local.rates[j] + rare), 0.0
            )

        rare = 1 / horizon
        return largest(error(j, *pair) for j, pair in self.pairs.items())

    def _ties(self, x: int, y: int) -> dict[int, int]:
        def weight(j: int) -> int:
            dx, dy, reads = self._changes[x].get(j, 0), self._changes[y].get(j, 0), self._reads[j]
            together = dx * (dy - (x == y)) if dx > 0 and dy > 0 else 0
            helped = abs(dx) * (y in reads and dy >= 0) + abs(dy) * (x in reads and dx >= 0)
            return together + helped + (reads == [x, y])

        return {j: weight(j) for j in sorted({*self._changes[x], *self._changes[y]}) if weight(j)}

    def passed(
        self,
        local: Local,
        relaxations: Sparse,
        gauges: Sequence[Gauge],
        lows: Sequence[Mapping[int, jax.Array]],
        length: jax.Array,
    ) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        """By species: whether a step passes over its fluctuations, and whether it may be a fraction.

        A scarce species qualifies if it is made often, and soon drained into plenty. A reaction that makes
        another scarce species is no drain. It may only hand the same few molecules to and fro, as an enzyme
        and its complex do, and their number has to stay whole.
        """
        own = {place: gauge.species for place, gauge in enumerate(gauges) if gauge.species in self.candidates}
        fast, scarce, brief = {}, {}, {}
        for place, i in own.items():
            assert i is not None
            arrivals = total(local.rates[j] for j, step in self._changes[i].items() if step > 0)
            fast[i] = relaxations[i] * length >= _STIFF
            scarce[i] = any_of(lows[j][place] for j in self._changes[i])
            brief[i] = fast[i] & scarce[i] & (arrivals * length >= _LEAST_ARRIVALS)
        for _ in range(2):  # a partner in a drain has to qualify too
            blocked = [
                any_of(
                    is_low & ~brief[own[place]] if place in own and gauges[place].changes[j] < 0 else is_low
                    for place, is_low in low.items()
                )
                for j, low in enumerate(lows)
            ]
            brief = {
                i: brief[i] & (self.relaxation(local, i, blocked) * length >= _LEAST_LIFETIMES) for i in brief
            }
        return {i: fast[i] & (brief[i] | ~scarce[i]) for i in fast}, brief
