"""The modes of a posterior, found with no help from the user, and the Gaussian that fits each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import optax

from proppa_jax.inference.density import Density, Evaluation
from proppa_jax.inference.progress import Bar

_CANDIDATES_PER_PARAMETER, _MOST_CANDIDATES = 64, 512
FEWEST_STARTS, MOST_STARTS = 6, 24
MOST_ITERATIONS, MOST_HALVINGS = 200, 25
LONGEST_STEP = 2.0
FLAT = 1e-6
EARLY_SHARES = (0.15, 0.3, 0.6)
CLOSE, EFFORT_RATIO = 10, 30
# A mode with less than this share of the mass cannot move a posterior summary.
NEGLIGIBLE = 1e-3

_LBFGS = optax.scale_by_lbfgs()
_restart, _direction = jax.jit(_LBFGS.init), jax.jit(_LBFGS.update)

Objective = Callable[[np.ndarray], Evaluation]


@dataclass(frozen=True)
class Mode:
    position: np.ndarray
    energy: float
    spread: np.ndarray  # a factor of the Laplace approximation's covariance

    @property
    def log_mass(self) -> float:
        return float(np.linalg.slogdet(self.spread)[1]) - self.energy

    def distance(self, position: np.ndarray) -> float:
        """In standard deviations."""
        return float(np.linalg.norm(np.linalg.solve(self.spread, position - self.position)))


def find_modes(density: Density, rng: np.random.Generator, bar: Bar) -> list[Mode]:
    """The modes that matter, heaviest first. There are none if no point tried has any density."""
    candidates = draw_candidates(density, rng)
    horizons = _horizons(density)
    starts = _best_starts(density, candidates, horizons, bar)
    bar.stage("Finding the mode")
    ends: list[tuple[float, np.ndarray]] = []
    for position, route in starts:
        for horizon in route:
            position, energy = descend(partial(density, horizon=horizon), position)
        ends.append((energy, position))
        bar.update(len(ends) / len(starts), "")
        energies = np.array([energy for energy, _ in ends])
        # One path through a rugged landscape is no evidence that its end is the lowest.
        if not horizons and len(ends) >= FEWEST_STARTS and (energies < energies.min() + 0.1).sum() >= 3:
            break
    return distinct_modes(density, [end for end in ends if np.isfinite(end[0])], candidates.std(axis=0))


def distinct_modes(
    density: Density, ends: Sequence[tuple[float, np.ndarray]], widths: np.ndarray
) -> list[Mode]:
    modes: list[Mode] = []
    for energy, position in sorted(ends, key=lambda end: end[0]):
        if modes and energy > modes[0].energy + 10 + 2 * density.size:
            break
        if not any(mode.distance(position) < 2 or _joined(density, mode, position, energy) for mode in modes):
            modes.append(Mode(position, energy, laplace_spread(density, position, widths)))
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass + np.log(NEGLIGIBLE)]


def descend(objective: Objective, position: np.ndarray) -> tuple[np.ndarray, float]:
    """L-BFGS. The line search runs on the host, so that the likelihood is compiled only once."""
    here, memory, is_fresh, n_flat = objective(position), _restart(position), True, 0
    for _ in range(MOST_ITERATIONS):
        if not np.isfinite(here.energy) or n_flat == 2:
            break
        direction, memory = _direction(here.gradient, memory, position)
        if found := _line_search(objective, position, here, -np.asarray(direction)):
            n_flat = n_flat + 1 if here.energy - found[1].energy < FLAT else 0
            (position, here), is_fresh = found, False
        elif is_fresh:
            break
        else:
            memory, is_fresh = _restart(position), True
    return position, float(here.energy)


def laplace_spread(objective: Objective, position: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """From differences of the gradient. No direction comes out wider than `widths`, the prior's."""
    spread = np.diag(np.minimum(widths, 1e-2))
    # Each pass steps by a fraction of the last one's spread, which suits any scale and correlation.
    for _ in range(3):
        slopes = [_curvature(objective, position, 0.2 * axis) / 0.2 for axis in spread.T]
        spread = refined_spread(spread, np.array(slopes), widths)
    return spread


