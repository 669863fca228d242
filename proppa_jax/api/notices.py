"""Notices that several calls share."""

import numpy as np

from proppa_jax.errors import notify
from proppa_jax.network.network import Network


def tell_if_outside(network: Network, times: np.ndarray, amounts: np.ndarray) -> None:
    """Of the first amount below zero or past a bound. The last axes of `amounts` are (time, species)."""
    largest = np.abs(np.nan_to_num(amounts)).max(initial=0)
    rounding, (lower, upper) = 1e-6 * min(largest, 1) + 1e-12 * largest, network.limits
    if network.deterministic:  # where only a stated bound is a limit
        lower = np.where([name in network.bounds for name in network.species], lower, -np.inf)
    outside = (amounts < lower * (1 - 1e-6) - rounding) | (amounts > upper * (1 + 1e-6) + rounding)
    for index in np.argwhere(outside)[:1]:
        name = network.species[index[-1]]
        notify(
            f"The mean of {name} is {amounts[tuple(index)]:.3g} at time {times[index[-2]]:g}. Either "
            f"{'an event takes it there, or ' if network.events else ''}a law stays "
            f"positive {'at a bound' if name in network.bounds else 'without its reactant'}, which nothing "
            "stops in these equations, or the approximation does not hold here."
        )
