"""The scores that rank 0 keeps, and what each arrival of new ones says of the proposal in use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.importance.proposal import Variances, variances
from mpitrain.parameters import Weights

if TYPE_CHECKING:
    from mpitrain.importance.sweep import Scored

SCORES, STEPS = "sampling/scores", "sampling/steps"


class ScoreTable:
    def __init__(self, count: int, max_age: int, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` are those of a checkpoint, or of a new run."""
        self._max_age = max_age
        self.scores = np.array(arrays.get(SCORES, np.full(count, np.nan, np.float32)))
        """Gradient norms; NaN where there is none."""
        self.steps = np.array(arrays.get(STEPS, np.zeros(count, np.int64)))
        """Of the parameters that gave each."""

    def arrays(self) -> Weights:
        return {SCORES: self.scores, STEPS: self.steps}

    def add(self, results: Sequence["Scored"]) -> list[int]:
        """Returns the rows whose score is not finite. They lose their earlier one."""
        broken = []
        for step, rows, squares, _ in results:
            finite = np.isfinite(squares)
            self.scores[rows], self.steps[rows] = np.where(finite, np.sqrt(squares), np.nan), step
            broken += np.array(rows)[~finite].tolist()
        return sorted(set(broken))

    def fresh(self, step: int) -> np.ndarray:
        """The scores, with NaN for those that are too old."""
        return np.where(step - self.steps <= self._max_age, self.scores, np.nan)


def estimate_variances(results: Sequence["Scored"], rates: np.ndarray) -> Variances | None:
    """New norms against the rates that older ones gave, so that staleness counts against the proposal.

    |μ|² is the mean of gᵢ·gⱼ over all i and j. Within a task, the terms with i ≠ j add up to |Σg|² − Σ|g|².
    """
    rows, squares, products, pairs = [], [], 0.0, 0
    for result in results:
        finite = np.isfinite(result.squares)
        rows.append(np.array(result.rows)[finite])
        squares.append(np.array(result.squares)[finite])
        products += result.total_square - squares[-1].sum()
        pairs += len(rows[-1]) * (len(rows[-1]) - 1)
    if not pairs:
        return None
    found, count = np.concatenate(squares), len(rates)
    mean_square = max((found.mean() + (count - 1) * products / pairs) / count, 0.0)
    return variances(found, rates[np.concatenate(rows)], float(mean_square))
