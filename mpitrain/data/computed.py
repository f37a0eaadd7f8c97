"""Features computed from a data directory's audio by all ranks, for the cache and `mpitrain features`."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mpitrain.audio.decode import AudioSource, audio_blocks, read_audio
from mpitrain.audio.traits import NARROW, Traits
from mpitrain.data.bad import Retries
from mpitrain.data.cache import Entry, cached, require_disk, stamp
from mpitrain.device.runtime import start_tensorflow
from mpitrain.errors import InputError
from mpitrain.frontend.frames import energy_vad
from mpitrain.frontend.record import FrontEnd, spectral_settings
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.kaldi.archive import ArchiveWriter
from mpitrain.kaldi.datadir import DataDir
from mpitrain.kaldi.streams import UnreadableFile

log = logging.getLogger(__name__)
T = TypeVar("T")

LOG_SECONDS = 15
RETRIED_SOURCES = 3
WRITTEN = np.dtype(
    [("rank", "i4"), ("feats", "i8"), ("vad", "i8"), ("frames", "i4"), ("silent", "?"), ("narrow", "?")]
)
"""For an utterance: the rank whose archives hold it, its offsets in them, and its audio's traits."""


def files_behind(path: str, command: bool, base: Path) -> list[str]:
    """The files whose change would change an scp entry. For a command, the words that may be paths."""
    if command:
        return [word.strip("'\"") for word in path.split() if "/" in word or "." in word]
    return [path] if os.path.isabs(path) else [path, str(base.absolute() / path)]


def audio_key(sources: Iterable[AudioSource], base: Path) -> str:
    """A hash of which audio is meant, and of the state of its files."""
    digest = hashlib.sha256()
    for source in sources:
        digest.update(json.dumps([source, stamp(files_behind(source.path, source.command, base))]).encode())
    return digest.hexdigest()


def all_failures(mine: dict[int, str], comm: Comm) -> dict[int, str]:
    """Every rank's failed utterances, each with its reason. Collective."""
    return dict(item for part in comm.collect(list(mine.items())) for item in part)


def with_progress(share: range, doing: str) -> Iterator[int]:
    started = logged = time.monotonic()
    for done, i in enumerate(share):
        if (now := time.monotonic()) - logged > LOG_SECONDS:
            logged, left = now, (now - started) * (len(share) - done) / max(done, 1)
            log.info("%s: %.0f%%, about %.0f min left", doing, 100 * done / len(share), max(left / 60, 1))
        activity.beat()
        yield i


