"""A Gaussian state conditioned on a row of data, a cell at a time, so that no matrix is inverted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from proppa_jax.approximation.calculus import derivative, guarded, vectorised
from proppa_jax.approximation.matrices import small_product
from proppa_jax.approximation.system import MomentSystem
from proppa_jax.likelihood.gaussian_updates import UPDATES, distance
from proppa_jax.likelihood.measures import RowDensity
from proppa_jax.network.expressions import TIME, Expr, as_written, names_in
from proppa_jax.network.timeline import variables_at

ROUNDING_VARIANCE = 1 / 12


class Belief(NamedTuple):
    mean: jax.Array
    covariance: jax.Array
    log_density: jax.Array  # of the cells so far


class _Group(NamedTuple):
    """Cells of one family. Its arrays are places in the table of values, with a row for each cell."""

    family: str
    columns: np.ndarray
    arguments: np.ndarray  # (cell, argument); the first is the quantity that the cell measures
    gradients: np.ndarray  # (cell, 1, entry); a binomial adds the gradient of p


class RowUpdate:
    """A measure's arguments are linearised about the predicted mean."""

    def __init__(self, system: MomentSystem, columns: Sequence[str]) -> None:
        network, self._names = system.network, system.names
        self._network = network
        self._table: dict[Expr, int] = {}
        density = RowDensity(network, columns)
        self.exact = density.exact
        cells: dict[str, list[tuple[int, list[Expr]]]] = {}
        self._distances = []
        with as_written():
            for place, expression in density.exact.items():
                cells.setdefault("exact", []).append((place, [expression, self._resolution(expression)]))
            for place, expression in density.blurred.items():
                cells.setdefault("Gaussian", []).append((place, [expression, sympy.Float(density.sd)]))
            for family, places, arguments in density.measures:
                if family == "Distance":
                    centres = [(place, [arguments[1 + i], arguments[0]]) for i, place in places.items()]
                    self._distances.append(self._group(family, centres))
                else:
                    family, arguments = self._as_updated(family, arguments)
                    cells.setdefault(family, []).append((places[0], arguments))
            self._groups = [self._group(family, members) for family, members in cells.items()]
        self._read = sorted(names_in(*self._table) & {*network.numbers, *system.scheduled})
        self._values = vectorised(list(self._table), [*self._names, TIME, *self._read])

    def __call__(
        self,
        numbers: Mapping[str, Any],
        time: jax.Array,
        mean: jax.Array,
        covariance: jax.Array,
        cells: jax.Array,
        rounding: float = ROUNDING_VARIANCE,
    ) -> Belief:
        numbers = {**numbers, **variables_at(self._network, numbers, time, self._read)}
        fixed = jnp.array([time, *(numbers[name] for name in self._read)], float)
        table = self._values(jnp.concatenate([mean, fixed]))
        belief = Belief(mean, covariance, jnp.zeros(()))
        for group in self._groups:

            def with_cell(belief: Belief, cell: tuple, family: str = group.family) -> tuple[Belief, None]:
                return _with_cell(belief, family, mean, rounding, *cell), None

            members = (cells[group.columns], table[group.arguments], table[group.gradients])
            belief, _ = jax.lax.scan(with_cell, belief, members)
        for group in self._distances:
            arguments, gradients = table[group.arguments], table[group.gradients[:, 0]]
            belief = _with_distance(belief, mean, cells[group.columns], arguments, gradients)
        return belief

    def gradient(self, expression: Expr) -> list[Expr]:
        smooth = guarded(expression, frozenset(self._names))
        return [derivative(smooth, name) for name in self._names]

    def _group(self, family: str, members: list[tuple[int, list[Expr]]]) -> _Group:
        def places(expressions: Sequence[Expr]) -> list[int]:
            smooth = (guarded(sympy.S(expression), frozenset(self._names)) for expression in expressions)
            return [self._table.setdefault(expression, len(self._table)) for expression in smooth]

        n_moving = 2 if family == "Binomial" else 1
        return _Group(
            family,
            np.array([column for column, _ in members]),
            np.array([places(arguments) for _, arguments in members]),
            np.array([[places(self.gradient(x)) for x in arguments[:n_moving]] for _, arguments in members]),
        )

    def _resolution(self, expression: Expr) -> Expr:
        """The step of an exact column: 1 for a count, and otherwise what one molecule of each adds up to."""
        slopes = self.gradient(expression)
        if all(slope.is_Number and float(slope).is_integer() for slope in slopes):
            return sympy.S.One
        return sympy.sqrt(sum(slope**2 for slope in slopes) + 1e-100)

    def _as_updated(self, family: str, arguments: list[Expr]) -> tuple[str, list[Expr]]:
        """A measure in the terms that its update takes."""
        if family == "Binomial":
            n, p = arguments
            return family, [n * p, p, sympy.Float(1e300) if names_in(n) & set(self._names) else n]
        if family != "LogNormal":
            return family, arguments
        terms = sympy.Add.make_args(arguments[0])
        logs, others = sympy.sift(terms, lambda term: isinstance(term, sympy.log), binary=True)
        if not logs or names_in(*others) & set(self._names):
            return "GaussianLog", arguments
        median = sympy.Mul(*(term.args[0] for term in logs), *(sympy.exp(x, evaluate=False) for x in others))
        return family, [median, arguments[1]]


