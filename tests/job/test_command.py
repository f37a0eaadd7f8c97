import errno
import logging
import os
import signal
import socket
import sys
import textwrap
import time
from pathlib import Path

import pytest

from mpitrain.errors import Failure, InputError, Stopped
from mpitrain.job.command import run_job
from mpitrain.job.stopping import SIGNALS
from tests.launch import finish, mpitrain, python, start
from tests.launchers import MPICH, OPEN_MPI, both_launchers, needs_open_mpi, the_error


def job(body, options="on_ranks=True"):
    """The arguments of a Python that runs `body` as a command."""
    return "-c", (
        "import logging, os, signal, sys, threading, time\n"
        "from pathlib import Path\n"
        "from mpitrain.job.command import run_job\n"
        "from mpitrain.job.comm import world\n"
        "from mpitrain.job.ending import ending\n"
        "from mpitrain.errors import *\n"
        "def fail(error): raise error\n"
        f"def command():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        f"sys.exit(run_job(command, {options}))"
    )


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("a:1: wrong.\nMend it."), 2, "error: a:1: wrong.\n       Mend it.\n"),
        (InputError("a:1: wrong.\n       Mend it."), 2, "error: a:1: wrong.\n       Mend it.\n"),
        (Failure("no."), 1, "error: no.\n"),
        (Stopped("Stopped at step 3."), 75, "Stopped at step 3.\n"),
        (KeyboardInterrupt(), 1, "Interrupted.\n"),
        (OSError(errno.ENOSPC, "", "out"), 1, "error: out: No space left on device. Free some space"),
        (OSError(errno.EACCES, "", Path("out")), 2, "error: out: Permission denied. Change its"),
        (OSError(errno.ESTALE, ""), 1, "error: Stale file handle. Check the file server"),
        (MemoryError(), 1, "error: out of memory.\n"),
        (OSError(errno.ENOMEM, ""), 1, "error: out of memory.\n"),
        (OSError(errno.EFBIG, "", "out"), 1, "error: out: File too large. Raise the limit"),
        (KeyError("bug"), 1, "Traceback (most recent call last):\n"),
    ],
)
def test_each_kind_of_error_has_its_message_and_status(capsys, error, status, message):
    def command():
        raise error

    assert run_job(command, on_ranks=False) == status
    out, err = capsys.readouterr()
    assert out == "" and err.startswith(message)


def test_logs_go_to_standard_error_once_however_many_jobs_ran(capsys):
    for _ in range(2):
        assert run_job(lambda: logging.getLogger("mpitrain.x").warning("odd %s", "data"), on_ranks=True) == 0
        assert capsys.readouterr() == ("", "warning: odd data\n")


def test_a_reader_that_leaves_early_causes_no_message():
    process = start(sys.executable, *job("for _ in range(10**6): print('line')", "on_ranks=False"))
    process.stdout.readline()
    process.stdout.close()
    assert process.stderr.read() == ""
    process.wait(60)


def test_an_error_in_a_thread_ends_a_serial_job():
    body = "threading.Thread(target=fail, args=[InputError('x: bad.')]).start(); time.sleep(600)"
    assert python(*job(body), status=2, timeout=60).stderr == "error: x: bad.\n"


@both_launchers
def test_an_error_on_one_rank_ends_all_and_reaches_the_log(launcher, tmp_path):
    body = """
        ending.log_file = Path("train.log")
        logging.getLogger("mpitrain").info("hello")
        world().barrier()
        if world().rank == 1: raise InputError("x: bad.")
        world().barrier()
    """
    result = finish(launcher.start(3, sys.executable, *job(body), cwd=tmp_path), status=2, timeout=60)
    message = f"error: rank 1 on {socket.gethostname()}: x: bad.\n"
    assert the_error(result).startswith(message)
    assert result.stderr.count("hello") == 1
    assert (tmp_path / "train.log").read_text() == message


@both_launchers
def test_a_bug_in_threads_of_every_rank_shows_one_traceback(launcher):
    body = """
        world().barrier()
        time.sleep(0.3 * (2 - world().rank))  # Cancels the head start of the lower ranks.
        for _ in range(2): threading.Thread(target=fail, args=[KeyError("bug")]).start()
        time.sleep(600)
    """
    process = launcher.start(3, sys.executable, *job(body))
    result = finish(process, status=1, timeout=60)
    assert "unexpected KeyError" in the_error(result)
    assert result.stderr.count("Traceback") == 1


