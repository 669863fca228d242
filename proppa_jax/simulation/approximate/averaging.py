"""When an implicit step may pass over a species' fluctuations, and keep only their mean.

Laws of mass action need no more than that mean, if the species that they multiply are independent and each is
near a Poisson law. All is judged species by species, from the slopes of the laws.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse.csgraph import connected_components

from proppa_jax.simulation.approximate.gauges import Gauge, Gauges
from proppa_jax.simulation.approximate.scalars import Sparse, any_of, dot, largest, scaled, total

# A step passes over the fluctuations of a species if it lasts this many of its lifetimes.
_STIFF = 2.0
# A step must last this many lifetimes of a scarce species, and see this many of it made.
_LEAST_LIFETIMES, _LEAST_ARRIVALS = 4, 12

Flags = Mapping[int, jax.Array]  # by species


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
        # In a link (m, j, i), reaction j reads m and changes i. If it does not use m up, m is a catalyst.
        links = [(m, j, i) for i in gauges.read for j in changes[i] for m in gauges.reads[j]]
        self._catalyses = [(m, j, i) for m, j, i in links if changes[m].get(j, 0) >= 0]
        bursting = (i for i in gauges.read if max(changes[i].values()) > 1)
        self._noisy = sorted({*bursting, *(i for _, _, i in self._catalyses)})
        influences = np.zeros((len(changes) + 1,) * 2, bool)
        for m, _, i in links:
            influences[m, i] = True
        _, loops = connected_components(influences, connection="strong")
        # The catalyses that lie on a loop.
        self.feedback = [(m, j, i) for m, j, i in self._catalyses if loops[m] == loops[i]]

    def relaxation(self, local: Local, species: int, blocked: Sequence[Any] | None = None) -> jax.Array:
        """The rate at which an excess of a species decays, other than by `blocked` reactions."""
        return total(
            jnp.where(blocked[j], 0.0, term) if blocked else term
            for j, step in self._changes[species].items()
            if species in local.slopes[j]
            for term in [scaled(-step, local.slopes[j][species])]
        )

    def error(self, local: Local, relaxations: Sparse, passed: Flags, horizon: jax.Array) -> jax.Array:
        """The worst error of a law that multiplies two `passed` species, from their covariance.

        It is relative to the law's value, or for a rare reaction to one firing in the `horizon`.
        """

        def error(j: int, x: int, y: int) -> jax.Array:
            covariance = dot(self._ties(x, y), local.rates) / (relaxations[x] + relaxations[y])
            size = covariance / (levels[x] * levels[y] + rare / local.constants[j])
            return jnp.where(passed[x] & passed[y], size, 0.0)

        # The amount of a short-lived species is a matter of chance, so its mean comes from its arrivals.
        levels = {i: self._arrivals(local, i) / relaxations[i] for i in self.candidates}
        rare = 1 / horizon
        return largest(error(j, *pair) for j, pair in self.pairs.items())

    def excess(self, local: Local, relaxations: Sparse, passed: Flags) -> jax.Array:
        """The most that bursts and fast catalysts add to the relative variance of a `passed` species."""

        def driven(m: int, j: int, i: int) -> jax.Array:
            size = jnp.abs(self._changes[i][j] * local.slopes[j][m]) / (relaxations[i] + relaxations[m])
            return jnp.where(passed[m], size, 0.0)

        def excess(i: int) -> jax.Array:
            amount = jnp.maximum(local.amounts[i], 1.0)
            pairs = {j: step * (step - 1) // 2 for j, step in self._changes[i].items() if step > 1}
            by_bursts = dot(pairs, local.rates) / (relaxations[i] * amount)
            by_catalysts = total(driven(m, j, i) for m, j, target in self._catalyses if m != i == target)
            return jnp.where(passed[i], (by_bursts + by_catalysts) / amount, 0.0)

        return largest(map(excess, self._noisy))

    def _arrivals(self, local: Local, species: int) -> jax.Array:
        return dot({j: step for j, step in self._changes[species].items() if step > 0}, local.rates)

    def _ties(self, x: int, y: int) -> dict[int, int]:
        """What ties two species: their own reaction, being made together, and one catalysing the other."""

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
        fast = {i: rate * length >= _STIFF for i, rate in relaxations.items()}
        scarce, brief = {}, {}
        for place, i in own.items():
            scarce[i] = any_of(lows[j][place] for j in self._changes[i])
            brief[i] = fast[i] & scarce[i] & (self._arrivals(local, i) * length >= _LEAST_ARRIVALS)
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
        return {i: flag & (brief[i] | ~scarce[i]) if i in brief else flag for i, flag in fast.items()}, brief
