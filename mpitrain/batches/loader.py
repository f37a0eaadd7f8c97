"""From a plan to this rank's rows of features."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.batches import residency
from mpitrain.batches.augmenter import Augmenter
from mpitrain.batches.effects import is_audible, kept
from mpitrain.batches.plan import Plan, Planner
from mpitrain.batches.workers import default_workers, for_each
from mpitrain.config.schema import Config
from mpitrain.corpus.bad import BadUtterance
from mpitrain.corpus.corpus import OUTAGE_SECONDS, POLL_SECONDS, Corpus, UnreadableUtterance
from mpitrain.device.transfer import on_gpu
from mpitrain.frontend import equaliser
from mpitrain.frontend.batched import Audio, BatchedFrontEnd
from mpitrain.frontend.frames import repeated
from mpitrain.frontend.segment import segment_features
from mpitrain.frontend.tensors import in_decibels, part_to_subtract
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.kaldi.streams import UnreadableFile

log = logging.getLogger(__name__)

PREFETCHED = 2
OUTAGE = "unreadable data"
"""How the reason to stop begins when the file system has stayed away."""


@dataclass(frozen=True, eq=False)
class Batch:
    plan: Plan
    """Of the global batch."""
    payload: tuple[np.ndarray, ...]
    """What `Loader.features` takes. Each array has this rank's rows as its first axis."""
    problems: list[BadUtterance]
    outage: str | None = None
    """The reason to stop, if the file system has stayed away. The features are then NaN."""


class _Rows(NamedTuple):
    values: np.ndarray
    """Features, or their places in the device's table. Zeros where `audio` has the row."""
    audio: Audio | None


