"""The real command, with workers that start together and meet batches of NaN.

A single worker freezes. Of two, the second gets a signal to stop.
"""

import itertools
import os
import signal
import time
from pathlib import Path

from mpitrain.cli.main import main
from mpitrain.job import launcher
from mpitrain.training import train

NAN_TURNS = 4, 5, 6
SIGNAL_AFTER = 10


def with_nan(compute):
    def patched(self, batch, *args):
        if batch.plan.step in NAN_TURNS:
            batch.payload[0][-1, 3].fill(float("nan"))
        return compute(self, batch, *args)

    return patched


def on_a_rank(compute, rank, size):
    calls = itertools.count(1)

    def patched(*args):
        if size == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        result, call = compute(*args), next(calls)
        if call == 1:
            # Otherwise the first to compile would do all of so short a run.
            Path(f"ready-{size}-{rank}").touch()
            while len(list(Path().glob(f"ready-{size}-*"))) < size - 1:
                time.sleep(0.005)
        if call == SIGNAL_AFTER and (rank, size) == (2, 3):
            os.kill(os.getpid(), signal.SIGUSR1)
        return result

    return patched


def start_and_patch(*args, start=train.start_tensorflow):
    threads = start(*args)
    from mpitrain.strategies.asynchronous.gradients import Gradients

    launch = launcher.launch()
    Gradients.compute = on_a_rank(with_nan(Gradients.compute), launch.rank, launch.size)
    return threads


if __name__ == "__main__":
    train.start_tensorflow = start_and_patch
    main()
