"""Requests to save and stop: signals, the time limit and the STOP file."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Self

STOP = "STOP"
STOP_SEEN = "STOP.seen"
"""What a STOP file becomes once obeyed: it no longer stops a run, but tells a job script not to requeue."""

SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


@dataclass
class Caught:
    """The first signal that arrived."""

    since: float = field(default_factory=time.monotonic)
    name: str | None = None
    first_interrupt: float | None = None

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.name = self.name or signal.Signals(number).name
        if number != signal.SIGINT:
            return
        if self.first_interrupt is None:
            self.first_interrupt = time.monotonic()
            if os.isatty(2):
                os.write(2, b"\nSaving at the next step. Press Ctrl-C again to end without saving.\n")
        elif time.monotonic() - self.first_interrupt > 0.5:  # One key press can arrive by two routes.
            raise KeyboardInterrupt


_active: list[Caught] = []


@contextmanager
def catching_signals() -> Iterator[Caught]:
    """Record signals instead of dying. An inner block learns of those that an outer one has caught."""
    caught = _active[-1] if _active else Caught()
    # Installed again in an inner block, since MPI_Init may have put its own handlers in between.
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, caught.handle) for number in numbers}
    for number in numbers:
        signal.siginterrupt(number, False)  # Libraries in C need not expect EINTR.
    _active.append(caught)
    try:
        yield caught
    finally:
        _active.pop()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class StopRequests:
    """Tells one rank whether it was asked to stop. The ranks must then agree among themselves."""

    def __init__(self, run_dir: Path, time_limit_seconds: float | None, rank: int) -> None:
        self._file = Path(run_dir, STOP)
        self._limit = time_limit_seconds
        self._looks_for_file = rank == 0
        self._file_seen = False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._caught = self._stack.enter_context(catching_signals())
        if self._looks_for_file:
            with suppress(OSError):
                self._file.with_name(STOP_SEEN).unlink()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
        if self._file_seen:
            with suppress(FileNotFoundError):
                self._file.replace(self._file.with_name(STOP_SEEN))

    def pass_on(self, reason: str) -> None:
        """Adopt the stop request of a rank that does not run the training loop, such as a scorer."""
        self._caught.name = self._caught.name or reason

    def reason(self) -> str | None:
        """What asks for a stop, worded to follow "stopped by"; None if nothing does."""
        if self._looks_for_file and self._file.exists():
            self._file_seen = True
            return "the STOP file"
        if self._caught.name is not None:
            return self._caught.name
        if self._limit is not None and time.monotonic() - self._caught.since >= self._limit:
            return "the time limit"
        return None
