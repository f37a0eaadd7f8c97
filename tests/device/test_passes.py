import numpy as np
import tensorflow as tf

from mpitrain.device.passes import compile_passes


def test_the_gradient_is_a_tapes_and_each_activation_is_handed_over_once():
    table = tf.Variable(np.random.default_rng(0).normal(size=(9, 4)).astype("f"), trainable=False)

    def function(x, rows):
        hidden = tf.tanh(tf.gather(table, rows) @ tf.reshape(2 * x, [4, 3]))
        views = tf.square(hidden[None])[0], tf.sin(tf.reshape(hidden, [3, 5])), tf.sin(hidden[::-1])
        return tf.pad(tf.concat([views[0], tf.transpose(views[1]), views[2]], 1), [[1, 0], [0, 0]])

    x, rows, dy = tf.linspace(-1.0, 1.0, 12), tf.constant([8, 0, 3, 3, 5]), tf.reshape(tf.range(54.0), [6, 9])
    programs = compile_passes(function, [tf.TensorSpec.from_tensor(each) for each in (x, rows)])
    y, *kept = programs.forward(x, rows)
    with tf.GradientTape() as tape:
        tape.watch(x)
        expected = function(x, rows)
    np.testing.assert_allclose(y, expected, atol=1e-6)
    np.testing.assert_allclose(programs.backward(dy, x, *kept), tape.gradient(expected, x, dy), rtol=1e-4)
    assert sorted(tuple(each.shape) for each in kept) == [(5, 3), (5, 3), (5, 4)], "hidden, its mirror, rows"
