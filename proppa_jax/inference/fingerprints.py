"""What a checkpoint remembers of its job's inputs: a short text for each part, by the part's name.

Stored checkpoints hold these names and texts, so neither may change. A part that is absent or at its default
has no entry, which lets a later release add parts.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import sympy
from numpyro.distributions import Distribution

from proppa_jax.network import priors
from proppa_jax.network.functions import Table
from proppa_jax.network.network import Network, Random
from proppa_jax.network.observations import Observations

_DIGEST, _UNDER = "#", "@"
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


def of_data(data: Iterable[Observations], name: str = "the data set") -> dict[str, str]:
    fields = ("columns", "labels", "n_rows", "times", "values", "starts", "constants", "snapshots")
    return {name: digest([[getattr(part, field) for field in fields] for part in data])}


def of_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Numbers and words stay legible, so that a refusal can quote them. None counts as absent."""
    return {
        name: _canonical(value) if np.isscalar(value) else digest(value)
        for name, value in values.items()
        if value is not None
    }


def of_function(function: Callable[..., Any], *arguments: Any) -> str:
    """What a JAX function computes, with the variables that it reads. It holds within one version."""
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)  # afresh, past JAX's cache
    versions = [*map(version, ("jax", "numpyro", "proppa_jax")), jax.default_backend()]
    return f"{_of_jaxpr(traced)}{_UNDER}{' '.join(versions)}"


def incomparable(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The functions that were traced under other versions."""
    shared = (name for name in now if name in before and now[name].startswith(_DIGEST))
    return [name for name in shared if before[name].partition(_UNDER)[2] != now[name].partition(_UNDER)[2]]


def digest(value: Any) -> str:
    return _DIGEST + hashlib.sha256(_canonical(value).encode()).hexdigest()[:24]


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Clauses that name what differs, or nothing."""

    def clause(name: str) -> str:
        old, new = before.get(name, "not set"), now.get(name, "not set")
        if not old.startswith(_DIGEST) and not new.startswith(_DIGEST):
            return f"{name} was {old}, and is now {new}"
        return f"{name} {'is new' if name not in before else 'has changed' if name in now else 'is gone'}"

    skipped = incomparable(before, now)
    names = [name for name in {**now, **before} if before.get(name) != now.get(name) and name not in skipped]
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
        case jax.Array() if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return _canonical(jax.random.key_data(value))
        case Random():
            return _call(value.family, value.arguments)
    return (
        _of_array(np.asarray(value))
        if hasattr(value, "shape") and hasattr(value, "__array__")
        else repr(value)
    )


def _call(name: str, arguments: Iterable[Any]) -> str:
    return f"{name}({','.join(map(_canonical, arguments))})"


def _of_array(array: np.ndarray) -> str:
    if not array.ndim or array.dtype.kind not in "biuf":
        return _canonical(array.tolist())
    numbers = np.where(np.isnan(array), np.nan, array).astype("<f8")  # NaN has many spellings
    return f"{array.shape}{hashlib.sha256(numbers.tobytes()).hexdigest()}"


def _of_distribution(prior: Distribution) -> str:
    """As a model would write it, if it can. What NumPyro derives from the arguments may round otherwise."""
    base = priors.untruncated(prior)
    written = priors.family_and_arguments(base) or (type(base).__name__, jax.tree.leaves(base))
    return _call("prior", [*written, *(priors.bounds(prior) if base is not prior else ())])


def _of_jaxpr(closed: Any) -> str:
    """Each value is named for how it was computed, so unused statements and their order do not count."""
    jaxpr = getattr(closed, "jaxpr", closed)
    names = {var: f"input {place}" for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    names |= {
        var: digest(const) for var, const in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False)
    }

    def name(atom: Any) -> str:
        return _canonical(np.asarray(atom.val)) if hasattr(atom, "val") else names[atom]

    def setting(value: Any) -> Any:
        if hasattr(value, "eqns"):
            return _of_jaxpr(value)
        if isinstance(value, tuple | list):
            return list(map(setting, value))
        # Names and other objects differ from process to process.
        return value if isinstance(value, int | float | np.number | np.ndarray | np.dtype) else None

    for equation in jaxpr.eqns:
        settings = {key: setting(value) for key, value in equation.params.items()}
        step = digest([equation.primitive.name, settings, list(map(name, equation.invars))])
        names |= {var: f"{step} {place}" for place, var in enumerate(equation.outvars)}
    return digest(list(map(name, jaxpr.outvars)))
