"""Timings whose right values are known, made by the real timers on a clock that the test moves."""

from unittest import mock

from mpitrain.job import timers as timers_module
from mpitrain.job.activity import activity
from mpitrain.job.timers import Timers

FACTS = {
    "strategy": "root",
    "residency": "stream",
    "batch_size": 64,
    "parameters": 4_000_000,
    "threads": 1,
    "precision": "float32",
}


class Clock:
    """Stands in for the `time` module."""

    def __init__(self, epoch=1_700_000_000.0):
        self.epoch, self.wall, self.cpu = epoch, 0.0, 0.0

    def time(self):
        return self.epoch + self.wall

    def perf_counter(self):
        return self.wall

    def process_time(self):
        return self.cpu

    def spend(self, work=0.0, waiting=0.0, cpu=None):
        self.wall += work + waiting
        self.cpu += work if cpu is None else cpu
        activity.waited += waiting


def snapshot(stages, steps=10, warm_up=1, between=None, role="trainer", epoch=1_700_000_000.0):
    """`stages` gives seconds a step as work, (work, waiting) or (work, waiting, cpu).

    A warm-up step takes ten times as long. `between` runs once, after the last step.
    """
    clock = Clock(epoch)
    with mock.patch.object(timers_module, "time", clock):
        timers = Timers()
        for step in range(1, warm_up + steps + 1):
            timers.begin_step(step, warm_up=step <= warm_up)
            with timers("step"):
                for name, seconds in stages.items():
                    seconds = seconds if isinstance(seconds, tuple) else (seconds,)
                    with timers("embed" if name == "norm_sync" else name):
                        if name == "norm_sync":
                            with timers(name):
                                clock.spend(*seconds)
                        else:
                            clock.spend(*(part * (10 if step <= warm_up else 1) for part in seconds))
        for name, seconds in (between or {}).items():
            with timers(name):
                clock.spend(seconds)
        return timers.snapshot(role)


def two_ranks(**options):
    """A step of 0.4 s, in which rank 1 is the slower by 0.02 s and then waits for rank 0's loss."""
    first = {"batch": 0.002, "sync": 0.001, "embed": 0.1, "gather": (0.001, 0.02), "loss": 0.02}
    first |= {"scatter": 0.001, "backward": 0.23, "reduce": 0.01, "update": 0.01, "broadcast": 0.005}
    second = {"batch": 0.002, "sync": 0.001, "embed": 0.12, "gather": 0.001, "scatter": (0.001, 0.02)}
    second |= {"backward": 0.23, "reduce": 0.01, "broadcast": (0.005, 0.01)}
    return [snapshot(first, **options), snapshot(second, **options)]
