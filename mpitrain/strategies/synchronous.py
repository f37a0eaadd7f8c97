"""What `root` and `sharded` share: all ranks take each step together, on one global batch."""

import itertools
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from mpitrain.batches.loader import Batch
from mpitrain.batches.plan import Plan
from mpitrain.corpus.bad import BadUtterance
from mpitrain.device.transfer import DeviceComm, timed
from mpitrain.errors import Failure
from mpitrain.optim.parameters import Arrays, Weights
from mpitrain.strategies.blocks import Blocks
from mpitrain.strategies.state import TrainedState
from mpitrain.strategies.stepper import DataOutage, Rank, Stepper, Task, Timings

log = logging.getLogger(__name__)

Batches = Callable[[range], Iterator[Batch]]
"""Loads these rows of each coming batch."""


def load_ahead(task: Task, rank: Rank, plans: Iterator[Plan], rows: range) -> Iterator[Batch]:
    """The loader's thread also computes what a step needs of the whole batch."""

    def prepared(plan: Plan) -> Plan:
        _ = plan.digest
        if task.config.loss.dplda.weight:
            _ = plan.pair_counts
        return plan

    return rank.loader.batches(map(prepared, plans), rows)


class Synchronous(Stepper):
    def __init__(self, task: Task, rank: Rank, arrays: Weights, batches: Batches | None = None) -> None:
        """Takes over rank 0's `arrays`, and empties them. Without `batches`, the planner's are loaded."""
        self.task, self.rank, self.comm, self.tensors = task, rank, rank.comm, DeviceComm(rank.comm)
        self.stage, self.blocks = partial(timed, rank.timers), Blocks(task, rank)
        self.state = self.prepare()
        self.load_state(arrays)
        arrays.clear()
        if idle := self.blocks.counts.count(0):
            log.warning("%d of the ranks have no rows. Raise batch.size, or start fewer ranks.", idle)
        rows = self.blocks.rows_to_load
        plans = map(task.planner.plan, itertools.count(task.steps_done + 1))
        self.batches = batches(rows) if batches else load_ahead(task, rank, plans, rows)

    @abstractmethod
    def prepare(self) -> TrainedState:
        """Set up the strategy's loss. Returns its state, without values yet."""

    def sync(self, step: int, batch: Batch) -> tuple[str | None, list[BadUtterance]]:
        """Check that all ranks hold the same batch. Returns any reason to stop, and all bad utterances."""
        comm, news = self.comm, [self.rank.stop_requests.reason(), batch.problems, batch.outage]
        mine = np.array([[step, batch.plan.digest, any(news)]], np.int64)
        everyone = comm.allgather_rows(mine, [1] * comm.size)
        for rank in np.flatnonzero((everyone[:, :2] != everyone[0, :2]).any(1)):
            raise Failure(
                f"rank {rank} on {comm.hosts[rank]} holds another batch than rank 0 at step {step}. "
                "Check that all ranks have the same data and the same version of numpy.",
                everywhere=True,
            )
        if not everyone[:, 2].any():
            return None, []
        reasons, problems, outages = zip(*comm.collect(news), strict=True)
        if outage := next(filter(None, outages), None):
            raise DataOutage(outage)
        return next(filter(None, reasons), None), [BadUtterance(*bad) for found in problems for bad in found]

    def weights(self) -> Weights:
        return self.state.weights()

    def gather_state(self) -> Arrays:
        return self.state.arrays()

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.state.load(arrays)

    def timings(self, last: bool) -> Timings:
        return self.rank.gather_timings()
