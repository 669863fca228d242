"""The rule that a noise-free row at time 0 replaces a series' fixed initial counts.

The row shows the counts after the events at time 0. The starts are those before, so every method applies the
events as it would to the model's own.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from proppa_jax.errors import ProppaError, notify
from proppa_jax.network.conservation import conservation_laws
from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in, variable_name
from proppa_jax.network.network import Network
from proppa_jax.network.timeline import changes


def fixed_counts(network: Network, constants: Mapping[str, np.ndarray], n_series: int) -> np.ndarray:
    """The model's own initial counts, with axes (series, species), and NaN for the uncertain ones."""
    numbers = network.resolve(constants, np)
    counts = np.full((n_series, len(network.species)), np.nan)
    for position, name in enumerate(network.species):
        initial = network.initial[name]
        if isinstance(initial, Expr) and names_in(initial) <= numbers.keys():
            counts[:, position] = evaluate(initial, numbers, np)
    return counts


def before_events(
    network: Network,
    constants: Mapping[str, np.ndarray],
    seen: np.ndarray,
    fixed: np.ndarray,
    place: Callable[[int], str],
) -> np.ndarray:
    """The counts that the events at time 0 turn into those `seen`; NaN where their effect is uncertain."""
    if not network.events or np.isnan(seen).all():
        return seen
    numbers, counts = network.resolve({**dict.fromkeys(network.priors, np.nan), **constants}, np), fixed
    # An event may add one species to another, so a correction can take a round for each.
    for _ in range(len(network.species) + 1):
        after = _after_events(network, numbers, counts)
        shortfall = np.nan_to_num(seen - after)
        counts = counts + shortfall
        if not shortfall.any():
            break
    is_touched = _differs(after, counts - shortfall)
    unreachable = (_differs(seen, after) | (counts < 0)) & is_touched & ~_differs(seen, np.round(seen))
    for series, species in np.argwhere(unreachable)[:1]:
        raise ProppaError(
            f"{place(series)}: the row at time 0 has {network.species[species]} = "
            f"{seen[series, species]:.12g}, but it shows the counts after the events at time 0, which give "
            f"{_after_events(network, numbers, fixed)[series, species]:.12g}. "
            "Change the events or the initial counts, or leave the cell empty."
        )
    return np.where(np.isnan(after) & ~np.isnan(fixed), np.nan, np.where(is_touched, counts + 0 * seen, seen))


def _after_events(network: Network, numbers: Mapping[str, np.ndarray], counts: np.ndarray) -> np.ndarray:
    values = {**numbers, **dict(zip(network.species, counts.T, strict=True)), TIME: 0.0}
    values |= {variable_name(name): numbers[name] for name in network.variables}
    is_eventful = np.zeros(len(counts), bool)
    with np.errstate(all="ignore"):
        for event in sorted(network.events, key=lambda event: event.time is None):
            if event.time is None:  # whether it fires is left to the simulator
                fires = is_eventful | event.fires_initially
                assigned = dict.fromkeys(changes(network, event), np.nan)
            else:
                fires = np.equal(evaluate(event.time, numbers, np), 0)
                assigned = {name: evaluate(x, values, np) for name, x in changes(network, event).items()}
            for name, value in assigned.items():
                values[name] = np.where(
                    fires, np.round(value) if name in network.species else value, values[name]
                )
            is_eventful |= fires
    return np.column_stack([np.broadcast_to(values[name], len(counts)) for name in network.species])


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


def set_apart(network: Network, used: Mapping[Any, Any]) -> set[str]:
    """The species and constants of which some series' value in `used` differs from the model's own."""
    starts = dict(zip(network.species, fixed_counts(network, {}, 1)[0], strict=True))
    own = {**network.resolve({}, np), **starts}
    return {
        name
        for name, values in used.items()
        if name in own and (abs(values - own[name]) > 1e-9 * abs(values)).any()
    }
