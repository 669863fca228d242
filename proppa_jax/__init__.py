"""Probabilistic programming for stochastic reaction networks, on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from proppa_jax.errors import ProppaError, ProppaWarning

if TYPE_CHECKING:
    from proppa_jax.api.batches import simulate_batches
    from proppa_jax.api.convert import convert
    from proppa_jax.api.data import read_data
    from proppa_jax.api.distributions import distribution, stationary_distribution
    from proppa_jax.api.forecast import forecast
    from proppa_jax.api.infer import infer
    from proppa_jax.api.likelihood import log_likelihood
    from proppa_jax.api.many import infer_many
    from proppa_jax.api.model import Model, load, parse
    from proppa_jax.api.moments import equations, moments, steady_state
    from proppa_jax.api.nuts import map_estimate
    from proppa_jax.api.predict import predict
    from proppa_jax.api.process import Process
    from proppa_jax.api.simulate import simulate, simulator
    from proppa_jax.api.summary import summary
    from proppa_jax.simulation.status import Status

# Names load on first use, so that the command prints its help without importing JAX.
_HOMES = {
    "Model": "api.model",
    "Process": "api.process",
    "convert": "api.convert",
    "distribution": "api.distributions",
    "equations": "api.moments",
    "forecast": "api.forecast",
    "log_likelihood": "api.likelihood",
    "map_estimate": "api.nuts",
    "moments": "api.moments",
    "stationary_distribution": "api.distributions",
    "steady_state": "api.moments",
    "Status": "simulation.status",
    "infer": "api.infer",
    "infer_many": "api.many",
    "load": "api.model",
    "parse": "api.model",
    "predict": "api.predict",
    "read_data": "api.data",
    "simulate": "api.simulate",
    "simulate_batches": "api.batches",
    "simulator": "api.simulate",
    "summary": "api.summary",
}

__all__ = [
    "Model",
    "Process",
    "ProppaError",
    "ProppaWarning",
    "Status",
    "convert",
    "distribution",
    "equations",
    "forecast",
    "infer",
    "infer_many",
    "load",
    "log_likelihood",
    "map_estimate",
    "moments",
    "parse",
    "predict",
    "read_data",
    "simulate",
    "simulate_batches",
    "simulator",
    "stationary_distribution",
    "steady_state",
    "summary",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("proppa-jax")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
