"""The Python API: embed, compare and identify recordings, in one process and without MPI."""

import io
import logging
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.audio.decode import audio_blocks, resample
from mpitrain.audio.traits import NARROW, SILENCE, Traits, is_constant
from mpitrain.errors import InputError
from mpitrain.frontend.frames import centre
from mpitrain.frontend.speech import frame_levels, speech_seconds
from mpitrain.inference.folder import read_model
from mpitrain.inference.galleries import Gallery
from mpitrain.inference.inputs import Samples, checked_rate, mono, one_or_several, unpack
from mpitrain.inference.loading import start_embedder
from mpitrain.job.comm import Comm
from mpitrain.scoring.calibration import read_calibration
from mpitrain.scoring.decisions import Enrolled, Rule, Verification, Voices
from mpitrain.scoring.gallery import StoredGallery, existing_or_new
from mpitrain.scoring.system import choose_method

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Audio = Any
"""What `inputs.unpack` takes."""

LONGEST_EMBEDDING = 1024
HELD_FRAMES = 100_000
_first_process: int | None = None


def _refuse_fork() -> None:
    """TensorFlow's threads do not survive a fork, so the child would wait for them for ever."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise InputError(
            "this process was forked after a model was loaded, and TensorFlow cannot run in it. Load the "
            "model in each worker and not in the parent, or start the workers with "
            "multiprocessing.get_context('spawn')."
        )


class Model:
    """A trained model with its front end and a scoring method. `mpitrain.load` makes one."""

    def __init__(
        self,
        path: StrPath,
        *,
        method: str | None = None,
        backend: StrPath | None = None,
        calibration: StrPath | None = None,
        allow_code: bool = False,
    ) -> None:
        self._path = Path(path)
        self._stored = stored = read_model(self._path, allow_code)
        stored.frontend.require_audio(self._path)
        backend_path = None if backend is None else Path(backend)
        self._method = choose_method(method, stored.weights, stored.scoring_method, backend_path)
        self._calibration = (
            None if calibration is None else read_calibration(Path(calibration), [self._method.origin])
        )
        self._warned = False
        _refuse_fork()
        self._embedder = start_embedder(stored, Comm(), as_library=True)

    @property
    def dim(self) -> int:
        """The length of an embedding."""
        return int(self._embedder.network.dim)

    @property
    def sample_rate(self) -> int:
        return self._stored.frontend.sample_rate

    @property
    def method(self) -> str:
        """What `score` uses: cosine, plda or dplda."""
        return self._method.name

    def embed(self, audio: Audio, sample_rate: int | None = None) -> np.ndarray:
        """The float32 embedding of one recording: a path, a file's bytes, an open file, or samples.

        Samples are floats from -1 to 1, or signed integers at full scale, in a list, array or tensor shaped
        [samples], [samples, channels] or [2, samples]. Their rate comes with them, as in (samples, rate),
        or is `sample_rate`, or else the model's.
        """
        return self._voices([audio], sample_rate).vectors[0]

    def embed_many(self, recordings: Iterable[Audio], sample_rate: int | None = None) -> np.ndarray:
        """[n, dim], for recordings of any lengths. It is faster than `embed`, as they share batches."""
        if isinstance(recordings, str | bytes | Mapping | io.IOBase) or not isinstance(recordings, Iterable):
            raise InputError(
                f"recordings: this is one {type(recordings).__name__}. Give a list, or use `embed`."
            )
        return self._voices(recordings, sample_rate, numbered=True).vectors

    def speech_seconds(self, audio: Audio, sample_rate: int | None = None) -> float:
        """How much of a recording is speech, as an adapted model's calibration counts it."""
        return self._seconds(self._features(unpack(audio), sample_rate)[1])

    def score(self, a: Audio, b: Audio, sample_rate: int | None = None) -> float:
        """How alike two voices are; higher is more alike. For an adapted model, a log-likelihood ratio.

        Each side is what `embed` takes, or what it returned: floats shaped [dim] or [1, dim].
        """
        return self._prepare(self._listen(a, sample_rate)).scores(self._listen(b, sample_rate)).item()

    def verify(
        self,
        a: Audio,
        b: Audio,
        sample_rate: int | None = None,
        *,
        p_target: float | None = None,
        false_accept: float | None = None,
        threshold: float | None = None,
    ) -> Verification:
        """Decide, at a prior, a false-accept rate or a threshold. The result is true for the same speaker.

        The sides are as in `score`, and `a` may be a list of one speaker's recordings.
        """
        rule = Rule(p_target, false_accept, threshold)
        enrolled = self._prepare(self._listen(a, sample_rate, several=True).mean())
        return enrolled.verify(self._listen(b, sample_rate), rule)

    def gallery(self, path: StrPath | None = None) -> Gallery:
        """The speakers in a file from `mpitrain enrol`. Without that file, the gallery starts empty."""
        digest, file = str(self._method.origin["model"]), None if path is None else Path(path).absolute()
        stored = existing_or_new(file, digest) if file else StoredGallery(digest)
        return Gallery(stored, file, self._listen, self._prepare)

    def _prepare(self, voices: Voices) -> Enrolled:
        if self.method == "dplda":
            self._stored.refuse_piggyback(self._path, "comparing recordings")
        return Enrolled(self._method, self._calibration, voices)

    def _listen(self, audio: Audio, sample_rate: int | None, several: bool = False) -> Voices:
        sides = one_or_several(audio, self.dim) if several else [audio]
        return self._voices(sides, sample_rate, numbered=len(sides) > 1, embeddings_too=True)

    def _voices(
        self,
        items: Iterable[Audio],
        sample_rate: int | None,
        numbered: bool = False,
        embeddings_too: bool = False,
    ) -> Voices:
        """The features of only some recordings are held at a time."""
        vectors, seconds, frames = {}, [], 0
        waiting: dict[int, tuple[str, np.ndarray]] = {}
        for number, item in enumerate(items):
            try:
                audio = unpack(item)
                if embeddings_too and (vector := self._as_embedding(audio)) is not None:
                    vectors[number] = vector
                    seconds.append(math.nan)
                    continue
                _, features = waiting[number] = self._features(audio, sample_rate)
            except InputError as error:
                raise InputError(f"recording {number}: {error}") if numbered else error from None
            seconds.append(self._seconds(features))
            if (frames := frames + len(features)) >= HELD_FRAMES:
                vectors |= self._embed(waiting)
                waiting, frames = {}, 0
        vectors |= self._embed(waiting)
        rows = np.array(
            [vectors[number] for number in range(len(vectors))] or np.empty((0, self.dim), np.float32)
        )
        return Voices(rows, np.array(seconds), np.ones(len(rows)))

    def _seconds(self, features: np.ndarray) -> float:
        return speech_seconds(self._stored.frontend, frame_levels(self._stored.frontend, features))

    def _embed(self, recordings: dict[int, tuple[str, np.ndarray]]) -> dict[int, np.ndarray]:
        frontend, matrices = self._stored.frontend, [features for _, features in recordings.values()]
        embeddings, _ = self._embedder.embed(
            list(map(len, matrices)), lambda item, start, stop: centre(frontend, matrices[item][start:stop])
        )
        for (place, _), embedding in zip(recordings.values(), embeddings, strict=True):
            if not np.isfinite(embedding).all():
                raise InputError(f"{place}: its embedding is not finite. Check the audio and the model.")
        return dict(zip(recordings, embeddings, strict=True))

    def _features(self, audio: str | bytes | Samples, sample_rate: int | None) -> tuple[str, np.ndarray]:
        """The name that errors give the recording, and its features before `centre`."""
        from mpitrain.frontend.compute import utterance_features

        _refuse_fork()
        frontend, traits = self._stored.frontend, Traits()
        channel, top_hz = frontend.settings.channel, frontend.settings.top_hz
        if isinstance(audio, Samples):
            given = (rate for rate in (audio.rate, sample_rate, self.sample_rate) if rate is not None)
            rate = checked_rate(next(given))
            (samples,) = traits.watch([mono(audio.array, channel)], rate)
            place, blocks = "samples", iter([resample(samples, rate, self.sample_rate)])
        else:
            place = audio if isinstance(audio, str) else "bytes"
            blocks = audio_blocks(audio, self.sample_rate, channel, traits)
        features = utterance_features(frontend, blocks, centred=False)
        if not len(features) and not (traits.silent and frontend.settings.vad.enabled):
            silent = ", or the VAD finds no speech in it" if frontend.settings.vad.enabled else ""
            raise InputError(f"{place}: it is shorter than a frame{silent}. Give a recording of speech.")
        if traits.silent or is_constant(features):
            raise InputError(f"{place}: the channel used ({channel}) is {SILENCE}. Give one with speech.")
        if traits.is_narrow(top_hz) and not self._warned:
            self._warned = True
            message = "%s is narrowband (as 8 kHz audio is), but the model's front end reaches %g Hz. %s."
            log.warning(message, place, top_hz, NARROW)
        return place, features

    def _as_embedding(self, audio: str | bytes | Samples) -> np.ndarray | None:
        if isinstance(audio, Samples) and audio.rate is None and audio.array.dtype.kind == "f":
            array = audio.array
            if array.shape == (self.dim,):
                if not np.isfinite(array).all():
                    raise InputError("embedding: it holds NaN or infinity. Pass what `embed` returned.")
                return array
            # Several embeddings, or one of another model, would pass for a few frames of audio.
            if max(array.shape) <= LONGEST_EMBEDDING or array.shape[-1] == self.dim:
                raise InputError(
                    f"embedding: its shape is {array.shape}, but this model's is ({self.dim},). "
                    "Give one embedding of this model, or a recording."
                )
        return None
