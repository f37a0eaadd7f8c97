"""The default strategy: every rank embeds its rows, and rank 0 computes the loss and the update."""

from collections.abc import Mapping

import numpy as np

from mpitrain.heads.objective import LossGradients
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.state import Share
from mpitrain.strategies.stepper import Step
from mpitrain.strategies.synchronous import Synchronous


class Root(Synchronous):
    def step(self, step: int, rate: float, margin: float) -> Step:
        comm, timers, blocks, state, objective = (
            self.comm,
            self.timers,
            self.blocks,
            self.state,
            self.task.objective,
        )
        outcome = np.zeros(len(objective.names) + 1)
        with timers("batch"):
            batch = next(self.batches)
        with timers("sync"):
            stop, bad = self.sync(step, batch)
        with timers("embed"):
            embeddings = blocks.embed(batch, state.network.values)
        with timers("gather"):
            everyone = comm.gather_rows(embeddings, blocks.counts)
        if comm.rank == 0:
            with timers("loss"):
                found = objective.gradients(
                    state.heads.values, everyone, batch.plan, range(len(everyone)), margin
                )
        with timers("scatter"):
            dembeddings = comm.scatter_rows(everyone if comm.rank else found.embeddings, blocks.counts)
        with timers("backward"):
            partials = blocks.backward(batch, dembeddings)
        with timers("reduce"):
            # Sum, not mean: the loss is already normalised over the global batch.
            gradient = blocks.tree.reduce(partials, state.network.layout.size)
        if comm.rank == 0:
            with timers("update"):
                outcome[:] = *found.losses, self._update(found, gradient, rate)
        with timers("broadcast"):
            comm.broadcast(outcome)
            comm.broadcast(state.network.values)
        *losses, grad_norm = outcome.tolist()
        return Step(losses, grad_norm, step - 1, batch.plan.utterances, stop, bad)

    def _update(self, found: LossGradients, gradient: np.ndarray, rate: float) -> float:
        state, gradients = self.state, (gradient, found.heads)
        shares = [Share(part, part.layout.chunks, g) for part, g in zip(state.parts, gradients, strict=True)]
        squares = [square for share in shares for square in state.squares(share)]
        return state.update(shares, found.losses[0], squares, rate)

    def weights(self) -> Weights:
        self.comm.broadcast(self.state.heads.values)
        return self.state.weights()

    def gather_state(self) -> Weights:
        return self.state.arrays()

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.state.load(self.comm, arrays, share_moments=False)
