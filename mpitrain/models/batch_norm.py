"""Batch norm with the statistics of all ranks' rows.

Forward, the ranks add up (Σx, Σx², N) in float64. Backward, they add up S₁ = Σdy and S₂ = Σdy·x̂:

    dx = (γ/σ) (dy − w·(S₁ + x̂·S₂)/N)      dγ = Σdy·x̂      dβ = Σdy

w is the row's weight in the statistics, normally 1. dγ and dβ stay local sums, like every other gradient.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.formulas import as_float
from mpitrain.models.kernels import kernel, summed
from mpitrain.models.layers import NORM_EPSILON

SumOverRanks = Callable[[np.ndarray], np.ndarray]
_thread = threading.local()


def _keep_thread_state() -> None:
    """Python frees its state for a thread of TensorFlow's after each call, unless a claim on it is open.

    Mapping and unmapping that memory for each of CAM++'s 244 sums takes 2% of its step.
    """
    if not hasattr(_thread, "claim"):
        _thread.claim = ctypes.pythonapi.PyGILState_Ensure()


class Exchange:
    """The sums over ranks of one pass.

    Every rank must issue them in one order, which the branches of a graph do not have. So each sum takes
    a token from the one before, and the token's gradient chains the backward sums in reverse.
    """

    def __init__(self, sum_over_ranks: SumOverRanks | None) -> None:
        self._sum = sum_over_ranks
        self.token = tf.zeros([])

    def add_up(self, values: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        add = self._sum
        if add is None:
            return values, token

        def on_host(values: np.ndarray, token: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _keep_thread_state()
            return add(values), token

        total, token = tf.numpy_function(on_host, [values, token], [tf.float64, tf.float32])
        return tf.ensure_shape(total, values.shape), tf.ensure_shape(token, [])

    def total(self, values: Tensor) -> Tensor:
        """A sum over ranks that can be differentiated."""
        if self._sum is None:
            return values

        @tf.custom_gradient
        def summed(values: Tensor, token: Tensor) -> Any:
            return self.add_up(values, token), self.add_up

        total, self.token = summed(values, self.token)
        return total

    def in_order(self, *values: Tensor) -> list[Tensor]:
        """The same tensors, held to this place among the sums, as are their gradients.

        Where a graph leaves the order open, each process settles on its own. A rank that puts a product
        off then waits at the next sum for one that does it now, and is waited for later.
        """
        *held, self.token = _all_at_once(*values, self.token)
        return held


@tf.custom_gradient
def _all_at_once(*values: Tensor) -> Any:
    return tf.identity_n(values), lambda *dys: tf.identity_n(dys)


def _double(x: Any) -> Tensor:
    return tf.cast(x, tf.float64)


def _packed(first: Tensor, second: Tensor, count: Any) -> Tensor:
    return tf.concat([_double(first), _double(second), _double([count])], 0)


def _moments(totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first, second = tf.split(totals[:-1] / totals[-1], 2)
    return as_float(first), as_float(tf.nn.relu(second - first * first)), as_float(totals[-1])


def row_moments(
    exchange: Exchange, means: Tensor, variances: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The batch's mean and variance, from each row's own (None: the row is one value).  [B, C] → [C]"""
    means = _double(means)
    squares = means * means if variances is None else means * means + _double(variances)
    w = _double(tf.ones_like(means[:, :1]) if weights is None else weights[:, None])
    sums = _packed(tf.reduce_sum(w * means, 0), tf.reduce_sum(w * squares, 0), tf.reduce_sum(w))
    return _moments(exchange.total(sums))[:2]


def _input(z: Tensor, bias: Tensor | None) -> Tensor:
    return as_float(z) if bias is None else tf.nn.relu(as_float(z) + bias)


def _weighted(x: Tensor, weights: Tensor | None) -> Tensor:
    return x if weights is None else x * weights


