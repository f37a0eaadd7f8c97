"""Named arrays in one flat float32 vector, which is what ranks send and optimisers update.

A gradient has the same layout. Where the vector holds a running statistic, the gradient holds the batch's.
"""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Weights = dict[str, np.ndarray]

STATISTICS_RATE = 0.1
"""How far a running statistic moves towards the batch's at each step."""
CHUNK = 32768
"""Sums run over chunks and ranks own whole chunks. One is small enough to be updated in the cache."""


@dataclass(frozen=True)
class Slot:
    """An array of the model. It starts at `fill`, or uniform within ±`spread`."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["trained", "statistic"] = "trained"
    fill: float = 0.0
    spread: float = 0.0
    decays: bool = True

    @classmethod
    def uniform(cls, name: str, shape: Sequence[int], inputs: Sequence[int]) -> "Slot":
        return cls(name, tuple(shape), spread=math.prod(inputs) ** -0.5)

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]

    def initial(self, seed: int) -> np.ndarray:
        if not self.spread:
            return np.full(self.shape, self.fill, np.float32)
        random = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        return random.uniform(-self.spread, self.spread, self.shape).astype(np.float32)


class Chunk(NamedTuple):
    slot: Slot
    start: int
    stop: int


class Layout:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = list(slots)
        self.spans: dict[str, slice] = {}
        self.chunks: list[Chunk] = []
        self.size = 0
        for slot in self.slots:
            start, self.size = self.size, self.size + math.prod(slot.shape)
            self.spans[slot.name] = slice(start, self.size)
            self.chunks += [
                Chunk(slot, at, min(at + CHUNK, self.size)) for at in range(start, self.size, CHUNK)
            ]

    @property
    def trained_size(self) -> int:
        return sum(math.prod(slot.shape) for slot in self.slots if slot.kind == "trained")

    def unpack(self, vector: np.ndarray) -> Weights:
        """Views into the vector, by name."""
        return {slot.name: vector[self.spans[slot.name]].reshape(slot.shape) for slot in self.slots}

    def pack(self, arrays: Mapping[str, np.ndarray | None]) -> np.ndarray:
        """A new vector, with zeros where `arrays` has nothing."""
        vector = np.empty(self.size, np.float32)
        for name, span in self.spans.items():
            array = arrays.get(name)
            vector[span] = 0 if array is None else np.asarray(array).reshape(-1)
        return vector
