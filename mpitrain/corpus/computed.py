"""What is computed from a data directory's audio: its features, and its samples for augmentation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.audio.decode import AudioSource, audio_blocks, joined
from mpitrain.audio.traits import NARROW, Traits
from mpitrain.corpus.bad import Retries
from mpitrain.errors import InputError
from mpitrain.files import replacing
from mpitrain.frontend.compute import feature_blocks, matrices
from mpitrain.frontend.frames import energy_vad
from mpitrain.frontend.record import FrontEnd, spectral_settings
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.job.progress import with_progress
from mpitrain.kaldi.archive import ArchiveWriter
from mpitrain.kaldi.datadir import DataDir
from mpitrain.kaldi.streams import UnreadableFile

log = logging.getLogger(__name__)

WRITTEN = np.dtype(
    [("file", "i4"), ("feats", "i8"), ("vad", "i8"), ("frames", "i4"), ("silent", "?"), ("narrow", "?")]
)
"""For an utterance: the number of the archives that hold it, its offsets in them, and its audio's traits."""
DECODED = np.dtype([("file", "i4"), ("scale", "f4"), ("offset", "i8"), ("length", "i8")])
"""For a recording: the number of its file, the value of one step, and its place there in samples."""
SAMPLES = "samples"

Record = tuple[Any, ...]
Store = Callable[[int, Iterator[np.ndarray], Traits], Record]
"""Writes the utterance of that number from its blocks. The traits are known once these are read."""


def all_failures(mine: dict[int, str], comm: Comm) -> dict[int, str]:
    """Every rank's failed utterances, each with its reason. Collective."""
    return dict(item for part in comm.collect(list(mine.items())) for item in part)


class Decoder:
    """Decodes utterances, and keeps the reasons of those that fail."""

    def __init__(self, source: Callable[[int], AudioSource], rate: int, channel: int) -> None:
        self._source, self._rate, self._channel = source, rate, channel
        # Other I/O errors, such as a full disk, are no fault of the utterance.
        self._retries = Retries(wait_for_missing=False, errors=UnreadableFile)
        self.failed: list[tuple[int, str]] = []

    def __call__(self, i: int, stores: Sequence[Store]) -> list[Record]:
        """Each store's record. After a temporary error the first is called again, and after a failure all
        get no blocks."""
        activity.beat()
        source = self._source(i)
        traits = Traits()

        def store_all(blocks: Iterator[np.ndarray]) -> list[Record]:
            # Even for one reader, tee would hold dozens of blocks.
            copies = tee(blocks, len(stores)) if len(stores) > 1 else [blocks]
            return [store(i, own, traits) for store, own in zip(stores, copies, strict=True)]

        decode = partial(audio_blocks, source, self._rate, self._channel, traits)
        try:
            return self._retries(source.path, lambda: store_all(decode()))
        except InputError as error:
            self.failed.append((i, str(error)))
            return store_all(iter(()))


@dataclass(frozen=True)
class Product:
    """What the cache keeps of some audio."""

    kind: str
    rate: int
    channel: int
    settings: object
    """All else that decides it, as JSON."""
    bytes_per_second: float
    record: np.dtype
    """With a field `file`."""
    storing: Callable[[Path], AbstractContextManager[Store]]
    """Opens its files in a folder."""


def archive_name(kind: str, rank: int = 0) -> str:
    return f"{kind}.{rank + 1}.ark"


