"""The search of `inference/modes.py` for a chunk of posteriors at once.

Each round asks for one point from every descent that is still going, so none waits for another's iterations.
"""

from typing import Any, NamedTuple

import numpy as np

from proppa_jax.inference import modes as single
from proppa_jax.workflow.lanes import Lanes

MOST_MODES = 8
_SCREENING_ROUNDS = 8


class Candidates(NamedTuple):
    positions: np.ndarray  # (candidate, parameter)
    effort: np.ndarray  # in proportion to the cost of each, or zero

    @property
    def widths(self) -> np.ndarray:
        return self.positions.std(axis=0)


class Modes(NamedTuple):
    """With axes (fit, mode), heaviest first. Those beyond a fit's `n_modes` mean nothing."""

    position: np.ndarray
    energy: np.ndarray
    spread: np.ndarray  # a factor of the Laplace approximation's covariance
    n_modes: np.ndarray
    has_more: np.ndarray  # (fit,): whether there was no room for all


def find_modes(lanes: Lanes, candidates: Candidates, horizons: np.ndarray, thorough: np.ndarray) -> Modes:
    """`horizons` (fit, stage) end the early rows that half of the starts fit first, if there are stages."""
    n_fits, n_routes = len(horizons), 2 if horizons.size else 1
    screened = [_screened(lanes, candidates, np.full(n_fits, np.inf))]
    screened += [_screened(lanes, candidates, first) for first in horizons.T[:1]]
    # With axes (fit, start). Starts that take the early rows first alternate with the others.
    order = np.stack([np.argsort(each, kind="stable") for each in screened], axis=-1)
    is_usable = np.isfinite(np.sort(np.stack(screened, axis=-1), axis=1)).reshape(n_fits, -1)
    ends = candidates.positions[order.reshape(n_fits, -1)[:, : single.MOST_STARTS]]
    energies, going = np.full(ends.shape[:2], np.inf), np.ones(n_fits, bool)
    wave = single.MOST_STARTS if horizons.size else single.FEWEST_STARTS
    for first in range(0, single.MOST_STARTS, wave):
        fits, starts = np.nonzero(going[:, None] & is_usable[:, first : first + wave])
        starts += first
        for horizon in horizons.T:
            early = fits[starts % n_routes > 0], starts[starts % n_routes > 0]
            ends[early] = descend(lanes, early[0], ends[early], horizon[early[0]])[0]
        ends[fits, starts], energies[fits, starts] = descend(lanes, fits, ends[fits, starts], np.inf)
        going &= thorough | ((energies < energies.min(axis=1, keepdims=True) + 0.1).sum(axis=1) < 3)
    return _distinct(lanes, ends, energies, candidates.widths)


