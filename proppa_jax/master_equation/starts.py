"""The law of the initial counts. `given` holds a count for each species that replaces the model's, or NaN."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from proppa_jax.errors import ProppaError
from proppa_jax.master_equation import logs
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.master_equation.states import Box, distinct, entry_bits, refuse_size
from proppa_jax.network.expressions import Expr, evaluate, names_in
from proppa_jax.network.network import Network, Random
from proppa_jax.network.priors import distribution
from proppa_jax.simulation.uncertainty import as_count, has_fixed_start

# Below this, a difference of two distribution functions has lost too many digits.
_SMALLEST_DIFFERENCE = 1e-6
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


def check_whole_starts(network: Network) -> None:
    """A rounded parameter would make a likelihood a staircase, with no slope to follow."""
    for species, initial in network.initial.items():
        read = network.sources(*names_in(initial)) if isinstance(initial, Expr) else set()
        for name, prior in network.priors.items():
            if name in read and not prior.is_discrete:
                raise ProppaError(
                    f"The initial count of {species} rounds the continuous parameter '{name}', which the "
                    "exact likelihood cannot follow. Draw the count instead, as in "
                    f"{species}[Poisson({name})], or use method='lna' or method='abc'."
                )


def start_range(lattice: Lattice, points: Mapping[str, np.ndarray], given: np.ndarray) -> Box:
    """Where most initial counts lie, at any of the `points`."""
    low, high = np.zeros((2, len(lattice.entries)))
    for place, species in enumerate(lattice.network.species):
        law = _law(lattice.network, species, points)
        if law is None:
            counts = _count(lattice.network, species, points, given[place], np)
        else:
            mean, spread = np.asarray(law.mean, float), 3 * np.sqrt(np.asarray(law.variance, float))
            counts = np.clip([mean - spread, mean + spread], *_support(law))
        counts = counts[np.isfinite(counts)]
        low[place], high[place] = (counts.min(), counts.max()) if counts.size else (0, 0)
    return Box(low, high)


def start_states(
    lattice: Lattice, points: Mapping[str, np.ndarray], given: np.ndarray, box: Box, max_states: int
) -> tuple[np.ndarray, np.ndarray]:
    """The initial states inside `box`, each with the bits of the entries whose law goes on beyond it."""
    network, bits = lattice.network, entry_bits(len(lattice.entries))
    laws = [_law(network, species, points) for species in network.species]
    columns = [
        _count(network, species, points, count, np) if law is None else np.zeros(1)
        for species, law, count in zip(network.species, laws, given, strict=True)
    ]
    fixed = np.stack(np.broadcast_arrays(*columns, *np.zeros(lattice.is_tally.sum())), axis=-1)
    states = distinct(fixed[~np.isnan(fixed).any(axis=1)].astype(np.int64))
    edges = np.zeros(len(states), np.int32)
    for place, law in enumerate(laws):
        if law is None:
            continue
        least, most = _support(law)
        low, high = max(least, box.low[place]), min(most, box.high[place])
        if (high - low + 1) * len(states) > max_states:
            refuse_size(f"more than {max_states:,} initial states")
        counts = np.arange(low, high + 1)
        at_edge = (counts == low) & (low > least) | (counts == high) & (high < most)
        edges = (edges[:, None] | at_edge * bits[place]).ravel()
        states = np.repeat(states, len(counts), axis=0)
        states[:, place] = np.resize(counts, len(states))
    return states, edges


def start_log_probabilities(
    lattice: Lattice, numbers: Mapping[str, Any], given: Any, states: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The log probability of each state, and whether it has the counts that are certain."""
    total, matches = jnp.zeros(len(states)), jnp.ones(len(states), bool)
    for place, species in enumerate(lattice.network.species):
        law, counts = _law(lattice.network, species, numbers), states[:, place]
        if law is None:
            matches &= counts == _count(lattice.network, species, numbers, given[place], jnp)
        elif law.is_discrete:
            possible = law.support(counts)
            total += jnp.where(possible, law.log_prob(jnp.where(possible, counts, 0.0)), -jnp.inf)
        else:
            total += _rounded(law, counts)
    return jnp.where(matches & ~jnp.isnan(total), total, -jnp.inf), matches


def _law(network: Network, species: str, numbers: Mapping[str, Any]) -> Distribution | None:
    initial = network.initial[species]
    if isinstance(initial, Random):
        arguments = (jnp.asarray(evaluate(argument, numbers), float) for argument in initial.arguments)
        return distribution(initial.family, *arguments)
    return None if isinstance(initial, Expr) else initial


def _count(network: Network, species: str, numbers: Mapping[str, Any], given: Any, xp: Any) -> Any:
    amount = xp.atleast_1d(evaluate(network.initial[species], numbers, xp))
    return xp.where(xp.isnan(given), as_count(amount, has_fixed_start(network, species), xp), given)


def _ends(law: Distribution) -> tuple[Any, Any]:
    most = 1 if law.support is constraints.boolean else np.inf
    return getattr(law.support, "lower_bound", -np.inf), getattr(law.support, "upper_bound", most)


def _support(law: Distribution) -> tuple[float, float]:
    """The least and greatest count."""
    low, high = _ends(law)
    return max(np.floor(np.min(low) + 0.5), 0), np.ceil(np.max(high) - 0.5)


def _rounded(law: Distribution, counts: jax.Array) -> jax.Array:
    """The log probability that a continuous draw rounds to each count, as it does in the simulators."""
    least, most = _ends(law)
    low, high = jnp.maximum(counts - 0.5, least), jnp.minimum(counts + 0.5, most)
    possible = low < high
    # Densities and slopes may be undefined at the ends of the support, so those see an inner point instead.
    inner = jnp.where(
        jnp.isfinite(most), jnp.maximum(least, most - 1) / 2 + most / 2, jnp.maximum(least, 0) + 1
    )
    inner = jax.lax.stop_gradient(inner)
    nodes = (low + high) / 2 + (high - low) / 2 * _NODES[:, None]
    densities = law.log_prob(jnp.where(possible, nodes, inner)) + np.log(_WEIGHTS / 2)[:, None]
    integral = logs.log_sum(densities, axis=0) + jnp.log(jnp.where(possible, high - low, 1.0))

    def below(x: jax.Array) -> jax.Array:
        inside = (x > least) & (x < most)
        return jnp.where(inside, law.cdf(jnp.where(inside, x, inner)), x >= most)

    try:
        difference = below(high) - below(low)
    except NotImplementedError:
        return jnp.where(possible, integral, -jnp.inf)
    best = jnp.where(difference > _SMALLEST_DIFFERENCE, logs.log(difference), integral)
    return jnp.where(possible, best, -jnp.inf)
