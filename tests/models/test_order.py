"""No product is free to move past a sum over ranks: ranks that chose differently would wait twice."""

import keras
import numpy as np
import tensorflow as tf

from mpitrain import BatchNorm
from mpitrain.models.batch_norm import Exchange
from mpitrain.models.training_layers import TrainingLayers
from tests.models.test_tuned import TextbookLayers, assert_same_gradients, differentiate, problem, tuned

OWN = "tests.models.test_order:recurrent"


class Positions(keras.layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(20, shape[-1]))

    def call(self, x):
        return x + tf.gather(self.table, tf.range(tf.shape(x)[1]))


def recurrent(bins):
    frames = [keras.layers.Conv1D(6, 3), BatchNorm(), keras.layers.Conv1D(6, 3), BatchNorm(), Positions()]
    return keras.Sequential([keras.Input((None, bins)), *frames, keras.layers.GRU(4)])


def ancestors(operation):
    found, waiting = set(), [operation]
    while waiting:
        fresh = {x.op for x in waiting.pop().inputs} - found
        found |= fresh
        waiting += fresh
    return found


def census(**model):
    """The sums, the convolutions that are computed, and those of them that are free."""
    network, weights, features, _ = problem(2, 16, **model)

    @tf.function(autograph=False)
    def step(weights):
        exchange = Exchange(lambda values: values)
        layers = TrainingLayers(weights, tf.float32, exchange, (), None, tf.constant(0))
        embeddings = network.apply(layers, tf.constant(features)) + exchange.token
        return tf.gradients(embeddings, list(weights.values()))

    graph = step.get_concrete_function(tf.nest.map_structure(tf.constant, weights)).graph
    needed = set().union(*(ancestors(x.op) for x in graph.outputs))
    products = {op: ancestors(op) for op in needed if op.type.startswith("Conv")}
    sums = {op: ancestors(op) for op in graph.get_operations() if op.type == "PyFunc"}
    free = {a.name for a in products for b in sums if a not in sums[b] and b not in products[a]}
    return len(sums), len(products), free


def test_resnets_convolutions_are_held_and_the_features_get_no_gradient():
    assert census(name="resnet34", width=2) == (2 * 36, 3 * 36 - 1, set())


def test_so_are_those_of_a_users_network():
    assert census(name=OWN) == (2 * 2, 3 * 2 - 1, set())


def test_a_users_gradient_is_right_through_a_loop_and_a_lookup():
    network, weights, features, upstream = problem(4, 12, name=OWN)
    expected, gradients = differentiate(
        lambda w: network.apply(TextbookLayers(w), features), weights, upstream
    )
    embeddings, found = tuned(network, weights, features, upstream, sum_over_ranks=lambda values: values)
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)
    assert len(gradients) == 12
    assert_same_gradients(found, gradients, 1e-3)
