"""What rows of data say about the states worth keeping, worked out on the host."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from proppa_jax.errors import ProppaError
from proppa_jax.master_equation.events import influences
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in, symbol, tally_name, variable_name
from proppa_jax.network.network import Network

# Any subset of the monotone sums prunes correctly, and there can be exponentially many.
_MOST_SUMS = 64


def agrees(value: Any, cell: Any) -> Any:
    """Whether an exact column's value is the cell's, up to rounding. Any value agrees with a missing cell."""
    return (abs(value - cell) <= 1e-9 + 1e-13 * abs(cell)) | (cell != cell)


def counted_by(network: Network, columns: Sequence[str]) -> tuple[str, ...]:
    """The reactions whose firings the columns read."""
    measures = (measure for measure in network.measures if set(measure.columns) & set(columns))
    arguments = (argument for measure in measures for argument in measure.noise.arguments)
    read = network.sources(*(set(columns) - set(network.measured)), *names_in(*arguments))
    return tuple(reaction.name for reaction in network.counted if tally_name(reaction.name) in read)


def check_exact_columns(network: Network, columns: Sequence[str], exact: Mapping[int, Expr]) -> None:
    for place, column in exact.items():
        for name in sorted(influences(network, column) & network.priors.keys()):
            if not network.priors[name].is_discrete:
                raise ProppaError(
                    f"The column '{columns[place]}' has no noise but reads the parameter '{name}', so "
                    "the data are impossible at almost every value of it. Give the column a measure."
                )


def column_means(network: Network, columns: Sequence[str]) -> dict[int, Expr]:
    """The centre of each column, given the state."""
    means = {name: symbol(name) for name in columns}
    for measure in network.measures:
        first, *others = measure.noise.arguments
        centres = {
            "Distance": others,
            "LogNormal": [sympy.exp(first)],
            "Binomial": [sympy.Mul(first, *others)],
        }
        means.update(zip(measure.columns, centres.get(measure.noise.family, [first]), strict=True))
    return {place: network.expanded(means[name]) for place, name in enumerate(columns)}


class RowReader:
    def __init__(self, lattice: Lattice, columns: Sequence[str], exact: Mapping[int, Expr]) -> None:
        self._lattice, entries = lattice, set(lattice.entries)
        # A column that reads a named number may be overridden, so only these can rule states out.
        self.certain = {place: column for place, column in exact.items() if names_in(column) <= entries}
        self._forms = {p: form for p, column in self.certain.items() if (form := self._linear(column))}
        unsteady = {*lattice.network.priors, *map(variable_name, lattice.network.variables), TIME}
        self._means = {
            place: (lattice.entries.index(min(read)), mean)
            for place, mean in column_means(lattice.network, columns).items()
            if len(read := names_in(mean) & entries) == 1
            and not lattice.network.sources(*names_in(mean)) & unsteady
            and not names_in(mean.diff(symbol(*read))) & entries
            and mean.is_polynomial(symbol(*read))
        }
        self._sums: dict[tuple[int, ...], np.ndarray] = {}

    def compatible(self, states: np.ndarray, cells: np.ndarray) -> np.ndarray:
        values, fits = self._lattice.values({}, states.astype(float)), np.ones(len(states), bool)
        for place, column in self.certain.items():
            fits &= agrees(evaluate(column, values, np), cells[place])
        return fits

    def hints(self, numbers: Mapping[str, Any], rows: np.ndarray) -> np.ndarray:
        """The count of each entry that each row points to, or NaN."""
        hints = np.full((len(rows), len(self._lattice.entries)), np.nan)
        for place, (entry, mean) in sorted(self._means.items(), key=lambda item: item[0] in self.certain):
            at_zero, at_one = (
                evaluate(mean, {**numbers, self._lattice.entries[entry]: x}, np) for x in (0.0, 1.0)
            )
            counts = (rows[:, place] - at_zero) / (at_one - at_zero)
            hints[:, entry] = np.where(np.isfinite(counts), np.maximum(counts, 0), hints[:, entry])
        return hints

    def goals(self, rows: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """For each row, the next exact cells on the way: its own, or else those of a later row.

        Only reactions may lead to them, so they read no entry that an event has `changed` (row, entry).
        """
        goals = np.full(rows.shape, np.nan)
        goals[:, list(self._forms)] = rows[:, list(self._forms)]
        lasting = [
            place for place, (weights, _) in self._forms.items() if not weights[self._lattice.is_tally].any()
        ]
        for row in reversed(range(len(rows))):
            if row + 1 < len(rows) and np.isnan(goals[row]).all():
                goals[row, lasting] = goals[row + 1, lasting]
            goals[row, [p for p, (weights, _) in self._forms.items() if weights[changed[row]].any()]] = np.nan
        return goals

    def leading_to(self, goal: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A test that fails only for states from which no path can reach the `goal`.

        A weighted sum of the seen columns that no reaction lowers cannot pass its value at the goal.
        """
        seen = tuple(place for place in self._forms if not np.isnan(goal[place]))
        forms = np.array([self._forms[place][0] for place in seen]).reshape(-1, len(self._lattice.entries))
        if seen not in self._sums:
            self._sums[seen] = _never_lowered(self._lattice.changes @ forms.T)
        sums, ends = self._sums[seen], np.array([goal[place] - self._forms[place][1] for place in seen])
        weights, most = (sums @ forms).T, sums @ ends + np.abs(sums) @ (1e-6 + 1e-12 * np.abs(ends))
        return lambda states: (states @ weights <= most).all(axis=-1)

    def _linear(self, column: Expr) -> tuple[np.ndarray, float] | None:
        """The weights and the offset of a column that is linear in the state."""
        entries = list(map(symbol, self._lattice.entries))
        if not column.is_polynomial(*entries):
            return None
        slopes = [column.diff(entry) for entry in entries]
        if not all(slope.is_number for slope in slopes):
            return None
        return np.array(slopes, float), float(column.xreplace(dict.fromkeys(entries, 0)))


def _never_lowered(changes: np.ndarray) -> np.ndarray:
    """Weights w with changes @ w >= 0, which span all such, by the double description method."""
    n_columns = changes.shape[1]
    sums = np.vstack([np.eye(n_columns), -np.eye(n_columns)])

    def meeting(change: np.ndarray) -> Iterator[np.ndarray]:
        effects = np.round(sums @ change, 12)
        yield from sums[effects >= 0]
        for up in np.flatnonzero(effects > 0):
            for down in np.flatnonzero(effects < 0):
                mixed = effects[up] * sums[down] - effects[down] * sums[up]
                if np.abs(mixed).max() > 1e-9:
                    yield mixed / np.abs(mixed).max()

    for change in changes if n_columns else ():
        different = {tuple(np.round(weights, 9)): weights for weights in meeting(change)}
        sums = np.array(sorted(different.values(), key=np.count_nonzero)[:_MOST_SUMS]).reshape(-1, n_columns)
    return sums
