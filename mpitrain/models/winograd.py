"""A three-tap convolution in fewer multiplications, by Winograd's minimal filtering.

A tile of m outputs is Aᵀ[(G·kernel) ⊙ (Bᵀ·inputs)]: m + 2 matrix products instead of 3m. float32 takes
tiles of four. bfloat16 takes tiles of two, whose transforms only add and halve, and so round little.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.kernels import kernel as compiled
from mpitrain.models.layers import as_float

Matrix = Sequence[Sequence[float]]


class Transform(NamedTuple):
    inputs: Matrix
    taps: Matrix
    outputs: Matrix


TRANSFORMS = {
    2: Transform(
        inputs=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        taps=((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        outputs=((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: Transform(
        inputs=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        taps=(
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        outputs=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}


def _mix(matrix: Matrix, parts: Sequence[Tensor]) -> list[Tensor]:
    """matrix · parts, in float32, without the terms that are zero."""
    return [
        tf.add_n([factor * as_float(part) for factor, part in zip(row, parts, strict=True) if factor])
        for row in matrix
    ]


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _tiled(x: Tensor, tiles: int, size: int, dilation: int) -> Tensor:
    """[T, B, C] → [tiles, size, dilation·B, C]: frames that lie `dilation` apart become neighbours."""
    x = tf.pad(x, [[0, tiles * size * dilation - x.shape[0]], [0, 0], [0, 0]])
    return tf.reshape(x, [tiles, size, -1, x.shape[-1]])


def _untiled(parts: Sequence[Tensor], shape: tuple[int, ...], dtype: tf.DType) -> Tensor:
    return tf.reshape(tf.stack([tf.cast(part, dtype) for part in parts], 1), [-1, *shape[1:]])[: shape[0]]


def _as_rows(parts: Sequence[Tensor], dtype: tf.DType) -> list[Tensor]:
    return [tf.reshape(tf.cast(part, dtype), [-1, part.shape[-1]]) for part in parts]


def _by_tile(parts: Sequence[Tensor], tiles: int) -> list[Tensor]:
    return [tf.reshape(part, [tiles, -1, part.shape[-1]]) for part in parts]


@compiled
def _spread_inputs(x: Tensor, tiles: int, size: int, dilation: int) -> list[Tensor]:
    x = _tiled(x, tiles + 1, size, dilation)
    inputs = [x[:-1, at] for at in range(size)] + [x[1:, 0], x[1:, 1]]
    return _as_rows(_mix(TRANSFORMS[size].inputs, inputs), x.dtype)


@compiled
def _spread_taps(kernel: Tensor, size: int, dtype: tf.DType) -> list[Tensor]:
    return _as_rows(_mix(TRANSFORMS[size].taps, tf.unstack(kernel)), dtype)


@compiled
def _collect_outputs(products: list[Tensor], tiles: int, shape: tuple[int, ...]) -> Tensor:
    outputs = _mix(TRANSFORMS[len(products) - 2].outputs, _by_tile(products, tiles))
    return _untiled(outputs, shape, products[0].dtype)


@compiled
def _spread_slopes(dy: Tensor, tiles: int, size: int, dilation: int) -> list[Tensor]:
    slopes = tf.unstack(_tiled(dy, tiles, size, dilation), axis=1)
    return _as_rows(_mix(_transposed(TRANSFORMS[size].outputs), slopes), dy.dtype)


@compiled
def _collect_input_slopes(slopes: list[Tensor], tiles: int, shape: tuple[int, ...]) -> Tensor:
    size = len(slopes) - 2
    mixed = _mix(_transposed(TRANSFORMS[size].inputs), _by_tile(slopes, tiles))
    parts = [tf.pad(part, [[0, 1], [0, 0], [0, 0]]) for part in mixed[:size]]
    # A tile's last two inputs are the next tile's first two.
    for at, overlap in enumerate(mixed[size:]):
        parts[at] += tf.pad(overlap, [[1, 0], [0, 0], [0, 0]])
    return _untiled(parts, shape, slopes[0].dtype)


@compiled
def _collect_tap_slopes(slopes: list[Tensor]) -> Tensor:
    return tf.stack(_mix(_transposed(TRANSFORMS[len(slopes) - 2].taps), slopes))


def winograd(x: Tensor, kernel: Tensor, dilation: int) -> Tensor:
    """An unpadded convolution.  [T, B, C], [3, C, D] → [T − 2·dilation, B, D]"""
    size = 4 if x.dtype == tf.float32 else 2
    frames = x.shape[0] - 2 * dilation
    tiles = -(-frames // (size * dilation))

    @tf.custom_gradient
    def product(x: Tensor, kernel: Tensor) -> Any:
        shape = tuple(x.shape)
        inputs = _spread_inputs(x, tiles, size, dilation)
        taps = _spread_taps(kernel, size, x.dtype)

        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            slopes = _spread_slopes(dy, tiles, size, dilation)
            dinputs = [tf.matmul(a, b, transpose_b=True) for a, b in zip(slopes, taps, strict=True)]
            dtaps = [tf.matmul(a, b, transpose_a=True) for a, b in zip(inputs, slopes, strict=True)]
            return _collect_input_slopes(dinputs, tiles, shape), _collect_tap_slopes(dtaps)

        products = [tf.matmul(a, b) for a, b in zip(inputs, taps, strict=True)]
        return _collect_outputs(products, tiles, (frames, shape[1], kernel.shape[2])), gradients

    return product(x, kernel)
