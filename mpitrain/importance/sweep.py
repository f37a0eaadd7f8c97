"""Scoring the corpus in tasks, each a few utterances cropped and augmented as training would."""

from typing import NamedTuple

import numpy as np

from mpitrain.config.schema import Config
from mpitrain.data.loader import Loader
from mpitrain.data.plan import Planner
from mpitrain.importance.norms import GradientNorms
from mpitrain.models.network import Network

UTTERANCES_A_TASK = 16
ORDER = 101
"""Keeps the sweep's random numbers apart from those of the plan."""


class Scored(NamedTuple):
    """The result of a task, as a JSON value."""

    step: int
    """Of the parameters."""
    rows: list[int]
    """Places among the usable utterances."""
    squares: list[float]
    total_square: float
    """|Σg|², over the rows whose square is finite."""


class Sweep:
    """The tasks depend on the seed and the corpus alone, so a score is the same on whichever rank."""

    def __init__(self, config: Config, network: Network, planner: Planner, loader: Loader) -> None:
        self._planner, self._loader = planner, loader
        self.norms = GradientNorms(
            network, config.loss.multiclass, len(planner.class_names), config.scored_groups
        )
        order = np.random.default_rng([config.seed, 0, 0, ORDER]).permutation(len(planner.usable))
        self.tasks = np.array_split(order, -(-len(order) // UTTERANCES_A_TASK))

    def score(self, task: int, step: int, margin: float) -> Scored:
        usable = self._planner.usable
        plan = self._planner.plan_for(step, usable[self.tasks[task]], stream=1 + task)
        # What cannot be read is replaced as in training, which reports it when it is drawn.
        payload = self._loader.load(plan, range(len(plan))).payload
        found = self.norms(self._loader.features(payload).numpy(), plan.labels, margin)
        rows = np.searchsorted(usable, plan.utterances)
        total_square = float(np.square(found.total, dtype=np.float64).sum())
        return Scored(step, rows.tolist(), found.squares.tolist(), total_square)
