"""NUTS turned inside out: a chain is given one evaluation, and says which position it wants next.

Under `vmap`, a sampler that loops over a tree makes every chain wait for the deepest tree at each iteration.
Here each chain goes straight on to its next iteration. The algorithm is that of `inference/nuts.py`:
multinomial NUTS (Betancourt, 2017) with the iterative test for U-turns of Phan, Pradhan and Jankowiak (2019),
and jumps between modes. Momenta are in the coordinates that `Setup.spread` whitens.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtri
from numpyro.infer.hmc_util import dual_averaging

from proppa_jax.executors.host import Compiled
from proppa_jax.simulation.generator import path_seeds, seeded
from proppa_jax.workflow.search import product

_MOST_ENERGY_ERROR, _JUMP_DEGREES_OF_FREEDOM = 1000.0, 5
_, _average = dual_averaging()

# The columns of a report. The chain's position follows them, and then the one that it wants.
REPORTED = ("ended", "energy", "failure", "diverging", "cut_off", "n_steps", "step_size")


class Setup(NamedTuple):
    seed: Any
    spread: Any
    step_size: Any  # the first
    target_accept: Any  # or 0, to keep the step size
    n_modes: Any  # to jump between
    centres: Any  # (mode, parameter)
    spreads: Any
    inverses: Any
    log_volumes: Any


class _Point(NamedTuple):
    position: Any
    energy: Any
    failure: Any
    gradient: Any


class _End(NamedTuple):
    position: Any
    momentum: Any  # it points away from the rest of the trajectory
    gradient: Any


class _Span(NamedTuple):
    """Consecutive points of a trajectory."""

    pick: _Point
    log_weight: Any
    momentum: Any  # the sum


class _Tree(NamedTuple):
    tip: _End  # the end that grows
    tail: _End
    trunk: _Span
    branch: _Span  # the doubling in hand
    depth: Any
    n_leaves: Any  # of the branch
    n_steps: Any
    accepted: Any  # the sum of the probabilities
    energy: Any  # at the start
    marks: Any  # (depth, 2, parameter): the first momentum of each open subtree, and the sum before it


class Chain(NamedTuple):
    tree: _Tree
    wanted: Any
    is_jumping: Any
    n_ticks: Any
    step_size: Any
    averaging: Any


def begin(setup: Setup, starts: np.ndarray, max_tree_depth: int) -> Chain:
    """On the host, for a batch. A chain's first move is a jump to its start, which it always accepts."""
    vector, real, whole = np.zeros(starts.shape), np.zeros(len(starts)), np.zeros(len(starts), int)
    end, span = _End(vector, vector, vector), _Span(_Point(vector, real, real, vector), real, vector)
    marks = np.zeros((len(starts), max_tree_depth, 2, starts.shape[1]))
    tree = _Tree(end, end, span, span, whole, whole, whole, real, real, marks)
    averaging = (real, real, real, whole, np.log(3 * setup.step_size))
    return Chain(tree, starts, whole == 0, whole, setup.step_size, averaging)


def _advance(setup: Setup, chain: Chain, values: jax.Array) -> tuple[Chain, jax.Array]:
    size, df = len(chain.wanted), _JUMP_DEGREES_OF_FREEDOM
    n_random = 4 + df + size
    uniforms, _ = seeded(path_seeds(setup.seed, chain.n_ticks * n_random + jnp.arange(n_random)), 0).uniform()
    normals = ndtri(uniforms[4:])
    point, old = _Point(chain.wanted, values[0], values[1], values[2:]), chain.tree.trunk.pick

    tree, is_diverging, is_over = _grown(setup, chain, point, uniforms[:3])
    has_ended = is_over & ~chain.is_jumping
    adapts = has_ended & (setup.target_accept > 0)
    averaging = _average(setup.target_accept - tree.accepted / tree.n_steps, chain.averaging)
    averaging = _chosen(adapts, averaging, chain.averaging)
    step_size = jnp.where(adapts, jnp.exp(jnp.clip(averaging[0], -60, 10)), chain.step_size)

    log_ratio = old.energy - point.energy + _log_proposal(setup, old) - _log_proposal(setup, point)
    landed = _chosen((chain.n_ticks == 0) | (jnp.log(uniforms[3]) < log_ratio), point, old)
    here = _chosen(chain.is_jumping, landed, tree.trunk.pick)
    report = jnp.array(
        [
            *(has_ended, here.energy, here.failure, is_diverging, is_diverging * point.failure, tree.n_steps),
            jnp.exp(jnp.clip(averaging[1], -60, 10)),
        ],
        float,
    )

    # The normals make a jump or a momentum, never both: a tree that is planted before a jump is replaced.
    tree = _chosen(chain.is_jumping | has_ended, _planted(here, normals[df:], tree.marks), tree)
    is_jumping, target = has_ended & (setup.n_modes > 1), (uniforms[3] * setup.n_modes).astype(int)
    offset = product(setup.spreads[target], normals[df:]) * jnp.sqrt(df / jnp.square(normals[:df]).sum())
    leap = step_size * product(setup.spread, _kicked(setup, tree.tip.momentum, tree.tip.gradient, step_size))
    wanted = jnp.where(is_jumping, setup.centres[target] + offset, tree.tip.position + leap)
    after = Chain(tree, wanted, is_jumping, chain.n_ticks + 1, step_size, averaging)
    return after, jnp.concatenate([report, here.position, wanted])


