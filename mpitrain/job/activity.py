"""What this process is doing now: written by the working code, read by the timers and the watchdog."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    def __init__(self) -> None:
        self.stage = "start-up"
        self.step = 0
        self.last_beat = time.monotonic()
        self.waiting = False
        """True while this rank is inside an MPI call, where its progress depends on others."""
        self.waited = 0.0
        """Total seconds spent waiting for other ranks to arrive."""
        self.long_jobs = 0

    def beat(self) -> None:
        """Record progress. Every loop that can run for seconds calls this."""
        self.last_beat = time.monotonic()

    @contextmanager
    def long_job(self) -> Iterator[None]:
        """Mark work that cannot call `beat`, such as a compilation: using the CPU counts as progress."""
        self.long_jobs += 1
        try:
            yield
        finally:
            self.long_jobs -= 1
            self.beat()


activity = Activity()
