"""Start mpitrain, or a script, as users do: in a process of its own, under a real mpirun, with a limit."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real speech and Kaldi files")


def start(*command, ranks=None, cwd=None, env=None):
    launcher = [BIN / "mpirun", "-n", ranks] if ranks else []
    return subprocess.Popen(
        [str(word) for word in (*launcher, *command)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0, timeout=300):
    """Wait for a started process and check its exit status, unless that is None."""
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"no end within {timeout} s: {process.args}\n{process.communicate(timeout=30)[1]}")
    assert status is None or process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(*args, status=0, timeout=300, **options):
    return finish(start(sys.executable, *args, **options), status, timeout)


def mpitrain(*args, **options):
    return python("-m", "mpitrain", *args, **options)
