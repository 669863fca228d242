"""Moment equations for people to read."""

from collections.abc import Iterator, Mapping

import sympy

from proppa_jax.approximation.calculus import unguarded
from proppa_jax.approximation.system import system_for
from proppa_jax.network.expressions import Expr, as_written, names_in, substituted, symbol
from proppa_jax.network.network import Network
from proppa_jax.network.printing import expression_text


class Equations(Mapping[str, Expr]):
    """For each moment, such as `E[X]` or `Cov[X, Y]`, its time derivative as a SymPy expression."""

    def __init__(self, derivatives: Mapping[str, Expr]) -> None:
        self._derivatives = dict(derivatives)

    def __getitem__(self, moment: str) -> Expr:
        return self._derivatives[moment]

    def __iter__(self) -> Iterator[str]:
        return iter(self._derivatives)

    def __len__(self) -> int:
        return len(self._derivatives)

    def __repr__(self) -> str:
        return "\n".join(f"d{moment}/dt = {expression_text(slope)}" for moment, slope in self.items())


def closed_equations(network: Network, closure: str) -> Equations:
    """The ones that are solved, in means and covariances."""
    system = system_for(network, closure)
    means = {name: symbol(f"E[{name}]") for name in network.species}
    with as_written():
        pairs = zip(system.symbols[: system.n_moments], system.equations(), strict=False)
        return Equations(
            {means.get(x.name, x).name: substituted(unguarded(slope), means) for x, slope in pairs}
        )


def open_equations(network: Network) -> Equations:
    """The exact equations of the first two raw moments, which read higher ones unless the laws are linear."""
    species = list(map(symbol, network.species))
    laws = [network.expanded(reaction.law) for reaction in network.reactions]
    rows, columns = system_for(network, "lna").triangle
    derivatives = {}
    for moment in (*species, *(species[i] * species[j] for i, j in zip(rows, columns, strict=True))):
        total = sympy.S.Zero
        for law, changes in zip(laws, network.stoichiometry.tolist(), strict=True):
            after = moment.xreplace({x: x + change for x, change in zip(species, changes, strict=True)})
            total += sympy.expand(after - moment) * law
        derivatives[_expected(moment, network).name] = _expected(total, network)
    return Equations(derivatives)


def _expected(expression: Expr, network: Network) -> Expr:
    total = sympy.S.Zero
    for term in sympy.Add.make_args(sympy.expand(expression, power_base=False, power_exp=False, log=False)):
        factors = sympy.Mul.make_args(term)
        moving, fixed = sympy.sift(factors, lambda x: bool(names_in(x) & set(network.species)), binary=True)
        total += sympy.Mul(*fixed) * (symbol(f"E[{expression_text(sympy.Mul(*moving))}]") if moving else 1)
    return total
