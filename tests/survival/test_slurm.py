"""The Slurm job's decisions, with stand-ins for srun and scontrol."""

import os

import pytest
import yaml

from tests.launch import ROOT, finish, start


def submit(folder, srun, run_dir="run"):
    for name, body in {
        "srun": f'printf "%s\\n" "$@" >srun.args; {srun}',
        "scontrol": 'echo "$@" >asked',
    }.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / run_dir / "checkpoints/9").mkdir(parents=True)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "41"}
    job = start("bash", ROOT / "scripts/slurm.sh", run_dir, "a.yaml", "seed=1", cwd=folder, env=env)
    return finish(job, status=None, timeout=60)


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [
        pytest.param("touch run/done", 0, False, id="done"),
        pytest.param("exit 75", 0, True, id="time limit"),
        pytest.param("touch run/STOP.seen; exit 75", 75, False, id="STOP file"),
        pytest.param("mkdir run/checkpoints/10; exit 137", 0, True, id="killed after progress"),
        pytest.param("mkdir run/checkpoints/10.damaged; exit 1", 1, False, id="failed without progress"),
        pytest.param("mkdir run/checkpoints/10; exit 2", 2, False, id="bad input"),
        pytest.param("touch run/done; exit 2", 2, False, id="a changed config for a finished run"),
        pytest.param("exit 0", 1, False, id="ended without finishing"),
    ],
)
def test_the_job_requeues_only_when_that_can_help(tmp_path, srun, status, requeued):
    assert submit(tmp_path, srun).returncode == status
    asked = tmp_path / "asked"
    assert asked.read_text() == "requeue 41\n" if requeued else not asked.exists()


@pytest.mark.parametrize("run_dir", ["2026", "it's: #1 $HOME"])
def test_the_run_directory_reaches_the_trainer_as_text(tmp_path, run_dir):
    submit(tmp_path, "exit 75", run_dir)
    *words, override = (tmp_path / "srun.args").read_text().splitlines()
    assert words[-4:] == ["mpitrain", "train", "a.yaml", "seed=1"]
    assert yaml.safe_load(override.removeprefix("run_dir=")) == run_dir
