"""One error for a device that runs out of memory, in whichever way TensorFlow reports it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from mpitrain.device import runtime
from mpitrain.device.memory import format_size
from mpitrain.errors import Failure

NO_MEMORY = re.compile(
    r"OOM when allocating|out.of.memory|Failed to allocate request|_ALLOC(ATION)?_FAILED"
    r"|Dst tensor is not initialized",
    re.IGNORECASE,
)
"""The error's class does not tell. A failed upload is an InternalError, cuDNN's tuning raises an
UnknownError, and a full disk a ResourceExhaustedError."""


@contextmanager
def explaining_exhaustion(work: str, advice: str) -> Iterator[None]:
    """`work` says what the block computes, with its sizes, and `advice` how to make it fit."""
    try:
        yield
    except tf.errors.OpError as error:
        if not NO_MEMORY.search(error.message):
            raise
        place = ""
        if own := runtime.own_gpu():
            peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
            place = f" on {own.name}, of which this process held up to {format_size(peak)},"
            advice += "\n`nvidia-smi` shows whether other ranks or programs use the same GPU."
        raise Failure(f"out of memory{place} while {work}.\n{advice}") from None
