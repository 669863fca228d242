"""Moment equations for people to read."""

from collections.abc import Iterator, Mapping, Sequence

import sympy

from proppa_jax.approximation.calculus import unguarded
from proppa_jax.approximation.system import system_for
from proppa_jax.network.expressions import Expr, as_written, names_in, substituted, symbol
from proppa_jax.network.network import Event, Network
from proppa_jax.network.printing import event_text, expression_text
from proppa_jax.network.timeline import carried_variables


class Equations(Mapping[str, Expr]):
    """For each moment, such as `E[X]` or `Cov[X, Y]`, its time derivative as a SymPy expression.

    They hold between the `events`. A number that events change stands for its present value.
    """

    def __init__(self, derivatives: Mapping[str, Expr], events: Sequence[Event]) -> None:
        self._derivatives, self.events = dict(derivatives), tuple(map(event_text, events))

    def __getitem__(self, moment: str) -> Expr:
        return self._derivatives[moment]

    def __iter__(self) -> Iterator[str]:
        return iter(self._derivatives)

    def __len__(self) -> int:
        return len(self._derivatives)

    def __repr__(self) -> str:
        lines = (f"d{moment}/dt = {expression_text(slope)}" for moment, slope in self.items())
        return "\n".join([*lines, *self.events])


def closed_equations(network: Network, closure: str) -> Equations:
    """The ones that are solved, in means and covariances."""
    system = system_for(network, closure)
    means = {name: symbol(f"E[{name}]") for name in system.names}
    with as_written():
        pairs = zip(system.symbols[: system.n_moments], system.equations(), strict=False)
        return Equations(
            {means.get(x.name, x).name: substituted(unguarded(slope), means) for x, slope in pairs},
            network.events,
        )


def open_equations(network: Network) -> Equations:
    """The exact equations of the first two raw moments, which read higher ones unless the laws are linear."""
    system = system_for(network, "lna")
    species = list(map(symbol, system.names))
    laws = [network.expanded(reaction.law) for reaction in network.reactions]
    rows, columns = system.triangle
    derivatives = {}
    for moment in (*species, *(species[i] * species[j] for i, j in zip(rows, columns, strict=True))):
        total = sympy.S.Zero
        for law, changes in zip(laws, system.changes.tolist(), strict=True):
            after = moment.xreplace({x: x + change for x, change in zip(species, changes, strict=True)})
            total += sympy.expand(after - moment) * law
        derivatives[_expected(moment, network).name] = _expected(total, network)
    return Equations(derivatives, network.events)


def _expected(expression: Expr, network: Network) -> Expr:
    total, random = sympy.S.Zero, {*network.species, *carried_variables(network)}
    for term in sympy.Add.make_args(sympy.expand(expression, power_base=False, power_exp=False, log=False)):
        factors = sympy.Mul.make_args(term)
        moving, fixed = sympy.sift(factors, lambda x: bool(names_in(x) & random), binary=True)
        total += sympy.Mul(*fixed) * (symbol(f"E[{expression_text(sympy.Mul(*moving))}]") if moving else 1)
    return total
