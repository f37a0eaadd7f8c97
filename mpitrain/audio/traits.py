"""What makes a recording's embedding meaningless or poor: digital silence, or a narrow band."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

SILENCE = "digital silence or a constant signal, which says nothing about a speaker"
NARROW = "Scores are less reliable unless the model was trained on such audio"

_FLAT_SAMPLES, _FLAT_FEATURES = 2**-22, 1e-4
_TELEPHONE_HZ, _GAP_HZ = 4000, 4600
_EMPTY_BAND = 10 ** (-55 / 10)
"""Power above the telephone band, as a share of all power."""
_FRAME, _FRAMES = 512, 64


class Traits:
    """Silence and bandwidth of the samples that pass through `watch`, before any resampling."""

    def __init__(self) -> None:
        self._low, self._high, self._band_hz = math.inf, -math.inf, math.inf

    def watch(self, blocks: Iterable[np.ndarray], rate: float) -> Iterator[np.ndarray]:
        for block in blocks:
            if len(block):
                if self._band_hz == math.inf:
                    self._band_hz = _TELEPHONE_HZ if _was_upsampled(block, rate) else rate / 2
                self._low, self._high = min(self._low, block.min()), max(self._high, block.max())
            yield block

    @property
    def silent(self) -> bool:
        return bool(0 <= self._high - self._low < _FLAT_SAMPLES)

    def is_narrow(self, top_hz: float) -> bool:
        """Whether it leaves much of a front end's band empty."""
        return self._band_hz < 0.75 * top_hz


def _was_upsampled(samples: np.ndarray, rate: float) -> bool:
    if rate / 2 <= _GAP_HZ or not (count := len(samples) // _FRAME):
        return False
    frames = samples[: count * _FRAME].reshape(count, _FRAME)[:: -(-count // _FRAMES)].astype(np.float64)
    frames -= frames.mean(axis=1, keepdims=True)
    power = np.square(np.abs(np.fft.rfft(frames * np.blackman(_FRAME)))).sum(axis=0)
    return bool(power[np.fft.rfftfreq(_FRAME, 1 / rate) > _GAP_HZ].sum() < _EMPTY_BAND * power.sum())


def is_constant(features: np.ndarray) -> bool:
    """Whether the features are those of digital silence. A single frame is never taken for it."""
    return len(features) > 1 and bool(np.ptp(features, axis=0).max() < _FLAT_FEATURES)
