"""The weights and the optimiser's moments of a synchronous run, and their update."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpitrain.config.schema import OptimConfig
from mpitrain.job.comm import Comm
from mpitrain.optim import rules
from mpitrain.optim.parameters import Chunk, Layout, Weights


class Part:
    """The network or the heads: its vector, and the optimiser's moments in the same layout."""

    def __init__(self, layout: Layout, config: OptimConfig) -> None:
        self.layout = layout
        self._prefixes = ["", *(f"{name}/" for name in rules.MOMENTS[config.name])]
        self.vectors = [np.zeros(layout.size, np.float32) for _ in self._prefixes]
        self.values, *self.moments = self.vectors

    def arrays(self) -> Weights:
        return {
            prefix + name: array
            for prefix, vector in zip(self._prefixes, self.vectors, strict=True)
            for name, array in self.layout.unpack(vector).items()
        }

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays.get(name, 0) if "/" in name else arrays[name]


class Share(NamedTuple):
    """The chunks of a part that this rank updates, and their gradient, which starts at element `offset`."""

    part: Part
    chunks: Sequence[Chunk]
    gradient: np.ndarray
    offset: int = 0


class TrainedState:
    def __init__(self, network: Layout, heads: Layout, config: OptimConfig) -> None:
        self.network, self.heads = self.parts = Part(network, config), Part(heads, config)
        self._config, self.updates = config, 0

    def squares(self, share: Share) -> list[float]:
        return rules.squared_norms(self._config, share.chunks, share.gradient, share.offset)

    def update(self, shares: Sequence[Share], loss: float, squares: Sequence[float], rate: float) -> float:
        """Clip and apply the gradient, if all is finite. Returns its norm. `squares` are every rank's."""
        norm = math.sqrt(math.fsum(squares))
        if math.isfinite(loss) and math.isfinite(norm):
            self.updates += 1
            factor = rules.clipping_factor(self._config, norm)
            for part, chunks, gradient, offset in shares:
                rules.update(
                    *(self._config, chunks, part.values, part.moments, gradient),
                    offset=offset,
                    rate=rate,
                    factor=factor,
                    count=self.updates,
                )
        return norm

    def weights(self) -> Weights:
        return {name: x for part in self.parts for name, x in part.layout.unpack(part.values).items()}

    def arrays(self) -> Weights:
        return self.network.arrays() | self.heads.arrays() | {"count/updates": np.array(self.updates)}

    def load(self, comm: Comm, arrays: Mapping[str, np.ndarray], *, share_moments: bool) -> None:
        if comm.rank == 0:
            self.updates = int(arrays.get("count/updates", 0))
            for part in self.parts:
                part.load(arrays)
        self.updates = comm.share(self.updates)
        for part in self.parts:
            for vector in part.vectors if share_moments else [part.values]:
                comm.broadcast(vector)
