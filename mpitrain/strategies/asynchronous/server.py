"""The parameter server. It takes every decision, so a run is a function of the order of arrival alone."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from mpitrain.config.schema import Config
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Layout, Weights
from mpitrain.strategies.asynchronous import rules
from mpitrain.strategies.asynchronous.model import Gradient, ServerModel
from mpitrain.strategies.asynchronous.traffic import Traffic

# A stream of random numbers for each purpose, apart from those of the batch plan.
FETCH, PUSH, SPEED, DURATION = range(101, 105)


class Job(NamedTuple):
    worker: int
    turn: int
    """The number of this worker's batch."""
    clock: int
    """The server's clock at which the job's parameters were fetched."""
    margin: float


class Workers(Protocol):
    def reset(self, count: int) -> None:
        """Abandon all jobs."""

    def start(self, job: Job, values: np.ndarray | None) -> None:
        """Without `values`, the worker keeps the parameters that it has."""

    def next_done(self) -> int:
        """Wait for a worker to end its job. It then waits until it is given another."""

    def result(self, job: Job, push: bool) -> tuple[list[float], np.ndarray | None]:
        """The losses of a job that has ended, the total first, and its gradient if it is to be pushed."""


class Update(NamedTuple):
    losses: list[float]
    grad_norm: float
    """Like the losses, a mean over the update's gradients."""
    arrivals: list[int]
    """The workers in the order in which they arrived, with those whose gradient was dropped."""
    staleness: list[int]
    non_finite: list[Job]
    """The jobs that were not finite. If there is any, the parameters have not changed."""


class Server:
    """Its clock counts steps, skipped ones too. Between steps no gradient is pending."""

    def __init__(self, config: Config, layout: Layout, workers: Workers, timers: Timers) -> None:
        self._config, self._seed, self._workers, self._timers = config.server, config.seed, workers, timers
        self.model = ServerModel(config, layout)
        self.traffic = Traffic(self.model.values.nbytes)
        self.clock = self.count = 0
        self._jobs: dict[int, Job] = {}
        self._last: dict[int, Gradient] = {}
        self._idle: list[int] = []
        self._turns: list[int] = []

    def restart(self, count: int) -> None:
        """Go on with `count` workers that hold nothing."""
        self._workers.reset(count)
        self.count, self._jobs, self._last, self._idle = count, {}, {}, list(range(count))
        # A worker starts at most one job per step, so no batch with a higher number has been used.
        self._turns = [self.clock] * count

    def step(self, rate: float, margin: float) -> Update:
        for worker in self._idle:
            self._start(worker, margin)
        arrivals: list[int] = []
        pending: list[tuple[Job, list[float], Gradient]] = []
        while len(pending) < self._config.quorum(self.count):
            job = self._jobs[self._workers.next_done()]
            arrivals.append(job.worker)
            if self._is_too_stale(job.clock):
                self.traffic.events["dropped"] += 1
                self._start(job.worker, margin)
            else:
                pending.append((job, *self._receive(job)))
        jobs, losses, gradients = zip(*pending, strict=True)
        staleness = [self.clock - gradient.clock for gradient in gradients]
        non_finite = [
            job for job, loss, g in pending if not (math.isfinite(loss[0]) and math.isfinite(g.norm))
        ]
        for job in non_finite:
            # What it holds may be the cause, so it must fetch and push next time.
            del self._jobs[job.worker]
            self._last.pop(job.worker, None)
        if not non_finite:
            with self._timers("update"):
                self.model.update(gradients, self.clock, rate)
            self.traffic.staleness.update(staleness)
        self.clock += 1
        self._idle = [job.worker for job in jobs]
        means = [sum(column) / len(jobs) for column in zip(*losses, strict=True)]
        return Update(means, sum(g.norm for g in gradients) / len(jobs), arrivals, staleness, non_finite)

    def _is_too_stale(self, clock: int) -> bool:
        return self._config.max_staleness is not None and self.clock - clock > self._config.max_staleness

    def _is_due(self, purpose: int, worker: int, every: int, cost: float) -> bool:
        turn = self._turns[worker]
        if not cost:
            return (turn - 1) % every == 0
        draw = np.random.default_rng([self._seed, turn, worker, purpose]).random()
        return draw < rules.transfer_probability(self.model.mean_magnitude, cost)

    def _start(self, worker: int, margin: float) -> None:
        config, before = self._config, self._jobs.get(worker)
        self._turns[worker] += 1
        keeps = (
            before is not None
            and not self._is_too_stale(before.clock)
            and not self._is_due(FETCH, worker, config.fetch_every, config.fetch_cost)
        )
        self.traffic.events["not fetched" if keeps else "fetched"] += 1
        clock = before.clock if before and keeps else self.clock
        self._jobs[worker] = job = Job(worker, self._turns[worker], clock, margin)
        self._workers.start(job, None if keeps else self.model.values)

    def _receive(self, job: Job) -> tuple[list[float], Gradient]:
        config, last = self._config, self._last.get(job.worker)
        push = (
            last is None
            or self._is_too_stale(last.clock)
            or self._is_due(PUSH, job.worker, config.push_every, config.push_cost)
        )
        self.traffic.events["pushed" if push else "not pushed"] += 1
        losses, values = self._workers.result(job, push)
        if values is None:
            return losses, self._last[job.worker]
        with self._timers("update"):
            gradient = self.model.gradient(values, job.clock)
        if config.skips_pushes:
            self._last[job.worker] = gradient
        return losses, gradient

    def jobs_arrays(self) -> Weights:
        """What the server knows of its workers. Only a simulation can take their jobs up again."""
        last = {f"last/{worker}/{gradient.clock}": gradient.values for worker, gradient in self._last.items()}
        return last | {
            "jobs/latest": np.array(list(self._jobs.values()), np.float64).reshape(-1, len(Job._fields)),
            "jobs/idle": np.array(self._idle, np.int64),
            "jobs/turns": np.array(self._turns, np.int64),
        }

    def load_jobs(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._idle, self._turns = arrays["jobs/idle"].tolist(), arrays["jobs/turns"].tolist()
        self.count = len(self._turns)
        for worker, turn, clock, margin in arrays["jobs/latest"].tolist():
            self._jobs[int(worker)] = Job(int(worker), int(turn), int(clock), margin)
        for name, values in arrays.items():
            if name.startswith("last/"):
                worker, clock = map(int, name.split("/")[1:])
                self._last[worker] = self.model.gradient(values, clock)
