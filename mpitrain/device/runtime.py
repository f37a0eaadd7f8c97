"""Start TensorFlow quietly, with this rank's share of the machine."""

import gc
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mpitrain.device import gpu, processor
from mpitrain.device.threads import default_threads
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.job.ending import ending

log = logging.getLogger(__name__)
XLA_FLAGS = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters --xla_cpu_prefer_vector_width=512 "
    "--xla_cpu_parallel_codegen_split_count=1"
)
"""On a CPU, XLA's older code generator compiles faster, and its kernels run no slower. Most programs are
one small kernel, so dividing them for parallel compiling only costs time."""


@contextmanager
def _quiet_stderr() -> Iterator[None]:
    """Hold back what native code writes to standard error, unless the block fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)


def _import_tensorflow() -> Any:
    """Without Keras, which TensorFlow loads only if it can. That saves 2 s and 130 MiB per rank, and Keras
    can still be imported later."""
    eager = "keras.src.optimizers"
    sys.modules[eager] = None  # type: ignore[assignment]
    gc.disable()  # Its objects live until the exit, so scanning them for garbage is wasted, now and later.
    try:
        return importlib.import_module("tensorflow")
    finally:
        gc.freeze()
        gc.enable()
        del sys.modules[eager]


def _configure_gpu(tf: Any, local_rank: int) -> None:
    """Several are still visible if NVML is missing, or if the MPI library started CUDA first."""
    if devices := tf.config.list_physical_devices("GPU"):
        device = devices[local_rank % len(devices)]
        tf.config.set_visible_devices(device, "GPU")
        tf.config.experimental.set_memory_growth(device, True)
        # From Ampere on, float32 products would keep 10 bits. bfloat16 is the way to ask for speed.
        tf.config.experimental.enable_tensor_float_32_execution(False)


def start_tensorflow(comm: Comm, threads: int | None = None, built_in: bool = False) -> int:
    """Import and set up TensorFlow, unless the calling program already uses it. Returns the threads.

    `built_in`: only built-in networks will run in this process. Without AVX-512, only they avoid oneDNN's
    slow convolution (see `convolution.conv2d`), so oneDNN is turned off for other networks.
    """
    threads = threads or default_threads(comm)
    if "tensorflow" in sys.modules:
        return threads
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if built_in or not processor.lacks_avx512() else "0")
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    with activity.long_job(), _quiet_stderr():
        from threadpoolctl import threadpool_limits

        gpu.show_only_own_card(comm.local_rank)
        tf = _import_tensorflow()
        # The last bits of a product depend on its threads, and those of a fitted head or PLDA must not.
        threadpool_limits(1, user_api="blas")
        tf.get_logger().setLevel(logging.ERROR)
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        _configure_gpu(tf, comm.local_rank)
        tf.config.list_logical_devices()
    return threads


def start_tensorflow_for_api(is_custom: bool) -> None:
    """For `Model`. Inside another program, TensorFlow's settings are that program's and stay untouched."""
    if ending.is_command:
        start_tensorflow(Comm())
    elif is_custom and processor.lacks_avx512():
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled

        if IsMklEnabled():
            log.warning(
                "Without AVX-512, oneDNN can make a Keras network's convolutions very slow. "
                "Set TF_ENABLE_ONEDNN_OPTS=0 before TensorFlow is imported."
            )


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, ...]

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= gpu.AMPERE


def own_gpu() -> Gpu | None:
    """The GPU that TensorFlow computes on."""
    import tensorflow as tf

    for device in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(device)
        return Gpu(details.get("device_name", "a GPU"), tuple(details.get("compute_capability", (0, 0))))
    return None


def has_fast_bfloat16() -> bool:
    """Whether this rank's device multiplies bfloat16 in hardware. Emulation is slower than float32."""
    return own.has_bfloat16 if (own := own_gpu()) else processor.multiplies_bfloat16()


def choose_kernels(setting: str, is_custom: bool) -> str:
    """`cpu` or `xla`, for a value of train.kernels."""
    if setting == "auto":
        setting = "xla" if own_gpu() else "cpu"
    if setting == "xla" and is_custom:
        log.info(
            "The xla kernels serve only the built-in networks: this one runs as a plain TensorFlow graph."
        )
        return "cpu"
    return setting
