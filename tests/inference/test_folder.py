import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import mpitrain
from mpitrain.config.schema import ModelConfig
from mpitrain.errors import InputError
from mpitrain.inference.folder import read_model, write_model


def test_a_model_is_replaced_whole_and_other_files_stay(xvector, tmp_path):
    stored, folder = read_model(xvector), tmp_path / "model"
    write_model(folder, stored)
    (folder / "notes.txt").write_text("mine")
    turned = {"w": np.arange(6.0).reshape(2, 3).T, "k": np.array(2.0)}
    write_model(folder, replace(stored, weights=turned, step=8))
    again = read_model(tmp_path)
    assert replace(again, weights={}) == replace(stored, weights={}, step=8)
    assert {k: v.tolist() for k, v in again.weights.items()} == {k: v.tolist() for k, v in turned.items()}
    names = sorted(path.name for path in tmp_path.rglob("*"))
    assert names == ["model", "model.json", "notes.txt", "weights.safetensors"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "weights.safetensors: damaged"),
        ("model.json", lambda b: b[:100], "model.json: damaged"),
        ("model.json", lambda b: b"[]", "model.json: damaged"),
        ("model.json", lambda b: json.dumps(json.loads(b) | {"format": 2}).encode(), "Upgrade mpitrain"),
        ("model.json", lambda b: b.replace(b'"width": 16', b'"width": 8'), "which the model's weights lack"),
    ],
)
def test_damage_is_named(xvector, tmp_path, name, change, message):
    path = shutil.copytree(xvector, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        mpitrain.load(path.parent)


def test_an_unfinished_run_and_a_wrong_path_are_told_apart(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for path, message in (tmp_path, "no model/ yet"), (tmp_path / "x", "no such folder"):
        with pytest.raises(InputError, match=message):
            read_model(path)


def test_code_named_by_a_model_runs_only_when_allowed(xvector, tmp_path, monkeypatch):
    (tmp_path / "eager_net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_model(tmp_path / "model", replace(read_model(xvector), model=ModelConfig(name="eager_net:make")))
    with pytest.raises(InputError, match="--allow-code"):
        mpitrain.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="has no attribute 'make'"):
        mpitrain.load(tmp_path, allow_code=True)
    assert (tmp_path / "ran").exists()
