"""What an ABC sampler is asked for, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from proppa_jax.formats.trees import storable
from proppa_jax.inference.abc.trials import Particles


@dataclass(frozen=True)
class Goal:
    n_samples: int
    eps: float | None  # with none, the threshold falls until the acceptance rate is `min_acceptance`
    min_acceptance: float
    n_particles: int
    n_chains: int = 1
    proposals: Mapping[int, float] = field(default_factory=dict)  # steps, by a parameter's place

    @property
    def threshold(self) -> float:
        """The lowest that is worth reaching. A distance passes if it is below, or if it is zero."""
        return max(self.eps or 0.0, float(np.finfo(np.float64).tiny))


@storable
@dataclass(frozen=True)
class Sample:
    """Equally weighted draws. Repeats lie side by side, where estimates of the ESS can see them."""

    draws: Particles
    threshold: float
    acceptance_rate: float
    stopped: str  # completes "Sampling stopped because ..."
    complete: bool  # whether the goal was met
    n_chains: int = 1
    cap_matters: bool = False  # whether the cap on events may have cut off paths that would have passed
    details: Mapping[str, Any] = field(default_factory=dict)


REACHED = "the threshold was reached"


def out_of_budget(max_simulations: int) -> str:
    return f"the budget of {max_simulations:,} simulations (max_simulations) ran out"
