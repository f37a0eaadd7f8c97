"""ECAPA-TDNN: three squeeze-and-excitation Res2 blocks, merged and pooled with attention."""

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import ModelConfig
from mpitrain.models.layers import Layers, as_float, rectify

SPLITS = 8
DIM = 192


def _tdnn(layers: Layers, name: str, x: Tensor, channels: int, taps: int = 1, dilation: int = 1) -> Tensor:
    x = layers.conv(name, x, channels, taps, dilation=dilation)
    return layers.norm(f"{name}.norm", x, affine=True, rectified_with=layers.bias(name))


def _add_gated(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return tf.cast(as_float(x) + as_float(y) * gate, x.dtype)


def _block(layers: Layers, name: str, x: Tensor, dilation: int) -> Tensor:
    width = x.shape[-1]
    parts = tf.split(_tdnn(layers, f"{name}.enter", x, width), SPLITS, axis=2)
    for index in range(SPLITS - 1):
        mixed = parts[index] + parts[index - 1] if index else parts[index]
        parts[index] = _tdnn(layers, f"{name}.split{index + 1}", mixed, width // SPLITS, 3, dilation)
    y = _tdnn(layers, f"{name}.leave", tf.concat(parts, 2), width)
    squeezed = tf.nn.relu(layers.dense(f"{name}.squeeze", layers.mean(y), 128))
    return layers.fused(_add_gated, x, y, tf.sigmoid(layers.dense(f"{name}.excite", squeezed, width)))


def ecapa(layers: Layers, features: Tensor, config: ModelConfig) -> Tensor:
    width = config.width or 512
    x = _tdnn(layers, "frames.stem", layers.enter(tf.transpose(features, [1, 0, 2])), width, 5)
    levels = []
    for number, dilation in enumerate((2, 3, 4), 1):
        x = _block(layers, f"frames.block{number}", x, dilation)
        levels.append(x)
    merged = layers.conv("frames.merge", tf.concat(levels, 2), min(3 * width, 1536))
    merged = layers.fused(rectify, merged, layers.bias("frames.merge"))
    if config.pooling == "statistics":
        pooled = layers.statistics(merged)
    else:
        pooled = layers.attentive_statistics("frames.attention", merged)
    return layers.dense("segment.1", layers.norm("segment.norm", pooled, affine=True), config.dim or DIM)
