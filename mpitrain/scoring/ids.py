"""Numbering the ids of a list, and finding them among those of another file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat

import numpy as np

from mpitrain.kaldi.tables import spellings

AUDIO_SUFFIX = re.compile(r"\.(wav|flac|m4a|mp3|ogg|opus|sph|aac|mp4)$", re.IGNORECASE)


class Numbering:
    """Numbers names from 0 as they first appear.

    Names are told apart by their 64-bit hashes, since sorting those is several times as fast as a large
    dict. That two of a million names share one has a chance of 3e-8.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._hashes, self._numbers = np.empty(0, np.int64), np.empty(0, np.int32)

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        hashes, which = np.unique(np.fromiter(map(hash, names), np.int64, len(names)), return_inverse=True)
        places = np.searchsorted(self._hashes, hashes)
        known = places < len(self._hashes)
        known[known] = self._hashes[places[known]] == hashes[known]
        numbers = np.empty(len(hashes), np.int32)
        numbers[known] = self._numbers[places[known]]
        if not known.all():
            first = np.full(len(hashes), len(names))
            np.minimum.at(first, which, np.arange(len(names)))
            rows = np.sort(first[~known])
            numbers[which[rows]] = len(self.names) + np.arange(len(rows))
            self.names += map(names.__getitem__, rows.tolist())
            self._hashes = np.insert(self._hashes, places[~known], hashes[~known])
            self._numbers = np.insert(self._numbers, places[~known], numbers[~known])
        return numbers[which]


def _spellings(name: str) -> Iterator[str]:
    """Trial lists name files, `id1/a/1.wav`, where data directories have ids, `id1-a-1`."""
    for text in spellings("_".join(name.split())):
        stem = AUDIO_SUFFIX.sub("", text).replace("\\", "/").removeprefix("./")
        yield from (text, stem, stem.replace("/", "-"), f"{stem}.wav")
        # CN-Celeb's `test/id1-singing-1.wav`, and LibriSpeech's `19/198/19-198-0001.flac`. The last part
        # of any other path would be ambiguous.
        *folders, last = stem.split("/")
        if len(folders) == 1 or last.startswith("-".join([*folders, ""])):
            yield last


def match_ids(names: Sequence[str], known: Mapping[str, int]) -> np.ndarray:
    """Each name's number in `known`, or -1. Other spellings count only where the exact one is absent."""
    found = np.fromiter(map(known.get, names, repeat(-1)), np.int64, len(names))
    for index in np.flatnonzero(found < 0).tolist():
        found[index] = next((known[other] for other in _spellings(names[index]) if other in known), -1)
    return found


def numbered(names: Sequence[str]) -> dict[str, int]:
    return dict(zip(names, range(len(names)), strict=True))
