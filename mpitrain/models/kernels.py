"""Elementwise work as single XLA kernels. Products stay outside them: oneDNN's are much faster."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

WORTH_COMPILING = 2**17
"""Below this many elements, a kernel would not earn back the time that compiling it takes."""
FREE_AXIS = 512
"""What an axis counts as, if a function is traced for any size of it."""
FOLDS = 8, 10, 9, 7, 6, 5
"""In order of preference. One that leaves no remainder halves the time of compiling."""


def _is_large(args: Any) -> bool:
    shapes = [arg.shape for arg in tf.nest.flatten(args) if tf.is_tensor(arg)]
    sizes = [math.prod(FREE_AXIS if size is None else size for size in shape) for shape in shapes]
    return bool(max(sizes) >= WORTH_COMPILING)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function, once for each shape."""
    return tf.function(function, jit_compile=True, autograph=False)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function only when it is given large tensors."""
    large = compiled(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (large if _is_large(args) else function)(*args)

    return call


def summed(function: Callable[..., Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    """Sum each output of an elementwise function over axis 0, which its highest-rank arguments share.

    XLA writes out all that it is asked to sum. Adding a few slices elementwise first leaves it only that
    fraction to write, and is three times as fast. Stacked, the outputs take one pass over the arguments.
    """

    @kernel
    def folded(*args: Tensor | None) -> list[Tensor]:
        shape = args[0].shape  # type: ignore[union-attr]
        folds = next((count for count in FOLDS if shape[0] % count == 0), FOLDS[0])
        size = max(shape[0] // folds, 1)

        def part(start: int) -> Sequence[Tensor]:
            return function(
                *(x if x is None or x.shape.rank < shape.rank else x[start : start + size] for x in args)
            )

        whole = shape[0] - shape[0] % size
        sums = [tf.add_n(terms) for terms in zip(*map(part, range(0, whole, size)), strict=True)]
        parts = [sums, part(whole)] if whole < shape[0] else [sums]
        return [tf.stack(outputs, -2) for outputs in parts]

    def call(*args: Tensor | None, by_channel: bool = False) -> list[Tensor]:
        """`by_channel` goes on to sum all axes but the last."""
        parts = folded(*args) if _is_large(args) else [tf.stack(function(*args), -2)]
        sums = tf.add_n([tf.reduce_sum(x, 0) for x in parts])
        if by_channel:
            sums = tf.reduce_sum(sums, list(range(sums.shape.rank - 2)))
        return list(tf.unstack(sums, axis=-2))

    return call


@functools.cache
def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    forward = kernel(function)

    @kernel
    def backward(args: tuple[Tensor, ...], dys: tuple[Tensor, ...]) -> list[Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(args)
            outputs = tf.nest.flatten(function(*args))
        return list(tape.gradient(outputs, args, list(dys)))

    @tf.custom_gradient
    def call(*args: Tensor) -> Any:
        return forward(*args), lambda *dys: backward(args, dys)

    return call


def fused(function: Callable[..., Any], *args: Tensor) -> Any:
    """One kernel forward and one backward, which recomputes what it needs instead of storing it."""
    return (_with_gradient(function) if _is_large(args) else function)(*args)
