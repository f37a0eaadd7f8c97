"""Convolutions as matrix products, which is faster on a CPU. Each is a `Product`."""

import math
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models import kernels
from mpitrain.models.convolution import Geometry, conv2d, convolve
from mpitrain.models.cpu.winograd import Axis, as_rows, winograd
from mpitrain.models.formulas import as_float

WINOGRAD_CHANNELS = 128
"""With fewer, the transforms cost more than the products that they save."""
FEW_POSITIONS = 256
"""With fewer frames in the batch, transforming or rearranging the kernel costs more than it saves."""
NARROW = 128
"""The most channels of a factor that is better on the left of a kernel's gradient."""
HALVING = Geometry(strides=(1, 2), padding=1)


def _outer(x: Tensor, dy: Tensor) -> Tensor:
    """xᵀ·dy over all rows. oneDNN is a sixth faster with a narrow one on the left, or else the wider."""
    inputs = x.shape[-1] or math.inf
    outputs = dy.shape[-1]
    narrower, wider = sorted([inputs, outputs])
    left = narrower if narrower <= NARROW else wider
    if left != inputs:
        return tf.transpose(as_float(tf.matmul(as_rows(dy), as_rows(x), transpose_a=True)))
    return as_float(tf.matmul(as_rows(x), as_rows(dy), transpose_a=True))


@kernels.compiled
def _last_first(padded: Tensor, dilation: int, taps: int) -> Tensor:
    """The taps' windows side by side. XLA would be slow to pad them."""
    return tf.concat(Geometry(dilation=dilation).windows(padded, taps)[::-1], 2)


def _over_time(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """Without a stride. Matrix products are faster than TensorFlow's gradient for the kernel.

    If x or dy is the narrower, its windows go side by side into one product, in place of one for each tap.
    """
    taps, inputs, outputs = kernel.shape
    backwards = geometry._replace(padding=geometry.dilation * (taps - 1) - geometry.padding)

    @tf.custom_gradient
    def product(x: Tensor, kernel: Tensor) -> Any:
        rounded = tf.cast(kernel, x.dtype)

        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            if taps == 1:
                dx = tf.matmul(as_rows(dy), as_rows(rounded), transpose_b=True)
                return tf.reshape(dx, [*x.shape[:-1], -1]), _outer(x, dy)[None]
            transposed = tf.transpose(rounded, [0, 2, 1])
            if outputs < inputs:
                windows = _last_first(backwards.pad(dy), geometry.dilation, taps)
                dx = convolve(windows, tf.reshape(transposed, [1, -1, inputs]), Geometry())
                return dx, tf.stack(tf.split(_outer(x, windows), taps, 1))
            parts = geometry.windows(x, taps)
            if inputs < outputs:
                parts = [tf.concat(parts, 2)]
            dkernel = tf.reshape(tf.stack([_outer(part, dy) for part in parts]), kernel.shape)
            return convolve(dy, tf.reverse(transposed, [0]), backwards), dkernel

        return convolve(x, rounded, geometry), gradients

    return product(x, kernel)


@kernels.kernel
def _even_bins(image: Tensor) -> Tensor:
    return image[:, :, ::2]


def _shortcut(image: Tensor, kernel: Tensor) -> Tensor:
    """1 × 1 on every other bin. oneDNN takes half as long again for a strided convolution."""

    @tf.custom_gradient
    def product(image: Tensor, kernel: Tensor) -> Any:
        seen = _even_bins(image)
        rounded = tf.cast(kernel, image.dtype)

        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            # Columns of zeros write the bins that were skipped.
            widened = tf.pad(tf.transpose(rounded, [0, 1, 3, 2]), [[0, 0]] * 3 + [[0, image.shape[3]]])
            dimage = tf.reshape(convolve(dy, widened, Geometry()), image.shape)
            return dimage, tf.reshape(_outer(seen, dy), kernel.shape)

        return convolve(seen, rounded, Geometry()), gradients

    return product(image, kernel)


def _to_pairs_of_bins(dy: Tensor, kernel: Tensor) -> Tensor:
    """The transpose of `_halving`. Each bin of dy gives the channels of two bins side by side."""
    below, middle, above = tf.unstack(tf.transpose(kernel[::-1], [1, 0, 3, 2]))
    taps = [tf.concat([middle, above], 2), tf.concat([tf.zeros_like(below), below], 2)]
    return conv2d(dy, tf.cast(tf.stack(taps, 1), dy.dtype), (1, 1), "SAME", 1)


def _halving(image: Tensor, kernel: Tensor) -> Tensor:
    """3 × 3 on every other bin. Its gradients have no stride or padded copy, which saves a quarter."""

    @tf.custom_gradient
    def product(image: Tensor, kernel: Tensor) -> Any:
        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(kernel)
                pairs = _to_pairs_of_bins(dy, kernel)
            # ⟨dy, y⟩ = ⟨pairs, image⟩, so both have the same gradient for the kernel.
            dkernel = tape.gradient(pairs, kernel, tf.reshape(image, pairs.shape))
            return tf.reshape(pairs, image.shape), dkernel

        return convolve(image, kernel, HALVING), gradients

    return product(image, kernel)


def _few_rows(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """One product with the taps side by side, so that the kernel and its gradient are never rearranged."""
    windows = tf.concat(geometry.windows(x, kernel.shape[0]), 2)
    y = tf.matmul(as_rows(windows), tf.cast(as_rows(kernel), x.dtype))
    return tf.reshape(y, [*windows.shape[:2], kernel.shape[-1]])


def for_training(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """Needs static shapes."""
    strides, dilation, padding = geometry
    is_small = x.shape[:-1].num_elements() < FEW_POSITIONS
    suits_winograd = kernel.shape[0] == 3 and min(kernel.shape[-2:]) >= WINOGRAD_CHANNELS and not is_small
    if is_small and x.shape.rank == 3:
        return _few_rows(x, kernel, geometry)
    if strides == (1, 1) and x.shape.rank == 3:
        if suits_winograd:
            return winograd(
                x, kernel, Axis(0, x.shape[0], 4 if x.dtype == tf.float32 else 2, padding, dilation)
            )
        return _over_time(x, kernel, geometry)
    if strides == (1, 1) and suits_winograd and dilation == 1:
        return winograd(x, kernel, Axis(1, x.shape[1], 2, padding), Axis(2, x.shape[2], 2, padding))
    if kernel.shape[:2] == (1, 1) and strides == (1, 2) and x.shape[2] % 2 == 0:
        return _shortcut(x, kernel)
    if kernel.shape[:2] == (3, 3) and geometry == HALVING and x.shape[2] % 2 == 0:
        return _halving(x, kernel)
    return convolve(x, kernel, geometry)
