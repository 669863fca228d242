"""The rule that a noise-free row at time 0 replaces a series' fixed initial counts."""

from collections.abc import Callable, Mapping

import numpy as np

from proppa_jax.errors import ProppaError, notify
from proppa_jax.network.conservation import conservation_laws
from proppa_jax.network.expressions import Expr, evaluate, names_in
from proppa_jax.network.network import Network


def fixed_counts(network: Network, constants: Mapping[str, np.ndarray], n_series: int) -> np.ndarray:
    """The model's own initial counts, with axes (series, species), and NaN for the uncertain ones."""
    numbers = network.resolve(constants, np)
    counts = np.full((n_series, len(network.species)), np.nan)
    for position, name in enumerate(network.species):
        initial = network.initial[name]
        if isinstance(initial, Expr) and names_in(initial) <= numbers.keys():
            counts[:, position] = evaluate(initial, numbers, np)
    return counts


def choose_starts(
    network: Network, seen: np.ndarray, fixed: np.ndarray, place: Callable[[int], str]
) -> np.ndarray:
    """The counts `seen` exactly at time 0 that replace `fixed` ones, and NaN elsewhere.

    All three have axes (series, species). `place` says where a series' first row was written.
    """
    starts = np.where(np.isnan(fixed), np.nan, seen)
    whole = np.round(starts)

    def describe(flagged: np.ndarray) -> str:
        series, species = np.argwhere(flagged)[0]
        return (
            f"{place(series)}: the row at time 0 starts {network.species[species]} at "
            f"{starts[series, species]:.12g}, where the model has {fixed[series, species]:.12g}"
        )

    impossible = (whole < 0) | _differs(starts, whole)
    if impossible.any():
        raise ProppaError(
            f"{describe(impossible)}, but a count is a whole number, zero or more. "
            "If the column is noisy, give it a measure line in the model."
        )
    changed = _differs(whole, fixed)
    if not changed.any():
        return whole

    laws = conservation_laws(network)
    shifts = np.where(changed, whole - np.round(fixed), 0) @ laws.T
    broken = (shifts != 0) & np.isnan(seen).any(axis=1, keepdims=True)
    if broken.any():
        series, law = np.argwhere(broken)[0]
        culprits = changed & (laws[law] != 0) & (np.arange(len(seen)) == series)[:, None]
        absent = np.array(network.species)[np.isnan(seen[series])]
        raise ProppaError(
            f"{describe(culprits)}. That changes a conserved total of "
            f"{', '.join(np.array(network.species)[laws[law] != 0])}, and the row lacks {', '.join(absent)}. "
            "Give every species at time 0, or change the model's initial counts."
        )
    n_changed = changed.any(axis=1).sum()
    notify(f"{describe(changed)}. The data's counts replace the model's in {n_changed} series.")
    return whole


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """By more than rounding error; never where either is NaN."""
    return np.abs(first - second) > 1e-9 + 1e-14 * np.abs(second)
