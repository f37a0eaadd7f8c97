"""The Python API: embed and compare recordings, in one process and without MPI."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.audio.decode import audio_blocks, resample
from mpitrain.audio.traits import NARROW, SILENCE, Traits, is_constant
from mpitrain.errors import InputError
from mpitrain.frontend.frames import centre
from mpitrain.inference.folder import read_model
from mpitrain.inference.inputs import Samples, checked_rate, mono, unpack
from mpitrain.inference.loading import start_embedder
from mpitrain.job.comm import Comm
from mpitrain.scoring.calibration import read_calibration
from mpitrain.scoring.pairs import all_pairs
from mpitrain.scoring.system import choose_method

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Audio = Any
"""What `inputs.unpack` takes."""

LONGEST_EMBEDDING = 1024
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
        return self._embed(unpack(audio), sample_rate)

    def _embed(self, audio: str | bytes | Samples, sample_rate: int | None) -> np.ndarray:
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
        embeddings, _ = self._embedder.embed([len(features)], lambda _, a, b: centre(frontend, features[a:b]))
        if not np.isfinite(embeddings).all():
            raise InputError(f"{place}: its embedding is not finite. Check the audio and the model.")
        return embeddings[0]

    def score(self, a: Audio, b: Audio, sample_rate: int | None = None) -> float:
        """How alike two voices are; higher is more alike.

        Each side is what `embed` takes, or what it returned: floats shaped [dim] or [1, dim].
        """
        if self.method == "dplda":
            self._stored.refuse_piggyback(self._path, "comparing recordings")
        scorer = self._method.scorer
        enrol, test = (scorer.project(self._embedding(side, sample_rate)[None]) for side in (a, b))
        scores = all_pairs(scorer, enrol, test)
        return float((scores if self._calibration is None else self._calibration(scores)).item())

    def _embedding(self, side: Audio, sample_rate: int | None) -> np.ndarray:
        audio = unpack(side)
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
        return self._embed(audio, sample_rate)


def verify(
    path: Path,
    a: Path,
    b: Path,
    method: str | None,
    backend: Path | None,
    calibration: Path | None,
    allow_code: bool,
) -> tuple[float, str]:
    """The score of two audio files, and its method. The checks come before TensorFlow starts."""
    if method in (None, "dplda") and not backend:
        read_model(path, allow_code).refuse_piggyback(path, "verify")
    for file in a, b:
        if not file.exists():
            raise InputError(f"{file}: no such file. Give an audio file.")
    model = Model(path, method=method, backend=backend, calibration=calibration, allow_code=allow_code)
    return model.score(a, b), model.method
