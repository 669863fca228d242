"""Data columns as they would be observed: species, observables and measures, with the model's noise."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from proppa_jax.network.expressions import evaluate, names_in, symbol
from proppa_jax.network.network import COUNT_FAMILIES, Network
from proppa_jax.simulation import variates
from proppa_jax.simulation.generator import Generator
from proppa_jax.simulation.variates import Draw, Number


class ColumnReader:
    """If `continuous`, amounts come from an approximation, and may be fractional or a little below zero."""

    def __init__(self, network: Network, columns: Sequence[str], continuous: bool = False) -> None:
        self.continuous = continuous
        self._columns, self._obs_noise = columns, network.obs_noise
        self._measures = [
            (measure, [network.expanded(argument) for argument in measure.noise.arguments])
            for measure in network.measures
            if set(measure.columns) & set(columns)
        ]
        self._plain = {
            name: network.expanded(symbol(name)) for name in columns if name not in network.measured
        }
        arguments = (argument for _, arguments in self._measures for argument in arguments)
        self.reads = names_in(*self._plain.values(), *arguments)
        self.is_noisy = bool(self._measures or (self._plain and self._obs_noise))

    def __call__(self, values: Mapping[str, Any], generator: Any) -> tuple[list[jax.Array], Any]:
        """One row. The generator may be None unless the reader `is_noisy`."""
        values = {name: jnp.asarray(values[name], jnp.float64) for name in sorted(self.reads)}
        row: dict[str, Any] = {name: evaluate(expression, values) for name, expression in self._plain.items()}
        if self._obs_noise:
            for name in self._plain:
                row[name], generator = _gaussian(generator, row[name], math.sqrt(self._obs_noise))
        for measure, expressions in self._measures:
            arguments = [jnp.asarray(evaluate(expression, values), jnp.float64) for expression in expressions]
            if measure.noise.family == "Distance":
                base, *centre = arguments
                offsets, generator = variates.lattice_offsets(generator, base, len(centre))
                row.update(zip(measure.columns, map(jnp.add, centre, offsets), strict=True))
                continue
            if self.continuous and measure.noise.family in COUNT_FAMILIES:
                arguments[0] = jnp.maximum(arguments[0], 0.0)
            if self.continuous and measure.noise.family == "Binomial":
                uniform, generator = generator.uniform()
                arguments[0] = jnp.floor(arguments[0] + uniform)  # a whole number with the same mean
            row[measure.columns[0]], generator = _SAMPLERS[measure.noise.family](generator, *arguments)
        return [jnp.asarray(row[name], jnp.float64) for name in self._columns], generator


def _gaussian(generator: Generator, mean: Number, sd: Number) -> Draw:
    z, generator = variates.normal(generator)
    return jnp.where(sd >= 0, mean + sd * z, jnp.nan), generator


def _log_normal(generator: Generator, log_mean: Number, sd: Number) -> Draw:
    value, generator = _gaussian(generator, log_mean, sd)
    return jnp.exp(value), generator


def _negative_binomial(generator: Generator, mean: Number, dispersion: Number) -> Draw:
    mixing, generator = variates.gamma(generator, dispersion)
    return variates.poisson(generator, mean * mixing / dispersion)


_SAMPLERS: dict[str, Callable[..., Draw]] = {
    "Gaussian": _gaussian,
    "LogNormal": _log_normal,
    "Poisson": variates.poisson,
    "Binomial": variates.binomial,
    "NegativeBinomial": _negative_binomial,
}
