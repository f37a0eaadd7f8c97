"""The layers that networks are made of, in their plain form: float32, running statistics, any padding.

Frame activations are time-major, [T, B, C], so that a shifted window is a slice without a copy. Images
are [B, T, F, C]. A weight's name starts with its group, `frames` or `segment`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.convolution import Geometry, Product, convolve
from mpitrain.optim.parameters import Slot

NORM_EPSILON = 1e-5


def as_float(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)


class Deviation(NamedTuple):
    """√(max(variance, least) + added). Without a floor, the root has no finite derivative at silence."""

    least: float = 0.0
    added: float = 0.0
    unbiased: bool = False

    def __call__(self, variance: Tensor, frames: Any = None) -> Tensor:
        """`variance` is the mean square over `frames`."""
        if self.unbiased:
            variance *= frames / tf.maximum(frames - 1.0, 1.0)
        return tf.sqrt(tf.maximum(variance, self.least) + self.added)


DEVIATIONS = {
    "biased": (Deviation(added=1e-5), Deviation(added=1e-5)),
    "unbiased": (Deviation(added=1e-7, unbiased=True), Deviation(least=1e-7)),
    "speechbrain": (Deviation(least=1e-12), Deviation(least=1e-12)),
}
"""For each `model.variance`: without attention, and with it. Batch norm after pooling magnifies the floor of
a constant channel 300 times, so imported weights need the one that they were trained with."""


class Stack(NamedTuple):
    """The outputs of a dense block's layers so far, joined along the channels."""

    x: Tensor
    moments: Tensor | None = None
    """If x is standardised: the batch's mean and variance before that.  [2, C]"""


