"""`metrics.jsonl`, and the same numbers for TensorBoard."""

import json
import math
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import naming, replacing
from mpitrain.job.activity import activity


def _plain(value: Any) -> Any:
    """A value as strict JSON has it: without numpy's types, and with null for NaN and infinity."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_kept(line: bytes, last_step: int) -> bool:
    activity.beat()
    try:
        return line.endswith(b"\n") and json.loads(line).get("step", 0) <= last_step
    except (ValueError, AttributeError, TypeError):
        return False


def _cut_back(path: Path, last_step: int) -> None:
    """Drop what a killed job wrote after its last checkpoint. The file is rewritten only if it changes."""
    with open(path, "rb") as old:
        keep = [_is_kept(line, last_step) for line in old]
        if not all(keep):
            old.seek(0)
            with replacing(path) as new:
                new.writelines(line for line, kept in zip(old, keep, strict=True) if kept)


class _TensorBoard:
    def __init__(self, folder: Path, resume_step: int) -> None:
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError:
            raise InputError(
                "the config asks for TensorBoard, which is not installed. Run `pip install tensorboard`."
            ) from None
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._event, self._path = event_pb2.Event, folder / name
        self._records = RecordWriter(open(self._path, "wb"))  # noqa: SIM115
        self._put(self._event(file_version="brain.Event:2"))
        # Tells TensorBoard to forget the steps that are about to be repeated.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._put(self._event(step=resume_step + 1, session_log=restart))

    def _put(self, event: Any) -> None:
        event.wall_time = time.time()
        with naming(self._path):
            self._records.write(event.SerializeToString())
            self._records.flush()

    def write(self, record: Mapping[str, Any]) -> None:
        group = {"step": "train", "check": "dev"}.get(record.get("event", ""))
        if group is None:
            return
        event = self._event(step=record["step"])
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                event.summary.value.add(tag=f"{group}/{key}", simple_value=value)
        self._put(event)

    def close(self) -> None:
        with naming(self._path):
            self._records.close()


class MetricsLog:
    """Appends one object a line. Call `sync` before a checkpoint, so that no line of its steps is lost."""

    def __init__(self, run_dir: Path, resume_step: int, tensorboard: bool = False) -> None:
        self.path = Path(run_dir, "metrics.jsonl")
        self._board = _TensorBoard(Path(run_dir, "tensorboard"), resume_step) if tensorboard else None
        if self.path.exists():
            _cut_back(self.path, resume_step)
        self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115

    def write(self, record: Mapping[str, Any]) -> None:
        record = _plain(record)
        line = json.dumps(record).encode() + b"\n"
        with naming(self.path):
            while line:
                line = line[self._file.write(line) :]
        if self._board is not None:
            self._board.write(record)

    def sync(self) -> None:
        with naming(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()
