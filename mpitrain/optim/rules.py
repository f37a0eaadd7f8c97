"""SGD and AdamW on a part of a flat vector.

Each element's update depends on that element alone, so it is the same bits however ranks divide the vector.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from mpitrain.config.schema import OptimConfig
from mpitrain.optim.parameters import STATISTICS_RATE, Chunk

MOMENTS = {"sgd": ("momentum",), "adamw": ("momentum", "second_moment")}
ADAM_BETA2, ADAM_EPSILON = 0.999, 1e-8


def frozen_groups(config: OptimConfig) -> frozenset[str]:
    return frozenset(group for group, scale in config.lr_scale if not scale)


def sgd(
    config: OptimConfig,
    x: np.ndarray,
    g: np.ndarray,
    moments: Sequence[np.ndarray],
    rate: float,
    decay: float,
    _: int,
) -> None:
    """g ← g + λx;  v ← μv + g;  x ← x − rate·v, or with Nesterov x − rate·(g + μv)"""
    (velocity,) = moments
    g = g + decay * x
    velocity *= config.momentum
    velocity += g
    x -= rate * (g + config.momentum * velocity if config.nesterov else velocity)


def adamw(
    config: OptimConfig,
    x: np.ndarray,
    g: np.ndarray,
    moments: Sequence[np.ndarray],
    rate: float,
    decay: float,
    t: int,
) -> None:
    """x ← x − rate·(m̂ / (√v̂ + ε) + λx), with m̂ and v̂ the bias-corrected moments after t updates"""
    first, second = moments
    first += (1 - config.momentum) * (g - first)
    second += (1 - ADAM_BETA2) * (g * g - second)
    spread = np.sqrt(second / (1 - ADAM_BETA2**t)) + ADAM_EPSILON
    x -= rate * (first / ((1 - config.momentum**t) * spread) + decay * x)


RULES = {"sgd": sgd, "adamw": adamw}


def squared_norms(
    config: OptimConfig, chunks: Iterable[Chunk], gradient: np.ndarray, offset: int = 0
) -> list[float]:
    """What each chunk adds to the squared gradient norm. A statistic adds 0, or NaN if it is not finite.

    `gradient` starts at element `offset` of the whole vector.
    """
    frozen, squares = frozen_groups(config), []
    with np.errstate(over="ignore", invalid="ignore"):
        for slot, start, stop in chunks:
            g = gradient[start - offset : stop - offset]
            if slot.group in frozen:
                squares.append(0.0)
            elif slot.kind == "trained":
                squares.append(float(np.square(g).sum()))
            else:
                squares.append(0.0 if np.isfinite(g).all() else math.nan)
    return squares


def clipping_factor(config: OptimConfig, norm: float) -> float:
    return config.clip / norm if config.clip and norm > config.clip else 1.0


def update(
    config: OptimConfig,
    chunks: Iterable[Chunk],
    values: np.ndarray,
    moments: Sequence[np.ndarray],
    gradient: np.ndarray,
    *,
    offset: int = 0,
    rate: float,
    factor: float,
    count: int,
) -> None:
    """Apply update number `count`, with the gradient times `factor`, and commit the batch's statistics."""
    for slot, start, stop in chunks:
        if not (scale := config.lr_scale.of(slot.group)):
            continue
        x, g = values[start:stop], gradient[start - offset : stop - offset]
        if slot.kind == "statistic":
            x += STATISTICS_RATE * (g - x)
            continue
        decay = config.weight_decay if slot.decays else 0.0
        own = [moment[start:stop] for moment in moments]
        RULES[config.name](config, x, factor * g, own, rate * scale, decay, count)
