"""The arrays that a new run starts from: random, or taken from a model or a backend."""

import logging

import numpy as np

from mpitrain.config.schema import Config
from mpitrain.errors import InputError
from mpitrain.heads import dplda, multiclass
from mpitrain.heads.objective import head_slots
from mpitrain.inference.folder import StoredModel
from mpitrain.models.network import Network
from mpitrain.optim.parameters import Weights
from mpitrain.scoring.dplda import head_from_backend

log = logging.getLogger(__name__)

ANCHOR = "start/"
"""Prefix of the arrays that loss.dplda.regularisation pulls towards."""


def starting_arrays(
    config: Config, network: Network, classes: list[str], init: StoredModel | None
) -> Weights:
    settings = config.loss.dplda
    given: Weights = {}
    if settings.init:
        given = head_from_backend(settings.init, network.dim)
        log.info("The DPLDA head starts from the backend %s.", settings.init)
    head_dim = len(given["dplda.c"]) if given else settings.dim
    slots = head_slots(config.loss, network.dim, head_dim, len(classes), bool(config.data.base_vectors))
    arrays = network.initial_weights(config.seed) | {slot.name: slot.initial(config.seed) for slot in slots}
    if settings.weight:
        arrays |= dplda.default_scorer(head_dim, settings.start_scale)
    if init:
        arrays |= _from_model(config, arrays, classes, init, with_dplda=not given)
    arrays |= given
    if settings.weight and settings.regularisation:
        arrays |= {ANCHOR + name: arrays[name] for name in dplda.SCORER}
    return arrays


def require_same_network(config: Config, network: Network, init: StoredModel) -> None:
    if any(np.shape(init.weights.get(slot.name, [])) != slot.shape for slot in network.layout.slots):
        theirs = ", ".join(f"{key}: {value}" for key, value in init.model.model_dump().items())
        raise InputError(
            f"train.init: the network of {config.train.init} ({theirs}) is not this config's. "
            "Give `model` those values."
        )


def _from_model(
    config: Config, fresh: Weights, classes: list[str], init: StoredModel, with_dplda: bool
) -> Weights:
    def matching(*groups: str) -> Weights | None:
        names = [
            name for name in fresh if name.startswith(groups) and name not in ("dplda.alpha", "dplda.beta")
        ]
        fits = all(name in init.weights and init.weights[name].shape == fresh[name].shape for name in names)
        return {name: init.weights[name] for name in names} if fits else None

    taken = {name: init.weights[name] for name in fresh if name.startswith(("frames.", "segment."))}
    notes = [f"the network ({sum(array.size for array in taken.values()):,} values)"]
    if config.loss.dplda.weight and with_dplda:
        head = matching("dplda.")
        notes.append("the DPLDA head" if head else "not the DPLDA head, which it lacks in this size")
        if head and init.is_piggyback and config.data.base_vectors:
            head |= {name: init.weights[name] for name in ("dplda.alpha", "dplda.beta")}
        taken |= head or {}
    if config.loss.multiclass.weight:
        layer = _class_layer(config, classes, init)
        notes.append(
            "the class layer" if layer else f"not the class layer, rebuilt for {len(classes)} classes"
        )
        taken |= layer
    log.info("Loaded from %s: %s.", config.train.init, "; ".join(notes))
    return taken


def _class_layer(config: Config, classes: list[str], init: StoredModel) -> Weights:
    """The model's rows for these classes, if it has them all and scores them in the same way."""
    ours, theirs = config.loss.multiclass, init.loss.multiclass
    rows = {name: row for row, name in enumerate(init.classes)}
    alike = (ours.kind == "softmax") == (theirs.kind == "softmax") and ours.subcentres == theirs.subcentres
    if not (theirs.weight and alike and rows.keys() >= set(classes)):
        return {}
    chosen = np.array([rows[name] for name in classes])
    centres = (chosen[:, None] * ours.subcentres + np.arange(ours.subcentres)).reshape(-1)
    names = multiclass.KERNEL, multiclass.BIAS
    return {name: init.weights[name][centres] for name in names if name in init.weights}
