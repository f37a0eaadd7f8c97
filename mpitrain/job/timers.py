"""Wall time, CPU time and waiting of each stage on this rank, in memory that does not grow with the run."""

import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from mpitrain.job.activity import activity
from mpitrain.job.startup_watchdog import memory_bytes

TRACED_STEPS = 10
SPANS_PER_STEP = 1000


@dataclass
class _Total:
    parent: str | None
    wall: float = 0.0
    cpu: float = 0.0
    waiting: float = 0.0
    calls: int = 0


class Timers:
    """`with timers("embed"):` adds the block to that stage. Blocks nest, repeat, and run on any thread.

    CPU time is the whole process's, since TensorFlow works on threads of its own. Waiting is the part of
    the wall time in which this rank had arrived at an MPI call and another had not.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = time.time()
        self._epoch = self._started - time.perf_counter()
        self._open: list[str] = []
        self._stage_outside = activity.stage
        self._step = 0
        self._warm_up = False
        self._stages: dict[str, _Total] = {}
        self._warm_up_stages: dict[str, _Total] = {}
        self._steps = self._warm_up_steps = 0
        self._last: dict[str, float] = {}
        self._trace: deque[list[list[Any]]] = deque([[]], maxlen=TRACED_STEPS)

    def begin_step(self, step: int, warm_up: bool = False) -> None:
        """Start a step. One that compiles is a `warm_up`, and is kept out of the means."""
        with self._lock:
            activity.step = self._step = step
            self._warm_up = warm_up
            self._warm_up_steps += warm_up
            self._steps += not warm_up
            self._last = {}
            self._trace.append([])

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        with self._lock:
            if not self._open:
                self._stage_outside = activity.stage
            parent = self._open[-1] if self._open else None
            self._open.append(name)
            totals = self._warm_up_stages if self._warm_up and self._open[0] == "step" else self._stages
            total = totals.get(name) or totals.setdefault(name, _Total(parent))
            activity.stage = name
        activity.beat()
        began, cpu, waited = time.perf_counter(), time.process_time(), activity.waited
        try:
            yield
        finally:
            wall = time.perf_counter() - began
            waiting = min(activity.waited - waited, wall)
            with self._lock:
                total.wall += wall
                total.cpu += time.process_time() - cpu
                total.waiting += waiting
                total.calls += 1
                self._last[name] = self._last.get(name, 0.0) + wall
                if len(self._trace[-1]) < SPANS_PER_STEP or parent is None:
                    self._trace[-1].append([name, self._step, self._epoch + began, wall, waiting])
                    del self._trace[-1][: -2 * SPANS_PER_STEP]
                # By name, not the last one: blocks on two threads may end in either order.
                self._open.remove(name)
                activity.stage = self._open[-1] if self._open else self._stage_outside
            activity.beat()

    def last(self, name: str) -> float:
        """Wall seconds of a stage since `begin_step`, over the blocks that have ended."""
        return self._last.get(name, 0.0)

    def snapshot(self, role: str = "trainer") -> dict[str, Any]:
        """Everything since this job's start, as a JSON value for `timing.record`."""
        with self._lock:
            return {
                "role": role,
                "started": self._started,
                "peak_memory": peak_memory(),
                "steps": self._steps,
                "stages": {name: asdict(total) for name, total in self._stages.items()},
                "warm_up_steps": self._warm_up_steps,
                "warm_up_stages": {name: asdict(total) for name, total in self._warm_up_stages.items()},
                "trace": [
                    [name, step, *(round(value, 6) for value in seconds)]
                    for spans in self._trace
                    for name, step, *seconds in spans
                ],
            }


def peak_memory() -> int:
    """The most bytes that this process has held in RAM."""
    # On Linux, getrusage also counts what the parent process held when it started this one.
    unit = 1 if sys.platform == "darwin" else 1024
    return memory_bytes("VmHWM") or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
