"""Checks on the arguments that the public functions share."""

import secrets
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.api.model import Model
from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.executors.devices import agreed
from proppa_jax.network.network import Network


def network_of(model: Any) -> Network:
    if not isinstance(model, Model):
        raise ProppaError(
            f"Expected a model, found {type(model).__name__}. Make one with pj.load, pj.parse or pj.Model."
        )
    return model.network


def require_x64() -> None:
    if not jax.enable_x64.value:
        raise ProppaError(
            "This function computes in float64, and JAX is in 32-bit mode. Call numpyro.enable_x64() first."
        )


def choice(name: str, value: Any, built: Collection[str], planned: Collection[str] = ()) -> str:
    """One of the `built` names, in any case."""
    folded = str(value).casefold()
    if folded in built:
        return folded
    if folded in planned:
        raise ProppaError(f"The {name} '{value}' is not built yet. Choose from: {', '.join(built)}.")
    raise ProppaError(f"There is no {name} {value!r}. {suggestion(str(value), built)}")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Also accepts a float such as 1e6."""
    number = value.item() if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real) or not least <= number < 2**63 or number % 1:  # type: ignore[operator]
        raise ProppaError(f"{name} must be a whole number from {least} to 2**63 - 1; found {value!r}.")
    return int(number)  # type: ignore[call-overload]


def optional_whole_number(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, least)


def real_number(name: str, value: Any, least: float, most: float) -> float:
    number = numbers(name, value)
    if number.ndim or not least <= number <= most:
        raise ProppaError(f"{name} must be one number from {least:g} to {most:g}; found {value!r}.")
    return float(number)


def chosen_seed(seed: Any) -> int:
    """With no seed given, a fresh one, which the result records."""
    return agreed(secrets.randbits(48)) if seed is None else whole_number("seed", seed, least=0)


def numbers(name: str, values: Any) -> np.ndarray:
    try:
        if np.asarray(values).dtype.kind not in "biufO":
            raise TypeError
        return np.asarray(values, dtype=np.float64)
    except jax.errors.TracerArrayConversionError:
        raise ProppaError(
            f"{name} must be concrete here. Under jit or vmap, call the function that pj.simulator returns."
        ) from None
    except (TypeError, ValueError):
        raise ProppaError(f"{name} must be numeric; found {values!r}.") from None


def output_times(times: Any) -> np.ndarray:
    grid = np.atleast_1d(numbers("times", times))
    if grid.ndim != 1 or not grid.size:
        raise ProppaError(f"times must be a list of one or more numbers; found shape {grid.shape}.")
    for index in np.flatnonzero(~np.isfinite(grid) | (grid < 0))[:1]:
        raise ProppaError(
            f"times[{index}] is {grid[index]}, but a time is finite and the process starts at 0."
        )
    for index in np.flatnonzero(np.diff(grid) < 0)[:1]:
        raise ProppaError(
            f"times must not decrease, but times[{index}] is {grid[index]:g}, then {grid[index + 1]:g}."
        )
    return grid


def known_params(network: Network, params: Any) -> dict[str, Any]:
    """Checks the names only, so the values may be traced."""
    if params is None:
        return {}
    if not hasattr(params, "items"):
        raise ProppaError(f"params maps names to values, as in {{'k': 0.5}}; found {type(params).__name__}.")
    given = dict(params.items())
    for name in given:
        if name in network.species:
            raise ProppaError(
                f"'{name}' is a species, and params sets named numbers. "
                f"To vary its start, give the count a name in the model, as in {name}[{name}0]."
            )
        if name in network.dynamic:
            raise ProppaError(f"'{name}' changes along a path, so params cannot set it.")
        if name not in network.numbers:
            raise ProppaError(f"The model has no number {name!r}. {suggestion(str(name), network.numbers)}")
        if name in network.structural:
            raise ProppaError(
                f"params cannot set '{name}', because it fixes {network.structural[name]}. "
                f"Use model.extend('{name} = ...;')."
            )
    return given


def params_per_path(network: Network, params: Any, n_paths: Any) -> tuple[Mapping[str, np.ndarray], int]:
    """Scalars and arrays of one length, and the number of paths."""
    values = {
        name: numbers(f"params['{name}']", value) for name, value in known_params(network, params).items()
    }
    lengths = {} if n_paths is None else {"n_paths": whole_number("n_paths", n_paths)}
    for name, value in values.items():
        if value.ndim > 1 or not value.size:
            raise ProppaError(
                f"params['{name}'] must be a number or one for each path; found shape {value.shape}."
            )
        if not np.isfinite(value).all():
            raise ProppaError(f"params['{name}'] must be finite; found {value[~np.isfinite(value)][0]}.")
        if value.ndim:
            lengths[name] = len(value)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name}: {length}" for name, length in lengths.items())
        raise ProppaError(
            f"Arrays in params give a value for each path, so these lengths must agree: {found}."
        )
    return values, next(iter(lengths.values()), 1)


def complete_params(network: Network, params: Any) -> dict[str, jax.Array]:
    """A value, which may be traced, for every uncertain parameter."""
    given = known_params(network, params)
    if missing := [name for name in network.priors if name not in given]:
        raise ProppaError(
            f"params needs a value for each uncertain parameter, and lacks {', '.join(missing)}."
        )
    return as_arrays(given)


def scalar_params(network: Network, params: Any) -> dict[str, jax.Array]:
    return one_each(complete_params(network, params))


def as_arrays(params: Mapping[str, Any]) -> dict[str, jax.Array]:
    arrays: dict[str, Any] = {}
    for name, value in params.items():
        try:
            arrays[name] = np.float64(value) if isinstance(value, Real) else jnp.asarray(value, jnp.float64)
        except (TypeError, ValueError):
            raise ProppaError(f"params['{name}'] must be numeric; found {value!r}.") from None
    return arrays


def one_each(params: dict[str, jax.Array]) -> dict[str, jax.Array]:
    for name, value in params.items():
        if value.ndim:
            raise ProppaError(f"This function takes one value for '{name}'. For many, use jax.vmap.")
    return params


def known_options(method: str, options: Collection[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise ProppaError(f"The method {method} has no option '{name}'. {suggestion(name, known)}")


def inferable(model: Any) -> Network:
    network = network_of(model)
    if not network.priors:
        raise ProppaError(
            "The model has nothing to infer. Give a parameter a prior, as in k = Uniform(0, 1);"
        )
    return network


def chain_count(n_chains: Any, n_samples: int, usual: int) -> int:
    """By default the largest number, up to the usual one, that shares the draws equally."""
    if n_chains is None:
        return max(n for n in range(1, usual + 1) if n_samples % n == 0)
    if n_samples % whole_number("n_chains", n_chains):
        raise ProppaError(f"{n_chains} chains cannot share {n_samples} draws equally.")
    return int(n_chains)
