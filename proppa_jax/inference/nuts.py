"""The No-U-Turn sampler (Hoffman and Gelman, 2014), on NumPyro's tree builder and adaptation.

Chains move in the coordinates that make the main mode a standard normal, so a short warm-up is enough.
If other modes hold mass too, each iteration also proposes a jump between them.
"""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import IntegratorState, build_tree, euclidean_kinetic_energy, warmup_adapter

from proppa_jax.executors.host import Compiled, interruptibly
from proppa_jax.formats.trees import storable
from proppa_jax.inference.density import Density, Evaluation
from proppa_jax.inference.journal import NO_JOURNAL, CarriedGenerator, Journal, Rows
from proppa_jax.inference.modes import Mode
from proppa_jax.inference.progress import Bar

_JUMP_DEGREES_OF_FREEDOM = 5
# A trajectory's error in energy is taken as this many times that of one step.
_STEPS_PER_ERROR = 4

storable(Evaluation)
storable(Mode)


@storable
@dataclass(frozen=True)
class Tuning:
    n_chains: int
    n_draws: int  # in each chain
    n_warmup: int
    target_accept: float
    max_tree_depth: int
    thinning: int = 1
    adapts_metric: bool = True


@storable
class Draw(NamedTuple):
    position: Any
    at: Evaluation
    statistics: dict[str, Any]


class _State(NamedTuple):
    whitened: Any
    at: Evaluation
    adaptation: Any


class _Kernel:
    """One iteration, compiled once for all chains and every starting mode."""

    def __init__(
        self, density: Density, n_warmup: int, target_accept: float, max_tree_depth: int, adapts_metric: bool
    ) -> None:
        self._density, self._n_warmup, self._max_tree_depth = density, n_warmup, max_tree_depth
        begin, self._adapt = warmup_adapter(
            n_warmup, adapt_mass_matrix=adapts_metric, dense_mass=True, target_accept_prob=target_accept
        )
        first = jax.jit(
            lambda: begin((jnp.zeros(density.size),), jax.random.key(0), 0.5)._replace(rng_key=None)
        )
        self.first_adaptation = jax.tree.map(np.asarray, first())
        self.step = Compiled(self._step)

    def _step(self, state: _State, index: Any, seed: Any, centre: Any, spread: Any) -> tuple[_State, Any]:
        # The tree carries a gradient without looking inside it, so the whole evaluation rides there.
        def leapfrog(step_size: jax.Array, inverse_mass: jax.Array, last: Any) -> IntegratorState:
            whitened, momentum, _, at = last
            momentum = momentum - step_size / 2 * (at.gradient @ spread)
            whitened = whitened + step_size * (inverse_mass @ momentum)
            at = self._density.traced(centre + spread @ whitened)
            return IntegratorState(whitened, momentum - step_size / 2 * (at.gradient @ spread), at.energy, at)

        adaptation = state.adaptation
        momentum_key, tree_key = jax.random.split(jax.random.key(seed))
        momentum = adaptation.mass_matrix_sqrt @ jax.random.normal(momentum_key, state.whitened.shape)
        first = IntegratorState(state.whitened, momentum, state.at.energy, state.at)
        tree = build_tree(
            leapfrog,
            euclidean_kinetic_energy,
            first,
            adaptation.inverse_mass_matrix,
            adaptation.step_size,
            tree_key,
            max_tree_depth=self._max_tree_depth,
        )
        statistics = {
            "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
            "diverging": tree.diverging,
            "energy": tree.z_proposal_energy,
            "failure": jnp.maximum(tree.z_left_grad.failure, tree.z_right_grad.failure),
            "lp": -tree.z_proposal_pe,
            "n_steps": tree.num_proposals,
            "step_size": adaptation.step_size,
        }

        def adapted() -> Any:
            rate, mass = statistics["acceptance_rate"], adaptation.inverse_mass_matrix
            if self._density.may_jump:
                # No step is short enough to smooth a jump, so a trajectory that meets one says nothing of
                # the step size. A single step rarely meets it.
                ends = first, leapfrog(adaptation.step_size, mass, first)
                before, after = (end.potential_energy + euclidean_kinetic_energy(mass, end.r) for end in ends)
                rate = jnp.maximum(rate, jnp.exp(-_STEPS_PER_ERROR * jnp.abs(after - before)))
            return self._adapt(index, rate, (tree.z_proposal,), adaptation)

        following = jax.lax.cond(index < self._n_warmup, adapted, lambda: adaptation)
        return _State(tree.z_proposal, tree.z_proposal_grad, following), statistics


