import json

import numpy as np
import pytest

from tests.data.sets import stored
from tests.survival.runs import train_here

CONFIG = {
    "run_dir": "run",
    "model": {"width": 32},
    "batch": {"size": 8, "frames": 30, "per_speaker": 2, "group": 4},
    "augment": {"specaugment": {"probability": 0.5}},
    "loss": {"multiclass": {"kind": "aam", "weight": 0.5, "scale": 8}, "dplda": {"weight": 0.5, "dim": 8}},
    "optim": {"name": "adamw", "lr": 0.01, "schedule": "exponential", "schedule_steps": 80},
    "train": {"steps": 80, "checkpoint_every": 10, "precision": "float32"},
    "parallel": {"strategy": "sharded", "threads": 1},
    "sampling": {"kind": "importance", "interval": 4, "utterances": 16, "max_age": 4, "probe": 20},
}


@pytest.fixture(scope="session")
def speech():
    """Features in which each of six speakers has a spread of its own in every bin."""
    random = np.random.default_rng(0)
    return {
        f"s{speaker}-{take}": random.normal(0, spread, (random.integers(40, 90), len(spread))).astype("f")
        for speaker, spread in enumerate(np.exp(random.normal(0, 1, (6, 12))))
        for take in range(8)
    }


@pytest.fixture(scope="session")
def new_job(speech, tmp_path_factory):
    """Makes folders that hold a config.yaml, whose run goes to run/ there."""
    data = {"train": str(stored(tmp_path_factory.mktemp("data"), speech)), "residency": "stream"}

    def make():
        folder = tmp_path_factory.mktemp("job")
        (folder / "config.yaml").write_text(json.dumps(CONFIG | {"data": data}))
        return folder

    return make


@pytest.fixture(scope="session")
def run(new_job):
    """On one rank, which also scores."""
    folder = new_job()
    train_here(folder)
    return folder / "run"
