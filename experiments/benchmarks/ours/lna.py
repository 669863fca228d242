"""The LNA likelihood of the Lotka-Volterra example: one value, one gradient, and many values."""

from typing import Any

import jax
import numpy as np
from harness import best_time, timed

import proppa_jax as pj
from proppa_jax.formats.binding import bind
from proppa_jax.likelihood.base import in_both_modes
from proppa_jax.likelihood.gaussian import GaussianLikelihood


def measure(
    model: str, data: str, points: list[list[float]], n_calls: int, n_batch: int, queued: bool
) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", queued)
    network = pj.load(model).network
    likelihood = GaussianLikelihood(network, bind(network, data))

    @in_both_modes
    def total(rates: jax.Array) -> jax.Array:
        return likelihood.score(dict(zip(network.priors, rates, strict=True))).pointwise.sum()

    value, gradient, batch = map(jax.jit, (total, jax.value_and_grad(total), jax.vmap(total)))
    singles = [jax.device_put(np.array(point)) for point in points]
    many = jax.device_put(np.resize(points, (n_batch, len(network.priors))))

    def per_call(function: Any) -> dict[str, float]:
        def calls() -> None:
            for point in singles * n_calls:
                jax.block_until_ready(function(point))

        first, _ = timed(lambda: jax.block_until_ready(function(singles[0])))
        return {"first": first, "seconds": best_time(calls) / (n_calls * len(singles))}

    batch(many).block_until_ready()
    return {
        "value": per_call(value),
        "gradient": per_call(gradient),
        "batch_seconds": best_time(lambda: batch(many).block_until_ready()),
        "values": [float(value(point)) for point in singles],
    }
