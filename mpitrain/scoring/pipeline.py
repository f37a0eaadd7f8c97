"""The one way from two sets of embeddings to their scores: a scorer, a cohort, and calibrations.

Every command and the export go through `Pipeline.finish`, so they cannot disagree.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mpitrain.formats.origin import Origin
from mpitrain.job.activity import activity
from mpitrain.scoring.calibration import Calibration
from mpitrain.scoring.durations import DurationCalibration, Lengths
from mpitrain.scoring.pairs import BLOCK, Array, Scorer, listed_pairs, namespace

LEAST_SECONDS = 0.3
"""Of speech, for any decision. A calibration may ask for more."""
NO_EVIDENCE = -0.001
"""Where a trial list needs a ratio that too little speech cannot give. It is below 0, which would accept."""


class Voices(NamedTuple):
    """A row for each recording or enrolled speaker."""

    vectors: Array
    seconds: Array
    """Of speech in all the utterances of which the vector is the mean; NaN or 0 if unknown."""
    counts: Array
    """Of those utterances."""

    @classmethod
    def single(cls, vectors: np.ndarray, seconds: np.ndarray | None = None) -> "Voices":
        known = np.full(len(vectors), np.nan) if seconds is None else np.asarray(seconds, np.float64)
        return cls(vectors, known, np.ones(len(vectors)))

    def mean(self) -> "Voices":
        vector = self.vectors.mean(axis=0, dtype=np.float64, keepdims=True)
        return Voices(vector, self.seconds.sum(keepdims=True), self.counts.sum(keepdims=True))


@dataclass(frozen=True)
class Cohort:
    """AS-norm: ½[(s − μₑ)/σₑ + (s − μₜ)/σₜ], over each side's `top` highest scores against these vectors."""

    vectors: np.ndarray
    top: int


class Side(NamedTuple):
    """What a trial needs of one side, beside its raw score."""

    seconds: Array
    counts: Array
    mean: Array = None
    deviation: Array = None
    """Of its highest cohort scores. NaN if these are all equal."""

    def at(self, rows: Array) -> "Side":
        return Side(*(None if column is None else column[rows] for column in self))


def _mean_and_deviation(highest: Array) -> tuple[Array, Array]:
    xp = namespace(highest)
    mean = xp.mean(highest, 1)
    centred = highest - mean[:, None]
    variance = xp.mean(centred * centred, 1)
    return mean, xp.where(variance > 1e-12 * mean * mean, xp.sqrt(variance), np.nan)


def _cohort_statistics(left: Array, right: np.ndarray, top: int) -> tuple[Array, Array]:
    columns = np.ascontiguousarray(right.T, np.float32)
    if not isinstance(left, np.ndarray):
        return _mean_and_deviation(namespace(left).sort(left @ columns)[:, -top:])
    statistics = np.empty((2, len(left)))
    step = max(1, 2**22 // len(right))
    for start in range(0, len(left), step):
        scores = left[start : start + step].astype(np.float32) @ columns
        scores.partition(-top, axis=1)
        statistics[:, start : start + step] = _mean_and_deviation(scores[:, -top:].astype(np.float64))
        activity.beat()
    return statistics[0], statistics[1]


@dataclass(frozen=True)
class Pipeline:
    name: str
    """The scorer's method: cosine, plda or dplda."""
    scorer: Scorer
    cohort: Cohort | None = None
    calibration: DurationCalibration | None = None
    """A model's own, which also has the thresholds for false-accept rates."""
    affine: Calibration | None = None
    """From a file of `mpitrain calibrate`."""
    origin: Origin = field(default_factory=dict)
    """Of its scores."""

    @property
    def is_calibrated(self) -> bool:
        return bool(self.calibration or self.affine)

    @property
    def uses_seconds(self) -> bool:
        return bool(self.calibration) or self.scorer.uses_seconds

    @property
    def least_seconds(self) -> float:
        """Of speech in an utterance."""
        return max(float(self.calibration.limits[0]) if self.calibration else 0.0, LEAST_SECONDS)

    def is_too_short(self, side: Side | Voices) -> Array:
        return (side.seconds > 0.0) & (side.seconds < side.counts * self.least_seconds)

    @cached_property
    def _projected_cohort(self) -> np.ndarray:
        assert self.cohort
        return self.scorer.project(self.cohort.vectors)

    def project(self, voices: Voices) -> Array:
        seconds = voices.seconds / voices.counts
        if not isinstance(voices.vectors, np.ndarray):
            return self.scorer.project(voices.vectors, seconds)
        # In blocks, to keep temporary arrays small.
        projected = np.empty((len(seconds), self.scorer.project(voices.vectors[:1]).shape[1]))
        for start in range(0, len(seconds), BLOCK):
            rows = slice(start, start + BLOCK)
            projected[rows] = self.scorer.project(voices.vectors[rows], seconds[rows])
        return projected

    def side(self, voices: Voices, projected: Array) -> Side:
        if self.cohort is None:
            return Side(voices.seconds, voices.counts)
        # The score of two single vectors is symmetric, so a test can be scored as an enrolment here.
        left, right = self.scorer.factors(projected, self._projected_cohort, voices.counts)
        top = min(self.cohort.top, len(right))
        return Side(voices.seconds, voices.counts, *_cohort_statistics(left, right, top))

    def finish(self, scores: Array, enrol: Side, test: Side) -> Array:
        """From the scorer's scores. The sides have a row for each trial, or one for all."""
        if self.cohort:
            scores = ((scores - enrol.mean) / enrol.deviation + (scores - test.mean) / test.deviation) / 2.0
        if self.calibration:
            scores = self.calibration(scores, Lengths(enrol.seconds, enrol.counts, test.seconds))
        if self.affine:
            scores = self.affine(scores[:, None])
        return scores

    def score_pairs(self, enrol: Voices, test: Voices, pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """For these rows of each side. NaN where a side's highest cohort scores are all equal."""
        left = self.project(enrol)
        right = left if test is enrol else self.project(test)
        scores = listed_pairs(self.scorer.factors(left, right, enrol.counts), *pairs)
        enrol_side = self.side(enrol, left)
        test_side = enrol_side if test is enrol else self.side(test, right)
        scores = self.finish(scores, enrol_side.at(pairs[0]), test_side.at(pairs[1]))
        scores[self.refused(enrol, test, pairs)] = NO_EVIDENCE
        return scores

    def refused(self, enrol: Voices, test: Voices, pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """For each pair, whether a side has too little speech for a calibrated ratio."""
        if not self.calibration:
            return np.zeros(len(pairs[0]), bool)
        return self.is_too_short(enrol)[pairs[0]] | self.is_too_short(test)[pairs[1]]
