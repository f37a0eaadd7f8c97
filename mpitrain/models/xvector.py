"""The x-vector: five unpadded frame layers, pooling, and two segment layers."""

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import ModelConfig
from mpitrain.models.layers import Layers

WINDOWS = (5, 1), (3, 2), (3, 3), (1, 1)
"""Taps and dilation of the layers before the wide one."""
MIN_FRAMES = 1 + sum((taps - 1) * dilation for taps, dilation in WINDOWS)


def xvector(layers: Layers, features: Tensor, config: ModelConfig) -> Tensor:
    width = config.width or 512
    dim = config.dim or width
    x = layers.enter(tf.transpose(features, [1, 0, 2]))
    for number, (taps, dilation) in enumerate(WINDOWS, 1):
        name = f"frames.{number}"
        x = layers.conv(name, x, width, taps, dilation=dilation, padded=False)
        x = layers.norm(f"{name}.norm", x, affine=False, rectified_with=layers.bias(name))
    x, bias = layers.conv("frames.5", x, round(width * 1500 / 512)), layers.bias("frames.5")
    if config.pooling == "attentive":
        x = layers.norm("frames.5.norm", x, affine=False, rectified_with=bias)
        pooled = layers.attentive_statistics("frames.attention", x)
    else:
        pooled = layers.pooled_norm("frames.5.norm", x, bias)
    first = layers.dense("segment.1", pooled, dim)
    if config.embedding_layer == 1:
        return first
    return layers.dense("segment.2", layers.norm("segment.1.norm", tf.nn.relu(first), affine=False), dim)
