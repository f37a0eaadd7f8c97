"""The flat parameter vector on the device, which compiled functions slice and join."""

import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.optim.parameters import Layout, Slot

ROW = 128
"""Each array is padded to whole rows of this length. So a row has one learning rate, ranks can own whole
rows, and on a CPU an array is an aligned slice that needs no copy."""


class FlatLayout(Layout):
    def __init__(self, slots: Iterable[Slot]) -> None:
        super().__init__(slots, ROW)
        self._rows = [-(-slot.size // ROW) for slot in self.slots]

    def by_row(self, value: Callable[[Slot], float]) -> np.ndarray:
        """Its slot's value for each row.  [rows, 1]"""
        return np.repeat(np.array([value(slot) for slot in self.slots], np.float32), self._rows)[:, None]

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """In few operations, since each slows the first step, and a deep network has a thousand arrays."""
        padded = tf.split(vector, [ROW * rows for rows in self._rows]) if self.slots else []
        parts = (x[: slot.size] if slot.size % ROW else x for slot, x in zip(self.slots, padded, strict=True))
        return {
            slot.name: part if len(slot.shape) == 1 else tf.reshape(part, slot.shape)
            for slot, part in zip(self.slots, parts, strict=True)
        }

    def join(self, tensors: Mapping[str, Tensor | None]) -> Tensor:
        """With zeros where `tensors` has nothing."""
        zeros = functools.cache(tf.zeros)
        parts = [zeros(0)]
        for slot in self.slots:
            if (tensor := tensors.get(slot.name)) is None:
                tensor = zeros(slot.size)
            parts.append(tensor if tensor.shape == (slot.size,) else tf.reshape(tensor, [-1]))
            if padding := -slot.size % ROW:
                parts.append(zeros(padding))
        return tf.concat(parts, 0)


class Vector:
    """A flat variable, kept as rows: with a factor for each row, XLA writes a flat result half as fast."""

    def __init__(self, rows: int) -> None:
        self.rows = tf.Variable(tf.zeros([rows, ROW]), trainable=False)

    def assign(self, flat: Tensor | np.ndarray) -> None:
        self.rows.assign(tf.reshape(flat, [-1, ROW]))

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> Tensor:
        return tf.reshape(self.rows, [-1])
