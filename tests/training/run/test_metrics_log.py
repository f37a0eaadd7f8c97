import json
import sys
from contextlib import closing

import numpy as np
import pytest

from mpitrain.errors import InputError
from mpitrain.training.run.metrics_log import MetricsLog


def write_steps(run, steps, loss, tensorboard=False):
    with closing(MetricsLog(run, steps[0] - 1, tensorboard)) as log:
        for step in steps:
            log.write({"event": "step", "step": step, "loss": loss})
        log.write({"event": "check", "step": steps[-1], "eer": 0.25, "accuracy": None})


def test_lines_are_strict_json_and_readable_at_once(tmp_path):
    with closing(MetricsLog(tmp_path, 0)) as log:
        log.write({"step": np.int64(1), "loss": np.float32(0.5), "norm": np.nan, "ids": ("a\n", np.inf)})
        assert log.path.read_text() == '{"step": 1, "loss": 0.5, "norm": null, "ids": ["a\\n", null]}\n'


@pytest.mark.parametrize("tail", [b"", b'{"event": "st', b'{"step": 1}', b"\0\0\0\n"])
def test_a_resume_drops_later_steps_and_torn_lines(tmp_path, tail):
    write_steps(tmp_path, [1, 2, 3], loss=1)
    with open(tmp_path / "metrics.jsonl", "ab") as file:
        file.write(tail)
    write_steps(tmp_path, [3, 4], loss=2)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [(r["step"], r.get("loss")) for r in records] == [(1, 1), (2, 1), (3, 2), (4, 2), (4, None)]


def test_a_whole_log_is_not_rewritten(tmp_path):
    write_steps(tmp_path, [1, 2], loss=1)
    before = (tmp_path / "metrics.jsonl").stat()
    MetricsLog(tmp_path, 2).close()
    after = (tmp_path / "metrics.jsonl").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_steps(tmp_path, [1, 2, 3], loss=1, tensorboard=True)
    write_steps(tmp_path, [3, 4], loss=2, tensorboard=True)
    board = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(one.step, one.value) for one in board.Scalars("train/loss")] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert [(one.step, one.value) for one in board.Scalars("dev/eer")] == [(4, 0.25)]


def test_missing_tensorboard_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        MetricsLog(tmp_path, 0, tensorboard=True)
