"""Whose voices the trials hold, which the confidence intervals need."""

import logging
from pathlib import Path

import numpy as np

from mpitrain.kaldi.tables import read_table
from mpitrain.scoring.ids import Numbering, match_ids
from mpitrain.scoring.trials import Trials

log = logging.getLogger(__name__)


def trial_speakers(trials: Trials, utt2spk: Path | None, beside: Path) -> np.ndarray | None:
    """The speakers [2, trials] of both sides, numbered from 0, or None where they are not known.

    They come from the given utt2spk, else from the one in the folder `beside`, else from paths such as
    `speaker/video/1.wav`. An enrolment id that is no utterance has the speaker of its target trials.
    """
    targets, numbering = trials.targets(), Numbering()
    source = utt2spk or beside / "utt2spk"
    if utt2spk or source.is_file():
        table = read_table(source)
        known = dict(zip(table, numbering.numbers(list(table.values())).tolist(), strict=True))
        test = trials.find(trials.test, known, source) if utt2spk else match_ids(trials.test.names, known)
        enrol = match_ids(trials.enrol.names, known)
    elif all("/" in name for name in trials.test.names):
        folders = ([name.partition("/")[0] for name in side.names] for side in (trials.enrol, trials.test))
        enrol, test = map(numbering.numbers, folders)
    else:
        return None
    if (test < 0).any():
        log.info("No confidence intervals: %s lacks some of the trials' ids.", source)
        return None
    unknown = enrol < 0
    enrol[unknown] = len(numbering.names) + np.arange(unknown.sum())
    telling = targets & unknown[trials.enrol.codes]
    enrol[trials.enrol.codes[telling]] = test[trials.test.codes[telling]]
    renumbered = np.unique(np.concatenate([enrol, test]), return_inverse=True)[1].astype(np.int32)
    speakers = np.stack([renumbered[trials.enrol.codes], renumbered[len(enrol) :][trials.test.codes]])
    wrong = (speakers[0] == speakers[1]) != targets
    if wrong.mean() > 0.01:
        place = trials.place(int(np.argmax(wrong)))
        log.warning("No confidence intervals: the ids' speakers contradict the labels, first at %s.", place)
        return None
    return speakers
