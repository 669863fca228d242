"""Join a step rule, an observer and an executor into a pure function of one path."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proppa_jax.errors import ProppaError
from proppa_jax.executors.batch import Runner
from proppa_jax.executors.program import Program
from proppa_jax.network.expressions import variable_name
from proppa_jax.network.network import Network
from proppa_jax.simulation import uncertainty
from proppa_jax.simulation.events import Eventful
from proppa_jax.simulation.generator import Generator, seeded
from proppa_jax.simulation.methods import STEP_RULES
from proppa_jax.simulation.observers import Observer
from proppa_jax.simulation.packed import stacked
from proppa_jax.simulation.rule import Ending, Start, at_time, unstacked
from proppa_jax.simulation.settling import Settler
from proppa_jax.simulation.status import Status
from proppa_jax.simulation.windows import just_after

PRECISIONS: dict[str, np.dtype] = {"double": np.dtype(np.float64), "single": np.dtype(np.float32)}


@dataclass(frozen=True)
class Options:
    """The choices that change the compiled code."""

    method: str = "ssa"
    precision: str = "double"
    uncertainty: str = "once"
    executor: str = "auto"
    burn_in: float | str = "auto"  # how long before time 0 a stationary start begins
    tolerance: float | None = None  # of an approximate method, if not its default


class Outcome(NamedTuple):
    records: list[jax.Array]
    ending: Ending
    result: Any  # what the observer returned


class _Path(NamedTuple):
    process: Any
    memory: Any
    noise: Generator | None


class PathSampler:
    """`redrawn` names the numbers that are drawn again after every jump."""

    def __init__(
        self, network: Network, observer: Observer, options: Options, redrawn: Collection[str] = ()
    ) -> None:
        self._network, self._observer = network, observer
        redraw = functools.partial(uncertainty.redraw, network, redrawn) if redrawn else None
        for name in set(redrawn) & set(network.variables):
            raise ProppaError(f"An event sets '{name}', so it cannot also be drawn after every jump.")
        is_exact = options.method == "ssa"
        rule: Any = STEP_RULES[options.method](
            network, PRECISIONS[options.precision], redraw if is_exact else options.tolerance
        )
        self._prepare = rule.prepare if is_exact else unstacked
        self._rule = Eventful(network, rule) if network.events else rule
        self.is_differentiable = rule.is_differentiable
        observer.columns.continuous = rule.is_continuous
        reads = self._rule.reads | observer.reads | observer.columns.reads
        self._numbers = [name for name in network.numbers if name in reads or redrawn or network.stationary]

        number, generator = np.float64(0), Generator(*np.zeros(2, np.uint64))  # type: ignore[arg-type]
        numbers = dict.fromkeys([*self._numbers, *map(variable_name, network.variables)], number)
        start = Start(numbers, np.zeros(len(network.species)), number, generator, np.int64(0))  # type: ignore
        noise = generator if observer.columns.is_noisy else None
        example = _Path(jax.eval_shape(self._prepare, start), observer.example_memory, noise)
        self._runner = Runner(
            self._program(), example, observer.example_cells, options.executor, self.is_differentiable
        )
        self.executor = self._runner.executor
        self._burn_in, self._settler = options.burn_in, None
        if network.stationary and options.burn_in == "auto":
            self._settler = Settler(network, unstacked(start), options.executor, redraw)
        # What a path needs beside its inputs and records.
        self.scratch_bytes = self._settler.bytes_per_path if self._settler else 0
        self.scratch_bytes += 8 * sum(
            np.size(leaf) for leaf in jax.tree.leaves(example.process) if leaf.shape
        )

    def __call__(
        self,
        seed: jax.Array,
        numbers: Mapping[str, Any],
        times: Any,
        max_events: Any,
        *,
        starts: jax.Array | None = None,
        since: Any = None,
        variables: Mapping[str, Any] | None = None,
        memory: Any = (),
        cells: Any = (),
    ) -> Outcome:
        """Run one path from time 0. `starts` replaces the model's initial counts where it is not NaN.

        With `since`, it goes on from that time: the events up to and at it are over, and have left
        the numbers that they change at `variables`.
        """
        network = self._network
        amounts = stacked(uncertainty.initial_amounts(network, numbers, seed))
        if starts is not None:
            amounts = jnp.where(jnp.isnan(starts), amounts, starts)
        if self._rule.is_continuous and not self._settler:
            counts = jnp.where((amounts >= 0) & (amounts < np.inf), amounts, np.nan)
        else:
            is_fixed = [uncertainty.has_fixed_start(network, species) for species in network.species]
            counts = uncertainty.as_count(amounts, np.array(is_fixed))
        if network.bounds:
            counts = jnp.where((counts >= network.limits[0]) & (counts <= network.limits[1]), counts, np.nan)
        present = {variable_name(name): (variables or numbers)[name] for name in network.variables}
        start = Start(
            numbers={**{name: numbers[name] for name in self._numbers}, **present},
            counts=counts,
            time=jnp.float64(0) if since is None else just_after(jnp.float64(since)),
            generator=seeded(seed, uncertainty.JUMP_STREAM),
            max_events=max_events,
        )
        noise = seeded(seed, uncertainty.NOISE_STREAM) if self._observer.columns.is_noisy else None
        path = _Path(start, memory, noise)
        if network.stationary:
            records, (ending, result) = self._run_settled(seed, path, times, cells)
        else:
            records, (ending, result) = self._runner(
                path._replace(process=self._prepare(start)), times, cells
            )
        status = jnp.where(jnp.isnan(counts).any(), np.int32(Status.BAD_INITIAL_COUNT), ending.status)
        return Outcome(records, ending._replace(status=status), result)

    def _run_settled(self, seed: jax.Array, path: _Path, times: Any, cells: Any) -> tuple[list, tuple]:
        """Start before time 0, early enough to be stationary by then."""
        start, before = path.process, Ending.of_no_events()
        if self._settler:
            counts, burn_in, before = self._settler(seed, start.numbers, start.counts, start.max_events)
            left = jnp.where(before.status == 0, start.max_events - before.n_events, -1)
            start = start._replace(counts=counts, time=-burn_in, max_events=left)
        else:
            start = start._replace(time=-jnp.float64(self._burn_in))
        # A blank row at time 0 clears the tallies of the burn-in.
        n_blank = int(bool(self._network.counted))
        times = jnp.pad(times, (n_blank, 0))
        cells = jax.tree.map(lambda column: jnp.pad(column, (n_blank, 0), constant_values=np.nan), cells)
        records, (ending, result) = self._runner(path._replace(process=self._prepare(start)), times, cells)
        ending = ending._replace(n_events=before.n_events + ending.n_events)
        ending = jax.tree.map(functools.partial(jnp.where, before.status == 0), ending, before)
        return [group[n_blank:] for group in records], (ending, result)

    def _program(self) -> Program:
        rule, observer = self._rule, self._observer

        def visit(path: _Path, time: jax.Array, cells: Any) -> tuple[_Path, Any, jax.Array]:
            values = at_time(rule.values(path.process), time)
            row, noise = observer.columns(values, path.noise)
            memory, records, stop = observer.visit(path.memory, values, row, cells)
            process = rule.restart_tallies(path.process)
            return _Path(process, memory, noise), records, stop | rule.failed(process)

        return Program(
            begin=lambda path: path._replace(process=rule.begin(path.process)),
            step=lambda path, until: path._replace(process=rule.step(path.process, until)),
            due=lambda path, until: rule.due(path.process, until),
            visit=visit,
            finish=lambda path: (rule.finish(path.process), observer.finish(path.memory)),
        )
