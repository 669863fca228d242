"""The ABC methods of `infer`: their options, and the account that they give of a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from proppa_jax.api import arguments
from proppa_jax.api.simulate import simulation_options
from proppa_jax.errors import ProppaError
from proppa_jax.formats.settings import Settings
from proppa_jax.inference.abc import driver
from proppa_jax.inference.abc.cells import CellTables, DistributionComparison
from proppa_jax.inference.abc.comparison import (
    Comparison,
    RowComparison,
    SeriesTables,
    SummaryComparison,
    SummedComparison,
)
from proppa_jax.inference.abc.goal import Goal, Sample
from proppa_jax.inference.abc.trials import Problem, Trials
from proppa_jax.inference.journal import NO_JOURNAL, Journal
from proppa_jax.inference.posterior import Result
from proppa_jax.inference.program import ProgramComparison, ProgramSpace
from proppa_jax.inference.progress import Bar
from proppa_jax.inference.space import ParameterSpace
from proppa_jax.network.network import Network
from proppa_jax.network.observations import Observations
from proppa_jax.simulation.approximate.base import DEFAULT_TOLERANCE
from proppa_jax.simulation.failures import count_failures, failure_text
from proppa_jax.simulation.methods import CONTINUOUS_RULES, STEP_RULES
from proppa_jax.simulation.sampler import Options
from proppa_jax.simulation.uncertainty import check_fixed_starts

_LEAST_BUDGET, _BUDGET_PER_DRAW = 10**7, 10**4
_N_PARTICLES = 2000


@dataclass(frozen=True, kw_only=True)
class AbcOptions:
    """As the user gave them."""

    eps: float | str | None = None
    max_simulations: int | None = None
    summary: Callable[..., Any] | None = None
    distance: Callable[..., Any] | None = None
    min_acceptance: float = 0.002
    n_particles: int | None = None
    n_chains: int | None = None
    max_events: int | None = None
    burn_in: float | str = "auto"
    simulator: str = "ssa"
    tolerance: float | None = None
    precision: str = "double"
    executor: str = "auto"

    def __post_init__(self) -> None:
        for name, function in (("summary", self.summary), ("distance", self.distance)):
            if function is not None and not callable(function):
                raise ProppaError(f"{name} must be a function written with jax.numpy; found {function!r}.")


def fit_by_abc(
    network: Network,
    data: tuple[Observations, ...],
    settings: Settings,
    seed: int,
    bar: Bar,
    options: AbcOptions,
    journal: Journal = NO_JOURNAL,
) -> Result:
    method = arguments.choice("simulator", options.simulator, STEP_RULES)
    simulation = simulation_options(
        network, method, options.precision, "once", options.executor, options.burn_in, options.tolerance
    )
    if method not in CONTINUOUS_RULES:
        for part in data:
            check_fixed_starts(network, part.constants, part.starts)
    if options.summary or options.distance:
        # Compiled afresh, since a user's function may read a variable that has changed since the last call.
        tables = [
            (CellTables if part.snapshots else SeriesTables)(network, part, simulation) for part in data
        ]
        problem = _problem(
            network, [SummaryComparison(each, options.summary, options.distance) for each in tables]
        )
    else:
        problem = _default_problem(network, data, simulation)
    steps = {list(network.priors).index(name): step for name, step in settings.proposals.items()}
    result = _run(problem, settings, steps, seed, bar, options, journal)
    tolerance = {} if method == "ssa" else {"tolerance": simulation.tolerance or DEFAULT_TOLERANCE}
    return replace(result, attrs={**result.attrs, "simulator": method, **tolerance})


def fit_program_by_abc(
    space: ProgramSpace, settings: Settings, seed: int, bar: Bar, options: AbcOptions, journal: Journal
) -> Result:
    for name in ("simulator", "tolerance", "precision", "executor", "burn_in"):
        if getattr(options, name) != getattr(AbcOptions, name):
            raise ProppaError(
                f"A NumPyro program has no choice of {name}. Each Process in it names its method."
            )
    comparison = ProgramComparison(space, options.summary, options.distance)
    problem = Problem(space, comparison, partial(count_failures, None))
    return _run(problem, settings, {}, seed, bar, options, journal)


def _run(
    problem: Problem,
    settings: Settings,
    steps: Mapping[int, float],
    seed: int,
    bar: Bar,
    options: AbcOptions,
    journal: Journal,
) -> Result:
    method, n_samples, eps = settings.method, settings.n_samples, options.eps
    assert method is not None
    assert n_samples is not None
    budget = arguments.optional_whole_number("max_simulations", options.max_simulations)
    budget = budget or max(_LEAST_BUDGET, _BUDGET_PER_DRAW * n_samples)
    if eps is not None:
        settings = replace(
            settings, eps=None if eps == "auto" else arguments.real_number("eps", eps, 0, np.inf)
        )
    goal = Goal(
        n_samples=n_samples,
        eps=settings.eps,
        min_acceptance=arguments.real_number("min_acceptance", options.min_acceptance, 1e-12, 1),
        n_particles=arguments.optional_whole_number("n_particles", options.n_particles, least=2)
        or min(_N_PARTICLES, max(budget // 50, 10)),
        # Many chains fill the lanes, as long as each is still longer than their number.
        n_chains=arguments.chain_count(options.n_chains, n_samples, math.isqrt(n_samples)),
        proposals=steps,
    )
    max_events = arguments.optional_whole_number("max_events", options.max_events)
    return _result(goal, *driver.run(method, problem, goal, seed, budget, max_events, bar, journal))


def _problem(network: Network, parts: Sequence[Comparison]) -> Problem:
    comparison = parts[0] if len(parts) == 1 else SummedComparison(parts)
    return Problem(ParameterSpace(network.priors), comparison, partial(count_failures, network))


@lru_cache(maxsize=8)
def _default_problem(network: Network, data: tuple[Observations, ...], options: Options) -> Problem:
    def comparison(part: Observations) -> Comparison:
        if part.snapshots:
            return DistributionComparison(CellTables(network, part, options))
        return RowComparison(network, part, options)

    return _problem(network, [comparison(part) for part in data])


def _result(goal: Goal, sample: Sample, trials: Trials) -> Result:
    threshold = float(sample.threshold) if sample.threshold > np.finfo(float).tiny else 0.0
    problems, notices = [], []
    if goal.eps is not None and not sample.complete and threshold > goal.eps:
        problems.append(
            f"The threshold eps = {goal.eps:g} was not reached, because {sample.stopped}. "
            f"The draws are for a threshold of {threshold:.4g}."
        )
    elif not sample.complete:
        problems.append(
            f"The draws are worth fewer than the {goal.n_samples:,} asked for, because {sample.stopped}."
        )
    if trials.cut_off:
        notices.append(
            f"{trials.cut_off.total():,} of {trials.n_simulations:,} proposals were cut off, and count as "
            f"rejected: {failure_text(trials.cut_off)}."
        )
    if sample.cap_matters:
        problems.append(
            "The cap on events cut off plausible paths, which may bias the draws. Raise max_events."
        )
    distances = sample.draws.distances
    if goal.eps is None and goal.n_samples >= 100 and distances.min() == distances.max() > 0:
        problems.append(
            "The closest simulations all miss by one amount, so the model may be unable to give the data."
        )
    scaled = goal.eps is None and trials.weights.size > 0
    units = " in scaled units" if scaled else ""
    return Result(
        points=sample.draws.points.reshape(sample.n_chains, -1, sample.draws.points.shape[1]),
        statistics={"distance": sample.draws.distances.reshape(sample.n_chains, -1)},
        attrs={
            "eps": threshold,
            "acceptance_rate": float(sample.acceptance_rate),
            "stopped_because": sample.stopped,
            "n_simulations": trials.n_simulations,
            "n_cut_off": trials.cut_off.total(),
            "max_events": trials.max_events,
            "executor": trials.problem.comparison.executor,
            **({"scales": 1 / trials.weights} if scaled else {}),
            **sample.details,
        },
        report=(
            f"{trials.n_simulations:,} simulations; threshold {threshold:.4g}{units}, "
            f"with {sample.acceptance_rate:.2%} accepted. It stopped because {sample.stopped}."
        ),
        notices=notices,
        problems=problems,
    )
