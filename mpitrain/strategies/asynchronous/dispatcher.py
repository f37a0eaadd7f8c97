"""Which simulated worker arrives next, and when."""

import heapq
import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from mpitrain.config.asynchronous import SimulateConfig
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.asynchronous.server import DURATION, SPEED


class Dispatcher(Protocol):
    now: float

    def reset(self) -> None: ...

    def start(self, worker: int, turn: int) -> None: ...

    def next_done(self) -> int:
        """One of the workers that were started and have not been returned since."""

    def occupy(self, moved: int, gradients: int) -> None:
        """Let the time pass in which the server moves so many bytes and applies so many gradients."""

    def arrays(self) -> Weights: ...

    def load(self, arrays: Mapping[str, np.ndarray]) -> None: ...


def duration(config: SimulateConfig, seed: int, worker: int, turn: int) -> float:
    """Simulated seconds for one gradient.

    Exponential times have no memory, so each working worker is the next with a probability in proportion
    to its rate. That is the draw by priorities, without a pass over all workers.
    """
    random, seconds = np.random.default_rng([seed, turn, worker, DURATION]), config.seconds
    if config.spread:
        seconds *= math.exp(config.spread * np.random.default_rng([seed, 0, worker, SPEED]).normal())
    if worker >= config.workers - config.stragglers:
        seconds *= config.slowdown
    if config.dispatcher == "speeds":
        return seconds * math.exp(config.jitter * random.normal())
    priority = config.priorities[worker] if worker < len(config.priorities) else 1.0
    return seconds * random.exponential() / priority


class SeededDispatcher:
    """Workers arrive as they finish, and queue for a server that does one thing at a time."""

    def __init__(self, config: SimulateConfig, seed: int) -> None:
        self._config, self._seed = config, seed
        self._working: list[tuple[float, int]] = []
        self.now = 0.0

    def reset(self) -> None:
        self._working = []

    def start(self, worker: int, turn: int) -> None:
        heapq.heappush(self._working, (self.now + duration(self._config, self._seed, worker, turn), worker))

    def next_done(self) -> int:
        end, worker = heapq.heappop(self._working)
        self.now = max(self.now, end)
        return worker

    def occupy(self, moved: int, gradients: int) -> None:
        self.now += gradients * self._config.server_seconds
        if self._config.link_gbit:
            self.now += 8e-9 * moved / self._config.link_gbit

    def arrays(self) -> Weights:
        working = np.array(self._working, np.float64).reshape(-1, 2)
        return {"dispatcher/now": np.array([self.now]), "dispatcher/working": working}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.now = arrays["dispatcher/now"].item()
        self._working = [(end, int(worker)) for end, worker in arrays["dispatcher/working"].tolist()]
