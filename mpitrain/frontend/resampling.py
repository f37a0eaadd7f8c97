"""Resampling in the spectrum, with soxr's filter. On a CPU it is twice as fast, and a GPU can do the same."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import soxr
from scipy import fft

LANES = 4
"""SciPy transforms this many rows at once, in little more time than one."""
REACH = 128
"""Half the length of soxr's filter, in samples of the lower rate."""


def windows(samples: np.ndarray, size: int, hop: int) -> np.ndarray:
    """Overlapping rows of a contiguous array, without a copy."""
    shape, strides = ((len(samples) - size) // hop + 1, size), (hop * samples.itemsize, samples.itemsize)
    return np.ndarray(shape, samples.dtype, samples, strides=strides)


def margin(ratio: Fraction, reach: int) -> int:
    """`reach` samples of the lower rate, in periods. A period is p samples in and q out, for a ratio p/q."""
    return math.ceil(reach / min(ratio.numerator, ratio.denominator))


@functools.lru_cache(maxsize=256)
def low_pass(size_in: int, size_out: int) -> np.ndarray:
    """The gain of each line that the spectra of the two sizes share, measured on an impulse."""
    impulse = np.zeros(size_in)
    impulse[size_in // 2] = 1
    gains = np.abs(fft.rfft(soxr.resample(impulse, size_in, size_out), size_out))
    return gains[: min(size_in, size_out) // 2 + 1].astype(np.float32)


def resample(
    samples: np.ndarray,
    ratio: Fraction,
    count: int,
    gains: Callable[[int, int], np.ndarray] = low_pass,
    reach: int = REACH,
) -> np.ndarray:
    """`count` samples, one for every `ratio` given, with silence around those. By overlap-save."""
    p, q, spare = ratio.numerator, ratio.denominator, margin(ratio, reach)
    size = fft.next_fast_len(math.ceil(count / q / LANES) + 2 * spare, real=True)
    hop = size - 2 * spare
    padded = np.zeros((LANES * hop + 2 * spare) * p, np.float32)
    inside = padded[spare * p :][: len(samples)]
    inside[:] = samples[: len(inside)]
    response = gains(size * p, size * q)
    spectra = np.zeros((LANES, size * q // 2 + 1), np.complex64)
    shared = slice(len(response))
    np.multiply(fft.rfft(windows(padded, size * p, hop * p))[:, shared], response, out=spectra[:, shared])
    return fft.irfft(spectra, size * q)[:, spare * q : (spare + hop) * q].ravel()[:count]
