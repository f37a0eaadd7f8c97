"""Speaker embeddings trained over MPI. Using a trained model, through `load`, needs no MPI."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from mpitrain.errors import InputError

if TYPE_CHECKING:
    from mpitrain.inference.model import Model
    from mpitrain.models.custom import BatchNorm

__version__ = "0.1.0"
__all__ = ["BatchNorm", "InputError", "Model", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    method: str | None = None,
    backend: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    allow_code: bool = False,
) -> Model:
    """Load a run directory or its model/ folder. Bad input raises `InputError`, here and in the model.

    `method`, `backend` and `calibration` decide how it scores, as in `mpitrain verify`. A network that is
    the user's own code is imported only with `allow_code`.
    """
    from mpitrain.inference.model import Model

    return Model(path, method=method, backend=backend, calibration=calibration, allow_code=allow_code)


def __getattr__(name: str) -> type:
    """The classes are imported on first use, since every command imports this module."""
    homes = {"Model": "mpitrain.inference.model", "BatchNorm": "mpitrain.models.custom"}
    if name not in homes:
        raise AttributeError(f"module 'mpitrain' has no attribute {name!r}")
    return getattr(importlib.import_module(homes[name]), name)
