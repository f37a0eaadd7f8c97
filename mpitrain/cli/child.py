"""Run a command as a child process, as the benchmarks and experiments in scripts/ do."""

import subprocess
import sys
from pathlib import Path


def python_command(*words: object, ranks: int | None = None) -> list[str]:
    """For this interpreter. With `ranks`, under the mpirun beside it, or else the one on the PATH."""
    beside = Path(sys.executable).with_name("mpirun")
    launcher = [beside if beside.exists() else "mpirun", "-n", ranks] if ranks else []
    return [str(word) for word in (*launcher, sys.executable, *words)]


def output_of(*words: object) -> str:
    """If the command fails, this process ends with its messages."""
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr or f"{words[0]} ended with status {done.returncode}.")
    return done.stdout


def mpitrain(*words: object, ranks: int = 1) -> str:
    return output_of(*python_command("-m", "mpitrain", *words, ranks=ranks if ranks > 1 else None))
