import os
import sys

import pytest

from mpitrain.job import launcher
from tests.launch import finish, python, start
from tests.launchers import MPICH, OPEN_MPI, OPEN_MPI_LIBRARY, both_launchers, needs_open_mpi, the_error

JOB = """
import os, sys
from mpitrain.job.command import run_job
from mpitrain.job.comm import world
sys.exit(run_job(lambda: os.write(1, b"%d of %d\\n" % (world().rank, world().size)), on_ranks=True))
"""
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
SHELL = SLURM | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "4711", "SLURM_TASK_PID": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # A batch script, outside srun.
        (SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SLURM, (launcher.SLURM, 4, 3, 1)),
        (SLURM | {"PMI_SIZE": "4", "PMI_RANK": "3"}, (launcher.SLURM, 4, 3, 1)),
        (SLURM | {"PMI_SIZE": "8", "PMI_RANK": "5", "MPI_LOCALRANKID": "0"}, (launcher.MPICH, 8, 5, 0)),
        (SLURM | {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "5"}, (launcher.OPEN_MPI, 8, 5, 0)),
        (SHELL, None),
        (SHELL | {"PMI_SIZE": "4", "PMI_RANK": "0", "PMIX_RANK": "0"}, None),
        (SHELL | {"SLURM_TASK_PID": str(os.getpid())}, (launcher.SLURM, 4, 0, 0)),  # srun, from that shell.
        (SHELL | {"SLURM_TASK_PID": str(os.getpgrp())}, (launcher.SLURM, 4, 0, 0)),  # Through a script.
        (SHELL | {"PMI_ID": "5", "MPI_LOCALNRANKS": "2"}, (launcher.PMI_PORT, 6, 5, 0)),
        ({"PMIX_RANK": "2"}, (launcher.PMIX, 3, 2, 0)),
        ({"PMI_SIZE": "many", "PMI_RANK": "0"}, None),
    ],
)
def test_the_innermost_launcher_is_believed(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert launcher.launch() == expected


@both_launchers
def test_a_matching_pair_forms_one_job(launcher):
    result = finish(launcher.start(2, sys.executable, "-c", JOB))
    assert sorted(result.stdout.splitlines()) == ["0 of 2", "1 of 2"]


def test_ranks_that_reach_mpirun_through_a_port_form_one_job():
    result = finish(start(*MPICH.command, "-pmi-port", "-n", 2, sys.executable, "-c", JOB), timeout=60)
    assert sorted(result.stdout.splitlines()) == ["0 of 2", "1 of 2"]


@needs_open_mpi
def test_mpich_launcher_with_open_mpi_library_is_explained_once():
    result = finish(MPICH.start(3, sys.executable, "-c", JOB, env=OPEN_MPI_LIBRARY), status=1)
    assert "started by MPICH's mpirun, but mpi4py loads Open MPI's library" in the_error(result)
    assert result.stdout == ""


@needs_open_mpi
def test_open_mpi_launcher_with_mpich_library_is_explained_once():
    wheel = {"MPI4PY_LIBMPI": f"{sys.prefix}/lib/libmpi.so.12"}
    result = finish(OPEN_MPI.start(3, sys.executable, "-c", JOB, env=wheel), status=1)
    assert "started by Open MPI's mpirun, but mpi4py loads MPICH's library" in the_error(result)
    assert "MPI4PY_LIBMPI=libmpi.so.40" in result.stderr
    assert result.stdout == ""


def test_srun_without_its_plugin_does_not_run_separate_jobs():
    first = python("-c", JOB, env=SLURM | {"SLURM_PROCID": "0"}, status=1)
    assert "srun started 4 ranks, but the MPI library sees 1" in the_error(first)
    other = python("-c", JOB, env=SLURM)
    assert first.stdout == other.stdout == other.stderr == ""


def test_a_missing_library_is_explained_once_and_matters_only_under_a_launcher(tmp_path):
    missing = {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    result = finish(MPICH.start(3, sys.executable, "-c", JOB, env=missing), status=1)
    assert "no MPI library can be loaded" in the_error(result)
    assert python("-c", JOB, env=missing).stdout == "0 of 1\n"