class Layers:
    """One pass through a network. `lengths` follows the real frames of each row from layer to layer."""

    training = False

    def __init__(
        self, weights: Mapping[str, Tensor], lengths: Tensor | None = None, product: Product = convolve
    ) -> None:
        self.weights, self.lengths, self._product = weights, lengths, product
        self.kernel_shapes: dict[str, tuple[int, ...]] = {}
        self.deviation, self.attentive_deviation = DEVIATIONS["biased"]
        self._masked: Tensor | None = None
        self._masks: dict[int, Tensor] = {}
        """For the lengths `_masked`, by the number of axes."""

    def weight(self, slot: Slot) -> Tensor:
        return self.weights[slot.name]

    def kernel(self, name: str, *shape: int) -> Tensor:
        self.kernel_shapes[name] = shape
        return self.weight(Slot.uniform(f"{name}.kernel", shape, shape[:-1]))

    def bias(self, name: str) -> Tensor:
        """The bias of the convolution of that name, for the next elementwise step to add at no cost."""
        shape = self.kernel_shapes[name]
        return self.weight(Slot.uniform(f"{name}.bias", shape[-1:], shape[:-1]))

    def affine(self, name: str, channels: int) -> tuple[Tensor, Tensor]:
        return (
            self.weight(Slot(f"{name}.scale", (channels,), fill=1.0)),
            self.weight(Slot(f"{name}.shift", (channels,))),
        )

    def running(self, name: str, channels: int) -> tuple[Tensor, Tensor]:
        """A batch norm's running mean and variance."""
        return (
            self.weight(Slot(f"{name}.mean", (channels,), kind="statistic")),
            self.weight(Slot(f"{name}.variance", (channels,), kind="statistic", fill=1.0)),
        )

    # The pieces that training replaces with tuned ones.

    def enter(self, features: Tensor) -> Tensor:
        """The features in the type that the frame layers compute in."""
        return features

    def product(self, name: str, x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
        return self._product(x, kernel, geometry)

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
        mean, variance = self.running(name, channels)
        scale, shift = self.affine(name, channels) if affine else (1.0, 0.0)
        factor = scale * tf.math.rsqrt(variance + NORM_EPSILON)
        y = y * factor + (shift - mean * factor)
        if residual is not None:
            y += as_float(residual)
        return tf.cast(tf.nn.relu(y) if relu else y, x.dtype)

    def pooled_norm(self, name: str, x: Tensor, rectified_with: Tensor) -> Tensor:
        """The mean and deviation over time of norm(relu(x + rectified_with)).  [T, B, C] → [B, 2C]"""
        return self.statistics(self.norm(name, x, affine=False, rectified_with=rectified_with))

    def stacked_norm(self, name: str, stack: Stack | None, new: Tensor) -> tuple[Stack, Tensor]:
        """Put `new` on a dense block's stack. Also returns relu(norm(all of the stack))."""
        x = new if stack is None else tf.concat([stack.x, new], 2)
        return Stack(x), self.norm(name, x, affine=True, relu=True)

    def small_dense(self, name: str, x: Tensor, size: int) -> Tensor:
        """A dense layer on a few vectors for each row, in float32.  [S, B, C] → [S, B, size]"""
        return tf.matmul(x, tf.squeeze(self.kernel(name, 1, x.shape[-1], size), 0)) + self.bias(name)

    # Layers made of those pieces.

    def dense(self, name: str, x: Tensor, size: int, biased: bool = True) -> Tensor:
        y = tf.matmul(x, self.kernel(name, x.shape[-1], size))
        return y + self.bias(name) if biased else y

    def conv(
        self,
        name: str,
        x: Tensor,
        channels: int,
        size: int = 1,
        *,
        strides: tuple[int, int] = (1, 1),
        dilation: int = 1,
        padded: bool = True,
    ) -> Tensor:
        """A convolution over time or over an image, without a bias. `strides` are in time and frequency."""
        kernel = self.kernel(name, *[size] * (x.shape.rank - 2), x.shape[-1], channels)
        reach = dilation * (size - 1)
        padding = reach // 2 if padded else 0
        if self.lengths is not None:
            if padding:
                x = x * self.mask(x)
            if lost := reach - 2 * padding:
                self.lengths = self.lengths - lost
            if strides[0] > 1:
                self.lengths = (self.lengths + (strides[0] - 1)) // strides[0]
        return self.product(name, x, kernel, Geometry(strides, dilation, padding))

    def mask(self, x: Tensor) -> Tensor:
        """1 for a real frame and 0 for padding: [T, B, 1], or for an image [B, T, 1, 1]."""
        if self._masked is not self.lengths:
            self._masked, self._masks = self.lengths, {}
        if (rank := x.shape.rank) not in self._masks:
            mask = as_float(tf.sequence_mask(self.lengths, tf.shape(x)[1 if rank == 4 else 0]))
            self._masks[rank] = mask[:, :, None, None] if rank == 4 else tf.transpose(mask)[:, :, None]
        return self._masks[rank]

    def mean(self, x: Tensor) -> Tensor:
        """Over the real frames.  [T, B, C] → [B, C]"""
        if self.lengths is None:
            return self.fused(_mean, x)
        return tf.reduce_sum(x * self.mask(x), 0) / as_float(self.lengths)[:, None]

    def statistics(self, x: Tensor) -> Tensor:
        """Mean and deviation over the real frames.  [T, B, C] → [B, 2C]"""
        if self.lengths is None:
            (mean, variance), frames = self.fused(_moments, x), tf.shape(x)[0]
        else:
            mean, frames = self.mean(x), self.lengths[:, None]
            variance = self.mean(tf.math.squared_difference(x, mean))
        return tf.concat([mean, self.deviation(variance, as_float(frames))], 1)

    def attentive_statistics(self, name: str, x: Tensor, normed: bool = False) -> Tensor:
        """Mean and deviation under a weight for each frame and channel, which also sees the whole segment.

        The segment's statistics are the same for every frame, so their part of the product is taken once.
        `normed` puts a ReLU and a batch norm before the tanh.
        """
        local, bias = self.conv(f"{name}.local", x, 128), self.bias(f"{name}.local")
        overall = self.conv(f"{name}.context", self.statistics(x)[None], 128)
        if normed:
            local += tf.cast(overall, local.dtype)
            hidden = tf.tanh(self.norm(f"{name}.norm", local, affine=True, rectified_with=bias))
        else:
            hidden = self.fused(_tanh_of_sum, local, overall + bias)
        logits, bias = self.conv(f"{name}.logits", hidden, x.shape[-1]), self.bias(f"{name}.logits")
        if self.lengths is not None:
            logits += (self.mask(x) - 1.0) * 1e9
        mean, variance = self.fused(_attend, x, logits, bias)
        return tf.concat([mean, self.attentive_deviation(variance)], 1)


def _mean(x: Tensor) -> Tensor:
    return tf.reduce_mean(as_float(x), 0)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = _mean(x)
    return mean, tf.reduce_mean(tf.square(as_float(x) - mean), 0)


def _tanh_of_sum(x: Tensor, offset: Tensor) -> Tensor:
    return tf.cast(tf.tanh(as_float(x) + offset), x.dtype)


def _attend(x: Tensor, logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    x, logits = as_float(x), as_float(logits) + bias
    weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 0)))
    total = tf.reduce_sum(weights, 0)
    mean = tf.reduce_sum(weights * x, 0) / total
    # The gradient through the mean is Σ w·(x − mean) = 0, so leaving it out saves a pass.
    return mean, tf.reduce_sum(weights * tf.square(x - tf.stop_gradient(mean)), 0) / total


def rectify(x: Tensor, bias: Tensor) -> Tensor:
    return tf.cast(tf.nn.relu(as_float(x) + bias), x.dtype)
