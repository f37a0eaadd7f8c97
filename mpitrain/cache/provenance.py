"""The files that a cache entry was made from, and whether their content is still the same.

Timestamps only save the reading: when they have changed, checksums decide. So `chmod`, `touch` or a new hard
link rebuilds nothing, and a file that is rewritten with its old size and date is still noticed.
"""

import functools
import hashlib
import json
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from mpitrain.cache.access import touch
from mpitrain.cache.entries import Entry
from mpitrain.files import write_atomically
from mpitrain.job.activity import activity

BLOCK = 2**16


def files_behind(path: str, command: bool, base: Path) -> list[str]:
    """The files whose change would change an scp entry. For a command, the words that may be paths."""
    if command:
        return [word.strip("'\"") for word in path.split() if "/" in word or "." in word]
    return [path] if os.path.isabs(path) else [path, str(base.absolute() / path)]


def _status(path: str) -> tuple[int, int, int, int]:
    """The file's type, size and timestamps. Zeros if it is absent."""
    activity.beat()
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0, 0, 0, 0
    return stat.S_IFMT(status.st_mode), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=16)  # Many entries in a row may be made from one long file.
def _checksum(path: str, status: tuple[int, int, int, int], most: int) -> bytes:
    kind, size, modified, _ = status
    # Only the date can tell of a change in what is not read.
    digest = hashlib.sha256(b"%d %d" % (kind, modified if kind == stat.S_IFDIR or size > most else 0))
    if kind == stat.S_IFREG:
        with open(path, "rb", buffering=0) as file:
            block = min(BLOCK, most)
            for start in range(0, size, block * max(-(-size // most), 1)):
                digest.update(os.pread(file.fileno(), block, start))
                activity.beat()
    return digest.digest()


def _stamp(paths: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(b"%d %d %d %d;" % _status(path))
    return digest.hexdigest()[:32]


def _content(paths: Sequence[str], most: int) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            digest.update(_checksum(path, _status(path), most))
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()


def record_sources(entry: Entry, name: str, files: Iterable[str | Path], most: int = 2**62) -> None:
    """Call it before the files are read. A file above `most` bytes is known by its date and a sample."""
    paths = list(dict.fromkeys(map(str, files)))
    record = {"paths": paths, "most": most, "stamp": _stamp(paths), "content": _content(paths, most)}
    write_atomically(entry.folder / f"{name}.sources", json.dumps(record))


def copy_sources(entry: Entry, name: str, to: Entry) -> None:
    """For another entry that is made from the same reading of the files."""
    write_atomically(to.folder / f"{name}.sources", (entry.folder / f"{name}.sources").read_bytes())


def sources_unchanged(entry: Entry, name: str) -> bool:
    record = json.loads((entry.folder / f"{name}.sources").read_bytes())
    stamp = _stamp(record["paths"])
    confirmed = entry.folder / f".{name}.{stamp}"
    if stamp == record["stamp"] or confirmed.exists():
        return True
    if _content(record["paths"], record["most"]) != record["content"]:
        return False
    touch(confirmed)
    return True
