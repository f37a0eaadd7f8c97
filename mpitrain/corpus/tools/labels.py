"""Who speaks in each utterance, and in which session: what a fair cut and a fair trial depend on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mpitrain.formats.ids import Numbering
from mpitrain.kaldi.datadir import DataDir


@dataclass(frozen=True)
class Labels:
    """Numbers from 0, for each utterance."""

    speakers: np.ndarray
    originals: np.ndarray
    sessions: np.ndarray
    """Equal for equal session ids, also of different speakers. Where none is stated, the speaker's."""
    has_session: np.ndarray
    people: np.ndarray
    """Speakers that share an original, such as speed-changed copies, are one person."""
    sittings: np.ndarray
    """One person's session, with its copies."""
    units: np.ndarray
    """What the two sides of any target pair differ in: the sitting, or the original if a person has one."""


def numbers(names: Sequence[str]) -> np.ndarray:
    return Numbering().numbers(names).astype(np.int64)


def has_several(groups: np.ndarray, parts: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each group, whether its rows `among` lie in more than one part."""
    size = parts.max() + 1
    return np.bincount(np.unique(groups[among] * size + parts[among]) // size, minlength=groups.max() + 1) > 1


def _linked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Number the groups of utterances that are joined through an equal `a` or an equal `b`."""
    size = a.max() + b.max() + 2
    links = coo_array((np.ones(len(a), bool), (a, b + a.max() + 1)), (size, size))
    return connected_components(links, directed=False)[1][a].astype(np.int64)


def label(data: DataDir) -> Labels:
    names = data.speakers or []
    speakers, originals, sessions = map(numbers, (names, data.originals or data.ids, data.sessions or names))
    people = _linked(speakers, originals)
    sittings = _linked(np.unique(people * len(people) + sessions, return_inverse=True)[1], originals)
    several = has_several(people, sittings, np.arange(len(data)))
    units = np.where(several[people], sittings, len(sittings) + originals)
    has_session = np.fromiter(map(bool, data.stated_sessions()), bool, len(data))
    return Labels(speakers, originals, sessions, has_session, people, sittings, units)
