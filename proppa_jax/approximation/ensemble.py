"""Solutions of the rate equations, in the form that the simulators return."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from proppa_jax.approximation.paths import rate_path
from proppa_jax.simulation import uncertainty
from proppa_jax.simulation.ensemble import Ensemble, Paths
from proppa_jax.simulation.readings import amounts_along, read_path
from proppa_jax.simulation.status import Status


class RateEnsemble(Ensemble):
    executor = "xla"

    def path(self, seed: Any, params: Mapping[str, Any], times: Any, max_events: Any) -> Paths:
        network = self._network
        numbers = uncertainty.complete(network, params, seed)
        amounts = uncertainty.initial_amounts(network, numbers, seed)
        # Padding has no budget, and should cost no steps.
        states, failure = rate_path(network, numbers, amounts, jnp.where(max_events < 0, 0.0, times))
        return Paths(
            counts=amounts_along(network, numbers, times, states),
            readings=read_path(network, self._read_columns, numbers, times, states, seed),
            params=self._reported(numbers, params),
            status=jnp.where(failure > 0, np.int32(Status.SOLVER_FAILED), np.int32(0)),
            n_events=jnp.int64(0),
            culprit=jnp.int32(-1),
            plain=self._plain,
        )


rate_ensemble_for = functools.lru_cache(maxsize=64)(RateEnsemble)
