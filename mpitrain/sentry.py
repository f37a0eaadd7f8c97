"""A time limit for the moments that the watchdog cannot see: before the ranks have met, and as they part.

No Python thread runs during `MPI_Init` or `MPI_Finalize`, so each rank has a small process beside it.
That process runs this file, and needs only the standard library.
"""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

TICK = 0.2
GRACE = 4.0
"""Seconds for which a rank that only waits leaves the word to one that is frozen."""


class Sentry:
    """The rank's side. Until `post` is called, the other methods do nothing."""

    def __init__(self) -> None:
        self._orders: int | None = None

    def post(self, rank: int, timeout: float) -> None:
        """Call it before `MPI_Init`, after which some libraries forbid new processes."""
        reading, self._orders = os.pipe()
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(rank), str(timeout)]
        os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0)])
        os.close(reading)

    def watch(self, moment: str) -> None:
        """End this rank, and so the job, unless it calls `rest` or exits within the timeout."""
        if self._orders is not None:
            with suppress(OSError):
                os.write(self._orders, f"{moment}\n".encode())

    def rest(self) -> None:
        self.watch("")


def _is_frozen(pid: int) -> bool:
    """Stopped, or stuck in the kernel, as on a hung file system."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "TD"
    except OSError:
        return False


def _keep_watch(pid: int, rank: int, timeout: float) -> None:
    me, moment, waited = f"rank {rank} on {socket.gethostname()}", "", 0.0
    frozen_ticks = 0

    def start_again(*_: object) -> None:
        nonlocal waited
        waited = 0.0

    # The job is being asked to save, or resumed, or ended after another rank's message.
    for number in signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGCONT:
        signal.signal(number, start_again)
    while True:
        began = time.monotonic()
        if select.select([0], [], [], TICK if moment else None)[0]:
            if not (orders := os.read(0, 4096)):
                return
            moment, waited = orders.decode().split("\n")[-2], 0.0
            continue
        waited += min(time.monotonic() - began, 5 * TICK)  # The time of a suspended job does not count.
        # Lower ranks speak first, and the launcher then ends the others.
        turn = timeout + min(0.4 * rank.bit_length(), 2.0)
        frozen_ticks = frozen_ticks + 1 if _is_frozen(pid) else 0  # A healthy read looks so for a moment.
        if waited > turn and frozen_ticks > 3:
            message = f"{me} has been frozen for {timeout:g} s, {moment}. Check that host's file systems."
        elif waited > turn + GRACE:
            message = (
                f"{me} has waited for the other ranks for {timeout:g} s, {moment}.\n       One of them is "
                "frozen, or the hosts cannot reach each other: check their firewalls and MPI's network."
            )
        else:
            continue
        print(f"error: {message}", file=sys.stderr, flush=True)
        time.sleep(0.3)  # A launcher drops the output that it has not passed on when a rank dies.
        if os.getppid() == pid:
            os.kill(pid, signal.SIGKILL)
        return


sentry = Sentry()

if __name__ == "__main__":
    # The launcher takes the end of its own connection to the rank as the sign of that rank's death.
    os.closerange(3, 1024)
    _keep_watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
