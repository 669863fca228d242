"""The laws at real amounts, where a fraction may stand for the mean of a short-lived species."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import sympy

from proppa_jax.network.expressions import as_written, symbol
from proppa_jax.simulation.approximate.base import DOUBLE
from proppa_jax.simulation.approximate.gauges import Gauges
from proppa_jax.simulation.approximate.scalars import Sparse
from proppa_jax.simulation.kinetics import JumpLaw


class MeanField:
    """Under a Poisson law the mean of X (X - 1) is the square of X's.

    So where a step has `kept` only a share of the variance of X, that share stands in the place of the 1.
    """

    def __init__(
        self, species: Sequence[str], laws: Sequence[JumpLaw], gauges: Gauges, candidates: Collection[int]
    ) -> None:
        self._species = species
        self._shifts = {i: f"shift({species[i]})" for i in candidates}
        shifted = {
            symbol(species[i]) - 1: symbol(species[i]) + symbol(name) for i, name in self._shifts.items()
        }
        with as_written():
            factors = (
                [shifted.get(factor, factor) for factor in sympy.Mul.make_args(law.shape)] for law in laws
            )
            self._laws = [
                replace(law, shape=sympy.Mul(*each)) for law, each in zip(laws, factors, strict=True)
            ]
        self._reads = gauges.reads
        # A step calls these several times, and they are traced once.
        self.rates, self.linearised = jax.jit(self._rates), jax.jit(self._linearised)

    def constant(self, reaction: int, values: Mapping[str, Any]) -> jax.Array:
        """The rate constant of a law of mass action."""
        ones = {self._species[i]: 1.0 for i in self._reads[reaction]}
        return self._rate(reaction, {**values, **ones, **dict.fromkeys(self._shifts.values(), 0.0)})

    def _rates(self, values: Mapping[str, Any], kept: Sparse) -> list[jax.Array]:
        values = self._shifted(values, kept)
        return [self._rate(j, values) for j in range(len(self._laws))]

    def _linearised(self, values: Mapping[str, Any], kept: Sparse) -> tuple[list[jax.Array], list[Sparse]]:
        """The rates, and their slopes by differences, which are finite even for a root at zero."""
        rates, values = self.rates(values, kept), self._shifted(values, kept)
        nudges = {i: 1e-6 * (1 + values[self._species[i]]) for i in sorted(set().union(*self._reads))}
        nudged = {i: {**values, self._species[i]: values[self._species[i]] + by} for i, by in nudges.items()}
        inverses = {i: 1 / by for i, by in nudges.items()}
        return rates, [
            {i: (self._rate(j, nudged[i]) - rates[j]) * inverses[i] for i in reads}
            for j, reads in enumerate(self._reads)
        ]

    def _rate(self, reaction: int, values: Mapping[str, Any]) -> jax.Array:
        return self._laws[reaction].propensity(values, DOUBLE)[0]

    def _shifted(self, values: Mapping[str, Any], kept: Sparse) -> dict[str, Any]:
        return {**values, **{self._shifts[i]: -share for i, share in kept.items()}}
