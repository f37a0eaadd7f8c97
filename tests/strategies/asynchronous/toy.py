"""The real server and simulator on a few numbers, with gradients and an order that the test chooses."""

import numpy as np

from mpitrain.config.schema import Config
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Layout, Slot
from mpitrain.strategies.asynchronous.dispatcher import SeededDispatcher
from mpitrain.strategies.asynchronous.replay import RecordedStep, ReplayDispatcher
from mpitrain.strategies.asynchronous.server import Server
from mpitrain.strategies.asynchronous.simulated import SimulatedWorkers


def config(rule="asgd", optim=None, simulate=None, seed=0, **server):
    return Config(
        run_dir="run",
        seed=seed,
        data={"train": "train"},
        optim={"clip": None, "weight_decay": 0} | (optim or {}),
        parallel={"strategy": rule},
        server=server,
        simulate=simulate or {},
    )


class Toy:
    """`gradient(job, values)` is what a worker computes. Without an `order`, the seeded dispatcher picks."""

    def __init__(self, config, gradient, start=(0.0,), order=None, slots=None):
        layout = Layout(slots or [Slot("frames.x", (len(start),))])
        self.dispatcher = SeededDispatcher(config.simulate, config.seed)
        if order:
            self.dispatcher = ReplayDispatcher([RecordedStep(step=1, arrivals=order, loss=0, seconds=0)], 0)
        self.seen = []
        """Each job that was computed, with the parameters that it had."""

        def compute(job, values):
            self.seen.append((job, values))
            return [1.0], np.array(gradient(job, values), np.float32)

        self.workers = SimulatedWorkers(self.dispatcher, compute)
        self.server = Server(config, layout, self.workers, Timers())
        self.server.model.load(layout.unpack(np.array(start, np.float32)))
        self.server.restart(max(order) + 1 if order else config.simulate.workers)

    def run(self, steps, rate=0.1):
        return [self.server.step(rate, 0.0) for _ in range(steps)]

    @property
    def values(self):
        return self.server.model.values.tolist()


def by_worker(*gradients):
    return lambda job, _: gradients[job.worker]
