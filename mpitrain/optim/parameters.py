"""Named arrays in one flat float32 vector, which is what ranks send and optimisers update.

A gradient has the same layout. Where the vector holds a running statistic, the gradient holds the batch's.
"""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Weights = dict[str, np.ndarray]

STATISTICS_RATE = 0.1
"""How far a running statistic moves towards the batch's at each step."""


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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def initial(self, seed: int) -> np.ndarray:
        if not self.spread:
            return np.full(self.shape, self.fill, np.float32)
        random = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        return random.uniform(-self.spread, self.spread, self.shape).astype(np.float32)


class Layout:
    def __init__(self, slots: Iterable[Slot], multiple: int = 1) -> None:
        """Each array is padded with zeros to a `multiple` of elements."""
        self.slots = list(slots)
        self.spans: dict[str, slice] = {}
        self.size = 0
        for slot in self.slots:
            self.spans[slot.name] = slice(self.size, self.size + slot.size)
            self.size += slot.size + -slot.size % multiple

    @property
    def trained_size(self) -> int:
        return sum(slot.size for slot in self.slots if slot.kind == "trained")

    def unpack(self, vector: np.ndarray) -> Weights:
        """Views into the vector, by name."""
        return {slot.name: vector[self.spans[slot.name]].reshape(slot.shape) for slot in self.slots}

    def pack(self, arrays: Mapping[str, np.ndarray | None]) -> np.ndarray:
        """A new vector, with zeros where `arrays` has nothing."""
        vector = np.zeros(self.size, np.float32)
        for name, span in self.spans.items():
            if (array := arrays.get(name)) is not None:
                vector[span] = np.asarray(array).reshape(-1)
        return vector
