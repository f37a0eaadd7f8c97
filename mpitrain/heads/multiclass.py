"""The class layer: plain softmax, or cosines with a margin."""

import math
from collections.abc import Mapping

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import MulticlassConfig
from mpitrain.optim.parameters import Slot

KERNEL, BIAS = "multiclass.kernel", "multiclass.bias"


def slots(config: MulticlassConfig, dim: int, classes: int) -> list[Slot]:
    """A row of the kernel for each class and sub-centre."""
    kernel = Slot.uniform(KERNEL, (classes * config.subcentres, dim), [dim])
    return [kernel, Slot(BIAS, (classes,))] if config.kind == "softmax" else [kernel]


def logits(config: MulticlassConfig, weights: Mapping[str, Tensor], embeddings: Tensor) -> Tensor:
    """Without the margin.  [n, dim] → [n, classes]"""
    if config.kind == "softmax":
        return tf.matmul(embeddings, weights[KERNEL], transpose_b=True) + weights[BIAS]
    unit = tf.math.l2_normalize
    cosines = tf.matmul(unit(embeddings, 1), unit(weights[KERNEL], 1), transpose_b=True)
    if config.subcentres > 1:
        classes = weights[KERNEL].shape[0] // config.subcentres
        cosines = tf.reduce_max(tf.reshape(cosines, [-1, classes, config.subcentres]), 2)
    return config.scale * cosines


def with_margin(kind: str, cosine: Tensor, margin: Tensor) -> Tensor:
    """am: cos θ − m. aam: cos(θ + m), and past θ = π − m the cosine itself, shifted to join it."""
    if kind == "am":
        return cosine - margin
    sine = tf.sqrt(tf.maximum(1.0 - cosine * cosine, 1e-12))
    turned = cosine * tf.cos(margin) - sine * tf.sin(margin)
    return tf.where(cosine > -tf.cos(margin), turned, cosine - (1.0 - tf.cos(margin)))


def losses(config: MulticlassConfig, scores: Tensor, labels: Tensor, margin: Tensor) -> Tensor:
    """Each row's cross-entropy over ln(classes), so that a uniform posterior gives 1.  [n, classes] → [n]"""
    if config.kind != "softmax":
        own = tf.gather(scores, labels, batch_dims=1)
        change = config.scale * with_margin(config.kind, own / config.scale, margin) - own
        scores += tf.one_hot(labels, scores.shape[1]) * change[:, None]
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores) / math.log(max(scores.shape[1], 2))
