"""The dev check: each head's measures on whole utterances, with running statistics and no margin."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpitrain.batches.plan import Plan
from mpitrain.corpus.corpus import OUTAGE_SECONDS, POLL_SECONDS, Corpus, UnreadableUtterance
from mpitrain.errors import InputError
from mpitrain.formats.labels import LABELLERS, TRUE_LABELS_NEEDED, from_a_model
from mpitrain.formats.origin import network_digest
from mpitrain.heads.dev import DevSet
from mpitrain.heads.head import Head, Measures
from mpitrain.heads.objective import LOSS_NAMES
from mpitrain.inference.embedder import Embedder, Read
from mpitrain.inference.folder import StoredModel
from mpitrain.inference.loading import Embedders
from mpitrain.inference.shards import NOT_FINITE, Embedded, embed_on_ranks
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.optim.parameters import Weights
from mpitrain.scoring.fusion import Fusion
from mpitrain.scoring.pairs import Scorer, unit

log = logging.getLogger(__name__)

SHARD_UTTERANCES = 16
RATES = "accuracy", "eer"
UNDEFINED: Measures = dict.fromkeys([*LOSS_NAMES, *RATES])
LABELS = {"loss_dplda": "DPLDA", "eer": "EER"}


def format_measures(measures: Measures) -> str:
    return "  ".join(
        f"{LABELS.get(name, name.removeprefix('loss_'))} {value:{'.2%' if name in RATES else '.4f'}}"
        for name, value in measures.items()
        if value is not None
    )


def embed_patiently(
    embedder: Embedder,
    corpus: Corpus,
    utterances: np.ndarray,
    comm: Comm,
    crop: Read | None = None,
    **options: Any,
) -> Embedded | None:
    """Wait for a file system that is away, as the loader does. None if it stays away. Collective.

    `crop` replaces `corpus.crop`, and `options` are those of `embed_shard`.
    """
    outage = False

    def read(utterance: int, start: int, stop: int) -> np.ndarray:
        nonlocal outage
        deadline = time.monotonic() + OUTAGE_SECONDS
        while not outage:
            try:
                return (crop or corpus.crop)(utterance, start, stop)
            except UnreadableUtterance as error:
                if not error.lost or (error.lost == 1 and corpus.is_reachable()):
                    raise
                outage = time.monotonic() >= deadline
                time.sleep(POLL_SECONDS)
                activity.beat()
        raise InputError(f"{corpus.path}: the file system is away.")

    by_length = utterances[np.argsort(corpus.frames[utterances], kind="stable")]
    shards = np.split(by_length, range(SHARD_UTTERANCES, len(utterances), SHARD_UTTERANCES))
    embedded = embed_on_ranks(embedder, corpus, shards, comm, read_crop=read, **options)
    return None if any(comm.collect(outage)) else embedded


def truly_labelled(corpus: Corpus) -> np.ndarray:
    """The utterances whose speaker no model gave."""
    if not (corpus.path / LABELLERS).exists():
        return np.arange(len(corpus))
    return np.flatnonzero(~from_a_model(corpus.path, map(corpus.id, range(len(corpus)))))


class DevCheck:
    def __init__(self, heads: Sequence[Head], corpus: Corpus, embedders: Embedders, max_frames: int) -> None:
        self._heads = heads
        self.corpus = corpus
        self._embedders = embedders
        self._max_frames = max_frames
        self._note = functools.cache(log.info)
        self._labels = corpus.class_numbers(heads[0].classes)[corpus.labels]
        self._utterances = truly_labelled(corpus)
        if not len(self._utterances):
            raise InputError(
                f"{corpus.path}: a model labelled all of it. {TRUE_LABELS_NEEDED}", everywhere=True
            )
        if by_model := len(corpus) - len(self._utterances):
            log.warning(
                "%s: the dev check leaves out %d utterances that a model labelled.", corpus.path, by_model
            )
        self.has_loss = any(head.has_dev_loss(self._labels) for head in heads)
        self._last: dict[str, DevSet] = {}

    def _embedded(self, comm: Comm, weights: Weights) -> DevSet | None:
        """The start and the result are each measured twice, so the last embeddings are kept."""
        digest = network_digest(weights)
        if not all(comm.collect(digest in self._last)):
            if (dev := self._embed(self._embedders(weights), comm)) is None:
                return None
            self._last = {digest: dev}
        return replace(self._last[digest], comm=comm)

    def eer(self, comm: Comm, weights: Weights, scorer: Scorer) -> float | None:
        """Collective."""
        if (dev := self._embedded(comm, weights)) is None:
            return None
        return dev.pairs(dev.scores_by(scorer, dev.embeddings))[1]

    def head_eer(self, comm: Comm, weights: Weights) -> float | None:
        """By the head that scores pairs, which may need more than the embeddings. Collective."""
        dev = self._embedded(comm, weights)
        head = next(head for head in self._heads if head.reach == "pairs")
        return head.dev_measures(weights, dev)["eer"] if dev else None

    def model_eer(self, comm: Comm, model: StoredModel) -> float | None:
        """As the model scores, or by its cosine if that needs another system's vectors. Collective."""
        scorer = model.methods[model.scoring_method].scorer
        return self.eer(
            comm, model.weights, model.methods["cosine"].scorer if isinstance(scorer, Fusion) else scorer
        )

    def _embed(self, embedder: Embedder, comm: Comm) -> DevSet | None:
        corpus = self.corpus
        embedded = embed_patiently(
            embedder, corpus, self._utterances, comm, max_frames=self._max_frames, measure_speech=True
        )
        if embedded is None:
            log.warning("%s cannot be read at present: no dev result.", corpus.path)
            return None
        if diverged := [i for i, reason in embedded.failed.items() if reason == NOT_FINITE]:
            self._note(f"The embedding of {corpus.id(diverged[0])!r} is not finite: no dev result.")
            return None
        readable = embedded.spans[:, 0]
        if embedded.failed:
            first = corpus.id(min(embedded.failed))
            problem = f"{corpus.path}: {len(embedded.failed)} utterances, such as {first!r}, are unusable."
            if not len(readable):
                raise InputError(f"{problem} Run `mpitrain validate` on it.", everywhere=True)
            self._note(f"{problem} The dev check leaves them out.")
        ones = np.ones(len(readable), np.float32)
        plan = Plan(
            0,
            0,
            readable,
            0 * readable,
            self._labels[readable],
            corpus.originals[readable],
            ones,
            ones,
            seconds=embedded.seconds,
        )
        return DevSet(comm, corpus, plan, embedded.vectors, self._note)

    def run(self, comm: Comm, weights: Weights) -> Measures:
        """Collective. `loss` is the weighted sum of those losses that are defined."""
        measures: Measures = {}
        if dev := self._embedded(comm, weights):
            for head in self._heads:
                measures |= head.dev_measures(weights, dev)
            if "eer" not in measures:  # No head scores pairs, so take the cosine about the dev set's mean.
                x = unit(dev.embeddings - dev.embeddings.mean(0, dtype=np.float64))
                measures["eer"] = dev.pairs(lambda a, b: x[a] @ x[b].T)[1]
            losses = [(head.config.weight, measures.get(f"loss_{head.name}")) for head in self._heads]
            terms = [weight * loss for weight, loss in losses if loss is not None]
            measures["loss"] = sum(terms) if terms else None
        return UNDEFINED | measures
