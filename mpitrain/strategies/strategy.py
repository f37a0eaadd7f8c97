"""What the training loop knows of a strategy, and the state that the synchronous ones share."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mpitrain.config.schema import OptimConfig
from mpitrain.data.loader import Batch
from mpitrain.job.comm import Comm
from mpitrain.optim import rules
from mpitrain.optim.parameters import Chunk, Layout, Weights


class Outcome(NamedTuple):
    loss: float
    loss_dplda: float
    loss_multiclass: float
    grad_norm: float

    @property
    def finite(self) -> bool:
        """If not, the step changed nothing."""
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Strategy(Protocol):
    """Every method is collective."""

    def step(self, batch: Batch, rate: float, margin: float) -> Outcome: ...

    def weights(self) -> Weights:
        """The model as it is now, on every rank. The arrays change with the next step."""

    def gather_state(self) -> Weights:
        """On rank 0, the weights by their names, and everything else with a `/` in its name."""

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take rank 0's arrays. Weights alone are enough: the rest then starts afresh."""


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

    def update(
        self, shares: Sequence[Share], losses: np.ndarray, squares: Sequence[float], rate: float
    ) -> Outcome:
        """Clip and apply the gradient, if all is finite. `squares` are those of every rank's shares."""
        outcome = Outcome._make([*losses.tolist(), math.sqrt(math.fsum(squares))])
        if outcome.finite:
            self.updates += 1
            factor = rules.clipping_factor(self._config, outcome.grad_norm)
            for part, chunks, gradient, offset in shares:
                rules.update(
                    *(self._config, chunks, part.values, part.moments, gradient),
                    offset=offset,
                    rate=rate,
                    factor=factor,
                    count=self.updates,
                )
        return outcome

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
