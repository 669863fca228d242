"""A reaction network as a NumPyro distribution."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from proppa_jax.api import arguments
from proppa_jax.api.likelihood import (
    ALIASES,
    around_text,
    is_concrete,
    likelihood_for,
    warn_if_unserved,
)
from proppa_jax.api.model import Model
from proppa_jax.api.moments import require_method
from proppa_jax.api.simulate import MAX_EVENTS, ensemble_of, simulation_options
from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.joint import LIKELIHOODS, JointLikelihood
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.generator import key_of, path_seeds, seed_of
from proppa_jax.simulation.methods import STEP_RULES
from proppa_jax.simulation.readings import read_path
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.sampler import Options

_GAUSSIAN = ("lna", "normal")


@dataclass(frozen=True)
class _Design:
    """All of a `Process` but its parameters."""

    network: Network
    times: tuple[float, ...]
    columns: tuple[str, ...]
    method: str
    max_events: int
    options: tuple[tuple[str, Any], ...]
    simulation: Options  # for sampling by any method but the Gaussian ones

    def likelihood(self, values: np.ndarray, **own: Any) -> JointLikelihood:
        """For series (series, time, column) that all start as the model says."""
        n_series, n_rows = values.shape[:2]
        data = Observations(
            columns=self.columns,
            labels=tuple(map(str, range(n_series))),
            n_rows=np.full(n_series, n_rows),
            times=np.tile(self.times, (n_series, 1)),
            values=values,
            constants={},
            starts=np.full((n_series, len(self.network.species)), np.nan),
        )
        options = {name: dict(value) if name == "around" else value for name, value in self.options}
        return likelihood_for(self.network, (data,), self.method, options, **own)

    @property
    def blank(self) -> np.ndarray:
        return np.full((1, len(self.times), len(self.columns)), np.nan)


class Process(Distribution):
    """The observed columns of one run of a model, with event shape (time, column).

    Args:
        times: Concrete output times. The process starts at time 0.
        params: A value for each uncertain parameter, and any other named number. Arrays broadcast to the
            batch shape, as under a plate.
        columns: Which of `model.columns` it holds, in order. By default, all.
        method: "ode", "lna", "normal" or "exact". With a simulator, such as "ssa", it can only be sampled.
        max_events: For sampling by "ssa" and "exact". A path that needs more is NaN.
        options: Those of `log_likelihood`, or an approximate simulator's `tolerance`.

    `log_prob` skips cells that are NaN. It all needs JAX's 64-bit mode.
    """

    support = constraints.real_matrix  # type: ignore[assignment]
    pytree_data_fields = ("params",)
    pytree_aux_fields = ("_design",)

    def __init__(
        self,
        model: Model,
        times: Any,
        *,
        params: Mapping[str, Any] | None = None,
        columns: Sequence[str] | None = None,
        method: str = "lna",
        max_events: int = MAX_EVENTS,
        **options: Any,
    ) -> None:
        arguments.require_x64()
        network, grid = arguments.network_of(model), arguments.output_times(times)
        method = ALIASES.get(str(method).casefold(), method)
        method = arguments.choice("method", method, [*LIKELIHOODS, *STEP_RULES])
        if method in STEP_RULES:
            arguments.known_options(method, options, () if method == "ssa" else ("tolerance",))
            network.require_inputs_until(grid[-1])
            tolerance = options.get("tolerance")
            simulation = simulation_options(network, method, "double", "once", "auto", "auto", tolerance)
        else:
            require_method(network, method, grid[-1])
            simulation = Options("ssa" if method == "exact" else method)
        if "around" in options:
            around = arguments.known_params(network, options["around"])
            options["around"] = tuple(
                (name, tuple(np.ravel(value).tolist())) for name, value in around.items()
            )
        self.params = arguments.complete_params(network, params)
        self._design = _Design(
            network,
            tuple(grid.tolist()),
            _chosen_columns(network, columns),
            method,
            arguments.whole_number("max_events", max_events),
            tuple(sorted(options.items())),
            simulation,
        )
        shapes = {name: jnp.shape(value) for name, value in self.params.items()}
        try:
            batch_shape = np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ProppaError(
                f"The arrays in params must broadcast together; found shapes {shapes}."
            ) from None
        super().__init__(batch_shape, self._design.blank.shape[1:], validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.simulate(key, (*sample_shape, *self.batch_shape), self._design.max_events)[0]

    def simulate(self, key: jax.Array, shape: tuple[int, ...], max_events: Any) -> tuple[jax.Array, Ending]:
        """Draws of a shape that the batch broadcasts to, and how each path ended."""
        seeds = path_seeds(seed_of(key), jnp.arange(np.prod(shape, dtype=int)))
        drawn = _sampler(self._design)(seeds, self._flat_params(shape), max_events)
        return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), drawn)

    def log_prob(self, value: Any) -> jax.Array:
        design = self._design
        if design.method not in LIKELIHOODS:
            raise ProppaError(
                f"A Process with method='{design.method}' can only be sampled. Fit the program by "
                f"pj.infer(program, y, method='abc'), or choose from: {', '.join(LIKELIHOODS)}."
            )
        value = (
            arguments.numbers("The observed array", value)
            if is_concrete(value)
            else jnp.asarray(value, float)
        )
        if value.shape[-2:] != self.event_shape:
            raise ProppaError(
                f"The observed array must end in (time, column) = {self.event_shape}; found {value.shape}. "
                "For one column, add an axis with y[..., None]."
            )
        shape = np.broadcast_shapes(self.batch_shape, value.shape[:-2])
        xp = np if is_concrete(value) else jnp
        series = xp.broadcast_to(value, (*shape, *self.event_shape)).reshape(-1, *self.event_shape)
        likelihood, relies_on_values = self._likelihood_for(series)
        if is_concrete(self.params):
            points = {name: np.broadcast_to(x, shape).ravel() for name, x in self.params.items()}
            likelihood = likelihood.serving(points)
        elif likelihood.is_truncated and not is_concrete(series) and "around" not in dict(design.options):
            raise ProppaError(
                "With traced data and parameters, nothing says how many states the exact method needs. "
                f"Name values that span the posterior, as in {around_text(self.params)}."
            )
        else:
            likelihood = likelihood.roomy
        if relies_on_values:
            scores, failure = _whole_scorer(likelihood)(
                {name: jnp.reshape(x, ()) for name, x in self.params.items()}
            )
        else:
            scores, failure = _series_scorer(likelihood)(self._flat_params(shape), series)
        if likelihood.may_not_serve(self.params):
            warn_if_unserved(failure, self.params)
        return scores.reshape(shape)

    def _likelihood_for(self, series: Any) -> tuple[JointLikelihood, bool]:
        """The exact method is far quicker on cells that it knows in advance, and sizes its space by them."""
        design = self._design
        if design.method != "exact":
            return design.likelihood(design.blank), False
        if not is_concrete(series):
            return design.likelihood(design.blank, fixed_values=False), False
        if np.prod(self.batch_shape) == 1:
            return design.likelihood(series), True
        return design.likelihood(
            series[[np.nan_to_num(series).max(axis=(1, 2)).argmax()]], fixed_values=False
        ), False

    def _flat_params(self, shape: tuple[int, ...]) -> dict[str, jax.Array]:
        return {name: jnp.broadcast_to(value, shape).ravel() for name, value in self.params.items()}


def _chosen_columns(network: Network, columns: Sequence[str] | None) -> tuple[str, ...]:
    chosen = (
        network.columns if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
    )
    for name in chosen:
        if name not in network.columns:
            raise ProppaError(f"The model has no column {name!r}. {suggestion(str(name), network.columns)}")
    if not chosen or len(set(chosen)) < len(chosen):
        raise ProppaError(f"columns must name one or more columns, each once; found {list(chosen)}.")
    return chosen


@lru_cache(maxsize=16)
def _whole_scorer(likelihood: JointLikelihood) -> Callable[..., Any]:
    return jax.jit(in_both_modes(likelihood.parts[0].score))


@lru_cache(maxsize=16)
def _series_scorer(likelihood: JointLikelihood) -> Callable[..., Any]:
    @in_both_modes
    def score(params: Any, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        pointwise, failure = likelihood.parts[0].score(params, values[None])
        return pointwise.sum(), failure

    return jax.jit(jax.vmap(score))


@lru_cache(maxsize=16)
def _sampler(design: _Design) -> Callable[..., Any]:
    network, times = design.network, np.array(design.times)

    def draw(seed: jax.Array, params: Any, max_events: Any) -> tuple[jax.Array, Ending]:
        if design.method in _GAUSSIAN:
            [states] = design.likelihood(design.blank).parts[0].hidden(key_of(~seed), params, times[None])
            observed = read_path(network, design.columns, network.resolve(params), times, states, seed)
            return observed, Ending.of_no_events()
        path = ensemble_of(network, design.simulation, params).path(seed, params, times, max_events)
        observed = path.observed[:, np.array([network.columns.index(name) for name in design.columns])]
        return observed, Ending(path.status, path.n_events, path.culprit)

    return jax.jit(jax.vmap(draw, in_axes=(0, 0, None)))
