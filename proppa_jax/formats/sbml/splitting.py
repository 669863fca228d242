"""A net rate as a forward and a backward propensity, whose difference it is.

Signs are judged at random whole-number states. A law that is negative only where no probe falls is left
whole, and then fails the path that gets there, by name.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import sympy

from proppa_jax.network.expressions import TIME, Expr, as_written, evaluate, names_in
from proppa_jax.network.functions import If
from proppa_jax.network.network import Reaction

_N_PROBES = 256


def has_difference(law: Expr) -> bool:
    return any(node.is_Number and node < 0 for node in _outside_exponents(law))


def _outside_exponents(node: Expr) -> Iterator[Expr]:
    yield node
    for part in node.args[:1] if node.is_Pow else node.args:
        yield from _outside_exponents(part)


class NetLaw:
    """A reaction's law, in species, time and numbers. `values` holds them all as they start."""

    def __init__(self, reaction: Reaction, species: Collection[str], values: Mapping[str, Any]) -> None:
        self._reaction, generator = reaction, np.random.default_rng(0)
        self._consumed = [name for name in reaction.reactants if reaction.change(name) < 0]
        self._made = [name for name in reaction.products if reaction.change(name) > 0]
        read = sorted(names_in(reaction.law))
        # A rate constant that the file sets to zero may be given a value later.
        self._probes: dict[str, Any] = {name: np.float64(values[name] or 1e-3) for name in read}
        for name in (name for name in read if name in species or name == TIME):
            spread = np.floor(10 ** generator.uniform(0, 7, _N_PROBES))
            small = generator.integers(4, size=_N_PROBES)
            self._probes[name] = np.where(generator.random(_N_PROBES) < 0.5, small, spread)
        # At random, a species that only looks on would often exceed a total that holds it.
        self._onlookers = {
            name: np.float64(values[name] or 1)
            for name in read
            if name in species and not reaction.change(name)
        }

    def _rate(self, rate: Expr, without: Iterable[str] = (), given: Mapping[str, Any] = {}) -> np.ndarray:
        """At each probe, and zero where it is undefined."""
        with np.errstate(all="ignore"):
            values = {**self._probes, **given, **dict.fromkeys(without, np.float64(0))}
            return np.nan_to_num(np.atleast_1d(evaluate(rate, values, np)))

    def can_be_negative(self) -> bool:
        """Where the reaction has its reactants, or where it has none of them."""
        law, needed = self._reaction.law, self._reaction.reactants
        enough = {name: np.maximum(self._probes.get(name, 0.0), count) for name, count in needed.items()}
        return bool((self._rate(law, given=enough) < 0).any() or (self._rate(law, self._consumed) < 0).any())

    def runs_back(self) -> bool:
        """Whether products alone drive it backwards, as they drive no one-way law."""
        law, consumed = self._reaction.law, self._consumed
        from_products, from_nothing = self._rate(law, consumed), self._rate(law, [*consumed, *self._made])
        return bool(consumed and ((from_products < 0) & (from_nothing == 0)).any())

    def split(self) -> tuple[Expr, Expr] | None:
        left, right = self._reaction.reactants, self._reaction.products
        with as_written():
            candidates = list(_differences(self._reaction.law))
        for forward, backward in candidates:
            if self._is_one_way(forward, self._consumed, right.keys() - left.keys()) and self._is_one_way(
                backward, self._made, left.keys() - right.keys()
            ):
                return forward, backward
        return None

    def _is_one_way(self, rate: Expr, consumed: Collection[str], made: Collection[str]) -> bool:
        """It stops without what it consumes, and it runs forwards without what it only makes."""
        if consumed and self._rate(rate, consumed).any():
            return False
        is_negative = (self._rate(rate, made, self._onlookers) < 0).any()
        return bool(not is_negative and (self._rate(rate, made).any() or not self._rate(rate).any()))


def _differences(law: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Ways to write the law as `a - b`, the plainest first."""
    if law.is_Add:
        for parts in (map(_signed, law.args), map(_opened, law.args)):
            positive, negative = (sympy.Add(*side) for side in zip(*parts, strict=True))
            if positive != 0 and negative != 0:
                yield positive, negative
    elif law.is_Mul:
        for place, factor in enumerate(law.args):
            rest = sympy.Mul(*law.args[:place], *law.args[place + 1 :])
            for positive, negative in _differences(factor):
                ahead, behind = _signed(rest)
                yield ahead * positive + behind * negative, ahead * negative + behind * positive
    elif isinstance(law, If):
        test, *branches = law.args
        sides = list(zip(*map(_opened, branches), strict=True))
        if any(negative != 0 for negative in sides[1]):
            yield If(test, *sides[0], evaluate=False), If(test, *sides[1], evaluate=False)


def _signed(term: Expr) -> tuple[Expr, Expr]:
    return (sympy.S.Zero, -term) if term.as_coeff_Mul()[0].is_negative else (term, sympy.S.Zero)


def _opened(term: Expr) -> tuple[Expr, Expr]:
    return next(_differences(term), _signed(term))
