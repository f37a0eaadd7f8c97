"""Delay Ctrl-C until it can be reported cleanly.

Inside an import, KeyboardInterrupt may be swallowed, turned into an ImportError, or abort native code.
A rank that leaves before `MPI_Init` keeps the other ranks waiting there.
"""

import os
import signal
import threading
import time
import traceback
from types import FrameType

LONGEST_DELAY = 10.0


class Interrupts:
    def __init__(self) -> None:
        self.starting = True
        """Until the command itself begins."""
        self._deadline: float | None = None

    def handle(self, number: int, frame: FrameType | None) -> None:
        self._deadline = self._deadline or time.monotonic() + LONGEST_DELAY
        importing = any(
            outer.f_code.co_filename.startswith("<frozen importlib")
            for outer, _ in traceback.walk_stack(frame)
        )
        if not (self.starting or importing) or time.monotonic() > self._deadline:
            raise KeyboardInterrupt
        retry = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        retry.daemon = True
        retry.start()


interrupts = Interrupts()
