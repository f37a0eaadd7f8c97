"""Run a command so that it ends with one message and the right exit status, on any number of ranks."""

import errno
import io
import logging
import os
import re
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from mpitrain.errors import Failure, Stopped
from mpitrain.job import launcher
from mpitrain.job.ending import ending, error_text
from mpitrain.job.interrupts import interrupts
from mpitrain.job.startup_watchdog import memory_limit, memory_limit_advice, startup_watchdog
from mpitrain.job.stopping import catching_signals

log = logging.getLogger("mpitrain")

# What to do about an error of the operating system, and the exit status: 2 where a path was wrong.
ADVICE = {
    errno.ENOSPC: ("Free some space, then run the command again.", 1),
    errno.EDQUOT: ("Free some space, then run the command again.", 1),
    errno.EFBIG: ("Raise the limit with `ulimit -f`, or use another file system.", 1),
    errno.EIO: ("Check the disk or the file server, then run the command again.", 1),
    errno.ESTALE: ("Check the file server, then run the command again.", 1),
    errno.EMFILE: ("Raise the limit with `ulimit -n`.", 1),
    errno.EACCES: ("Change its permissions, or use another path.", 2),
    errno.EPERM: ("Change its permissions, or use another path.", 1),
    errno.ELOOP: ("Check the links in the path.", 1),
    errno.EROFS: ("Use a path that can be written.", 2),
    errno.ENOENT: ("Check the path.", 2),
    errno.EISDIR: ("Give the path of a file.", 2),
    errno.ENOTDIR: ("Check the path.", 2),
    errno.EEXIST: ("Use another path.", 2),
    errno.ENAMETOOLONG: ("Use a shorter name.", 2),
}
# How the loader, Python and native libraries word a failed allocation.
NO_MEMORY = re.compile("failed to map segment|cannot map zero-fill|can't start new thread|bad_alloc")


class _TerminalHandler(logging.Handler):
    """Looks `sys.stderr` up for every line, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno >= logging.WARNING and not text.startswith("warning:"):
            text = f"warning: {text}"
        try:
            print(text, file=sys.stderr, flush=True)
        except OSError:
            _discard(2)  # A closed terminal is no reason to lose a run.


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _is_local(error: BaseException) -> bool:
    """Whether the error was raised on this rank only, while the job has others."""
    return ending.size > 1 and not (isinstance(error, Failure) and error.everywhere)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "ResourceExhaustedError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or bool(memory_limit() and NO_MEMORY.search(str(error)))
    )


def explain(error: BaseException) -> tuple[str, int]:
    """The message and the exit status for an exception. Only a bug shows its traceback."""
    where = f"rank {ending.rank} on {socket.gethostname()}: " if _is_local(error) else ""
    if isinstance(error, Stopped):
        return str(error), error.exit_status
    # Libraries wrap these two in errors of their own.
    if any(isinstance(cause, KeyboardInterrupt) for cause in _causes(error)):
        return "Interrupted.", 1
    if any(map(_is_out_of_memory, _causes(error))) and (memory_limit() or not isinstance(error, Failure)):
        advice = "In training, lower batch.size, set batch.group or use data.residency: stream."
        return error_text(f"{where}out of memory.\n{advice}\n{memory_limit_advice()}"), 1
    if isinstance(error, Failure):
        return error_text(f"{where}{error}"), error.exit_status
    if isinstance(error, OSError) and error.errno is not None:
        advice, status = ADVICE.get(error.errno, ("", 1))
        path = error.filename2 or error.filename
        place = f"{os.fsdecode(path)}: " if isinstance(path, str | bytes | os.PathLike) else ""
        return error_text(f"{where}{place}{os.strerror(error.errno)}. {advice}".rstrip()), status
    summary = f"{where}unexpected {type(error).__name__}. The traceback shows where.\n{memory_limit_advice()}"
    return "".join(traceback.format_exception(error)) + error_text(summary), 1


class _StandardOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _discard(1)  # Otherwise Python reports the same failure again at exit.
            error.filename = "standard output"
            raise


def open_standard_output() -> io.TextIOWrapper:
    """Its errors name it, and it escapes the characters of an id that the locale lacks."""
    file = io.BufferedWriter(_StandardOutput(1, "w", closefd=False))
    return io.TextIOWrapper(file, sys.stdout.encoding, "backslashreplace", line_buffering=True)


def _end_after_thread_error(hook: threading.ExceptHookArgs) -> None:
    if hook.exc_value is not None and not isinstance(hook.exc_value, SystemExit):
        ending.end_job(*explain(hook.exc_value))


def _end_with_launcher() -> None:
    """Ranks that outlive a killed mpirun would go on writing, and keep the run from being restarted."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        startup_watchdog.expect_exit()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="orphan check", daemon=True).start()


