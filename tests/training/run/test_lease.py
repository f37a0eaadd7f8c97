import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpitrain.errors import Failure, InputError
from mpitrain.training.run import lease as module
from mpitrain.training.run.lease import Lease
from tests.launch import finish, start

HOLDER = """
import socket, sys, time
from mpitrain.job.command import run_job
from mpitrain.training.run.lease import Lease
if sys.argv[2] == "far": socket.gethostname = lambda: "node7"
def command():
    with Lease(sys.argv[1], expiry=float(sys.argv[3])):
        print("held", flush=True)
        time.sleep(100)
sys.exit(run_job(command, on_ranks=False))
"""


@pytest.fixture
def holder(tmp_path):
    started = []

    def hold(where, expiry=60):
        started.append(start(sys.executable, "-c", HOLDER, tmp_path, where, expiry))
        assert started[-1].stdout.readline() == "held\n"
        return started[-1]

    yield hold
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(module, "GRACE", 0.3)


def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, holder):
    first = holder("here")
    with (
        pytest.raises(InputError, match=f"another job is writing here .process {first.pid} on"),
        Lease(tmp_path),
    ):
        pass
    first.kill()  # Not waited for: a zombie holds nothing.
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    with Lease(tmp_path, expiry=10**6) as lease:
        lease.confirm()
    assert os.listdir(tmp_path) == []


def test_a_reused_process_id_holds_nothing(tmp_path, holder):
    first = holder("here")
    path = tmp_path / ".lease.1"
    first.kill()
    path.write_text(path.read_text().replace(f'"pid": {first.pid}', f'"pid": {os.getpid()}'))
    with Lease(tmp_path):
        assert os.listdir(tmp_path) == [".lease.2"]


def test_a_job_on_another_host_holds_the_lease_while_it_renews_it(tmp_path, holder):
    first = holder("far", expiry=1)
    with pytest.raises(InputError, match="on node7"), Lease(tmp_path):
        pass
    first.kill()
    first.wait()
    renewed = (tmp_path / ".lease.1").stat().st_mtime
    with Lease(tmp_path, expiry=1):
        assert time.time() - renewed > 0.9


def test_a_lease_that_expired_long_ago_is_taken_without_waiting(tmp_path, holder, monkeypatch):
    holder("far").kill()
    os.utime(tmp_path / ".lease.1", (0, time.time() - 3600))
    monkeypatch.setattr(module.activity, "beat", lambda: pytest.fail("waited"))
    with Lease(tmp_path):
        assert os.listdir(tmp_path) == [".lease.2"]


def test_a_suspended_job_that_lost_its_lease_ends_when_it_wakes(tmp_path, holder):
    first = holder("far", expiry=1)
    first.send_signal(signal.SIGSTOP)
    with Lease(tmp_path, expiry=1) as lease:
        first.send_signal(signal.SIGCONT)
        assert "has lost the run directory" in finish(first, status=1, timeout=60).stderr
        lease.confirm()


def test_a_removed_run_directory_is_noticed(tmp_path):
    with Lease(tmp_path) as lease, pytest.raises(Failure, match="has lost"):
        (tmp_path / ".lease.1").unlink()
        lease.confirm()


def test_of_many_jobs_that_find_a_dead_lease_one_wins(tmp_path):
    (tmp_path / ".lease.4").touch()
    done = threading.Barrier(8)

    def attempt(_):
        try:
            with Lease(tmp_path):
                done.wait(60)
                return True
        except InputError:
            done.wait(60)
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(attempt, range(8))) == 1
