"""A worker's arithmetic, which is the same on a real rank and in the simulator."""

from contextlib import nullcontext

import numpy as np

from mpitrain.data.loader import Batch
from mpitrain.data.plan import Plan
from mpitrain.job.activity import activity
from mpitrain.optim.parameters import Layout
from mpitrain.strategies.blocks import Blocks
from mpitrain.strategies.stepper import Rank, Task


class Gradients:
    def __init__(self, task: Task, rank: Rank) -> None:
        """`rank.comm` is this rank alone: a worker's pairs and statistics involve nobody else."""
        self._timers, self._blocks, self._objective = rank.timers, Blocks(task, rank), task.objective
        self.layout = Layout([*task.network.layout.slots, *task.objective.layout.slots])
        self.rows = self._blocks.rows
        self._compiled: set[int] = set()

    def compiles(self, plan: Plan) -> bool:
        return plan.frames not in self._compiled

    def compute(self, batch: Batch, values: np.ndarray, margin: float) -> tuple[list[float], np.ndarray]:
        """The losses and the gradient. Both vectors are in `layout`."""
        timers, blocks = self._timers, self._blocks
        network, heads = np.split(values, [len(values) - self._objective.layout.size])
        with activity.long_job() if self.compiles(batch.plan) else nullcontext():
            with timers("embed"):
                embeddings = blocks.embed(batch, network)
            with timers("loss"):
                found = self._objective.gradients(heads, embeddings, batch.plan, self.rows, margin)
            with timers("backward"):
                gradient = blocks.tree.reduce(blocks.backward(batch, found.embeddings), len(network))
                gradient = np.concatenate([gradient, found.heads])
        self._compiled.add(batch.plan.frames)
        return found.losses.tolist(), gradient
