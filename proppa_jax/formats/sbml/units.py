"""Whether a model's amounts are counts of molecules."""

from typing import Any

import libsbml

from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.sbml.symbols import Symbols

# Every reason that `molecules_per_unit` removes starts so.
NOT_COUNTS = "its amounts "

_ITEMS, _UNSTATED = "item", ""
_PREFIXES = {0: "", -3: "milli", -6: "micro", -9: "nano", -12: "pico", -15: "femto"}
_WAY_FORWARD = (
    "Use the method 'ode', or give molecules_per_unit when you load, import or convert the SBML file"
)


def why_not_counts(symbols: Symbols, is_scaled: bool) -> str | None:
    units = _stated_units(symbols)
    if is_scaled:
        if len(units) > 1:
            mixture = " and ".join(f"{owner} is in {unit}" for unit, owner in units.items())
            raise ProppaError(f"molecules_per_unit needs one unit of substance, but {mixture}. Use one.")
        return None
    if others := [unit for unit in units if unit != _ITEMS]:
        return f"{NOT_COUNTS}are not counts, since {units[others[0]]} is in {others[0]}. {_WAY_FORWARD}."
    if units and all(_species_unit(symbols, key) for key in _stored(symbols)):
        return None
    for key in _stored(symbols):
        if not _species_unit(symbols, key) and (doubt := _doubt(symbols, key)):
            return (
                f"{NOT_COUNTS}may not be counts: the file states no unit of substance, and '{key}' {doubt}. "
                f"{_WAY_FORWARD} (1 if they are counts)."
            )
    return None


def tell_of_assumption(symbols: Symbols, path: object) -> None:
    if not all(_species_unit(symbols, key) for key in _stored(symbols)):
        notify(
            f"{path} states no unit of substance. Its species are whole amounts, so jump methods read them "
            "as counts. Give molecules_per_unit to say otherwise, or as 1 to confirm it."
        )


def _stored(symbols: Symbols) -> list[str]:
    return [key for key in symbols.species if key not in symbols.rules]


def _doubt(symbols: Symbols, key: str) -> str | None:
    """A stochastic model that forgets its unit still has whole amounts, which Level 2 laws read as such."""
    species, amount = symbols.species[key], symbols.value(symbols.initial[symbols.name[key]])
    given_as_amount = species.isSetInitialAmount() and symbols.model.getLevel() > 2
    if species.isSetInitialConcentration() or not (species.getHasOnlySubstanceUnits() or given_as_amount):
        return "is a concentration"
    is_whole = abs(amount - round(amount)) <= 1e-9 * amount
    return None if is_whole else f"starts at {amount:g}"


def _stated_units(symbols: Symbols) -> dict[str, str]:
    """Each unit of substance that the file states, with the first thing that has it."""
    model, units = symbols.model, dict[str, str]()
    for key in _stored(symbols):
        units.setdefault(_species_unit(symbols, key), f"'{key}'")
    converts = (part.isSetConversionFactor() for part in (model, *symbols.species.values()))
    if symbols.reactions and not any(converts):
        units.setdefault(_unit(model, model.getExtentUnits()), "the extent of its reactions")
    return {unit: owner for unit, owner in units.items() if unit != _UNSTATED}


def _species_unit(symbols: Symbols, key: str) -> str:
    return _unit(symbols.model, symbols.species[key].getSubstanceUnits() or symbols.model.getSubstanceUnits())


def _unit(model: Any, identifier: str) -> str:
    if model.getLevel() == 2:
        identifier = identifier or "substance"
    if (definition := model.getUnitDefinition(identifier)) is None:
        return _UNSTATED if identifier in ("substance", "dimensionless") else identifier
    parts = []
    for unit in definition.getListOfUnits():
        kind, scale, power = (
            libsbml.UnitKind_toString(unit.getKind()),
            unit.getScale(),
            unit.getExponentAsDouble(),
        )
        multiple = unit.getMultiplier() * (1 if scale in _PREFIXES else float(f"1e{scale}"))
        name = f"{multiple:g} " * (multiple != 1) + _PREFIXES.get(scale, "") + kind
        parts += [name + f"^{power:g}" * (power != 1)] if name != "dimensionless" else []
    return " ".join(parts)
