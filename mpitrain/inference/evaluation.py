"""`mpitrain eval`: embed the utterances that a trial list needs, score it, and keep the result."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.evaluation.bootstrap import evaluate
from mpitrain.evaluation.metrics import Cost
from mpitrain.evaluation.results import MadeFrom, keep_evaluation
from mpitrain.evaluation.speakers import trial_speakers
from mpitrain.formats.embeddings import Embeddings
from mpitrain.formats.ids import numbered
from mpitrain.formats.labels import TRUE_LABELS_NEEDED, from_a_model
from mpitrain.formats.trials import Trials, claim_scores, read_trials, write_scores
from mpitrain.inference.folder import find_model, model_identity, read_model
from mpitrain.inference.job import EmbeddingJob
from mpitrain.inference.shards import Embedded
from mpitrain.inference.sources import Source
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.kaldi.datadir import DataDir, read_data_dir
from mpitrain.kaldi.tables import spellings
from mpitrain.scoring.system import System, SystemOptions
from mpitrain.text import and_more

log = logging.getLogger(__name__)


def evaluate_model(
    job: EmbeddingJob,
    options: SystemOptions,
    trial_file: Path | None,
    utt2spk: Path | None,
    costs: Sequence[Cost],
    score_file: Path | None,
    speech_only: bool,
    comm: Comm,
) -> dict[str, Any] | None:
    """Collective. Returns the metrics on rank 0."""
    needed = []
    result = None
    trial_file = trial_file or job.data / "trials"
    with comm.together():
        stored = read_model(job.model, job.allow_code)
        speech_only = job.is_speech_only(stored, speech_only)
        if comm.rank == 0:
            system = options.load(stored)
            data = read_data_dir(job.data, job.allow_commands, need_speakers=False)
            if trial_file.is_dir():
                raise InputError(f"{trial_file}: this is a folder. Name one of its lists with --trials.")
            trials = _truly_labelled(system, read_trials(trial_file), data)
            targets = trials.targets()
            made_from = MadeFrom.of(model_identity(job.model)[0], [job.data, *options.enrol], trials)
            needed = _needed_utterances(system, trials, data.ids, job.data).tolist()
            speakers = trial_speakers(trials, utt2spk, job.data)
            names = [data.speakers[i] if data.speakers else "unknown" for i in needed]
            consequence = "so these figures flatter the model. Evaluate on other speakers."
            warn_of_trained_speakers(data.path, names if data.speakers else [], stored.classes, consequence)
            if score_file:
                score_file = claim_scores(score_file, [trial_file, *data.files, job.model, *options.files])
    results = job.model / "eval" if find_model(job.model) != job.model else None
    heartbeats = results if os.access(job.model, os.W_OK) else None
    with job.start(stored, comm, heartbeats, speech_only=speech_only) as source:
        embedded = source.embed_on_ranks(np.array(comm.share(needed)), comm)
        with comm.together(), activity.long_job():
            if comm.rank == 0:
                embeddings = _as_embeddings(source, embedded, needed, bool(system.pipeline.calibration))
                scores = system.score(trials, embeddings)
                method = system.pipeline.name
                result = evaluate(scores, targets, costs, speakers) | {"method": method}
                if score_file:
                    write_scores(score_file, trials, scores, system.pipeline.origin)
                if results:
                    name = _result_name(job.data, trial_file, options, method)
                    keep_evaluation(results, name, made_from, result, scores, targets, embeddings, names)
                log.info("%s on %s, scored by %s:", job.model, trial_file, method)
    return result


def _truly_labelled(system: System, trials: Trials, data: DataDir) -> Trials:
    """Without the trials of utterances whose speaker a model gave."""
    by_model = from_a_model(data.path, data.ids)
    if not by_model.any():
        return trials
    known = numbered(data.ids)
    doubtful = by_model[trials.find(trials.test, known, data.path)][trials.test.codes]
    if system.enrolment.embeddings is None:
        members, owners = system.enrolment.members(trials, known, data.path)
        doubtful |= (np.bincount(owners, by_model[members]) > 0)[trials.enrol.codes]
    if doubtful.any():
        problem = f"{trials.path}: {doubtful.sum():,} of its {len(trials):,} trials rest on a model's labels"
        if len(np.unique(trials.targets()[~doubtful])) < 2:
            raise InputError(f"{problem}, and the rest measure nothing. {TRUE_LABELS_NEEDED}")
        log.warning("%s, and are left out.", problem)
    return trials.only(~doubtful)


def _result_name(data: Path, trials: Path, options: SystemOptions, method: str) -> tuple[str, str]:
    """The names of the test and the method. `test` and `trials` are common names, so they get a folder."""
    data = Path(os.path.abspath(data))
    words = list(data.parts[1:][-2:])
    if os.path.realpath(trials) != os.path.realpath(data / "trials"):
        words += Path(os.path.abspath(trials)).parts[1:][-2 if trials.name == "trials" else -1 :]
    suffix = ("-asnorm" if options.cohort else "") + ("-calibrated" if options.calibration else "")
    return "-".join(words), method + suffix


def _needed_utterances(system: System, trials: Trials, ids: list[str], data: Path) -> np.ndarray:
    """The positions in `ids` that scoring will ask for. A missing one is an error before any is embedded."""
    known = numbered(ids)
    needed = trials.find(trials.test, known, data)
    if (separate := system.enrolment.embeddings) is None:
        needed = np.concatenate([needed, system.enrolment.members(trials, known, data)[0]])
    else:
        system.enrolment.members(trials, separate.index, separate.place)
    needed = np.unique(needed)
    if system.base_vectors is not None:
        system.base_vectors.rows([ids[utterance] for utterance in needed], data)
    return needed


def _as_embeddings(source: Source, embedded: Embedded, needed: list[int], gives_ratios: bool) -> Embeddings:
    """Leaving out the trials of a failed utterance would flatter the result.

    So it is an error, except that one without speech counts as no evidence where the scores are ratios.
    """
    excused = set(embedded.speechless if gives_ratios else ())
    if failed := {i: reason for i, reason in embedded.failed.items() if i not in excused}:
        name, reason = next(iter(source.reasons(failed).items()))
        raise InputError(
            f"{source.path}: the trials need {name!r}{and_more(len(failed))}, which cannot be embedded: "
            f"{reason}\nRepair it, or remove its trials."
        )
    vectors = np.zeros((len(needed), source.embedder.dim), np.float32)
    seconds = np.full(len(needed), 1e-6)
    rows = np.searchsorted(needed, embedded.spans[:, 0])
    vectors[rows] = embedded.vectors
    seconds[rows] = embedded.seconds
    return Embeddings(str(source.path), [source.id(i) for i in needed], vectors, seconds)


def warn_of_trained_speakers(data: Path, speakers: list[str], classes: list[str], consequence: str) -> None:
    trained = {form for name in classes for form in spellings(name)}
    if known := sorted(trained.intersection(speakers)):
        log.warning(
            "%s: by their names, %d of its %d speakers, such as %r, are among the model's classes. Speakers "
            "that it was trained on score better than new ones, %s",
            *(data, len(known), len(set(speakers)), known[0], consequence),
        )
