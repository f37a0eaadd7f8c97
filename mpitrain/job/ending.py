"""End the whole job from any rank or thread, with one message however many of them fail at once.

Whoever first creates a file named after the job prints the message and aborts. The file lies in a
folder that all ranks see, if there is one, and otherwise in each host's temporary folder.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from mpitrain.job.startup_watchdog import startup_watchdog

ENDED = "ended"
GRACE = 3.0
"""Seconds that a rank without a message waits for the launcher to end it."""


def _attempt(action: Callable[[], object], seconds: float) -> None:
    """Run an action that may hang on a file system or a network, and give up on it after a while."""

    def run() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # There is no memory for another thread.
        return run()
    thread.join(seconds)


@dataclass
class Ending:
    is_command: bool = False
    """Whether this process is a mpitrain command, and not a program that imported the package."""
    rank: int = 0
    size: int = 1
    abort: Callable[[int], object] | None = None
    token: str | None = None
    """The same on all ranks of this job, and on no other."""
    shared_folder: Path | None = None
    """Set by the watchdog to a folder that every rank sees."""
    log_file: Path | None = None
    """Where the last message is appended too. Set it on every rank, once the job may write there."""
    _stderr: int = field(default_factory=lambda: os.dup(2))
    _begun: threading.RLock = field(default_factory=threading.RLock)

    def say(self, message: str) -> None:
        _attempt(lambda: print(message, file=sys.stderr, flush=True), 1.0)
        _attempt(lambda: self._append(message), 1.0)

    def _append(self, message: str) -> None:
        if self.log_file is not None:
            with open(self.log_file, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(message + "\n")

    def _is_first(self) -> bool:
        taken = threading.Event()

        def claim(path: Path) -> None:
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                taken.set()

        if (folder := self.shared_folder) is not None:
            _attempt(lambda: claim(folder / ENDED), 1.0)
        else:
            # Hosts cannot see each other's file, so higher ranks wait, and the lowest aborts them.
            time.sleep(0.3 * self.rank.bit_length())
            if self.token is not None:
                _attempt(lambda: claim(Path(tempfile.gettempdir(), f"mpitrain-{self.token}.{ENDED}")), 1.0)
        return not taken.is_set()

    def end_job(self, message: str | None, status: int) -> NoReturn:
        """End every rank. A message of None says that another rank has given the reason already."""
        self._begun.acquire()  # Never released: a second failing thread waits here for the exit.
        startup_watchdog.expect_exit()
        os.dup2(self._stderr, 2)  # It is redirected to a file while TensorFlow starts.
        if os.isatty(2):
            os.write(2, b"\x1b[?25h")  # A progress bar gets no chance to show the cursor again.
        if message is not None and (self.size == 1 or self._is_first()):
            self.say(message)
            if self.size > 1:
                time.sleep(0.3)  # A launcher drops the output that it has not passed on before an abort.
        else:
            time.sleep(GRACE)
        if self.size > 1 and (abort := self.abort) is not None:
            # The library would add a line of its own, which reads like a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            _attempt(lambda: abort(status), 1.5)
        os._exit(status)


def error_text(message: str) -> str:
    """Put `error:` before a message, and align its further lines with the first."""
    first, *rest = message.splitlines() or [""]
    indent = "" if all(line.startswith(" " * 7) for line in rest) else " " * 7
    return "\n".join([f"error: {first}", *(indent + line for line in rest)])


ending = Ending()
