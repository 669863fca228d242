"""The families of distributions that a model can name, and their truncation."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.truncated import (
    LeftTruncatedDistribution,
    RightTruncatedDistribution,
    TwoSidedTruncatedDistribution,
)

from proppa_jax.errors import ProppaError
from proppa_jax.network.truncated import Truncated, mass_between

Domain = tuple[str, Callable[[float], bool]]

_REAL: Domain = ("finite", math.isfinite)
_POSITIVE: Domain = ("positive", lambda value: 0 < value < math.inf)
_NON_NEGATIVE: Domain = ("0 or more", lambda value: 0 <= value < math.inf)
_WHOLE: Domain = ("a whole number, 0 or more", lambda value: value >= 0 and value.is_integer())
_PROBABILITY: Domain = ("between 0 and 1", lambda value: 0 <= value <= 1)
_ABOVE_ONE: Domain = ("above 1", lambda value: 1 < value < math.inf)

_TRUNCATED_TYPES = (
    Truncated,
    LeftTruncatedDistribution,
    RightTruncatedDistribution,
    TwoSidedTruncatedDistribution,
)
# With less mass than this, NumPyro's truncated normal loses digits to cancellation in 32-bit mode.
_FAR_TAIL = 1e-2


@dataclass(frozen=True)
class Family:
    name: str
    arguments: Mapping[str, Domain]

    def check(self, values: Sequence[float | None]) -> None:
        """Refuse impossible arguments. None stands for one that is not known yet."""
        signature = f"{self.name}({', '.join(self.arguments)})"
        if len(values) != len(self.arguments):
            wanted = "one argument" if len(self.arguments) == 1 else "two arguments"
            raise ProppaError(f"{signature} takes {wanted}, not {len(values)}.")
        known = {name: value for name, value in zip(self.arguments, values, strict=True) if value is not None}
        for name, value in known.items():
            wanted, holds = self.arguments[name]
            if not holds(value):
                raise ProppaError(f"In {signature}, {name} must be {wanted}, not {value:g}.")
        if known.get("low", -math.inf) >= known.get("high", math.inf):
            raise ProppaError(
                f"In {signature}, low must be below high, not {known['low']:g} and {known['high']:g}."
            )


@dataclass(frozen=True)
class _NumPyroFamily(Family):
    numpyro_class: type[Distribution]
    # Where an instance keeps each argument.
    attributes: tuple[str, ...]


_FAMILIES = (
    _NumPyroFamily("Uniform", {"low": _REAL, "high": _REAL}, dist.Uniform, ("low", "high")),
    _NumPyroFamily("LogUniform", {"low": _POSITIVE, "high": _POSITIVE}, dist.LogUniform, ("low", "high")),
    _NumPyroFamily("Gaussian", {"mean": _REAL, "sd": _POSITIVE}, dist.Normal, ("loc", "scale")),
    _NumPyroFamily("LogNormal", {"log-mean": _REAL, "sd": _POSITIVE}, dist.LogNormal, ("loc", "scale")),
    _NumPyroFamily("HalfNormal", {"sd": _POSITIVE}, dist.HalfNormal, ("scale",)),
    _NumPyroFamily("Gamma", {"shape": _POSITIVE, "rate": _POSITIVE}, dist.Gamma, ("concentration", "rate")),
    _NumPyroFamily("Exponential", {"rate": _POSITIVE}, dist.Exponential, ("rate",)),
    _NumPyroFamily("Beta", {"a": _POSITIVE, "b": _POSITIVE}, dist.Beta, ("concentration1", "concentration0")),
    _NumPyroFamily("Poisson", {"mean": _NON_NEGATIVE}, dist.Poisson, ("rate",)),
    _NumPyroFamily(
        "Binomial", {"n": _WHOLE, "p": _PROBABILITY}, dist.BinomialProbs, ("total_count", "probs")
    ),
    _NumPyroFamily(
        "NegativeBinomial",
        {"mean": _POSITIVE, "k": _POSITIVE},
        dist.NegativeBinomial2,
        ("mean", "concentration"),
    ),
)
FAMILIES = {family.name: family for family in _FAMILIES}
FAMILIES["Normal"] = FAMILIES["Gaussian"]
NOISES: dict[str, Family] = {
    name: FAMILIES[name]
    for name in ("Gaussian", "Normal", "LogNormal", "Poisson", "Binomial", "NegativeBinomial")
}
NOISES["Distance"] = Family("Distance", {"base": _ABOVE_ONE})


def distribution(family: str, *arguments: Any) -> Distribution:
    """The NumPyro distribution that a model writes as `family(*arguments)`. Arguments may be traced."""
    entry = FAMILIES[family]
    return entry.numpyro_class(**dict(zip(entry.attributes, arguments, strict=True)))


def exact_distribution(family: str, *arguments: float) -> Distribution:
    """As `distribution`, holding float64 numbers on the host, so it serves 32- and 64-bit mode alike."""
    with _on_host():
        if family == "Binomial":
            return distribution(family, int(arguments[0]), arguments[1])
        return _with_host_leaves(distribution(family, *arguments))


def family_and_arguments(prior: Distribution) -> tuple[str, tuple[float, ...]] | None:
    """How a model writes this distribution, if it can."""
    for family in _FAMILIES:
        if type(prior) is family.numpyro_class:
            with _on_host():
                return family.name, tuple(float(getattr(prior, name)) for name in family.attributes)
    return None


def adopted(prior: Distribution) -> Distribution:
    """A user's prior, checked, and rebuilt if NumPyro rounded what it derives from the arguments."""
    if prior.shape():
        raise ProppaError(f"This distribution has shape {prior.shape()}. Give each name a scalar one.")
    try:
        written = family_and_arguments(prior)
    except jax.errors.ConcretizationTypeError:
        raise ProppaError("This distribution has traced arguments. Sample it, and pass params.") from None
    if written is None:
        return prior
    family, arguments = written
    FAMILIES[family].check(arguments)
    derived_by_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(prior))
    return exact_distribution(family, *arguments) if derived_by_jax else prior