@summed
def _sums(z: Tensor, bias: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    x = _input(z, bias)
    return _weighted(x, weights), _weighted(x * x, weights)


@kernel
def _output(
    z: Tensor, bias: Tensor | None, factor: Tensor, offset: Tensor, residual: Tensor | None, relu: bool
) -> Tensor:
    y = _input(z, bias) * factor + offset
    if residual is not None:
        y += as_float(residual)
    return tf.cast(tf.nn.relu(y) if relu else y, z.dtype)


@kernel
def _through_relu(dy: Tensor, y: Tensor) -> Tensor:
    # A product, because XLA selects among bfloat16 values ten times as slowly.
    return tf.cast(as_float(dy) * as_float(as_float(y) > 0), dy.dtype)


def _gated(dy: Tensor, x: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    """With an offset, dy through relu(x·factor + offset), whose sign is cheaper to recompute than to read."""
    return as_float(dy) if offset is None else tf.where(x * factor + offset > 0, as_float(dy), 0.0)


@summed
def _gradient_sums(
    dy: Tensor, z: Tensor, bias: Tensor | None, mean: Tensor, factor: Tensor, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    x = _input(z, bias)
    dy = _gated(dy, x, factor, offset)
    return dy, dy * (x - mean)


@kernel
def _input_gradients(
    dy: Tensor,
    z: Tensor,
    bias: Tensor | None,
    weights: Tensor | None,
    factor: Tensor,
    offset: Tensor | None,
    b: Tensor,
    c: Tensor,
) -> Tensor:
    x = _input(z, bias)
    dx = factor * _gated(dy, x, factor, offset) - _weighted(b * x + c, weights)
    return tf.cast(dx if bias is None else tf.where(x > 0, dx, 0.0), z.dtype)


@summed
def _sum(x: Tensor) -> tuple[Tensor]:
    return (as_float(x),)


def _bias_gradient(dz: Tensor) -> Tensor:
    return _sum(dz, by_channel=True)[0]


@kernel
def _moment_gradients(z: Tensor, bias: Tensor, first: Tensor, second: Tensor) -> Tensor:
    x = _input(z, bias)
    return tf.cast(tf.where(x > 0, first + x * second, 0.0), z.dtype)


@tf.custom_gradient
def rectified_moments(z: Tensor, bias: Tensor) -> Any:
    """The means over time of x = relu(z + bias) and of x².  [T, B, C] → [B, C], [B, C]"""
    frames = z.shape[0]

    def gradients(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        dz = _moment_gradients(z, bias, first / frames, second * (2 / frames))
        return dz, _bias_gradient(dz)

    return [total / frames for total in _sums(z, bias, None)], gradients


def normalise_frames(
    exchange: Exchange,
    z: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`Layers.norm` with the batch's statistics, for [T, B, C] or [B, T, F, C]. Returns y, mean, variance."""
    count = float(z.shape[:-1].num_elements())
    if weights is not None:
        count = count * tf.reduce_mean(weights)
        weights = weights[:, None] if z.shape.rank == 3 else weights[:, None, None, None]
    optional = {name: x for name, x in {"bias": bias, "residual": residual}.items() if x is not None}

    @tf.custom_gradient
    def normalised(z: Tensor, scale: Tensor, shift: Tensor, token: Tensor, *_: Tensor) -> Any:
        first, second = _sums(z, bias, weights, by_channel=True)
        totals, token = exchange.add_up(_packed(first, second, count), token)
        mean, variance, n = _moments(totals)
        inverse = tf.math.rsqrt(variance + NORM_EPSILON)
        factor = scale * inverse
        offset = shift - mean * factor
        y = _output(z, bias, factor, offset, residual, relu)

        def gradients(dy: Tensor, token: Tensor, *_: Tensor) -> list[Tensor]:
            gate = offset if relu and residual is None else None
            if relu and residual is not None:
                dy = _through_relu(dy, y)
            dshift, centred = _gradient_sums(dy, z, bias, mean, factor, gate, by_channel=True)
            dscale = centred * inverse
            totals, token = exchange.add_up(_double(tf.stack([dshift, dscale])), token)
            s1, s2 = tf.unstack(as_float(totals) * (factor / n))
            dz = _input_gradients(dy, z, bias, weights, factor, gate, s2 * inverse, s1 - s2 * inverse * mean)
            return [dz, dscale, dshift, token, *(_bias_gradient(dz) if x == "bias" else dy for x in optional)]

        return (y, token, mean, variance), gradients

    y, exchange.token, mean, variance = normalised(z, scale, shift, exchange.token, *optional.values())
    return y, mean, variance


def normalise_by(
    z: Tensor,
    mean: Tensor,
    factor: Tensor,
    shift: Tensor,
    *,
    rectified_with: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`Layers.norm` with fixed statistics, on the same kernels. `factor` is γ/σ, and S₁ and S₂ drop out."""
    bias = rectified_with
    optional = {name: x for name, x in {"bias": bias, "residual": residual}.items() if x is not None}

    @tf.custom_gradient
    def normalised(z: Tensor, factor: Tensor, shift: Tensor, *_: Tensor) -> Any:
        offset = shift - mean * factor
        y = _output(z, bias, factor, offset, residual, relu)

        def gradients(dy: Tensor) -> list[Tensor]:
            gate, zeros = offset if relu and residual is None else None, tf.zeros_like(factor)
            if relu and residual is not None:
                dy = _through_relu(dy, y)
            dshift, dfactor = _gradient_sums(dy, z, bias, mean, factor, gate, by_channel=True)
            dz = _input_gradients(dy, z, bias, None, factor, gate, zeros, zeros)
            return [dz, dfactor, dshift, *(_bias_gradient(dz) if x == "bias" else dy for x in optional)]

        return y, gradients

    return normalised(z, factor, shift, *optional.values())


@summed
def _stack_sums(dy: Tensor, x: Tensor, factor: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    dy = _gated(dy, as_float(x), factor, offset)
    return dy * as_float(x), dy


@kernel
def _stack_gradients(
    later: Tensor, dy: Tensor, x: Tensor, factor: Tensor, offset: Tensor, old: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the old and the new channels. XLA would write the whole gradient first if that were cut."""

    def part(own: slice) -> Tensor:
        gate = tf.where(as_float(x[..., own]) * factor[own] + offset[own] > 0, factor[own], 0.0)
        return tf.cast(as_float(later[..., own]) + as_float(dy[..., own]) * gate, x.dtype)

    count = old.shape[2] or tf.shape(old)[2]
    return part(slice(count)), part(slice(count, None))


@tf.custom_gradient
def rectify_stack(old: Tensor, new: Tensor, factor: Tensor, offset: Tensor) -> Any:
    """x = [old, new], and relu(x·factor + offset). Later layers read x; the kernel adds their gradient."""
    x = tf.concat([old, new], 2)

    def gradients(later: Tensor, dy: Tensor) -> list[Tensor]:
        return [
            *_stack_gradients(later, dy, x, factor, offset, old),
            *_stack_sums(dy, x, factor, offset, by_channel=True),
        ]

    return (x, _output(x, None, factor, offset, None, True)), gradients
