"""A method's likelihood for all of a fit's data: time series, snapshots or both."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from proppa_jax.formats.starts import fixed_counts
from proppa_jax.likelihood.base import Params, Score
from proppa_jax.likelihood.exact import ExactLikelihood
from proppa_jax.likelihood.gaussian import GaussianLikelihood
from proppa_jax.likelihood.ode import OdeLikelihood
from proppa_jax.network.expressions import evaluate
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

LIKELIHOODS: dict[str, Any] = {
    "exact": ExactLikelihood,
    "lna": partial(GaussianLikelihood, closure="lna"),
    "normal": partial(GaussianLikelihood, closure="normal"),
    "ode": OdeLikelihood,
}


class JointLikelihood:
    """Its terms are independent: one for each series, or for each row of `ode` and of snapshots."""

    def __init__(self, method: str, data: Sequence[Observations], parts: Sequence[Any]) -> None:
        self.method, self.data, self.parts = method, data, parts
        self.failures: tuple[str, ...] = parts[0].failures
        self.is_one_path = method == "ode"
        self._terms, labels, times = [], [], []
        for kind in data:
            by_row = self.is_one_path or kind.snapshots
            terms = (
                np.nonzero(~np.isnan(kind.values).all(axis=2)) if by_row else (np.arange(len(kind.labels)),)
            )
            self._terms.append(terms)
            labels.append(np.array(kind.labels, str)[terms[0]])
            times.append(kind.times[terms] if by_row else kind.times[:, -1])
        # Each term's series, and the time of its last row.
        self.labels, self.times = np.concatenate(labels), np.concatenate(times)

    @property
    def is_truncated(self) -> bool:
        return self.method == "exact" and any(part.is_truncated for part in self.parts)

    def score(self, params: Params, strict: bool = True) -> Score:
        """The terms, and one failure code. Unless `strict`, too small a truncation gives a lower bound."""
        options = {"strict": strict} if self.method == "exact" else {}
        scores = [part.score(params, **options) for part in self.parts]
        terms = jnp.concatenate(
            [score.pointwise[kept] for score, kept in zip(scores, self._terms, strict=True)]
        )
        return Score(terms, jnp.concatenate([score.failure for score in scores]).max().astype(jnp.int32))

    def grown(self, points: Mapping[str, Any]) -> "JointLikelihood | None":
        """A likelihood whose truncations also serve these concrete points, or None if this one does."""
        larger = [part.grown(points) for part in self.parts] if self.method == "exact" else []
        if not any(larger):
            return None
        return JointLikelihood(
            self.method, self.data, [new or old for new, old in zip(larger, self.parts, strict=True)]
        )

    def serving(self, points: Mapping[str, Any]) -> "JointLikelihood":
        """`grown`, at no cost where the space is whole and the points set only uncertain parameters."""
        return (self.grown(points) if self.may_not_serve(points) else None) or self

    def may_not_serve(self, names: Collection[str]) -> bool:
        if self.method != "exact":
            return False
        return self.is_truncated or not self.parts[0].network.priors.keys() >= set(names)

    @cached_property
    def roomy(self) -> "JointLikelihood":
        """With wider truncations, for traced parameters."""
        if not self.is_truncated:
            return self
        return JointLikelihood(self.method, self.data, [part.roomy for part in self.parts])

    def effort(self, points: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Roughly in proportion to the cost of each point, where that differs by orders of magnitude."""
        return effort(self.parts[0].network, points) if self.method == "exact" else None

    def explain(self, params: Mapping[str, Any]) -> str | None:
        """Names a row that cannot happen, where the method can tell."""
        return next(
            filter(None, (part.explain(params) for part in self.parts if self.method == "exact")), None
        )


def effort(network: Network, points: Mapping[str, np.ndarray]) -> np.ndarray:
    """The total rate near the start, which the work of uniformisation follows."""
    network = network.held
    start = np.nan_to_num(fixed_counts(network, {}, 1)[0])
    with np.errstate(all="ignore"):
        numbers = network.resolve(points, np)
        rates = [
            np.abs(
                evaluate(
                    network.expanded(reaction.law),
                    {**numbers, **dict(zip(network.species, state, strict=True))},
                    np,
                )
            )
            for state in (start, start + 1)
            for reaction in network.reactions
        ]
    return sum(map(np.nan_to_num, rates), np.zeros(len(next(iter(points.values())))))
