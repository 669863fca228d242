"""Draws from common distributions inside a step rule, where `jax.random` would not vectorise.

Each function takes a generator and returns (value, next generator). Impossible arguments give NaN.
All are exact but the `quick` ones, which spend one word and reject nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from proppa_jax.executors.maths import log_of_normal, multiply_add
from proppa_jax.simulation.generator import Generator, rotate, unit_interval

Draw = tuple[jax.Array, Generator]
Number = jax.Array | float

# From this mean on, rejection is valid and is quicker than inversion.
_LARGE_POISSON_MEAN = 10.0
# How many copies of a sampler `each` writes out.
_COPIES = 4


def by_rejection(
    generator: Generator, attempt: Callable[[Generator], tuple[Any, jax.Array, Generator]]
) -> Any:
    """Repeat `attempt`, which returns (value, rejected, generator)."""
    # Starting from a blank keeps one copy of the attempt in the code, which counts when loops nest.
    blank = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), jax.eval_shape(attempt, generator)[0])
    start = (blank, jnp.asarray(True), generator)
    value, _, generator = lax.while_loop(lambda last: last[1], lambda last: attempt(last[2]), start)
    return value, generator


def each(
    sampler: Callable[[Generator, jax.Array], Draw], generator: Generator, arguments: Sequence[jax.Array]
) -> tuple[list[jax.Array], Generator]:
    """A draw for each argument. They queue past a few copies of the sampler, so the code stays short."""
    n_turns = math.ceil(len(arguments) / _COPIES)
    size = math.ceil(len(arguments) / max(n_turns, 1))

    def turn(state: tuple[Any, list[jax.Array], Generator]) -> tuple[Any, list[jax.Array], Generator]:
        done, queue, generator = state
        drawn = []
        for argument in queue[:size]:
            value, generator = sampler(generator, argument)
            drawn.append(value)
        return done + 1, [*queue[size:], *drawn], generator

    padding = [0.0] * (n_turns * size - len(arguments))
    start = (0, [jnp.float64(argument) for argument in (*arguments, *padding)], generator)
    _, values, generator = (
        lax.while_loop(lambda s: s[0] < n_turns, turn, start) if n_turns > 1 else turn(start)
    )
    return values[: len(arguments)], generator


def exponential(generator: Generator) -> Draw:
    uniform, generator = generator.uniform()
    return -log_of_normal(uniform), generator


def normal(generator: Generator) -> Draw:
    """Marsaglia's polar method."""

    def attempt(generator: Generator) -> tuple[Any, jax.Array, Generator]:
        u, generator = generator.uniform()
        v, generator = generator.uniform()
        x, y = 2 * u - 1, 2 * v - 1
        radius_squared = x * x + y * y
        return (x, radius_squared), radius_squared >= 1, generator

    (x, radius_squared), generator = by_rejection(generator, attempt)
    return x * jnp.sqrt(-2 * log_of_normal(radius_squared) / radius_squared), generator