def within_range(mean: jax.Array, covariance: jax.Array, ranges: np.ndarray) -> jax.Array:
    """The mean, moved along the covariance until no entry is out of its range. Conserved totals stay."""
    places = jnp.arange(len(mean))

    def hold_furthest(carry: tuple) -> tuple:
        mean, covariance, count = carry
        limits = jnp.where(mean > ranges[1], ranges[1], jnp.where(mean < ranges[0], ranges[0], mean))
        furthest = places == jnp.argmax(jnp.abs(mean - limits))
        column = jnp.where(furthest, covariance, 0.0).sum(axis=1)
        variance, excess = (jnp.where(furthest, x, 0.0).sum() for x in (column, mean - limits))
        gain = jnp.where(variance > 1e-12, column / jnp.maximum(variance, 1e-12), 0.0)
        mean = jnp.where(furthest, limits, mean - gain * excess)
        return mean, covariance - jnp.outer(gain, column), count + 1

    def unfinished(carry: tuple) -> jax.Array:
        mean, _, count = carry
        return ((mean < ranges[0]) | (mean > ranges[1])).any() & (count < 2 * np.isfinite(ranges[0]).sum())

    return jax.lax.while_loop(unfinished, hold_furthest, (mean, covariance, 0))[0]


def _with_cell(
    belief: Belief, family: str, centre: jax.Array, rounding: float, cell: Any, arguments: Any, gradients: Any
) -> Belief:
    seen = ~jnp.isnan(cell)
    links = small_product(belief.covariance, gradients[:, None, :])
    variances = jnp.maximum(small_product(links, gradients), 0.0)
    mean, others = arguments[0] + small_product(gradients[0], belief.mean - centre), list(arguments[1:])
    if family == "exact":
        family, others = "Gaussian", [others[0] * rounding**0.5]
    elif family == "Binomial":
        others.insert(1, variances[1])
    update = UPDATES[family](jnp.where(seen, cell, 1.0), mean, variances[0], *others)
    after = Belief(
        belief.mean + links[0] * update.pull,
        belief.covariance - jnp.outer(links[0], links[0]) * update.shrink,
        belief.log_density + update.log_density,
    )
    return jax.tree.map(lambda new, old: jnp.where(seen, new, old), after, belief)


def _with_distance(belief: Belief, centre: jax.Array, cells: Any, arguments: Any, gradients: Any) -> Belief:
    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        return small_product(left[:, None, :], right.T)

    links = product(belief.covariance, gradients.T)
    mean = arguments[:, 0] + small_product(gradients, belief.mean - centre)
    update = distance(cells, mean, product(gradients, links), arguments[0, 1])
    return Belief(
        belief.mean + small_product(links, update.pull),
        belief.covariance - product(product(links, update.shrink), links.T),
        belief.log_density + update.log_density,
    )
