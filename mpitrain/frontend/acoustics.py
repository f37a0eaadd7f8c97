"""Noise and reverberation on waveforms, and generated sounds for users without lists of their own."""

import numpy as np
from scipy import fft

from mpitrain.frontend.resampling import LANES, windows

SILENCE = 1e-20
GENERATED_ROOM_SECONDS = 0.1, 0.7
SIZE_STEP = 2048
"""Transforms come in few sizes, because SciPy keeps the tables of only 16."""


def power(samples: np.ndarray) -> float:
    """The mean square. Not by BLAS, which may share a long sum among threads, and so change its bits."""
    return float(np.einsum("i,i", samples, samples)) / max(len(samples), 1)


def gain_to(samples: np.ndarray, wanted: float) -> float:
    """The factor that gives a mean square, or 0 for silence."""
    found = power(samples)
    return (wanted / found) ** 0.5 if found > SILENCE else 0.0


def at_power(samples: np.ndarray, wanted: float) -> np.ndarray:
    return samples * np.float32(gain_to(samples, wanted))


def looped(samples: np.ndarray, shift: int, length: int) -> np.ndarray:
    """The first samples of an endless repetition that is delayed by `shift`."""
    head = samples[-shift % len(samples) :][:length]
    whole, rest = divmod(length - len(head), len(samples))
    return np.concatenate([head, *[samples] * whole, samples[:rest]])


def reverberate(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The convolution, with the direct sound where it was and the power as it was.

    By overlap-save, with the response in the transform's last lane.
    """
    peak, blocks = int(np.abs(response).argmax()), LANES - 1
    response = response[: peak + len(samples)]
    tail, hop = len(response) - 1, -(-len(samples) // blocks)
    size = SIZE_STEP * fft.next_fast_len(-(-(hop + tail) // SIZE_STEP), real=True)
    padded = np.zeros(blocks * hop + tail, np.float32)
    padded[tail - peak :][: len(samples)] = samples
    rows = np.zeros((LANES, size), np.float32)
    rows[:blocks, : hop + tail] = windows(padded, hop + tail, hop)
    rows[blocks, : tail + 1] = response
    spectra = fft.rfft(rows)
    spectra[:blocks] *= spectra[blocks]
    wet = fft.irfft(spectra)[:blocks, tail : tail + hop].ravel()[: len(samples)]
    return at_power(wet, power(samples))


def generate_room(rate: int, random: np.random.Generator) -> np.ndarray:
    """The direct sound, then noise that falls 60 dB in 0.1 to 0.7 s and has -10 to 5 dB of its energy."""
    length = int(random.uniform(*GENERATED_ROOM_SECONDS) * rate)
    gap = 1 + int(random.uniform(0.001, 0.008) * rate)
    decay = np.exp(np.arange(length, dtype=np.float32) * np.float32(-np.log(1000) / length))
    response = (random.random(length, np.float32) - 0.5) * decay
    # Walls absorb high frequencies, each room by another amount.
    response[1:] += np.float32(random.uniform(0, 0.9)) * response[:-1]
    response[:gap] = 0
    response = at_power(response, 10 ** (random.uniform(-10, 5) / 10) / length)
    response[0] = 1
    return response


def generate_noise(length: int, rate: int, random: np.random.Generator) -> np.ndarray:
    """A loop of noise between white and brown, with resonances, and at times a hum or a swelling level."""
    hertz = fft.rfftfreq(length, 1 / rate)
    octaves = np.log2(np.maximum(hertz, 50))
    knots = np.linspace(octaves[0], octaves[-1], 12)
    decibels = np.interp(octaves, knots, random.normal(0, 5, len(knots)) - random.uniform(0, 6) * knots)
    spectrum = fft.rfft(random.standard_normal(length)) * 10 ** (decibels / 20)
    spectrum[0] = 0
    if random.random() < 0.25:
        lines = (random.uniform(50, 400) * np.arange(1, 9) * length / rate).astype(int) % len(spectrum)
        spectrum[lines] += np.sqrt(np.square(np.abs(spectrum)).sum()) * random.normal(0, 0.4, len(lines))
    noise = fft.irfft(spectrum, length)
    if random.random() < 0.5:
        levels = random.normal(0, 6, max(2, int(random.uniform(1, 8) * length / rate)))
        times = np.linspace(0, len(levels), length, endpoint=False)
        noise *= 10 ** (np.interp(times, np.arange(len(levels)), levels, period=len(levels)) / 20)
    return at_power((noise / np.abs(noise).max()).astype(np.float32), 1)
