"""What a checkpoint remembers of its job's inputs: a short text for each part, by the part's name.

Stored checkpoints hold these names and texts, so neither may change. A part that is absent or at its default
has no entry, which lets a later release add parts.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import sympy
from numpyro.distributions import Distribution

from proppa_jax.network.functions import Table
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

_DIGEST = "#"
_MOST_NAMED = 6


def of_model(network: Network) -> dict[str, str]:
    inputs = {table.label for table in network.inputs}
    parts = {
        "the list of species": network.amounts,
        "the list of reactions": [reaction.name for reaction in network.reactions],
        "the list of parameters": list(network.priors),
        **{f"the prior of {name}": prior for name, prior in network.priors.items()},
        **{f"the constant {name}": float(value) for name, value in network.constants.items()},
        **{f"the law of {each.name}": each.law for each in network.reactions},
        **{
            f"the stoichiometry of {each.name}": (each.reactants, each.products) for each in network.reactions
        },
        **{f"the initial amount of {name}": start for name, start in network.initial.items()},
        **{f"the range of {name}": bounds for name, bounds in network.bounds.items()},
        **{
            f"the {'input' if name in inputs else 'definition of'} {name}": value
            for name, value in network.definitions.items()
        },
        **{f"the measure of {', '.join(each.columns)}": each.noise for each in network.measures},
        **{
            f"event {place}": (each.assignments, each.time, each.condition, each.fires_initially)
            for place, each in enumerate(network.events, 1)
        },
        "obsNoise": network.obs_noise,
        "start(stationary)": network.stationary or None,
        "deterministic": bool(network.deterministic) or None,
    }
    return of_values(parts)


def of_data(data: Iterable[Observations], name: str = "the data") -> dict[str, str]:
    tables = [
        (each.columns, each.labels, each.n_rows, each.times, each.values, each.starts, each.constants)
        for each in data
    ]
    return {name: digest([tables, [each.snapshots for each in data]])}


def of_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Numbers and words stay legible, so that a refusal can quote them. None counts as absent."""
    return {
        name: _canonical(value) if np.isscalar(value) else digest(value)
        for name, value in values.items()
        if value is not None
    }


def digest(value: Any) -> str:
    return _DIGEST + hashlib.sha256(_canonical(value).encode()).hexdigest()[:24]


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Clauses that name what differs, or nothing."""

    def clause(name: str) -> str:
        old, new = before.get(name, "not set"), now.get(name, "not set")
        if not old.startswith(_DIGEST) and not new.startswith(_DIGEST):
            return f"{name} was {old}, and is now {new}"
        return f"{name} {'is new' if name not in before else 'has changed' if name in now else 'is gone'}"

    names = [name for name in {**now, **before} if before.get(name) != now.get(name)]
    others = [f"and {len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
    return "; ".join([*map(clause, names[:_MOST_NAMED]), *others])


def _canonical(value: Any) -> str:
    """The same in every process, and free of any library's way of printing or ordering."""
    match value:
        case None | bool() | np.bool_() | str():
            return str(value)
        case int() | np.integer():
            return str(int(value))
        case float() | np.floating() | sympy.Number():
            return str(int(number)) if (number := float(value)).is_integer() else repr(number)
        case Table():
            return _call("input", [value.times, value.levels, value.is_linear, *value.args])
        case sympy.Add() | sympy.Mul() | sympy.Min() | sympy.Max():
            return _call(type(value).__name__, sorted(map(_canonical, value.args)))
        case sympy.Basic():
            return _call(type(value).__name__, value.args) if value.args else str(value)
        case Distribution():
            return _of_distribution(value)
        case Mapping():
            return _call("map", sorted(_canonical(item) for item in value.items()))
        case list() | tuple():
            return _call("", value)
        case np.ndarray() | jax.Array():
            return _of_array(np.asarray(value))
    if dataclasses.is_dataclass(value):
        return _call("", [getattr(value, field.name) for field in dataclasses.fields(value)])
    return repr(value)


def _call(name: str, arguments: Iterable[Any]) -> str:
    return f"{name}({','.join(map(_canonical, arguments))})"


def _of_array(array: np.ndarray) -> str:
    if not array.ndim or array.dtype.kind not in "biuf":
        return _canonical(array.tolist())
    numbers = np.where(np.isnan(array), np.nan, array).astype("<f8")  # NaN has many spellings
    return f"{array.shape}{hashlib.sha256(numbers.tobytes()).hexdigest()}"


def _of_distribution(distribution: Distribution) -> str:
    return _call(type(distribution).__name__, jax.tree.leaves(distribution))
