"""The training pass of a network, cut at the embeddings: forward now, backward when their gradient comes."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.models.batch_norm import Exchange, SumOverRanks
from mpitrain.models.network import Network
from mpitrain.models.training_layers import TrainingLayers

Payload = tuple[np.ndarray, ...]
Backward = Callable[[np.ndarray, float], np.ndarray]
"""Takes the embeddings' gradient and these rows' share of the batch. Returns a vector in the network's
layout: the gradient, and that share of the observed statistics."""


def _as_array(gradient: Tensor | tf.IndexedSlices) -> np.ndarray:
    # A memoryview reads a tensor in place, where .numpy() would copy it first.
    return np.asarray(memoryview(tf.convert_to_tensor(gradient)))


class TrainingPass:
    def __init__(
        self,
        network: Network,
        features: Callable[[Any], Tensor],
        precision: str = "float32",
        frozen: Collection[str] = (),
        sum_over_ranks: SumOverRanks | None = None,
    ) -> None:
        """`features` turns a payload into [rows, frames, bins] inside the compiled function."""
        self.network, self._features, self._frozen, self._sum = network, features, frozen, sum_over_ranks
        self._dtype = tf.as_dtype(precision)
        self._moving = [
            slot.name for slot in network.layout.slots if slot.kind == "trained" and slot.group not in frozen
        ]
        self._weights: dict[str, Tensor] = {}
        # Kernels need static shapes, so each crop length is traced once.
        self._forward = tf.function(self._trace, autograph=False)

    def use(self, vector: np.ndarray) -> None:
        """Copy the weights to the device, for the passes that follow."""
        self._weights = {name: tf.constant(x) for name, x in self.network.layout.unpack(vector).items()}

    def _trace(
        self, weights: dict[str, Tensor], payload: Any, row_weights: Tensor | None, key: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        weights = {name: x if name in self._moving else tf.stop_gradient(x) for name, x in weights.items()}
        if row_weights is not None:
            row_weights = tf.stop_gradient(row_weights)
        exchange = Exchange(self._sum)
        layers = TrainingLayers(weights, self._dtype, exchange, self._frozen, row_weights, key)
        embeddings = self.network.apply(layers, tf.stop_gradient(self._features(payload)))
        # The token is zero. Adding it makes the backward pass go through every exchange, in order.
        return embeddings + exchange.token, tf.nest.map_structure(tf.stop_gradient, layers.observed)

    def forward(
        self, payload: Payload, row_weights: np.ndarray | None = None, key: int = 0
    ) -> tuple[np.ndarray, Backward]:
        """The embeddings, and a function that holds the activations until it is called or dropped."""
        moving = {name: self._weights[name] for name in self._moving}
        inputs = tf.nest.map_structure(
            lambda x: x if x is None else tf.constant(x), (tuple(payload), row_weights, np.int64(key))
        )
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(moving)
            embeddings, observed = self._forward(self._weights, *inputs)

        def backward(dembeddings: np.ndarray, share: float) -> np.ndarray:
            gradients = tape.gradient(embeddings, moving, tf.constant(dembeddings)) if moving else {}
            arrays = {name: _as_array(x) for name, x in gradients.items() if x is not None}
            statistics = {name: x.numpy() * np.float32(share) for name, x in observed.items()}
            return self.network.layout.pack(arrays | statistics)

        return embeddings.numpy(), backward
