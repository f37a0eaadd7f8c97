"""The Python API: embed and compare recordings, in one process and without MPI."""

import os
from pathlib import Path

import numpy as np

from mpitrain.audio.decode import audio_blocks, resample
from mpitrain.comm import Comm
from mpitrain.errors import InputError
from mpitrain.frontend.frames import centre
from mpitrain.inference.folder import read_model
from mpitrain.inference.loading import start_embedder
from mpitrain.scoring.calibration import read_calibration
from mpitrain.scoring.pairs import all_pairs
from mpitrain.scoring.system import choose_method

StrPath = str | os.PathLike[str]
Audio = StrPath | np.ndarray

MOST_CHANNELS = 64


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
        self._calibration = None if calibration is None else read_calibration(Path(calibration))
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
        """The float32 embedding of an audio file, or of samples.

        Samples are floats from -1 to 1, or signed integers at full scale, shaped [samples] or
        [samples, channels]. They are at the model's rate unless `sample_rate` says otherwise.
        """
        from mpitrain.frontend.compute import utterance_features

        frontend = self._stored.frontend
        if isinstance(audio, str | os.PathLike):
            place, blocks = os.fspath(audio), audio_blocks(audio, self.sample_rate, frontend.settings.channel)
        else:
            place, blocks = "samples", iter([self._samples(np.asarray(audio), sample_rate)])
        features = utterance_features(frontend, blocks, centred=False)
        if not len(features):
            silent = ", or the VAD finds no speech in it" if frontend.settings.vad.enabled else ""
            raise InputError(f"{place}: it is shorter than a frame{silent}. Give a recording of speech.")
        embeddings, _ = self._embedder.embed([len(features)], lambda _, a, b: centre(frontend, features[a:b]))
        if not np.isfinite(embeddings).all():
            raise InputError(f"{place}: its embedding is not finite. Check the audio and the model.")
        return embeddings[0]

    def score(self, a: Audio, b: Audio, sample_rate: int | None = None) -> float:
        """How alike two voices are; higher is more alike.

        Each side is what `embed` takes, or what it returned: a float vector of `dim` values.
        """
        if self.method == "dplda":
            self._stored.refuse_piggyback(self._path, "comparing recordings")
        scorer = self._method.scorer
        enrol, test = (scorer.project(self._embedding(side, sample_rate)[None]) for side in (a, b))
        scores = all_pairs(scorer, enrol, test)
        return float((scores if self._calibration is None else self._calibration(scores)).item())

    def _embedding(self, side: Audio, sample_rate: int | None) -> np.ndarray:
        if isinstance(side, np.ndarray) and side.shape == (self.dim,) and side.dtype.kind == "f":
            if not np.isfinite(side).all():
                raise InputError("embedding: it holds NaN or infinity. Pass what `embed` returned.")
            return side
        return self.embed(side, sample_rate)

    def _samples(self, array: np.ndarray, rate: int | None) -> np.ndarray:
        channel = self._stored.frontend.settings.channel
        if array.ndim == 2 and array.shape[0] == 1 < array.shape[1]:
            array = array[0]
        if array.ndim == 2 and channel < array.shape[1] <= MOST_CHANNELS:
            array = array[:, channel]
        if array.ndim != 1:
            raise InputError(f"samples: their shape is {array.shape}. Give [samples] or [samples, channels].")
        if array.dtype in (np.int16, np.int32):
            array = array / -float(np.iinfo(array.dtype).min)
        elif array.dtype.kind != "f":
            raise InputError(f"samples: their type is {array.dtype}. Give floats, int16 or int32.")
        if not np.isfinite(array).all():
            raise InputError("samples: they hold NaN or infinity. Check where they come from.")
        if (peak := np.abs(array).max(initial=0)) > 16:
            raise InputError(f"samples: they reach {peak:g}. Scale floats to -1..1, or pass int16.")
        if rate is not None and rate < 1000:
            raise InputError(f"sample_rate: {rate} is too low for speech. Give it in Hz.")
        return resample(array.astype(np.float32), rate or self.sample_rate, self.sample_rate)
