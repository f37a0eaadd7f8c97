"""Convolutions for training, with gradients that are plain matrix products.

The kernel is float32 and the activations may be bfloat16.
"""

from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.layers import as_float, convolve, convolve_image
from mpitrain.models.winograd import winograd

WINOGRAD_CHANNELS = 128
"""With fewer, the transforms cost more than the products that they save."""


def _rows(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def over_time(x: Tensor, kernel: Tensor, dilation: int, padding: int) -> Tensor:
    """`layers.convolve`, faster."""
    taps, inputs, outputs = kernel.shape
    if padding:
        x = tf.pad(x, [[padding, padding], [0, 0], [0, 0]])
    if taps == 3 and min(inputs, outputs) >= WINOGRAD_CHANNELS:
        return winograd(x, kernel, dilation)

    @tf.custom_gradient
    def product(x: Tensor, kernel: Tensor) -> Any:
        rounded = tf.cast(kernel, x.dtype)

        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            # A product a tap is three times as fast as TensorFlow's filter gradient.
            windows = [x[tap * dilation : tap * dilation + dy.shape[0]] for tap in range(taps)]
            dkernel = [tf.matmul(_rows(window), _rows(dy), transpose_a=True) for window in windows]
            if taps == 1:
                dx = tf.reshape(tf.matmul(_rows(dy), rounded[0], transpose_b=True), x.shape)
            else:
                dx = convolve(dy, tf.transpose(rounded[::-1], [0, 2, 1]), dilation, dilation * (taps - 1))
            return dx, as_float(tf.stack(dkernel))

        return convolve(x, rounded, dilation, 0), gradients

    return product(x, kernel)


def over_image(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """`layers.convolve_image`, faster."""
    return convolve_image(x, tf.cast(kernel, x.dtype), stride)
