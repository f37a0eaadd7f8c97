"""Wall time, CPU time and waiting of each stage on this rank, in memory that does not grow with the run."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from mpitrain.job.activity import activity
from mpitrain.job.startup_watchdog import memory_bytes

TRACED_STEPS = 10
SPANS_PER_STEP = 1000


@dataclass(frozen=True)
class Total:
    """Seconds in one stage, summed over its calls."""

    parent: str | None
    wall: float = 0.0
    cpu: float = 0.0
    waiting: float = 0.0
    calls: int = 0

    def __add__(self, other: "Total") -> "Total":
        seconds = self.wall + other.wall, self.cpu + other.cpu, self.waiting + other.waiting
        return Total(self.parent, *seconds, self.calls + other.calls)


class _Block(NamedTuple):
    """A timed block that has not ended, and the clocks at its start."""

    name: str
    warm_up: bool
    wall: float
    cpu: float
    waited: float

    def so_far(self) -> Total:
        wall = time.perf_counter() - self.wall
        return Total(None, wall, time.process_time() - self.cpu, min(activity.waited - self.waited, wall), 1)


class Timers:
    """`with timers("embed"):` adds the block to that stage. Blocks nest, repeat, and run on any thread.

    CPU time is the whole process's, since TensorFlow works on threads of its own. Waiting is the part of
    the wall time in which this rank had arrived at an MPI call and another had not.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = time.time()
        self._epoch = self._started - time.perf_counter()
        self._open: list[_Block] = []
        self._stage_outside = activity.stage
        self._step = 0
        self._warm_up = False
        self._totals: dict[bool, dict[str, Total]] = {False: {}, True: {}}
        """Each stage's total, outside and inside warm-up steps."""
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
            parent = self._open[-1].name if self._open else None
            warm_up = self._open[0].warm_up if self._open else self._warm_up and name == "step"
            self._totals[warm_up].setdefault(name, Total(parent))
            block = _Block(name, warm_up, time.perf_counter(), time.process_time(), activity.waited)
            self._open.append(block)
            activity.stage = name
        activity.beat()
        try:
            yield
        finally:
            spent = block.so_far()
            with self._lock:
                self._totals[warm_up][name] += spent
                self._last[name] = self._last.get(name, 0.0) + spent.wall
                spans = self._trace[-1]
                if len(spans) < SPANS_PER_STEP or parent is None:
                    spans.append([name, self._step, self._epoch + block.wall, spent.wall, spent.waiting])
                    del spans[: -2 * SPANS_PER_STEP]
                self._open.remove(block)  # Not always the last: blocks on two threads end in either order.
                activity.stage = self._open[-1].name if self._open else self._stage_outside
            activity.beat()

    def last(self, name: str) -> float:
        """Wall seconds of a stage since `begin_step`, over the blocks that have ended."""
        return self._last.get(name, 0.0)

    def snapshot(self, role: str = "trainer") -> dict[str, Any]:
        """Everything since this job's start, as a JSON value for `timing.record`."""
        with self._lock:
            totals = {warm_up: dict(stages) for warm_up, stages in self._totals.items()}
            # An asynchronous worker reports in mid-step. Its stages must not add up to more than its steps.
            for block in self._open:
                totals[block.warm_up][block.name] += block.so_far()
            return {
                "role": role,
                "started": self._started,
                "peak_memory": memory_bytes("VmHWM"),  # getrusage would count the parent process too.
                "steps": self._steps,
                "stages": {name: asdict(total) for name, total in totals[False].items()},
                "warm_up_steps": self._warm_up_steps,
                "warm_up_stages": {name: asdict(total) for name, total in totals[True].items()},
                "trace": [
                    [name, step, *(round(value, 6) for value in seconds)]
                    for spans in self._trace
                    for name, step, *seconds in spans
                ],
            }
