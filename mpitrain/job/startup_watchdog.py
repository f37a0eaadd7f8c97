"""A small process beside each rank, for the failures that the rank cannot report itself.

No Python thread runs during `MPI_Init` or `MPI_Finalize`, so this process keeps the time limit there.
Under a memory limit, native code aborts when an allocation fails, and this process then names the cause.
It runs this file as a script, with only the standard library.
"""

import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

TICK = 0.2
GRACE = 4.0
"""A waiting rank delays its error by this many seconds, so that a frozen rank is reported first."""
SIGNALS = signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGCONT
MEMORY_LIMITS = {resource.RLIMIT_AS: "ulimit -v", resource.RLIMIT_DATA: "ulimit -d"}


def memory_limit() -> tuple[int, str] | None:
    """The tightest limit on this process's memory, in bytes, and the command that sets it."""
    limits = [(resource.getrlimit(kind)[0], command) for kind, command in MEMORY_LIMITS.items()]
    return min((limit for limit in limits if limit[0] != resource.RLIM_INFINITY), default=None)


def memory_bytes(field: str, pid: int | str = "self") -> int:
    """A field of /proc/PID/status, such as VmPeak. 0 if there is none."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])
    return 0


def memory_limit_advice(peak: int | None = None) -> str:
    """Empty unless the process has come near its limit. Loading TensorFlow maps over 1 GiB at once."""
    limit = memory_limit()
    if limit is None or limit[0] > 2 * (memory_bytes("VmPeak") if peak is None else peak) + 2**31:
        return ""
    return (
        f"`{limit[1]}` limits this process's memory to {limit[0] / 2**30:.1f} GiB. Raise or remove that "
        "limit: it counts address space, and TensorFlow reserves several times what it uses."
    )


class StartupWatchdog:
    """The rank's side. Until `start` is called, the other methods do nothing."""

    def __init__(self) -> None:
        self._pipe: int | None = None

    def start(self, rank: int) -> None:
        """Call it before `MPI_Init`, after which some libraries forbid new processes."""
        if self._pipe is None:
            reading, self._pipe = os.pipe()
            command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(rank)]
            stdin = [(os.POSIX_SPAWN_DUP2, reading, 0)]
            os.posix_spawn(sys.executable, command, os.environ, file_actions=stdin, setsigmask=SIGNALS)
            os.close(reading)

    def arm(self, timeout: float, phase: str) -> None:
        """End this rank, and so the job, unless it calls `disarm` or exits within the timeout."""
        self._send(f"{timeout} {phase}")

    def disarm(self) -> None:
        self._send("0 ")

    def expect_exit(self) -> None:
        """The rank is about to end for a reason that it reports itself."""
        self._send("exit")

    def _send(self, line: str) -> None:
        if self._pipe is not None:
            with suppress(OSError):
                os.write(self._pipe, f"{line}\n".encode())


def _is_frozen(pid: int) -> bool:
    """Stopped, or stuck in the kernel, as on a hung file system."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "TD"
    except OSError:
        return False


def _watch(pid: int, rank: int) -> None:
    me, phase, timeout = f"rank {rank} on {socket.gethostname()}", "", 0.0
    waited, signalled, frozen_ticks, peak, exit_expected = 0.0, -GRACE, 0, 0, False

    def restart_clock(*_: object) -> None:
        nonlocal waited, signalled
        waited, signalled = 0.0, time.monotonic()

    # These mean that the job was asked to save, was resumed, or is ending after another rank's error.
    for number in SIGNALS:
        signal.signal(number, restart_clock)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    while True:
        began, peak = time.monotonic(), max(peak, memory_bytes("VmPeak", pid))
        if select.select([0], [], [], TICK if phase or memory_limit() else None)[0]:
            if not (lines := os.read(0, 4096).decode().splitlines()):
                break
            for line in lines:
                if line == "exit":
                    exit_expected = True
                else:
                    seconds, phase = line.split(" ", 1)
                    timeout, waited = float(seconds), 0.0
            continue
        if not phase:
            continue
        waited += min(time.monotonic() - began, 5 * TICK)  # The time of a suspended job does not count.
        # Lower ranks report first, and the launcher then ends the others.
        limit = timeout + min(0.4 * rank.bit_length(), 2.0)
        frozen_ticks = frozen_ticks + 1 if _is_frozen(pid) else 0  # A normal read looks frozen for a moment.
        if waited > limit and frozen_ticks > 3:
            message = f"{me} has been frozen for {timeout:g} s, {phase}. Check that host's file systems."
        elif waited > limit + GRACE:
            message = (
                f"{me} has waited for the other ranks for {timeout:g} s, {phase}.\n       One of them is "
                "frozen, or the hosts cannot reach each other: check their firewalls and MPI's network."
            )
        else:
            continue
        print(f"error: {message} {memory_limit_advice(peak)}".rstrip(), file=sys.stderr, flush=True)
        time.sleep(0.3)  # A launcher drops the output that it has not passed on when a rank dies.
        if os.getppid() == pid:
            os.kill(pid, signal.SIGKILL)
        return
    if not exit_expected and time.monotonic() - signalled > GRACE and (advice := memory_limit_advice(peak)):
        print(f"error: {me} died, most likely out of memory.\n       {advice}", file=sys.stderr, flush=True)
        time.sleep(0.3)
        if "MPI_LOCALRANKID" in os.environ:
            # MPICH's mpirun sometimes leaves the other ranks waiting when one exits without a signal.
            with suppress(OSError, KeyError):
                os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")


startup_watchdog = StartupWatchdog()

if __name__ == "__main__":
    # MPICH's mpirun kills the whole job once its connection to a rank closes. Under a memory limit, this
    # process keeps its copy of that connection until it has reported the rank's death.
    if not memory_limit():
        os.closerange(3, 1024)
    _watch(int(sys.argv[1]), int(sys.argv[2]))
