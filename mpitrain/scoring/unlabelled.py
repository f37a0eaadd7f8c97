"""Finding the speakers of many utterances by average linkage, for any model.

The cut lies between two cosines that the data itself shows: that of strangers, from random pairs, and that of
one speaker in one sitting, from the two halves of an utterance.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mpitrain.formats.grouping import members
from mpitrain.scoring.linkage import Clusters, link
from mpitrain.scoring.pairs import unit

CUT = 0.65
DOUBT = 0.4
LEAD = 0.2
"""All as shares of the way from the cosine of strangers to that of one sitting."""
STRANGERS = 0.25
"""The quantile of random pairs that stands for strangers, even if few people have most of the utterances."""
LEAST_SAME = 0.4
"""The mean is subtracted only as far as one sitting keeps this cosine. One speaker's mean is their voice."""
MOST_SIMILAR = 20
SAMPLE = 1000
MOST_COUNTED = 10_000
LEAST_OF_A_VOICE = 8
"""Vectors. Centred, a few of one speaker look like as many strangers."""
ROUGH_CUT = 0.25
"""For centred vectors without halves. It is low, so that it rather counts too few."""


@dataclass(frozen=True)
class Known:
    """For each utterance, what is known beforehand."""

    group: np.ndarray
    """From 0 without gaps. A group has one speaker."""
    place: np.ndarray
    """Different groups in one place are different people. −1 is no place."""
    named: np.ndarray
    """So are different groups that have names."""

    @classmethod
    def nothing(cls, count: int) -> "Known":
        return cls(np.arange(count), np.full(count, -1), np.zeros(count, bool))


@dataclass(frozen=True)
class Found:
    labels: np.ndarray
    similar: list[set[int]]
    """For each speaker, those who may be the same person."""
    sure: np.ndarray
    """For each utterance, whether it is clearly nearer to its own speaker than to any of those."""


def _same_sitting(halves: np.ndarray, origin: np.ndarray) -> float:
    """The cosine of two whole utterances. A half strays √2 times as far, in variance."""
    first, second = (unit(unit(halves[:, side]) - origin) for side in range(2))
    cosine = np.clip(np.median(np.einsum("ij,ij->i", first, second)), 1e-3, 1)
    return float(1 / (1 + (1 / cosine - 1) / np.sqrt(2)))


def _as_clusters(vectors: np.ndarray, known: Known) -> Clusters:
    placed = np.flatnonzero(known.place >= 0)
    shape = len(vectors), known.place.max() + 2
    places = sparse.csr_array((np.ones(len(placed), np.float32), (placed, known.place[placed])), shape)
    return Clusters(vectors, np.ones(len(vectors)), places, known.named).joined(known.group)


def _similar(speakers: Clusters, least: float) -> list[set[int]]:
    similar: list[set[int]] = [set() for _ in range(len(speakers))]
    for some, products in speakers.products(np.arange(len(speakers))):
        for speaker, row in zip(some.tolist(), products, strict=True):
            near = np.flatnonzero(row >= least)
            for other in near[np.argsort(-row[near])[:MOST_SIMILAR]].tolist():
                similar[speaker].add(other)
                similar[other].add(speaker)
    return similar


def _leads(
    vectors: np.ndarray, labels: np.ndarray, speakers: Clusters, similar: list[set[int]], cut: float
) -> np.ndarray:
    """Each utterance's mean cosine with the rest of its speaker, less that with the nearest similar one."""
    leads = np.full(len(vectors), np.inf)
    for rows in members(labels):
        speaker = labels[rows[0]]
        if similar[speaker]:
            cosines = vectors[rows] @ speakers.means[[speaker, *similar[speaker]]].T
            own = (len(rows) * cosines[:, 0] - 1) / (len(rows) - 1) if len(rows) > 1 else cut
            leads[rows] = own - cosines[:, 1:].max(axis=1)
    return leads


def independent_voices(embeddings: np.ndarray) -> float:
    """About how many speakers of equal shares would tell as much of their domain as these vectors do."""
    sample = embeddings[np.random.default_rng(0).permutation(len(embeddings))[:MOST_COUNTED]].astype(
        np.float32
    )
    vectors = unit(sample - sample.mean(axis=0))
    labels = link(_as_clusters(vectors, Known.nothing(len(vectors))), ROUGH_CUT)
    clusters = len(labels) ** 2 / np.square(np.bincount(labels)).sum()
    return float(max(min(clusters, len(embeddings) / LEAST_OF_A_VOICE), 1))


def cluster_utterances(embeddings: np.ndarray, halves: np.ndarray, known: Known) -> Found:
    """`halves` [some, 2, dim] are those of a sample of the utterances."""
    vectors = unit(embeddings.astype(np.float32))
    mean = vectors.mean(axis=0, dtype=np.float64)
    for kept in 0, *np.geomspace(0.01, 1, 40):
        origin = (1 - kept) * mean
        if (same := _same_sitting(halves, origin)) >= LEAST_SAME:
            break
    vectors = unit(vectors - origin.astype(np.float32))
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:SAMPLE]]
    pairs = (sample @ sample.T)[np.triu_indices(len(sample), 1)]
    strangers = min(float(np.quantile(pairs, STRANGERS)), 0.0) if len(pairs) else 0.0
    groups = _as_clusters(vectors, known)
    span = same - strangers
    cut = strangers + CUT * span
    joined = link(groups, cut)
    speakers = groups.joined(joined)
    similar = _similar(speakers, strangers + DOUBT * span)
    labels = joined[known.group]
    sure = known.named | (_leads(vectors, labels, speakers, similar, cut) >= LEAD * span)
    return Found(labels, similar, sure)
