"""The loss of a global batch, and its gradients for the heads and for every embedding.

The loss is a sum over rows, each with its class loss and its pairs with all other rows. So any block of
rows can be computed alone, and the blocks add up to the whole.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import LossConfig
from mpitrain.data.plan import Plan
from mpitrain.heads import dplda, multiclass
from mpitrain.optim.parameters import Layout, Slot, Weights
from mpitrain.scoring.dplda import BaseScorer


@dataclass(frozen=True)
class BaseSystem:
    """What piggyback training adds to: a fixed scorer, and its vector for each utterance of a corpus."""

    scorer: BaseScorer
    vectors: np.ndarray

    def scores(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self.scorer.block(self.vectors[left], self.vectors[right]).astype(np.float32)


class Slopes(NamedTuple):
    losses: np.ndarray
    """Total, DPLDA and multiclass."""
    embeddings: np.ndarray
    heads: np.ndarray


def head_slots(config: LossConfig, dim: int, head_dim: int, classes: int, piggyback: bool) -> list[Slot]:
    slots = dplda.slots(dim, head_dim, piggyback) if config.dplda.weight else []
    return slots + (multiclass.slots(config.multiclass, dim, classes) if config.multiclass.weight else [])


class Objective:
    def __init__(
        self,
        config: LossConfig,
        layout: Layout,
        frozen: Collection[str] = (),
        start: Weights | None = None,
        base: BaseSystem | None = None,
    ) -> None:
        """`start` holds the arrays that loss.dplda.regularisation pulls towards, by their own names."""
        self.config, self.layout, self._frozen = config, layout, frozen
        self._start, self._base = start or {}, base
        self._compiled = tf.function(self._trace, autograph=False, reduce_retracing=True)

    def slopes(
        self, heads: np.ndarray, embeddings: np.ndarray, plan: Plan, rows: range, margin: float
    ) -> Slopes:
        """The share of `rows` in the loss, given the embeddings of the whole batch."""
        batch = {
            "rows": np.arange(rows.start, rows.stop),
            "labels": plan.labels,
            "originals": plan.originals,
            "weights": plan.weights,
            "margin": np.float32(margin),
            "prices": np.array(
                dplda.pair_prices(plan.labels, plan.originals, self.config.dplda.p_target), "f"
            ),
        }
        if plan.pair_weights is not None:
            batch["pair_weights"] = plan.pair_weights[rows.start : rows.stop]
        if self._base:
            batch["base"] = self._base.scores(plan.utterances[rows.start : rows.stop], plan.utterances)
        inputs = tf.nest.map_structure(tf.constant, (self.layout.unpack(heads), embeddings, batch))
        losses, dembeddings, dheads = self._compiled(*inputs)
        return Slopes(losses.numpy(), dembeddings.numpy(), self.layout.pack(dheads))

    def _trace(
        self, weights: dict[str, Tensor], embeddings: Tensor, batch: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        trained = {slot.name: weights[slot.name] for slot in self.layout.slots if slot.kind == "trained"}
        share = tf.cast(tf.size(batch["rows"]) / tf.size(batch["labels"]), tf.float32)
        pairs = classes = penalty = tf.zeros([])
        observed = {}
        with tf.GradientTape() as tape:
            tape.watch([trained, embeddings])
            if self.config.dplda.weight:
                mean, variance = self._moments(weights, embeddings, batch["weights"])
                observed = {"dplda.norm.mean": share * mean, "dplda.norm.variance": share * variance}
                pairs = self._pair_loss(weights, dplda.project(weights, embeddings, mean, variance), batch)
                for name, start in self._start.items():
                    penalty += self.config.dplda.regularisation * tf.reduce_sum(
                        tf.square(weights[name] - start)
                    )
            if self.config.multiclass.weight:
                classes = self._class_loss(weights, embeddings, batch)
            total = (
                self.config.dplda.weight * pairs + self.config.multiclass.weight * classes + share * penalty
            )
        dtrained, dembeddings = tape.gradient(total, [trained, embeddings])
        return tf.stack([total, pairs, classes]), tf.convert_to_tensor(dembeddings), dtrained | observed

    def _moments(self, weights: dict[str, Tensor], embeddings: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        if "dplda" in self._frozen:
            return weights["dplda.norm.mean"], weights["dplda.norm.variance"]
        w = w[:, None] / tf.reduce_sum(w)
        mean = tf.reduce_sum(w * embeddings, 0)
        return mean, tf.reduce_sum(w * tf.square(embeddings - mean), 0)

    def _pair_loss(self, weights: dict[str, Tensor], x: Tensor, batch: dict[str, Tensor]) -> Tensor:
        def mine(key: str) -> Tensor:
            return tf.gather(batch[key], batch["rows"])[:, None]

        scores = dplda.pair_scores(weights, tf.gather(x, batch["rows"]), x)
        if self._base:
            scores = weights["dplda.alpha"] * scores + weights["dplda.beta"] * batch["base"]
        is_target = mine("labels") == batch["labels"]
        losses = dplda.pair_losses(scores, is_target, batch["prices"], self.config.dplda.p_target)
        fair = mine("originals") != batch["originals"]
        return tf.reduce_sum(tf.where(fair, batch.get("pair_weights", 1.0) * losses, 0.0))

    def _class_loss(self, weights: dict[str, Tensor], embeddings: Tensor, batch: dict[str, Tensor]) -> Tensor:
        config, rows = self.config.multiclass, batch["rows"]
        scores = multiclass.logits(config, weights, tf.gather(embeddings, rows))
        losses = multiclass.losses(config, scores, tf.gather(batch["labels"], rows), batch["margin"])
        return tf.reduce_sum(tf.gather(batch["weights"], rows) * losses) / batch["labels"].shape[0]
