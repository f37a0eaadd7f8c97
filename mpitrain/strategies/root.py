"""The default strategy: every rank embeds its rows, and rank 0 computes the loss and the update."""

import numpy as np

from mpitrain.optim.parameters import Weights
from mpitrain.strategies.loss import loss_on_one_rank
from mpitrain.strategies.state import TrainedState
from mpitrain.strategies.stepper import Step
from mpitrain.strategies.synchronous import Synchronous


class Root(Synchronous):
    def prepare(self) -> TrainedState:
        task, layouts = self.task, (self.task.network.layout, self.task.objective.layout)
        self._loss = loss_on_one_rank(task.objective, task.config.batch.size)
        return TrainedState(self.comm, layouts, task.config.optim, sharded=False)

    def step(self, step: int, rate: float, margin: float) -> Step:
        stage, blocks, state, objective = self.stage, self.blocks, self.state, self.task.objective
        is_root, outcome = self.comm.rank == 0, np.zeros(len(objective.names) + 1)
        with stage("batch"):
            batch = next(self.batches)
        with stage("sync"):
            stop, bad = self.sync(step, batch)
        with stage("embed"):
            embeddings = blocks.embed(batch, state.network.part.values)
        with stage("gather"):
            everyone = self.tensors.gather_rows(embeddings, blocks.counts)
        if is_root:
            with stage("loss"):
                loss = self._loss(state.heads.part.values, everyone, batch.plan, margin)
        with stage("scatter"):
            dembeddings = self.tensors.scatter_rows(loss.embeddings if is_root else everyone, blocks.counts)
        with stage("backward"):
            partials = blocks.backward(batch, state.network.part.values, dembeddings)
        with stage("reduce"):
            # Sum, not mean: the loss is already normalised over the global batch.
            gradient = blocks.tree.reduce(partials, self.task.network.layout.size)
        if is_root:
            with stage("update"):
                outcome[:] = state.update(loss.losses, [gradient, loss.heads], rate)
        with stage("broadcast"):
            self.comm.broadcast(outcome)
            state.distribute(state.network)
        *losses, grad_norm = outcome.tolist()
        return Step(losses, grad_norm, step - 1, batch.plan.utterances, stop, bad)

    def weights(self) -> Weights:
        self.state.distribute(self.state.heads)
        return super().weights()
