"""The training loop as a parameter server runs it: alone, with a step that is one update."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpitrain.data.bad import BadUtterance
from mpitrain.data.loader import Batch
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.asynchronous.replay import ReplayDispatcher
from mpitrain.strategies.asynchronous.rules import default_rate
from mpitrain.strategies.asynchronous.server import Server
from mpitrain.strategies.asynchronous.simulated import SimulatedWorkers
from mpitrain.strategies.strategy import Outcome
from mpitrain.training.loop import Loop, Work

log = logging.getLogger(__name__)


@dataclass
class ServerState:
    """What the loop checks, saves and rolls back."""

    server: Server
    simulation: SimulatedWorkers | None

    def weights(self) -> Weights:
        return self.server.model.weights()

    def gather_state(self) -> Weights:
        arrays = self.server.model.arrays() | self.server.traffic.arrays()
        return arrays | self.server.jobs_arrays() | self.simulation.arrays() if self.simulation else arrays

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The gradients under way belong to the weights that are given up, and go with them."""
        self.server.model.load(arrays)
        self.server.restart(self.server.count)

    def resume(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        self.server.model.load(arrays)
        self.server.clock = step
        if step:
            self.server.traffic.load(arrays)
            if self.simulation:
                self.server.load_jobs(arrays)
                self.simulation.load(arrays)


@dataclass(kw_only=True)
class ServerLoop(Loop):
    strategy: ServerState  # type: ignore[assignment]  # Only `_work` needs more of a strategy.
    starts: dict[int, int]
    """The steps at which all workers start afresh, and how many they are from then on."""
    problems: list[BadUtterance]
    """Filled as the workers meet bad utterances."""
    reason_to_stop: Callable[[], str | None]

    def _step(self, batches: Iterator[Batch]) -> tuple[Outcome, str | None]:
        server, state = self.strategy.server, self.state
        if count := self.starts.get(state.step + 1):
            server.restart(count)
        if count or self.config is self.setup.config:
            self._settle_rate(server.count)
        sound, saved = state.sound_step, state.regular[-1]
        outcome, stop = super()._step(batches)
        # A finite gradient vouches for a checkpoint only if its parameters are no older than that.
        state.sound_step = saved if outcome.finite and self._newest_clock >= saved else sound
        return outcome, stop

    def _roll_back(self) -> None:
        super()._roll_back()
        # The gradients to come must not vouch for a checkpoint that was just given up.
        state = self.state
        state.regular = [step for step in state.regular if step < state.sound_step] + [state.sound_step]

    def _settle_rate(self, workers: int) -> None:
        config = self.setup.config
        quorum = config.server.quorum(workers)
        usual = default_rate(config.parallel.strategy, workers, quorum)
        optim = config.optim.model_copy(update={"lr": config.optim.lr or usual})
        self.config = config.model_copy(update={"optim": optim})
        source = (
            f"from optim.lr; the rule's default here is {usual:.3g}" if config.optim.lr else "its default"
        )
        log.info(
            "Workers: %s, gradients an update: %s. %s has no momentum, and "
            "the peak rate %.3g (%s), times %g for the DPLDA head.",
            *(
                f"{workers:,}",
                f"{quorum:,}",
                config.parallel.strategy,
                optim.lr,
                source,
                optim.lr_scale.dplda,
            ),
        )

    def _work(self, batches: Iterator[Batch], step: int, rate: float, margin: float) -> Work:
        server, simulation = self.strategy.server, self.strategy.simulation
        began = simulation.dispatcher.now if simulation else 0.0
        update = server.step(rate, margin)
        self._newest_clock: int = step - 1 - min(update.staleness)
        outcome = Outcome._make([*update.losses, update.grad_norm])
        metrics: dict[str, Any] = {
            "staleness": sum(update.staleness) / len(update.staleness),
            "bytes_moved": server.traffic.moved,
            "bytes_saved": server.traffic.saved,
            "arrivals": update.arrivals,
        }
        if step in self.starts:
            metrics["workers"] = server.count
        if simulation:
            metrics["simulated_seconds"] = simulation.dispatcher.now - began
            if isinstance(simulation.dispatcher, ReplayDispatcher):
                simulation.dispatcher.compare(step, outcome.loss)
        if self.problems and self._bad is not None:
            self._bad.add(self.problems)
            self.problems.clear()
        spoilt = [
            i for job in update.spoilt for i in self.setup.planner.plan(job.turn, job.worker).utterances
        ]
        return Work(outcome, self.reason_to_stop(), np.array(spoilt), metrics)
