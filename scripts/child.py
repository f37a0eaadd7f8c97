"""Run a command as a child process, for the scripts. Each subfolder links to this file."""

import subprocess
import sys
from pathlib import Path

from mpitrain.doctor.mpi import find_launcher


def python_command(*words: object, ranks: int | None = None) -> list[str]:
    """For this interpreter. With `ranks`, under mpirun."""
    launcher = [find_launcher() or "mpirun", "-n", ranks] if ranks else []
    return [str(word) for word in (*launcher, sys.executable, *words)]


def output_of(*words: object, cwd: Path | None = None) -> str:
    """If the command fails, this process ends with its messages."""
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, cwd=cwd)
    if done.returncode:
        sys.exit(done.stderr or f"{words[0]} ended with status {done.returncode}.")
    return done.stdout


def mpitrain_command(*words: object, ranks: int = 1) -> list[str]:
    return python_command("-m", "mpitrain", *words, ranks=ranks if ranks > 1 else None)


def mpitrain(*words: object, ranks: int = 1, checkout: Path | None = None) -> str:
    """`checkout` holds another version to run. It becomes the working directory, so give absolute paths."""
    return output_of(*mpitrain_command(*words, ranks=ranks), cwd=checkout)
