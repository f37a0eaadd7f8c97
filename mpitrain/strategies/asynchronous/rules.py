"""The update rules and the decision to transfer, as pure functions.

A rule turns a gradient g, its staleness τ and the running magnitude m into a direction. The server moves
the parameters by −(α/c) times that, for each of an update's c gradients.
"""

from collections.abc import Callable

import numpy as np

MAGNITUDE_RATE, MAGNITUDE_FLOOR, COST_FLOOR = 0.1, 1e-3, 1e-4


def asgd(g: np.ndarray, staleness: int, m: np.ndarray) -> np.ndarray:
    """g"""
    return g


def sasgd(g: np.ndarray, staleness: int, m: np.ndarray) -> np.ndarray:
    """g / (τ + 1)"""
    return g / (staleness + 1)


def fasgd(g: np.ndarray, staleness: int, m: np.ndarray) -> np.ndarray:
    """g / ((τ + 1)(m + 0.001)), where m already holds g"""
    return g / ((staleness + 1) * (m + MAGNITUDE_FLOOR))


RULES: dict[str, Callable[[np.ndarray, int, np.ndarray], np.ndarray]] = {
    "asgd": asgd,
    "sasgd": sasgd,
    "fasgd": fasgd,
}
BASE_RATES = {"asgd": 1.0, "sasgd": 1.0, "fasgd": 0.005}
DPLDA_SCALE = 0.1
"""Of a default rate, for the DPLDA head. At the full rate stale gradients make it swing, and its gradient
then takes up all of the clipped norm."""


def default_rate(rule: str, workers: int, quorum: int) -> float:
    """τ + 1 is about workers / quorum. The other rules divide by it themselves, and asgd needs the same."""
    return BASE_RATES[rule] * (quorum / workers if rule == "asgd" else 1)


def magnitude(m: np.ndarray, g: np.ndarray) -> np.ndarray:
    """0.9 m + 0.1 |g|"""
    return (1 - MAGNITUDE_RATE) * m + MAGNITUDE_RATE * np.abs(g)


def transfer_probability(mean_magnitude: float, cost: float) -> float:
    """1 / (1 + C / (mean(m) + 0.0001))"""
    return 1 / (1 + cost / (mean_magnitude + COST_FLOOR))
