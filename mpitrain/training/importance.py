"""Put a job with importance sampling together, and run it: training ranks, and perhaps scorers."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from mpitrain.data.loader import Batch, Loader
from mpitrain.errors import Failure
from mpitrain.job.comm import Comm
from mpitrain.job.stopping import StopRequests
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.importance.sampler import Sampler
from mpitrain.strategies.importance.scorers import Scorers, serve
from mpitrain.strategies.importance.sweep import Sweep
from mpitrain.training.loop import Loop, Work
from mpitrain.training.result import write_result
from mpitrain.training.run.folder import RunFolder
from mpitrain.training.setup import Setup
from mpitrain.training.synchronous import describe, start_strategy
from mpitrain.training.timing_log import TimingLog

log = logging.getLogger(__name__)


@dataclass
class ImportanceLoop(Loop):
    sampler: Sampler

    def _work(self, batches: Iterator[Batch], step: int, rate: float, margin: float) -> Work:
        return super()._work(batches, step, rate, margin)._replace(metrics=self.sampler.metrics())

    def _after_step(self, stop: str | None) -> None:
        # First, so that a checkpoint of this step holds its scores.
        self.sampler.after_step(self.strategy)
        super()._after_step(stop)

    def _arrays(self) -> Weights:
        return super()._arrays() | self.sampler.arrays()


def train_by_importance(
    setup: Setup, everyone: Comm, folder: RunFolder, stop_requests: StopRequests, arrays: Weights
) -> None:
    config, timers = setup.config, Timers()
    trainers = everyone.size - config.sampling.scorers
    with closing(Loader(setup.corpus, setup.planner, config, everyone)) as loader:
        folder.begin(config, setup.state.step)
        sweep = Sweep(config, setup.network, setup.planner, loader)
        comm = everyone.split(everyone.rank >= trainers)
        if everyone.rank >= trainers:
            serve(everyone, trainers, sweep, setup.state.step, stop_requests)
            return
        scorers = Scorers(everyone, trainers, sweep.norms.layout, stop_requests)
        sampler = Sampler(setup, comm, timers, folder, loader, sweep, scorers, arrays)
        facts = describe(setup, comm, loader.residency)
        log.info("Importance sampling. Ranks that only score: %d.", config.sampling.scorers)
        timing = TimingLog(comm, timers, folder.path, facts, others=scorers.timings)
        strategy, rows = start_strategy(setup, comm, timers, loader, arrays)
        loop = ImportanceLoop(setup, comm, timers, strategy, folder, stop_requests, timing, sampler)
        try:
            loop.run(sampler.batches(rows))
        except Failure as failure:
            if failure.everywhere:  # Any other aborts the job, and the scorers with it.
                scorers.dismiss(setup.state.step)
            raise
        scorers.dismiss(setup.state.step)
    timing.report()
    write_result(setup, comm, folder)
