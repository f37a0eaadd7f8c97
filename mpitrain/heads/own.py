"""A user's loss: `factory(dim, classes)` returns a function, or a Keras layer, of embeddings and labels.

It gives one number for the global batch, which cannot be cut into rows. So every block computes all of it,
and takes its share.
"""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import BatchConfig
from mpitrain.errors import InputError
from mpitrain.heads.head import Block, Loss, Pretrained, TrainingOnlyHead, take_matching
from mpitrain.models.custom import import_factory
from mpitrain.optim.parameters import Slot, Weights


def _variables(function: Any) -> list[Any]:
    return function.variables if isinstance(function, keras.layers.Layer) else []


@dataclass
class Own(TrainingOnlyHead):
    batch: BatchConfig
    compiles = False  # XLA refuses common operations, such as tf.unique.

    def _error(self, problem: str) -> InputError:
        return InputError(f"loss.own.name: {self.config.name} {problem}")

    @contextmanager
    def _users_code(self, advice: str) -> Iterator[None]:
        """Report an exception at the last line of the user's module that it passed through."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            module = self.config.name.partition(":")[0]
            places = [
                f" at {Path(frame.f_code.co_filename).name}:{line}"
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_globals.get("__name__") == module
            ]
            raise self._error(
                f"raised {type(error).__name__}{''.join(places[-1:])}: {error}\n{advice}"
            ) from None

    def _example(self) -> tuple[Tensor, Tensor]:
        """Random embeddings, with labels as a batch has them."""
        size, each = self.batch.size, self.batch.per_speaker or 2
        embeddings = np.random.default_rng(0).normal(size=(size, self.dim))
        labels = np.arange(size) // each % len(self.classes)
        return tf.constant(embeddings, tf.float32), tf.constant(labels, tf.int32)

    def _call(self, function: Any, embeddings: Tensor, labels: Tensor) -> Tensor:
        with self._users_code(
            "The loss is called with embeddings and labels, and traced as a TensorFlow graph."
        ):
            value = function(embeddings, labels)
        if not (tf.is_tensor(value) and value.dtype.is_floating and value.shape.rank == 0):
            found = (
                f"{value.dtype.name} of shape {value.shape}" if tf.is_tensor(value) else type(value).__name__
            )
            raise self._error(
                f"gave a loss of type {found}. Return one floating-point tensor for the batch, "
                "such as a tf.reduce_mean."
            )
        return tf.cast(value, tf.float32)

    def _call_with(self, function: Any, values: list[Tensor], embeddings: Tensor, labels: Tensor) -> Tensor:
        with keras.StatelessScope(state_mapping=list(zip(_variables(function), values, strict=True))):
            return self._call(function, embeddings, tf.cast(labels, tf.int32))

    def _build(self) -> Any:
        with self._users_code("The factory is called with the embedding's size and the number of classes."):
            function = import_factory("loss.own.name", self.config.name)(self.dim, len(self.classes))
        if not callable(function):
            raise self._error(
                f"returned a value of type {type(function).__name__}. "
                "Return a function, or a Keras layer, of embeddings and labels."
            )
        self._call(function, *self._example())  # A layer creates its weights in its first call.
        return function

    @cached_property
    def _function(self) -> Any:
        """Built on first use, so that checking a stored run imports nothing."""
        function = self._build()
        self._try_out(function)
        return function

    def _try_out(self, function: Any) -> None:
        """Trace and differentiate the loss as a step will, to find its mistakes before training."""
        if any(not variable.trainable for variable in _variables(function)):
            raise self._error("has state, such as dropout or batch norm. Give it trainable weights only.")
        values = [tf.constant(variable.numpy()) for variable in _variables(function)]

        @tf.function(autograph=False)
        def differentiate(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(embeddings)
                value = self._call_with(function, values, embeddings, labels)
            if tape.watched_variables():
                raise self._error(
                    "has variables that would not be trained. Make them a Keras layer's weights."
                )
            if (gradient := tape.gradient(value, embeddings)) is None:
                raise self._error("has no gradient for the embeddings. Use TensorFlow's operations on them.")
            return value, tf.convert_to_tensor(gradient)

        with self._users_code("It was tried on random embeddings."):
            results = differentiate(*self._example())
        if not all(np.isfinite(x).all() for x in results):
            raise self._error(
                "gives a loss or a gradient that is not finite on random embeddings. "
                "Look for a division by zero, or the root or logarithm of zero."
            )

    def slots(self) -> list[Slot]:
        return [
            Slot(f"own.{number}", tuple(variable.shape))
            for number, variable in enumerate(_variables(self._function))
        ]

    def starting_values(self, seed: int, init: Pretrained | None) -> Weights:
        keras.utils.set_random_seed(seed % 2**32)
        values = zip(self.slots(), _variables(self._build()), strict=True)
        fresh = {slot.name: np.asarray(variable, np.float32) for slot, variable in values}
        return fresh | (take_matching(init, fresh) if init and init.loss.own.name == self.config.name else {})

    def loss(self, weights: Mapping[str, Tensor], block: Block) -> Loss:
        share = block.rows.shape[0] / block.labels.shape[0]
        values = [weights[slot.name] for slot in self.slots()]
        return Loss(share * self._call_with(self._function, values, block.embeddings, block.labels))
