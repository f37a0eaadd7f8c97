"""An affine map from the scores of one or more systems to a log-likelihood ratio."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import write_atomically
from mpitrain.scoring.origin import Origin, require_same_system
from mpitrain.scoring.records import read_record

FORMAT = 1
RIDGE = 1e-7
"""On the weights of standardised scores: keeps them finite for separable classes and equal systems."""


@dataclass(frozen=True)
class Calibration:
    weights: np.ndarray
    offset: float

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """[trials, systems] → [trials]"""
        return scores @ self.weights + self.offset


def train_calibration(scores: np.ndarray, targets: np.ndarray, p_target: float) -> Calibration:
    """Minimise p·mean_target softplus(τ − llr) + (1−p)·mean_nontarget softplus(llr − τ), τ = ln((1−p)/p)."""
    from scipy.optimize import minimize
    from scipy.special import expit

    centre, spread = scores.mean(axis=0), scores.std(axis=0)
    spread[np.ptp(scores, axis=0) == 0] = 1
    x = np.column_stack([(scores - centre) / spread, np.ones(len(scores))])
    sign = np.where(targets, 1.0, -1.0)
    share = np.where(targets, p_target / targets.sum(), (1 - p_target) / (~targets).sum())
    share /= min(p_target, 1 - p_target)
    tau = math.log((1 - p_target) / p_target)

    def loss(w: np.ndarray) -> tuple[float, np.ndarray]:
        margin = sign * (x @ w - tau)
        value = share @ np.logaddexp(0, -margin) + RIDGE * w @ w / 2
        return value, RIDGE * w - (share * sign * expit(-margin)) @ x

    def curvature(w: np.ndarray) -> np.ndarray:
        p = expit(x @ w - tau)
        return (x.T * (share * p * (1 - p))) @ x + RIDGE * np.eye(len(w))

    start = np.zeros(x.shape[1])
    w = minimize(loss, start, jac=True, hess=curvature, method="trust-exact", options={"gtol": 1e-9}).x
    weights = w[:-1] / spread
    return Calibration(weights, float(w[-1] - weights @ centre))


def write_calibration(
    path: Path, calibration: Calibration, p_target: float, origins: Sequence[Origin]
) -> None:
    weights, offset = calibration.weights.tolist(), calibration.offset
    record = {
        "format": FORMAT,
        "weights": weights,
        "offset": offset,
        "p_target": p_target,
        "origins": origins,
    }
    write_atomically(path, json.dumps(record, indent=2) + "\n")


def read_calibration(path: Path, origins: Sequence[Origin] = ({},)) -> Calibration:
    """A calibration for the scores of these systems, in this order."""
    with read_record(path, FORMAT, "a calibration") as record:
        calibration = Calibration(np.array(record["weights"], np.float64).ravel(), float(record["offset"]))
        if not np.isfinite([*calibration.weights, calibration.offset]).all():
            raise ValueError("a value is not finite")
        trained = [dict(origin) for origin in record.get("origins", [{}] * len(calibration.weights))]
    if not len(calibration.weights) == len(trained) == len(origins):
        raise InputError(
            f"{path}: it was trained on {len(calibration.weights)} score files, and is given {len(origins)}. "
            f"Use `mpitrain calibrate TRIALS OUT SCORES... --apply {path}` with one file for each system."
        )
    for then, here in zip(trained, origins, strict=True):
        require_same_system(path, then, here)
    return calibration


def protect_other_file(path: Path) -> None:
    """With OUT left out of `calibrate TRIALS OUT SCORES...`, the first score file would be taken for it."""
    if path.exists():
        with open(path, "rb") as file:
            if file.read(1) not in (b"", b"{"):
                raise InputError(f"{path}: it exists and is no calibration. Give OUT before the score files.")
