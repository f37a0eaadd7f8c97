"""Test MPI in child processes, so that `doctor` survives a library that crashes or hangs."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

from mpitrain.errors import Failure
from mpitrain.job import comm as comm_module

TIME_LIMIT = 60
_PRINT_LIBRARY = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
)


def run(command: list[str], variables: dict[str, str] | None = None) -> str:
    """The command's output, or a Failure with its error message."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env=os.environ | (variables or {}),
        )
    except OSError as error:
        raise Failure(error.strerror or str(error)) from None
    try:
        out, err = process.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        raise Failure(f"no answer within {TIME_LIMIT} s") from None
    if process.returncode:
        lines = [line for line in (err or out).splitlines() if line.strip("-= ")]
        said = [line for line in lines if not line.startswith((" ", "Traceback"))] or lines
        raise Failure(" ".join(said[:6]) or f"exit status {process.returncode}")
    return out


def library_version() -> str:
    """The version of the library that mpi4py loads. Raises Failure when there is none."""
    try:
        loaded = comm_module.MPI
        text = loaded.Get_library_version() if loaded else run([sys.executable, "-c", _PRINT_LIBRARY])
    except Failure as failure:
        raise Failure(
            f"No MPI library can be loaded: {str(failure).rstrip('.')}. Load the cluster's MPI module, "
            "name the library in MPI4PY_LIBMPI, or `pip install mpich`."
        ) from None
    return " ".join(text.strip("\0\n ").splitlines()[0].split(",")[0].replace("Version:", "").split())


def find_launcher() -> str | None:
    """The mpirun that was installed beside this Python, or else the one on the PATH."""
    folders = [os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    if "MPI4PY_LIBMPI" in os.environ:
        folders.reverse()
    return shutil.which("mpirun", path=os.pathsep.join(folders))


def try_two_ranks(launcher: str) -> list[dict[str, Any]]:
    """Start two ranks on this machine, and return their link."""
    try:
        lines = run([launcher, "-n", "2", sys.executable, "-m", "mpitrain.doctor.links"]).splitlines()
        links = [link for line in lines if line.startswith("[{") for link in json.loads(line)]
        if not links:
            raise Failure("the ranks did not find each other. Use the mpirun that belongs to the library")
    except Failure as failure:
        raise Failure(f"`{launcher} -n 2` failed: {str(failure).rstrip('.')}.") from None
    return links
