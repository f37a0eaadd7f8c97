import os
import signal
import time

import pytest

from mpitrain.job.stopping import StopRequests, catching_signals


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_becomes_a_request_and_its_old_handler_returns(tmp_path, number):
    before = signal.getsignal(number)
    with StopRequests(tmp_path, None, rank=1) as stop:
        assert stop.reason() is None
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert stop.reason() == number.name
    assert signal.getsignal(number) == before


def test_a_second_ctrl_c_ends_at_once(tmp_path):
    with StopRequests(tmp_path, None, rank=0):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.6)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_the_time_limit_includes_start_up(tmp_path):
    with catching_signals():
        time.sleep(0.2)
        with StopRequests(tmp_path, 0.2, rank=0) as short, StopRequests(tmp_path, 3600, rank=0) as long:
            assert (short.reason(), long.reason()) == ("the time limit", None)


def test_a_stop_file_stops_one_run(tmp_path):
    (tmp_path / "STOP").touch()
    with StopRequests(tmp_path, None, rank=0):
        pass  # A job that is refused before its first step must leave the file to the one that runs.
    with StopRequests(tmp_path, None, rank=1) as other, StopRequests(tmp_path, None, rank=0) as first:
        assert (first.reason(), other.reason()) == ("the STOP file", None)
    assert os.listdir(tmp_path) == ["STOP.seen"]
    with StopRequests(tmp_path, None, rank=0) as stop:
        assert stop.reason() is None
    assert os.listdir(tmp_path) == []
