"""What all scoring methods share.

Each score is an inner product of one row made from the enrolment and one made from the test. So a trial
list, a cohort and a block of all pairs each need one routine, whatever the method.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mpitrain.job.activity import activity

BLOCK = 2048
"""Rows handled at once, to keep temporary arrays small."""

Factors = tuple[np.ndarray, np.ndarray]


class Scorer(Protocol):
    def project(self, embeddings: np.ndarray) -> np.ndarray:
        """Into the space in which pairs are scored. [n, dim] → [n, d], float64"""

    def factors(self, enrol: np.ndarray, test: np.ndarray, counts: np.ndarray) -> Factors:
        """For projected rows, (L, R) with score(i, j) = L[i]·R[j]. Row i is a mean of counts[i] vectors."""


def unit(rows: np.ndarray) -> np.ndarray:
    """Rows of length 1; a row of zeros stays as it is."""
    return rows / np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, rows), 1e-30))[:, None]


def all_pairs(scorer: Scorer, enrol: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Scores of projected rows. [n, d], [m, d] → [n, m]"""
    left, right = scorer.factors(enrol, test, np.ones(len(enrol)))
    return left @ right.T


@dataclass(frozen=True)
class Cosine:
    """scale · cos((a − mean)ᵀA, (b − mean)ᵀA) + offset, with A = I unless an LDA is given."""

    mean: np.ndarray | float = 0.0
    lda: np.ndarray | None = None
    scale: float = 1.0
    offset: float = 0.0

    def project(self, embeddings: np.ndarray) -> np.ndarray:
        centred = np.asarray(embeddings, np.float64) - self.mean
        return unit(centred if self.lda is None else centred @ self.lda)

    def factors(self, enrol: np.ndarray, test: np.ndarray, counts: np.ndarray) -> Factors:
        if (self.scale, self.offset) == (1, 0):
            return enrol, test
        left = np.column_stack([self.scale * enrol, np.full(len(enrol), self.offset)])
        return left, np.column_stack([test, np.ones(len(test))])


def project_rows(scorer: Scorer, vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`scorer.project(vectors[rows])`, without its temporary copies."""
    projected = np.empty((len(rows), scorer.project(vectors[:1]).shape[1]))
    for start in range(0, len(rows), BLOCK):
        projected[start : start + BLOCK] = scorer.project(vectors[rows[start : start + BLOCK]])
    return projected


def listed_pairs(factors: Factors, enrol: np.ndarray, test: np.ndarray) -> np.ndarray:
    """L[enrol[i]]·R[test[i]] for every i."""
    left, right = factors
    scores = np.empty(len(enrol))
    step = 256  # Both gathered blocks stay in the CPU's cache.
    for start in range(0, len(scores), step):
        part = slice(start, start + step)
        np.einsum(
            "ij,ij->i", left.take(enrol[part], axis=0), right.take(test[part], axis=0), out=scores[part]
        )
        activity.beat()
    return scores


def top_statistics(rows: np.ndarray, cohort: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation of the `top` highest of each row's scores against the cohort's factors."""
    columns = np.ascontiguousarray(cohort.T, np.float32)
    mean, deviation = np.empty((2, len(rows)))
    step = max(1, 2**22 // len(cohort))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        scores = rows[part].astype(np.float32) @ columns
        scores.partition(-top, axis=1)
        highest = scores[:, -top:].astype(np.float64)
        mean[part], deviation[part] = highest.mean(axis=1), highest.std(axis=1)
        activity.beat()
    return mean, deviation
