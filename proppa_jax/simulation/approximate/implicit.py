"""The equations of an implicit step, solved by Newton's method with the elimination written out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from proppa_jax.simulation.approximate.scalars import Sparse, dot, not_below_zero, scaled, total
from proppa_jax.simulation.rule import all_of

_MOST_ITERATIONS = 24
# The error that is left is of the order of the square of the last correction.
_LAST_CORRECTION = 0.01
_NEGLIGIBLE_AMOUNT = 1e-9

# From the amounts of the species that laws read, to the rates, and each rate's slopes by species.
Linearised = Callable[[Sparse], tuple[list[jax.Array], list[Sparse]]]


def implicit_rates(
    linearised: Linearised,
    changes: Sequence[Sparse],
    n_reactions: int,
    base: Sparse,
    length: jax.Array,
    guess: Sparse,
) -> tuple[dict[int, jax.Array], list[jax.Array], jax.Array]:
    """Solve `amounts = base + length * changes @ rates(amounts)`. Returns (amounts, rates, converged).

    Laws are continued below zero along their tangents, so they are never evaluated there.
    """

    def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, amounts, _, _ = carry
        point = {i: not_below_zero(amount) for i, amount in amounts.items()}
        rates, slopes = linearised(point)
        pulls = [{k: -length * slope for k, slope in row.items()} for row in slopes]
        matrix: dict[int, dict[int, Any]] = {}
        for i in base:
            terms: dict[int, list[Any]] = {i: [1.0]}
            for j, step in changes[i].items():
                for k, pull in pulls[j].items():
                    terms.setdefault(k, []).append(scaled(step, pull))
            matrix[i] = {k: total(each) for k, each in terms.items()}
        shift = solve(matrix, {i: base[i] - point[i] + length * dot(changes[i], rates) for i in base})
        new = {i: point[i] + shift[i] for i in base}
        converged = all_of(
            jnp.abs(not_below_zero(new[i]) - point[i]) <= _LAST_CORRECTION * point[i] + _NEGLIGIBLE_AMOUNT
            for i in base
        )
        rates = [rate + dot(row, shift) for rate, row in zip(rates, slopes, strict=True)]
        return count + 1, new, rates, converged

    blank = [jnp.float64(0)] * n_reactions
    start = (0, dict(guess), blank, jnp.asarray(False))
    return lax.while_loop(lambda c: ~c[3] & (c[0] < _MOST_ITERATIONS), iterate, start)[1:]


def solve(matrix: Mapping[int, Sparse], right: Sparse) -> dict[int, jax.Array]:
    """Gaussian elimination on the diagonal, in the order of Markowitz (1957), which keeps the rows short."""
    rows, right = {i: dict(row) for i, row in matrix.items()}, dict(right)
    eliminated = []
    while rows:
        readers: dict[int, list[int]] = {i: [] for i in rows}
        for i, row in rows.items():
            for k in row.keys() - {i}:
                readers[k].append(i)
        pivot = min(rows, key=lambda i: (len(rows[i]) - 1) * len(readers[i]))
        pivot_row = rows.pop(pivot)
        inverse = 1 / pivot_row.pop(pivot)
        for i in readers[pivot]:
            factor = -rows[i].pop(pivot) * inverse
            right[i] = right[i] + factor * right[pivot]
            for k, entry in pivot_row.items():
                rows[i][k] = rows[i][k] + factor * entry if k in rows[i] else factor * entry
        eliminated.append((pivot, inverse, pivot_row))
    solution: dict[int, jax.Array] = {}
    for pivot, inverse, row in reversed(eliminated):
        solution[pivot] = (right[pivot] - dot(row, solution)) * inverse
    return solution
