"""A data directory's tables as the arrays of a cache entry."""

from collections.abc import Iterable, Sequence

import numpy as np

from mpitrain.data.cache import Entry
from mpitrain.kaldi.datadir import DataDir
from mpitrain.kaldi.locations import Location, Locations


class StoredLocations:
    """A column of locations that every rank maps into memory."""

    def __init__(self, entry: Entry, name: str) -> None:
        self._paths, self._commands = entry.texts(f"{name}.paths"), entry.array(f"{name}.commands")
        self.file_numbers, self._offsets = entry.array(f"{name}.files"), entry.array(f"{name}.offsets")
        self._ranges = entry.array(f"{name}.ranges") if entry.has(f"{name}.ranges") else None
        self._last = -1, "", False

    def __getitem__(self, i: int) -> Location:
        number, path, command = self._last
        if (wanted := self.file_numbers.item(i)) != number:
            _, path, command = self._last = wanted, self._paths[wanted], self._commands.item(wanted)
        if self._ranges is None:
            return Location(path, self._offsets.item(i), None, None, command)
        top, bottom, left, right = self._ranges[i].tolist()
        rows, columns = (top, bottom) if top >= 0 else None, (left, right) if left >= 0 else None
        return Location(path, self._offsets.item(i), rows, columns, command)


def save_locations(entry: Entry, name: str, column: Locations) -> None:
    entry.save_texts(f"{name}.paths", (path for path, _ in column.files))
    entry.save(f"{name}.commands", np.array([command for _, command in column.files], bool))
    entry.save(f"{name}.files", column.file_numbers)
    entry.save(f"{name}.offsets", column.offsets)
    if column.ranges is not None:
        entry.save(f"{name}.ranges", column.ranges)


def _first_with_same(names: Iterable[str]) -> np.ndarray:
    """For each name, the position where it first occurs."""
    first: dict[str, int] = {}
    return np.fromiter((first.setdefault(name, i) for i, name in enumerate(names)), np.int32)


def _speaker_numbers(speakers: Sequence[str]) -> tuple[list[str], np.ndarray]:
    numbers = {name: number for number, name in enumerate(sorted(set(speakers)))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, speakers), np.int32, len(speakers))


def save_identities(entry: Entry, data: DataDir) -> None:
    """Ids, speakers, originals and recordings."""
    entry.save_texts("ids", data.ids)
    alone = np.arange(len(data), dtype=np.int32)
    speakers, labels = _speaker_numbers(data.speakers) if data.speakers else ([], alone)
    entry.save_texts("speakers", speakers)
    entry.save("labels", labels)
    originals = _first_with_same(data.originals) if data.originals else alone
    entry.save("originals", originals)
    # A copy was recorded when its original was, whatever file it is kept in.
    entry.save("recordings", (_first_with_same(data.sessions) if data.sessions else alone)[originals])