advance = Compiled(jax.vmap(_advance))


def _planted(point: _Point, momentum: jax.Array, marks: jax.Array) -> _Tree:
    """The momentum's law is symmetric, so the first doubling needs no choice of direction."""
    tip, tail = (_End(point.position, each, point.gradient) for each in (momentum, -momentum))
    trunk, branch = _Span(point, 0.0, momentum), _Span(point, -jnp.inf, 0 * momentum)
    return _Tree(tip, tail, trunk, branch, 0, 0, 0, 0.0, point.energy + _dot(momentum, momentum) / 2, marks)


def _grown(setup: Setup, chain: Chain, point: _Point, uniforms: jax.Array) -> tuple[_Tree, Any, Any]:
    """The tree with one more leaf, whether that diverged, and whether the trajectory is over."""
    tree = chain.tree
    momentum = _kicked(setup, tree.tip.momentum, tree.tip.gradient + point.gradient, chain.step_size)
    error = point.energy + _dot(momentum, momentum) / 2 - tree.energy
    error = jnp.where(jnp.isnan(error), jnp.inf, error)
    is_diverging, tip = error > _MOST_ENERGY_ERROR, _End(point.position, momentum, point.gradient)
    log_weight = jnp.logaddexp(tree.branch.log_weight, -error)
    pick = _chosen(jnp.log(uniforms[0]) < -error - log_weight, point, tree.branch.pick)
    branch = _Span(pick, log_weight, tree.branch.momentum + momentum)

    # A subtree of 2 ** (level + 1) leaves opens and closes at multiples of its length.
    lengths = 2 ** np.arange(1, len(tree.marks) + 1)
    opens, closes = tree.n_leaves % lengths == 0, (tree.n_leaves + 1) % lengths == 0
    marks = jnp.where(opens[:, None, None], jnp.stack([momentum, tree.branch.momentum]), tree.marks)
    is_broken = is_diverging | (closes & _turns(marks[:, 0], momentum, branch.momentum - marks[:, 1])).any()
    tree = tree._replace(
        tip=tip,
        branch=branch,
        n_leaves=tree.n_leaves + 1,
        n_steps=tree.n_steps + 1,
        accepted=tree.accepted + jnp.exp(jnp.minimum(-error, 0.0)),
        marks=marks,
    )

    is_whole = ~is_broken & (tree.n_leaves == 1 << tree.depth)
    pick = _chosen(jnp.log(uniforms[1]) < log_weight - tree.trunk.log_weight, pick, tree.trunk.pick)
    total, reverses = tree.trunk.momentum + branch.momentum, uniforms[2] < 0.5
    doubled = tree._replace(
        tip=_chosen(reverses, tree.tail, tip),
        tail=_chosen(reverses, tip, tree.tail),
        trunk=_Span(
            pick, jnp.logaddexp(log_weight, tree.trunk.log_weight), jnp.where(reverses, -total, total)
        ),
        branch=_Span(pick, -jnp.inf, 0 * total),
        depth=tree.depth + 1,
        n_leaves=0,
    )
    is_last = _turns(-tree.tail.momentum, momentum, total) | (doubled.depth == len(marks))
    return _chosen(is_whole, doubled, tree), is_diverging, is_broken | (is_whole & is_last)


def _kicked(setup: Setup, momentum: jax.Array, gradient: jax.Array, step_size: jax.Array) -> Any:
    return momentum - step_size / 2 * (setup.spread * gradient[:, None]).sum(axis=0)


def _turns(first: jax.Array, last: jax.Array, total: jax.Array) -> jax.Array:
    inner = total - (first + last) / 2
    return (_dot(first, inner) <= 0) | (_dot(last, inner) <= 0)


def _log_proposal(setup: Setup, point: _Point) -> jax.Array:
    """Of an even mixture of Student distributions at the modes."""
    df, whitened = _JUMP_DEGREES_OF_FREEDOM, product(setup.inverses, point.position - setup.centres)
    falls = -(df + len(point.position)) / 2 * jnp.log1p(_dot(whitened, whitened) / df) - setup.log_volumes
    return logsumexp(jnp.where(jnp.arange(len(falls)) < setup.n_modes, falls, -jnp.inf))


def _dot(left: Any, right: Any) -> jax.Array:
    return (left * right).sum(axis=-1)


def _chosen(condition: Any, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
