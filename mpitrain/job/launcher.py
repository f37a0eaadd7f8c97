"""What started this process, and whether the MPI library can talk to it.

A library that does not understand the launcher either aborts inside `MPI_Init` or, worse, runs N
separate one-rank jobs that all write the same files. Both are caught here, from the environment.
"""

import ctypes
import importlib.util
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpitrain.errors import Failure


class Launch(NamedTuple):
    launcher: str
    size: int
    """For a launcher in `_WITHOUT_SIZE`, a lower bound."""
    rank: int
    local_rank: int


OPEN_MPI, MPICH, SLURM = "Open MPI's mpirun", "MPICH's mpirun", "srun"
PMI_PORT, PMIX = _WITHOUT_SIZE = "MPICH's mpirun -pmi-port", "a PMIx launcher"

# The variables of the size, the rank and the local rank. An mpirun inside a Slurm job starts its daemons
# with srun, so Slurm's come after mpirun's.
_VARIABLES = [
    (OPEN_MPI, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    (PMI_PORT, "MPI_LOCALNRANKS", "PMI_ID", "MPI_LOCALRANKID"),
    (MPICH, "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    (SLURM, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    (PMIX, "", "PMIX_RANK", ""),
]


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _typed_in_srun_shell(rank: int) -> bool:
    """Whether a user typed this command in the shell of `srun --pty`, where no other task runs it.

    An interactive shell gives each command its own process group. A command that srun started, directly
    or through a script, is in its task's group, even if it inherits SLURM_PTY_PORT from such a shell.
    """
    is_task = _number("SLURM_TASK_PID") in (os.getpid(), os.getpgrp())
    return rank == 0 and "SLURM_PTY_PORT" in os.environ and not is_task


def launch() -> Launch | None:
    """What the launcher's variables say about this process. None: there is none, and MPI is never loaded."""
    for launcher, *variables in _VARIABLES:
        size, rank, local_rank = map(_number, variables)
        if rank is not None and launcher in _WITHOUT_SIZE:
            size = max(size or 0, rank + 1)
        if not size or rank is None:
            continue
        if launcher == MPICH and local_rank is None and "SLURM_LOCALID" in os.environ:
            launcher, local_rank = SLURM, _number("SLURM_LOCALID")  # srun --mpi=pmi2 sets PMI_SIZE too.
        if launcher == SLURM and (size == 1 or _typed_in_srun_shell(rank)):
            return None  # MPI_Init is not needed there, and would fail or wait for ever.
        return Launch(launcher, size, rank, local_rank or 0)
    return None


def forget_launch() -> None:
    """Go on as a process without a launcher: MPI_Init would wait for ranks that have left."""
    for _, _, rank_variable, _ in _VARIABLES:
        os.environ.pop(rank_variable, None)


def _own_mpirun() -> int | None:
    """The process id of the mpirun that started this rank, if it runs on this host."""
    pid = os.getppid()
    while pid > 1:
        name, _, fields = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
        if name.startswith(("mpirun", "mpiexec", "orterun", "prterun")):
            return pid
        pid = int(fields.split()[1])
    return None


def limit_launcher(seconds: float) -> None:
    """Kill this job's mpirun unless it ends in time: after an abort, it can wait for a lost host for ever.

    The ranks are gone by then, so a small process of its own does it. It holds a descriptor of mpirun
    rather than its id, which another process might have by then.
    """
    script = (
        "import select, signal, sys\n"
        "if not select.select([int(sys.argv[1])], [], [], float(sys.argv[2]))[0]:\n"
        "    signal.pidfd_send_signal(int(sys.argv[1]), signal.SIGKILL)"
    )
    with suppress(OSError, AttributeError):  # Old kernels, and some builds of Python, have no pidfd.
        if (pid := _own_mpirun()) is not None:
            handle = os.pidfd_open(pid)
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", script, str(handle), str(seconds)],
                pass_fds=[handle],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )


class LaunchFailure(Failure):
    """The ranks cannot reach each other, so each decides alone whether it `reports` the error."""

    def __init__(self, message: str, *, reports: bool) -> None:
        super().__init__(message)
        self.reports = reports


def _library_is_open_mpi() -> bool:
    """Load the library that mpi4py will use, without starting MPI."""
    spec = importlib.util.find_spec("mpi4py.MPI")
    if spec is None or spec.origin is None:
        raise ImportError("mpi4py has no module for this MPI library")
    return hasattr(ctypes.CDLL(spec.origin), "ompi_mpi_comm_self")


def _mismatch(found: Launch, library: str, library_file: str) -> LaunchFailure:
    own = Path(sys.executable).with_name("mpirun")
    other_launcher = own if own.exists() and "MPI4PY_LIBMPI" not in os.environ else f"{library}'s mpirun"
    return LaunchFailure(
        f"the job was started by {found.launcher}, but mpi4py loads {library}'s library, so the ranks "
        f"cannot find each other.\nStart it with {other_launcher}, or name the launcher's library: "
        f"MPI4PY_LIBMPI={library_file}.",
        reports=found.rank == 0,
    )


def check_before_init(found: Launch) -> None:
    """Refuse a missing library, or one of another family than the launcher."""
    try:
        open_mpi = _library_is_open_mpi()
    except (ImportError, OSError, RuntimeError) as error:
        # Other hosts may have the library, so each host reports for itself.
        raise LaunchFailure(
            f"{socket.gethostname()}: no MPI library can be loaded ({str(error).splitlines()[-1]}).\n"
            "Load the cluster's MPI module, name the library in MPI4PY_LIBMPI, or `pip install mpich`.",
            reports=found.local_rank == 0,
        ) from error
    if found.launcher == OPEN_MPI and not open_mpi:
        raise _mismatch(found, "MPICH", "libmpi.so.40")
    # Flux and Cray's launcher set PMI_SIZE as well, and may serve Open MPI; only Hydra sets this one.
    if found.launcher in (MPICH, PMI_PORT) and open_mpi and "MPI_LOCALRANKID" in os.environ:
        raise _mismatch(found, "Open MPI", "libmpi.so.12")


def check_after_init(found: Launch, size: int) -> None:
    """Refuse to go on as one of several separate jobs."""
    if found.size == size or (found.launcher in _WITHOUT_SIZE and found.size < size):
        return
    fix = (
        "Give srun the plugin of your MPI: --mpi=pmi2 for MPICH, --mpi=pmix for Open MPI."
        if found.launcher == SLURM
        else "Use the mpirun that belongs to the library, or name the launcher's library in MPI4PY_LIBMPI."
    )
    raise LaunchFailure(
        f"{found.launcher} started {found.size} ranks, but the MPI library sees {size}: "
        f"they would run as separate jobs.\n{fix}",
        reports=found.rank == 0 or found.launcher == PMIX,  # There, rank 0 cannot tell that it is not alone.
    )
