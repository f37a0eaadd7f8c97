"""Decoded audio in the cache, so that augmentation reads just the samples it needs."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.audio.decode import AudioSource, joined
from mpitrain.config.schema import DataConfig
from mpitrain.data.bad import Retries
from mpitrain.data.cache import Entry, cache_root, cached, require_disk
from mpitrain.data.computed import Decoder, audio_key, recovered, with_progress
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.files import replacing
from mpitrain.frontend.acoustics import looped
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.kaldi.datadir import read_data_dir
from mpitrain.kaldi.locations import parse_recording
from mpitrain.kaldi.streams import open_file
from mpitrain.kaldi.tables import read_entries

log = logging.getLogger(__name__)

AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".sph", ".aiff"}
COPY_BYTES = 2**24


class Sounds:
    """Recordings as 16-bit samples, each scaled to its own peak. A failed one has no samples."""

    def __init__(self, entry: Entry) -> None:
        self._files = [str(entry.folder / f"samples.{rank}") for rank in range(entry.facts["files"])]
        self._ranks, self._offsets, self.lengths = entry.array("places").T
        self.scales = entry.array("scales")
        self._retries = Retries(wait_for_missing=True)
        self._resident: list[np.ndarray] | None = None
        self.failed: dict[int, str] = dict(entry.facts["failed"])
        self.bytes = 2 * int(self.lengths.sum())

    def _stored(self, rank: int, offset: int, count: int) -> np.ndarray:
        if self._resident is not None:
            return self._resident[rank][offset : offset + count]
        with open_file(self._files[rank]) as stream:
            data = stream.read(2 * offset, 2 * count)
        if len(data) != 2 * count:
            raise InputError(f"{self._files[rank]}: the cached audio is truncated. Start the run again.")
        return np.frombuffer(data, "<i2")

    def read(self, i: int, start: int, stop: int) -> np.ndarray:
        """Samples [start, stop), which must lie within the recording: int16, in units of its scale."""
        rank = self._ranks.item(i)
        read = partial(self._stored, rank, self._offsets.item(i) + start, stop - start)
        return self._retries(self._files[rank], read)

    def excerpt(self, i: int, length: int, random: np.random.Generator) -> np.ndarray:
        """From a random place; a shorter recording is repeated."""
        total = self.lengths.item(i)
        if total < length:
            return looped(self.read(i, 0, total), int(random.integers(total)), length)
        start = int(random.integers(total - length + 1))
        return self.read(i, start, start + length)

    def hold(self, comm: Comm) -> None:
        """Keep one copy in each machine's memory. Collective."""
        sizes = np.bincount(self._ranks, self.lengths, len(self._files)).astype(np.int64)
        parts = np.split(comm.shared_array((int(sizes.sum()),), np.int16), np.cumsum(sizes)[:-1])
        with comm.together():
            for rank, part in enumerate(parts):
                for start in range(0, len(part), COPY_BYTES)[comm.local_rank :: comm.local_size]:
                    block = part[start : start + COPY_BYTES]
                    block[:] = self._retries(
                        self._files[rank], partial(self._stored, rank, start, len(block))
                    )
                    activity.beat()
        self._resident = parts


def _decode_all(
    entry: Entry, source: Callable[[int], AudioSource], count: int, rate: int, channel: int, comm: Comm
) -> dict[str, Any]:
    shares, decode = even_ranges(count, comm.size), Decoder(source, rate, channel)
    mine = shares[comm.rank]
    places, scales = np.zeros((len(mine), 3), np.int64), np.zeros(len(mine), np.float32)
    with comm.together(), replacing(entry.folder / f"samples.{comm.rank}") as file:
        for i in with_progress(mine, "Decoding"):
            if (samples := decode(i, joined)) is not None and len(samples):
                scales[i - mine.start] = scale = max(float(np.abs(samples).max()), 1e-20) / 32767
                places[i - mine.start] = comm.rank, file.tell() // 2, len(samples)
                file.write(np.rint(samples / scale).astype("<i2").data)
    for name, rows in ("places", places), ("scales", scales):
        whole = comm.gather_rows(rows, [len(share) for share in shares])
        if comm.rank == 0:
            entry.save(name, whole)
    return decode.failures(comm) | {"files": comm.size}


def _is_current(entry: Entry) -> bool:
    return not recovered(entry.facts)


def corpus_sounds(corpus: Corpus, data: DataConfig, comm: Comm) -> Sounds:
    """The audio of a corpus that was opened for waveform augmentation, by utterance number. Collective."""
    settings, root = corpus.frontend.settings, cache_root(data.cache_dir)

    def build(entry: Entry) -> dict[str, Any]:
        log.info("Decoding the audio of %s for augmentation", corpus.path)
        with comm.together():
            tables = read_data_dir(corpus.path, data.allow_commands, legacy=corpus.index.facts["legacy"])
            if len(tables) != len(corpus):
                raise InputError(f"{corpus.path}: the directory has just changed. Start the run again.")
            if comm.rank == 0:
                frames = int(corpus.index.array("rows").sum(dtype=np.int64))
                require_disk(root, 2 * frames * corpus.frontend.shift_samples, "the decoded audio")
        return _decode_all(entry, tables.audio, len(tables), settings.sample_rate, settings.channel, comm)

    key = Path(corpus.index.facts["computed"]).name
    return Sounds(cached(root, "audio", key, comm, build, _is_current))


def _list_sources(path: Path, key: str, allow_commands: bool) -> list[AudioSource]:
    if (path / "wav.scp").is_file():
        tables = read_data_dir(path, allow_commands, need_speakers=False)
        return [tables.audio(i) for i in range(len(tables))]
    if path.is_dir():
        files = (
            os.path.join(folder, name)
            for folder, _, names in os.walk(path.absolute(), followlinks=True)
            for name in names
            if os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES and not name.startswith(".")
        )
        return [AudioSource(file) for file in sorted(files)]
    if not path.is_file():
        raise InputError(
            f"{key}: {path} does not exist. Give a folder of audio, a data directory or a wav.scp."
        )
    sources = {}
    for number, name, text in read_entries(path):
        try:
            sources[name] = parse_recording(text, path.parent, allow_commands)
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
    return [sources[name] for name in sorted(sources)]


def listed_sounds(path: Path, key: str, rate: int, data: DataConfig, comm: Comm) -> Sounds:
    """The noises or room responses that the config key `key` names. All must be readable. Collective."""
    path = Path(os.path.expanduser(path))
    with comm.together():
        sources = _list_sources(path, key, data.allow_commands)
        if not sources:
            raise InputError(f"{key}: there is no audio in {path}. Give a folder or a list that has some.")
        stamped = None if comm.rank else audio_key(sources, path if path.is_dir() else path.parent)

    def build(entry: Entry) -> dict[str, Any]:
        log.info("Decoding the audio of %s for %s", path, key)
        return _decode_all(entry, sources.__getitem__, len(sources), rate, 0, comm)

    sounds = Sounds(cached(cache_root(data.cache_dir), "audio", [stamped, rate], comm, build, _is_current))
    if len(unusable := np.flatnonzero(sounds.lengths == 0)):
        reason = sounds.failed.get(unusable[0], f"{sources[unusable[0]].entry}: it is empty. Remove it.")
        more = f" (and {len(unusable) - 1:,} more)" if len(unusable) > 1 else ""
        raise InputError(f"{key}: {reason}{more}", everywhere=True)
    return sounds
