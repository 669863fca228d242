"""A density that remembers its values, so that a search on the host can resume wherever it was killed."""

import numpy as np

from proppa_jax.inference.density import Density, Evaluation
from proppa_jax.inference.journal import Journal, Rows


def remembered(density: Density, journal: Journal) -> Density:
    """For a search that starts again in each attempt, and asks the same questions up to where it was."""
    return _Remembered(density, journal.carrying()) if journal.is_kept else density


class _Remembered(Density):
    def __init__(self, density: Density, journal: Journal) -> None:
        vars(self).update(vars(density))
        self._journal, self._rows = journal, Rows(journal.recall())
        questions = self._rows.filled[0] if self._rows.size else ()
        self._known = {question.tobytes(): row for row, question in enumerate(questions)}

    def __call__(self, position: np.ndarray, horizon: float = np.inf, jacobian: float = 1.0) -> Evaluation:
        question = np.append(position, [horizon, jacobian])
        if (row := self._known.get(question.tobytes())) is not None:
            known = Evaluation(*(np.array(field[row]) for field in self._rows.filled[1]))
            unknown = np.full(len(self.likelihood.times), np.nan)
            return known if self.likelihood.is_one_path else known._replace(pointwise=unknown)
        answer = super().__call__(position, horizon, jacobian)
        # Snapshots have a term for each cell, but a search reads only those of a single path.
        terms = answer.pointwise[: None if self.likelihood.is_one_path else 0]
        self._rows.append((question, tuple(answer._replace(pointwise=terms))))
        self._journal.keep(self._rows.filled)
        return answer
