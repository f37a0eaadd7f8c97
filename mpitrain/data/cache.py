"""Folders of derived data that all ranks build once and later runs find again.

An entry is built under a private name and renamed when it is whole. It never changes after that, so jobs
can share it without locks. When its sources change, the next generation is built beside it.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.device.memory import format_size, give_back
from mpitrain.errors import InputError
from mpitrain.files import publish, replacing, scratch_folder, write_atomically
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm

FORMAT = 2
"""Part of every key. Raise it when the same files would give another entry."""
MANIFEST = "entry.json"
CHECKED_BYTES, CHECKED_BLOCK = 2**28, 2**16
"""In an entry larger than this, only evenly spread blocks of each file are checksummed."""


def cache_root(setting: str | Path | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mpitrain"
    return Path(os.path.abspath(os.path.expanduser(setting or default)))


def require_disk(root: Path, needed: float, what: str) -> None:
    """Refuse at once what would fill the disk hours later."""
    if needed > (free := shutil.disk_usage(root).free):
        raise InputError(
            f"{root}: {what} would take about {format_size(needed)}, and {format_size(free)} are free. "
            "Set data.cache_dir to a larger disk."
        )


def stamp(paths: Iterable[str | Path]) -> str:
    """A hash that changes when any of the files is written, replaced, created or removed."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            digest.update(b"%d %d %d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except (OSError, ValueError):
            digest.update(b"absent;")
        activity.beat()
    return digest.hexdigest()


class Texts:
    """A column of strings in two arrays."""

    def __init__(self, data: np.ndarray, bounds: np.ndarray) -> None:
        self._data, self._bounds = data.data, bounds

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, i: int) -> str:
        return str(self._data[self._bounds[i] : self._bounds[i + 1]], errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


class Entry:
    """A folder of memory-mapped arrays and other files, with JSON facts about them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def facts(self) -> dict[str, Any]:
        return json.loads((self.folder / MANIFEST).read_bytes())["facts"]

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.npy").exists()

    def array(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    def save(self, name: str, array: np.ndarray) -> None:
        with replacing(self.folder / f"{name}.npy") as file:
            np.save(file, array)

    def join(self, name: str, parts: Sequence[Path]) -> None:
        """Turn files into one array of bytes, without holding it in memory."""
        shape = (sum(part.stat().st_size for part in parts),)
        with replacing(self.folder / f"{name}.npy") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "|u1", "fortran_order": False, "shape": shape}
            )
            for part in parts:
                with open(part, "rb") as source:
                    shutil.copyfileobj(source, file)
                part.unlink()

    def texts(self, name: str) -> Texts:
        return Texts(self.array(name), self.array(f"{name}.bounds"))

    def save_texts(self, name: str, texts: Iterable[str]) -> None:
        data, lengths, remaining = bytearray(), [np.zeros(1, np.int32)], iter(texts)
        while block := [text.encode(errors="surrogateescape") for text in islice(remaining, 2**16)]:
            data += b"".join(block)
            lengths.append(np.fromiter(map(len, block), np.int32))
            activity.beat()
        self.save(name, np.frombuffer(data, np.uint8))
        self.save(f"{name}.bounds", np.cumsum(np.concatenate(lengths), dtype=np.int64))

    def _checksums(self, names: Sequence[str], facts: dict[str, Any]) -> dict[str, list[int]]:
        """Each file's size and CRC."""
        found = {MANIFEST: [zlib.crc32(json.dumps(facts).encode())]}
        for name in names:
            with open(self.folder / name, "rb", buffering=0) as file:
                size, crc = os.fstat(file.fileno()).st_size, 0
                for start in range(0, size, CHECKED_BLOCK * (1 + size * len(names) // CHECKED_BYTES)):
                    crc = zlib.crc32(os.pread(file.fileno(), CHECKED_BLOCK, start), crc)
                    activity.beat()
            found[name] = [size, crc]
        return found

    def seal(self, facts: dict[str, Any]) -> None:
        files = self._checksums(os.listdir(self.folder), facts)
        write_atomically(self.folder / MANIFEST, json.dumps({"files": files, "facts": facts}))

    def is_whole(self) -> bool:
        """Scratch file systems purge old files one by one, and a crash can zero a file but keep its size."""
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            names = [name for name in manifest["files"] if name != MANIFEST]
            return self._checksums(names, manifest["facts"]) == manifest["files"]
        except (OSError, ValueError, KeyError, TypeError):
            return False


@contextmanager
def staging(parent: Path, comm: Comm, advice: str, target: Path | None = None) -> Iterator[Path]:
    """An empty folder for all ranks to fill and rank 0 to rename. Otherwise it is removed. Collective."""
    with ExitStack() as stack:
        name = None
        with comm.together():
            if comm.rank == 0:
                try:
                    name = str(stack.enter_context(scratch_folder(parent, target)))
                except OSError as error:
                    raise InputError(f"{parent}: cannot write here ({error.strerror}). {advice}") from None
        folder = Path(comm.share(name))
        _require_visible(folder, comm, advice)
        yield folder


def _require_visible(folder: Path, comm: Comm, advice: str) -> None:
    with comm.together():
        if not folder.is_dir():
            # Listing the parent makes an NFS client look again.
            with suppress(OSError):
                os.listdir(folder.parent)
            if not folder.is_dir():
                raise InputError(f"{folder}: this is not on a file system that all ranks share. {advice}")


def cached(
    root: Path,
    kind: str,
    key: object,
    comm: Comm,
    build: Callable[[Entry], dict[str, Any]],
    is_current: Callable[[Entry], bool],
) -> Entry:
    """The entry for rank 0's JSON `key`. Collective, and so is `build`, which returns rank 0's facts."""
    advice = "Set data.cache_dir or XDG_CACHE_HOME to a folder that all ranks can write."
    found = None
    with comm.together():
        if comm.rank == 0:
            text = json.dumps([FORMAT, key], sort_keys=True)
            name = f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:24]}"
            generations = (folder.suffix[1:] for folder in root.glob(f"{name}.*"))
            newest = max(map(int, filter(str.isdecimal, generations)), default=0)
            entry = Entry(root / f"{name}.{newest}")
            reusable = entry.is_whole() and is_current(entry)
            found = [str(entry.folder if reusable else root / f"{name}.{newest + 1}"), reusable]
    path, reusable = comm.share(found)
    if not reusable:
        with staging(root, comm, advice) as folder:
            facts = build(Entry(folder))
            comm.barrier()
            if comm.rank == 0:
                Entry(folder).seal(facts)
                try:
                    publish(folder, Path(path))
                except OSError:
                    # Another job was quicker, and its entry is as good as ours.
                    if not Entry(Path(path)).is_whole():
                        raise
        give_back()
        comm.barrier()
    _require_visible(Path(path), comm, advice)
    return Entry(Path(path))
