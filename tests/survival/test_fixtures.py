"""What earlier versions wrote still opens. Mend the code when these fail, never the fixtures."""

import json
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.inference import folder as model_folder
from mpitrain.training.run import checkpoints
from tests.launch import ROOT
from tests.survival.runs import metrics, train_here

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(params=range(1, max(checkpoints.FORMAT, model_folder.FORMAT) + 1), ids="format{}".format)
def old(request, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / f"format{request.param}", tmp_path / "old")
    monkeypatch.chdir(folder)
    return folder, json.loads((folder / "expected.json").read_text())


def test_an_old_model_gives_its_embedding_and_its_score(old):
    folder, expected = old
    model, (first, second) = mpitrain.load(folder / "run/model"), expected["recordings"]
    scale = np.abs(expected["embedding"]).max()
    np.testing.assert_allclose(model.embed(first), expected["embedding"], rtol=0, atol=1e-4 * scale)
    assert model.score(first, second) == pytest.approx(expected["score"], rel=1e-3, abs=1e-4)


def test_an_old_checkpoint_goes_on_as_it_did_then(old):
    """The second step depends on the optimiser's moments. The last bits depend on the processor."""
    folder, expected = old
    train_here(folder, f"train.steps={expected['steps'][-1]['step']}")
    for line, then in zip(metrics(folder / "run"), expected["steps"], strict=True):
        assert {key: line[key] for key in then} == pytest.approx(then, rel=2e-3)
