"""The order of arrival that a run's metrics.jsonl holds, and the dispatcher that repeats it."""

import json
import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from mpitrain.errors import InputError
from mpitrain.optim.parameters import Weights

log = logging.getLogger(__name__)


class RecordedStep(BaseModel):
    step: int
    workers: PositiveInt | None = None
    """Set only at the first step of a job, where all workers start afresh."""
    arrivals: list[NonNegativeInt] = Field(min_length=1)
    loss: float | None
    seconds: float
    simulated_seconds: float | None = None


class Cluster(NamedTuple):
    """The workers of an asynchronous job."""

    workers: int
    """In a replay, the most that there were."""
    simulated: bool
    base_rates: Sequence[float]
    """From which `default_rate` follows."""
    record: Sequence[RecordedStep] = ()
    """The steps of the run that is replayed."""


def read_steps(run_dir: Path) -> list[RecordedStep]:
    path, steps = run_dir / "metrics.jsonl", list[RecordedStep]()
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip() and (record := json.loads(line))["event"] == "step":
                    step = RecordedStep.model_validate(record)
                    if step.step != len(steps) + 1 or not (steps or step.workers):
                        raise ValueError
                    steps.append(step)
            except (ValueError, KeyError, TypeError, RecursionError):
                if line.endswith(b"\n"):  # Otherwise the run was killed as it wrote this line.
                    raise InputError(
                        f"{path}:{number}: this is not the record of step {len(steps) + 1}, so the order of "
                        "arrival is lost from here on. Restore the file, or cut it off before this line."
                    ) from None
    if not steps:
        raise InputError(f"{path}: it records no step. Replay a run that has trained.")
    return steps


class ReplayDispatcher:
    def __init__(self, steps: Sequence[RecordedStep], done: int) -> None:
        """`done` steps have been replayed by an earlier job."""
        self._steps = steps
        self._order = deque((step, worker) for step in steps[done:] for worker in step.arrivals)
        self._working: set[int] = set()
        self._has_diverged = False
        self.now = 0.0

    def reset(self) -> None:
        self._working = set()

    def start(self, worker: int, turn: int) -> None:
        self._working.add(worker)

    def next_done(self) -> int:
        step, worker = self._order.popleft() if self._order else (self._steps[-1], -1)
        if worker not in self._working:
            raise InputError(
                f"simulate.replay: the order of arrival at step {step.step} does not fit this config. "
                "Use the config.yaml of the recorded run."
            )
        self._working.remove(worker)
        seconds = step.seconds if step.simulated_seconds is None else step.simulated_seconds
        self.now += seconds / len(step.arrivals)
        return worker

    def occupy(self, moved: int, gradients: int) -> None:
        """The recorded times include the server's."""

    def compare(self, step: int, loss: float) -> None:
        """Name the first step whose loss is not the recorded one."""
        recorded = self._steps[step - 1].loss
        if not self._has_diverged and recorded != (loss if math.isfinite(loss) else None):
            self._has_diverged = True
            log.warning("the replay diverges at step %d: the loss is %r, not %r.", step, loss, recorded)

    def arrays(self) -> Weights:
        working = np.array(sorted(self._working), np.int64)
        return {"dispatcher/now": np.array([self.now]), "dispatcher/working": working}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.now = arrays["dispatcher/now"].item()
        self._working = set(arrays["dispatcher/working"].tolist())
