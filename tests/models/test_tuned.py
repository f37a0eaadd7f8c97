"""The tuned training pass against textbook versions, differentiated by TensorFlow in one graph."""

import numpy as np
import pytest
import tensorflow as tf

from mpitrain.config.schema import ModelConfig
from mpitrain.models import kernels
from mpitrain.models.batch_norm import Exchange
from mpitrain.models.convolution import Geometry, convolve
from mpitrain.models.cpu import convolution
from mpitrain.models.forward import TrainingPass
from mpitrain.models.network import Network
from mpitrain.models.training_layers import TrainingLayers
from tests.models.plain import PlainLayers

BINS = 16


def standardise(x):
    mean, variance = tf.nn.moments(x, list(range(x.shape.rank - 1)))
    return (x - mean) / tf.sqrt(variance + 1e-5)


def textbook_xvector(w, x):
    for number, dilation in enumerate([1, 2, 3, 1, 1], 1):
        kernel = w[f"frames.{number}.kernel"]
        frames = x.shape[1] - dilation * (len(kernel) - 1)
        x = sum(x[:, k * dilation :][:, :frames] @ kernel[k] for k in range(len(kernel)))
        x = standardise(tf.nn.relu(x + w[f"frames.{number}.bias"]))
    mean, variance = tf.nn.moments(x, 1)
    x = tf.concat([mean, tf.sqrt(variance + 1e-5)], 1) @ w["segment.1.kernel"] + w["segment.1.bias"]
    return standardise(tf.nn.relu(x)) @ w["segment.2.kernel"] + w["segment.2.bias"]


class TextbookLayers(PlainLayers):
    def norm(self, name, x, *, affine, rectified_with=None, residual=None, relu=False):
        x = standardise(x if rectified_with is None else tf.nn.relu(x + rectified_with))
        if affine:
            x = x * self.weights[f"{name}.scale"] + self.weights[f"{name}.shift"]
        x = x if residual is None else x + residual
        return tf.nn.relu(x) if relu else x

    def attentive_statistics(self, name, x):
        w = {key.removeprefix(f"{name}."): value for key, value in self.weights.items()}
        mean, variance = tf.nn.moments(x, 0)
        context = tf.tile(tf.concat([mean, tf.sqrt(variance + 1e-5)], 1)[None], [len(x), 1, 1])
        kernel = tf.concat([w["local.kernel"][0], w["context.kernel"][0]], 0)
        hidden = tf.tanh(tf.concat([x, context], 2) @ kernel + w["local.bias"])
        attention = tf.nn.softmax(hidden @ w["logits.kernel"][0] + w["logits.bias"], axis=0)
        mean = tf.reduce_sum(attention * x, 0)
        return tf.concat([mean, tf.sqrt(tf.reduce_sum(attention * (x - mean) ** 2, 0) + 1e-5)], 1)


def problem(rows, frames, **model):
    network = Network(ModelConfig(**model), BINS)
    random = np.random.default_rng(0)
    weights = network.initial_weights(1)
    for name in weights:
        if name.endswith((".scale", ".shift")):
            weights[name] += random.normal(0, 0.1, weights[name].shape).astype("f")
    features = random.normal(size=(rows, frames, BINS)) * random.uniform(0.5, 2, (rows, 1, BINS))
    return network, weights, features.astype("f"), random.normal(size=(rows, network.dim)).astype("f")


def tuned(network, weights, features, upstream, row_weights=None, **options):
    training = TrainingPass(network, lambda payload: payload[0], **options)
    vector = tf.constant(network.layout.pack(weights))
    embeddings, backward = training.forward(vector, (features,), row_weights)
    return embeddings.numpy(), network.layout.unpack(backward(tf.constant(upstream)).numpy())


def differentiate(function, weights, upstream):
    weights = {name: tf.constant(x) for name, x in weights.items()}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        embeddings = function(weights)
    gradients = tape.gradient(embeddings, weights, tf.constant(upstream, embeddings.dtype))
    return embeddings.numpy(), {
        name: tf.convert_to_tensor(g).numpy() for name, g in gradients.items() if g is not None
    }


def error(found, expected):
    return np.linalg.norm(np.asarray(found, "d") - expected) / np.linalg.norm(expected)


