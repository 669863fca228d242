"""The simulators, by name."""

from collections.abc import Callable

from proppa_jax.simulation.approximate.hybrid import Hybrid
from proppa_jax.simulation.approximate.langevin import Langevin
from proppa_jax.simulation.approximate.tau_leap import TauLeap
from proppa_jax.simulation.exact import exact_rule
from proppa_jax.simulation.rule import StepRule

# "ssa" is made from (network, dtype, redraw). Any other is made from (network, dtype, tolerance).
STEP_RULES: dict[str, Callable[..., StepRule]] = {
    "ssa": exact_rule,
    "tau-leap": TauLeap,
    "cle": Langevin,
    "hybrid": Hybrid,
}
CONTINUOUS_RULES = [name for name, rule in STEP_RULES.items() if getattr(rule, "is_continuous", False)]
