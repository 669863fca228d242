"""Draws of what a model leaves uncertain: parameters and initial counts."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from proppa_jax.errors import ProppaError
from proppa_jax.network.expressions import Expr, evaluate, names_in
from proppa_jax.network.network import Network, Random
from proppa_jax.network.priors import distribution
from proppa_jax.simulation import variates
from proppa_jax.simulation.generator import Generator, key_of, seeded

# A path's seed feeds independent streams, so that adding a measure or fixing a parameter moves no jump.
JUMP_STREAM, NOISE_STREAM, _FIRST_DRAW_STREAM = range(3)

# How far rounding in an expression may leave an initial count from a whole number.
_WHOLE_TOLERANCE = 1e-9
# Below this, both of the gamma draws behind a beta draw can underflow.
_SMALLEST_BETA_SHAPE = 0.05


def draw(prior: dist.Distribution, generator: Generator) -> tuple[jax.Array, Generator]:
    """Common families come from the lane's own generator, which the vector executor can run."""
    family = type(prior)
    if family in (dist.Uniform, dist.LogUniform, dist.Exponential):
        uniform, generator = generator.uniform()
        return prior.icdf(uniform), generator
    if family in (dist.Normal, dist.LogNormal, dist.HalfNormal):
        z, generator = variates.normal(generator)
        if family is dist.HalfNormal:
            return prior.scale * jnp.abs(z), generator
        value = prior.loc + prior.scale * z
        return (value if family is dist.Normal else jnp.exp(value)), generator
    if family is dist.Gamma:
        value, generator = variates.gamma(generator, prior.concentration)
        return value / prior.rate, generator
    if family is dist.Beta and max(prior.concentration1, prior.concentration0) > _SMALLEST_BETA_SHAPE:
        return variates.beta(generator, prior.concentration1, prior.concentration0)
    word, generator = generator.word()
    try:
        return jnp.asarray(prior.sample(key_of(word)), jnp.float64), generator
    except NotImplementedError:
        raise ProppaError(
            f"Nothing can be drawn from the prior {family.__name__}. Use a proper one."
        ) from None


def complete(network: Network, params: Mapping[str, Any], seed: jax.Array) -> dict[str, Any]:
    """Every number of one path. Uncertain parameters that are not given come from their priors."""
    drawn = {
        name: draw(prior, seeded(seed, stream))[0]
        for stream, (name, prior) in enumerate(network.priors.items(), _FIRST_DRAW_STREAM)
        if name not in params
    }
    return network.resolve({**drawn, **params})


def redrawn_names(network: Network, given: Collection[str]) -> tuple[str, ...]:
    """The numbers that change after each jump under the imprecise reading."""
    free = {name for name in network.priors if name not in given}
    return tuple(name for name in network.numbers if network.sources(name, given=given) & free)


def redraw(
    network: Network, names: Collection[str], numbers: Mapping[str, Any], generator: Generator
) -> tuple[dict[str, Any], Generator]:
    kept = {name: value for name, value in numbers.items() if name not in names}
    for name, prior in network.priors.items():
        if name in names:
            kept[name], generator = draw(prior, generator)
    values = network.resolve(kept)
    return {name: jnp.asarray(values[name], jnp.float64) for name in numbers}, generator


def has_fixed_start(network: Network, species: str) -> bool:
    initial = network.initial[species]
    return isinstance(initial, Expr) and not network.sources(*names_in(initial)) & network.priors.keys()


def initial_amounts(network: Network, numbers: Mapping[str, Any], seed: jax.Array) -> list[Any]:
    amounts = []
    for stream, species in enumerate(network.species, _FIRST_DRAW_STREAM + len(network.priors)):
        initial = network.initial[species]
        if isinstance(initial, Random):
            arguments = [evaluate(argument, numbers) for argument in initial.arguments]
            word, _ = seeded(seed, stream).word()
            amounts.append(distribution(initial.family, *arguments).sample(key_of(word)))
        elif isinstance(initial, Expr):
            amounts.append(evaluate(initial, numbers))
        else:
            amounts.append(draw(initial, seeded(seed, stream))[0])
    return [np.float64(x) if isinstance(x, float) else jnp.asarray(x, jnp.float64) for x in amounts]


def as_count(amount: Any, is_fixed: Any, xp: Any = jnp) -> Any:
    """The nearest whole number, or NaN if that is negative or a fixed amount was never meant as one."""
    count = xp.round(amount)
    valid = (count >= 0) & (count < np.inf)
    valid &= np.logical_not(is_fixed) | (xp.abs(amount - count) <= _WHOLE_TOLERANCE + 1e-14 * count)
    return xp.where(valid, xp.abs(count), np.nan)


def check_fixed_starts(network: Network, params: Mapping[str, Any], starts: np.ndarray | None = None) -> None:
    """Refuse a fixed count that no jump process can have: an event's, or a start that `starts` lacks."""
    with np.errstate(all="ignore"):
        numbers = network.resolve(params, np)
        for place, species in enumerate(network.species):
            initial = network.initial[species]
            if not has_fixed_start(network, species):
                continue
            amounts = np.asarray(evaluate(initial, numbers, np), np.float64)
            impossible = np.isnan(as_count(amounts, True, np))
            if starts is not None:
                impossible = impossible & np.isnan(starts[..., place])
            for amount in np.broadcast_to(amounts, impossible.shape)[impossible][:1]:
                raise ProppaError(
                    f"The initial count of {species} is {amount:.12g}"
                    ", but a jump process starts from a whole number, zero or more. To round it, use "
                    "floor(), or for an SBML file give molecules_per_unit."
                )
        for event in network.events:
            for species, value in event.assignments.items():
                read = network.sources(*names_in(network.expanded(value)))
                if species in network.species and not read & {*network.dynamic, *network.priors}:
                    amounts = np.atleast_1d(np.asarray(evaluate(value, numbers, np), np.float64))
                    for amount in amounts[np.isnan(as_count(amounts, True, np))][:1]:
                        raise ProppaError(
                            f"'{event.label}' sets {species} to {amount:.12g}, but a count in a jump process "
                            "is a whole number, zero or more. To round it, use floor()."
                        )
