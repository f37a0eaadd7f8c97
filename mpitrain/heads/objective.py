"""The weighted sum of a config's losses, and its gradients for the heads and for every embedding."""

import importlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import BatchConfig, LossConfig
from mpitrain.data.plan import Plan
from mpitrain.heads.head import Block, Head
from mpitrain.heads.piggyback import BaseVectors, Piggyback
from mpitrain.optim.flat import FlatLayout

LOSS_NAMES = ["loss", *(f"loss_{name}" for name in sorted(LossConfig.model_fields))]
"""Every line of metrics has all of these, with None for a head that is not in use."""


def make_heads(
    config: LossConfig,
    dim: int,
    classes: Sequence[str],
    frozen: Collection[str] = (),
    base: BaseVectors | None = None,
    batch: BatchConfig | None = None,
) -> list[Head]:
    """Those with a weight. They are sorted by name, which fixes the layout of stored parameter vectors."""
    heads: list[Head] = []
    for name in sorted(LossConfig.model_fields):
        settings = getattr(config, name)
        fields = name, settings, dim, classes, name in frozen
        if name == "dplda" and base:
            heads.append(Piggyback(*fields, base))
        elif name == "own" and settings.weight:
            from mpitrain.heads.own import Own  # It imports Keras, which takes seconds.

            heads.append(Own(*fields, batch or BatchConfig()))
        elif settings.weight:
            heads.append(importlib.import_module(f"mpitrain.heads.{name}").HEAD(*fields))
    return heads


class LossGradients(NamedTuple):
    losses: Tensor
    """In the order of `Objective.names`."""
    embeddings: Tensor
    heads: Tensor


class Objective:
    def __init__(self, heads: Sequence[Head], kernels: str = "cpu") -> None:
        self.heads = heads
        self.layout = FlatLayout(slot for head in heads for slot in head.slots())
        self.names = ["loss", *(f"loss_{head.name}" for head in heads)]
        compiled = kernels == "xla" and all(head.compiles for head in heads)
        self.program = tf.function(self._trace, autograph=False, jit_compile=compiled)

    def gradients(
        self, vector: Tensor, embeddings: Tensor, plan: Plan, rows: range, margin: float
    ) -> LossGradients:
        """The share of `rows` in the loss, given the heads' vector and the embeddings of the whole batch."""
        inputs = {name: x for head in self.heads for name, x in head.inputs(plan, rows).items()}
        return self.program(tf.convert_to_tensor(vector), Block.of(embeddings, plan, rows, margin, inputs))

    def _trace(self, vector: Tensor, block: Block) -> LossGradients:
        weights, share = self.layout.split(vector), block.rows.shape[0] / block.labels.shape[0]
        trained = {slot.name: weights[slot.name] for slot in self.layout.slots if slot.kind == "trained"}
        with tf.GradientTape() as tape:
            tape.watch([trained, block.embeddings])
            losses = [head.loss(weights, block) for head in self.heads]
            total = sum(
                head.config.weight * loss.value for head, loss in zip(self.heads, losses, strict=True)
            )
            total += share * sum(loss.penalty for loss in losses)
        dtrained, dembeddings = tape.gradient(total, [trained, block.embeddings])
        observed = {name: share * x for loss in losses for name, x in loss.statistics.items()}
        values = tf.stack([total, *(loss.value for loss in losses)])
        return LossGradients(values, tf.convert_to_tensor(dembeddings), self.layout.join(dtrained | observed))
