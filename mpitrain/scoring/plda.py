"""The two-covariance model: a speaker is y ~ N(mean, B), and each of their vectors is x ~ N(y, W)."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from mpitrain.formats.grouping import members
from mpitrain.job.activity import activity
from mpitrain.scoring.pairs import Factors

log = logging.getLogger(__name__)

MAX_ITERATIONS = 200
TOLERANCE = 1e-6
"""EM ends once an iteration gains fewer nats per vector."""


def diagonalise(between: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(A, ψ) with AWAᵀ = I and ABAᵀ = diag(ψ), the largest ψ first."""
    whiten = np.linalg.inv(np.linalg.cholesky(within))
    psi, rotation = np.linalg.eigh(whiten @ between @ whiten.T)
    return rotation[:, ::-1].T @ whiten, np.maximum(psi[::-1], 0)


@dataclass(frozen=True)
class Plda:
    """In Kaldi's form: u = A(x − mean) has W = I and B = diag(ψ)."""

    mean: np.ndarray
    transform: np.ndarray
    psi: np.ndarray

    def covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """(B, W)"""
        back = np.linalg.inv(self.transform)
        return (back * self.psi) @ back.T, back @ back.T

    def scales(self, u: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Kaldi's length normalisation of a mean of n vectors: the factor √(D / Σ u²/(ψ + 1/n))."""
        lengths = np.empty(len(u))
        for count in np.unique(counts):
            rows = slice(None) if (counts == count).all() else counts == count
            lengths[rows] = np.einsum("ij,ij,j->i", u[rows], u[rows], 1 / (self.psi + 1 / count))
        return np.sqrt(len(self.psi) / np.maximum(lengths, 1e-30))

    def factors(self, enrol: np.ndarray, test: np.ndarray, counts: np.ndarray, normalise: bool) -> Factors:
        """Σ ln N(t; e·nψ/(nψ+1), 1 + ψ/(nψ+1)) − ln N(t; 0, 1 + ψ), for rows in the space of u.

        The term in t² depends on n, so it takes one column for each n that occurs.
        """
        dim, psi = len(self.psi), self.psi
        sizes = np.unique(counts)
        left, right = np.zeros((len(enrol), dim + 1 + len(sizes))), np.ones((len(test), dim + 1 + len(sizes)))
        e, t = left[:, :dim], right[:, :dim]
        np.multiply(enrol, self.scales(enrol, counts)[:, None] if normalise else 1, out=e)
        np.multiply(test, self.scales(test, np.ones(len(test)))[:, None] if normalise else 1, out=t)
        for column, n in enumerate(sizes, start=dim + 1):
            rows = slice(None) if len(sizes) == 1 else counts == n
            shrink, variance = n * psi / (n * psi + 1), 1 + psi / (n * psi + 1)
            square = np.einsum("ij,ij,j->i", e[rows], e[rows], shrink**2 / variance)
            left[rows, dim] = (np.log((1 + psi) / variance).sum() - square) / 2
            left[rows, column] = 1
            e[rows] *= shrink / variance
            right[:, column] = np.einsum("ij,ij,j->i", t, t, (1 / (1 + psi) - 1 / variance) / 2)
        return left, right


def speaker_means(vectors: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the number of the vectors of each label, 0 to max(labels)."""
    counts = np.bincount(labels)
    sums = np.zeros((len(counts), vectors.shape[1]))
    for rows in members(labels):
        vectors[rows].sum(axis=0, dtype=np.float64, out=sums[labels[rows[0]]])
    return sums / np.maximum(counts, 1)[:, None], counts


@dataclass(frozen=True)
class Scatter:
    """All that LDA and EM need of a labelled set."""

    means: np.ndarray
    counts: np.ndarray
    within: np.ndarray
    """Σ (x − speaker's mean)(x − speaker's mean)ᵀ"""

    @classmethod
    def of(cls, vectors: np.ndarray, labels: np.ndarray) -> "Scatter":
        means, counts = speaker_means(vectors, labels)
        within = np.zeros((vectors.shape[1],) * 2)
        for start in range(0, len(vectors), 8192):
            residuals = vectors[start : start + 8192] - means[labels[start : start + 8192]]
            within += residuals.T @ residuals
        return cls(means, counts, within)

    @property
    def degrees_of_freedom(self) -> int:
        return int(self.counts.sum()) - len(self.counts)

    def shrunk_within(self, prior: float) -> np.ndarray:
        """The within-speaker covariance, as if `prior` more vectors had spread equally in all directions."""
        level = np.trace(self.within) / self.degrees_of_freedom / len(self.within)
        return (self.within + prior * level * np.eye(len(self.within))) / (self.degrees_of_freedom + prior)


def train_plda(scatter: Scatter) -> Plda:
    """Maximum likelihood by EM. Each step works where W = I and B is diagonal."""
    speakers, dim = scatter.means.shape
    n, total, freedom = scatter.counts[:, None], int(scatter.counts.sum()), scatter.degrees_of_freedom
    spread = np.linalg.eigvalsh(scatter.within)
    singular = spread[0] < 1e-8 * spread[-1]
    if singular:
        log.warning("PLDA: the within-speaker covariance is singular, so it is shrunk towards the identity.")
    residuals = scatter.shrunk_within(dim if singular else 0) * freedom
    mean = scatter.means.mean(axis=0)
    between, within = (scatter.means - mean).T @ (scatter.means - mean) / speakers, residuals / freedom
    last = -np.inf
    for _ in range(MAX_ITERATIONS):
        transform, psi = diagonalise(between, within)
        u = (scatter.means - mean) @ transform.T
        likelihood = np.linalg.slogdet(transform)[1] - (
            np.sum((transform @ residuals) * transform) + np.sum(np.log(psi + 1 / n) + u**2 / (psi + 1 / n))
        ) / (2 * total)
        if likelihood - last < TOLERANCE:
            break
        last = likelihood
        variance = psi / (n * psi + 1)
        y = n * variance * u
        shift, back = y.mean(axis=0), np.linalg.inv(transform)
        mean = mean + back @ shift
        between = back @ ((y - shift).T @ (y - shift) + np.diag(variance.sum(axis=0))) @ back.T / speakers
        error = (n * (u - y)).T @ (u - y) + np.diag((n * variance).sum(axis=0))
        within = (residuals + back @ error @ back.T) / total
        activity.beat()
    return Plda(mean, *diagonalise(between, within))


def supported_mean(before: np.ndarray, vectors: np.ndarray, voices: float) -> np.ndarray:
    """The vectors' mean, less the share of its move from `before` that so few voices could make by chance."""
    mean = vectors.mean(axis=0, dtype=np.float64)
    chance = vectors.var(axis=0, dtype=np.float64).sum() / max(voices - 1, 1e-9)
    return mean + (before - mean) * min(chance / (np.square(mean - before).sum() + 1e-30), 1)


def adapt_plda(
    plda: Plda, vectors: np.ndarray, within_share: float, between_share: float, voices: float = math.inf
) -> Plda:
    """Where unlabelled vectors vary more than the model expects, add shares of the excess to W and B.

    As in Kaldi, the move of the mean counts as variation. A sample of so many `voices` exceeds the model by
    chance too, in its widest direction by the factor (1 + √(dim / voices))² of Marchenko and Pastur.
    """
    between, within = plda.covariances()
    moved = vectors - plda.mean
    transform, ratios = diagonalise(moved.T @ moved / len(vectors), between + within)
    back = np.linalg.inv(transform)
    chance = (1 + math.sqrt(len(ratios) / voices)) ** 2
    excess = (back * np.maximum(ratios - chance, 0)) @ back.T
    adapted = diagonalise(between + between_share * excess, within + within_share * excess)
    return Plda(supported_mean(plda.mean, vectors, voices), *adapted)
