"""The DPLDA head in training: a score for every pair of embeddings, and its weighted logistic loss."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.optim.parameters import Slot, Weights
from mpitrain.scoring.dplda import NORM_EPSILON, from_two_covariance

SCORER = ("dplda.P", "dplda.Q", "dplda.c", "dplda.k")


def slots(dim: int, head_dim: int, piggyback: bool) -> list[Slot]:
    shapes = (head_dim, head_dim), (head_dim, head_dim), (head_dim,), ()
    mixture = ("dplda.alpha", "dplda.beta") if piggyback else ()
    return [
        Slot("dplda.norm.mean", (dim,), kind="statistic"),
        Slot("dplda.norm.variance", (dim,), kind="statistic", fill=1.0),
        Slot.uniform("dplda.affine.kernel", (dim, head_dim), [dim]),
        Slot("dplda.affine.bias", (head_dim,)),
        *(Slot(name, shape, decays=False) for name, shape in zip(SCORER, shapes, strict=True)),
        *(Slot(name, (), fill=0.5, decays=False) for name in mixture),
    ]


def default_scorer(head_dim: int, scale: float) -> Weights:
    """The log-likelihood ratio of unit covariances between and within speakers, times `scale`."""
    scorer = from_two_covariance(np.zeros(head_dim), np.eye(head_dim), np.eye(head_dim))
    return {f"dplda.{name}": np.asarray(scale * array, np.float32) for name, array in scorer.items()}


def project(weights: Mapping[str, Tensor], embeddings: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Batch norm, an affine map, and length √d.  [n, dim] → [n, d]"""
    standard = (embeddings - mean) * tf.math.rsqrt(variance + NORM_EPSILON)
    x = tf.matmul(standard, weights["dplda.affine.kernel"]) + weights["dplda.affine.bias"]
    return math.sqrt(x.shape[1]) * tf.math.l2_normalize(x, 1, epsilon=1e-6)


def pair_scores(weights: Mapping[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    """s(x, y) = xᵀPy + xᵀQx + yᵀQy + cᵀ(x + y) + k.  [n, d], [m, d] → [n, m]"""
    p, q, c, k = (weights[name] for name in SCORER)
    # Using the symmetric part gives a symmetric gradient, so P and Q stay symmetric.
    p, q = (p + tf.transpose(p)) / 2, (q + tf.transpose(q)) / 2

    def own(z: Tensor) -> Tensor:
        return tf.reduce_sum((tf.matmul(z, q) + c) * z, 1)

    return tf.matmul(tf.matmul(x, p), y, transpose_b=True) + own(x)[:, None] + own(y) + k


def threshold(p_target: float) -> float:
    """τ, the score at which both decisions cost the same."""
    return math.log((1 - p_target) / p_target)


def pair_prices(labels: np.ndarray, originals: np.ndarray, p_target: float) -> tuple[float, float]:
    """What one ordered target pair and one nontarget pair count: p / (H·targets), (1 − p) / (H·nontargets).

    Pairs from one utterance do not count, and a kind of pair that does not occur gets 0.
    """

    def equal_pairs(*keys: np.ndarray) -> int:
        return int(np.square(np.unique(np.stack(keys), axis=1, return_counts=True)[1]).sum())

    targets = equal_pairs(labels) - equal_pairs(labels, originals)
    nontargets = len(labels) ** 2 - equal_pairs(originals) - targets
    entropy = -p_target * math.log(p_target) - (1 - p_target) * math.log(1 - p_target)
    return (
        p_target / (entropy * targets) if targets else 0.0,
        (1 - p_target) / (entropy * nontargets) if nontargets else 0.0,
    )


def pair_losses(scores: Tensor, is_target: Tensor, prices: Tensor, p_target: float) -> Tensor:
    """softplus(τ − s) for a target pair and softplus(s − τ) for another, each times its price."""
    excess = scores - threshold(p_target)
    return tf.where(is_target, prices[0], prices[1]) * tf.nn.softplus(tf.where(is_target, -excess, excess))
