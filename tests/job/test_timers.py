import json
import threading
import time
import tracemalloc

import pytest

from mpitrain.job import timers as timers_module
from mpitrain.job.activity import activity
from mpitrain.job.timers import TRACED_STEPS, Timers
from tests.report.fake_run import Clock


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timers_module, "time", clock)
    return clock


def test_wall_cpu_and_waiting_add_up_over_repeated_and_nested_blocks(clock):
    timers = Timers()
    timers.begin_step(1, warm_up=False)
    with timers("step"):
        for _ in range(3):
            with timers("embed"):
                clock.spend(work=2.0, cpu=1.5)
                with timers("norm_sync"):
                    clock.spend(waiting=0.25)
    stages = timers.snapshot()["stages"]
    assert stages["embed"] == {
        "parent": "step",
        "wall": 6.75,
        "cpu": 4.5,
        "waiting": pytest.approx(0.75),
        "calls": 3,
    }
    assert stages["norm_sync"]["parent"] == "embed"
    assert timers.last("step") == 6.75
    timers.begin_step(2, warm_up=False)
    assert timers.last("step") == 0


def test_a_warm_up_step_is_kept_apart_but_its_checkpoint_is_not(clock):
    timers = Timers()
    timers.begin_step(1, warm_up=True)
    with timers("step"), timers("embed"):
        clock.spend(work=9.0)
    with timers("checkpoint"):
        clock.spend(work=1.0)
    snapshot = timers.snapshot()
    assert list(snapshot["stages"]) == ["checkpoint"]
    assert snapshot["warm_up_stages"]["embed"]["wall"] == 9.0
    assert (snapshot["steps"], snapshot["warm_up_steps"]) == (0, 1)


def test_a_snapshot_in_mid_step_counts_the_step_so_far(clock):
    timers = Timers()
    timers.begin_step(1)
    with timers("step"):
        with timers("batch"):
            clock.spend(work=60.0)
        assert timers.snapshot()["stages"]["step"]["wall"] == 60.0
        clock.spend(work=1.0)
    assert timers.snapshot()["stages"]["step"]["wall"] == 61.0


def test_real_clocks_tell_sleep_from_work():
    timers = Timers()
    with timers("batch"):
        time.sleep(0.02)
    with timers("embed"):
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass
    stages = timers.snapshot()["stages"]
    assert stages["batch"]["wall"] >= 0.02 and stages["embed"]["cpu"] >= 0.02
    assert stages["batch"]["cpu"] < stages["batch"]["wall"]


def test_the_activity_follows_the_stage_through_threads_and_errors():
    timers, seen, outside = Timers(), [], activity.stage

    def on_another_thread():
        with timers("norm_sync"):
            seen.append(activity.stage)

    timers.begin_step(7, warm_up=False)
    before = activity.last_beat
    with pytest.raises(KeyError), timers("embed"):
        thread = threading.Thread(target=on_another_thread)
        thread.start()
        thread.join()
        seen.append(activity.stage)
        raise KeyError
    assert seen == ["norm_sync", "embed"]
    assert (activity.stage, activity.step) == (outside, 7) and activity.last_beat > before
    assert timers.snapshot()["stages"]["norm_sync"]["parent"] == "embed"


def test_memory_does_not_grow_with_the_steps():
    timers = Timers()

    def held_after(steps):
        for step in steps:
            timers.begin_step(step, warm_up=False)
            with timers("step"), timers("embed"):
                pass
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(range(1, 500)), held_after(range(500, 3001))
    finally:
        tracemalloc.stop()
    assert late - early < 10_000
    trace = json.loads(json.dumps(timers.snapshot()))["trace"]
    assert {step for _, step, *_ in trace} == set(range(3001 - TRACED_STEPS, 3001))


def test_peak_memory_is_in_bytes():
    block = b"x" * 2**25
    assert len(block) < Timers().snapshot()["peak_memory"] < 2**38
