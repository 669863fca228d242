"""The density of a row of data, given the state."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from proppa_jax.errors import ProppaError
from proppa_jax.network.expressions import Expr, evaluate, names_in, symbol
from proppa_jax.network.network import Network


class RowDensity:
    """Scores the noisy ones among `columns`. Each method has its own way with the `exact` ones."""

    def __init__(self, network: Network, columns: Sequence[str]) -> None:
        plain = {
            place: network.expanded(symbol(name))
            for place, name in enumerate(columns)
            if name not in network.measured
        }
        self.exact: dict[int, Expr] = {} if network.obs_noise else plain
        self.sd = math.sqrt(network.obs_noise or 0)
        self.blurred = plain if network.obs_noise else {}
        self.measures = [
            (
                measure.noise.family,
                places,
                [network.expanded(argument) for argument in measure.noise.arguments],
            )
            for measure in network.measures
            if (
                places := {
                    i: columns.index(name) for i, name in enumerate(measure.columns) if name in columns
                }
            )
        ]
        self.reads = names_in(*plain.values(), *(x for _, _, arguments in self.measures for x in arguments))
        for family, _, arguments in self.measures:
            if family == "Distance" and network.sources(*names_in(arguments[0])) & network.priors.keys():
                raise ProppaError(
                    "Distance gives weights that do not sum to one, so its base cannot be uncertain."
                )

    def __call__(self, values: Mapping[str, Any], cells: jax.Array) -> jax.Array:
        """The log density of one row's `cells`, skipping NaN. Arrays in `values` broadcast."""
        seen, total = ~jnp.isnan(cells), jnp.zeros(())
        cells = jnp.where(seen, cells, 1.0)
        for place, expression in self.blurred.items():
            total += jnp.where(
                seen[place], _gaussian(cells[place], evaluate(expression, values), self.sd), 0.0
            )
        for family, places, expressions in self.measures:
            arguments = [jnp.asarray(evaluate(expression, values), float) for expression in expressions]
            if family == "Distance":
                squares = sum(
                    jnp.where(seen[p], (cells[p] - arguments[1 + i]) ** 2, 0.0) for i, p in places.items()
                )
                weight = -jnp.logaddexp(_root(squares) * jnp.log(arguments[0]), math.log(1e-6))
                total += jnp.where(seen[jnp.array(list(places.values()))].any(), weight, 0.0)
            else:
                # A missing cell's arguments may be impossible, and must not reach the gradient.
                safe = [jnp.where(seen[places[0]], argument, 1.0) for argument in arguments]
                total += jnp.where(seen[places[0]], LOG_DENSITIES[family](cells[places[0]], *safe), 0.0)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)


def _gaussian(cell: Any, mean: Any, sd: Any) -> jax.Array:
    return -(((cell - mean) / sd) ** 2) / 2 - jnp.log(sd) - math.log(2 * math.pi) / 2


def _log_normal(cell: Any, log_mean: Any, sd: Any) -> jax.Array:
    return _gaussian(jnp.log(cell), log_mean, sd) - jnp.log(cell)


def _poisson(cell: Any, mean: Any) -> jax.Array:
    return jnp.where(mean >= 0, _times_log(cell, mean) - mean - gammaln(cell + 1), -jnp.inf)


def _binomial(cell: Any, n: Any, p: Any) -> jax.Array:
    """`n` need not be whole, and the density then falls smoothly to zero at n = cell - 1."""
    possible = (n > cell - 1) & (p >= 0) & (p <= 1)
    n = jnp.where(possible, n, cell)
    ways = gammaln(n + 1) - gammaln(cell + 1) - gammaln(n - cell + 1)
    return jnp.where(
        possible, ways + _times_log(cell, p) + _times_log(jnp.maximum(n - cell, 0.0), 1 - p), -jnp.inf
    )


def _negative_binomial(cell: Any, mean: Any, k: Any) -> jax.Array:
    ways = gammaln(cell + k) - gammaln(k) - gammaln(cell + 1)
    return jnp.where(
        mean >= 0, ways + _times_log(cell, mean / (mean + k)) - k * jnp.log1p(mean / k), -jnp.inf
    )


def _times_log(count: Any, x: Any) -> jax.Array:
    """count * log(x), where 0 * log(0) is 0 and every derivative is finite."""
    return jnp.where(x > 0, count * jnp.log(jnp.where(x > 0, x, 1.0)), jnp.where(count == 0, 0.0, -jnp.inf))


def _root(x: Any) -> jax.Array:
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)


LOG_DENSITIES: dict[str, Callable[..., jax.Array]] = {
    "Gaussian": _gaussian,
    "LogNormal": _log_normal,
    "Poisson": _poisson,
    "Binomial": _binomial,
    "NegativeBinomial": _negative_binomial,
}
