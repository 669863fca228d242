"""What the form of a law says about it."""

from collections.abc import Iterable, Mapping

import numpy as np
import sympy
from numpyro.distributions import Distribution

from proppa_jax.network.expressions import Expr, evaluate, names_in
from proppa_jax.network.network import Network, Reaction
from proppa_jax.network.priors import bounds

_N_PROBES = 512


def plain_factors(reactions: Iterable[Reaction], definitions: Mapping[str, Expr]) -> dict[str, str]:
    """The names that multiply a whole law, each with the first such reaction.

    A law with a minus sign in front is left out, since there a negative factor is the natural one.
    """
    through: dict[str, tuple[set[str], bool]] = {}

    def factors_and_sign(expression: Expr) -> tuple[set[str], bool]:
        names: set[str] = set()
        negative = False
        for factor in sympy.Mul.make_args(expression):
            if factor.is_Symbol:
                inner, inner_negative = through.get(factor.name, ({factor.name}, False))
                names |= inner
                negative ^= inner_negative
            elif factor.is_Number:
                negative ^= bool(factor.is_negative)
        return names, negative

    for name, definition in definitions.items():
        through[name] = factors_and_sign(definition)
    found: dict[str, str] = {}
    for reaction in reactions:
        names, negative = factors_and_sign(reaction.law)
        for name in () if negative else names:
            found.setdefault(name, reaction.name)
    return found


def leaky_laws(network: Network) -> list[str]:
    """A sentence for each law that is positive at a whole-number state where its reaction is off.

    States are probed rather than enumerated: each report is true, but a law that leaks only in a narrow
    window of large counts can pass.
    """
    generator = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        draws = {name: _within_support(prior, generator) for name, prior in network.priors.items()}
        values = network.resolve(draws, np) | {name: _counts(generator) for name in network.species}
        leaks = (_leak(network, reaction, values, generator) for reaction in network.reactions)
        return [leak for leak in leaks if leak is not None]


def _leak(network: Network, reaction: Reaction, values: dict, generator: np.random.Generator) -> str | None:
    sources = network.sources(*names_in(reaction.law))
    for species, needed in reaction.reactants.items():
        short = generator.integers(needed, size=_N_PROBES).astype(float)
        short[: _N_PROBES // 4] = needed - 1
        state = values | {species: short}
        for name, definition in network.definitions.items():
            if name in sources and name in network.dynamic:
                state[name] = evaluate(definition, state, np)
        positive = np.broadcast_to(evaluate(reaction.law, state, np) > 0, short.shape)
        if positive.any():
            return (
                f"The law of '{reaction.name}' can be positive at {species} = {short[positive].max():.0f}, "
                f"where the reaction is off because it needs {needed} {species}."
            )
    return None


def _counts(generator: np.random.Generator) -> np.ndarray:
    """Half are 0, 1 or 2, as for a gene, and the rest spread over seven decades."""
    spread = np.floor(10 ** generator.uniform(0, 7, _N_PROBES))
    return np.where(generator.random(_N_PROBES) < 0.5, generator.integers(3, size=_N_PROBES), spread)


def _within_support(prior: Distribution, generator: np.random.Generator) -> np.ndarray:
    low, high = bounds(prior)
    distance = generator.lognormal(0, 2, _N_PROBES)
    if np.isfinite(low):
        values = generator.uniform(low, high, _N_PROBES) if np.isfinite(high) else low + distance
    else:
        values = high - distance if np.isfinite(high) else distance * generator.choice([-1, 1], _N_PROBES)
    return np.round(values) if prior.is_discrete else values
