"""Moving arrays between the host and the device. On a CPU they share their memory, and nothing is copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.device.memory import shared_room
from mpitrain.job.comm import Comm
from mpitrain.job.timers import Timers

ALIGNMENT = 64
"""TensorFlow's kernels need an address that is a multiple of this."""
SHARED_SHARE = 0.1
"""Shared memory is granted when it is first written, so MPI and other jobs must not be able to use it up."""


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def host_buffer(size: int) -> np.ndarray:
    """Float32 zeros that `to_device` can share."""
    return _aligned(np.zeros(size + ALIGNMENT // 4, np.float32), size)


def shared_buffer(comm: Comm, size: int) -> np.ndarray | None:
    """One `host_buffer` for all ranks, if they are on one machine that has ample room for it. Collective."""
    if comm.size == 1 or comm.spans_hosts or 4 * size > SHARED_SHARE * shared_room(comm):
        return None
    return _aligned(comm.shared_array((size + ALIGNMENT // 4,), np.float32), size)


def _aligned(spare: np.ndarray, size: int) -> np.ndarray:
    return spare[-spare.ctypes.data % ALIGNMENT // 4 :][:size]


def to_device(array: np.ndarray) -> Tensor:
    """The array must not change while the tensor is in use."""
    if on_gpu() or array.ctypes.data % ALIGNMENT or not (array.size and array.flags.carray):
        return tf.identity(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def to_host(tensor: Tensor | tf.Variable) -> np.ndarray:
    """Read-only."""
    tensor = tf.convert_to_tensor(tensor)
    array = tensor.numpy() if on_gpu() else np.asarray(memoryview(tensor))
    array.flags.writeable = False
    return array


@contextmanager
def timed(timers: Timers, stage: str) -> Iterator[None]:
    """A GPU runs asynchronously, so wait for it before the stage's clock stops."""
    with timers(stage):
        yield
        if on_gpu():
            tf.test.experimental.sync_devices()


class DeviceComm:
    """`Comm`'s calls for tensors. They go through the host, and with one rank they stay where they are."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's. Elsewhere `tensor` gives only the type and the shape."""
        if self._comm.size == 1:
            return tensor
        self._comm.broadcast(array := np.array(to_host(tensor)))
        return to_device(array)

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return rows if self._comm.size == 1 else to_device(self._comm.gather_rows(to_host(rows), counts))

    def allgather_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return rows if self._comm.size == 1 else to_device(self._comm.allgather_rows(to_host(rows), counts))

    def scatter_rows(self, whole: Tensor, counts: Sequence[int]) -> Tensor:
        return whole if self._comm.size == 1 else to_device(self._comm.scatter_rows(to_host(whole), counts))
