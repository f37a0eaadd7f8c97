"""SpeechBrain's ECAPA-TDNN. It pads by reflection, and has batch norm after the merge and in attention."""

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import ModelConfig
from mpitrain.models import ecapa
from mpitrain.models.layers import Layers

MIN_FRAMES = 5
"""The widest layer reflects four frames."""


def _reflected(layers: Layers, x: Tensor, margin: int) -> Tensor:
    """Each row's real frames, mirrored about the first and the last.  [T, B, C] → [T + 2·margin, B, C]"""
    if layers.lengths is None:
        return tf.concat([tf.reverse(x[1 : margin + 1], [0]), x, tf.reverse(x[-margin - 1 : -1], [0])], 0)
    rows, times = tf.shape(x)[1], tf.abs(tf.range(-margin, tf.shape(x)[0] + margin))[:, None]
    times = tf.maximum(tf.minimum(times, 2 * (layers.lengths - 1) - times), 0)
    layers.lengths = layers.lengths + 2 * margin
    return tf.gather(tf.reshape(x, [-1, x.shape[2]]), times * rows + tf.range(rows))


def _tdnn(layers: Layers, name: str, x: Tensor, channels: int, taps: int = 1, dilation: int = 1) -> Tensor:
    if margin := dilation * (taps // 2):
        x = _reflected(layers, x, margin)
    return ecapa.tdnn(layers, name, x, channels, taps, dilation, padded=False)


def ecapa_speechbrain(layers: Layers, features: Tensor, config: ModelConfig) -> Tensor:
    # The first split of a block passes through unchanged, where WeSpeaker's last does.
    x = ecapa.levels(layers, features, config.width or 1024, _tdnn, first_split=1)
    x = _tdnn(layers, "frames.merge", x, x.shape[-1])
    if config.pooling == "statistics":
        return ecapa.embedding(layers, layers.statistics(x), config)
    return ecapa.embedding(layers, layers.attentive_statistics("frames.attention", x, normed=True), config)