class Decoder:
    """Decodes a rank's share of the utterances, and keeps the reasons of those that fail."""

    def __init__(self, source: Callable[[int], AudioSource], rate: int, channel: int) -> None:
        self._source, self._rate, self._channel = source, rate, channel
        # Other I/O errors, such as a full disk, are no fault of the utterance.
        self._retries = Retries(wait_for_missing=False, errors=UnreadableFile)
        self._failed: list[tuple[int, str]] = []
        self._may_recover: list[AudioSource] = []
        self.traits = Traits()
        """The traits of the utterance that was decoded last."""

    def __call__(self, i: int, use: Callable[[Iterator[np.ndarray]], T]) -> T | None:
        """What `use` makes of the utterance's blocks. After a temporary error it is called again."""
        source, self.traits = self._source(i), Traits()
        blocks = partial(audio_blocks, source, self._rate, self._channel, self.traits)
        try:
            return self._retries(source.path, lambda: use(blocks()))
        except InputError as error:
            self._failed.append((i, str(error)))
            self._may_recover.append(source)
            return None

    def failures(self, comm: Comm) -> dict[str, Any]:
        """The facts that `recovered` reads, and each failed utterance's number and reason. Collective."""
        some = self._may_recover[:: len(self._may_recover) // RETRIED_SOURCES + 1]
        parts = comm.collect([self._failed, some])
        return {
            "failed": [item for failed, _ in parts for item in failed],
            "retry": [[source, self._rate, self._channel] for _, sources in parts for source in sources],
        }


def recovered(facts: dict[str, Any]) -> bool:
    """Whether audio that failed can be read now. Installing sox, say, changes no file's stamp."""
    for source, rate, channel in facts.get("retry", [])[: 4 * RETRIED_SOURCES]:
        try:
            read_audio(AudioSource(*source), rate, channel)
        except InputError:
            continue
        return True
    return False


def archive_name(kind: str, rank: int) -> str:
    return f"{kind}.{rank + 1}.ark"


def write_features(
    data: DataDir, frontend: FrontEnd, folder: Path, comm: Comm
) -> tuple[np.ndarray, dict[str, Any]]:
    """Write an archive for each rank. Returns a WRITTEN row for each utterance, and the failures."""
    start_tensorflow(comm)
    from mpitrain.frontend.compute import analyser, feature_blocks

    def store(key: str, audio: Iterator[np.ndarray]) -> tuple[int, int, int]:
        energies = [np.zeros(0, np.float32)]

        def rows() -> Iterator[np.ndarray]:
            for features, energy in feature_blocks(frontend, audio):
                energies.append(energy)
                yield features

        offset = writers["feats"].write_rows(key, rows()).offset
        energy = np.concatenate(energies)
        vad = writers["vad"].write(key, energy_vad(energy, settings.vad)).offset if "vad" in writers else 0
        return offset, vad, len(energy)

    settings, shares = frontend.settings, even_ranges(len(data), comm.size)
    log.info("Computing features for the %s utterances of %s", f"{len(data):,}", data.path)
    mine = shares[comm.rank]
    written = np.zeros(len(mine), WRITTEN)
    decode = Decoder(data.audio, settings.sample_rate, settings.channel)
    with comm.together(), ExitStack() as files:
        analyser(frontend)  # Impossible settings are no fault of the first utterance.
        writers = {
            kind: files.enter_context(ArchiveWriter(folder / archive_name(kind, comm.rank)))
            for kind in (("feats", "vad") if settings.vad.enabled else ("feats",))
        }
        for i in with_progress(mine, "Features"):
            stored = decode(i, partial(store, data.ids[i])) or store(data.ids[i], iter(()))
            traits = decode.traits.silent, decode.traits.is_narrow(settings.top_hz)
            written[i - mine.start] = comm.rank, *stored, *traits
    packed = written.view(np.uint8).reshape(-1, WRITTEN.itemsize)
    whole = comm.allgather_rows(packed, [len(share) for share in shares]).view(WRITTEN).reshape(-1)
    return whole, decode.failures(comm)


def warn_of_narrow_band(path: Path, written: np.ndarray, name: Callable[[int], str], top_hz: float) -> None:
    if len(narrow := np.flatnonzero(written["narrow"])):
        log.warning(
            "%s: %s of %s utterances, such as %r, are narrowband (as 8 kHz audio is), but the front end "
            "reaches %g Hz. %s.",
            *(path, f"{len(narrow):,}", f"{len(written):,}", name(narrow[0]), top_hz, NARROW),
        )


def _require_room(root: Path, sources: Sequence[AudioSource], count: int, frontend: FrontEnd) -> None:
    """Estimate from a few utterances."""
    sizes = []
    for source in sources:
        try:
            samples = read_audio(source, frontend.sample_rate, frontend.settings.channel)
        except InputError:
            continue
        sizes.append(4 * frontend.dim * frontend.count_frames(len(samples)))
    require_disk(root, count * float(np.median(sizes or [0])), "the features")


def cached_features(data: DataDir, frontend: FrontEnd, root: Path, comm: Comm) -> Entry:
    """The cache entry with these utterances' features. A change to utt2spk keeps it valid. Collective."""
    settings, key = frontend.settings, None
    with comm.together():
        if comm.rank == 0:
            audio = audio_key(map(data.audio, range(len(data))), data.path)
            vad = settings.vad.enabled and settings.vad.model_dump()
            key = [audio, spectral_settings(settings), settings.channel, vad]

    def build(entry: Entry) -> dict[str, Any]:
        with comm.together():
            if comm.rank == 0 and len(data) > 1000:
                sample = [data.audio(i) for i in range(0, len(data), len(data) // 20)]
                _require_room(root, sample, len(data), frontend)
        written, failures = write_features(data, frontend, entry.folder, comm)
        if comm.rank == 0:
            entry.save("written", written)
        return failures

    return cached(root, "features", key, comm, build, lambda entry: not recovered(entry.facts))