class Loader:
    """A row's payload is the same bits for any rank count, slice, residency and number of workers."""

    def __init__(
        self, corpus: Corpus, planner: Planner, config: Config, comm: Comm, kernels: str = "cpu"
    ) -> None:
        """Collective."""
        self._corpus, self._planner = corpus, planner
        with comm.together():
            self._shifts = equaliser.shifts(corpus.frontend) if config.augment.equaliser.probability else None
        self._augmenter = (
            Augmenter(corpus, planner.usable, config, comm) if config.augment.needs_audio else None
        )
        audio_bytes = self._augmenter.speech.bytes if self._augmenter else 0
        self.residency = residency.choose(config.data.residency, corpus, audio_bytes, comm)
        self._device = residency.DeviceFrames(corpus, comm) if self.residency == "device" else None
        if self.residency == "host":
            corpus.hold(comm)
            if self._augmenter:
                self._augmenter.speech.hold(comm)
        self._batched = None
        if self._augmenter and (kernels == "xla" or on_gpu()):
            rooms, has_vad = self._augmenter.room_samples, corpus.voiced(0) is not None
            self._batched = BatchedFrontEnd(corpus.frontend, config.augment, rooms, has_vad)
        default = default_workers(
            bool(self._augmenter and not self._batched), self.residency == "stream", comm
        )
        self.workers = config.data.workers or default
        if self._augmenter:
            place = "on the device" if self._batched else "by the workers"
            log.info("Loader workers per rank: %d. Audio is augmented %s.", self.workers, place)
        self._dithers = bool(config.augment.dither)
        self._dim = corpus.frontend.dim
        self._prefetchers: list[_Prefetcher] = []
        self._most_lost = config.data.max_bad_share * len(corpus)
        self._patience = min(OUTAGE_SECONDS, config.parallel.timeout)
        self.outage: str | None = None
        """That of the batch that was loaded last."""

    def features(self, payload: Sequence[Tensor]) -> Tensor:
        """The network's input, [rows, frames, dim]. Traceable, with static shapes if there is audio.

        A payload is the features that the host has, then the parts of any `Audio`, any equaliser's shifts,
        and any two masks.
        """
        x, *rest = payload
        x = tf.gather(self._device.table, x) if self._device else tf.convert_to_tensor(x)
        if self._batched and len(rest) >= (parts := len(Audio._fields)):
            x, rest = x + self._batched.features(rest[:parts]), rest[parts:]
        if len(rest) % 2:
            x += rest.pop(0)[:, None]
        if self._corpus.frontend.is_speechbrain:
            x = in_decibels(x)
        if self._corpus.frontend.settings.centres_segments:
            # In float64 the order of the sum, which may depend on the shape, does not reach float32's bits.
            total = tf.reduce_sum(tf.cast(x, tf.float64), axis=1, keepdims=True)
            total = part_to_subtract(self._corpus.frontend, total)
            x -= tf.cast(total, tf.float32) * (1 / tf.cast(tf.shape(x)[1], tf.float32))
        if rest:
            x *= rest[0][:, :, None] * rest[1][:, None, :]
        return x

    def _empty(self, plan: Plan, count: int) -> _Rows:
        if self._device:
            return _Rows(np.zeros((count, plan.frames), np.int64), None)
        values = np.zeros((count, plan.frames, self._dim), np.float32)
        if self._batched and (plan.effects is not None or (plan.speeds != 1).any()):
            return _Rows(values, self._batched.empty(count, plan.frames))
        return _Rows(values, None)

    def _put(self, into: _Rows, row: int, plan: Plan, slot: int, i: int, start: int) -> None:
        effect = None
        if plan.effects is not None and (self._dithers or is_audible(plan.effects[slot])):
            effect = plan.effects[slot]
        if self._augmenter and ((speed := plan.speeds.item(slot)) != 1 or effect is not None):
            segment = self._augmenter.read(i, start, plan.frames_of(slot), speed, effect)
            if self._batched and into.audio and self._batched.put(into.audio, row, segment):
                return
            crop = segment_features(self._corpus.frontend, segment)
        else:
            crop = (self._device or self._corpus).crop(i, start, start + plan.frames_of(slot))
        into.values[row] = repeated(crop, plan.frames)

    def _read(self, plan: Plan, rows: range) -> tuple[_Rows, dict[str, UnreadableUtterance]]:
        """Also returns what was replaced. UnreadableFile means that too much is missing."""
        into = self._empty(plan, len(rows))
        errors: list[list[UnreadableUtterance]] = [[] for _ in rows]

        def fill(row: int) -> None:
            missing = None
            for i, start in self._planner.candidates(plan, rows[row]):
                try:
                    return self._put(into, row, plan, rows[row], i, start)
                except UnreadableUtterance as error:
                    errors[row].append(error)
                    missing = UnreadableFile(error.problem.reason) if error.lost else missing
                    if missing and error.lost > self._most_lost:
                        raise missing from None
            if missing:
                raise missing
            # All speech of this speaker is damaged. NaN makes the step be skipped.
            into.values[row] = self._device.nan_row if self._device else np.nan

        for_each(fill, len(rows), self.workers)
        firsts: dict[str, UnreadableUtterance] = {}
        for error in itertools.chain(*errors):
            firsts.setdefault(error.problem.id, error)
        return into, firsts

    def _read_patiently(self, plan: Plan, rows: range) -> tuple[_Rows, list[BadUtterance]]:
        deadline, waiting = time.monotonic() + (0 if self.outage else self._patience), False
        while True:
            try:
                read, errors = self._read(plan, rows)
                if any(error.lost for error in errors.values()):
                    # A replacement may have been read only because the file system had just come back.
                    read, errors = self._read(plan, rows)
                return read, [error.problem for error in errors.values()]
            except UnreadableFile as error:
                if time.monotonic() >= deadline:
                    raise
                if not waiting:
                    log.warning("waiting up to %g s for the data: %s", self._patience, error)
                waiting = True
                time.sleep(POLL_SECONDS)
                activity.beat()

    def load(self, plan: Plan, rows: range) -> Batch:
        try:
            (read, problems), outage = self._read_patiently(plan, rows), None
        except UnreadableFile as error:
            read, problems, outage = self._empty(plan, len(rows)), [], f"{OUTAGE} ({error})"
            read.values.fill(np.nan)
        self.outage = outage
        payload = [read.values, *(read.audio or ())]
        if plan.gains is not None:
            # Not by BLAS, whose bits may depend on the number of rows.
            payload.append((plan.gains[rows][:, :, None] * self._shifts).sum(axis=1))
        if plan.masks is not None:
            bands = plan.masks[rows]
            payload += [kept(bands[:, 0], plan.frames), kept(bands[:, 1], self._dim)]
        return Batch(plan, tuple(payload), problems, outage)

    def batches(self, plans: Iterator[Plan], rows: range) -> Iterator[Batch]:
        """Planned and loaded ahead in a thread, whose errors are raised here in their turn."""
        prefetcher = _Prefetcher(self.load(plan, rows) for plan in plans)
        self._prefetchers.append(prefetcher)
        return prefetcher

    def close(self) -> None:
        while self._prefetchers:
            self._prefetchers.pop().close()


class _Prefetcher:
    def __init__(self, batches: Iterator[Batch]) -> None:
        self._ready: queue.Queue[Batch | BaseException] = queue.Queue(PREFETCHED)
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=[batches], name="loader", daemon=True)
        self._thread.start()

    def _fill(self, batches: Iterator[Batch]) -> None:
        end: BaseException = StopIteration()
        try:
            for batch in batches:
                self._ready.put(batch)
                if self._closed:
                    return
        except BaseException as error:
            end = error
        self._ready.put(end)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._closed = True
            raise item
        return item

    def close(self) -> None:
        self._closed = True
        with suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        # A thread that is stuck on a file system must not hold up the end of the job.
        self._thread.join(timeout=10)
