"""The plain convolution, over time [T, B, C] or over a time-frequency image [B, T, F, C]."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from mpitrain.device import processor


class Geometry(NamedTuple):
    """Where a kernel is applied. An image has the same dilation and padding along both axes."""

    strides: tuple[int, int] = (1, 1)
    """Along time and frequency."""
    dilation: int = 1
    padding: int = 0
    """Zeros at each end."""

    def pad(self, x: Tensor) -> Tensor:
        both, none = [self.padding] * 2, [0, 0]
        paddings = [both, none, none] if x.shape.rank == 3 else [none, both, both, none]
        return tf.pad(x, paddings) if self.padding else x

    def windows(self, x: Tensor, taps: int) -> list[Tensor]:
        """The frames that each tap sees.  [T, B, C] → taps × [T', B, C]"""
        x, reach, stride = self.pad(x), self.dilation * (taps - 1), self.strides[0]
        if not reach and stride == 1:
            return [x]
        frames = (x.shape[0] or tf.shape(x)[0]) - reach
        return [x[start : start + frames : stride] for start in range(0, reach + 1, self.dilation)]


Product = Callable[[Tensor, Tensor, Geometry], Tensor]
"""`convolve`, or a faster way to the same result. The kernel is float32, and x may be bfloat16."""


def _lacks_avx512() -> bool:
    return processor.lacks_avx512() and not tf.config.get_visible_devices("GPU")


def _depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    if x.dtype == tf.bfloat16 and _lacks_avx512():  # There oneDNN has no such convolution.
        return tf.cast(_depthwise(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32)), x.dtype)
    if x.shape[1] and (lacking := kernel.shape[0] - x.shape[1]) > 0:
        # For a kernel that is longer than the image, oneDNN's gradient is its slow reference loop.
        return _depthwise(tf.pad(x, [[0, 0], [0, lacking], [0, 0], [0, 0]]), kernel)[:, :-lacking]
    return tf.nn.depthwise_conv2d(x, tf.reshape(kernel, [*kernel.shape[:2], -1, 1]), [1] * 4, "SAME")


def conv2d(x: Tensor, kernel: Tensor, strides: tuple[int, int], padding: str, dilation: int) -> Tensor:
    """`tf.nn.conv2d`, without its two faults on CPUs that lack AVX-512."""
    if _lacks_avx512():
        if x.dtype == tf.bfloat16:
            # TensorFlow's fallback accumulates the input's gradient in bfloat16.
            y = conv2d(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32), strides, padding, dilation)
            return tf.cast(y, x.dtype)
        if IsMklEnabled():
            # For up to 32 images TensorFlow hands oneDNN the kernel as it is stored, which only its
            # reference loop can read, hundreds of times as slowly. For Conv3D, oneDNN picks the layout.
            # That op's shape function swaps the last two dilations, so they have to be equal.
            steps, dilations = [1, 1, *strides, 1], [1, 1, dilation, dilation, 1]
            y = tf.nn.conv3d(tf.expand_dims(x, 1), kernel[None], steps, padding, dilations=dilations)
            return tf.squeeze(y, 1)
    dilations = [dilation, dilation if kernel.shape[1] > 1 else 1]
    return tf.nn.conv2d(x, kernel, list(strides), padding, dilations=dilations)


def is_depthwise(x: Tensor, kernel: Tensor) -> bool:
    return bool(kernel.shape[-2] != x.shape[-1])


def convolve(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """y[t] = Σₖ x[t·stride + k·dilation − padding] · kernel[k], with a kernel [K, C, D] or [K, K′, C, D].

    A depthwise kernel, [K, K′, 1, C], keeps the image's shape.
    """
    kernel, (strides, dilation, padding) = tf.cast(kernel, x.dtype), geometry
    if is_depthwise(x, kernel):
        return _depthwise(x, kernel)
    if x.shape.rank == 3:
        image = tf.expand_dims(geometry.pad(x), 0)
        return tf.squeeze(conv2d(image, tf.expand_dims(kernel, 1), (strides[0], 1), "VALID", dilation), 0)
    if kernel.shape[0] == 1 and strides != (1, 1) and not padding:
        # oneDNN's gradient of a strided 1 × 1 convolution can crash. A second tap of zeros avoids that code.
        return conv2d(x, tf.pad(kernel, [[0, 0], [0, 1], [0, 0], [0, 0]]), strides, "SAME", 1)
    # With a stride, SAME would pad by an amount that depends on the length.
    if strides == (1, 1) and 2 * padding == dilation * (kernel.shape[0] - 1):
        return conv2d(x, kernel, strides, "SAME", dilation)
    return conv2d(geometry.pad(x), kernel, strides, "VALID", dilation)
