"""Delay Ctrl-C until it can be reported cleanly.

Inside an import, KeyboardInterrupt may be swallowed, turned into an ImportError, or abort native code.
A rank that leaves before `MPI_Init` keeps the other ranks waiting there.
"""

import signal
import time
from types import FrameType

LONGEST_DELAY = 10.0
"""Seconds after which Ctrl-C interrupts even an import, which may be hanging on a file system."""


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


class Interrupts:
    def __init__(self) -> None:
        self._command_began = False
        self._pending_since: float | None = None
        self._raised = -1.0

    def begin_command(self) -> None:
        """Raise a Ctrl-C that came during start-up."""
        self._command_began = True
        if self._pending_since is not None:
            self._raise()

    def handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if now - self._raised < 0.5:  # One key press can arrive from both the terminal and the launcher.
            return
        self._pending_since = self._pending_since or now
        if (self._command_began and not _is_importing(frame)) or now - self._pending_since > LONGEST_DELAY:
            self._raise()
        if self._command_began:  # Try again shortly.
            signal.signal(signal.SIGALRM, self.handle)
            signal.setitimer(signal.ITIMER_REAL, 0.05)

    def _raise(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._pending_since, self._raised = None, time.monotonic()
        raise KeyboardInterrupt


interrupts = Interrupts()
