"""The gallery file: the embeddings of enrolled speakers' utterances, and which network made them."""

import fcntl
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from mpitrain.errors import InputError
from mpitrain.files import replacing
from mpitrain.kaldi.tables import shorten
from mpitrain.output import Inputs, begins, claim_file
from mpitrain.scoring.decisions import Voices

FORMAT = 1
is_gallery = begins(r"(?s)PK\x03\x04.{26}gallery\.npy")
SAME_UTTERANCE = 1e-4
"""Embeddings of one recording differ by less, relative to their largest value, on any machine."""
_DAMAGE = OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, RuntimeError, BadZipFile


@dataclass
class StoredGallery:
    model: str
    """The network's digest."""
    speakers: dict[str, np.ndarray] = field(default_factory=dict)
    """A row for each utterance: its embedding, then its seconds of speech. No scorer has touched them."""

    def add(self, name: str, vectors: np.ndarray, seconds: np.ndarray) -> int:
        """Returns how many of the utterances are new. One that the speaker has already counts once."""
        name, new = unicodedata.normalize("NFC", name), np.column_stack([vectors, seconds]).astype(np.float32)
        known = self.speakers.get(name, new[:0])
        rows, count = np.concatenate([known, new]), len(known)
        for row in new:
            differences = np.abs(rows[:count, :-1] - row[:-1]).max(axis=1)
            if not (differences <= SAME_UTTERANCE * np.abs(row[:-1]).max()).any():
                rows[count], count = row, count + 1
        self.speakers[name] = rows[:count]
        return count - len(known)

    def remove(self, names: Iterable[str], place: object) -> None:
        """All of them, or none."""
        names = dict.fromkeys(unicodedata.normalize("NFC", name) for name in names)
        for name in names:
            if name not in self.speakers:
                raise InputError(f"{place}: it has no speaker {shorten(name)}. Check the name.")
        for name in names:
            del self.speakers[name]

    def voices(self) -> Voices:
        counts = np.array([len(rows) for rows in self.speakers.values()])
        sums = np.stack([rows.sum(axis=0, dtype=np.float64) for rows in self.speakers.values()])
        sums[:, :-1] /= counts[:, None]
        return Voices(sums[:, :-1], sums[:, -1], counts)


def require_gallery(path: Path) -> None:
    if not path.is_file():
        cause = "this is no file" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}. Give a gallery from `mpitrain enrol`.")


def read_gallery(path: Path, model: str | None = None) -> StoredGallery:
    """With `model`, a network's digest, the gallery of any other network is refused."""
    require_gallery(path)
    try:
        with open(path, "rb") as file, np.load(file) as arrays:
            record = json.loads(arrays["gallery"].tobytes())
            if record["format"] > FORMAT:
                raise InputError(
                    f"{path}: a gallery of format {record['format']}, and this version reads up to {FORMAT}. "
                    "Upgrade mpitrain."
                )
            rows, ends = arrays["utterances"], np.cumsum([0, *record["speakers"].values()]).tolist()
            if rows.ndim != 2 or len(rows) != ends[-1] or 0 in np.diff(ends):
                raise ValueError
            speakers = {name: rows[ends[i] : ends[i + 1]] for i, name in enumerate(record["speakers"])}
            gallery = StoredGallery(record["model"], speakers)
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}. Change its permissions.") from None
    except _DAMAGE:
        raise InputError(
            f"{path}: damaged, or not a gallery. Copy it again, or enrol into a new one."
        ) from None
    if model not in (None, gallery.model):
        raise InputError(
            f"{path}: its speakers were enrolled with another model (weights {gallery.model}, not {model}). "
            "Use that model, or enrol them into a new gallery."
        )
    return gallery


def claim_gallery(path: Path, inputs: Inputs = ()) -> Path:
    return claim_file(path, "a gallery", is_gallery, inputs)


def existing_or_new(path: Path, model: str) -> StoredGallery:
    is_new = not path.exists() or (path.is_file() and not path.stat().st_size)
    return StoredGallery(model) if is_new else read_gallery(path, model)


@contextmanager
def one_at_a_time(path: Path) -> Iterator[None]:
    """Of two changes made at once, one would be lost. The file is replaced, so its folder is locked."""
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_gallery(path: Path, gallery: StoredGallery) -> None:
    counts = {name: len(rows) for name, rows in gallery.speakers.items()}
    record = json.dumps({"format": FORMAT, "model": gallery.model, "speakers": counts}).encode()
    rows = np.concatenate(list(gallery.speakers.values()) or [np.empty((0, 0), np.float32)])
    with replacing(path) as file:
        with suppress(FileNotFoundError):  # Voices are personal data, and their owner may have hidden them.
            os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
        np.savez(file, gallery=np.frombuffer(record, np.uint8), utterances=rows)


def remove_speakers(path: Path, names: Iterable[str]) -> StoredGallery:
    require_gallery(path)
    real = claim_gallery(path)
    with one_at_a_time(real):
        gallery = read_gallery(path)
        gallery.remove(names, path)
        write_gallery(real, gallery)
    return gallery
