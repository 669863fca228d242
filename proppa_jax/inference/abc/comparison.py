"""How far one simulation of every series or cell lies from the data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.errors import ProppaError, notify
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation import uncertainty
from proppa_jax.simulation.generator import path_seeds
from proppa_jax.simulation.observers import DistanceMeter, Gap, Recorder
from proppa_jax.simulation.rule import Ending
from proppa_jax.simulation.sampler import Options, Outcome, PathSampler

Params = Mapping[str, jax.Array]


class Comparison(Protocol):
    """Pure functions of one trial. The distance is built from `n_scales` parts, each with a weight."""

    n_scales: int
    bytes_per_trial: int
    executor: str

    def distance(
        self, seed: jax.Array, params: Params, max_events: jax.Array, threshold: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Ending]:
        """Exact below the threshold, and otherwise any value that is not below it."""

    def deviations(self, seed: jax.Array, params: Params, max_events: jax.Array) -> jax.Array:
        """The size of each part's difference from the data."""


class Tables(Protocol):
    """The data as tables, and simulations that match them. Tables of one length are stacked in a group."""

    data: list[np.ndarray]  # each (table, row, column)
    bytes_per_trial: int
    executor: str

    def simulate(self, seed: jax.Array, params: Params, max_events: jax.Array) -> tuple[list[Any], Ending]:
        """NaN where the data are."""


def worst(endings: Ending) -> Ending:
    status, n_events, culprit = endings
    return Ending(status.max(), n_events.max(), jnp.where(status == status.max(), culprit, -1).max())


def followed_by(first: Ending, second: Ending, ran: jax.Array) -> Ending:
    """The worse of two endings. A second part that never `ran` has none that means anything."""
    return worst(jax.tree.map(lambda one, other: jnp.stack([one, jnp.where(ran, other, one)]), first, second))


class _Series(NamedTuple):
    times: Any
    values: Any
    constants: Any
    starts: Any


class _SeriesRunner:
    def __init__(self, network: Network, data: Observations, sampler: PathSampler) -> None:
        self._network, self._sampler = network, sampler
        self._series = _Series(data.times, data.values, dict(data.constants), data.starts)
        self.executor = sampler.executor
        self.bytes_per_trial = 8 * (data.values.size + data.times.size + 8 * len(data.times))
        self.bytes_per_trial += len(data.times) * sampler.scratch_bytes

    def _run(
        self, seed: jax.Array, params: Params, max_events: jax.Array, gap: Gap | None = None
    ) -> tuple[Outcome, Ending]:
        """Each series' outcome, and the ending of the worst."""

        def one(seed: jax.Array, series: _Series) -> Outcome:
            numbers = uncertainty.complete(self._network, {**params, **series.constants}, seed)
            memory, cells = (gap, tuple(series.values.T)) if gap else ((), ())
            return self._sampler(
                seed, numbers, series.times, max_events, starts=series.starts, memory=memory, cells=cells
            )

        outcome = jax.vmap(one)(path_seeds(seed, jnp.arange(len(self._series.times))), self._series)
        return outcome, worst(outcome.ending)


class RowComparison(_SeriesRunner):
    """The sum over rows of the Euclidean distance. A path stops as soon as that reaches the threshold."""

    def __init__(self, network: Network, data: Observations, options: Options) -> None:
        super().__init__(network, data, PathSampler(network, DistanceMeter(network, data.columns), options))
        self.n_scales = len(data.columns)
        self._n_cells = np.maximum((~np.isnan(data.values)).sum(axis=(0, 1)), 1)

    def distance(
        self, seed: jax.Array, params: Params, max_events: jax.Array, threshold: Any, weights: jax.Array
    ) -> tuple[jax.Array, Ending]:
        outcome, ending = self._run(seed, params, max_events, Gap(0.0, threshold, tuple(weights)))
        return outcome.result.sum(), ending

    def deviations(self, seed: jax.Array, params: Params, max_events: jax.Array) -> jax.Array:
        alone = jax.vmap(lambda weights: self.distance(seed, params, max_events, np.inf, weights))
        totals, ending = alone(jnp.eye(self.n_scales))
        return jnp.where(ending.status == 0, totals / self._n_cells, jnp.nan)


class SeriesTables(_SeriesRunner):
    """A table (time, column) for each series, with no padding."""

    def __init__(self, network: Network, data: Observations, options: Options) -> None:
        super().__init__(network, data, PathSampler(network, Recorder(network, (), data.columns), options))
        self._values = _with_start_rows(network, data)
        self._groups = [(np.flatnonzero(data.n_rows == n), n) for n in np.unique(data.n_rows).tolist()]
        self.data = [self._values[members, :n] for members, n in self._groups]

    def simulate(self, seed: jax.Array, params: Params, max_events: jax.Array) -> tuple[list[Any], Ending]:
        outcome, ending = self._run(seed, params, max_events)
        values = jnp.where(np.isnan(self._values), jnp.nan, outcome.records[0])
        return [values[members, :n] for members, n in self._groups], ending


