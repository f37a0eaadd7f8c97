"""From a config and perhaps a checkpoint to everything that training needs, checked before any step."""

import hashlib
import logging
import math
from dataclasses import asdict, dataclass, replace

import numpy as np

from mpitrain.config.schema import Config
from mpitrain.data.corpus import Corpus, open_corpus
from mpitrain.data.plan import Planner
from mpitrain.device.runtime import has_fast_bfloat16
from mpitrain.errors import InputError
from mpitrain.frontend.record import FrontEnd
from mpitrain.heads.objective import BaseSystem, Objective, head_slots
from mpitrain.inference.embedder import Embedder
from mpitrain.inference.folder import StoredModel
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.models.network import Network
from mpitrain.optim.parameters import Layout, Weights
from mpitrain.optim.rules import frozen_groups
from mpitrain.scoring.dplda import BaseScorer
from mpitrain.scoring.embeddings import read_embeddings
from mpitrain.training import agreement, preflight
from mpitrain.training.dev_check import DevCheck
from mpitrain.training.piggyback import vectors_for
from mpitrain.training.run import resume
from mpitrain.training.run.state import RunState
from mpitrain.training.start import ANCHOR, starting_arrays

log = logging.getLogger(__name__)

FIXED = ("base.", ANCHOR)
"""Prefixes of the arrays that a checkpoint keeps and training never changes."""


@dataclass(frozen=True)
class Setup:
    config: Config
    steps: int
    segments: int
    """Of a step."""
    state: RunState
    corpus: Corpus
    planner: Planner
    network: Network
    objective: Objective
    embedder: Embedder
    dev_check: DevCheck | None
    fixed: Weights


def share_arrays(comm: Comm, arrays: Weights) -> Weights:
    """Rank 0's float32 arrays, on every rank."""
    shapes = comm.share({name: array.shape for name, array in arrays.items()})
    shared = {
        name: np.empty(shape, np.float32) if comm.rank else np.array(arrays[name])
        for name, shape in shapes.items()
    }
    for array in shared.values():
        comm.broadcast(array)
    return shared


def _precision(config: Config, comm: Comm, earlier: RunState | None) -> str:
    if config.model.is_custom:
        return "float32"  # The user's layers choose their own types.
    if config.train.precision != "auto":
        return config.train.precision
    if earlier:
        return earlier.precision
    return "bfloat16" if all(comm.collect(has_fast_bfloat16())) else "float32"


def _state(earlier: RunState | None, config: Config, steps: int, now: RunState) -> RunState:
    digests = now.digests
    if earlier is None or earlier.step == 0:
        return now
    resume.refuse_changes(earlier, config, digests)
    length = config.optim.schedule_steps or earlier.schedule_steps
    state = replace(earlier, config=now.config, digests=digests, schedule_steps=length)
    state.precision, state.threads = now.precision, now.threads
    if earlier.digests.get("data.dev") != digests["data.dev"]:
        state.best_step = state.best_loss = None
    for key in "precision", "threads", "schedule_steps":
        if (before := asdict(earlier)[key]) != getattr(state, key):
            log.warning("%s changes from %s to %s, as the config asks.", key, before, getattr(state, key))
    if steps > length and config.optim.schedule in ("exponential", "cosine"):
        log.info(
            "The schedule ends at step %d, as at the first start. optim.schedule_steps moves that.", length
        )
    return state


def set_up(
    config: Config,
    comm: Comm,
    threads: int,
    earlier: RunState | None,
    arrays: Weights,
    init: StoredModel | None,
    batches_a_step: int = 1,
) -> tuple[Setup, Weights]:
    """`arrays` are rank 0's from the checkpoint. Also returns the arrays that rank 0 starts from."""
    resuming = earlier is not None and earlier.step > 0
    pinned = init.frontend if init else None
    if earlier and resuming and config.train.init:
        pinned = FrontEnd.from_json(earlier.frontend, config.run_dir)
    with comm.together(), activity.long_job():
        if comm.rank == 0 and not resuming:
            preflight.check_inputs(config, init)
    started = earlier.digests if earlier and resuming else {}
    corpus = open_corpus(
        config.data.train,
        config.data,
        comm,
        features=config.features,
        augment=config.augment,
        frontend=pinned,
        started_with=started.get("data.train"),
    )
    dev = (
        open_corpus(
            config.data.dev, config.data, comm, frontend=corpus.frontend, started_with=started.get("data.dev")
        )
        if config.data.dev
        else None
    )
    with comm.together(), activity.long_job():
        network = Network(config.model, corpus.frontend.dim)
        planner = Planner(corpus, config, network.context)
        paths = config.data.base_vectors
        base = read_embeddings(*paths, allow_commands=config.data.allow_commands) if paths else None
        vectors = vectors_for(corpus, base) if base else None
        dev_vectors = vectors_for(dev, base) if base and dev is not None else None
    digests = {
        "data.train": corpus.digest,
        "data.dev": None if dev is None else dev.digest,
        "data.base_vectors": None if vectors is None else hashlib.sha256(vectors.data).hexdigest(),
    }
    agreement.require_agreement(comm, {f"the content of {key}": digest for key, digest in digests.items()})
    for opened in (corpus,) if dev is None else (corpus, dev):
        agreement.require_same_features(comm, opened)

    steps, segments = config.train.steps, batches_a_step * config.batch.size
    if steps is None:
        steps = math.ceil(config.train.epochs * len(planner.usable) / segments)
    classes, precision = list(planner.class_names), _precision(config, comm, earlier)
    now = RunState(
        config.model_dump(mode="json"), digests, corpus.frontend.to_json(), classes, precision, threads,
        schedule_steps=config.optim.schedule_steps or steps,
    )  # fmt: skip
    state = _state(earlier, config, steps, now)
    with comm.together(), activity.long_job():
        if comm.rank == 0 and not resuming:
            arrays = starting_arrays(config, network, classes, init)
            if vectors is not None:
                arrays |= BaseScorer.fit(vectors, corpus.labels, config.loss.dplda.base_backend).arrays()
    fixed = share_arrays(comm, {name: array for name, array in arrays.items() if name.startswith(FIXED)})

    def base_system(vectors: np.ndarray | None) -> BaseSystem | None:
        return None if vectors is None else BaseSystem(BaseScorer.from_weights(fixed), vectors)

    head_dim = comm.share(len(arrays.get("dplda.c", ())))
    heads = Layout(head_slots(config.loss, network.dim, head_dim, len(classes), vectors is not None))
    preflight.warn_of_settings(config, network, heads)
    anchors = {name.removeprefix(ANCHOR): array for name, array in fixed.items() if name.startswith(ANCHOR)}
    objective = Objective(config.loss, heads, frozen_groups(config.optim), anchors, base_system(vectors))
    embedder = Embedder(network, network.layout.unpack(np.zeros(network.layout.size, np.float32)))
    dev_check = None
    if dev is not None:
        dev_check = DevCheck(
            config.loss, dev, classes, embedder, config.train.check_frames, base_system(dev_vectors)
        )
        if not dev_check.has_loss and (config.optim.schedule == "plateau" or config.train.final == "best"):
            raise InputError(
                f"data.dev: {dev.path} gives no loss to follow, since its speakers are new and there is no "
                "DPLDA head. Use dev utterances of the training speakers.",
                everywhere=True,
            )
    return Setup(
        config, steps, segments, state, corpus, planner, network, objective, embedder, dev_check, fixed
    ), arrays
