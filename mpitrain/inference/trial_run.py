"""What `mpitrain eval` does around scoring: embed what the trials need, and keep the result for reports."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import replacing, write_atomically
from mpitrain.inference.extraction import explain_failures
from mpitrain.scoring.embeddings import Embeddings
from mpitrain.scoring.ids import numbered
from mpitrain.scoring.system import System
from mpitrain.scoring.trials import Trials

if TYPE_CHECKING:
    from mpitrain.data.corpus import Corpus

log = logging.getLogger(__name__)

KEPT_EMBEDDINGS, KEPT_A_SPEAKER = 2000, 50


def needed_utterances(system: System, trials: Trials, ids: list[str], data: Path) -> np.ndarray:
    """The positions in `ids` that scoring will ask for. Whatever is missing is an error now, not later."""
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


def refuse_failures(corpus: Corpus, failed: dict[int, str]) -> None:
    """Leaving their trials out would flatter the result."""
    if failed:
        name, reason = next(iter(explain_failures(corpus, failed).items()))
        more = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise InputError(
            f"{corpus.path}: the trials need {name!r}{more}, which cannot be embedded: {reason}\n"
            "Mend it, or remove its trials.",
            everywhere=True,
        )


def keep_result(
    stem: Path,
    result: dict[str, Any],
    scores: np.ndarray,
    targets: np.ndarray,
    embeddings: Embeddings,
    speakers: list[str],
) -> None:
    """Write `stem`.npz and `stem`.json. `speakers` are those of the embeddings, of which a sample is kept."""
    groups: dict[str, list[int]] = {}
    for row, speaker in enumerate(speakers):
        groups.setdefault(speaker, []).append(row)
    limit = KEPT_A_SPEAKER if len(speakers) > KEPT_EMBEDDINGS and len(groups) > 1 else None
    rows = [row for group in groups.values() for row in group[:limit]][:KEPT_EMBEDDINGS]
    vectors, names = embeddings.vectors[rows], np.array(speakers)[rows]
    try:
        stem.parent.mkdir(exist_ok=True)
        with replacing(Path(f"{stem}.npz")) as file:
            np.savez(file, scores=scores, targets=targets, embeddings=vectors, speakers=names)
        write_atomically(Path(f"{stem}.json"), json.dumps(result, indent=2) + "\n")
    except OSError as error:
        log.info("The scores are not kept for `mpitrain report`: %s: %s.", stem.parent, error.strerror)
