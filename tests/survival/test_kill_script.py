"""scripts/kill_test.py runs, and can tell a run that differs."""

import runpy

import pytest

from mpitrain.training.run.checkpoints import Checkpoint, Checkpoints
from tests.launch import ROOT, python

SCRIPT = ROOT / "scripts/kill_test.py"


@pytest.mark.slow
def test_a_killed_run_passes_and_one_changed_bit_does_not(tmp_path, monkeypatch):
    result = python(SCRIPT, tmp_path, "--kills", 1, "--ranks", 1, "--steps", 32, timeout=900)
    assert "1 kills" in result.stdout and "All ended in the undisturbed run's bits" in result.stdout

    monkeypatch.syspath_prepend(SCRIPT.parent)
    run, compare = tmp_path / "killed-1", runpy.run_path(str(SCRIPT))["compare"]
    store = Checkpoints(run, keep=100)
    last = store.latest()
    name = next(name for name, array in last.arrays.items() if array.ndim)
    last.arrays[name].view("u1").flat[0] ^= 1
    store.save(Checkpoint(last.step, last.arrays, last.state))
    with pytest.raises(SystemExit, match=f"DIFFERENT: checkpoint {last.step}"):
        compare(run, tmp_path / "undisturbed")