@both_launchers
def test_the_death_of_a_rank_is_reported_by_the_launcher_alone(launcher):
    body = """
        world().barrier()
        if world().rank == 1: os.kill(os.getpid(), signal.SIGKILL)
        world().barrier()
    """
    command = job(body, "on_ranks=True, stoppable=True, find_timeout=lambda: 600")
    result = finish(launcher.start(3, sys.executable, *command), status=None, timeout=60)
    assert result.returncode and (result.stdout + result.stderr).count("signal 9") == 1
    assert "error" not in result.stderr and "Traceback" not in result.stderr


@both_launchers
def test_a_stop_on_all_ranks_exits_with_75_and_no_error(launcher):
    body = "raise Stopped('Stopped at step 3.', everywhere=True)"
    result = finish(launcher.start(2, sys.executable, *job(body)), status=75, timeout=60)
    assert result.stderr.count("Stopped at step 3.") == 1 and "error" not in result.stderr


def test_a_serial_command_runs_once_under_mpirun():
    result = python(*job("print(world().size)", "on_ranks=False"), ranks=3, timeout=60)
    assert result.stdout == "1\n"
    assert result.stderr.count("runs in one process") == 1


def test_a_usage_error_is_printed_once_under_mpirun():
    assert "invalid choice" in the_error(mpitrain("trian", ranks=3, status=2, timeout=60))


def test_a_signal_during_start_up_is_kept_for_the_training_loop(tmp_path):
    body = """
        os.kill(os.getpid(), signal.SIGUSR1)
        from mpitrain.job.stopping import StopRequests
        with StopRequests(Path("."), None, world().rank) as stop: os.write(1, stop.reason().encode())
    """
    result = python(*job(body, "on_ranks=True, stoppable=True"), ranks=2, cwd=tmp_path, timeout=60)
    assert result.stdout == "SIGUSR1" * 2


def test_a_rank_that_hangs_as_the_job_ends_does_not_hold_it_for_ever():
    body = """
        import atexit
        from mpitrain.job.startup_watchdog import startup_watchdog
        startup_watchdog.disarm()
        if world().rank == 1: atexit.register(os.kill, os.getpid(), signal.SIGSTOP)
    """
    options = "on_ranks=True, find_timeout=lambda: 6"
    result = python(*job(body, options), ranks=2, status=None, timeout=60)
    assert result.returncode and "has been frozen for 6 s, at the end of the job" in the_error(result)


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        *(pytest.param(MPICH, number, id=f"mpich-{number.name}") for number in SIGNALS),
        pytest.param(OPEN_MPI, signal.SIGUSR1, id="openmpi-SIGUSR1", marks=needs_open_mpi),
    ],
)
def test_a_signal_to_the_launcher_reaches_the_ranks_and_leaves_them_time(launcher, number, tmp_path):
    body = """
        from mpitrain.job.stopping import StopRequests
        with StopRequests(Path("."), None, world().rank) as stop:
            world().barrier()
            print("ready", flush=True)
            while not all(world().collect(stop.reason())): time.sleep(0.05)
            time.sleep(2.5)
            raise Stopped(f"Stopped by {stop.reason()}.", everywhere=True)
    """
    options = "on_ranks=True, stoppable=True, find_timeout=lambda: 600"
    process = launcher.start(2, sys.executable, *job(body, options), cwd=tmp_path)
    process.stdout.readline()
    os.killpg(process.pid, number)
    assert finish(process, status=75, timeout=60).stderr.count(f"Stopped by {number.name}.") == 1


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_ranks_end_by_themselves_when_their_launcher_is_killed():
    body = "os.write(1, b'%d %d\\n' % (os.getpid(), os.getppid())); time.sleep(100)"
    process = MPICH.start(2, sys.executable, *job(body))
    (first, proxy), (second, _) = (map(int, process.stdout.readline().split()) for _ in range(2))
    assert is_running(first) and is_running(second)
    for number in signal.SIGSTOP, signal.SIGKILL:  # Stopped first, so that neither cleans up for the other.
        os.kill(process.pid, number)
        os.kill(proxy, number)
    finish(process, status=None)
    deadline = time.monotonic() + 20
    while is_running(first) or is_running(second):
        assert time.monotonic() < deadline
        time.sleep(0.05)
