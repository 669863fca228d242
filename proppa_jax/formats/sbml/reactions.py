"""SBML's reactions and rate rules, as reactions whose laws are whole rates of change."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy

from proppa_jax.errors import ProppaError
from proppa_jax.formats.sbml.mathml import literal
from proppa_jax.formats.sbml.splitting import NetLaw, has_difference
from proppa_jax.formats.sbml.symbols import Symbols, references
from proppa_jax.network.expressions import Expr
from proppa_jax.network.network import Reaction

_LARGEST_STOICHIOMETRY = 2**31 - 1


class Change(NamedTuple):
    species: str
    sign: int  # -1 for a reactant, and 1 for a product
    stoichiometry: Expr


@dataclass(frozen=True)
class Flow:
    """A reaction of the text. One that changes nothing has no `changes`."""

    origin: str  # the id of the reaction, or of what the rate rule drives
    name: str
    law: Expr
    changes: tuple[Change, ...]


@dataclass
class Flows:
    flows: list[Flow] = field(default_factory=list)
    # Why no jump process has these rate equations.
    obstacles: list[str] = field(default_factory=list)


def rate_equations(symbols: Symbols) -> Flows:
    found = Flows()
    for key in symbols.reactions:
        _add_reaction(found, symbols, key)
    for key, node in symbols.rates.items():
        where, compartment = f"The rate rule for '{key}'", symbols.compartment(key)
        if key not in symbols.state:
            raise ProppaError(f"{where} drives something that the model does not define.")
        if compartment and symbols.name[compartment] in symbols.varying:
            raise ProppaError(
                f"{where} is not supported, since it drives a concentration in '{compartment}', whose size "
                "changes. Write the rule for the amount."
            )
        law = symbols.expression(symbols.as_named(key, symbols.formula(node, where)), where)
        name = symbols.name[key]
        found.flows.append(
            Flow(key, symbols.taken.fresh(f"{name}_rate"), law, (Change(name, 1, sympy.S.One),))
        )
        found.obstacles.append(
            f"'{key}' follows a rate rule. Use the method 'ode', or write it as reactions."
        )
    return found


def _add_reaction(found: Flows, symbols: Symbols, key: str) -> None:
    def scaled(*weights: str) -> Expr:
        return symbols.expression(" * ".join([symbols.scale, *weights, rate]), f"The kinetic law of '{key}'")

    rate, name = symbols.law(key), symbols.name[key]
    entries = list(_changes(symbols, key))
    shared, regular, apart = entries[0][1] if entries else "1", [], []
    for change, factor in entries:
        if obstacle := _obstacle(symbols, change, factor, shared):
            found.obstacles.append(f"in the reaction '{key}', {obstacle}")
            own = symbols.taken.fresh(f"{name}_{change.species}")
            law = scaled(factor, symbols.text(change.stoichiometry))
            apart.append(Flow(key, own, law, (change._replace(stoichiometry=sympy.S.One),)))
        else:
            regular.append(change)
    found.flows += [Flow(key, name, scaled(shared), tuple(regular))] if regular or not apart else []
    found.flows += apart


def _changes(symbols: Symbols, key: str) -> Iterator[tuple[Change, str]]:
    """Each with the text of its conversion factor."""
    for reference, sign in references(symbols.reactions[key]):
        if (species := symbols.species.get(reference.getSpecies())) is None:
            raise ProppaError(
                f"The reaction '{key}' names '{reference.getSpecies()}', which is not a species."
            )
        if species.getBoundaryCondition():
            continue
        if species.getConstant() or species.getId() in (*symbols.rules, *symbols.rates):
            raise ProppaError(
                f"The reaction '{key}' changes '{species.getId()}', which is constant or follows a rule. "
                "Make it a boundary species."
            )
        where = f"The stoichiometry of '{species.getId()}' in '{key}'"
        stoichiometry = symbols.expression(_stoichiometry(symbols, reference, where), where)
        factor = species.getConversionFactor() or symbols.model.getConversionFactor()
        yield (
            Change(symbols.name[species.getId()], sign, stoichiometry),
            symbols.number(factor, f"The conversion factor of '{species.getId()}'") if factor else "1",
        )


def _stoichiometry(symbols: Symbols, reference: Any, where: str) -> str:
    if reference.isSetStoichiometryMath() and reference.getStoichiometryMath().isSetMath():
        return symbols.formula(reference.getStoichiometryMath().getMath(), where)
    if reference.getLevel() > 2 and reference.isSetId():
        return symbols.number(reference.getId(), where)
    if not abs(reference.getStoichiometry()) < float("inf"):
        raise ProppaError(f"{where} has no finite value. Give it one.")
    return literal(reference.getStoichiometry() / reference.getDenominator())


def _obstacle(symbols: Symbols, change: Change, factor: str, shared: str) -> str | None:
    count, of = symbols.value(change.stoichiometry), f"of '{change.species}'"
    if symbols.varies(change.stoichiometry):
        return f"the stoichiometry {of} changes along a path. Use the method 'ode', or fix it."
    if not 0 <= count <= _LARGEST_STOICHIOMETRY or abs(count - round(count)) > 1e-12 * count:
        return f"the stoichiometry {of} is {count:g}. Use the method 'ode', or make it a count."
    if factor != shared or symbols.values.get(factor, 1) < 0:
        return f"the conversion factor {of} is negative, or not that of the others. Use the method 'ode'."
    return None


def jump_process(equations: Flows, symbols: Symbols, trusts_flags: bool) -> Flows:
    """With each net rate split in two. With `trusts_flags`, an irreversible law is never a net rate."""
    found = Flows()
    for flow in equations.flows:
        is_one_way = trusts_flags and not symbols.reactions[flow.origin].getReversible()
        net = None if is_one_way else _net_law(flow, symbols)
        if net is None:
            found.flows.append(flow)
        elif halves := net.split():
            reverse = tuple(change._replace(sign=-change.sign) for change in flow.changes)
            for word, law, changes in zip(
                ("forward", "backward"), halves, (flow.changes, reverse), strict=True
            ):
                name = symbols.taken.fresh(f"{flow.name}_{word}")
                # With its rules written out, a half may be deeper than the parser allows.
                checked = symbols.expression(symbols.text(law), f"The {word} rate of '{flow.origin}'")
                found.flows.append(replace(flow, name=name, law=checked, changes=changes))
        else:
            found.obstacles.append(
                f"the law of '{flow.origin}' is a net rate that cannot be split into a forward and a "
                "backward one. Use the method 'ode', or write it as two irreversible reactions."
            )
    return replace(equations, obstacles=found.obstacles) if found.obstacles else found


def _net_law(flow: Flow, symbols: Symbols) -> NetLaw | None:
    law, reaction = symbols.expanded(flow.law), symbols.reactions[flow.origin]
    is_reversible = reaction.getReversible()
    if not is_reversible and not has_difference(law):
        return None
    sides: dict[int, dict[str, int]] = {-1: {}, 1: {}}
    for species, sign, stoichiometry in flow.changes:
        sides[sign][species] = sides[sign].get(species, 0) + round(symbols.value(stoichiometry))
    net = NetLaw(Reaction(flow.name, sides[-1], sides[1], law), symbols.initial, symbols.values)
    if is_reversible:
        return net if net.can_be_negative() else None
    # A boundary species does not change, but still shows which way a term of the law runs.
    left, right = (
        {symbols.name[entry.getSpecies()]: 1 for entry, sign in references(reaction) if sign == side}
        | sides[side]
        for side in (-1, 1)
    )
    written = NetLaw(Reaction(flow.name, left, right, law), symbols.initial, symbols.values)
    return net if written.runs_back() else None
