"""Dividing rows by their labels."""

import numpy as np


def members(labels: np.ndarray, among: np.ndarray | None = None) -> list[np.ndarray]:
    """The rows of each label that has any, by ascending label. `among` chooses the rows and their order."""
    rows = np.arange(len(labels)) if among is None else among
    order = rows[np.argsort(labels[rows], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