def _join_ranks() -> None:
    from mpitrain.job.comm import world

    _end_with_launcher()
    comm = world()
    ending.rank, ending.size, ending.abort = comm.rank, comm.size, comm.abort
    ending.token = comm.share(secrets.token_hex(8))


@contextmanager
def _reporting(rank: int) -> Iterator[None]:
    """Log from rank 0, and end the job when a thread fails."""
    handler = _TerminalHandler() if rank == 0 else logging.NullHandler()
    before = log.level, log.propagate, threading.excepthook
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    threading.excepthook, ending.is_command = _end_after_thread_error, True
    try:
        yield
    finally:
        log.removeHandler(handler)
        level, log.propagate, threading.excepthook = before
        log.setLevel(level)
        ending.log_file, ending.is_command = None, False


@contextmanager
def printing_once() -> Iterator[None]:
    """For parsing arguments under a launcher: only rank 0 prints help or a usage error."""
    launch = launcher.launch()
    if launch is None or launch.rank == 0:
        yield
        return
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except SystemExit:
        sys.exit(0)  # Another status would let the launcher kill rank 0 before it has printed.


def report_error(error: BaseException) -> int:
    """Print the job's one message, and return this rank's exit status."""
    if isinstance(error, launcher.LaunchFailure) and not error.reports:
        return 0  # As in `printing_once`.
    if isinstance(error, BrokenPipeError) and ending.size == 1:
        _discard(1)  # The reader has what it wanted, as after `| head`; the flush at exit would complain.
        return 1
    message, status = explain(error)
    if _is_local(error):
        ending.end_job(message, status)
    # Every rank is here. MPI_Finalize holds the others back until rank 0 has printed.
    if ending.rank == 0:
        ending.say(message)
    return status


def run_job(
    command: Callable[[], None],
    *,
    on_ranks: bool,
    stoppable: bool = False,
    find_timeout: Callable[[], float] | None = None,
) -> int:
    """Run a command and return its exit status.

    `on_ranks`: the command divides its work among MPI ranks; any other runs on the first rank alone.
    `stoppable`: it checks `StopRequests`, so stop signals are recorded from the start.
    `find_timeout`: gives the time limit before the command's `Watchdog` starts, and after the command.
    """
    launch = launcher.launch()
    rank = launch.rank if launch else 0
    if rank > 0 and not on_ranks:
        return 0
    with ExitStack() as stack:
        stack.callback(startup_watchdog.expect_exit)
        stack.enter_context(_reporting(rank))
        if stoppable:
            stack.enter_context(catching_signals())
        try:
            if launch and on_ranks:
                if find_timeout:
                    timeout = find_timeout()
                    startup_watchdog.start(rank)
                    startup_watchdog.arm(timeout, "at start-up")
                    stack.callback(startup_watchdog.arm, timeout, "at the end of the job")
                _join_ranks()
            elif launch:
                launcher.forget_launch()
                if launch.size > 1:
                    log.warning("this command runs in one process; the other ranks do nothing.")
            interrupts.begin_command()
            command()
            sys.stdout.flush()
        except (Exception, KeyboardInterrupt) as error:
            return report_error(error)
    return 0
