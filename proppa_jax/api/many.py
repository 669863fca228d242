"""One model, fitted to each of many data sets."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from proppa_jax.api import arguments, checkpoints, infer
from proppa_jax.api.data import declared_sources
from proppa_jax.api.likelihood import OPTIONS, checked_options
from proppa_jax.api.model import Model
from proppa_jax.api.moments import require_method
from proppa_jax.api.nuts import tuning_for
from proppa_jax.api.provenance import provenance
from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.results import as_arviz, fit_tree
from proppa_jax.formats.settings import Settings
from proppa_jax.formats.tables import Layout, Source, with_layout
from proppa_jax.inference import fingerprints, posterior
from proppa_jax.inference.checkpoint import open_checkpoint
from proppa_jax.inference.progress import progress_bar
from proppa_jax.likelihood.joint import LIKELIHOODS
from proppa_jax.network.printing import events_text
from proppa_jax.workflow import batch, results
from proppa_jax.workflow.data_sets import DataSet, collected_notices, split

_MOST_QUOTED = 3


def infer_many(
    model: Model,
    data: Any = None,
    *,
    by: str = "gene",
    method: str | None = None,
    n_samples: int | None = None,
    seed: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Fit a model separately to each of many data sets, in a few compiled programs.

    A data set that cannot be read or fitted gets a status and a reason, and leaves the others as they are.

    Args:
        data: As for `infer`, with the column `by` in every table.
        by: The column whose values separate the data sets.
        method: As for `infer`. ABC, and "exact" on time series, fit one data set at a time.
        n_samples: The number of draws for each fit.
        seed: A fit's draws follow from this, its label and its data.
        checkpoint: A folder in which finished fits are saved. The same call resumes from it.
        options: As for `infer`.

    Returns:
        The installed ArviZ's container, with dims (`by`, chain, draw). The group `fits` holds each fit's
        `status`, `reason` and `notices`, and `summary` makes a table of it all.
    """
    arguments.inferable(model)
    sources = declared_sources(model) if data is None else with_layout(data)
    return as_arviz(fit_many(model, sources, by, method, n_samples, seed, progress, options, checkpoint))


def fit_many(
    model: Model,
    sources: Sequence[tuple[Source, Layout]],
    by: Any,
    method: str | None,
    n_samples: Any,
    seed: Any,
    progress: bool,
    options: dict[str, Any],
    checkpoint: Any,
) -> xr.DataTree:
    """`infer_many`, as a plain tree."""
    network, chosen = arguments.inferable(model), arguments.chosen_seed(seed)
    settings, by = (
        infer.settings_for(model.settings, method, n_samples, options),
        results.check_axis(network, by),
    )
    posterior.check_names([*network.priors, *network.derived])
    with jax.enable_x64(), progress_bar(progress) as bar:
        bar.stage("Reading the data")
        labels, data_sets = split(network, sources, by)
        _require_some([each.fault for each in data_sets])
        job = _job(model, settings, data_sets, options)
        identity = {} if checkpoint is None else _identity(job, settings, options)
        with open_checkpoint(checkpoint, "infer_many", identity, chosen, seed is None) as saved:
            fits = batch.fit_all(job, saved, bar)
            _require_some([fit.reason * (fit.status == results.BAD_DATA) for fit in fits])
    shape = (job.tuning.n_chains, job.tuning.n_draws) if job.tuning else (1, settings.n_samples or 1)
    groups = results.groups(network, xr.DataArray(labels, dims=by), data_sets, fits, shape)
    problems = _account(by, data_sets, fits)
    verdict = {"target_met": int(not problems), "problems": problems, "report": results.tally(fits)}
    attrs = {"method": settings.method, "by": by, "events": events_text(network), **verdict}
    return fit_tree(groups, attrs | provenance(saved.seed))


def _job(
    model: Model, settings: Settings, data_sets: Sequence[DataSet], options: dict[str, Any]
) -> batch.Job:
    network, method = model.network, str(settings.method)

    def alone(data_set: DataSet, seed: int) -> results.Fit:
        with collected_notices() as notices:
            tree = infer.fit(model, data_set.tables, method, settings.n_samples, seed, False, options)
        problems, statistics = tree.attrs["problems"], tree["sample_stats"].data_vars
        return results.Fit(
            results.DOUBTFUL if problems else results.OK,
            problems,
            np.stack([np.asarray(tree["posterior"][name]) for name in network.priors], axis=-1).astype(float),
            {
                str(name): values.values
                for name, values in statistics.items()
                if method not in LIKELIHOODS or name in results.STATISTICS
            },
            tuple(each for each in notices if each not in problems and each not in data_set.notices),
        )

    if method not in LIKELIHOODS:
        return batch.Job(network, method, data_sets, alone, None)
    require_method(network, method, 0.0)
    given = {name: value for name, value in options.items() if value is not None}
    checked = checked_options(network, method, {name: given.pop(name) for name in OPTIONS if name in given})
    tuning, is_adaptive = tuning_for(network, settings, **given)
    return batch.Job(network, method, data_sets, alone, tuning, is_adaptive, tuple(sorted(checked.items())))


def _identity(job: batch.Job, settings: Settings, options: dict[str, Any]) -> dict[str, str]:
    usable = next(each for each in job.data_sets if not each.fault)
    identity = infer.of_settings(settings, options)
    identity |= checkpoints.of_model_and_data(job.network, usable.observations, options)
    identity = {name: text for name, text in identity.items() if name not in fingerprints.of_data(())}
    identity["the order of the data sets"] = fingerprints.digest([each.label for each in job.data_sets])
    for each in job.data_sets:
        identity |= fingerprints.of_data(each.observations, f"the data set '{each.label}'")
    return identity


def _require_some(faults: Sequence[str]) -> None:
    """A fault that all share lies with the model, the options or the header."""
    if all(faults):
        raise ProppaError(f"None of the data sets can be used. {faults[0]}")


def _account(by: str, data_sets: Sequence[DataSet], fits: Sequence[results.Fit]) -> str:
    """Gives one notice for all that fits had to say, and one for all that went wrong, which it returns."""
    pairs = list(zip(data_sets, fits, strict=True))
    notices: dict[str, list[str]] = {}
    for each, fit in pairs:
        for notice in dict.fromkeys((*each.notices, *fit.notices)):
            notices.setdefault(notice, []).append(each.label)
    quoted = [
        notice
        if len(labels) == len(pairs)
        else f"{by} {labels[0]}{' and others' * (len(labels) > 1)}: {notice}"
        for notice, labels in sorted(notices.items(), key=lambda item: -len(item[1]))
    ]
    if quoted:
        more = " The rest are in fits['notices']." * (len(quoted) > _MOST_QUOTED)
        notify(" ".join(quoted[:_MOST_QUOTED]) + more)
    reasons = [f"{by} {each.label}: {fit.reason}" for each, fit in pairs if fit.status != results.OK]
    if not reasons:
        return ""
    more = " The summary gives every reason." * (len(reasons) > _MOST_QUOTED)
    notify(problems := " ".join([results.tally(fits), *reasons[:_MOST_QUOTED]]) + more)
    return problems
