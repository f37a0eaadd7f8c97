"""What the report reads from a run directory. A part that is absent or damaged leaves a note in its place."""

import json
import logging
import math
import os
import zipfile
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpitrain.config.load import load_config
from mpitrain.config.schema import Config
from mpitrain.errors import InputError
from mpitrain.report.measured import Timing
from mpitrain.report.style import colour
from mpitrain.report.timing import load_timing

log = logging.getLogger(__name__)


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    """What one `mpitrain eval` left. The scores of each class are sorted."""

    name: str
    data: str
    metrics: dict[str, Any]
    targets: np.ndarray
    nontargets: np.ndarray
    embeddings: np.ndarray
    speakers: np.ndarray


@dataclass
class Run:
    path: Path
    name: str
    colour: str
    config: Config | None = None
    timing: Timing | None = None
    series: dict[tuple[str, str], Series] = field(default_factory=dict)
    """Every number of metrics.jsonl, by its event and key: `("check", "loss")`."""
    events: Counter[str] = field(default_factory=Counter)
    evaluations: list[Evaluation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def last(self, event: str, key: str) -> float | None:
        series = self.series.get((event, key))
        return float(series.values[-1]) if series else None


def _read_metrics(path: Path, run: Run) -> None:
    pairs: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
    damaged = []
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                event, step = str(record["event"]), float(record["step"])
                numbers = {k: v for k, v in record.items() if type(v) in (int, float) and math.isfinite(v)}
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                # A last line without its end is still being written.
                damaged += [number] if line.strip() and line.endswith(b"\n") else []
                continue
            run.events[event] += 1
            for key, value in numbers.items() if math.isfinite(step) else ():
                pairs[event, key].extend((step, value))
    run.series = {key: Series(*np.frombuffer(flat).reshape(-1, 2).T) for key, flat in pairs.items()}
    if damaged:
        run.notes.append(f"{path}:{damaged[0]}: this line is damaged. Lines left out: {len(damaged)}.")


def _read_evaluation(path: Path) -> Evaluation:
    try:
        metrics = json.loads(path.with_suffix(".json").read_bytes())
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            scores, targets = arrays["scores"].astype(np.float64), arrays["targets"].astype(bool)
            embeddings, speakers = arrays["embeddings"].astype(np.float32), arrays["speakers"].astype(str)
        numbers = [metrics[key] for key in ("eer", "min_dcf", "act_dcf", "cllr")]
        whole = 0 < targets.sum() < len(targets) and embeddings.ndim == 2 and len(embeddings) == len(speakers)
        if not (whole and all(np.isfinite(values).all() for values in (scores, embeddings, numbers))):
            raise ValueError
        data = path.stem.rpartition(f"-{metrics['method']}")[0] or path.stem
        classes = np.sort(scores[targets]), np.sort(scores[~targets])
    except (OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path}: it or its .json is damaged. Run `mpitrain eval` again.") from None
    return Evaluation(path.stem, data, metrics, *classes, embeddings, speakers)


def _read_run(run: Run) -> Run:
    config, metrics = run.path / "config.yaml", run.path / "metrics.jsonl"
    if not metrics.is_file():
        found = "has no metrics.jsonl" if run.path.is_dir() else "is not a directory"
        raise InputError(f"{run.path}: this {found}. Give the run_dir of a training run.")
    _read_metrics(metrics, run)
    try:
        run.config = load_config(config)
    except InputError as error:
        run.notes.append(str(error))
    try:
        run.timing = load_timing(run.path) if (run.path / "timing.json").exists() else None
    except InputError as error:
        run.notes.append(str(error))
    for path in sorted((run.path / "eval").glob("*.npz")):
        try:
            run.evaluations.append(_read_evaluation(path))
        except InputError as error:
            run.notes.append(str(error))
    for note in run.notes:
        log.warning("%s", note)
    return run


def _names(paths: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells the runs apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = [os.path.join(*own[-length:]) for own in parts]
        if len(set(names)) == len(names):
            break
    return names


def read_runs(paths: Sequence[Path]) -> list[Run]:
    paths = list({os.path.realpath(path): path for path in paths}.values())
    named = enumerate(zip(paths, _names(paths), strict=True))
    return [_read_run(Run(path, name, colour(number))) for number, (path, name) in named]
