"""A dev set's embeddings, and sums over its rows and pairs that are the same bits on any number of ranks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mpitrain.data.corpus import Corpus
from mpitrain.data.plan import Plan
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.scoring.metrics import eer_from_histograms

BLOCK = 512
BINS, BINS_PER_UNIT = 2**17, 4096
"""The histogram is uniform in asinh(score): bins of 0.0002 near zero, and room for scores of millions."""


@dataclass(frozen=True)
class DevSet:
    comm: Comm
    corpus: Corpus
    plan: Plan
    """The utterances as one batch. A speaker that training has not seen has a label beyond its classes."""
    embeddings: np.ndarray
    note: Callable[[str], None]
    """Logs a remark, once in a job."""

    def own_blocks(self, count: int) -> Iterator[range]:
        """This rank's blocks of so many rows."""
        for start in range(0, count, BLOCK)[self.comm.rank :: self.comm.size]:
            yield range(start, min(start + BLOCK, count))
            activity.beat()

    def total(self, values: Iterable[float]) -> float:
        """The exact sum of every rank's values. Collective."""
        return math.fsum(value for part in self.comm.collect(list(values)) for value in part)

    def pairs(
        self,
        score: Callable[[np.ndarray, np.ndarray], np.ndarray],
        loss: Callable[[np.ndarray, np.ndarray], float] = lambda scores, is_target: 0.0,
    ) -> tuple[float, float | None]:
        """The summed loss and the EER of all fair pairs, each taken once. Collective.

        `score` takes two arrays of rows. The scores are counted in a histogram, so memory does not grow.
        """
        labels, originals, count = self.plan.labels, self.plan.originals, len(self.plan)
        histograms, sums = np.zeros(2 * BINS, np.int64), []
        for rows in self.own_blocks(count):
            total, a = 0.0, np.array(rows)
            for left in range(rows.start, count, BLOCK):
                b = np.arange(left, min(left + BLOCK, count))
                fair = (a[:, None] < b) & (originals[a, None] != originals[b])
                scores, is_target = score(a, b)[fair], (labels[a, None] == labels[b])[fair]
                total += loss(scores, is_target)
                bins = np.clip(np.arcsinh(scores) * BINS_PER_UNIT + BINS // 2, 0, BINS - 1).astype(np.int64)
                histograms += np.bincount(bins + BINS * is_target, minlength=2 * BINS)
                activity.beat()
            sums.append(total)
        nontargets, targets = np.split(self.comm.sum_over_ranks(histograms), 2)
        if targets.any() and nontargets.any():
            return self.total(sums), eer_from_histograms(targets, nontargets)
        self.note(f"{self.corpus.path} has no EER: that takes two speakers, one with two utterances.")
        return self.total(sums), None
