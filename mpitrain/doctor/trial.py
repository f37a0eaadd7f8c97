"""A convolution and a compiled step on this process's device, checked against NumPy.

On a GPU the first needs cuDNN and the second XLA's compiler, neither of which TensorFlow loads at its start.
As a program, prints its findings as JSON.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from mpitrain.device import gpu, runtime
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm

TOLERANCE = 1e-3
"""Of the largest difference, relative to the largest value."""


def reason_of(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _trials() -> dict[str, tuple[Callable[[], Any], np.ndarray]]:
    """By name, what TensorFlow is to compute, and the right result."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=shape).astype(np.float32) for shape in [(4, 12, 12, 32), (3, 3, 32, 32)])
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    y, rate = np.einsum("btfcij,ijcd->btfd", windows, kernel), 0.1

    def step() -> Any:
        weights = tf.Variable(kernel)

        @tf.function(jit_compile=True, autograph=False)
        def descend(images: Any) -> None:
            with tf.GradientTape() as tape:
                # The logarithm comes from CUDA's libdevice, which XLA often fails to find.
                loss = tf.reduce_sum(tf.math.log1p(tf.square(tf.nn.conv2d(images, weights, 1, "VALID") / 16)))
            weights.assign_sub(rate * tape.gradient(loss, weights))

        descend(tf.constant(x))
        return weights - kernel

    change = -rate * np.einsum("btfcij,btfd->ijcd", windows, 2 * y / (16**2 + y * y))
    return {"convolution": (lambda: tf.nn.conv2d(x, kernel, 1, "VALID"), y), "compiled step": (step, change)}


def try_device(comm: Comm, threads: int) -> dict[str, Any]:
    """Set TensorFlow up as training does. `failures` holds the cause for each trial that failed."""
    runtime.start_tensorflow(comm, threads, built_in=True)
    import tensorflow as tf

    own, failures = runtime.own_gpu(), {}
    for name, (compute, expected) in _trials().items():
        try:
            with activity.long_job():
                difference = np.abs(compute().numpy() - expected).max() / np.abs(expected).max()
            if not difference <= TOLERANCE:
                failures[name] = f"its result is off by {difference:.1e}"
        except Exception as error:  # Native libraries fail in many ways, and each of them is a finding.
            failures[name] = reason_of(error)
    device = "CPU"
    if own:
        index = tf.config.get_visible_devices("GPU")[0].name.rpartition(":")[2]
        device = f"{gpu.own_uuid(comm.local_rank) or 'GPU ' + index} ({own.name})"
    return {
        "device": device,
        "bfloat16": runtime.has_fast_bfloat16(),
        "failures": failures,
        "advice": own and gpu.cudnn_advice(own.capability),
    }


if __name__ == "__main__":
    print(json.dumps(try_device(Comm(), 1)))
