"""Embeddings of utterances of any length, in batches whose padding changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from mpitrain.device.exhaustion import explaining_exhaustion
from mpitrain.device.numerics import full_float32
from mpitrain.errors import InputError
from mpitrain.job.activity import activity
from mpitrain.models.cpu.inference import InferenceLayers
from mpitrain.models.layers import Layers

if TYPE_CHECKING:
    from mpitrain.models.network import Network

CHUNK_FRAMES = 10_000
"""A longer utterance is embedded in equal chunks of at most this length, and these are averaged."""
CPU_BATCH_FRAMES, GPU_BATCH_FRAMES = 2_000, 30_000
LENGTH_BITS = 4
"""Lengths are padded to this many significant bits: by 4% on average, and by an eighth at most."""
XLA_LENGTH_BITS, XLA_MIN_FRAMES, XLA_ROWS = 2, 256, (4, 16, 64)
"""XLA compiles for each shape, so it gets two lengths in each octave, and a few numbers of rows."""
MEMORY_ADVICE = (
    "batch.group bounds only the training step. Start fewer ranks on this machine, or lower "
    "train.check_frames for a dev check. With an empty CUDA_VISIBLE_DEVICES a command runs on the CPU."
)

Read = Callable[[int, int, int], np.ndarray]
"""(item, first frame, end frame) → features [end − first, bins]"""


class Chunk(NamedTuple):
    frames: int
    item: int
    start: int


def _chunks(lengths: Sequence[int]) -> Iterator[Chunk]:
    for item, length in enumerate(lengths):
        parts = -(-length // CHUNK_FRAMES)
        for part in range(parts):
            start = length * part // parts
            yield Chunk(length * (part + 1) // parts - start, item, start)


class Embedder:
    def __init__(self, network: Network, weights: Mapping[str, np.ndarray], kernels: str = "cpu") -> None:
        self.network, self._xla = network, kernels == "xla"
        names = [slot.name for slot in network.layout.slots]
        self._weights = {name: tf.Variable(weights[name], trainable=False) for name in names}
        self._batch_frames = GPU_BATCH_FRAMES if tf.config.get_visible_devices("GPU") else CPU_BATCH_FRAMES

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._weights.items():
            variable.assign(weights[name])

    def embed(self, lengths: Sequence[int], read: Read) -> tuple[np.ndarray, dict[int, str]]:
        """One embedding for each length, and why some items have none. One batch is in memory at a time."""
        sums = np.zeros((len(lengths), self.network.dim))
        failed = {item: "it has no frames" for item, length in enumerate(lengths) if not length}
        for batch in self._batches(sorted(_chunks(lengths), reverse=True)):
            loaded = {}
            for chunk in batch:
                try:
                    if chunk.item not in failed:
                        loaded[chunk] = read(chunk.item, chunk.start, chunk.start + chunk.frames)
                except InputError as error:
                    failed[chunk.item] = str(error)
                activity.beat()
            if loaded:
                for chunk, embedding in zip(loaded, self._run(list(loaded.values())), strict=True):
                    sums[chunk.item] += embedding * (chunk.frames / lengths[chunk.item])
        return sums.astype(np.float32), failed

    def _padded(self, frames: int) -> int:
        """oneDNN prepares its kernels again for each new shape, so few lengths are used."""
        frames = max(frames, self.network.context, self._xla * XLA_MIN_FRAMES)
        bits = XLA_LENGTH_BITS if self._xla else LENGTH_BITS
        step = 2 ** max(frames.bit_length() - bits, 0) if self.network.masks else 1
        return -(-frames // step) * step

    def _most_rows(self, length: int) -> int:
        rows = max(self._batch_frames // length, 1)
        return min(rows, XLA_ROWS[-1]) if self._xla else rows

    def _batches(self, longest_first: list[Chunk]) -> Iterator[list[Chunk]]:
        for length, alike in groupby(longest_first, lambda chunk: self._padded(chunk.frames)):
            while batch := list(islice(alike, self._most_rows(length))):
                yield batch

    def _run(self, matrices: list[np.ndarray]) -> np.ndarray:
        """A matrix shorter than the network's context is repeated to that length."""
        rows, bins, frames = len(matrices), self.network.bins, self._padded(max(map(len, matrices)))
        if self._xla:
            rows = min(next(size for size in XLA_ROWS if size >= rows), self._most_rows(frames))
        features, lengths = np.zeros((rows, frames, bins), np.float32), np.full(rows, frames, np.int32)
        for row, matrix in enumerate(matrices):
            lengths[row] = length = max(len(matrix), self.network.context)
            features[row, :length] = matrix if len(matrix) == length else np.resize(matrix, (length, bins))
        work = f"embedding {rows} × {frames:,} frames with {self.network.config.name}"
        with activity.long_job(), full_float32(), explaining_exhaustion(work, MEMORY_ADVICE):
            return self._graph(tf.constant(features), tf.constant(lengths)).numpy()[: len(matrices)]

    @cached_property
    def _graph(self) -> Callable[..., tf.Tensor]:
        def embed(features: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
            weights = {name: variable.value() for name, variable in self._weights.items()}
            kind = Layers if self._xla else InferenceLayers
            return self.network.apply(kind(weights, lengths if self.network.masks else None), features)

        signature = tf.TensorSpec([None, None, self.network.bins]), tf.TensorSpec([None], tf.int32)
        return tf.function(embed, autograph=False, jit_compile=self._xla).get_concrete_function(*signature)
