"""Priors cut where an uncertain event time crosses a row, if the posterior has no mass beyond.

The likelihood jumps there, and a trajectory that meets the jump is lost. As the end of a prior's support, the
same point lies infinitely far away.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from proppa_jax.inference.density import Density, Evaluation
from proppa_jax.inference.modes import Mode, descend
from proppa_jax.network import priors
from proppa_jax.network.expressions import evaluate, names_in
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

# A span between rows whose best point is this much less dense, in logs, holds a negligible share of the mass.
_NEGLIGIBLE = 18.0
_MOST_SPANS = 16


def confined(network: Network, density: Density, modes: Sequence[Mode]) -> Network:
    """The network with such priors, or itself."""
    narrowed = {}
    for name, prior in network.priors.items():
        low, high = priors.bounds(prior)
        jumps = _jumps(network, name, density.likelihood.data)
        edges = np.array([low, *jumps[(jumps > low) & (jumps < high)], high])
        if len(edges) > 2 and priors.can_truncate(prior):
            ends = _occupied(density, modes, density.space.names.index(name), edges)
            if ends != (low, high):
                narrowed[name] = priors.truncated(prior, *ends)
    return replace(network, priors={**network.priors, **narrowed}) if narrowed else network


def _jumps(network: Network, name: str, data: Sequence[Observations]) -> np.ndarray:
    """The values of a parameter at which an event that the rows can see falls on one of them."""
    arguments = (argument for measure in network.measures for argument in measure.noise.arguments)
    visible = network.sources(*network.species, *network.columns, *names_in(*arguments))
    found = [np.zeros(0)]
    for event in network.events:
        if event.time is None or not visible & event.assignments.keys():
            continue
        for kind in data if network.sources(*names_in(event.time)) & network.priors.keys() == {name} else ():
            with np.errstate(all="ignore"):
                numbers = network.resolve({name: np.array([[1.0], [2.0], [3.0]]), **kind.constants}, np)
                first, second, third = evaluate(event.time, numbers, np) + np.zeros((3, len(kind.labels)))
                slope = second - first
                if np.allclose(third - second, slope, atol=0) and slope.all():
                    found.append((1 + (kind.times - first[:, None]) / slope[:, None]).ravel())
    return np.unique(np.concatenate(found))


def _occupied(density: Density, modes: Sequence[Mode], axis: int, edges: np.ndarray) -> tuple[float, float]:
    """The outer edges of the spans that hold mass, looking outwards from each mode."""
    best: dict[int, tuple[float, np.ndarray]] = {}
    waiting = [
        (int(np.searchsorted(edges[1:-1], point[axis])), mode.position)
        for mode, point in zip(modes, density.points([mode.position for mode in modes]), strict=True)
    ]

    def matters(span: int) -> bool:
        return best[span][0] < min(modes[0].energy, *(energy for energy, _ in best.values())) + _NEGLIGIBLE

    seeds = {span for span, _ in waiting}
    while waiting:
        span, position = waiting.pop(0)
        if span in best or not 0 <= span < len(edges) - 1:
            continue
        if len(best) == _MOST_SPANS:
            return edges[0], edges[-1]
        best[span] = _best_within(density, position, axis, *edges[span : span + 2])
        if matters(span) or span in seeds:
            waiting += [(span + side, best[span][1]) for side in (-1, 1)]
    kept = set(filter(matters, best)) or seeds
    return edges[min(kept)], edges[max(kept) + 1]


def _best_within(
    density: Density, start: np.ndarray, axis: int, low: float, high: float
) -> tuple[float, np.ndarray]:
    """A descent stalls against a jump, so it is first tried with the parameter held at a few places."""
    [point], is_free = density.points([start]), np.arange(density.size) != axis
    reach = 1e-2 * abs(low if np.isfinite(low) else high) or 1.0
    near = (high - reach if low == -np.inf else low, low + reach if high == np.inf else high)

    def held(position: np.ndarray) -> Evaluation:
        here = density(position)
        return here._replace(gradient=here.gradient * is_free)

    def fenced(position: np.ndarray) -> Evaluation:
        here = density(position)
        return here if low < density.points([position])[0, axis] < high else here._replace(energy=np.inf)

    ends = []
    for share in (1e-3, 0.5, 1 - 1e-3):
        moved = np.where(is_free, point, near[0] + share * (near[1] - near[0]))
        ends.append(descend(held, np.where(is_free, start, density.space.position(jnp.asarray(moved)))))
    position, energy = descend(fenced, min(ends, key=lambda end: end[1])[0])
    return energy, position
