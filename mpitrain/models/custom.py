"""A user's Keras model as a network definition, and the batch norm that such a model can use."""

import importlib
import os
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.config.schema import ModelConfig
from mpitrain.errors import InputError
from mpitrain.models.layers import Layers
from mpitrain.models.training_layers import TrainingLayers
from mpitrain.optim.parameters import STATISTICS_RATE, Slot, Weights

TRIED_LENGTHS = (*range(1, 33), 48, 64, 100, 200)


@dataclass
class _Call:
    layers: Layers
    norms: int = 0


_current: ContextVar[_Call | None] = ContextVar("call", default=None)


def import_factory(key: str, name: str) -> Any:
    """What `package.module:factory`, the value of a config key, stands for."""
    module, _, factory = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{key}: cannot import {name}: {error}. "
            "Install the module, or put it in the current directory or on PYTHONPATH."
        ) from None


def _group(layer_path: str) -> str:
    return "segment" if any(part.startswith("segment") for part in layer_path.split("/")) else "frames"


class BatchNorm(keras.layers.Layer):
    """Batch norm over the last axis, with the statistics of all ranks. mpitrain keeps its weights."""

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Tensor) -> Tensor:
        call = _current.get()
        if call is None:
            return x  # Keras is finding the model's shapes.
        call.norms += 1
        name = f"{_group(self.name)}.norm{call.norms}"
        if x.shape.rank == 3:
            return tf.transpose(call.layers.norm(name, tf.transpose(x, [1, 0, 2]), affine=True), [1, 0, 2])
        return call.layers.norm(name, x, affine=True)


class _Scope(keras.StatelessScope):
    """Gives the model our weights. In training, each is held to the place where a layer reads it."""

    def __init__(self, values: list[tuple[Any, Tensor]], layers: Layers, slots: dict[int, Slot]) -> None:
        super().__init__(state_mapping=values)
        self._layers, self._slots = layers, slots

    def get_current_value(self, variable: Any) -> Any:
        value, layers, slot = super().get_current_value(variable), self._layers, self._slots.get(id(variable))
        if (
            isinstance(layers, TrainingLayers)
            and slot
            and slot.kind == "trained"
            and not layers.is_frozen(slot.name)
            # A loop's body is a graph of its own, which the token could not leave.
            and tf.compat.v1.get_default_graph() is getattr(layers.exchange.token, "graph", None)
        ):
            return layers.exchange.in_order(value)[0]
        return value


class KerasDefinition:
    """`package.module:factory`, where factory(bins) returns a model from [B, T, bins] to [B, dim]."""

    def __init__(self, name: str, bins: int) -> None:
        self._name, self._bins = name, bins
        self._model = self._build()
        self.context = self._shortest_input()
        self._slots = {
            id(variable): self._slot(number, variable)
            for number, variable in enumerate(self._model.variables)
            if keras.backend.is_float_dtype(variable.dtype)
        }

    def _build(self) -> Any:
        model = import_factory("model.name", self._name)(self._bins)
        if not isinstance(model, keras.layers.Layer):
            raise InputError(
                f"model.name: {self._name} returned a {type(model).__name__}. Return a Keras model."
            )
        return model

    def _shortest_input(self) -> int:
        """Longest first: for too few frames, oneDNN's convolution can return its input's shape."""
        problem, dims = "", dict[int, list[int]]()
        for frames in reversed(TRIED_LENGTHS):
            try:
                output = np.asarray(self._model(tf.zeros([2, frames, self._bins])))
            except (ValueError, tf.errors.OpError) as error:
                problem = problem or str(error).strip()
                continue
            if output.ndim == 2 and len(output) == 2 and np.isfinite(output).all():
                dims.setdefault(output.shape[1], []).append(frames)
            problem = (
                problem or f"it gave {list(output.shape)} for a batch of 2, or values that are not finite"
            )
        if dims:
            return min(next(iter(dims.values())))
        raise InputError(
            f"model.name: {self._name} must map [batch, frames, {self._bins}] to [batch, dim]: {problem}"
        )

    def ignored(self) -> list[str]:
        """Warnings of what `Model.fit` would apply, and our step does not."""
        with keras.StatelessScope(collect_losses=True) as scope:
            self._model(tf.zeros([2, self.context, self._bins]), training=True)
        variables = self._model.variables
        parts = {
            "weight regularisers are ignored. Use optim.weight_decay": any(v.regularizer for v in variables),
            "activity regularisers and add_loss terms are ignored. Remove them": scope.losses,
            "weight constraints are ignored. Apply them in the layer's `call`": any(
                v.constraint for v in variables
            ),
        }
        return [f"{self._name}: its {warning}." for warning, present in parts.items() if present]

    @staticmethod
    def _slot(number: int, variable: Any) -> Slot:
        # Numbered, because Keras's own names depend on what else the process has built.
        name = f"{_group(variable.path)}.{number}.{variable.name}"
        return Slot(name, tuple(variable.shape), "trained" if variable.trainable else "statistic")

    def initial_weights(self, seed: int) -> Weights:
        keras.utils.set_random_seed(seed % 2**32)
        model = self._build()
        model(tf.zeros([2, self.context, self._bins]))
        return {
            self._slots[id(ours)].name: np.asarray(fresh, np.float32)
            for ours, fresh in zip(self._model.variables, model.variables, strict=True)
            if id(ours) in self._slots
        }

    def __call__(self, layers: Layers, features: Tensor, config: ModelConfig) -> Tensor:
        values = []
        for number, variable in enumerate(self._model.variables):
            if id(variable) in self._slots:
                values.append((variable, layers.weight(self._slots[id(variable)])))
            elif isinstance(layers, TrainingLayers) and variable.name == "seed_generator_state":
                values.append((variable, tf.cast([tf.add(layers.key, number), 0], variable.dtype)))
        reset = _current.set(_Call(layers))
        try:
            with _Scope(values, layers, self._slots) as scope:
                embeddings = self._model(features, training=layers.training)
        finally:
            _current.reset(reset)
        if isinstance(layers, TrainingLayers):
            for variable, old in values:
                slot = self._slots.get(id(variable))
                if slot and slot.kind == "statistic":
                    # Keras has already taken its step. Undo ours, so that the update lands on its value.
                    layers.observed[slot.name] = (
                        old + (scope.get_current_value(variable) - old) / STATISTICS_RATE
                    )
        return tf.cast(embeddings, tf.float32)
