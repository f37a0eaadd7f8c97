"""A worker's arithmetic, which is the same on a real rank and in the simulator."""

from contextlib import nullcontext

import numpy as np

from mpitrain.data.loader import Batch
from mpitrain.data.plan import Plan
from mpitrain.heads.objective import Objective
from mpitrain.job.activity import activity
from mpitrain.job.timers import Timers
from mpitrain.strategies.blocks import Blocks


class Gradients:
    def __init__(self, timers: Timers, blocks: Blocks, objective: Objective) -> None:
        """`blocks` are those of one rank alone: a worker's pairs and statistics involve nobody else."""
        self._timers, self._blocks, self._objective = timers, blocks, objective
        self.rows = blocks.rows
        self._compiled: set[int] = set()

    def compiles(self, plan: Plan) -> bool:
        return plan.frames not in self._compiled

    def compute(self, batch: Batch, values: np.ndarray, margin: float) -> tuple[list[float], np.ndarray]:
        """The three losses and the gradient. Both vectors hold the network, and then the heads."""
        timers, blocks = self._timers, self._blocks
        network, heads = np.split(values, [len(values) - self._objective.layout.size])
        with activity.long_job() if self.compiles(batch.plan) else nullcontext():
            with timers("embed"):
                embeddings = blocks.embed(batch, network)
            with timers("loss"):
                slopes = self._objective.slopes(heads, embeddings, batch.plan, self.rows, margin)
            with timers("backward"):
                gradient = blocks.tree.reduce(blocks.backward(batch, slopes.embeddings), len(network))
                gradient = np.concatenate([gradient, slopes.heads])
        self._compiled.add(batch.plan.frames)
        return slopes.losses.tolist(), gradient
