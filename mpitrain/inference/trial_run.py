"""The utterances that `mpitrain eval` must embed for its trials."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.errors import InputError
from mpitrain.inference.extraction import explain_failures
from mpitrain.scoring.ids import numbered
from mpitrain.scoring.system import System
from mpitrain.scoring.trials import Trials

if TYPE_CHECKING:
    from mpitrain.data.corpus import Corpus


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
