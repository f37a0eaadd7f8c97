"""Running mpitrain, or any other command, as a child process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from mpitrain.doctor.mpi import find_launcher

ROOT = Path(__file__).resolve().parent.parent
PEER_PYTHON = ROOT / ".venv-peer/bin/python"
"""It has PyTorch. `make .venv-peer/installed` makes it."""
PEER = ROOT / "scripts/bench/peer"


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_mib: float
    """Of the largest of its processes, and never less than this process had when it started them."""
    cpu_seconds: float
    """Of all its processes."""


def python_command(*words: object, ranks: int | None = None) -> list[str]:
    """For this interpreter. With `ranks`, under mpirun."""
    launcher = [find_launcher() or "mpirun", "-n", ranks] if ranks else []
    return [str(word) for word in (*launcher, sys.executable, *words)]


def mpitrain_command(*words: object, ranks: int = 1) -> list[str]:
    return python_command("-m", "mpitrain", *words, ranks=ranks if ranks > 1 else None)


def run(*words: object, cwd: Path | None = None, quiet: bool = True) -> Finished:
    """If the command fails, this process exits with its status. `quiet` holds its messages until then."""
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            list(map(str, words)), cwd=cwd, stdout=subprocess.PIPE, stderr=log if quiet else None, text=True
        ) as job,
    ):
        output = job.stdout.read()
        _, status, usage = os.wait4(job.pid, 0)
        if status := os.waitstatus_to_exitcode(status):
            log.seek(0)
            print(log.read() or f"{words[0]} ended with status {status}.", file=sys.stderr)
            sys.exit(status)
    seconds = time.perf_counter() - start
    return Finished(output, seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def mpitrain(*words: object, ranks: int = 1, cwd: Path | None = None) -> Finished:
    return run(*mpitrain_command(*words, ranks=ranks), cwd=cwd)


def step_seconds(run_dir: Path) -> list[float]:
    """The time of each step that a training run has taken."""
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line["seconds"] for line in lines if line["event"] == "step"]