def bounds(prior: Distribution) -> tuple[float, float]:
    """The ends of the support."""
    support = prior.support
    return float(getattr(support, "lower_bound", -math.inf)), float(getattr(support, "upper_bound", math.inf))


def untruncated(prior: Distribution) -> Distribution:
    return prior.base_dist if isinstance(prior, _TRUNCATED_TYPES) else prior


def can_truncate(prior: Distribution) -> bool:
    base = untruncated(prior)
    if isinstance(base, LeftTruncatedDistribution.supported_types):
        return True
    return family_and_arguments(base) is not None and not base.is_discrete


def truncated(prior: Distribution, low: float, high: float) -> Distribution:
    """The prior, given that it lies in [low, high]."""
    if not can_truncate(prior):
        raise ProppaError("Only a continuous distribution can be truncated. Remove the interval.")
    if not low < high:
        raise ProppaError(f"The interval [{low:g}, {high:g}] is empty. Put its lower end first.")
    nothing_left = ProppaError(f"The distribution has no mass in [{low:g}, {high:g}]. Widen the interval.")
    support = bounds(prior)
    low, high = max(low, support[0]), min(high, support[1])
    if not low < high:
        raise nothing_left
    if (low, high) == support:
        return prior
    base = untruncated(prior)
    written = family_and_arguments(base)
    if written is None:
        return _numpyro_truncated(base, low, high)
    family, arguments = written
    if family in ("Uniform", "LogUniform"):
        return exact_distribution(family, low, high)
    reference = _scipy_twin(family, *arguments)
    mass = mass_between(reference, low, high)
    if not mass > 1e-290:
        raise nothing_left
    if family == "Gaussian" and mass > _FAR_TAIL:
        return _numpyro_truncated(base, low, high)
    return Truncated(base, low, high, reference)


def _numpyro_truncated(base: Distribution, low: float, high: float) -> Distribution:
    ends = {name: end for name, end in (("low", low), ("high", high)) if math.isfinite(end)}
    with _on_host():
        return _with_host_leaves(dist.TruncatedDistribution(base, **ends))


def _scipy_twin(family: str, first: float, second: float = math.nan) -> Any:
    # Most models truncate nothing, and need not wait for this import.
    from scipy import stats

    match family:
        case "Gaussian":
            return stats.norm(first, second)
        case "LogNormal":
            return stats.lognorm(second, scale=np.exp(first))
        case "HalfNormal":
            return stats.halfnorm(scale=first)
        case "Gamma":
            return stats.gamma(first, scale=1 / second)
        case "Exponential":
            return stats.expon(scale=1 / first)
    return stats.beta(first, second)


@contextlib.contextmanager
def _on_host() -> Iterator[None]:
    with jax.enable_x64(), jax.ensure_compile_time_eval():
        yield


def _with_host_leaves(prior: Distribution) -> Distribution:
    return jax.tree.map(lambda leaf: np.asarray(leaf) if np.ndim(leaf) else np.asarray(leaf).item(), prior)
