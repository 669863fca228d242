"""What identifies a fit to its checkpoint, and the running of a fit under one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpyro import handlers

from proppa_jax.api.process import Process
from proppa_jax.api.provenance import provenance
from proppa_jax.formats.settings import Settings
from proppa_jax.formats.trees import storable
from proppa_jax.inference import fingerprints
from proppa_jax.inference.abc.cells import cell_groups
from proppa_jax.inference.abc.driver import SAMPLERS
from proppa_jax.inference.checkpoint import open_checkpoint
from proppa_jax.inference.journal import NO_JOURNAL, Journal
from proppa_jax.inference.posterior import Result
from proppa_jax.inference.program import ProgramSpace
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

storable(Result)

_FUNCTIONS = ("summary", "distance")


def run_fit(
    work: Callable[[int, Journal], Result],
    folder: Any,
    identify: Callable[[], Mapping[str, str]],
    seed: int,
    seed_is_fresh: bool,
) -> Result:
    """The result of `work(seed, journal)` with its provenance, or the one that the checkpoint holds."""

    def finished(seed: int, journal: Journal) -> Result:
        result = work(seed, journal)
        return replace(result, attrs={**result.attrs, **provenance(seed)})

    if folder is None:
        return finished(seed, NO_JOURNAL)
    with open_checkpoint(folder, "infer", identify(), seed, seed_is_fresh) as saved:

        def stored(journal: Journal) -> tuple[Result, Any]:
            result = finished(saved.seed, journal)
            terms = None if result.log_likelihood is None else result.log_likelihood.to_dict("array")
            return replace(result, log_likelihood=None), terms

        result, terms = Journal(saved).once("fit", stored)
    return replace(result, log_likelihood=terms and xr.DataArray.from_dict(terms))


def of_settings(
    settings: Settings, options: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, str]:
    chosen = {"the method": settings.method, "n_samples": settings.n_samples, **options}
    if settings.method in SAMPLERS:
        eps = settings.eps if options.get("eps") is None else options["eps"]
        chosen["eps"] = None if str(eps) == "auto" else eps
        chosen |= {f"the proposal for {name}": step for name, step in settings.proposals.items()}
    usual = fingerprints.of_values(defaults)
    texts = fingerprints.of_values({name: value for name, value in chosen.items() if name not in _FUNCTIONS})
    return {name: text.casefold() for name, text in texts.items() if text.casefold() != usual.get(name)}


def of_model_and_data(
    network: Network, data: Sequence[Observations], options: Mapping[str, Any]
) -> dict[str, str]:
    tables = []
    for part in data if any(options.get(name) for name in _FUNCTIONS) else ():
        lengths = [group.shape[1] for group in cell_groups(part)[2]] if part.snapshots else part.n_rows
        tables += [np.zeros((n, len(part.columns))) for n in np.unique(lengths)]
    return {**fingerprints.of_model(network), **fingerprints.of_data(data), **_of_functions(options, tables)}


def of_program(space: ProgramSpace, options: Mapping[str, Any]) -> dict[str, str]:
    """Its computation, and apart from that the model of each `Process`, which runs as opaque code."""
    parts = {f"the data of '{name}'": fingerprints.digest(values) for name, values in space.data.items()}

    def run(seed: jax.Array, point: jax.Array, max_events: jax.Array) -> Any:
        with handlers.trace() as sites:
            ran = space.run(seed, point, max_events)
        for name, site in sites.items():
            for leaf in jax.tree.leaves(site.get("fn"), is_leaf=lambda node: isinstance(node, Process)):
                if isinstance(leaf, Process):
                    parts.update({f"{part} in '{name}'": text for part, text in _of_process(leaf).items()})
        return ran.simulated, ran.log_prior, space.draw(seed)

    code = fingerprints.of_function(run, np.uint64(0), np.zeros(space.size), np.int64(0))
    data = next(iter(space.data.values())) if len(space.data) == 1 else dict(space.data)
    sites = fingerprints.digest(space.latent)
    return {"the list of latent sites": sites, **parts, "the program": code, **_of_functions(options, [data])}


def _of_process(process: Process) -> dict[str, str]:
    design = process._design
    own = {
        "the list of times": design.times,
        "the list of columns": design.columns,
        "the method": design.method,
    }
    return fingerprints.of_model(design.network) | fingerprints.of_values({**own, **dict(design.options)})


def _of_functions(options: Mapping[str, Any], tables: Sequence[Any]) -> dict[str, str]:
    """The user's summary and distance, as they act on each shape of table."""
    summary, distance = (options.get(name) for name in _FUNCTIONS)

    def summaries(tables: Any) -> list[Any]:
        return list(map(summary or (lambda table: table), tables))

    found = {}
    try:
        if summary:
            found["the function summary"] = fingerprints.of_function(summaries, tables)
        if distance:
            shapes = jax.eval_shape(summaries, tables)
            found["the function distance"] = fingerprints.of_function(
                lambda simulated, data: list(map(distance, simulated, data)), shapes, shapes
            )
    except Exception:
        # The sampler traces them too, and says what is wrong.
        found["the function that could not be traced"] = fingerprints.digest(None)
    return found