def refined_spread(spread: np.ndarray, slopes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The rows of `slopes` are the Hessian times the columns of `spread`. Both may be stacks."""
    hessian = spread.mT @ slopes.mT
    values, axes = np.linalg.eigh((hessian + hessian.mT) / 2)
    floor = np.square((spread @ axes) / widths[:, None]).sum(axis=-2) / len(widths)
    return spread @ axes / np.sqrt(np.maximum(np.abs(values), floor))[..., None, :]


def _curvature(objective: Objective, position: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The Hessian times `step`. Beside a region of no density, the step shrinks or keeps to one side."""
    for scale in (1.0, 0.1, 0.01):
        ahead, behind = objective(position + scale * step), objective(position - scale * step)
        if np.isfinite(ahead.energy + behind.energy):
            return (ahead.gradient - behind.gradient) / (2 * scale)
    side, sign = (ahead, 1) if np.isfinite(ahead.energy) else (behind, -1)
    return sign * (side.gradient - objective(position).gradient) / scale * np.isfinite(side.energy)


def _line_search(
    objective: Objective, position: np.ndarray, here: Evaluation, step: np.ndarray
) -> tuple[np.ndarray, Evaluation] | None:
    if not here.gradient @ step < 0:
        return None
    step = step * min(1.0, LONGEST_STEP / np.abs(step).max())
    for _ in range(MOST_HALVINGS):
        there = objective(position + step)
        if there.energy <= here.energy + 1e-4 * (here.gradient @ step):
            return position + step, there
        step = step / 2
        if -here.gradient @ step < FLAT / 100:
            break
    return None


def _joined(density: Density, mode: Mode, position: np.ndarray, energy: float) -> bool:
    """Whether no ridge lies between the two, as on a plateau where descents stop anywhere."""
    between = (mode.position + share * (position - mode.position) for share in (0.25, 0.5, 0.75))
    return all(density(point).energy < energy + 0.5 for point in between)


def draw_candidates(density: Density, rng: np.random.Generator) -> np.ndarray:
    """Draws from the prior. A vague one is mostly absurd, so half are drawn in towards its middle."""
    n = min(_MOST_CANDIDATES, _CANDIDATES_PER_PARAMETER * max(density.size, 2))
    positions = density.prior_positions(rng, n)
    middle, widths = np.median(positions, axis=0), np.maximum(positions.std(axis=0), 1e-300)
    # Where the prior covers it, a value near 1 is likelier than the prior's own middle.
    middle = np.where((widths > 10) & (np.abs(middle) < 2 * widths), 0.0, middle)
    reach = np.minimum(widths, rng.choice([1.0, 3.0, 6.0], (n // 2, 1)))
    positions[: n // 2] = np.where(
        widths > 1, middle + reach * rng.normal(size=reach.shape), positions[: n // 2]
    )
    return positions


def _horizons(density: Density) -> list[float]:
    """A single path that is fitted to many cycles has many false modes, which its first rows do not."""
    times = density.likelihood.times
    return np.unique(np.quantile(times, EARLY_SHARES)).tolist() if density.likelihood.is_one_path else []


def _best_starts(
    density: Density, candidates: np.ndarray, horizons: list[float], bar: Bar
) -> list[tuple[np.ndarray, list[float]]]:
    """Starts, each with the horizons to descend through. Those that take the early rows first alternate."""
    bar.stage("Searching the prior")
    whole, early = np.full((2, len(candidates)), np.inf)
    effort = density.likelihood.effort(density.params(candidates))
    effort = np.zeros(len(candidates)) if effort is None else effort
    later = density.likelihood.times > min(horizons, default=np.inf)
    for done, index in enumerate(np.argsort(effort, kind="stable")):
        # Rates far above those of every good point so far cost the most, and a descent can still reach them.
        good = effort[whole < whole.min() + CLOSE]
        if done >= len(candidates) // 4 and good.size and effort[index] > EFFORT_RATIO * good.max():
            break
        result = density(candidates[index])
        whole[index] = result.energy
        early[index] = result.energy + result.pointwise[later].sum() if np.isfinite(result.energy) else np.inf
        bar.update(done / len(candidates), "")
    routes = [(whole, [np.inf]), *([(early, [*horizons, np.inf])] if horizons else [])]
    ranked = [(np.argsort(energies), energies, route) for energies, route in routes]
    return [
        (candidates[order[rank]], route)
        for rank in range(MOST_STARTS // len(routes))
        for order, energies, route in ranked
        if np.isfinite(energies[order[rank]])
    ]
