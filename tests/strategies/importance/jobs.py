"""Several commands under one mpirun, which saves starting TensorFlow for each: `jobs.py SCENARIO [DATA]`."""

import json
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from mpitrain.cli.main import parse
from mpitrain.device.runtime import start_tensorflow
from mpitrain.errors import Stopped
from mpitrain.job.comm import world
from mpitrain.job.command import run_job

HELD_STEPS, BROKEN_ROW, TIMEOUT = 12, 11, 6


def command(*words):
    args = parse([str(word) for word in words])
    args.run(args)


def lines(event):
    whole = Path("run/metrics.jsonl").read_text().split("\n")[:-1]
    return [line for line in map(json.loads, whole) if line["event"] == event]


def without_scorers(model, data):
    command("train", "config.yaml", "train.steps=10")
    command("measure", model, data, "table.tsv", "--json")


def with_a_scorer():
    start_tensorflow(world(), 1)
    from mpitrain.strategies.importance.sampler import Sampler
    from mpitrain.strategies.importance.sweep import Sweep

    score, after_step = Sweep.score, Sampler.after_step

    def late_and_then_signalled(*args):
        while len(lines("step")) < HELD_STEPS:
            time.sleep(0.05)
        if any(line["fresh_share"] > 0.9 for line in lines("scores")):
            signal.raise_signal(signal.SIGUSR1)
        found = score(*args)
        if BROKEN_ROW in found.rows:
            found.squares[found.rows.index(BROKEN_ROW)] = float("inf")
        return found

    # The training ranks go on until the scorer ends the job, so keep them from using the cores meanwhile.
    Sampler.after_step = lambda *args: (time.sleep(0.1), after_step(*args))
    Sweep.score = late_and_then_signalled
    words = "train", "config.yaml", "sampling.max_age=10000", "batch.group=null", "train.steps=10000"
    with suppress(Stopped):
        command(*words, "sampling.scorers=1", "parallel.strategy=root")

    Sweep.score = score
    command(*words, "sampling.scorers=2", f"train.steps={len(lines('step')) + 5}")

    if world().rank == 2:
        Sweep.score = lambda *_: time.sleep(1000)
    command(*words, "sampling.scorers=2", "sampling.probe=0", "run_dir=stuck", f"parallel.timeout={TIMEOUT}")


if __name__ == "__main__":
    sys.exit(run_job(lambda: globals()[sys.argv[1]](*sys.argv[2:]), on_ranks=True))
