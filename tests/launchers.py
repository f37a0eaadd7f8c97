"""Both families of launcher, for the tests that must hold under each."""

import ctypes.util
import os
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.launch import BIN, start


class Launcher(NamedTuple):
    command: list
    env: dict

    def start(self, ranks, *command, env=None, **options):
        return start(*self.command, "-n", ranks, *command, env=self.env | (env or {}), **options)


OPEN_MPI_LIBRARY = {"MPI4PY_LIBMPI": "libmpi.so.40"}
MPICH = Launcher([BIN / "mpirun"], {})
OPEN_MPI = Launcher(
    ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    OPEN_MPI_LIBRARY
    | {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"},
)
HAS_OPEN_MPI = bool(shutil.which("mpirun.openmpi") and ctypes.util.find_library("mpi"))
needs_open_mpi = pytest.mark.skipif(not HAS_OPEN_MPI, reason="needs Debian's openmpi-bin")
both_launchers = pytest.mark.parametrize(
    "launcher", [pytest.param(MPICH, id="mpich"), pytest.param(OPEN_MPI, id="openmpi", marks=needs_open_mpi)]
)


def _can_make_namespaces():
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare"))):
        return False
    probe = "ip link add type veth && mount -t tmpfs tmpfs /dev/shm"
    command = ["unshare", "--net", "--mount", "--uts", "--ipc", "sh", "-c", probe]
    return subprocess.run(command, capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(
    not _can_make_namespaces(), reason="needs root, iproute2, and network and mount namespaces"
)


def the_error(result: subprocess.CompletedProcess) -> str:
    """The text from the job's one `error:` on. Fails if there is none, or more than one."""
    assert result.stderr.count("error: ") == 1, result.stderr
    return result.stderr[result.stderr.index("error: ") :]
