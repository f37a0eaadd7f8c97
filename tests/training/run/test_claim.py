import json
import os
import shutil
from pathlib import Path

import pytest

from mpitrain.training.run.claim import HEADER, load_run_config
from tests.scoring.samples import command


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_copied_run_goes_on_in_the_copy(here):
    command("train", "config.yaml", "train.steps=2")
    original = contents("run")
    shutil.copytree("run", "copy", copy_function=os.link)
    command("train", "copy/config.yaml", "train.steps=3")
    assert contents("run") == original
    assert json.loads(Path("copy/model/model.json").read_text())["step"] == 3
    os.rename("copy", "moved")
    assert load_run_config("moved/config.yaml").run_dir == str(here / "moved")


@pytest.mark.parametrize(
    ("file", "stored", "overrides", "expected"),
    [
        ("copy/config.yaml", "/old/run", [], "{here}/copy"),
        ("copy/config.yaml", "/old/run", ["run_dir=/old/run"], "/old/run"),
        ("copy/config.yaml", "/old/edited", [], "/old/edited"),
        ("copy/variant.yaml", "/old/run", [], "/old/run"),
        ("template/config.yaml", "/old/run", [], "/old/run"),
    ],
)
def test_only_a_runs_own_unedited_config_follows_it(tmp_path, file, stored, overrides, expected):
    for folder in "copy/checkpoints/5", "template":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "copy/checkpoints/5/state.json").write_text('{"state": {"config": {"run_dir": "run"}}}')
    (tmp_path / file).write_text(f"{HEADER}run_dir: {stored}\ndata.train: train\n")
    assert load_run_config(tmp_path / file, overrides).run_dir == expected.format(here=tmp_path)