def descend(
    lanes: Lanes, owners: np.ndarray, position: np.ndarray, horizon: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """BFGS with a backtracking line search, from each row of `position`."""
    (n, size), horizons, position = position.shape, np.broadcast_to(horizon, len(position)), position.copy()
    energy, _, gradient = lanes(owners, position, horizons)
    inverse, step = np.zeros((n, size, size)), np.zeros((n, size))
    n_moves, n_flat, n_halvings = np.zeros((3, n), int)
    is_fresh, is_going = np.ones(n, bool), np.isfinite(energy)

    def aim(rows: np.ndarray) -> None:
        fresh = rows[is_fresh[rows]]
        inverse[fresh] = np.eye(size) / np.maximum(np.linalg.norm(gradient[fresh], axis=1), 1)[:, None, None]
        full = -product(inverse[rows], gradient[rows])
        step[rows] = full / np.maximum(np.abs(full).max(axis=1, keepdims=True) / single.LONGEST_STEP, 1)
        n_halvings[rows] = 0

    aim(np.arange(n))
    while (rows := np.flatnonzero(is_going)).size:
        there = lanes(owners[rows], position[rows] + step[rows], horizons[rows])
        slope = (gradient[rows] * step[rows]).sum(axis=1)
        is_lower = (slope < 0) & (there.energy <= energy[rows] + 1e-4 * slope)
        moved, held = rows[is_lower], rows[~is_lower]

        change = there.gradient[is_lower] - gradient[moved]
        inverse[moved] = _updated(inverse[moved], step[moved], change, is_fresh[moved])
        n_flat[moved] = np.where(energy[moved] - there.energy[is_lower] < single.FLAT, n_flat[moved] + 1, 0)
        position[moved] += step[moved]
        energy[moved], gradient[moved], is_fresh[moved] = (
            there.energy[is_lower],
            there.gradient[is_lower],
            False,
        )
        n_moves[moved] += 1
        is_going[moved] = (n_flat[moved] < 2) & (n_moves[moved] < single.MOST_ITERATIONS)

        step[held] /= 2
        n_halvings[held] += 1
        stuck = held[(n_halvings[held] == single.MOST_HALVINGS) | ~(-slope[~is_lower] >= single.FLAT / 50)]
        is_going[stuck], is_fresh[stuck] = ~is_fresh[stuck], True
        aim(np.concatenate([moved, stuck]))
    return position, energy


def product(matrices: Any, vectors: Any) -> Any:
    """Term by term, so that no rounding depends on the size of the batch. JAX's arrays serve too."""
    return sum(matrices[..., axis] * vectors[..., axis, None] for axis in range(vectors.shape[-1]))


def _updated(inverse: np.ndarray, step: np.ndarray, change: np.ndarray, is_fresh: np.ndarray) -> np.ndarray:
    """An estimate that proves too small is first scaled up, which the plain update is slow to do."""
    curvature = (step * change).sum(axis=1)[:, None, None]
    bent = product(inverse, change)
    along = (bent * change).sum(axis=1)[:, None, None]
    scale = np.where(is_fresh[:, None, None], curvature / along, np.clip(curvature / along, 1, 10))
    cross = scale * step[:, :, None] * bent[:, None, :]
    square = (1 + scale * along / curvature) * step[:, :, None] * step[:, None, :]
    updated = scale * inverse + (square - cross - cross.mT) / curvature
    is_sound = (curvature > 0) & np.isfinite(updated).all(axis=(1, 2), keepdims=True)
    return np.where(is_sound, updated, 2 * inverse)


def _screened(lanes: Lanes, candidates: Candidates, horizons: np.ndarray) -> np.ndarray:
    """The energy of each candidate for each fit, or infinity if it costs far more than every good one."""
    positions, effort = candidates
    energies = np.full((len(horizons), len(positions)), np.inf)
    for done, group in enumerate(np.array_split(np.argsort(effort, kind="stable"), _SCREENING_ROUNDS)):
        is_good = energies < energies.min(axis=1, keepdims=True) + single.CLOSE
        is_judged = is_good.any(axis=1) & (done >= _SCREENING_ROUNDS // 4)
        most = np.where(is_judged, single.EFFORT_RATIO * np.where(is_good, effort, 0).max(axis=1), np.inf)
        # Neighbouring lanes get the same candidate, whose solves take about the same steps.
        places, fits = np.nonzero(~(effort[group, None] > most))
        energies[fits, group[places]] = lanes(fits, positions[group[places]], horizons[fits]).energy
    return energies


def _distinct(lanes: Lanes, ends: np.ndarray, energies: np.ndarray, widths: np.ndarray) -> Modes:
    n_fits, _, size = ends.shape
    position, energy = np.zeros((n_fits, MOST_MODES, size)), np.full((n_fits, MOST_MODES), np.inf)
    spread = np.tile(np.eye(size), (n_fits, MOST_MODES, 1, 1))
    is_left = np.isfinite(energies) & (energies <= energies.min(axis=1, keepdims=True) + 10 + 2 * size)
    for mode in range(MOST_MODES):
        if not (fits := np.flatnonzero(is_left.any(axis=1))).size:
            break
        best = np.where(is_left, energies, np.inf)[fits].argmin(axis=1)
        position[fits, mode], energy[fits, mode] = ends[fits, best], energies[fits, best]
        spread[fits, mode] = _laplace_spread(lanes, fits, position[fits, mode], widths)
        offsets = ends - position[:, mode, None]
        is_left &= ~(np.linalg.norm(product(np.linalg.inv(spread[:, mode, None]), offsets), axis=-1) < 2)
        is_left[fits, best] = False
        # On a plateau descents stop anywhere, with no ridge between them.
        fits, starts = np.nonzero(is_left)
        between = position[fits, mode] + np.array([0.25, 0.5, 0.75])[:, None, None] * offsets[fits, starts]
        is_left[fits, starts] = ~(lanes(fits, between).energy < energies[fits, starts] + 0.5).all(axis=0)
    log_mass = np.linalg.slogdet(spread)[1] - energy
    count = (log_mass > log_mass.max(axis=1, keepdims=True) + np.log(single.NEGLIGIBLE)).sum(axis=1)
    order = np.arange(n_fits)[:, None], np.argsort(-log_mass, kind="stable")
    return Modes(
        position[order], energy[order], spread[order], count, is_left.any(axis=1) & (count == MOST_MODES)
    )


def _laplace_spread(lanes: Lanes, fits: np.ndarray, position: np.ndarray, widths: np.ndarray) -> np.ndarray:
    spread = np.tile(np.diag(np.minimum(widths, 1e-2)), (len(fits), 1, 1))
    owners, centres = fits.repeat(lanes.size), position.repeat(lanes.size, axis=0)
    for _ in range(3):
        slopes = _curvatures(lanes, owners, centres, 0.2 * spread.mT.reshape(centres.shape)) / 0.2
        spread = single.refined_spread(spread, slopes.reshape(spread.shape), widths)
    return spread


def _curvatures(lanes: Lanes, owners: np.ndarray, centres: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The Hessian times each step. Beside a region of no density, a step shrinks or keeps to one side."""
    found, rows = np.zeros(steps.shape), np.arange(len(steps))
    for scale in (1.0, 0.1, 0.01):
        sides = lanes(owners[rows], centres[rows] + np.array([scale, -scale])[:, None, None] * steps[rows])
        found[rows] = (sides.gradient[0] - sides.gradient[1]) / (2 * scale)
        is_walled = ~np.isfinite(sides.energy).all(axis=0)
        rows, signs = rows[is_walled], (np.isfinite(sides.energy[:, is_walled]) * [[1], [-1]]).sum(axis=0)
    # Where there is no density the gradient is zero, so `found` holds half of the other side's.
    found[rows] = 2 * found[rows] - signs[:, None] * lanes(owners[rows], centres[rows]).gradient / scale
    return np.nan_to_num(found)
