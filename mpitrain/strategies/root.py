"""The default strategy: every rank embeds its rows, and rank 0 computes the loss and the update."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mpitrain.data.loader import Batch
from mpitrain.heads.objective import Objective, Slopes
from mpitrain.job.comm import Comm
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.blocks import Blocks
from mpitrain.strategies.strategy import Outcome, Share, TrainedState


@dataclass
class Root:
    comm: Comm
    timers: Timers
    blocks: Blocks
    objective: Objective
    state: TrainedState

    def step(self, batch: Batch, rate: float, margin: float) -> Outcome:
        comm, timers, blocks, state = self.comm, self.timers, self.blocks, self.state
        outcome = np.zeros(len(Outcome._fields))
        with timers("embed"):
            embeddings = blocks.embed(batch, state.network.values)
        with timers("gather"):
            everyone = comm.gather_rows(embeddings, blocks.counts)
        if comm.rank == 0:
            with timers("loss"):
                slopes = self.objective.slopes(
                    state.heads.values, everyone, batch.plan, range(len(everyone)), margin
                )
        with timers("scatter"):
            own_slopes = comm.scatter_rows(everyone if comm.rank else slopes.embeddings, blocks.counts)
        with timers("backward"):
            partials = blocks.backward(batch, own_slopes)
        with timers("reduce"):
            # Sum, not mean: the loss is already normalised over the global batch.
            gradient = blocks.tree.reduce(partials, state.network.layout.size)
        if comm.rank == 0:
            with timers("update"):
                outcome[:] = self._update(slopes, gradient, rate)
        with timers("broadcast"):
            comm.broadcast(outcome)
            comm.broadcast(state.network.values)
        return Outcome(*outcome.tolist())

    def _update(self, slopes: Slopes, gradient: np.ndarray, rate: float) -> Outcome:
        state, gradients = self.state, (gradient, slopes.heads)
        shares = [Share(part, part.layout.chunks, g) for part, g in zip(state.parts, gradients, strict=True)]
        squares = [square for share in shares for square in state.squares(share)]
        return state.update(shares, slopes.losses, squares, rate)

    def weights(self) -> Weights:
        self.comm.broadcast(self.state.heads.values)
        return self.state.weights()

    def gather_state(self) -> Weights:
        return self.state.arrays()

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.state.load(self.comm, arrays, share_moments=False)
