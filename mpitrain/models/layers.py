"""The layers that networks are made of, in their plain form: float32, running statistics, any padding.

Frame activations are time-major, [T, B, C], so that a shifted window is a slice without a copy. Images
are [B, T, F, C]. A weight's name starts with its group, `frames` or `segment`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow import Tensor
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from mpitrain.device import processor
from mpitrain.optim.parameters import Slot

NORM_EPSILON = 1e-5
VARIANCE_FLOOR = 1e-5
"""Added to a pooled variance: the square root has no finite slope at silence."""


def as_float(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)


def deviation(variance: Tensor) -> Tensor:
    return tf.sqrt(tf.maximum(variance, 0.0) + VARIANCE_FLOOR)


def conv2d(x: Tensor, kernel: Tensor, stride: int, padding: str, dilation: int = 1) -> Tensor:
    """`tf.nn.conv2d`, but for two traps on CPUs without AVX-512. A dilation needs a one-column kernel."""
    if processor.lacks_avx512() and not tf.config.get_visible_devices("GPU"):
        if x.dtype == tf.bfloat16:
            # TensorFlow's stand-in adds up the input's gradient in bfloat16.
            return tf.cast(conv2d(as_float(x), as_float(kernel), stride, padding, dilation), x.dtype)
        if IsMklEnabled():
            # For up to 32 images TensorFlow hands oneDNN the kernel as it is stored, which only its
            # reference loop can read, hundreds of times as slowly. For Conv3D, oneDNN picks the layout.
            # That op's shape function swaps the last two dilations, so they have to be equal.
            strides, dilations = [1, 1, stride, stride, 1], [1, 1, dilation, dilation, 1]
            y = tf.nn.conv3d(tf.expand_dims(x, 1), kernel[None], strides, padding, dilations=dilations)
            return tf.squeeze(y, 1)
    return tf.nn.conv2d(x, kernel, stride, padding, dilations=[dilation, 1])


def convolve(x: Tensor, kernel: Tensor, dilation: int, padding: int) -> Tensor:
    """y[t] = Σₖ x[t + k·dilation − padding] · kernel[k].  [T, B, C], [K, C, D] → [T', B, D]"""
    if padding:
        x = tf.pad(x, [[padding, padding], [0, 0], [0, 0]])
    return conv2d(x[None], kernel[:, None], 1, "VALID", dilation)[0]


def convolve_image(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """Padded by half the kernel on every side, whatever the length: SAME would depend on it."""
    half = kernel.shape[0] // 2
    if stride > 1 and half:
        return conv2d(tf.pad(x, [[0, 0], [half, half], [half, half], [0, 0]]), kernel, stride, "VALID")
    return conv2d(x, kernel, stride, "SAME")


class Layers:
    """One pass through a network. `lengths` follows the real frames of each row from layer to layer."""

    training = False

    def __init__(self, weights: Mapping[str, Tensor], lengths: Tensor | None = None) -> None:
        self.weights = weights
        self.lengths = lengths

    def weight(self, slot: Slot) -> Tensor:
        return self.weights[slot.name]

    def kernel(self, name: str, *shape: int) -> Tensor:
        return self.weight(Slot.uniform(f"{name}.kernel", shape, shape[:-1]))

    def bias(self, name: str, kernel: Tensor) -> Tensor:
        return self.weight(Slot.uniform(f"{name}.bias", kernel.shape[-1:], kernel.shape[:-1]))

    def affine(self, name: str, channels: int) -> tuple[Tensor, Tensor]:
        return (
            self.weight(Slot(f"{name}.scale", (channels,), fill=1.0)),
            self.weight(Slot(f"{name}.shift", (channels,))),
        )

    # The pieces that training replaces with tuned ones.

    def enter(self, features: Tensor) -> Tensor:
        """The features in the type that the frame layers compute in."""
        return features

    def product(self, name: str, x: Tensor, kernel: Tensor, dilation: int = 1, padding: int = 0) -> Tensor:
        return convolve(x, kernel, dilation, padding)

    def image_product(self, name: str, x: Tensor, kernel: Tensor, stride: int) -> Tensor:
        return convolve_image(x, kernel, stride)

    def fused(self, function: Callable[..., Any], *args: Tensor) -> Any:
        """Apply a function of elementwise operations and sums, which training compiles as one kernel."""
        return function(*args)

    def norm(
        self,
        name: str,
        x: Tensor,
        *,
        affine: bool,
        rectified_with: Tensor | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """Batch norm of x, or of relu(x + rectified_with); then `residual` is added and `relu` applied."""
        channels, y = x.shape[-1], as_float(x)
        if rectified_with is not None:
            y = tf.nn.relu(y + rectified_with)
        mean = self.weight(Slot(f"{name}.mean", (channels,), kind="statistic"))
        variance = self.weight(Slot(f"{name}.variance", (channels,), kind="statistic", fill=1.0))
        scale, shift = self.affine(name, channels) if affine else (1.0, 0.0)
        factor = scale * tf.math.rsqrt(variance + NORM_EPSILON)
        y = y * factor + (shift - mean * factor)
        if residual is not None:
            y += as_float(residual)
        return tf.cast(tf.nn.relu(y) if relu else y, x.dtype)

    def pooled_norm(self, name: str, x: Tensor, rectified_with: Tensor) -> Tensor:
        """The mean and deviation over time of norm(relu(x + rectified_with)).  [T, B, C] → [B, 2C]"""
        return self.statistics(self.norm(name, x, affine=False, rectified_with=rectified_with))

    # Layers made of those pieces.

    def dense(self, name: str, x: Tensor, size: int) -> Tensor:
        kernel = self.kernel(name, x.shape[-1], size)
        return tf.matmul(x, kernel) + self.bias(name, kernel)

    def conv(
        self, name: str, x: Tensor, channels: int, taps: int = 1, dilation: int = 1, *, padded: bool = False
    ) -> tuple[Tensor, Tensor]:
        """A convolution over time, and its bias, which the next elementwise step adds at no cost."""
        kernel = self.kernel(name, taps, x.shape[-1], channels)
        reach = dilation * (taps - 1)
        if self.lengths is not None and reach:
            if padded:
                x = x * self.mask(x)
            else:
                self.lengths = self.lengths - reach
        return self.product(name, x, kernel, dilation, reach // 2 if padded else 0), self.bias(name, kernel)

    def conv2d(self, name: str, x: Tensor, channels: int, size: int, stride: int = 1) -> Tensor:
        """Without a bias. With a stride, the caller halves `lengths` once all its branches are done."""
        kernel = self.kernel(name, size, size, x.shape[-1], channels)
        if self.lengths is not None and size > 1:
            x = x * as_float(tf.sequence_mask(self.lengths, tf.shape(x)[1]))[:, :, None, None]
        return self.image_product(name, x, kernel, stride)

    def mask(self, x: Tensor) -> Tensor:
        """1 for a real frame and 0 for padding.  [T, B, C] → [T, B, 1]"""
        return as_float(tf.range(tf.shape(x)[0])[:, None] < tf.cast(self.lengths, tf.int32))[:, :, None]

    def mean(self, x: Tensor) -> Tensor:
        """Over the real frames.  [T, B, C] → [B, C]"""
        if self.lengths is None:
            return self.fused(_mean, x)
        return tf.reduce_sum(x * self.mask(x), 0) / as_float(self.lengths)[:, None]

    def statistics(self, x: Tensor) -> Tensor:
        """Mean and deviation over the real frames, the variance divided by T.  [T, B, C] → [B, 2C]"""
        if self.lengths is None:
            return self.fused(_statistics, x)
        mean = self.mean(x)
        return tf.concat([mean, deviation(self.mean(tf.math.squared_difference(x, mean)))], 1)

    def attentive_statistics(self, name: str, x: Tensor) -> Tensor:
        """Mean and deviation under a weight for each frame and channel, which also sees the whole segment.

        The segment's statistics are the same for every frame, so their part of the product is taken once.
        """
        local, bias = self.conv(f"{name}.local", x, 128)
        context = self.kernel(f"{name}.context", 1, 2 * x.shape[-1], 128)
        overall = self.product(f"{name}.context", self.statistics(x)[None], context)
        hidden = self.fused(_tanh_of_sum, local, overall + bias)
        logits, bias = self.conv(f"{name}.logits", hidden, x.shape[-1])
        if self.lengths is not None:
            logits += (self.mask(x) - 1.0) * 1e9
        return self.fused(_attend, x, logits, bias)


def _mean(x: Tensor) -> Tensor:
    return tf.reduce_mean(as_float(x), 0)


def _statistics(x: Tensor) -> Tensor:
    mean = _mean(x)
    return tf.concat([mean, deviation(tf.reduce_mean(tf.square(as_float(x) - mean), 0))], 1)


def _tanh_of_sum(x: Tensor, offset: Tensor) -> Tensor:
    return tf.cast(tf.tanh(as_float(x) + offset), x.dtype)


def _attend(x: Tensor, logits: Tensor, bias: Tensor) -> Tensor:
    x, logits = as_float(x), as_float(logits) + bias
    weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 0)))
    total = tf.reduce_sum(weights, 0)
    mean = tf.reduce_sum(weights * x, 0) / total
    # The slope through the centre is Σ w·(x − mean) = 0, so leaving it out saves a pass.
    variance = tf.reduce_sum(weights * tf.square(x - tf.stop_gradient(mean)), 0) / total
    return tf.concat([mean, deviation(variance)], 1)


def rectify(x: Tensor, bias: Tensor) -> Tensor:
    return tf.cast(tf.nn.relu(as_float(x) + bias), x.dtype)
