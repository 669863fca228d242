"""crn-jax under jit and vmap, in its default float32."""

from typing import Any

import jax
import jax.numpy as jnp
import sympy
from crn_jax.gillespie import simulate_trajectory
from crn_jax.types import State
from harness import best_time, moments


def measure(
    laws: list[str],
    changes: list[list[int]],
    initial: dict[str, int],
    until: float,
    n_times: int,
    n_paths: int,
) -> dict[str, Any]:
    """The laws read the species as x0, x1 and so on."""
    rates = sympy.lambdify(sympy.symbols(f"x:{len(initial)}"), list(map(sympy.S, laws)), "jax")
    start = State(jnp.zeros(()), jnp.array(list(initial.values()), float), jnp.array(jnp.inf, float))

    def path(key: jax.Array) -> jax.Array:
        return simulate_trajectory(
            key,
            start,
            timestep=until / (n_times - 1),
            n_steps=n_times - 1,
            compute_propensities_fn=lambda state, _: jnp.array(rates(*state.x)),
            apply_reaction_fn=lambda state, chosen: state._replace(x=state.x + jnp.array(changes)[chosen]),
            max_steps=10**8,
        ).x

    run, keys = jax.jit(jax.vmap(path)), jax.random.split(jax.random.key(1), n_paths)
    middles = run(keys)[:, n_times // 2 - 1]
    seconds = best_time(lambda: run(keys).block_until_ready(), repeats=2)
    return {**moments(list(initial), middles), "seconds_per_path": seconds / n_paths}
