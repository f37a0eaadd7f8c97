"""The layers as extraction runs them on a CPU: on any length, and so without XLA."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.cpu.convolution import for_inference
from mpitrain.models.layers import NORM_EPSILON, Layers


class InferenceLayers(Layers):
    def __init__(self, weights: Mapping[str, Tensor], lengths: Tensor | None) -> None:
        super().__init__(weights, lengths, for_inference)

    def norm(self, name: str, x: Tensor, *, affine: bool, **steps: Any) -> Tensor:
        """TensorFlow merges its own batch norm with the ReLU after it: one pass over memory, not three."""
        if not affine or x.shape.rank == 2 or "rectified_with" in steps or x.dtype != tf.float32:
            return super().norm(name, x, affine=affine, **steps)
        (scale, shift), (mean, variance) = self.affine(name, x.shape[-1]), self.running(name, x.shape[-1])
        y = tf.raw_ops.FusedBatchNormV3(
            x=x if x.shape.rank == 4 else tf.expand_dims(x, 0),
            scale=scale,
            offset=shift,
            mean=mean,
            variance=variance,
            epsilon=NORM_EPSILON,
            is_training=False,
        ).y
        if (residual := steps.get("residual")) is not None:
            y += residual
        y = tf.nn.relu(y) if steps.get("relu") else y
        return y if x.shape.rank == 4 else tf.squeeze(y, 0)
