"""Code in one kernel must behave as plain JAX does, also where XLA's own kernels would give up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from proppa_jax.approximation.matrices import lyapunov_solver, small_inverse
from proppa_jax.executors.one_kernel import as_one_kernel

pytestmark = pytest.mark.usefixtures("x64")


def doubled(x, unused):
    value, count = jax.lax.while_loop(lambda s: s[0].sum() < 100, lambda s: (2 * s[0] + x, s[1] + 1), (x, 0))
    return {"value": value, "count": count, "unrelated": jnp.ones(2) + 0 * jnp.isnan(unused)}


def values_of(function):
    return lambda x, y: function(x, y)["value"]


@pytest.mark.parametrize(
    ("function", "transform"),
    [
        (doubled, lambda f: f),
        (
            doubled,
            lambda f: lambda x, y: jax.vmap(jax.vmap(f, (0, None)), (1, None))(x * np.ones((3, 2, 1)), y),
        ),
        (doubled, lambda f: jax.jacfwd(jax.jacfwd(lambda x, y: values_of(f)(x**2, y)))),
        (doubled, lambda f: jax.jacfwd(values_of(f), argnums=1)),
        (lambda x, y: jnp.exp(x * np.linspace(0, 1, 200_000)[:, None]), lambda f: f),
        (lambda x, y: (x * np.ones((10_000, 2))).sum(axis=0), lambda f: f),
        (lambda x, y: jnp.linalg.inv(jnp.diag(x)) @ x, lambda f: f),
        (lambda x, y: jnp.arange(3.0), lambda f: f),
    ],
)
def test_a_kernel_gives_what_the_plain_function_does(function, transform):
    def fused(x, y):
        return as_one_kernel(lambda: function(x, y))

    found, expected = (jax.jit(transform(f))(np.array([1.0, 2.0]), 3.0) for f in (fused, function))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12, strict=True), found, expected)


def test_small_inverse_pivots():
    matrix = np.array([[0, 2, 1], [1e-20, 1, 3], [4, 1, 0]])
    np.testing.assert_allclose(jax.jit(small_inverse)(matrix), np.linalg.inv(matrix), atol=1e-14)


def test_lyapunov_solver_spans_twelve_decades():
    matrix, right = np.diag([1, 1e6, 1e12]) + np.eye(3, k=1), np.ones((3, 3))
    solution = np.array(jax.jit(lambda: lyapunov_solver(matrix)(right))())
    np.testing.assert_allclose(matrix @ solution + solution @ matrix.T, right, rtol=1e-6)
