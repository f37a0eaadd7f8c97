"""A pipeline with its enrolments, applied to a trial list."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mpitrain.errors import InputError
from mpitrain.evaluation.speakers import warn_of_shared_speakers
from mpitrain.formats.embeddings import (
    Embeddings,
    models_of,
    read_embeddings,
    require_speech_only,
    vector_files,
    with_seconds,
)
from mpitrain.formats.enrolment import Enrolment, read_counts
from mpitrain.formats.origin import digest
from mpitrain.formats.trials import Trials
from mpitrain.scoring.backend import read_backend
from mpitrain.scoring.fusion import Fusion
from mpitrain.scoring.methods import ScoredModel, choose_pipeline, with_calibration_file
from mpitrain.scoring.pipeline import Cohort, Pipeline, Voices
from mpitrain.scoring.plda import speaker_means

log = logging.getLogger(__name__)

DEFAULT_TOP = 300
ARCHIVE_SUFFIXES = (".ark", ".scp", ".npz")


@dataclass(frozen=True)
class System:
    pipeline: Pipeline
    dim: int | None = None
    """Of the embeddings that it takes, unless any will do."""
    enrolment: Enrolment = Enrolment()
    cohort: Embeddings | None = None
    base_vectors: Embeddings | None = None

    def __post_init__(self) -> None:
        scorer = self.pipeline.scorer
        if isinstance(scorer, Fusion):
            if self.base_vectors is None:
                raise InputError(
                    "--base-vectors: this is a piggyback model, whose score includes that of an existing "
                    "system. Give that system's vectors."
                )
            self.base_vectors.require_dim(scorer.base_dim, "the model's base system")
        elif self.base_vectors is not None:
            raise InputError(
                "--base-vectors: only a piggyback model's dplda score uses them. Leave them out."
            )
        if self.enrolment.embeddings is not None and self.dim:
            self.enrolment.embeddings.require_dim(self.dim, "the model or backend")

    def with_cohort(self, cohort: Embeddings, top: int) -> "System":
        if self.pipeline.calibration:
            raise InputError(
                "--cohort: an adapted model is calibrated for its own scoring. Leave the cohort out, or give "
                "--method to score without the adaptation."
            )
        if len(cohort.ids) < 2:
            raise InputError(f"{cohort.place}: one vector has no spread. Use a larger cohort.")
        cohort.require_dim(self.dim or cohort.dim, "the model or backend")
        top = min(top, len(cohort.ids))
        described = f"the top {top} of {digest([cohort.vectors[np.argsort(cohort.ids)]])}"
        vectors = self._voices(cohort, np.arange(len(cohort.ids))).vectors
        origin = {**self.pipeline.origin, "cohort": described}
        pipeline = replace(self.pipeline, cohort=Cohort(vectors, top), origin=origin)
        return replace(self, pipeline=pipeline, cohort=cohort)

    def score(self, trials: Trials, embeddings: Embeddings) -> np.ndarray:
        embeddings.require_dim(self.dim or embeddings.dim, "the model or backend")
        for other in self.enrolment.embeddings, self.cohort:
            if other is not None:
                other.require_dim(embeddings.dim, embeddings.place)
        source = self.enrolment.embeddings or embeddings
        rows, owners = self.enrolment.members(trials, source.index, source.place)
        test_rows = trials.find(trials.test, embeddings.index, embeddings.place)
        if self.enrolment.listing is None and source is embeddings:
            # Most lists have an utterance on both sides, and it is then projected and normalised once.
            both, places = np.unique(np.concatenate([rows, test_rows]), return_inverse=True)
            enrol = test = self._voices(embeddings, both)
            pairs = places[trials.enrol.codes], places[len(rows) :][trials.test.codes]
        else:
            enrol = self._enrolled(source, rows, owners)
            test = self._voices(embeddings, test_rows)
            pairs = trials.enrol.codes, trials.test.codes
        if self.cohort is not None:
            used = {source.ids[row] for row in rows.tolist()}
            used |= {embeddings.ids[row] for row in test_rows.tolist()}
            warn_of_shared_speakers(self.cohort, trials, used)
        scores = self.pipeline.score_pairs(enrol, test, pairs)
        if self.pipeline.cohort and np.isnan(scores).any():
            trial = np.isnan(scores).argmax()
            first, second = (ids.names[ids.codes[trial]] for ids in (trials.enrol, trials.test))
            raise InputError(
                f"{self.cohort.place if self.cohort else 'the model'}: the highest cohort scores of "
                f"{first!r} or {second!r} are all equal. Use a cohort of different speakers, and embeddings "
                "that are not zero."
            )
        if refused := np.count_nonzero(self.pipeline.refused(enrol, test, pairs)):
            log.warning(
                f"{trials.path}: {refused:,} of its {len(trials):,} trials have a side with less than "
                f"{self.pipeline.least_seconds:.2f} s of speech, and count as no evidence."
            )
        return scores

    def _voices(self, embeddings: Embeddings, rows: np.ndarray) -> Voices:
        is_all = np.array_equal(rows, np.arange(len(embeddings.ids)))
        vectors = embeddings.vectors if is_all else embeddings.vectors[rows]
        if self.base_vectors is not None:
            base_rows = self.base_vectors.rows([embeddings.ids[row] for row in rows], embeddings.place)
            vectors = np.hstack([vectors, self.base_vectors.vectors[base_rows]])
        return Voices.single(vectors, embeddings.seconds_of(rows))

    def _enrolled(self, source: Embeddings, rows: np.ndarray, owners: np.ndarray) -> Voices:
        voices = self._voices(source, rows)
        if self.enrolment.listing:
            means, counts = speaker_means(voices.vectors, owners)
            return Voices(means, np.bincount(owners, voices.seconds), counts)
        if self.enrolment.counts is not None:
            return voices._replace(counts=self.enrolment.counts[rows])
        return voices


@dataclass(frozen=True)
class SystemOptions:
    """The options of `score` and `eval` that describe a system."""

    method: str | None
    backend: Path | None
    calibration: Path | None
    enrol: Sequence[Path]
    cohort: Path | None
    cohort_top: int | None
    base_vectors: Sequence[Path]
    allow_commands: bool

    @property
    def files(self) -> list[Path | None]:
        return [self.backend, self.cohort, self.calibration, *self.enrol, *self.base_vectors]

    def load(self, model: ScoredModel | None, vectors: Path | None = None) -> System:
        """The system for a model, if any, and the file of vectors that it will score, if any."""
        archives = [path for path in self.enrol if path.suffix in ARCHIVE_SUFFIXES]
        listings = [path for path in self.enrol if path not in archives]
        if len(listings) > 1:
            raise InputError(
                "--enrol: two lists are given. Join them, or name the archive .ark, .scp or .npz."
            )
        if self.cohort_top is not None and (self.cohort_top < 2 or not self.cohort):
            raise InputError(
                "--cohort-top: it needs --cohort, and at least 2 scores. Correct it or leave it out."
            )
        pipeline = choose_pipeline(
            self.method, model, self.backend, models_of(vectors, *archives, self.cohort)
        )
        if pipeline.calibration:
            require_speech_only(vectors, *archives)
        dim = model.dim if model else None
        if self.backend:
            dim = read_backend(self.backend).dim
        enrolment = self._enrolment(pipeline, archives, listings[0] if listings else None)
        system = System(pipeline, dim, enrolment, base_vectors=self._read(self.base_vectors))
        if cohort := self._read([self.cohort] if self.cohort else []):
            system = system.with_cohort(cohort, self.cohort_top or DEFAULT_TOP)
        return replace(system, pipeline=with_calibration_file(system.pipeline, self.calibration))

    def _read(self, paths: Sequence[Path]) -> Embeddings | None:
        return read_embeddings(*paths, allow_commands=self.allow_commands) if paths else None

    def _enrolment(self, pipeline: Pipeline, archives: list[Path], listing: Path | None) -> Enrolment:
        embeddings = self._read(archives)
        if embeddings and pipeline.uses_seconds:
            embeddings = with_seconds(embeddings, *archives)
        if (
            embeddings
            and not listing
            and (pipeline.uses_seconds or (self.backend and pipeline.name == "plda"))
        ):
            files = [file for path in archives for file in vector_files(path)]
            return Enrolment(embeddings, counts=read_counts(files, embeddings.ids))
        return Enrolment(embeddings, listing)
