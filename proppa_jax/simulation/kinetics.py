"""The propensities of a jump process. Every jump method shares this rule for when a reaction is off."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.network.expressions import TIME, Expr, as_written, evaluate, names_in, symbol
from proppa_jax.network.intervals import Interval, enclose
from proppa_jax.network.network import Network, Reaction

# Proving that a law vanishes by itself takes a trial for each count below the stoichiometry.
_MOST_TRIALS = 8
_ROUNDING_ULPS = 2


@dataclass(frozen=True)
class JumpLaw:
    """A law as a factor that is fixed between events, times one that follows the state and the time."""

    rate: Expr
    shape: Expr
    # The least and the most of a species at which the reaction is on, where the law does not see to that.
    gates: Mapping[str, tuple[float, float]]
    is_monomial: bool

    def propensity(self, values: Mapping[str, Any], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        """The propensity, and whether it is free of a negative sign. A NaN shows in the total."""
        rate = jnp.asarray(_product(self.rate, values), dtype)
        narrowed = {
            name: jnp.asarray(values[name], np.float64 if name == TIME else dtype)
            for name in sorted(names_in(self.shape))
        }
        propensity = self.gated(rate * jnp.asarray(_product(self.shape, narrowed), dtype), values)
        # A monomial's sign is its rate's, a test that the compiler moves out of the loop.
        return propensity, (rate if self.is_monomial and not self.gates else propensity) >= 0

    def enclosure(self, values: Mapping[str, Any], start: jax.Array, end: jax.Array) -> Interval:
        """Bounds on the propensity over a span of time in which nothing fires."""
        read = sorted(names_in(self.rate, self.shape) - {TIME})
        doubles = {name: jnp.asarray(values[name], np.float64) for name in read}
        ends = enclose(sympy.Mul(self.rate, self.shape, evaluate=False), doubles, start, end)
        return Interval(*(self.gated(each, values) for each in ends))

    def gated(self, value: jax.Array, values: Mapping[str, Any]) -> jax.Array:
        """The value, or zero where the reaction is off."""
        for species, (least, most) in self.gates.items():
            value = jnp.where(values[species] >= least, value, 0) if least else value
            value = jnp.where(values[species] <= most, value, 0) if most < np.inf else value
        return value


def _product(expression: Expr, values: Mapping[str, Any]) -> Any:
    """A sum that cancels to within rounding, as 0.3 - 0.1 * X does at X = 3, counts as zero."""
    factors = sympy.Mul.make_args(expression)
    sums, others = sympy.sift(factors, _may_round_across_zero, binary=True)
    product = evaluate(sympy.Mul(*others, evaluate=False), values)
    for factor in sums:
        terms = [evaluate(term, values) for term in factor.args]
        total = jnp.asarray(functools.reduce(operator.add, terms))
        slack = (
            _ROUNDING_ULPS * jnp.finfo(total.dtype).eps * functools.reduce(operator.add, map(jnp.abs, terms))
        )
        product = product * jnp.where(jnp.abs(total) < slack, 0, total)
    return product


def _may_round_across_zero(factor: Expr) -> bool:
    """A name plus a whole number, such as X - 1, is exact where it is near zero."""
    if not factor.is_Add or not any(term.could_extract_minus_sign() for term in factor.args):
        return False
    whole, rest = factor.as_coeff_Add()
    return not (whole.is_Integer and (rest.is_Symbol or (-rest).is_Symbol))


def jump_laws(network: Network) -> list[JumpLaw]:
    with as_written():
        return [_jump_law(network, reaction) for reaction in network.reactions]


def propensities(
    network: Network, laws: Sequence[JumpLaw], numbers: Mapping[str, Any], counts: jax.Array
) -> jax.Array:
    """Every reaction's propensity at one state, outside a step rule."""
    values = {**numbers, **dict(zip(network.species, counts, strict=True))}
    return jnp.array([law.propensity(values, np.dtype(np.float64))[0] for law in laws], jnp.float64)


def _jump_law(network: Network, reaction: Reaction) -> JumpLaw:
    factors = sympy.Mul.make_args(network.expanded(reaction.law))
    state = {*network.species, TIME}
    moving, fixed = sympy.sift(factors, lambda factor: bool(names_in(factor) & state), binary=True)
    shape = sympy.Mul(*moving)
    polynomial = shape.is_polynomial(*map(symbol, names_in(shape) & state))

    def vanishes_when_short(species: str, needed: int) -> bool:
        trials = (shape.xreplace({symbol(species): sympy.Integer(count)}) for count in range(needed))
        return bool(polynomial) and needed <= _MOST_TRIALS and all(trial.is_zero for trial in trials)

    def gate(species: str) -> tuple[float, float]:
        least, most = network.on_range(reaction, species)
        return 0 if least and vanishes_when_short(species, int(least)) else least, most

    gates = {species: gate(species) for species in {**reaction.reactants, **reaction.products}}
    return JumpLaw(
        rate=sympy.Mul(*fixed),
        shape=shape,
        gates={species: ends for species, ends in gates.items() if ends != (0, np.inf)},
        is_monomial=all(
            isinstance(base := factor.as_base_exp()[0], sympy.Symbol) and base.name in network.species
            for factor in moving
        ),
    )
