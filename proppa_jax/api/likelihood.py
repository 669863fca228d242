"""The likelihood of data, as a pure function of the parameters."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.data import observations_of
from proppa_jax.api.model import Model
from proppa_jax.api.moments import require_method
from proppa_jax.errors import notify
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.exact_filter import Failure
from proppa_jax.likelihood.joint import LIKELIHOODS, JointLikelihood
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

ALIASES = {"direct": "exact", "fluid": "ode"}
OPTIONS = ("rtol", "max_steps", "tolerance", "max_states", "around")
_PLANNED = ("particle", "roulette")


def log_likelihood(model: Model, data: Any = None, *, method: str = "lna", **options: Any) -> "LogLikelihood":
    """A pure function `score(params)`, which works under `jit`, `vmap`, `grad` and `jacfwd`.

    It needs JAX's 64-bit mode. Where a solve fails or the data are impossible, it is -inf.

    Args:
        data: As for `infer`. By default, the model's own.
        method: "ode", "lna", "normal" or "exact".
        options: `rtol` and `max_steps` for the solver. For "exact", `tolerance`, `max_states`, and `around`:
            parameter values, or arrays of them, that a truncated state space must serve.
    """
    network = arguments.network_of(model)
    return LogLikelihood(network, likelihood_for(network, observations_of(model, data), method, options))


class LogLikelihood:
    def __init__(self, network: Network, likelihood: JointLikelihood) -> None:
        self._network, self._likelihood = network, likelihood

    def __call__(self, params: Mapping[str, Any] | None = None) -> jax.Array:
        """`params` needs every uncertain parameter, and may set any other named number."""
        return self._evaluate(params)[0]

    def pointwise(self, params: Mapping[str, Any] | None = None) -> jax.Array:
        """The independent terms: one for each series, or for each row of "ode" and of snapshots."""
        return self._evaluate(params)[1].pointwise

    def explain(self, params: Mapping[str, Any] | None = None) -> str | None:
        """Why the score is -inf at these concrete parameters, or None if it is not."""
        total, score = self._evaluate(params)
        if np.isfinite(total):
            return None
        given = arguments.scalar_params(self._network, params)
        return (
            self._likelihood.explain(given)
            or f"The evaluation {self._likelihood.failures[score.failure - 1]}."
        )

    def _evaluate(self, params: Any) -> tuple[jax.Array, Any]:
        arguments.require_x64()
        given = arguments.scalar_params(self._network, params)
        if is_concrete(given):
            self._likelihood = self._likelihood.serving(given)
            return _scorer(self._likelihood)(given)
        result = _scorer(self._likelihood.roomy)(given)
        if self._likelihood.may_not_serve(given):
            warn_if_unserved(result[1].failure, given)
        return result


@lru_cache(maxsize=16)
def _scorer(likelihood: JointLikelihood) -> Callable[..., Any]:
    def evaluate(params: Mapping[str, jax.Array]) -> tuple[jax.Array, Any]:
        score = likelihood.score(params)
        return score.pointwise.sum(), score

    return jax.jit(in_both_modes(evaluate))


def likelihood_for(
    network: Network, data: tuple[Observations, ...], method: Any, options: Mapping[str, Any], **own: Any
) -> JointLikelihood:
    """`options` are the user's, and are checked. Equal requests share their compiled code."""
    method = arguments.choice(
        "likelihood", ALIASES.get(str(method).casefold(), method), LIKELIHOODS, _PLANNED
    )
    require_method(network, method, max(kind.times.max() for kind in data))
    checked = checked_options(network, method, options)
    return _built(network, data, method, tuple(sorted({**checked, **own}.items())))


def checked_options(network: Network, method: str, options: Mapping[str, Any]) -> dict[str, Any]:
    accepted = inspect.signature(LIKELIHOODS[method]).parameters
    arguments.known_options(method, options, [name for name in OPTIONS if name in accepted])
    return {name: _checked_option(network, name, value) for name, value in options.items()}


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def warn_if_unserved(failure: jax.Array, names: Iterable[str]) -> None:
    """Traced code cannot grow its state space, and its -inf must not pass for impossible data."""
    message = (
        "The exact likelihood was -inf at parameters that its state space does not serve. If a sampler went "
        "there after its warm-up, the posterior is cut off. "
        f"Name values that span it, as in {around_text(names)}."
    )

    def warn(unserved: np.ndarray) -> None:
        if np.any(unserved):
            notify(message)

    jax.debug.callback(warn, jnp.any((failure == Failure.TRUNCATED) | (failure == Failure.OUTSIDE)))


def around_text(names: Iterable[str]) -> str:
    return f"around={{{', '.join(f'{name!r}: [...]' for name in names)}}}"


def _checked_option(network: Network, name: str, value: Any) -> Any:
    if name == "around":
        values, _ = arguments.params_per_path(network, value, None)
        return tuple((key, tuple(np.atleast_1d(entry).tolist())) for key, entry in values.items())
    if name in ("rtol", "tolerance"):
        return arguments.real_number(name, value, 1e-14, 0.5)
    return arguments.whole_number(name, value)


@lru_cache(maxsize=16)
def _built(network: Network, data: tuple[Observations, ...], method: str, options: tuple) -> JointLikelihood:
    chosen = {name: value for name, value in options if name != "around"}
    if around := dict(options).get("around"):
        chosen["around"] = {name: np.squeeze(values) for name, values in around}
    with jax.enable_x64():
        return JointLikelihood(method, data, [LIKELIHOODS[method](network, kind, **chosen) for kind in data])
