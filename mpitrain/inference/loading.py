"""Starting TensorFlow and building a stored model's network."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpitrain.device.runtime import start_tensorflow, start_tensorflow_for_api
from mpitrain.errors import InputError
from mpitrain.inference.folder import StoredModel
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm

if TYPE_CHECKING:
    from mpitrain.inference.embedder import Embedder


def start_embedder(
    stored: StoredModel, comm: Comm, threads: int | None = None, as_library: bool = False
) -> Embedder:
    """Collective. `as_library`: for `Model`, which must not configure the calling program's TensorFlow."""
    if as_library:
        start_tensorflow_for_api(stored.model.is_custom)
    else:
        start_tensorflow(comm, threads, built_in=not stored.model.is_custom)
    from mpitrain.inference.embedder import Embedder
    from mpitrain.models.network import Network

    with comm.together(), activity.long_job():
        network = Network(stored.model, stored.frontend.dim)
        for slot in network.layout.slots:
            if slot.name not in stored.weights or stored.weights[slot.name].shape != tuple(slot.shape):
                raise InputError(
                    f"{stored.model.name}: the network needs {slot.name} of shape {slot.shape}, which the "
                    "model's weights lack. Use the code and the model.json that they were trained with."
                )
        embedder = Embedder(network, stored.weights)
    return embedder
