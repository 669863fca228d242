"""The part of a model that bears on its data: without the events that surely come after the last row."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from proppa_jax.network.expressions import Expr, evaluate, names_in
from proppa_jax.network.intervals import may_hold
from proppa_jax.network.network import Event, Network, Random
from proppa_jax.network.observations import Observations


def history_of(network: Network, data: Observations, draws: Mapping[str, np.ndarray]) -> Network:
    """The network with the events that may fire by some series' last row, under some draw."""
    last = data.times[:, -1]
    with np.errstate(all="ignore"):
        by_draw = {name: np.reshape(values, (-1, 1)) for name, values in draws.items()}
        numbers = network.resolve({**by_draw, **data.constants}, np)

        def may_fire(event: Event) -> bool:
            if event.time is None:
                return may_hold(network.expanded(event.condition), numbers, last)
            return not np.all(evaluate(event.time, numbers, np) > last)

        return _with_events(network, tuple(map(may_fire, network.events)))


def sources_of(network: Network) -> set[str]:
    """Every name on which a path or its columns depend."""
    starts = network.initial.values()
    randoms = [*(x.noise for x in network.measures), *(x for x in starts if isinstance(x, Random))]
    read = names_in(
        *(reaction.law for reaction in network.reactions),
        *(start for start in starts if isinstance(start, Expr)),
        *(argument for random in randoms for argument in random.arguments),
        *(event.condition if event.time is None else event.time for event in network.events),
        *(value for event in network.events for value in event.assignments.values()),
    )
    return network.sources(*read, *network.columns)


@lru_cache(maxsize=16)
def _with_events(network: Network, kept: tuple[bool, ...]) -> Network:
    events = tuple(event for event, is_kept in zip(network.events, kept, strict=True) if is_kept)
    return network if all(kept) else replace(network, events=events)