_kernel_for = lru_cache(maxsize=8)(_Kernel)


def sample(
    density: Density,
    modes: Sequence[Mode],
    tuning: Tuning,
    rng: np.random.Generator,
    bar: Bar,
    journal: Journal = NO_JOURNAL,
) -> Draw:
    """Draws as one tree of arrays with axes (chain, draw)."""
    kernel = _kernel_for(
        density, tuning.n_warmup, tuning.target_accept, tuning.max_tree_depth, tuning.adapts_metric
    )
    centre, spread = modes[0].position, modes[0].spread
    n_iterations = tuning.n_warmup + tuning.n_draws * tuning.thinning
    streams, done, stop = rng.spawn(tuning.n_chains), np.zeros(tuning.n_chains), threading.Event()
    structure = jax.tree.structure(_State(0, Evaluation(0, 0, 0, 0), kernel.first_adaptation))
    parts = [
        journal.part(f"chain {chain}").carrying(CarriedGenerator(stream))
        for chain, stream in enumerate(streams)
    ]

    def begin(stream: np.random.Generator) -> tuple[Any, ...]:
        """A chain's leaves of state, seeds, number of iterations so far, and draws."""
        state = _State(*_start(density, modes[0], stream), kernel.first_adaptation)
        return jax.tree.leaves(state), stream.integers(2**63, size=n_iterations), 0, None

    starts = [part.recall() or begin(stream) for part, stream in zip(parts, streams, strict=True)]
    done[:] = [start[2] for start in starts]
    bar.stage("Compiling")
    example = jax.tree.unflatten(structure, starts[0][0])
    step = kernel.step.for_arguments(example, np.int64(0), np.int64(0), centre, spread)

    def run(chain: int) -> Draw:
        leaves, seeds, first, so_far = starts[chain]
        state, stream, draws = jax.tree.unflatten(structure, leaves), streams[chain], Rows(so_far)
        for index in range(first, n_iterations):
            if stop.is_set():
                break
            sampling = index >= tuning.n_warmup
            if sampling and len(modes) > 1 and (jumped := _jump(density, modes, state, stream)):
                state = state._replace(whitened=np.linalg.solve(spread, jumped[0] - centre), at=jumped[1])
            state, statistics = step(state, np.int64(index), seeds[index], centre, spread)
            position = centre + spread @ np.asarray(state.whitened)
            if sampling and (n_iterations - 1 - index) % tuning.thinning == 0:
                draws.append(Draw(position, state.at, statistics))
            parts[chain].keep((jax.tree.leaves(state), seeds, index + 1, draws.filled))
            done[chain] = index
            bar.update(done.mean() / n_iterations, "" if sampling else "warming up")
        return draws.filled

    bar.stage(f"{tuning.n_chains} chains")
    try:
        return _stacked(interruptibly(run, range(tuning.n_chains), min(tuning.n_chains, os.cpu_count() or 1)))
    finally:
        stop.set()


def _start(density: Density, mode: Mode, rng: np.random.Generator) -> tuple[np.ndarray, Evaluation]:
    """Spread out, so that R-hat means something, but not onto a cliff."""
    offset = 1.5 * rng.normal(size=density.size)
    while (
        not (at := density(mode.position + mode.spread @ offset)).energy < mode.energy + 10 + 3 * density.size
    ):
        offset = offset / 2
    return offset, at


def _jump(
    density: Density, modes: Sequence[Mode], state: _State, rng: np.random.Generator
) -> tuple[np.ndarray, Evaluation] | None:
    """An independence Metropolis step from an even mixture of Student distributions at the modes."""
    df = _JUMP_DEGREES_OF_FREEDOM

    def log_proposal(position: np.ndarray) -> float:
        falls = (-(df + density.size) / 2 * np.log1p(mode.distance(position) ** 2 / df) for mode in modes)
        return np.logaddexp.reduce(
            [f - np.linalg.slogdet(m.spread)[1] for f, m in zip(falls, modes, strict=True)]
        )

    old, target = (
        modes[0].position + modes[0].spread @ np.asarray(state.whitened),
        modes[int(rng.integers(len(modes)))],
    )
    new = target.position + target.spread @ rng.normal(size=density.size) * np.sqrt(df / rng.chisquare(df))
    at = density(new)
    log_ratio = float(state.at.energy) - at.energy + log_proposal(old) - log_proposal(new)
    return (new, at) if -rng.exponential() < log_ratio else None


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
