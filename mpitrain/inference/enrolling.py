"""`mpitrain enrol`: add the speakers of a data directory to a gallery."""

import logging
from functools import partial
from pathlib import Path

import numpy as np

from mpitrain.formats.gallery import changing, claim_gallery, existing_or_new
from mpitrain.formats.grouping import members
from mpitrain.inference.diariser import Diariser
from mpitrain.inference.folder import StoredModel, read_model
from mpitrain.inference.job import EmbeddingJob
from mpitrain.inference.listener import require_seconds
from mpitrain.inference.shards import Embedded, cut, on_ranks
from mpitrain.inference.sources import Parts, SpeechOnly
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.text import plural

log = logging.getLogger(__name__)


def _one_speaker(source: SpeechOnly, diariser: Diariser, least: float, utterance: int) -> Parts:
    place = source.data.audio(utterance).entry
    speech = source.speech(utterance)
    heard = source.listener.heard(speech.samples, speech.detected)
    require_seconds(heard, least, place)
    diariser.require_one_speaker(speech.samples, place)
    return [(0, len(heard.features), heard)]


def embed_single_speakers(source: SpeechOnly, stored: StoredModel, least: float, comm: Comm) -> Embedded:
    """An utterance with several speakers, or with less than `least` seconds of speech, fails. Collective."""
    diariser = Diariser(source.listener, source.embedder, stored.weights["embedding.mean"], threads=1)
    embed = partial(source.embed_parts, parts_of=partial(_one_speaker, source, diariser, least))
    shards = cut(source.frames, np.arange(len(source.frames)))
    return on_ranks(embed, source.frames, shards, stored.dim, comm)


def enrol(job: EmbeddingJob, path: Path, comm: Comm) -> None:
    """Collective."""
    with comm.together():
        stored = read_model(job.model, job.allow_code)
        speech_only = job.is_speech_only(stored, asked=True)
        if comm.rank == 0:
            claim_gallery(path, [job.model, job.data])
            existing_or_new(path, stored.identity)
    with job.start(stored, comm, None, need_speakers=True, speech_only=speech_only) as source:
        assert isinstance(source, SpeechOnly)
        least = stored.methods[stored.scoring_method].least_seconds
        embedded = embed_single_speakers(source, stored, least, comm)
        with comm.together(), activity.long_job():
            if comm.rank == 0:
                source.warn_of_failures(embedded)
                labels = source.labels[embedded.spans[:, 0]]
                with changing(path, stored.identity) as gallery:
                    before = len(gallery.speakers)
                    added = sum(
                        gallery.add(
                            source.speakers[labels[rows[0]]], embedded.vectors[rows], embedded.seconds[rows]
                        )
                        for rows in members(labels)
                    )
                size = len(gallery.speakers)
                utterances = plural(added, "new utterance")
                log.info(
                    "Added %s. %s has %s, %d of them new.",
                    utterances,
                    path,
                    plural(size, "speaker"),
                    size - before,
                )
