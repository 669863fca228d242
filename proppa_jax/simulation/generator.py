"""A random generator small enough to live in a lane's registers: Blackman and Vigna's xoroshiro128++."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_BITS_OF_ONE = np.float64(1).view(np.uint64)


class Generator(NamedTuple):
    first: jax.Array
    second: jax.Array

    def word(self) -> tuple[jax.Array, "Generator"]:
        """64 random bits, and the generator to use next."""
        mixed = self.first ^ self.second
        following = Generator(rotate(self.first, 49) ^ mixed ^ (mixed << 21), rotate(mixed, 28))
        return rotate(self.first + self.second, 17) + self.first, following

    def uniform(self) -> tuple[jax.Array, "Generator"]:
        word, following = self.word()
        return unit_interval(word), following


def seeded(seed: jax.Array, stream: int) -> Generator:
    """Neighbouring seeds, and the streams of one seed, give unrelated generators."""
    start = scramble(seed)
    first, second = (np.uint64(_GOLDEN_GAMMA * (2 * stream + half) % 2**64) for half in (1, 2))
    return Generator(scramble(start + first), scramble(start + second))


def path_seeds(seed: jax.Array, index: jax.Array) -> jax.Array:
    """A path's seed depends on the run's seed and on its own index, and on nothing else."""
    return scramble(seed + np.uint64(_GOLDEN_GAMMA)) + index.astype(jnp.uint64)


def seed_of(key: jax.Array) -> jax.Array:
    """The 64 bits of a JAX key, typed or raw."""
    words = jax.random.key_data(key).astype(jnp.uint64)
    if words.shape != (2,):
        return jax.random.bits(key, dtype=jnp.uint64)
    return (words[0] << 32) | words[1]


def key_of(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack([seed >> 32, seed]).astype(jnp.uint32), impl="threefry2x32")


def scramble(word: jax.Array) -> jax.Array:
    """SplitMix64's output function, a bijection."""
    word = jnp.asarray(word)  # NumPy would warn of the overflow, which is meant
    word = (word ^ (word >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> 27)) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> 31)


def rotate(word: jax.Array, places: int) -> jax.Array:
    return (word << places) | (word >> (64 - places))


def unit_interval(word: jax.Array) -> jax.Array:
    """A float64 strictly between 0 and 1, from the top 52 bits."""
    return lax.bitcast_convert_type((word >> 12) | _BITS_OF_ONE, jnp.float64) - (1 - 2.0**-53)