@jax.jit
def quick_normal(generator: Generator) -> Draw:
    """Box and Muller's method, with a sine that is right to 6e-8."""
    word, generator = generator.word()
    angle = math.pi * (unit_interval(rotate(word, 32)) - 0.5)
    sine = jnp.float64(0)
    for power in range(11, 0, -2):
        sine = multiply_add(sine, angle * angle, (-1) ** (power // 2) / math.factorial(power))
    return jnp.sqrt(-2 * log_of_normal(unit_interval(word), n_terms=4)) * sine * angle, generator


@jax.jit
def gamma(generator: Generator, shape: Number) -> Draw:
    """Rate 1, by Marsaglia and Tsang (2000)."""
    valid = (shape > 0) & (shape < jnp.inf)
    d = jnp.where(valid, jnp.where(shape < 1, shape + 1, shape), 1.0) - 1 / 3

    def attempt(generator: Generator) -> tuple[Any, jax.Array, Generator]:
        z, generator = normal(generator)
        slack, generator = exponential(generator)
        step = z / jnp.sqrt(9 * d)
        excess = step * (3 + step * (3 + step))  # (1 + step)^3 - 1, without cancellation at a large shape
        accepted = (step > -1) & (z * z / 2 + d * (3 * jnp.log1p(step) - excess) > -slack)
        return d * (1 + excess), ~accepted, generator

    value, generator = by_rejection(generator, attempt)
    shrinkage, generator = exponential(generator)
    return jnp.where(
        valid, value * jnp.where(shape < 1, jnp.exp(-shrinkage / shape), 1.0), jnp.nan
    ), generator


def beta(generator: Generator, a: Number, b: Number) -> Draw:
    x, generator = gamma(generator, a)
    y, generator = gamma(generator, b)
    return x / (x + y), generator


@jax.jit
def poisson(generator: Generator, mean: Number) -> Draw:
    valid = (mean >= 0) & (mean < jnp.inf)
    value, generator = lax.cond(
        valid & (mean >= _LARGE_POISSON_MEAN),
        lambda: _poisson_by_rejection(
            generator, jnp.where(valid, jnp.maximum(mean, _LARGE_POISSON_MEAN), 10.0)
        ),
        lambda: _poisson_by_inversion(
            generator, jnp.where(valid, jnp.minimum(mean, _LARGE_POISSON_MEAN), 0.0)
        ),
    )
    return jnp.where(valid, value, jnp.nan), generator


@jax.jit
def quick_poisson(generator: Generator, mean: jax.Array) -> Draw:
    """Exact below a mean of 10. From there on a Cornish-Fisher quantile, right to 3e-4 in probability."""

    def by_expansion() -> jax.Array:
        z, sd = quick_normal(generator)[0], jnp.sqrt(mean)
        count = jnp.floor(mean + sd * z + (2 + z * z) * (1 / 6 - z / (72 * sd)))
        return jnp.where(mean < jnp.inf, jnp.maximum(count, 0.0), jnp.nan)

    def by_inversion() -> jax.Array:
        return _poisson_by_inversion(generator, jnp.minimum(mean, _LARGE_POISSON_MEAN))[0]

    def positive() -> jax.Array:
        return lax.cond(mean >= _LARGE_POISSON_MEAN, by_expansion, by_inversion)

    return lax.cond(mean > 0, positive, lambda: jnp.where(mean == 0, 0.0, jnp.nan)), generator.word()[1]


def _poisson_by_inversion(generator: Generator, mean: jax.Array) -> Draw:
    def next_count(search: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        count, mass, left = search
        return count + 1, mass * mean / (count + 1), left - mass

    uniform, generator = generator.uniform()
    # The second test ends the search where rounding leaves a sliver of the uniform unspent.
    search = lax.while_loop(
        lambda s: (s[2] > s[1]) & (s[1] > 1e-18), next_count, (0.0, jnp.exp(-mean), uniform)
    )
    return jnp.asarray(search[0]), generator


def _poisson_by_rejection(generator: Generator, mean: jax.Array) -> Draw:
    """Hörmann's transformed rejection, PTRS (1993)."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = -0.059 + 0.02483 * b
    inverse_alpha = 1.1239 + 1.1328 / (b - 3.4)

    def attempt(generator: Generator) -> tuple[Any, jax.Array, Generator]:
        u, generator = generator.uniform()
        v, generator = generator.uniform()
        margin = 0.5 - jnp.abs(u - 0.5)
        count = jnp.floor((2 * a / margin + b) * (u - 0.5) + mean + 0.43)
        height = jnp.log(v * inverse_alpha / (a / (margin * margin) + b))
        return count, ~((count >= 0) & (height <= _poisson_log_mass(count, mean))), generator

    return by_rejection(generator, attempt)


def _poisson_log_mass(count: jax.Array, mean: jax.Array) -> jax.Array:
    """By Stirling's series at count + 4, arranged so that no large terms cancel."""
    n = count + 4
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * n * n)) / (n * n)) / (n * n)) / n
    at_n = (n - mean) - n * jnp.log1p((n - mean) / mean) - jnp.log(2 * math.pi * n) / 2 - series
    return at_n + jnp.log((n / mean) * ((n - 1) / mean) * ((n - 2) / mean) * ((n - 3) / mean))


@jax.jit
def binomial(generator: Generator, n: Number, p: Number) -> Draw:
    """Halves the trials by drawing their median uniform, which has a beta distribution."""
    valid = (n >= 0) & (n < 2.0**53) & (jnp.floor(n) == n) & (p >= 0) & (p <= 1)

    def halve(state: tuple[Any, Any, Any, Generator]) -> tuple[Any, Any, Any, Generator]:
        successes, n, p, generator = state
        rank = jnp.floor(n / 2) + 1
        median, generator = beta(generator, rank, n + 1 - rank)
        below = median < p
        p = jnp.where(below, (p - median) / (1 - median), p / median)
        return successes + jnp.where(below, rank, 0.0), jnp.where(below, n - rank, rank - 1), p, generator

    start = (0.0, jnp.where(valid, n, 0.0), p, generator)
    successes, _, _, generator = lax.while_loop(lambda state: state[1] > 0, halve, start)
    return jnp.where(valid, successes, jnp.nan), generator


def lattice_offsets(generator: Generator, base: Number, size: int) -> tuple[Sequence[jax.Array], Generator]:
    """A point of the integer lattice, with weight 1 / (base^d + 1e-6) at distance d from the origin."""
    valid = (base > 1) & (base < jnp.inf)
    decay = jnp.log(jnp.where(valid, base, 2.0))
    # The Euclidean length is at least the taxicab length over sqrt(size), so this envelope covers it.
    envelope_decay = decay / math.sqrt(size)

    def attempt(generator: Generator) -> tuple[Any, jax.Array, Generator]:
        offsets = []
        for _ in range(size):
            up, generator = exponential(generator)
            down, generator = exponential(generator)
            offsets.append(jnp.floor(up / envelope_decay) - jnp.floor(down / envelope_decay))
        slack, generator = exponential(generator)
        depth = decay * jnp.sqrt(sum(offset * offset for offset in offsets))
        excess = depth + jnp.log1p(1e-6 * jnp.exp(-depth)) - envelope_decay * sum(map(jnp.abs, offsets))
        return offsets, excess > slack, generator

    offsets, generator = by_rejection(generator, attempt)
    return [jnp.where(valid, offset, jnp.nan) for offset in offsets], generator
