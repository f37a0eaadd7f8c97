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


class _Segments:
    """The segments of one batch, which all dense layers share. Sums and copies are matrix products."""

    def __init__(self, layers: Layers, x: Tensor) -> None:
        self._frames, self._rows = (x.shape[axis] or tf.shape(x)[axis] for axis in (0, 1))
        self._count = (self._frames + (SEGMENT_FRAMES - 1)) // SEGMENT_FRAMES
        members = tf.equal(tf.range(self._count)[:, None], tf.range(self._frames) // SEGMENT_FRAMES)
        self._members = tf.cast(members, x.dtype)
        self._mask = None if layers.lengths is None else layers.mask(x)
        real = tf.ones([self._frames, 1]) if self._mask is None else tf.squeeze(self._mask, 2)
        counts = tf.matmul(as_float(members), real)[:, :, None]
        self._each, self._all = 1 / tf.maximum(counts, 1.0), 1 / tf.reduce_sum(counts, 0)
        self._shapes: dict[tuple[bool, int], tuple[Tensor, Tensor]] = {}

    def _times(self, x: Tensor, to_frames: bool) -> Tensor:
        """[T, B, C] → [S, B, C], or back."""
        if (key := (to_frames, x.shape[2])) not in self._shapes:
            before, after = (self._count, self._frames) if to_frames else (self._frames, self._count)
            self._shapes[key] = tf.stack([before, -1]), tf.stack([after, self._rows, x.shape[2]])
        flat, shape = self._shapes[key]
        return tf.reshape(tf.matmul(self._members, tf.reshape(x, flat), transpose_a=to_frames), shape)

    def context(self, x: Tensor) -> Tensor:
        """The utterance's mean plus each segment's.  [T, B, C] → [S, B, C]"""
        sums = as_float(self._times(x if self._mask is None else x * self._mask, to_frames=False))
        return sums * self._each + tf.reduce_sum(sums, 0) * self._all

    def gated(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * self._times(tf.cast(gate, x.dtype), to_frames=True)


def _dense_layer(
    layers: Layers, name: str, x: Tensor, width: int, dilation: int, segments: _Segments
) -> Tensor:
    x = resnet.conv_norm_relu(layers, f"{name}.enter", x, 4 * width, 1)
    hidden = tf.nn.relu(layers.small_dense(f"{name}.squeeze", segments.context(x), 2 * width))
    gate = tf.sigmoid(layers.small_dense(f"{name}.excite", hidden, width))
    return segments.gated(layers.conv(f"{name}.local", x, width, 3, dilation=dilation), gate)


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
        stack = None
        for layer in range(1, count + 1):
            name = f"frames.dense{number}.layer{layer}"
            stack, x = layers.stacked_norm(f"{name}.enter.before", stack, x)
            x = _dense_layer(layers, name, x, width, dilation, segments)
        _, x = layers.stacked_norm(f"frames.transit{number}.before", stack, x)
        x = layers.conv(f"frames.transit{number}", x, x.shape[-1] // 2)
    x = layers.norm("frames.norm", x, affine=True, relu=True)
    if config.pooling == "attentive":
        pooled = layers.attentive_statistics("frames.attention", x)
    else:
        pooled = layers.statistics(x)
    embeddings = layers.dense("segment.1", pooled, config.dim or DIM, biased=False)
    return layers.norm("segment.1.norm", embeddings, affine=False)
