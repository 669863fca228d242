"""What each closure makes of one law: its mean, and its covariance with the state.

A law is expanded about the mean, to its full degree if it is a polynomial and to second order if not. The
closure supplies the central moments. The rate equations and the LNA stop at first order. Every closure is
exact for a linear law.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import sympy

from proppa_jax.approximation.calculus import Reciprocal, derivative, guarded
from proppa_jax.network.expressions import TIME, Expr, as_written, names_in, symbol

CLOSURES = ("ode", "lna", "normal", "lognormal")

Names = tuple[str, ...]


class ClosedLaw(NamedTuple):
    """In these expressions a species' name stands for its mean.

    The law's covariance with z is the sum of slopes[x] * Cov(x, z), plus `skew(z)`.
    """

    rate: Expr
    slopes: dict[str, Expr]
    curvature: dict[Names, Expr]  # the terms of the expansion that meet skewed moments

    def skew(self, name: str) -> Expr:
        terms = (factor * _lognormal_moment((*names, name)) for names, factor in self.curvature.items())
        with as_written():
            return sympy.Add(*terms)


def covariance_symbol(first: str, second: str) -> sympy.Symbol:
    return symbol(f"Var[{first}]" if first == second else f"Cov[{', '.join(sorted((first, second)))}]")


def close(law: Expr, species: Sequence[str], closure: str) -> ClosedLaw:
    read = sorted(names_in(law) & set(species))
    law = guarded(law, frozenset([*read, TIME]))
    order = 1 if closure in ("ode", "lna") else math.inf if law.is_polynomial(*map(symbol, read)) else 2
    derivatives: dict[Names, Expr] = {(): law}
    layer = derivatives
    while layer and len(next(iter(layer))) < order:
        layer = {
            (*names, name): slope
            for names, expression in layer.items()
            for name in read
            if (name,) >= names[-1:] and (slope := derivative(expression, name)) != 0
        }
        derivatives = derivatives | layer
    moment = _lognormal_moment if closure == "lognormal" else _normal_moment
    with as_written():
        taylor = {
            names: expression / math.prod(map(math.factorial, Counter(names).values()))
            for names, expression in derivatives.items()
        }
        rate = sympy.Add(*(factor * moment(names) for names, factor in taylor.items()))
        if closure == "lognormal":
            slopes = {names[0]: factor for names, factor in taylor.items() if len(names) == 1}
            return ClosedLaw(rate, slopes, {names: x for names, x in taylor.items() if len(names) > 1})
        # Stein's lemma: for a Gaussian, Cov(f, z) is the mean gradient of f times Cov(x, z).
        slopes = dict.fromkeys(read, sympy.S.Zero)
        for names, factor in taylor.items():
            for place, name in enumerate(names):
                slopes[name] += factor * moment(names[:place] + names[place + 1 :])
    return ClosedLaw(rate, slopes, {})


@cache
def _normal_moment(names: Names) -> Expr:
    """A central moment, by Isserlis's sum over pairings."""
    if not names:
        return sympy.S.One
    first, *rest = names
    return sympy.Add(
        *(
            covariance_symbol(first, other) * _normal_moment((*rest[:place], *rest[place + 1 :]))
            for place, other in enumerate(rest)
        )
    )


def _lognormal_moment(names: Names) -> Expr:
    distinct = list(dict.fromkeys(names))
    pattern = _lognormal_pattern(tuple(str(distinct.index(name)) for name in names))
    renamed = {symbol(str(i)): symbol(name) for i, name in enumerate(distinct)}
    for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(distinct), 2):
        renamed[covariance_symbol(str(i), str(j))] = covariance_symbol(first, second)
    return pattern.xreplace(renamed)


@cache
def _lognormal_pattern(names: Names) -> Expr:
    """A central moment, multiplied out so that the large raw moments cancel here and not in floats."""
    central = sympy.S.Zero
    for size in range(len(names) + 1):
        for subset in itertools.combinations(names, size):
            pairs = itertools.combinations(subset, 2)
            ratio = sympy.prod(1 + covariance_symbol(a, b) / (symbol(a) * symbol(b)) for a, b in pairs)
            central += (-1) ** (len(names) - size) * ratio
    expanded = sympy.expand(central * sympy.prod(map(symbol, names)))
    return expanded.replace(lambda x: x.is_Pow and x.exp < 0, lambda x: Reciprocal(x.base) ** -x.exp)
