"""A model as `proppa check` prints it."""

from collections.abc import Iterable, Sequence

import numpy as np

from proppa_jax.api.data import observations_of
from proppa_jax.api.model import Model
from proppa_jax.formats.starts import fixed_counts
from proppa_jax.network.checks import leaky_laws
from proppa_jax.network.conservation import conservation_laws
from proppa_jax.network.expressions import Expr
from proppa_jax.network.network import Network, Random
from proppa_jax.network.printing import (
    bounds_text,
    event_text,
    expression_text,
    input_text,
    number_text,
    prior_text,
    random_text,
    reaction_text,
)

_MOST_ROWS = 6


def describe(model: Model) -> str:
    network = model.network
    reactions = [
        (r.name, reaction_text(r), expression_text(network.expanded(r.law))) for r in network.reactions
    ]
    inputs = {table.label: table for table in network.inputs}
    definitions = {
        name: f"{name} = {expression_text(value)}"
        for name, value in network.definitions.items()
        if name not in inputs
    }
    sections = {
        "Species": [f"{name}[{_initial_text(network, name)}]" for name in network.species],
        "Species that rules give": [text for name, text in definitions.items() if name in network.amounts],
        "Bounds": [f"{name} : {bounds_text(*ends)}" for name, ends in network.bounds.items()],
        "Only rate equations": [network.deterministic] if network.deterministic else [],
        "Start": ["stationary: the law that these counts settle to"] if network.stationary else [],
        "Reactions, each with its whole propensity": _aligned(reactions),
        "Events": [event_text(event) for event in network.events],
        "Inputs": [f"{name} = {input_text(table, _MOST_ROWS)}" for name, table in inputs.items()],
        "Priors": [f"{name} = {prior_text(prior)}" for name, prior in network.priors.items()],
        "Constants": [f"{name} = {number_text(value)}" for name, value in network.constants.items()],
        "Definitions": [text for name, text in definitions.items() if name not in network.amounts],
        "Noise": _noise(network),
        "Conservation laws": _conservation(network) or ["none"],
        "Inference": _inference(model),
        "Warnings": leaky_laws(network) + _late_inputs(network),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _initial_text(network: Network, species: str) -> str:
    initial = network.initial[species]
    if isinstance(initial, Random):
        return random_text(initial)
    return expression_text(initial) if isinstance(initial, Expr) else prior_text(initial)


def _late_inputs(network: Network) -> list[str]:
    return [
        f"The input '{table.label}' starts at {table.times[0]:g}, but the process starts at 0. Add a row."
        for table in network.inputs
        if table.times[0] > 0
    ]


def _noise(network: Network) -> list[str]:
    lines = [f"{', '.join(measure.columns)} ~ {random_text(measure.noise)}" for measure in network.measures]
    if network.obs_noise:
        lines.append(f"any column with no measure: Gaussian, variance {network.obs_noise:g}")
    return lines


def _conservation(network: Network) -> list[str]:
    lines, [start] = [], fixed_counts(network, {}, 1)
    assigned = {name for event in network.events for name in event.assignments}
    for law in conservation_laws(network):
        members = np.flatnonzero(law)
        terms = (
            f"{'-' if law[i] < 0 else '+'} {f'{abs(law[i])} ' * bool(abs(law[i]) != 1)}{network.species[i]}"
            for i in members
        )
        total = law[members] @ start[members]
        claim = "is constant" if np.isnan(total) else f"= {total:.15g}"
        if any(network.species[i] in assigned for i in members):
            claim = "is constant between events"
        lines.append(f"{' '.join(terms).removeprefix('+ ')} {claim}")
    return lines


def _inference(model: Model) -> list[str]:
    settings = model.settings
    chosen = {"method": settings.method, "n_samples": settings.n_samples, "eps": settings.eps}
    lines = [f"{name}: {value}" for name, value in chosen.items() if value is not None]
    for data in observations_of(model, None) if settings.data or settings.snapshots else ():
        size, columns = f"{data.n_rows.sum():,}", ", ".join(data.columns)
        if data.snapshots:
            varying = f", for {len(data.labels):,} setting(s) of {', '.join(data.constants)}"
            times = f"{len(np.unique(data.times)):,} time(s)"
            lines.append(
                f"snapshots: {size} cells of {columns} at {times}{varying if data.constants else ''}"
            )
        else:
            lines.append(f"data: {size} rows of {columns} in {len(data.labels):,} series")
    return lines


def _aligned(rows: Sequence[Iterable[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
