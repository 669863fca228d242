"""Draws as labelled arrays, and their summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from proppa_jax.errors import ProppaError
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations

_DIMS = ("chain", "draw")
_QUANTILES = (0.05, 0.5, 0.95)
LARGEST_R_HAT = 1.1


@dataclass(frozen=True)
class Result:
    """What every method returns."""

    points: np.ndarray  # (chain, draw, parameter)
    statistics: Mapping[str, np.ndarray]  # each (chain, draw)
    attrs: Mapping[str, Any]
    report: str  # how the run went, in a sentence or two
    notices: Sequence[str]
    problems: Sequence[str]  # the ways in which the run missed its target
    log_likelihood: xr.DataArray | None = None  # (chain, draw, observation)


def check_names(names: Sequence[str]) -> None:
    for name in set(_DIMS) & set(names):
        raise ProppaError(f"A posterior has an axis called '{name}', so rename the parameter '{name}'.")


def per_draw(values: Mapping[str, np.ndarray]) -> xr.Dataset:
    """Each array has axes (chain, draw, ...)."""
    shape = next(iter(values.values())).shape[:2]
    coords = {name: np.arange(size) for name, size in zip(_DIMS, shape, strict=True)}
    return arrays(values, _DIMS).assign_coords(coords)


def arrays(values: Mapping[str, Any], leading: tuple[str, ...] = ()) -> xr.Dataset:
    """Further axes are named as ArviZ names them."""

    def dims(name: str) -> list[str]:
        return [*leading, *(f"{name}_dim_{axis}" for axis in range(np.ndim(values[name]) - len(leading)))]

    return xr.Dataset({name: (dims(name), np.asarray(value)) for name, value in values.items()})


def posterior(network: Network, data: Sequence[Observations], points: np.ndarray) -> xr.Dataset:
    """From points (chain, draw, parameter), with what is derived from them unless it differs by series."""
    draws = dict(zip(network.priors, np.moveaxis(points, -1, 0), strict=True))
    with np.errstate(all="ignore"):
        numbers = network.resolve(draws, np)
    for name in network.derived:
        sources = network.sources(name)
        if sources & network.priors.keys() and not any(sources & kind.constants.keys() for kind in data):
            draws[name] = numbers[name]
    return per_draw(draws)


def observed_data(network: Network, data: Observations) -> xr.Dataset:
    padding = np.arange(data.times.shape[1]) >= data.n_rows[:, None]
    return xr.Dataset(
        {
            "observed": (("series", "row", "column"), data.values),
            "start": (("series", "species"), data.starts),
            "constants": (
                ("constant", "series"),
                np.array(list(data.constants.values())).reshape(len(data.constants), len(data.labels)),
            ),
        },
        {
            "time": (("series", "row"), np.where(padding, np.nan, data.times)),
            "series": np.array(data.labels, str),
            "column": np.array(data.columns, str),
            "species": np.array(network.species, str),
            "constant": np.array(list(data.constants), str),
        },
    )


def observations_in(stored: xr.Dataset, network: Network) -> Observations:
    """The time series that `observed_data` stored, for a model with the same names."""
    known = {"column": network.columns, "species": network.species, "constant": network.numbers}
    names = {axis: stored[axis].values.tolist() for axis in known}
    for name in (name for axis in known for name in names[axis] if name not in known[axis]):
        raise ProppaError(f"The fit's data read '{name}', which this model lacks. Pass data= as well.")
    times = stored["time"].values
    return Observations(
        columns=tuple(names["column"]),
        labels=tuple(stored["series"].values.tolist()),
        n_rows=(~np.isnan(times)).sum(axis=1),
        times=np.fmax.accumulate(times, axis=1),
        values=stored["observed"].values,
        constants=dict(zip(names["constant"], stored["constants"].values, strict=True)),
        starts=stored["start"].reindex(species=list(network.species)).values,
    )


def summarise(draws: xr.Dataset) -> pd.DataFrame:
    rows = {}
    for name, variable in draws.data_vars.items():
        columns = summary_columns(variable.transpose(*_DIMS, ...).values.astype(float))
        for index in np.ndindex(columns["mean"].shape):
            rows[f"{name}{list(index) or ''}"] = {key: column[index] for key, column in columns.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def mixing_problems(draws: xr.Dataset) -> list[str]:
    if draws.sizes["chain"] == 1 or draws.sizes["draw"] < 4:
        return []
    r_hat = summarise(draws)["r_hat"]
    stuck = ", ".join(f"{name} ({value:.3g})" for name, value in r_hat[~(r_hat < LARGEST_R_HAT)].items())
    return [f"The chains have not mixed: R-hat is too high for {stuck}. Ask for more draws."] if stuck else []


def summary_columns(values: np.ndarray) -> dict[str, np.ndarray]:
    """Each column of a summary, for values with axes (chain, draw, ...)."""
    n_chains, n_draws, *shape = values.shape
    pooled = values.reshape(n_chains * n_draws, -1)
    # Ranks make both diagnostics hold for heavy tails.
    ranks = pd.DataFrame(pooled).rank().to_numpy().reshape(n_chains, n_draws, -1)
    judged = (n_draws >= 4) & (ranks.min(axis=(0, 1)) < ranks.max(axis=(0, 1)))
    ess, r_hat = np.full((2, len(judged)), np.nan)
    with np.errstate(all="ignore"):
        if judged.any():
            ess[judged] = np.minimum(np.abs(effective_sample_size(ranks[..., judged])), len(pooled))
            r_hat[judged] = split_gelman_rubin(ranks[..., judged])
        columns = {
            "mean": pooled.mean(axis=0),
            "sd": pooled.std(axis=0),
            **{f"{level:.0%}": np.quantile(pooled, level, axis=0) for level in _QUANTILES},
            "ess": ess,
            **({"r_hat": r_hat} if n_chains > 1 else {}),
        }
    return {name: column.reshape(shape) for name, column in columns.items()}
