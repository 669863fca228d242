"""The exact likelihood of an SIR epidemic, with default settings."""

import jax
import numpyro.distributions as dist
from harness import best_time, timed

import proppa_jax as pj
from proppa_jax.formats.binding import bind
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.exact import ExactLikelihood


def measure(path: str, **params: float) -> dict[str, float]:
    jax.config.update("jax_enable_x64", True)
    network = pj.Model(
        reactions={"infect": ("S + I -> 2 I", "beta * S * I"), "remove": ("I -> R", "alpha * I")},
        initial={"S": 254, "I": 7, "R": 0},
        parameters=dict.fromkeys(params, dist.LogNormal(0, 100)),
    ).network
    data = bind(network, path)
    set_up, likelihood = timed(lambda: ExactLikelihood(network, data))
    score = in_both_modes(lambda params: likelihood.score(params).pointwise.sum())
    compile_value, value = timed(lambda: jax.jit(score).lower(params).compile())
    compile_gradient, gradient = timed(lambda: jax.jit(jax.value_and_grad(score)).lower(params).compile())
    return {
        "value": value(params).item(),
        "seconds": best_time(lambda: jax.block_until_ready(value(params)), repeats=100),
        "gradient_seconds": best_time(lambda: jax.block_until_ready(gradient(params)), repeats=100),
        "set_up": set_up,
        "compile": compile_value,
        "gradient_compile": compile_gradient,
    }
