"""SGD and AdamW, elementwise. A rule first renews its moments, and then gives the direction of descent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import OptimConfig

ADAM_BETA2, ADAM_EPSILON = 0.999, 1e-8


class Terms(NamedTuple):
    gradient: Tensor
    """g, after clipping."""
    decay: Tensor
    """λx, the weight decay times the weights."""
    moments: Sequence[Tensor]
    corrections: Tensor
    """AdamW's bias corrections after t updates: 1 − β₁ᵗ and 1 − β₂ᵗ."""


def _sgd_moments(config: OptimConfig, terms: Terms) -> list[Tensor]:
    """v ← μv + g + λx"""
    return [config.momentum * terms.moments[0] + (terms.gradient + terms.decay)]


def _sgd_direction(config: OptimConfig, terms: Terms) -> Tensor:
    """v, or with Nesterov g + λx + μv"""
    return _sgd_moments(config, terms)[0] if config.nesterov else terms.moments[0]


def _adamw_moments(config: OptimConfig, terms: Terms) -> list[Tensor]:
    """m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)g²"""
    g, (first, second) = terms.gradient, terms.moments
    return [first + (1 - config.momentum) * (g - first), second + (1 - ADAM_BETA2) * (g * g - second)]


def _adamw_direction(config: OptimConfig, terms: Terms) -> Tensor:
    """m̂ / (√v̂ + ε) + λx, with m̂ and v̂ the bias-corrected moments"""
    (first, second), scales = terms.moments, 1 / terms.corrections
    return scales[0] * first / (tf.sqrt(scales[1] * second) + ADAM_EPSILON) + terms.decay


class Rule(NamedTuple):
    moment_names: tuple[str, ...]
    """As checkpoints store them."""
    moments: Callable[[OptimConfig, Terms], list[Tensor]]
    direction: Callable[[OptimConfig, Terms], Tensor]


RULES = {
    "sgd": Rule(("momentum",), _sgd_moments, _sgd_direction),
    "adamw": Rule(("momentum", "second_moment"), _adamw_moments, _adamw_direction),
}
