import os
import signal
import socket
import sys
import time

import pytest

from mpitrain.job.watchdog import Heartbeat, Peer, find_stall
from tests.launch import finish, python, start
from tests.launchers import MPICH, both_launchers, the_error

TIMEOUT = 3
HOST = socket.gethostname()
JOB = f"""
import os, signal, sys, time
from pathlib import Path
from mpitrain.job.command import run_job
from mpitrain.job.comm import world
from mpitrain.job.watchdog import Watchdog
from mpitrain.job.activity import activity

fault, victim, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3:] else None

def work(seconds, each):
    end = time.monotonic() + seconds
    while time.monotonic() < end: each()

def command():
    comm = world()
    with Watchdog(comm, folder, {TIMEOUT}):
        activity.stage, activity.step = "embed", 7
        comm.barrier()
        if fault == "suspend": os.write(1, b"%d\\n" % os.getpid())
        if comm.rank == victim:
            if fault != "suspend": print(time.monotonic(), flush=True)
            if fault in ("freeze", "freeze aside"): os.kill(os.getpid(), signal.SIGSTOP)
            if fault == "block": time.sleep(600)
            if fault == "block in long job":
                with activity.long_job(): time.sleep(600)
            if fault == "slow":
                work({TIMEOUT} + 2.5, lambda: (activity.beat(), time.sleep(0.1)))
                with activity.long_job(): work({TIMEOUT} + 1, lambda: (sum(range(300_000)), time.sleep(0.01)))
        if fault == "hung files": Watchdog._read_peers = lambda *_: time.sleep(600)
        if fault in ("deadlock", "hung files"):
            import numpy as np
            comm.wait([comm.start_receive(np.zeros(1), (comm.rank + 1) % comm.size)], for_arrival=True)
        if fault == "freeze aside": work(600, lambda: (activity.beat(), time.sleep(0.1)))
        if fault == "suspend":
            for _ in range(20): time.sleep(0.1); comm.barrier()
        comm.barrier()

sys.exit(run_job(command, on_ranks=True))
"""


def ends_in_time(process):
    """The one message of a job that must end within the timeout and ten seconds of its fault."""
    result = finish(process, status=1, timeout=90)
    assert TIMEOUT - 0.5 < time.monotonic() - float(result.stdout.split()[0]) < TIMEOUT + 10
    return the_error(result)


@both_launchers
@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named_with_its_host(launcher, victim, tmp_path):
    message = ends_in_time(launcher.start(3, sys.executable, "-c", JOB, "freeze", victim, tmp_path))
    assert f"rank {victim} on {HOST} has given no sign of life" in message


@pytest.mark.parametrize(("fault", "victim"), [("block", 0), ("block in long job", 1)])
def test_a_live_rank_without_progress_is_named_with_its_stage(fault, victim, tmp_path):
    message = ends_in_time(MPICH.start(2, sys.executable, "-c", JOB, fault, victim, tmp_path))
    assert f"rank {victim} on {HOST} has made no progress for 3 s, in 'embed' at step 7" in message


def test_a_frozen_rank_that_nobody_waits_for_is_named_even_without_a_folder():
    message = ends_in_time(MPICH.start(2, sys.executable, "-c", JOB, "freeze aside", 1))
    assert f"rank 1 on {HOST} has given no sign of life" in message


def test_ranks_that_all_wait_for_each_other_end(tmp_path):
    message = ends_in_time(MPICH.start(2, sys.executable, "-c", JOB, "deadlock", 0, tmp_path))
    assert "all ranks are alive but have waited for each other" in message


def test_ranks_that_lose_the_shared_folder_with_their_link_end(tmp_path):
    message = ends_in_time(MPICH.start(2, sys.executable, "-c", JOB, "hung files", 0, tmp_path))
    assert f"cannot read {tmp_path}" in message


def test_without_a_shared_folder_a_frozen_rank_still_ends_the_job(tmp_path):
    job = f"import mpitrain.job.watchdog as module; module.TIMEOUTS_WITHOUT_HEARTBEATS = 2\n{JOB}"
    ranks = []
    for host in tmp_path / "a", tmp_path / "b":
        host.mkdir()
        ranks += [":", "-n", 1, "-wdir", host, sys.executable, "-c", job, "freeze", 1, "/proc/self/cwd"]
    result = finish(start(*MPICH.command, *ranks[1:]), status=1, timeout=90)
    assert "does not share" in result.stderr
    assert f"rank 0 on {HOST} has waited for other ranks for 6 s" in the_error(result)


def test_a_job_without_a_launcher_is_watched_too():
    assert "has made no progress" in the_error(python("-c", JOB, "block", 0, status=1, timeout=90))


def test_long_work_on_one_rank_is_no_stall_and_nothing_is_left_behind(tmp_path):
    for name in ".heartbeats-0123abcd/1", ".heartbeats-20240101/notes":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert python("-c", JOB, "slow", 0, tmp_path, ranks=2, timeout=90).stderr == ""
    assert os.listdir(tmp_path) == [".heartbeats-20240101"]


def test_a_suspended_job_goes_on(tmp_path):
    process = MPICH.start(2, sys.executable, "-c", JOB, "suspend", 0, tmp_path)
    ranks = [int(process.stdout.readline()) for _ in range(2)]
    time.sleep(0.5)
    for number, pause in (signal.SIGSTOP, TIMEOUT + 3), (signal.SIGCONT, 0):
        for pid in ranks:
            os.kill(pid, number)
        time.sleep(pause)
    assert finish(process, timeout=90).stderr == ""


def seen(waiting, idle, silence=0.0):
    return Peer(Heartbeat(1, "reduce", 5, waiting, idle), silence)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({1: seen(True, 500), 2: seen(False, 1)}, None),  # One rank works, however long the rest wait.
        ({1: seen(True, 500), 2: seen(True, 1)}, None),
        ({0: seen(True, 500)}, None),  # Only rank 0 sees whether some rank is working.
        ({1: seen(True, 500), 2: seen(True, 1, silence=61)}, None),
        ({1: seen(True, 500), 2: seen(True, 1, silence=63)}, "rank 2 on b has given no sign of life"),
        ({1: seen(True, 1, silence=63), 2: seen(True, 1, silence=63)}, "rank 1 on a (and 1 more)"),
        ({1: seen(True, 63), 2: seen(True, 63)}, "Check the network between a, b."),
    ],
)
def test_verdicts(others, expected):
    verdict = find_stall(seen(True, 500).heartbeat, others, ["a", "a", "b"], timeout=60, slack=2)
    assert verdict is None if expected is None else expected in verdict
