"""The dev check: losses, accuracy and EER on whole utterances, with running statistics and no margin.

The work is cut into tasks that do not depend on the number of ranks, and the sums are exact, so the result
is the same bits on any number. Pair scores are counted in a histogram, one block at a time.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mpitrain.config.schema import LossConfig
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.heads import dplda, multiclass
from mpitrain.heads.objective import BaseSystem
from mpitrain.inference.embedder import Embedder
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.optim.parameters import Weights
from mpitrain.scoring.dplda import Dplda
from mpitrain.scoring.metrics import eer_from_histograms
from mpitrain.scoring.pairs import unit

log = logging.getLogger(__name__)

UTTERANCES_A_TASK = 16
BLOCK = 512
BINS, BINS_A_UNIT = 2**17, 4096
"""The histogram is even in asinh(score): bins of 0.0002 near zero, and room for scores of millions."""


class DevResult(NamedTuple):
    """None is what the config or the data leave undefined."""

    loss: float | None
    loss_dplda: float | None
    loss_multiclass: float | None
    accuracy: float | None
    eer: float | None

    def __str__(self) -> str:
        losses = {"loss": self.loss, "DPLDA": self.loss_dplda, "multiclass": self.loss_multiclass}
        rates = {"accuracy": self.accuracy, "EER": self.eer}
        return "  ".join(
            [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
            + [f"{name} {value:.2%}" for name, value in rates.items() if value is not None]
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
    def __init__(
        self,
        config: LossConfig,
        corpus: Corpus,
        classes: Sequence[str],
        embedder: Embedder,
        max_frames: int,
        base: BaseSystem | None = None,
    ) -> None:
        self._config, self._corpus, self._embedder = config, corpus, embedder
        self._max_frames, self._base = max_frames, base
        numbers = {name: number for number, name in enumerate(classes)}
        self._classes = np.array([numbers.get(name, -1) for name in corpus.speakers])[corpus.labels]
        self._said: set[str] = set()
        unseen = sum(name not in numbers for name in corpus.speakers)
        if not config.multiclass.weight:
            self._note("The model has no class layer, so the dev check has no accuracy.")
        elif unseen == len(corpus.speakers):
            self._note(
                f"Training has seen no speaker of {corpus.path}. The class layer cannot name them, so "
                "accuracy and the multiclass loss are undefined, and `loss` is the DPLDA term alone."
            )
        elif unseen:
            self._note(
                f"Training has not seen {unseen} of the {len(corpus.speakers)} speakers of {corpus.path}. "
                "Accuracy and the multiclass loss are those of the others."
            )
        self.has_loss = bool(config.dplda.weight) or unseen < len(corpus.speakers)

    def _note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.info(text)

    def run(self, comm: Comm, weights: Weights) -> DevResult:
        corpus, config = self._corpus, self._config
        self._embedder.set_weights(weights)
        embeddings, worked = embed_on_ranks(
            comm, self._embedder, corpus, np.arange(len(corpus)), self._max_frames
        )
        if left_out := np.setdiff1d(np.arange(len(corpus)), worked).tolist():
            first = corpus.id(left_out[0])
            problem = f"{corpus.path}: {len(left_out)} utterances, such as {first!r}, are unusable."
            if not len(worked):
                raise InputError(f"{problem} Run `mpitrain validate` on it.", everywhere=True)
            self._note(f"{problem} The dev check leaves them out.")
        finite = np.isfinite(embeddings).all(1)
        if not finite.all():
            self._note(f"The embedding of {corpus.id(worked[~finite][0])!r} is not finite: no dev result.")
            return DevResult(None, None, None, None, None)
        class_loss, accuracy = self._closed_set(comm, weights, embeddings, self._classes[worked])
        pair_loss, eer = self._pairs(comm, weights, embeddings, worked)
        terms = (config.dplda.weight, pair_loss), (config.multiclass.weight, class_loss)
        defined = [weight * loss for weight, loss in terms if loss is not None]
        return DevResult(sum(defined) if defined else None, pair_loss, class_loss, accuracy, eer)

    def _closed_set(
        self, comm: Comm, weights: Weights, embeddings: np.ndarray, labels: np.ndarray
    ) -> tuple[float | None, float | None]:
        config, known = self._config.multiclass, np.flatnonzero(labels >= 0)
        if not config.weight or not len(known):
            return None, None
        layer = {name: tf.constant(x) for name, x in weights.items() if name.startswith("multiclass.")}
        sums = []
        for at in range(0, len(known), BLOCK)[comm.rank :: comm.size]:
            rows = known[at : at + BLOCK]
            scores = multiclass.logits(config, layer, tf.constant(embeddings[rows]))
            losses = multiclass.losses(config, scores, tf.constant(labels[rows]), tf.zeros([])).numpy()
            sums.append([math.fsum(losses.tolist()), int((np.argmax(scores, 1) == labels[rows]).sum())])
            activity.beat()
        loss, correct = zip(*(pair for part in comm.collect(sums) for pair in part), strict=True)
        return math.fsum(loss) / len(known), sum(correct) / len(known)

    def _pairs(
        self, comm: Comm, weights: Weights, embeddings: np.ndarray, indices: np.ndarray
    ) -> tuple[float | None, float | None]:
        """Without a DPLDA head, the EER is that of the cosine about the dev set's mean."""
        config, count = self._config.dplda, len(indices)
        labels, originals = self._corpus.labels[indices], self._corpus.originals[indices]
        head = Dplda.from_weights(weights) if config.weight else None
        x = head.project(embeddings) if head else unit(embeddings - embeddings.mean(0, dtype=np.float64))
        prices = dplda.pair_prices(labels, originals, config.p_target)
        histograms, sums = np.zeros(2 * BINS, np.int64), []
        for top in range(0, count, BLOCK)[comm.rank :: comm.size]:
            total, a = 0.0, np.arange(top, min(top + BLOCK, count))
            for left in range(top, count, BLOCK):
                b = np.arange(left, min(left + BLOCK, count))
                scores = head.block(x[a], x[b]) if head else x[a] @ x[b].T
                if self._base:
                    base = self._base.scores(indices[a], indices[b])
                    scores = weights["dplda.alpha"] * scores + weights["dplda.beta"] * base
                fair = (a[:, None] < b) & (originals[a, None] != originals[b])
                scores, is_target = scores[fair], (labels[a, None] == labels[b])[fair]
                losses = dplda.pair_losses(
                    tf.constant(scores, tf.float32), is_target, prices, config.p_target
                )
                total += 2 * float(losses.numpy().sum(dtype=np.float64))  # Prices are those of ordered pairs.
                bins = np.clip(np.arcsinh(scores) * BINS_A_UNIT + BINS // 2, 0, BINS - 1).astype(np.int64)
                histograms += np.bincount(bins + BINS * is_target, minlength=2 * BINS)
                activity.beat()
            sums.append(total)
        nontargets, targets = np.split(comm.sum_over_ranks(histograms), 2)
        loss = math.fsum(total for part in comm.collect(sums) for total in part)
        if not all(prices):
            self._note(f"{self._corpus.path} has no EER: that takes two speakers, one with two utterances.")
        return loss if head and any(prices) else None, eer_from_histograms(targets, nontargets) if all(
            prices
        ) else None
