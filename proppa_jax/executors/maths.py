"""Elementary functions as branch-free float64 arithmetic, which any device can run across lanes.

The C library's versions take one number at a time. `log` and `exp` are within 2 ulp.
"""

import math
from collections.abc import Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = -1.904654299957768e-09
# Adding this rounds a small float to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS
_WHOLE_POWER_BITS = 6
# The first two have 33 bits each, so that their products with a count of quarter turns are exact.
_HALF_PI_PARTS = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)


@jax.jit
def multiply_add(a: jax.Array, b: jax.Array | float, c: jax.Array | float) -> jax.Array:
    """`a * b + c` as one instruction. The vector executor fuses nothing else, so laws round as written."""
    return a * b + c


def bits_of(x: jax.Array | np.float64) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int64)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float64)


def log_of_normal(x: jax.Array, n_terms: int = 7) -> jax.Array:
    """The logarithm of a positive, normal, finite number. Four terms give a relative error of 3e-11."""
    exponent = (bits_of(x) - np.float64(math.sqrt(0.5)).view(np.int64)) >> _MANTISSA_BITS
    mantissa = from_bits(bits_of(x) - (exponent << _MANTISSA_BITS))  # within a factor sqrt(2) of 1
    s = (mantissa - 1) / (mantissa + 1)
    series = _horner(s * s, (2.0, *_atanh_series(n_terms)))
    return multiply_add(exponent.astype(np.float64), math.log(2), s * series)


def log(x: jax.Array) -> jax.Array:
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, jnp.inf, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), log_of_normal(x), special)


def log1p(x: jax.Array) -> jax.Array:
    rounded = 1 + x
    return jnp.where((rounded == 1) | (x == jnp.inf), x, log(rounded) * (x / (rounded - 1)))


def exp(x: jax.Array) -> jax.Array:
    x = jnp.where(x < -760, -760.0, x)
    x = jnp.where(x > 720, 720.0, x)
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    remainder = multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, x))
    series = _horner(remainder, (1.0, 1.0, *_exp_series()))
    # Scaling in two halves overflows and underflows just where the true result does.
    exponent = bits_of(shifted) - np.float64(_ROUNDER).view(np.int64)
    return series * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


def tanh(x: jax.Array) -> jax.Array:
    doubled = 2 * jnp.where(jnp.abs(x) > 20, 20.0, jnp.abs(x))
    grown = exp(doubled)
    excess = jnp.where(grown == 1, doubled, (grown - 1) * (doubled / log(grown)))  # Kahan's exp(x) - 1
    return jnp.where(x < 0, -excess, excess) / (excess + 2)


def sin(x: jax.Array) -> jax.Array:
    return _wave(x, 0)


def cos(x: jax.Array) -> jax.Array:
    return _wave(x, 1)


def _wave(x: jax.Array, quarter_turns: int) -> jax.Array:
    """sin(x + quarter_turns pi / 2). The error stays below what rounding x itself causes."""
    shifted = multiply_add(x, 2 / math.pi, _ROUNDER)
    quadrant, remainder = bits_of(shifted) + quarter_turns, x
    for part in _HALF_PI_PARTS:
        remainder = multiply_add(shifted - _ROUNDER, -part, remainder)
    remainder = jnp.where(jnp.abs(x) < 2.0**50, remainder, 0 * x)
    odd, even = ([(-1) ** n / math.factorial(2 * n + first) for n in range(9)] for first in (1, 0))
    square = remainder * remainder
    value = jnp.where(quadrant & 1 == 0, remainder * _horner(square, odd), _horner(square, even))
    return jnp.where(quadrant & 2 == 0, value, -value)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x ** y`. Small whole exponents go by squaring, so that whole results are exact."""
    whole = jnp.floor(y) == y
    small = whole & (jnp.abs(y) < 2**_WHOLE_POWER_BITS)

    def by_squaring() -> jax.Array:
        digits = bits_of(jnp.abs(y) + _ROUNDER)
        result, square = jnp.ones_like(x), x
        for bit in range(_WHOLE_POWER_BITS):
            result = jnp.where(digits & (1 << bit) != 0, result * square, result)
            square = square * square
        return jnp.where(y < 0, 1 / result, result)

    def by_logarithm() -> jax.Array:
        size = jnp.where(jnp.abs(x) == 1, 1.0, exp(y * log(jnp.abs(x))))
        sign = jnp.where(whole, jnp.where(jnp.floor(y / 2) == y / 2, 1.0, -1.0), jnp.nan)
        return jnp.where(x < 0, sign * size, size)

    return lax.cond(small, by_squaring, by_logarithm)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return from_bits((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS)


def _horner(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


@cache
def _atanh_series(n_terms: int) -> tuple[float, ...]:
    """(2 atanh(s) - 2 s) / s^3, as a polynomial in s^2."""
    largest = ((math.sqrt(2) - 1) / (math.sqrt(2) + 1)) ** 2
    return _economised([2 / (2 * n + 3) for n in range(16)], (0, largest), n_terms)


@cache
def _exp_series() -> tuple[float, ...]:
    """(exp(r) - 1 - r) / r^2."""
    reach = math.log(2) / 2
    return _economised([1 / math.factorial(n + 2) for n in range(18)], (-reach, reach), 10)


def _economised(taylor: Sequence[float], domain: tuple[float, float], n_terms: int) -> tuple[float, ...]:
    """A short polynomial whose error is spread evenly over the domain."""
    chebyshev = Polynomial(taylor).convert(kind=Chebyshev, domain=domain).truncate(n_terms)
    return tuple(map(float, chebyshev.convert(kind=Polynomial).coef))
