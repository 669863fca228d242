"""Bounds over a span of time, against dense samples."""

import numpy as np
import pytest
import sympy

from proppa_jax.network.expressions import TIME, evaluate, symbol
from proppa_jax.network.functions import Above, AtLeast, Both, Equals, If, Not, table
from proppa_jax.network.intervals import enclose

t, k = symbol(TIME), symbol("k")
ROWS = ([0, 1, 2.5, 3, 7, 10], [1, -2, 5, 0, 4, 4])
EXPRESSIONS = [
    k * t * sympy.exp(-t) - t / 49,
    sympy.sin(k * t) * sympy.cos(t**2),
    (t - 4) ** 2 + (t - 4) ** 3 + abs(t - 5) ** k + sympy.sqrt(t) + 2**t,
    sympy.Max(sympy.log(t + 1), sympy.Min(k, t, sympy.tanh(3 - t))) / (1 + t),
    sympy.Heaviside(t - 3, 0) + sympy.ceiling(t / 3),
    If(Both(Above(2, t - 3 * sympy.floor(t / 3)), Not(Equals(t, 5))), k, -t) * AtLeast(t, k),
    table("u", *ROWS, True)(t),
    table("u", *ROWS, False)(t),
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=str)
def test_bounds_hold_every_sample_and_close_in(expression):
    generator = np.random.default_rng(0)
    start, values = generator.uniform(0, 9, 300), {"k": 1.7}
    for width in (1.0, 1e-7):
        times = start + np.linspace(0, width, 101)[:, None]
        samples = evaluate(expression, values | {TIME: times}, np)
        low, high = enclose(expression, values, start, start + width, np)
        assert (low <= samples + 1e-12).all()
        assert (high >= samples - 1e-12).all()
    assert (high - low < 1e-3).all()


def test_tables_agree_with_numpy():
    times = np.r_[np.random.default_rng(0).uniform(0, 10, 100), ROWS[0]]
    linear, steps = (evaluate(table("u", *ROWS, kind)(t), {TIME: times}, np) for kind in (True, False))
    np.testing.assert_allclose(linear, np.interp(times, *ROWS), atol=1e-14)
    np.testing.assert_array_equal(steps, np.array(ROWS[1])[np.searchsorted(ROWS[0], times, "right") - 1])
