"""What the form of a law says about it."""

from collections.abc import Iterable, Mapping

import numpy as np
import sympy
from numpyro.distributions import Distribution

from proppa_jax.network.expressions import TIME, Expr, as_written, evaluate, variable_name
from proppa_jax.network.functions import Initially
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
            factor = factor.args[0] if isinstance(factor, Initially) else factor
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
    with np.errstate(all="ignore"), as_written():
        draws = {name: _within_support(prior, generator) for name, prior in network.priors.items()}
        values = network.resolve(draws, np) | {TIME: _times(network, generator)}
        for name in network.species:
            values[name] = np.clip(_counts(generator), *_whole(*network.bounds.get(name, (0, np.inf))))
        values |= _variables(network, values, generator)
        leaks = (_leak(network, reaction, values, generator) for reaction in network.reactions)
        return [leak for leak in leaks if leak is not None]


def _leak(network: Network, reaction: Reaction, values: dict, generator: np.random.Generator) -> str | None:
    law = network.expanded(reaction.law)
    for species in dict.fromkeys([*reaction.reactants, *reaction.products]):
        lower, upper = _whole(*network.bounds.get(species, (0, np.inf)))
        least, most = _whole(*network.on_range(reaction, species))
        needed = reaction.reactants.get(species, 0)
        shortage = (
            f"needs {needed} {species}" if least == needed else f"would take {species} below {lower:.0f}"
        )
        # Each range where the reaction is off, from the count beside those where it is on.
        for near, far, reason in (
            (min(least - 1, upper), lower, shortage if least > lower else None),
            (
                max(most + 1, lower),
                upper,
                f"would take {species} above {upper:.0f}" if most < upper else None,
            ),
        ):
            if reason is None:
                continue
            counts = np.round(near + (far - near) * generator.random(_N_PROBES))
            counts[: _N_PROBES // 4] = near
            positive = np.broadcast_to(evaluate(law, values | {species: counts}, np) > 0, counts.shape)
            if positive.any():
                nearest = counts[positive][np.abs(counts[positive] - near).argmin()]
                return (
                    f"The law of '{reaction.name}' can be positive at {species} = {nearest:.0f}, "
                    f"where the reaction is off because it {reason}."
                )
    return None


def _whole(least: float, most: float) -> tuple[float, float]:
    return np.ceil(least), np.floor(most)


def _times(network: Network, generator: np.random.Generator) -> np.ndarray:
    """Spread over nine decades, or evenly as far as the inputs reach."""
    if network.inputs:
        return generator.random(_N_PROBES) * max(0, min(table.times[-1] for table in network.inputs))
    return 10 ** generator.uniform(-3, 6, _N_PROBES)


def _variables(network: Network, values: dict, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """The numbers that events set, after each event has run on some of the probes."""
    found = {variable_name(name): values[name] for name in network.variables}
    for event in network.events:
        fired, before = generator.random(_N_PROBES) < 0.5, values | found
        for name, value in event.assignments.items():
            if (variable := variable_name(name)) in found:
                found[variable] = np.where(
                    fired, evaluate(network.expanded(value), before, np), before[variable]
                )
    return found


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
