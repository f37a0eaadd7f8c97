"""Convolutions for training, with gradients that are plain matrix products.

The kernel is float32 and the activations may be bfloat16.
"""

from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.cpu.winograd import Axis, as_rows, winograd
from mpitrain.models.layers import as_float, convolve, convolve_image

WINOGRAD_CHANNELS = 128
"""With fewer, the transforms cost more than the products that they save."""


def _outer(x: Tensor, dy: Tensor) -> Tensor:
    """xᵀ·dy over all rows. oneDNN is a sixth faster with the wider one on the left."""
    if dy.shape[-1] > x.shape[-1]:
        return tf.transpose(as_float(tf.matmul(as_rows(dy), as_rows(x), transpose_a=True)))
    return as_float(tf.matmul(as_rows(x), as_rows(dy), transpose_a=True))


def over_time(x: Tensor, kernel: Tensor, dilation: int, padding: int) -> Tensor:
    """`layers.convolve`, faster."""
    taps, inputs, outputs = kernel.shape
    if taps == 3 and min(inputs, outputs) >= WINOGRAD_CHANNELS:
        size = 4 if x.dtype == tf.float32 else 2
        return winograd(x, kernel, Axis(0, x.shape[0], size, padding, dilation))
    if padding:
        x = tf.pad(x, [[padding, padding], [0, 0], [0, 0]])

    @tf.custom_gradient
    def product(x: Tensor, kernel: Tensor) -> Any:
        rounded = tf.cast(kernel, x.dtype)

        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            # A product a tap is faster than TensorFlow's filter gradient.
            windows = [x[tap * dilation : tap * dilation + dy.shape[0]] for tap in range(taps)]
            dkernel = [_outer(window, dy) for window in windows]
            if taps == 1:
                dx = tf.reshape(tf.matmul(as_rows(dy), rounded[0], transpose_b=True), x.shape)
            else:
                dx = convolve(dy, tf.transpose(rounded[::-1], [0, 2, 1]), dilation, dilation * (taps - 1))
            return dx, tf.stack(dkernel)

        return convolve(x, rounded, dilation, 0), gradients

    return product(x, kernel)


def over_image(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """`layers.convolve_image`, faster."""
    if stride == 1 and kernel.shape[0] == 3 and min(kernel.shape[2:]) >= WINOGRAD_CHANNELS:
        return winograd(x, kernel, Axis(1, x.shape[1], 2, 1), Axis(2, x.shape[2], 2, 1))
    return convolve_image(x, tf.cast(kernel, x.dtype), stride)
