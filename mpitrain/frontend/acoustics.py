"""Noise and reverberation on waveforms, and generated sounds for users without lists of their own."""

import numpy as np
from scipy import fft

BLOCK = 4096


def power(samples: np.ndarray) -> float:
    """The mean square. In parts, since BLAS may share a long sum among threads, which changes its bits."""
    parts = (samples[start : start + 2 * BLOCK] for start in range(0, len(samples), 2 * BLOCK))
    return sum(float(part.dot(part)) for part in parts) / max(len(samples), 1)


def at_power(samples: np.ndarray, wanted: float) -> np.ndarray:
    """Scaled to a mean square. Silence stays silence."""
    found = power(samples)
    return samples * np.float32((wanted / found) ** 0.5) if found > 1e-20 else samples


def looped(samples: np.ndarray, shift: int, length: int) -> np.ndarray:
    """The first samples of an endless repetition that is delayed by `shift`."""
    head = samples[-shift % len(samples) :][:length]
    whole, rest = divmod(length - len(head), len(samples))
    return np.concatenate([head, *[samples] * whole, samples[:rest]])


def _block_spectra(samples: np.ndarray) -> np.ndarray:
    whole, rest = divmod(len(samples), BLOCK)
    blocks = np.zeros((whole + bool(rest), 2 * BLOCK), np.float32)
    blocks[:whole, :BLOCK] = samples[: whole * BLOCK].reshape(whole, BLOCK)
    blocks[whole:, :rest] = samples[whole * BLOCK :]
    return fft.rfft(blocks)


def _convolve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By overlap-add, with zeros at the end. Many short transforms take half the time of one long one."""
    ours, theirs = _block_spectra(a), _block_spectra(b)
    spectra = np.zeros((len(ours) + len(theirs) - 1, BLOCK + 1), np.complex64)
    for delay, spectrum in enumerate(theirs):
        spectra[delay : delay + len(ours)] += ours * spectrum
    blocks = fft.irfft(spectra)
    result = np.zeros((len(blocks) + 1, BLOCK), np.float32)
    result[:-1] = blocks[:, :BLOCK]
    result[1:] += blocks[:, BLOCK:]
    return result.ravel()


def reverberate(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The convolution, with the direct sound where it was and the power as it was."""
    peak = int(np.abs(response).argmax())
    wet = _convolve(samples, response[: peak + len(samples)])
    return at_power(wet[peak : peak + len(samples)], power(samples))


def generate_room(rate: int, random: np.random.Generator) -> np.ndarray:
    """The direct sound, then noise that falls 60 dB in 0.1 to 0.7 s and has -10 to 5 dB of its energy."""
    length, gap = int(random.uniform(0.1, 0.7) * rate), 1 + int(random.uniform(0.001, 0.008) * rate)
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
