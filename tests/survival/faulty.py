"""The real command, with a fault patched into one rank: `faulty.py FAULT RANK STEP train ...`."""

import os
import signal
import sys
import time
from pathlib import Path

from mpitrain import launcher
from mpitrain.cli.main import main
from mpitrain.timers import Timers
from mpitrain.training import checkpoints, stopping, train


def before(owner, name, action):
    original = getattr(owner, name)

    def patched(*args, **options):
        action(*args)
        return original(*args, **options)

    setattr(owner, name, patched)


def announce():
    print(time.monotonic(), flush=True)


def send(number):
    announce()
    os.kill(os.getpid(), number)


def bug(*_):
    raise ZeroDivisionError("injected")


def wait_for_stop_request():
    announce()
    while not (stopping._active[-1].name or Path("run/STOP").exists()):
        time.sleep(0.02)


def die_half_way(path, content):
    path.write_bytes(content[: len(content) // 2])
    send(signal.SIGKILL)


def in_loader(change):
    """Pass every batch through `change`. Patched late, since the loader imports TensorFlow."""
    start_tensorflow = train.start_tensorflow

    def start_and_patch(*args):
        threads = start_tensorflow(*args)
        from mpitrain.data.loader import Loader

        load = Loader.load
        Loader.load = lambda *args: (change(batch := load(*args)), batch)[1]
        return threads

    train.start_tensorflow = start_and_patch


def inject(fault, steps):
    def at_step(action):
        before(Timers, "begin_step", lambda _, step, *rest: step in steps and action())

    match fault:
        case "die":
            at_step(lambda: send(signal.SIGKILL))
        case "freeze":
            at_step(lambda: send(signal.SIGSTOP))
        case "wait":
            at_step(wait_for_stop_request)
        case "die in checkpoint":
            names = {f".{step}.partial" for step in steps}
            before(checkpoints, "_write_synced", lambda *a: a[0].parent.name in names and die_half_way(*a))
        case "bug at start-up":
            before(train, "start_tensorflow", bug)
        case "bug in loader":
            in_loader(lambda batch: batch.plan.step in steps and bug())
        case "nan":
            in_loader(lambda batch: batch.plan.step in steps and batch.payload[0][-1, 3].fill(float("nan")))
        case "other version":
            train.__version__ = "0.0.1"
        case _ if "=" in fault:
            sys.argv.append(fault)
        case _:
            raise ValueError(fault)


if __name__ == "__main__":
    fault, victim, steps = sys.argv[1:4]
    del sys.argv[1:4]
    launch = launcher.launch()
    if int(victim) == (launch.rank if launch else 0):
        inject(fault, {int(step) for step in steps.split(",")})
    main()
