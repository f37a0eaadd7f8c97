"""A network's embeddings of short cuts of a corpus, in the simulated channels of `mpitrain adapt`.

The DPLDA head is fitted to them before a fine-tuning, and the calibration after it.
"""

import logging
from collections import defaultdict
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from mpitrain.batches.augmenter import Augmenter
from mpitrain.config.features import AugmentConfig
from mpitrain.config.schema import Config
from mpitrain.corpus.corpus import Corpus
from mpitrain.frontend.channels import CLEAN, draw_condition, heard_in
from mpitrain.frontend.segment import segment_features, waveform
from mpitrain.inference.cuts import conditions_of, labels_of, random_of_cut
from mpitrain.inference.embedder import Embedder
from mpitrain.inference.shards import Embedded
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.scoring.adaptation.pairing import Cuts, Labelled, choose_utterances, has_sessions
from mpitrain.training.dev_check import embed_patiently

log = logging.getLogger(__name__)

SECONDS = 0.5, 1, 1.5, 2, 3, 8
SHARES = 0.1, 0.2, 0.15, 0.2, 0.25, 0.1
MOST_PER_SPEAKER = 60


class Draw(NamedTuple):
    cuts: int
    """About so many in all."""
    fewest_per_speaker: int
    with_sessions: float
    """A speaker of several sessions gets so many times the cuts of another."""


FOR_HEAD = Draw(3000, 8, 1)
"""Half as many cost the head 0.2 points of EER."""
FOR_CALIBRATION = Draw(1500, 4, 2.5)
"""Twice as many calibrate no better. Where some speakers have several sessions, only they give targets."""


def draw_spans(labels: Labelled, frames: np.ndarray, frame_shift: float, draw: Draw) -> np.ndarray:
    """[cuts, 4], sorted: the utterance, the first and end frame, and the place of the length in SECONDS."""
    random = np.random.default_rng(0)
    chosen = choose_utterances(labels)
    speakers = [chosen[rows] for rows in labels[chosen].by_speaker]
    weights = np.where(has_sessions(labels[chosen]), draw.with_sessions, 1)
    shares = draw.cuts * weights / weights.sum()
    counts = np.clip(shares, draw.fewest_per_speaker, MOST_PER_SPEAKER).astype(int)
    utterances = np.concatenate(
        [np.resize(random.permutation(own), count) for own, count in zip(speakers, counts, strict=True)]
    )
    steps = random.choice(len(SECONDS), len(utterances), p=SHARES)
    sizes = np.minimum(np.round(np.take(SECONDS, steps) / frame_shift).astype(int), frames[utterances])
    firsts = random.integers(frames[utterances] - sizes + 1)
    spans = np.column_stack([utterances, firsts, firsts + sizes, steps])[sizes > 0]
    return spans[np.unique(spans[:, :3], axis=0, return_index=True)[1]]


class _InChannels:
    def __init__(self, corpus: Corpus, config: Config, comm: Comm) -> None:
        plain = config.model_copy(update={"augment": AugmentConfig()})
        self._augmenter = Augmenter(corpus, np.arange(len(corpus)), plain, comm)
        self._frontend = corpus.frontend

    def __call__(self, utterance: int, first: int, end: int) -> np.ndarray:
        rate = self._frontend.sample_rate
        random = random_of_cut(utterance, first, end)
        segment = self._augmenter.read(utterance, first, end - first, 1.0, None)
        segment.speech = heard_in(draw_condition(random), waveform(segment, rate), rate, random)
        segment.scale = 1.0
        return segment_features(self._frontend, segment)


def _has_audio(corpus: Corpus) -> bool:
    return "computed" in corpus.index.facts


def draw_table(corpus: Corpus, draw: Draw, config: Config, comm: Comm) -> np.ndarray:
    """A row for each cut: that of `draw_spans`, then the utterance's labels. Collective."""
    drawn = None
    with comm.together(), activity.long_job():
        if comm.rank == 0:
            labels = labels_of(read_data_dir(corpus.path, config.data.allow_commands))
            spans = draw_spans(labels, corpus.frames, corpus.frontend.frame_shift, draw)
            drawn = np.column_stack([spans, *astuple(labels[spans[:, 0]])]).tolist()
    return np.array(comm.share(drawn))


def embed_table(
    embedder: Embedder, corpus: Corpus, table: np.ndarray, config: Config, comm: Comm
) -> Embedded | None:
    """Stored features get no channels. Collective."""
    parts = defaultdict(list)
    for utterance, first, end in table[:, :3].tolist():
        parts[utterance].append((first, end))
    log.info("Embedding %s cuts of %s.", f"{len(table):,}", corpus.path)
    crop = _InChannels(corpus, config, comm) if _has_audio(corpus) else None
    return embed_patiently(
        embedder, corpus, np.array(list(parts)), comm, crop, parts=parts, measure_speech=True
    )


def as_cuts(corpus: Corpus, table: np.ndarray, embedded: Embedded) -> Cuts:
    table = table[np.isin(table[:, 0], embedded.spans[:, 0])]
    conditions = np.full(len(table), CLEAN)
    if _has_audio(corpus):
        conditions = conditions_of(table[:, :3])
    seconds = embedded.seconds.astype(np.float64)
    return Cuts(Labelled(*table[:, 4:].T), embedded.vectors, seconds, table[:, 3], conditions)


def embed_cuts(embedder: Embedder, corpus: Corpus, draw: Draw, config: Config, comm: Comm) -> Cuts | None:
    """None if the corpus cannot be read. Collective."""
    table = draw_table(corpus, draw, config, comm)
    embedded = embed_table(embedder, corpus, table, config, comm)
    if embedded is None or not len(embedded.vectors):
        return None
    return as_cuts(corpus, table, embedded)
