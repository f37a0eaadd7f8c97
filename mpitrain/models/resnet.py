"""ResNet34 over the time-frequency image, pooled over time."""

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import ModelConfig
from mpitrain.models.layers import Layers

BLOCKS = 3, 4, 6, 3
DIM = 256


def _block(layers: Layers, name: str, x: Tensor, channels: int) -> Tensor:
    stride, lengths = channels // x.shape[-1], layers.lengths
    y = layers.conv(f"{name}.1", x, channels, 3, strides=(stride, stride))
    y = layers.norm(f"{name}.1.norm", y, affine=True, relu=True)
    if stride > 1:
        layers.lengths = lengths  # The shortcut starts from the block's input again.
        x = layers.conv(f"{name}.skip", x, channels, strides=(stride, stride))
        x = layers.norm(f"{name}.skip.norm", x, affine=True)
    y = layers.conv(f"{name}.2", y, channels, 3)
    return layers.norm(f"{name}.2.norm", y, affine=True, residual=x, relu=True)


def resnet34(layers: Layers, features: Tensor, config: ModelConfig) -> Tensor:
    width = config.width or 32
    x = layers.conv("frames.stem", layers.enter(features)[..., None], width, 3)
    x = layers.norm("frames.stem.norm", x, affine=True, relu=True)
    for stage, blocks in enumerate(BLOCKS):
        for block in range(blocks):
            x = _block(layers, f"frames.stage{stage + 1}.block{block + 1}", x, width << stage)
    x = tf.transpose(x, [1, 0, 2, 3])
    x = tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], x.shape[2] * x.shape[3]])
    if config.pooling == "attentive":
        return layers.dense("segment.1", layers.attentive_statistics("frames.attention", x), DIM)
    return layers.dense("segment.1", layers.statistics(x), DIM)
