"""A source-filter model of speech: glottal pulses and breath, shaped by moving formants.

A speaker is a pitch, a vocal tract and an accent. What is said, the intonation, the microphone and the
noise change with every utterance, so that plain statistics of the spectrum tell speakers apart badly.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.fft

RATE = 16_000
_HOP = 256
_HERTZ = np.fft.rfftfreq(2 * _HOP, 1 / RATE)
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP, dtype=np.float32) + 0.5) / (2 * _HOP))

# Five formants in Hz, the share of pulses in the source, and the level in dB.
_PHONES = np.array(
    [
        [280, 2250, 2950, 3600, 4600, 1, -3],  # i
        [450, 2000, 2600, 3500, 4500, 1, 0],  # e
        [680, 1650, 2450, 3450, 4500, 1, 0],  # æ
        [740, 1150, 2500, 3400, 4450, 1, 0],  # a
        [480, 850, 2450, 3350, 4400, 1, 0],  # o
        [310, 900, 2250, 3300, 4400, 1, -3],  # u
        [480, 1350, 1750, 3300, 4400, 1, -2],  # r
        [250, 1200, 2300, 3300, 4400, 1, -9],  # n
        [4300, 5200, 5900, 6500, 7000, 0, -14],  # s
        [2400, 3100, 3900, 4800, 6000, 0, -12],  # sh
        [500, 1500, 2500, 3500, 4500, 0, -60],  # a pause
    ]
)
_BANDWIDTHS = np.array([80.0, 100, 130, 170, 220])
_RIPPLES = np.cos(np.pi * np.arange(1, 7)[:, None] * np.sqrt(_HERTZ / _HERTZ[-1]))
"""Smooth curves over frequency, from which the colours of microphones and noise are mixed."""


@dataclass(frozen=True)
class Voice:
    pitch: float
    """In Hz."""
    breath: float
    """The level of noise in voiced sounds, relative to the pulses."""
    spectra: np.ndarray
    """[phones, frequencies]: the log gain of the vocal tract."""

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        tract = np.exp(rng.uniform(-0.13, 0.13) + rng.normal(0, 0.04, 5))
        accent = np.exp(rng.normal(0, 0.02, (len(_PHONES), 5)))
        formants = (_PHONES[:, :5] * tract * accent)[:, :, None]
        widths = (_BANDWIDTHS * np.exp(rng.normal(0, 0.25)))[:, None] + formants / 40
        peaks = 0.6 ** np.arange(5)[:, None] / (1 + ((_HERTZ - formants) / (widths / 2)) ** 2)
        gain = peaks.sum(axis=1) + 0.002
        gain *= 10 ** (_PHONES[:, 6:] / 20) / np.sqrt(np.mean(gain**2, axis=1, keepdims=True))
        return cls(np.exp(rng.uniform(np.log(85), np.log(260))), np.exp(rng.uniform(-3, -1)), np.log(gain))

    def speak(self, rng: np.random.Generator, seconds: float) -> np.ndarray:
        """Random phones, as float32 samples at RATE."""
        samples = round(seconds * RATE)
        frames = -(-samples // _HOP) + 1
        mix = _phone_mix(rng, frames)
        voicing = np.repeat(mix @ _PHONES[:, 5], _HOP).astype(np.float32)
        breath = rng.standard_normal(frames * _HOP, np.float32)
        source = voicing * self._pulses(rng, frames) + (1 - voicing * np.float32(1 - self.breath)) * breath
        speech = _analyse(source) * np.exp(mix @ self.spectra + _colour(rng, 0.3), dtype=np.float32)

        noise = rng.standard_normal((*speech.shape, 2), np.float32).view(np.complex64)[..., 0]
        noise *= np.exp(_colour(rng, 0.5), dtype=np.float32)
        snr = rng.uniform(12, 35)
        noise *= np.float32(10 ** (-snr / 20) * _size(speech) / _size(noise))
        result = _synthesise(speech + noise)[:samples]
        return result * np.float32(rng.uniform(0.1, 0.9) / np.abs(result).max(initial=1e-9))

    def _pulses(self, rng: np.random.Generator, frames: int) -> np.ndarray:
        """Pulses of unit power, whose pitch wanders about the speaker's own."""
        knots = rng.normal(0, 0.03) + rng.normal(0, 0.05, frames // 16 + 2)
        pitch = self.pitch * np.exp(np.interp(np.arange(frames) / 16, np.arange(len(knots)), knots))
        cycles = np.cumsum(pitch) * _HOP / RATE
        times = np.interp(np.arange(1, cycles[-1]), [0, *cycles], np.arange(frames + 1) * _HOP)
        before, share = times.astype(int), times % 1
        pulses = np.zeros(frames * _HOP + 2, np.float32)
        pulses[before] = 1 - share
        pulses[before + 1] = share
        return pulses[:-2] * np.float32(np.sqrt(RATE / self.pitch))


def _phone_mix(rng: np.random.Generator, frames: int) -> np.ndarray:
    """[frames, phones]: how much of each phone sounds. Each utterance favours some, and they glide."""
    spoken = rng.choice(len(_PHONES), frames // 4 + 2, p=rng.dirichlet(np.full(len(_PHONES), 3.0)))
    held = np.eye(len(_PHONES))[np.repeat(spoken, rng.integers(4, 11, len(spoken)))[: frames + 2]]
    return (held[:-2] + held[1:-1] + held[2:]) / 3


def _colour(rng: np.random.Generator, depth: float) -> np.ndarray:
    return rng.normal(0, depth, len(_RIPPLES)) @ _RIPPLES


def _size(spectra: np.ndarray) -> float:
    return float(np.sqrt(np.square(spectra.view(np.float32)).sum()))


def _analyse(samples: np.ndarray) -> np.ndarray:
    halves = np.pad(samples, (_HOP, 0)).reshape(-1, _HOP)
    return scipy.fft.rfft(np.hstack([halves[:-1], halves[1:]]) * _WINDOW)


def _synthesise(spectra: np.ndarray) -> np.ndarray:
    frames = scipy.fft.irfft(spectra) * _WINDOW
    return (frames[:-1, _HOP:] + frames[1:, :_HOP]).ravel()