@contextmanager
def _storing_features(
    frontend: FrontEnd, folder: Path, key_of: Callable[[int], str] = str, rank: int = 0, keep: bool = True
) -> Iterator[Store]:
    """With WRITTEN records. Without `keep`, only the VAD is written."""

    def write(key: str, audio: Iterator[np.ndarray]) -> tuple[int, int, int]:
        if not writers:
            return 0, 0, frontend.count_frames(sum(map(len, audio)))
        energies = [np.zeros(0, np.float32)]

        def rows() -> Iterator[np.ndarray]:
            for features, energy in feature_blocks(frontend, audio):
                energies.append(energy)
                if keep:
                    yield features

        offset = writers["feats"].write_rows(key, rows()).offset if keep else len(list(rows()))
        energy = np.concatenate(energies)
        vad = writers["vad"].write(key, energy_vad(energy, settings.vad)).offset if "vad" in writers else 0
        return offset, vad, len(energy)

    def store(i: int, audio: Iterator[np.ndarray], traits: Traits) -> Record:
        places = write(key_of(i), audio)
        return rank, *places, traits.silent, traits.is_narrow(settings.top_hz)

    settings = frontend.settings
    matrices(frontend)  # Impossible settings are no fault of the first utterance.
    with ExitStack() as files:
        writers = {
            kind: files.enter_context(ArchiveWriter(folder / archive_name(kind, rank)))
            for kind, wanted in (("feats", keep), ("vad", settings.vad.enabled))
            if wanted
        }
        yield store


def write_features(
    data: DataDir, frontend: FrontEnd, folder: Path, comm: Comm
) -> tuple[np.ndarray, dict[int, str]]:
    """Write an archive for each rank. Returns a WRITTEN row for each utterance, and the failures."""
    settings, shares = frontend.settings, even_ranges(len(data), comm.size)
    log.info("Computing features for the %s utterances of %s", f"{len(data):,}", data.path)
    decode = Decoder(data.audio, settings.sample_rate, settings.channel)
    with comm.together(), _storing_features(frontend, folder, data.ids.__getitem__, comm.rank) as store:
        utterances = with_progress(shares[comm.rank], "Features")
        written = np.fromiter((decode(i, [store])[0] for i in utterances), WRITTEN)
    packed = written.view(np.uint8).reshape(-1, WRITTEN.itemsize)
    whole = comm.allgather_rows(packed, [len(share) for share in shares]).view(WRITTEN).reshape(-1)
    return whole, all_failures(dict(decode.failed), comm)


def features_product(frontend: FrontEnd, keep: bool) -> Product:
    """WRITTEN records. The archives' keys are numbers, so that renaming an utterance changes nothing."""
    settings = frontend.settings
    key = [spectral_settings(settings), settings.vad.enabled and settings.vad.model_dump()]
    size = 4 * (keep * frontend.dim + settings.vad.enabled) / frontend.frame_shift
    kind = "features" if keep else "lengths"
    storing = partial(_storing_features, frontend, keep=keep)
    return Product(kind, settings.sample_rate, settings.channel, key, size, WRITTEN, storing)


def quantised(samples: np.ndarray, scale: float) -> np.ndarray:
    return np.rint(samples / scale).astype("<i2")


def audio_product(rate: int, channel: int, keep: bool) -> Product:
    """DECODED records, and with `keep` the 16-bit samples, each recording scaled to its own peak."""

    @contextmanager
    def storing(folder: Path) -> Iterator[Store]:
        def store(i: int, audio: Iterator[np.ndarray], traits: Traits) -> Record:
            samples = joined(audio)
            if not len(samples):
                return 0, 0, 0, 0
            scale = max(float(np.abs(samples).max()), 1e-20) / 32767
            offset = file.tell() // 2
            if keep:
                file.write(quantised(samples, scale).data)
            return 0, scale, offset, len(samples)

        with replacing(folder / SAMPLES) as file:
            yield store

    return Product("audio" if keep else "levels", rate, channel, None, 2 * rate * keep, DECODED, storing)


def warn_of_narrow_band(path: Path, written: np.ndarray, name: Callable[[int], str], top_hz: float) -> None:
    if len(narrow := np.flatnonzero(written["narrow"])):
        log.warning(
            "%s: %s of %s utterances, such as %r, are narrowband (as 8 kHz audio is), but the front end "
            "reaches %g Hz. %s.",
            *(path, f"{len(narrow):,}", f"{len(written):,}", name(narrow[0]), top_hz, NARROW),
        )
