"""The step rule that simulates a network exactly."""

import numpy as np

from proppa_jax.network.expressions import TIME, names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation.kinetics import jump_laws
from proppa_jax.simulation.rule import ExactRule, Redraw
from proppa_jax.simulation.sparse import SparseMethod
from proppa_jax.simulation.ssa import DirectMethod
from proppa_jax.simulation.thinning import Thinning

# Up to this many reactions, written-out laws in many lanes are faster than tables in one.
MOST_WRITTEN_OUT = 160


def exact_rule(network: Network, dtype: np.dtype, redraw: Redraw | None = None) -> ExactRule:
    laws = dict(enumerate(jump_laws(network)))
    timed = {index: law for index, law in laws.items() if TIME in names_in(law.shape)}
    steady = {index: law for index, law in laws.items() if index not in timed}
    # Imprecise parameters change every propensity at every jump, which leaves tables nothing to save.
    is_large = len(steady) > MOST_WRITTEN_OUT and not redraw
    rule: ExactRule = (
        SparseMethod(network, steady) if is_large else DirectMethod(network, steady, dtype, redraw)
    )
    return Thinning(network, timed, rule) if timed else rule
