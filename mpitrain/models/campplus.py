"""CAM++: a small ResNet that halves frequency three times, then densely connected layers over time.

Each dense layer adds a few channels, gated by the means of its input over the utterance and over a segment.
"""

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import ModelConfig
from mpitrain.models import resnet
from mpitrain.models.layers import Layers, as_float

BLOCKS = (12, 1), (24, 2), (16, 2)
"""The layers and the dilation of each dense block."""
SEGMENT_FRAMES = 100
"""At the halved frame rate: two seconds."""
DIM = 512


def _times(matrix: Tensor, x: Tensor) -> Tensor:
    """Mix the frames.  [S, T], [T, B, C] → [S, B, C]"""
    y = tf.matmul(matrix, tf.reshape(x, [tf.shape(x)[0], -1]))
    return tf.reshape(y, [tf.shape(matrix)[0], tf.shape(x)[1], x.shape[2]])


class _Segments:
    """The segments of one batch, which all dense layers share."""

    def __init__(self, layers: Layers, x: Tensor) -> None:
        times = tf.range(tf.shape(x)[0])
        numbers = tf.range((tf.shape(x)[0] + (SEGMENT_FRAMES - 1)) // SEGMENT_FRAMES)
        self._members = as_float(tf.equal(numbers[:, None], times // SEGMENT_FRAMES))
        self._mask = None if layers.lengths is None else layers.mask(x)
        real = tf.ones_like(times, tf.float32)[:, None, None] if self._mask is None else self._mask
        counts = _times(self._members, real)
        self._counts, self._total = tf.maximum(counts, 1.0), tf.reduce_sum(counts, 0)

    def context(self, x: Tensor) -> Tensor:
        """The utterance's mean plus each segment's.  [T, B, C] → [S, B, C]"""
        sums = _times(self._members, as_float(x) if self._mask is None else x * self._mask)
        return sums / self._counts + tf.reduce_sum(sums, 0) / self._total

    def gated(self, x: Tensor, gate: Tensor) -> Tensor:
        return tf.cast(as_float(x) * _times(tf.transpose(self._members), gate), x.dtype)


def _norm_relu_conv(layers: Layers, name: str, x: Tensor, channels: int) -> Tensor:
    return layers.conv(name, layers.norm(f"{name}.before", x, affine=True, relu=True), channels)


def _dense_layer(
    layers: Layers, name: str, x: Tensor, width: int, dilation: int, segments: _Segments
) -> Tensor:
    x = _norm_relu_conv(layers, f"{name}.enter", x, 4 * width)
    x = layers.norm(f"{name}.enter.norm", x, affine=True, relu=True)
    hidden = layers.conv(f"{name}.squeeze", segments.context(x), 2 * width) + layers.bias(f"{name}.squeeze")
    gate = layers.conv(f"{name}.excite", tf.nn.relu(hidden), width) + layers.bias(f"{name}.excite")
    return segments.gated(layers.conv(f"{name}.local", x, width, 3, dilation=dilation), tf.sigmoid(gate))


def campplus(layers: Layers, features: Tensor, config: ModelConfig) -> Tensor:
    width = config.width or 32
    x = resnet.conv_norm_relu(layers, "frames.stem", layers.enter(features)[..., None], width, 3)
    for stage in 1, 2:
        x = resnet.block(layers, f"frames.stage{stage}.block1", x, width, (1, 2))
        x = resnet.block(layers, f"frames.stage{stage}.block2", x, width, (1, 1))
    x = resnet.as_frames(resnet.conv_norm_relu(layers, "frames.reduce", x, width, 3, (1, 2)))
    x = resnet.conv_norm_relu(layers, "frames.tdnn", x, 4 * width, 5, (2, 1))
    segments = _Segments(layers, x)
    for number, (count, dilation) in enumerate(BLOCKS, 1):
        for layer in range(1, count + 1):
            new = _dense_layer(layers, f"frames.dense{number}.layer{layer}", x, width, dilation, segments)
            x = tf.concat([x, new], 2)
        x = _norm_relu_conv(layers, f"frames.transit{number}", x, x.shape[-1] // 2)
    x = layers.norm("frames.norm", x, affine=True, relu=True)
    if config.pooling == "attentive":
        pooled = layers.attentive_statistics("frames.attention", x)
    else:
        pooled = layers.statistics(x)
    embeddings = layers.dense("segment.1", pooled, config.dim or DIM, biased=False)
    return layers.norm("segment.1.norm", embeddings, affine=False)