class SummaryComparison:
    """The sum over tables of `distance(summary(simulated), summary(data))`."""

    def __init__(
        self,
        tables: Tables,
        summary: Callable[[jax.Array], Any] | None,
        distance: Callable[[Any, Any], jax.Array] | None,
    ) -> None:
        self._tables, self.executor, self.bytes_per_trial = tables, tables.executor, tables.bytes_per_trial
        self._summary, self._distance = summary or (lambda table: table), distance
        self._targets = self._summaries(tables.data)
        flat = np.concatenate([np.ravel(_by_series(target)) for target in self._targets])
        self.n_scales = 0 if distance else len(flat)
        if distance is None and not np.isfinite(flat).all():
            _report_undefined(flat)

    def distance(
        self, seed: jax.Array, params: Params, max_events: jax.Array, threshold: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Ending]:
        summaries, ending = self._simulate(seed, params, max_events)
        total, used = jnp.zeros(()), 0
        for summary, target in zip(summaries, self._targets, strict=True):
            if self._distance:
                parts = jax.vmap(self._distance)(summary, target)
                if jnp.size(parts) != len(parts):
                    raise ProppaError(f"distance must return one number; found shape {parts.shape[1:]}.")
            else:
                residuals = _residuals(summary, target)
                scaled = residuals * weights[used : used + residuals.size].reshape(residuals.shape)
                parts, used = jnp.linalg.norm(scaled, axis=1), used + residuals.size
            total += parts.sum()
        return total, ending

    def deviations(self, seed: jax.Array, params: Params, max_events: jax.Array) -> jax.Array:
        summaries, ending = self._simulate(seed, params, max_events)
        residuals = jnp.concatenate([part.ravel() for part in map(_residuals, summaries, self._targets)])
        return jnp.where(ending.status == 0, jnp.abs(residuals), jnp.nan)

    def _simulate(self, seed: jax.Array, params: Params, max_events: jax.Array) -> tuple[list[Any], Ending]:
        groups, ending = self._tables.simulate(seed, params, max_events)
        return self._summaries(groups), ending

    def _summaries(self, groups: list[Any]) -> list[Any]:
        try:
            return [jax.vmap(self._summary)(jnp.asarray(group)) for group in groups]
        except jax.errors.JAXTypeError as error:
            raise ProppaError(
                "summary runs on the device, so write it with jax.numpy, and use jnp.where in place of if."
            ) from error


class SummedComparison:
    """Independent sets of data, whose distances add. A trial that one has ruled out skips the rest."""

    def __init__(self, parts: Sequence[Comparison]) -> None:
        self._parts, self.executor = parts, parts[0].executor
        self.n_scales = sum(part.n_scales for part in parts)
        self.bytes_per_trial = sum(part.bytes_per_trial for part in parts)

    def distance(
        self, seed: jax.Array, params: Params, max_events: jax.Array, threshold: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Ending]:
        total, ending, used = jnp.zeros(()), Ending.of_no_events(), 0
        for part, own in zip(self._parts, self._seeds(seed), strict=True):
            runs = (ending.status == 0) & (total < threshold)
            budget, scales = jnp.where(runs, max_events, -1), weights[used : used + part.n_scales]
            distance, last = part.distance(own, params, budget, threshold, scales)
            total, ending = total + jnp.where(runs, distance, 0.0), followed_by(ending, last, runs)
            used += part.n_scales
        return total, ending

    def deviations(self, seed: jax.Array, params: Params, max_events: jax.Array) -> jax.Array:
        pairs = zip(self._parts, self._seeds(seed), strict=True)
        return jnp.concatenate([part.deviations(own, params, max_events) for part, own in pairs])

    def _seeds(self, seed: jax.Array) -> jax.Array:
        return path_seeds(seed, jnp.arange(len(self._parts)))


def _by_series(summary: Any) -> jax.Array:
    """Any tree of arrays, as (series, entry)."""
    leaves = [jnp.reshape(leaf, (len(leaf), -1)).astype(jnp.float64) for leaf in jax.tree.leaves(summary)]
    if not leaves:
        raise ProppaError("summary returned nothing. It should return an array of numbers.")
    return jnp.concatenate(leaves, axis=1)


def _residuals(summary: Any, target: Any) -> jax.Array:
    return jnp.where(jnp.isfinite(_by_series(target)), _by_series(summary) - _by_series(target), 0.0)


def _report_undefined(entries: np.ndarray) -> None:
    advice = "Missing cells reach summary as NaN, which functions such as jnp.nanmean skip."
    if not np.isfinite(entries).any():
        raise ProppaError(f"The summary of the data is not finite. {advice}")
    notify(f"{(~np.isfinite(entries)).sum()} undefined entries of the summary are left out. {advice}")


def _with_start_rows(network: Network, data: Observations) -> np.ndarray:
    """The data as the user wrote them, with the cells that serve as initial counts put back."""
    values = data.values.copy()
    for column, name in enumerate(data.columns):
        if name in network.species and name not in network.measured:
            start = data.starts[:, network.species.index(name)]
            values[:, 0, column] = np.where(np.isnan(start), values[:, 0, column], start)
    return values