def assert_same_gradients(found, expected, tolerance):
    """Each array against its own size, but no less than a hundredth of the largest: some are zero."""
    floor = 0.01 * max(map(np.linalg.norm, expected.values()))
    for name, gradient in expected.items():
        assert np.linalg.norm(found[name] - gradient) < tolerance * max(np.linalg.norm(gradient), floor), name


@pytest.mark.parametrize(
    ("precision", "forward", "backward"), [("float32", 2e-5, 5e-3), ("bfloat16", 0.04, 0.3)]
)
def test_xvector_equals_the_textbook_version(precision, forward, backward):
    """Wide and long enough for the compiled kernels and Winograd's transform. Rounding flips a few ReLUs,
    which is most of a gradient's error."""
    network, weights, features, upstream = problem(16, 85, width=128)
    assert kernels.WORTH_COMPILING < 16 * (85 - 14) * 128
    exact = {name: x.astype("d") for name, x in weights.items()}
    expected, gradients = differentiate(lambda w: textbook_xvector(w, features.astype("d")), exact, upstream)
    embeddings, found = tuned(network, weights, features, upstream, precision=precision)
    assert error(embeddings, expected) < forward
    assert len(gradients) == 14
    assert_same_gradients(found, gradients, backward)


@pytest.mark.parametrize(
    ("model", "frames"),
    [
        ({"name": "ecapa", "width": 64}, 90),
        ({"name": "resnet34", "width": 4}, 37),
        ({"name": "campplus", "width": 4}, 67),
        ({"name": "resnet50", "width": 2}, 21),
        ({"name": "simam_resnet34", "width": 4}, 21),
        ({"name": "eres2netv2", "width": 4}, 21),
        ({"name": "redimnet2_b0", "stage_outputs": "dual"}, 23),
    ],
)
def test_other_networks_equal_their_textbook_layers(shallow, model, frames):
    network, weights, features, upstream = problem(8, frames, **model)
    expected, gradients = differentiate(
        lambda w: network.apply(TextbookLayers(w), features), weights, upstream
    )
    embeddings, found = tuned(network, weights, features, upstream, sum_over_ranks=lambda values: values)
    assert error(embeddings, expected) < 1e-4
    assert set(gradients) == {slot.name for slot in network.layout.slots if slot.kind == "trained"}
    assert_same_gradients(found, gradients, 0.01)


@pytest.mark.parametrize(
    "model", [{"width": 16}, {"name": "resnet34", "width": 2}, {"name": "campplus", "width": 4}]
)
def test_frozen_statistics_give_the_gradient_of_inference(shallow, model):
    network, weights, features, upstream = problem(3, 24, **model)
    random = np.random.default_rng(1)
    running = [slot.name for slot in network.layout.slots if slot.kind == "statistic"]
    weights |= {
        name: weights[name] + random.uniform(0, 0.2, len(weights[name])).astype("f") for name in running
    }
    expected, gradients = differentiate(lambda w: network.apply(PlainLayers(w), features), weights, upstream)
    embeddings, found = tuned(network, weights, features, upstream, frozen={"statistics"})
    assert error(embeddings, expected) < 1e-5
    assert_same_gradients(found, {name: x for name, x in gradients.items() if name not in running}, 1e-3)


