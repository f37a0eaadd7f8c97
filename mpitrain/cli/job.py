"""Run a command so that it ends with one message and the right exit status, on any number of ranks."""

import errno
import io
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from mpitrain import launcher
from mpitrain.ending import ending, error_text
from mpitrain.errors import Failure, Stopped
from mpitrain.sentry import sentry
from mpitrain.training.stopping import catching_signals

log = logging.getLogger("mpitrain")

# What to do about an error of the operating system, and the exit status: 2 where a path was wrong.
ADVICE = {
    errno.ENOSPC: ("Free some space, then run the command again.", 1),
    errno.EDQUOT: ("Free some space, then run the command again.", 1),
    errno.EMFILE: ("Raise the limit with `ulimit -n`.", 1),
    errno.EACCES: ("Change its permissions, or use another path.", 2),
    errno.EROFS: ("Use a path that can be written.", 2),
    errno.ENOENT: ("Check the path.", 2),
    errno.EISDIR: ("Give the path of a file.", 2),
    errno.ENOTDIR: ("Check the path.", 2),
    errno.EEXIST: ("Use another path.", 2),
    errno.ENAMETOOLONG: ("Use a shorter name.", 2),
}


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
    """Whether there are other ranks that know nothing of it."""
    return ending.size > 1 and not (isinstance(error, Failure) and error.everywhere)


def explain(error: BaseException) -> tuple[str, int]:
    """The message and the exit status for an exception. Only a bug shows its traceback."""
    where = f"rank {ending.rank} on {socket.gethostname()}: " if _is_local(error) else ""
    if isinstance(error, Stopped):
        return str(error), error.exit_status
    if isinstance(error, Failure):
        return error_text(f"{where}{error}"), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 1
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        advice = "In training, lower batch.size, set batch.group or use data.residency: stream."
        return error_text(f"{where}out of memory.\n{advice}"), 1
    if isinstance(error, OSError) and error.errno is not None:
        advice, status = ADVICE.get(error.errno, ("", 1))
        path = error.filename2 or error.filename
        place = f"{os.fsdecode(path)}: " if isinstance(path, str | bytes | os.PathLike) else ""
        return error_text(f"{where}{place}{os.strerror(error.errno)}. {advice}".rstrip()), status
    trace = "".join(traceback.format_exception(error))
    return trace + error_text(f"{where}unexpected {type(error).__name__}. The traceback shows where."), 1


def _end_after_thread_error(hook: threading.ExceptHookArgs) -> None:
    if hook.exc_value is not None and not isinstance(hook.exc_value, SystemExit):
        ending.end_job(*explain(hook.exc_value))


def _end_with_launcher() -> None:
    """Ranks that outlive a killed mpirun would go on writing, and keep the run from being restarted."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="orphan check", daemon=True).start()


def _join_ranks() -> None:
    from mpitrain.comm import world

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
    threading.excepthook = _end_after_thread_error
    try:
        yield
    finally:
        log.removeHandler(handler)
        level, log.propagate, threading.excepthook = before
        log.setLevel(level)
        ending.log_file = None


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


def _finish(error: BaseException) -> int:
    if isinstance(error, launcher.LaunchFailure):
        if not error.speaks:
            return 0  # As in `printing_once`.
        ending.say(error_text(str(error)))
        return error.exit_status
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
    `stoppable`: it asks `StopRequests`, so signals are kept for it from the start.
    `find_timeout`: all its work is done under a `Watchdog`, and its ranks get so long to meet and to part.
    """
    launch = launcher.launch()
    rank = launch.rank if launch else 0
    if rank > 0 and not on_ranks:
        return 0
    with ExitStack() as stack:
        stack.enter_context(_reporting(rank))
        if stoppable:
            stack.enter_context(catching_signals())
        try:
            if launch and on_ranks:
                if find_timeout and launch.size > 1:
                    sentry.post(rank, find_timeout())
                    sentry.watch("at start-up")
                    stack.callback(sentry.watch, "at the end of the job")
                _join_ranks()
            elif launch:
                launcher.forget_launch()
                if launch.size > 1:
                    log.warning("this command runs in one process; the other ranks do nothing.")
            command()
            sys.stdout.flush()
        except (Exception, KeyboardInterrupt) as error:
            return _finish(error)
    return 0
