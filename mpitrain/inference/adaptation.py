"""`mpitrain adapt`: fit a model's scoring and calibration to labelled speakers."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.formats.labels import TRUE_LABELS_NEEDED, from_a_model
from mpitrain.formats.ours import is_adapted_model_file
from mpitrain.inference.cuts import as_cuts, embed_cuts, labels_of
from mpitrain.inference.evaluation import warn_of_trained_speakers
from mpitrain.inference.folder import FILES, read_model, require_audio_is_enough, write_model
from mpitrain.inference.job import EmbeddingJob
from mpitrain.inference.sources import SpeechOnly
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.kaldi.datadir import DataDir, read_data_dir
from mpitrain.output import claim_folder
from mpitrain.scoring.adaptation.choice import FEWEST_SPEAKERS, FEWEST_TO_CHOOSE, fit_adapted
from mpitrain.scoring.adaptation.pairing import Labelled, choose_utterances
from mpitrain.text import plural

log = logging.getLogger(__name__)

ADAPTED = "adapted"
UTTERANCES_PER_SPEAKER = 16
"""The error of a calibration comes from having few speakers, and more of their speech adds little."""
ADVICE = (
    f"Give recordings of {2 * FEWEST_TO_CHOOSE} speakers or more, from two sessions each, and check utt2spk."
)


def adapt(job: EmbeddingJob, out_dir: Path, method: str | None, comm: Comm) -> dict[str, Any] | None:
    """Collective. Returns what `fit_adapted` found, on rank 0."""
    chosen = []
    summary = None
    with comm.together():
        stored = read_model(job.model, job.allow_code)
        own = stored.pipelines.get("plda" if stored.scoring_method == "plda" else "dplda")
        own = own or stored.pipelines.get("plda")
        if own:
            require_audio_is_enough(own, job.model, "adapt")
        elif method == "head":
            raise InputError("--method head: this model has no DPLDA head or PLDA. Use another method.")
        if comm.rank == 0:
            claim_folder(out_dir, dict.fromkeys(FILES, is_adapted_model_file), [job.model, job.data])
            data = read_data_dir(job.data, job.allow_commands)
            labels = labels_of(data)
            true = _truly_labelled(data, labels)
            if len(labels.by_speaker) < FEWEST_SPEAKERS:
                raise InputError(
                    f"{job.data}: it has only {plural(len(labels.by_speaker), 'speaker')}. {ADVICE}"
                )
            consequence = "which makes the calibration too confident. Adapt on other speakers."
            warn_of_trained_speakers(data.path, data.speakers or [], stored.classes, consequence)
            chosen = true[choose_utterances(labels[true], UTTERANCES_PER_SPEAKER)].tolist()
    with job.start(stored, comm, None, need_speakers=True, speech_only=job.has_audio(stored)) as source:
        embedded = embed_cuts(source, np.array(comm.share(chosen)), stored.frontend.frame_shift, comm)
        with comm.together(), activity.long_job():
            if comm.rank == 0:
                source.warn_of_failures(embedded)
                cuts = as_cuts(source, embedded, labels)
                try:
                    adapted, summary = fit_adapted(cuts, stored.weights["embedding.mean"], own, method)
                except InputError as error:
                    raise InputError(f"{job.data}: {error}. {ADVICE}") from None
                _warn_of_thin_data(job.data, summary)
                model = replace(
                    stored, scoring_method=ADAPTED, pipelines={**stored.pipelines, ADAPTED: adapted}
                )
                detector = source.listener.load_detector().content if isinstance(source, SpeechOnly) else None
                write_model(out_dir, model, detector)
    return summary


def _truly_labelled(data: DataDir, labels: Labelled) -> np.ndarray:
    true = np.flatnonzero(~from_a_model(data.path, data.ids))
    if len(true) < len(data):
        problem = f"{data.path}: a model labelled {len(data) - len(true):,} of its {len(data):,} utterances"
        if len(np.unique(labels.speaker[true])) < FEWEST_SPEAKERS:
            raise InputError(
                f"{problem}, and {FEWEST_SPEAKERS} speakers need true labels. {TRUE_LABELS_NEEDED}"
            )
        log.warning("%s. Only the others are used.", problem)
    return true


def _warn_of_thin_data(data: Path, summary: dict[str, Any]) -> None:
    if summary["speakers"] < FEWEST_TO_CHOOSE:
        log.warning("%s: with %d speakers, the calibration is rough. %s", data, summary["speakers"], ADVICE)
    if not summary["across_sessions"]:
        log.warning(
            "%s: by utt2session, %d of %d speakers have several sessions, so target pairs may share one. "
            "The model will then miss more speakers on another day or device than its ratios say.",
            *(data, summary["speakers_with_sessions"], summary["speakers"]),
        )
