"""The step rule that simulates a network exactly."""

import numpy as np

from proppa_jax.network.expressions import TIME, names_in
from proppa_jax.network.network import Network
from proppa_jax.simulation.kinetics import jump_laws
from proppa_jax.simulation.rule import ExactRule, Redraw
from proppa_jax.simulation.ssa import DirectMethod
from proppa_jax.simulation.thinning import Thinning


def exact_rule(network: Network, dtype: np.dtype, redraw: Redraw | None = None) -> ExactRule:
    laws = dict(enumerate(jump_laws(network)))
    timed = {index: law for index, law in laws.items() if TIME in names_in(law.shape)}
    steady = {index: law for index, law in laws.items() if index not in timed}
    rule = DirectMethod(network, steady, dtype, redraw)
    return Thinning(network, timed, rule) if timed else rule
