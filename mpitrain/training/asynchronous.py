"""Put an asynchronous job together, on ranks or in the simulator, and run it."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpitrain.data.bad import BadUtterance
from mpitrain.data.loader import Loader
from mpitrain.errors import Failure
from mpitrain.job.comm import Comm
from mpitrain.job.stopping import StopRequests
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Layout, Weights
from mpitrain.optim.rules import frozen_groups
from mpitrain.strategies.asynchronous.dispatcher import Dispatcher, SeededDispatcher
from mpitrain.strategies.asynchronous.gradients import Gradients
from mpitrain.strategies.asynchronous.remote import RemoteWorkers, Worker
from mpitrain.strategies.asynchronous.replay import ReplayDispatcher
from mpitrain.strategies.asynchronous.server import Job, Server
from mpitrain.strategies.asynchronous.simulated import SimulatedWorkers, require_memory
from mpitrain.strategies.blocks import Blocks
from mpitrain.training.cluster import Cluster, compare_weights
from mpitrain.training.result import write_result
from mpitrain.training.run.folder import RunFolder
from mpitrain.training.server_loop import ServerLoop, ServerState
from mpitrain.training.setup import Setup
from mpitrain.training.synchronous import describe
from mpitrain.training.timing_log import TimingLog

log = logging.getLogger(__name__)

CHECKPOINT_COPIES = 3
"""Writing a checkpoint holds the arrays, the bytes of each, and the file's content."""


@dataclass(frozen=True, kw_only=True)
class _ServerLog(TimingLog):
    state: ServerState
    ranks: RemoteWorkers | None

    def report(self) -> None:
        log.info("%s", self.state.server.traffic)
        if self.state.simulation:
            log.info("Simulated time: %.1f s.", self.state.simulation.dispatcher.now)
        if self.ranks:
            self.ranks.tell_all("report")
        super().report()


class _Job:
    def __init__(
        self,
        setup: Setup,
        comm: Comm,
        folder: RunFolder,
        stop_requests: StopRequests,
        loader: Loader,
        layout: Layout,
    ) -> None:
        self.setup, self.comm, self.folder, self.stop_requests = setup, comm, folder, stop_requests
        self.loader, self.layout, self.timers = loader, layout, Timers()
        config, state = setup.config, setup.state
        frozen = frozen_groups(config.optim)
        blocks = Blocks(
            Comm(), self.timers, config.batch, setup.network, loader.features, state.precision, frozen
        )
        self.gradients = Gradients(self.timers, blocks, setup.objective)
        role = "simulator" if state.simulated else "worker" if comm.rank else "server"
        facts = describe(setup, comm, loader.residency) | {"softsync": config.server.softsync}
        self.timing = TimingLog(comm, self.timers, folder.path, facts, role)
        self.problems: list[BadUtterance] = []

    def _reason_to_stop(self) -> str | None:
        return self.stop_requests.reason() or self.loader.outage

    def work(self) -> None:
        values = np.empty(self.layout.size, np.float32)
        Worker(
            self.comm, self.timers, self.setup.planner, self.loader, self.gradients, values,
            self._reason_to_stop, self.timing.report,
        ).run()  # fmt: skip
        with self.comm.together():
            pass  # Whatever ended the server's loop is raised here too.

    def serve(self, arrays: Weights) -> None:
        workers = RemoteWorkers(self.comm, self.timers, self.layout.size, self.problems)
        state = ServerState(Server(self.setup.config, self.layout, workers, self.timers), None)
        starts = {self.setup.state.step + 1: self.comm.size - 1}
        with self.comm.together():
            try:
                self._loop(state, arrays, starts, workers)
            except Failure:
                workers.tell_all("end")
                raise
            workers.tell_all("end")

    def simulate(self, arrays: Weights, cluster: Cluster) -> None:
        config, run = self.setup.config, self.setup.state
        dispatcher: Dispatcher = SeededDispatcher(config.simulate, config.seed)
        starts = {1: cluster.workers}
        if cluster.record:
            dispatcher = ReplayDispatcher(cluster.record, run.step)
            starts = {step.step: step.workers for step in cluster.record if step.workers}
        workers = SimulatedWorkers(dispatcher, self._compute)
        state = ServerState(Server(config, self.layout, workers, self.timers), workers)
        self._loop(state, arrays, starts, None)
        if config.simulate.replay:
            compare_weights(Path(config.simulate.replay), run.step, state.weights())

    def _compute(self, job: Job, values: np.ndarray) -> tuple[list[float], np.ndarray]:
        with self.timers("batch"):
            batch = self.loader.load(self.setup.planner.plan(job.turn, job.worker), self.gradients.rows)
        self.problems += batch.problems
        return self.gradients.compute(batch, values, job.margin)

    def _loop(
        self, state: ServerState, arrays: Weights, starts: dict[int, int], ranks: RemoteWorkers | None
    ) -> None:
        def reason_to_stop() -> str | None:
            return self._reason_to_stop() or (ranks.stop if ranks else None)

        state.resume(self.setup.state.step, arrays)
        arrays.clear()
        timing = _ServerLog(**vars(self.timing), state=state, ranks=ranks)
        ServerLoop(
            setup=self.setup, comm=Comm(), timers=self.timers, strategy=state, folder=self.folder,
            stop_requests=self.stop_requests, timing=timing, starts=starts, problems=self.problems,
            reason_to_stop=reason_to_stop,
        ).run(iter(()))  # fmt: skip
        timing.report()


def train_asynchronously(
    setup: Setup,
    comm: Comm,
    folder: RunFolder,
    stop_requests: StopRequests,
    arrays: Weights,
    cluster: Cluster,
) -> None:
    config, state = setup.config, setup.state
    layout = Layout([*setup.network.layout.slots, *setup.objective.layout.slots])
    with closing(Loader(setup.corpus, setup.planner, config, comm)) as loader:
        if state.simulated:
            require_memory(config.server, cluster.workers, setup.steps, 4 * layout.size, CHECKPOINT_COPIES)
        folder.begin(config, state.step)
        job = _Job(setup, comm, folder, stop_requests, loader, layout)
        if state.simulated:
            job.simulate(arrays, cluster)
        elif comm.rank == 0:
            job.serve(arrays)
        else:
            job.work()
    write_result(setup, comm, folder)
