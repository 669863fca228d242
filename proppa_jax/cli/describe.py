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
from proppa_jax.network.printing import expression_text, number_text, prior_text, random_text, reaction_text


def describe(model: Model) -> str:
    network = model.network
    reactions = [
        (r.name, reaction_text(r), expression_text(network.expanded(r.law))) for r in network.reactions
    ]
    sections = {
        "Species": [f"{name}[{_initial_text(network, name)}]" for name in network.species],
        "Start": ["stationary: the law that these counts settle to"] if network.stationary else [],
        "Reactions, each with its whole propensity": _aligned(reactions),
        "Priors": [f"{name} = {prior_text(prior)}" for name, prior in network.priors.items()],
        "Constants": [f"{name} = {number_text(value)}" for name, value in network.constants.items()],
        "Definitions": [f"{name} = {expression_text(value)}" for name, value in network.definitions.items()],
        "Noise": _noise(network),
        "Conservation laws": _conservation(network) or ["none"],
        "Inference": _inference(model),
        "Warnings": leaky_laws(network),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _initial_text(network: Network, species: str) -> str:
    initial = network.initial[species]
    if isinstance(initial, Random):
        return random_text(initial)
    return expression_text(initial) if isinstance(initial, Expr) else prior_text(initial)


def _noise(network: Network) -> list[str]:
    lines = [f"{', '.join(measure.columns)} ~ {random_text(measure.noise)}" for measure in network.measures]
    if network.obs_noise:
        lines.append(f"any column with no measure: Gaussian, variance {network.obs_noise:g}")
    return lines


def _conservation(network: Network) -> list[str]:
    lines, [start] = [], fixed_counts(network, {}, 1)
    for law in conservation_laws(network):
        members = np.flatnonzero(law)
        terms = (
            f"{'-' if law[i] < 0 else '+'} {f'{abs(law[i])} ' * bool(abs(law[i]) != 1)}{network.species[i]}"
            for i in members
        )
        total = law[members] @ start[members]
        lines.append(
            f"{' '.join(terms).removeprefix('+ ')} {'is constant' if np.isnan(total) else f'= {total:.15g}'}"
        )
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
