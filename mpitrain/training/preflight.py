"""Checks of a config that need no features: errors before the slow work, and warnings of futile settings."""

import logging
from pathlib import Path

import numpy as np

from mpitrain.config.schema import Config, ModelConfig
from mpitrain.data.plan import require_frames, require_speakers
from mpitrain.errors import InputError
from mpitrain.frontend.record import FrontEnd
from mpitrain.inference.folder import StoredModel
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.models.network import Network
from mpitrain.optim.parameters import Layout
from mpitrain.scoring.backend import read_backend
from mpitrain.scoring.dplda import head_from_backend
from mpitrain.scoring.embeddings import read_embeddings

log = logging.getLogger(__name__)


def _require_same_network(config: Config, network: Network, init: StoredModel) -> None:
    fits = all(np.shape(init.weights.get(slot.name, [])) == slot.shape for slot in network.layout.slots)
    if not fits or config.model.variance != init.model.variance:
        theirs = ", ".join(f"{key}: {value}" for key, value in init.model.model_dump().items())
        raise InputError(
            f"train.init: the network of {config.train.init} ({theirs}) is not this config's. "
            "Give `model` those values."
        )


def check_inputs(config: Config, init: StoredModel | None) -> None:
    """Find a new run's mistakes before its features are computed, which can take hours."""
    data, dplda = config.data, config.loss.dplda
    network = None
    # A user's network needs the true number of bins, and stored features tell it only once they are opened.
    if init or not (config.model.is_custom and Path(data.train, "feats.scp").exists()):
        network = Network(config.model, (init.frontend if init else FrontEnd(config.features)).dim)
        require_frames(config.batch, network.context)
        if init:
            _require_same_network(config, network, init)
        if dplda.init:
            head_from_backend(dplda.init, network.dim)
    if data.base_vectors and dplda.base_backend:
        read_backend(dplda.base_backend)
    for name, effect in config.augment:
        if getattr(effect, "source", None) and effect.probability and not effect.source.exists():
            raise InputError(f"augment.{name}.source: {effect.source} does not exist. Check the path.")
    tables = [read_data_dir(path, data.allow_commands) for path in (data.train, data.dev) if path]
    speakers = len(set(tables[0].speakers or ()))
    require_speakers(config.batch, speakers, f"{data.train}: it has {speakers} speaker(s)")
    if config.loss.own.weight and network:
        from mpitrain.heads.own import Own

        classes = [""] * speakers * (1 + len(config.augment.other_speeds))
        Own("own", config.loss.own, network.dim, classes, False, config.batch).slots()
    if data.base_vectors:
        base = read_embeddings(*data.base_vectors, allow_commands=data.allow_commands)
        for table in tables:
            base.rows(table.ids, table.path)


def _ignored_settings(config: Config, network: Network) -> list[str]:
    model, default = config.model, ModelConfig()
    keys = {
        "model.width": model.is_custom and model.width,
        "model.dim": model.is_custom and model.dim,
        "model.variance": model.is_custom and model.variance != default.variance,
        "model.pooling": model.is_custom and model.pooling,
        "model.embedding_layer": model.name != "xvector" and model.embedding_layer != default.embedding_layer,
        "train.precision": model.is_custom and config.train.precision == "bfloat16",
    }
    return [
        f"{key} has no effect on the network {model.name}. Remove the key."
        for key, ignored in keys.items()
        if ignored
    ] + network.ignored


def _obstacles_to_learning(config: Config, network: Network, heads: Layout) -> list[str]:
    batch, frozen, found = config.batch, config.optim.frozen, []
    if {slot.group for slot in network.layout.slots + heads.slots if slot.kind == "trained"} <= frozen:
        found.append("nothing can learn: optim.lr_scale is 0 for every group in use. Raise one.")
    pooled_norms = [name for name in network.pooled_norms if name.partition(".")[0] not in frozen]
    if pooled_norms and not config.optim.freeze_statistics and (batch.group or batch.size) == 2:
        found.append(
            f"the network cannot learn: batch norm after pooling ({pooled_norms[0]}) turns any two segments "
            f"into +1 and -1. Raise batch.{'group' if batch.group else 'size'} to 8 or more."
        )
    if config.loss.own.name and not config.loss.own.weight:
        found.append(f"{config.loss.own.name} is not used: loss.own.weight is 0. Raise it.")
    if config.loss.dplda.weight and batch.per_speaker == batch.size:
        found.append(
            "DPLDA cannot learn: each batch holds one speaker, and so no nontarget pair. "
            "Raise batch.size, or lower batch.per_speaker."
        )
    return found


def warn_of_settings(config: Config, network: Network, heads: Layout) -> None:
    """Only warnings, so that a stored run with such settings still goes on."""
    for warning in _ignored_settings(config, network) + _obstacles_to_learning(config, network, heads):
        log.warning("%s", warning)
