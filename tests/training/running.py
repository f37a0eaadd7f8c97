"""Train and check in this process, on the config.yaml of the current directory."""

from pathlib import Path

from mpitrain.config.load import load_config
from mpitrain.inference.folder import read_model
from mpitrain.job.comm import Comm
from mpitrain.training import check as checking
from mpitrain.training import train as training


def train(*overrides, config="config.yaml"):
    """Returns the stored model."""
    settings = load_config(config, overrides)
    training.train(settings, Comm())
    return read_model(settings.run_dir, allow_code=True)


def check(run="run", **options):
    defaults = {"data": None, "which": "last", "base_vectors": None, "allow_code": False}
    return checking.check(Path(run), Comm(), allow_commands=False, **defaults | options)
