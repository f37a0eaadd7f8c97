"""`mpitrain adapt`: embed labelled speakers at several lengths, and write a model that scores for them."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.frontend.speech import ignoring_digital_silence
from mpitrain.inference.extraction import warn_of_failures
from mpitrain.inference.folder import RECORD, WEIGHTS, StoredModel, read_model, write_model
from mpitrain.inference.loading import EmbeddingJob
from mpitrain.inference.shards import Embedded, cut, embed_on_ranks
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.kaldi.datadir import DataDir, read_data_dir
from mpitrain.kaldi.tables import spellings
from mpitrain.output import claim_folder
from mpitrain.scoring.adaptation.adapted import ADAPTED
from mpitrain.scoring.adaptation.choice import FEWEST_SPEAKERS, FEWEST_TO_CHOOSE, fit_adapted
from mpitrain.scoring.adaptation.pairing import Cuts, Labelled, choose_utterances, cut_spans
from mpitrain.text import and_more, plural

log = logging.getLogger(__name__)

ADVICE = (
    f"Give recordings of {2 * FEWEST_TO_CHOOSE} speakers or more, from two sessions each, and check utt2spk."
)


def adapt(job: EmbeddingJob, out_dir: Path, method: str | None, comm: Comm) -> dict[str, Any] | None:
    """Collective. Returns what `fit_adapted` found, on rank 0."""
    chosen, summary = [], None
    with comm.together():
        stored = _without_adaptation(job)
        if (method or "").startswith("head") and "dplda.P" not in stored.weights:
            raise InputError(f"--method {method}: this model was trained without a DPLDA head. Use another.")
        if comm.rank == 0:
            claim_folder(out_dir, dict.fromkeys((WEIGHTS, RECORD), _is_adapted), [job.model, job.data])
            data = read_data_dir(job.data, job.allow_commands)
            labels = _labels(data)
            if len(labels.by_speaker) < FEWEST_SPEAKERS:
                raise InputError(
                    f"{job.data}: it has only {plural(len(labels.by_speaker), 'speaker')}. {ADVICE}"
                )
            _warn_of_trained_speakers(data, stored.classes)
            chosen = choose_utterances(labels).tolist()
    with job.start(stored, comm, None, need_speakers=True) as (embedder, corpus):
        shards = cut(corpus, np.array(comm.share(chosen)))
        parts = partial(cut_spans, frame_shift=stored.frontend.frame_shift)
        embedded = embed_on_ranks(embedder, corpus, shards, comm, parts=parts, measure_speech=True)
        with comm.together(), activity.long_job():
            if comm.rank == 0:
                warn_of_failures(corpus, embedded)
                try:
                    adapted, summary = fit_adapted(_cuts(embedded, labels), stored.weights, method)
                except InputError as error:
                    raise InputError(f"{job.data}: {error}. {ADVICE}") from None
                _warn_of_thin_data(job.data, summary)
                weights = stored.weights | adapted.arrays()
                write_model(out_dir, replace(stored, weights=weights, scoring_method=ADAPTED))
    return summary


def _without_adaptation(job: EmbeddingJob) -> StoredModel:
    stored = read_model(job.model, job.allow_code)
    stored.refuse_piggyback(job.model, "adapt")
    weights = {name: array for name, array in stored.weights.items() if not name.startswith(f"{ADAPTED}.")}
    # Stored features hold no energies for a VAD.
    has_audio = (job.data / "wav.scp").exists()
    return replace(
        stored,
        weights=weights,
        frontend=ignoring_digital_silence(stored.frontend) if has_audio else stored.frontend,
    )


def _is_adapted(path: Path) -> bool:
    """A trained or imported model is never replaced."""
    record = json.loads(path.with_name(RECORD).read_bytes())
    return isinstance(record, dict) and record.get("scoring_method") == ADAPTED


def _labels(data: DataDir) -> Labelled:
    def numbers(*columns: list[str]) -> np.ndarray:
        return np.unique([" ".join(row) for row in zip(*columns, strict=True)], return_inverse=True)[1]

    speakers, sessions, gender = data.speakers or [], data.stated_sessions(), data.genders()
    return Labelled(
        numbers(speakers), numbers(speakers, sessions), numbers(data.originals or data.ids), numbers(gender)
    )


def _cuts(embedded: Embedded, labels: Labelled) -> Cuts:
    utterances = embedded.spans[:, 0]
    step = np.arange(len(utterances)) - np.searchsorted(utterances, utterances)
    return Cuts(labels[utterances], embedded.vectors, embedded.seconds.astype(np.float64), step)


def _warn_of_trained_speakers(data: DataDir, classes: list[str]) -> None:
    trained = {form for name in classes for form in spellings(name)}
    if known := sorted(trained.intersection(data.speakers or ())):
        log.warning(
            "%s: by its name, the network was trained on the speaker %r%s. Such speakers score better than "
            "new ones, which makes the calibration too confident. Adapt on other speakers.",
            *(data.path, known[0], and_more(len(known))),
        )


def _warn_of_thin_data(data: Path, summary: dict[str, Any]) -> None:
    if summary["speakers"] < FEWEST_TO_CHOOSE:
        log.warning("%s: with %d speakers, the calibration is rough. %s", data, summary["speakers"], ADVICE)
    if not summary["across_sessions"]:
        log.warning(
            "%s: by utt2session, %d of %d speakers have several sessions, so target pairs may share one. "
            "The model will then miss more speakers on another day or device than its ratios say.",
            *(data, summary["speakers_with_sessions"], summary["speakers"]),
        )