def by_definition(x, kernel, geometry):
    """A sum over the taps, each a product with a shifted and thinned copy of the input."""
    (time_stride, frequency_stride), dilation, padding = geometry
    if x.shape.rank == 3:
        x = tf.transpose(tf.pad(x, [[padding] * 2, [0, 0], [0, 0]]), [1, 0, 2])[:, :, None]
        y = by_definition(x, kernel[:, None], Geometry((time_stride, 1), dilation))
        return tf.transpose(y[:, :, 0], [1, 0, 2])
    x = tf.pad(x, [[0, 0], [padding] * 2, [padding] * 2, [0, 0]])
    frames, bins = (x.shape[axis + 1] - dilation * (kernel.shape[axis] - 1) for axis in (0, 1))
    return sum(
        x[:, i * dilation :, j * dilation :][:, :frames:time_stride, :bins:frequency_stride] @ kernel[i, j]
        for i, j in np.ndindex(*kernel.shape[:2])
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 1e-5), (tf.bfloat16, 0.01)])
@pytest.mark.parametrize(
    ("shape", "taps", "geometry"),
    [
        ((23, 17, 128), (3,), Geometry(dilation=3)),
        ((23, 17, 128), (3,), Geometry(dilation=2, padding=2)),
        ((23, 3, 8), (5,), Geometry(dilation=2, padding=4)),
        ((23, 17, 8), (5,), Geometry(dilation=2, padding=4)),
        ((23, 17, 144), (5,), Geometry(dilation=2, padding=4)),
        ((23, 17, 136), (2,), Geometry(dilation=3)),
        ((23, 3, 8), (5,), Geometry((2, 1), padding=2)),
        ((23, 17, 8), (5,), Geometry((2, 1), padding=2)),
        ((5, 9, 7, 64), (3, 3), Geometry(padding=1)),
        ((2, 9, 7, 8), (3, 3), Geometry((1, 2), padding=1)),
        ((2, 9, 6, 8), (3, 3), Geometry((1, 2), padding=1)),
        ((2, 9, 6, 8), (1, 1), Geometry((1, 2))),
        ((5, 9, 7, 128), (3, 3), Geometry(padding=1)),
    ],
)
def test_convolutions_equal_their_definition(shape, taps, geometry, dtype, tolerance):
    random = np.random.default_rng(0)
    inputs = {"x": random.normal(size=shape), "kernel": random.normal(size=(*taps, shape[-1], 136))}
    inputs = {name: x.astype("f") for name, x in inputs.items()}
    x, kernel = map(tf.constant, inputs.values())

    def plain(w):
        return by_definition(w["x"], w["kernel"], geometry)

    def ours(w):
        return tf.cast(convolution.for_training(tf.cast(w["x"], dtype), w["kernel"], geometry), tf.float32)

    upstream = random.normal(size=by_definition(x, kernel, geometry).shape)
    (expected, gradients), (output, found) = (differentiate(f, inputs, upstream) for f in (plain, ours))
    assert error(output, expected) < tolerance
    assert_same_gradients(found, gradients, tolerance)
    assert error(convolve(x, kernel, geometry), expected) < 1e-5


def test_a_row_of_weight_two_counts_as_two_rows():
    network, weights, features, upstream = problem(6, 30, width=16)
    twice = [0, 1, 2, 3, 4, 5, 0]
    expected, gradients = tuned(network, weights, features[twice], upstream[twice])
    row_weights = np.array([2, 1, 1, 1, 1, 1], "f")
    embeddings, found = tuned(network, weights, features, upstream * row_weights[:, None], row_weights)
    assert error(embeddings, expected[:6]) < 1e-4
    assert_same_gradients(found, gradients, 1e-3)


@pytest.mark.parametrize("model", [{"width": 16}, {"name": "redimnet2_b0"}])
def test_observed_statistics_make_inference_agree_with_training(shallow, model):
    network, weights, features, upstream = problem(6, 30, **model)
    embeddings, found = tuned(network, weights, features, upstream)
    weights |= {slot.name: found[slot.name] for slot in network.layout.slots if slot.kind == "statistic"}
    assert error(network.embed(weights, features), embeddings) < 1e-4


@pytest.mark.parametrize("level", [0.0, -15.9])
@pytest.mark.parametrize("pooling", ["statistics", "attentive"])
def test_constant_features_give_a_finite_gradient(level, pooling):
    network, weights, features, upstream = problem(4, 20, width=8, pooling=pooling)
    embeddings, found = tuned(network, weights, np.full_like(features, level), upstream)
    assert np.isfinite(embeddings).all()
    assert np.isfinite(np.square(network.layout.pack(found)).sum())


@pytest.mark.parametrize("shape", [(6, 4), (5, 6, 4), (6, 5, 3, 4)])
def test_batch_norm_takes_every_step_at_every_rank(shape):
    random = np.random.default_rng(0)
    x, residual, bias = (tf.constant(random.normal(size=s), "float32") for s in (shape, shape, [4]))
    layers = TrainingLayers({}, tf.float32, Exchange(None), (), None, tf.constant(0))
    found = layers.norm("segment.norm", x, affine=False, rectified_with=bias, residual=residual, relu=True)
    np.testing.assert_allclose(found, tf.nn.relu(standardise(tf.nn.relu(x + bias)) + residual), atol=1e-5)
