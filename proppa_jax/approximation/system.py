"""A network's moment equations, on one flat vector.

With changes S, mean propensities a and their slopes G, the mean follows S' a, and the covariance C follows
F + F' + S' diag(a) S, where F = S' G C. Runge-Kutta steps keep linear invariants, so conserved totals and
their variances hold to rounding without a change of variables.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.approximation.calculus import value_of, vectorised
from proppa_jax.approximation.closures import close, covariance_symbol
from proppa_jax.approximation.matrices import looped_product
from proppa_jax.approximation.triggers import Triggers
from proppa_jax.executors.one_kernel import as_one_kernel
from proppa_jax.network import timeline
from proppa_jax.network.expressions import (
    TIME,
    Expr,
    as_written,
    names_in,
    substituted,
    symbol,
    tally_name,
    variable_name,
)
from proppa_jax.network.network import Network
from proppa_jax.network.switches import Switches

# A vector of up to this length is solved inside one kernel.
_MOST_SMALL = 54
# Up to this many operations, equations are written out entry by entry, which is faster but compiles slowly.
_MOST_WRITTEN_OUT = 300


@dataclass(frozen=True, eq=False)
class MomentSystem:
    """The vector holds the means, the covariance's upper triangle, and columns of perturbations.

    Its entries are the species, the variables that events set from the state, and any tallies.

    A perturbation follows the linearised equations. The rate equations always carry one, so that the step
    control sees the fast modes even at rest, where the derivatives by parameters still need resolving.
    """

    network: Network
    closure: str
    counting: bool = False  # whether the firings of `network.counted` are entries
    restarted: bool = False  # by a filter, which may leave the mean where a law is negative
    with_transition: bool = False  # whether the perturbations are the whole transition matrix

    @cached_property
    def names(self) -> tuple[str, ...]:
        tallies = (tally_name(reaction.name) for reaction in self.network.counted if self.counting)
        return (*self.lasting, *tallies)

    @cached_property
    def lasting(self) -> tuple[str, ...]:
        """The entries that are not tallies."""
        return (*self.network.species, *timeline.carried_variables(self.network))

    @cached_property
    def scheduled(self) -> tuple[str, ...]:
        """The variables that are not entries."""
        return tuple(name for name in map(variable_name, self.network.variables) if name not in self.lasting)

    @cached_property
    def ranges(self) -> np.ndarray:
        """The least and the most of each entry, as two rows. Only species have limits."""
        others = np.tile([[-np.inf], [np.inf]], len(self.names) - len(self.network.species))
        return np.hstack([self.network.limits, others])

    @cached_property
    def triggers(self) -> Triggers:
        return Triggers(self.network, self._laws, self._reacting)

    @cached_property
    def switches(self) -> Switches:
        return Switches([*self._laws, *self.triggers.conditions.values()], self._reacting)

    @cached_property
    def signed_laws(self) -> list[Expr]:
        """The laws whose sign the time or a scheduled variable decides, whatever the counts."""

        def keeps_sign(factor: Expr) -> bool:
            positive = {name: sympy.Dummy(positive=True) for name in names_in(factor)}
            return not positive.keys() & set(self.names) or bool(substituted(factor, positive).is_nonnegative)

        timed = {TIME, *self.scheduled, *self.switches.names}
        laws = (law for law in map(self.switches.holding, self._laws) if names_in(law) & timed)
        return [law for law in laws if all(map(keeps_sign, sympy.Mul.make_args(law)))]

    @property
    def has_stops(self) -> bool:
        return bool(self.network.events or self.triggers.comparisons) or self.switches.has_breaks

    def means(self, state: jax.Array) -> dict[str, jax.Array]:
        return {name: state[place] for place, name in enumerate(self.names)}

    def values_at_start(self, numbers: Mapping[str, Any], state: jax.Array) -> dict[str, Any]:
        """All that the equations read at time 0, before any event."""
        if not self.has_stops:
            return dict(numbers)
        values = {**numbers, **timeline.starting_variables(self.network, numbers), **self.means(state)}
        return values | self.switches.named(self.switches.held_at(values, 0.0))

    def probe(self, mean: jax.Array) -> jax.Array:
        """The rate equations' perturbation. It is uneven, so that no symmetry of the network hides a mode."""
        return jax.lax.stop_gradient(mean) * np.cos(1 + 2.4 * np.arange(len(mean)))

    @cached_property
    def changes(self) -> np.ndarray:
        """With axes (reaction, entry)."""
        fired = [
            [tally_name(reaction.name) == name for name in self.names] for reaction in self.network.reactions
        ]
        changes = np.array(fired, np.int64).reshape(len(fired), len(self.names))
        changes[:, : len(self.network.species)] = self.network.stoichiometry
        return changes

    @cached_property
    def triangle(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = np.triu_indices(0 if self.closure == "ode" else len(self.names))
        return rows, columns

    @property
    def n_perturbations(self) -> int:
        return len(self.names) if self.with_transition else int(self.closure == "ode")

    @property
    def n_moments(self) -> int:
        return len(self.names) + len(self.triangle[0])

    @property
    def is_small(self) -> bool:
        return len(self.symbols) <= _MOST_SMALL

    def fused(self, function: Callable[[], Any]) -> Any:
        """The result of a function that solves the system."""
        return as_one_kernel(function) if self.is_small else function()

    def pack(self, mean: Any, covariance: Any, perturbations: Any = None, xp: Any = jnp) -> Any:
        parts = [mean] if self.closure == "ode" else [mean, covariance[self.triangle]]
        return xp.concatenate([*parts, perturbations.ravel()] if self.n_perturbations else parts)

    def unpack(self, state: Any) -> tuple[Any, Any, Any]:
        """The mean, the covariance, which the rate equations lack, and the perturbations."""
        n = len(self.names)
        places = np.zeros((n, n), int)
        places[self.triangle] = places[self.triangle[::-1]] = np.arange(n, self.n_moments)
        covariance = None if self.closure == "ode" else state[places]
        return state[:n], covariance, state[self.n_moments :].reshape(n, self.n_perturbations)

    @cached_property
    def symbols(self) -> np.ndarray:
        """The vector's entries. A species' name stands for its mean."""
        pairs = (covariance_symbol(self.names[i], self.names[j]) for i, j in zip(*self.triangle, strict=True))
        perturbations = (symbol(f"perturbation({i})") for i in range(len(self.names) * self.n_perturbations))
        return np.array([*map(symbol, self.names), *pairs, *perturbations], object)

    def equations(self) -> list[Expr]:
        """The derivative of each of `symbols`."""
        jumps = dict(zip(self.switches.names, self.switches.jumps, strict=True))
        terms = [substituted(sympy.S(term), jumps) for term in self._terms[0]]
        return self._symbolic(terms, terms)

    def slope(self, numbers: Mapping[str, Any], time: Any, state: jax.Array) -> jax.Array:
        if not self._is_written_out:
            terms = self._term_values(numbers, time, state)
            return self._assembled(terms, self._noise(terms), state, jnp)
        values = {**numbers, TIME: time, **{x.name: state[i] for i, x in enumerate(self.symbols)}}
        for place, term in enumerate(self._terms[0]):
            values[f"term({place})"] = value_of(term, values)
            if place <= len(self.changes):
                values[f"noise({place})"] = self._noise(values[f"term({place})"])
        return jnp.stack([jnp.asarray(value_of(entry, values), float) for entry in self._written_out])

    def linear_parts(self, numbers: Mapping[str, Any], time: Any, state: jax.Array) -> tuple[Any, Any]:
        """The mean propensities, and the matrix that perturbations follow."""
        terms, (_, rates, slopes, _) = self._term_values(numbers, time, state), self._terms
        return terms[rates], self.product(self.changes.T, terms[slopes])

    def product(self, left: Any, right: jax.Array) -> jax.Array:
        return looped_product(left, right) if self.is_small else left @ right

    def _noise(self, rates: Any) -> Any:
        return jnp.maximum(rates, 0.0) if self.restarted else rates

    def _assembled(self, terms: Any, noise: Any, state: Any, xp: Any) -> Any:
        """The equations, for arrays of numbers or of expressions."""
        (_, rates, slopes, skews), gain = self._terms, self.changes.T
        _, covariance, perturbations = self.unpack(state)
        times = self.product if xp is jnp else np.matmul
        if covariance is not None:
            with_rates = times(terms[slopes], covariance)
            if skews.any():
                with_rates = with_rates + times(terms[skews], xp.array(np.array(self._links[1], terms.dtype)))
            flow = times(gain, with_rates)
            covariance = flow + flow.T + times(gain, noise[rates][:, None] * self.changes)
        return self.pack(
            times(gain, terms[rates]), covariance, times(gain, times(terms[slopes], perturbations)), xp
        )

    def _symbolic(self, terms: list[Expr], noise: list[Expr]) -> list[Expr]:
        with as_written():
            entries = self._assembled(np.array(terms, object), np.array(noise, object), self.symbols, np)
        return list(map(sympy.S, entries))

    @cached_property
    def _is_written_out(self) -> bool:
        return self.is_small and sympy.count_ops([*self._terms[0], *self._written_out]) <= _MOST_WRITTEN_OUT

    @cached_property
    def _written_out(self) -> list[Expr]:
        terms, noise = (
            [sympy.S.Zero, *(symbol(f"{kind}({place})") for place in range(1, len(self._terms[0])))]
            for kind in ("term", "noise")
        )
        return self._symbolic(terms, noise)

    @cached_property
    def _reacting(self) -> list[str]:
        return [name for name, steps in zip(self.names, self.changes.T, strict=True) if steps.any()]

    @cached_property
    def _laws(self) -> list[Expr]:
        return [self.network.expanded(reaction.law) for reaction in self.network.reactions]

    @cached_property
    def _terms(self) -> tuple[list[Expr], np.ndarray, np.ndarray, np.ndarray]:
        """Zero and the terms that are not, and the places among them of the rates, slopes and skews."""
        laws = [close(self.switches.holding(law), self.lasting, self.closure) for law in self._laws]
        terms = [sympy.S.Zero, *(law.rate for law in laws)]

        def places(table: list[list[Expr]], width: int) -> np.ndarray:
            found = np.zeros((len(laws), width), int)
            for row, entries in enumerate(table):
                for column, entry in enumerate(entries):
                    if entry != 0:
                        found[row, column] = len(terms)
                        terms.append(entry)
            return found

        free = self._links[0] if self.closure == "lognormal" else []
        slopes = places([[law.slopes.get(name, 0) for name in self.names] for law in laws], len(self.names))
        skews = places([[law.skew(name) for name in free] for law in laws], len(free))
        return terms, np.arange(1, len(laws) + 1), slopes, skews

    @cached_property
    def _links(self) -> tuple[list[str], list[list[Expr]]]:
        """The entries that vary freely, and how all move with them.

        A fixed total less a log-normal amount is not log-normal, so only these get log-normal tails.
        """
        moves = (timeline.random_directions(self.network, x, self.names) for x in self.network.events)
        rows = [*self.changes.tolist(), *(row for each in moves for row in each.tolist())]
        reduced, pivots = sympy.Matrix(rows).applyfunc(sympy.Rational).rref()
        return [self.names[place] for place in pivots], reduced[: len(pivots), :].tolist()

    def _term_values(self, numbers: Mapping[str, Any], time: Any, state: jax.Array) -> jax.Array:
        read, function = self._vectorised_terms
        return function(jnp.concatenate([state, jnp.array([time, *(numbers[name] for name in read)], float)]))

    @cached_property
    def _vectorised_terms(self) -> tuple[list[str], Callable[[jax.Array], jax.Array]]:
        read = sorted(
            names_in(*self._terms[0]) & {*self.network.numbers, *self.scheduled, *self.switches.names}
        )
        return read, vectorised(self._terms[0], [*(x.name for x in self.symbols), TIME, *read])


# Equal arguments give one object, and so share derivations and compiled code.
system_for = lru_cache(maxsize=64)(MomentSystem)
