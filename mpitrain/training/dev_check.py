"""The dev check: each head's measures on whole utterances, with running statistics and no margin."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from mpitrain.data.corpus import Corpus
from mpitrain.data.plan import Plan
from mpitrain.errors import InputError
from mpitrain.heads.dev import DevSet
from mpitrain.heads.head import Head, Measures
from mpitrain.heads.objective import LOSS_NAMES
from mpitrain.inference.embedder import Embedder
from mpitrain.job.comm import Comm
from mpitrain.optim.parameters import Weights
from mpitrain.scoring.pairs import unit

log = logging.getLogger(__name__)

UTTERANCES_A_TASK = 16
RATES = "accuracy", "eer"
UNDEFINED: Measures = dict.fromkeys([*LOSS_NAMES, *RATES])
LABELS = {"loss_dplda": "DPLDA", "eer": "EER"}


def format_measures(measures: Measures) -> str:
    return "  ".join(
        f"{LABELS.get(name, name.removeprefix('loss_'))} {value:{'.2%' if name in RATES else '.4f'}}"
        for name, value in measures.items()
        if value is not None
    )


def embed_on_ranks(
    comm: Comm, embedder: Embedder, corpus: Corpus, indices: np.ndarray, max_frames: int
) -> tuple[np.ndarray, np.ndarray]:
    """On every rank, the embeddings of the utterances that can be read, and their indices, ascending."""
    by_length = indices[np.argsort(corpus.frames[indices], kind="stable")]
    tasks = [by_length[at : at + UTTERANCES_A_TASK] for at in range(0, len(indices), UTTERANCES_A_TASK)]
    done = [embedder.embed_corpus(corpus, task, max_frames) for task in tasks[comm.rank :: comm.size]]
    embeddings = np.concatenate([np.empty((0, embedder.network.dim), np.float32), *(e for e, _ in done)])
    worked = np.concatenate([np.empty(0, np.int64), *(i for _, i in done)])
    counts = comm.collect(len(worked))
    embeddings, worked = comm.allgather_rows(embeddings, counts), comm.allgather_rows(worked, counts)
    order = np.argsort(worked)
    return embeddings[order], worked[order]


class DevCheck:
    def __init__(self, heads: Sequence[Head], corpus: Corpus, embedder: Embedder, max_frames: int) -> None:
        self._heads, self._corpus, self._embedder, self._max_frames = heads, corpus, embedder, max_frames
        self._note = functools.cache(log.info)
        names = dict.fromkeys([*heads[0].classes, *corpus.speakers])
        numbers = {name: number for number, name in enumerate(names)}
        self._labels = np.array([numbers[name] for name in corpus.speakers])[corpus.labels]
        self.has_loss = any(head.has_dev_loss(self._labels) for head in heads)

    def _embed(self, comm: Comm) -> DevSet | None:
        corpus, everything = self._corpus, np.arange(len(self._corpus))
        embeddings, readable = embed_on_ranks(comm, self._embedder, corpus, everything, self._max_frames)
        if left_out := np.setdiff1d(everything, readable).tolist():
            first = corpus.id(left_out[0])
            problem = f"{corpus.path}: {len(left_out)} utterances, such as {first!r}, are unusable."
            if not len(readable):
                raise InputError(f"{problem} Run `mpitrain validate` on it.", everywhere=True)
            self._note(f"{problem} The dev check leaves them out.")
        if not (finite := np.isfinite(embeddings).all(1)).all():
            self._note(f"The embedding of {corpus.id(readable[~finite][0])!r} is not finite: no dev result.")
            return None
        ones = np.ones(len(readable), np.float32)
        plan = Plan(
            0, 0, readable, 0 * readable, self._labels[readable], corpus.originals[readable], ones, ones
        )
        return DevSet(comm, corpus, plan, embeddings, self._note)

    def run(self, comm: Comm, weights: Weights) -> Measures:
        """Collective. `loss` is the weighted sum of those losses that are defined."""
        self._embedder.set_weights(weights)
        measures: Measures = {}
        if dev := self._embed(comm):
            for head in self._heads:
                measures |= head.dev_measures(weights, dev)
            if "eer" not in measures:  # No head scores pairs, so take the cosine about the dev set's mean.
                x = unit(dev.embeddings - dev.embeddings.mean(0, dtype=np.float64))
                measures["eer"] = dev.pairs(lambda a, b: x[a] @ x[b].T)[1]
            losses = [(head.config.weight, measures.get(f"loss_{head.name}")) for head in self._heads]
            terms = [weight * loss for weight, loss in losses if loss is not None]
            measures["loss"] = sum(terms) if terms else None
        return UNDEFINED | measures
