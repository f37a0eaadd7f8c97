"""A telephone line: a band-pass filter, 8 kHz, and the quantisation of G.711."""

import numpy as np
import soxr
from scipy import signal

from mpitrain.frontend.acoustics import power

RATE = 8000
MU_LAW, A_LAW = 1, 2
LINE = np.dtype([("law", "u1"), ("order", "u1"), ("low", "f4"), ("high", "f4"), ("level", "f4")])
"""The law (0 for no line), a Butterworth filter's order and edges in Hz, and the level in dBFS."""


def draw_lines(probability: float, rows: int, random: np.random.Generator) -> np.ndarray:
    lines = np.zeros(rows, LINE)
    lines["law"] = (random.random(rows) < probability) * random.choice([MU_LAW, A_LAW], rows)
    lines["order"] = random.integers(2, 7, rows)
    for name, ends in ("low", (100, 400)), ("high", (3000, 3800)), ("level", (-36, -18)):
        lines[name] = random.uniform(*ends, rows)
    return lines


def companded(samples: np.ndarray, law: int) -> np.ndarray:
    """Encoded and decoded. Both laws have 16 even steps in each octave of the biased magnitude."""
    bias, finest = (132, 8) if law == MU_LAW else (0, 16)
    magnitude = np.minimum(np.abs(samples) * 32768 + bias, 32767)
    step = np.maximum((magnitude.view(np.int32) & 0x7F800000).view(np.float32) / 16, finest)
    return np.copysign((np.floor(magnitude / step) + 0.5) * step - bias, samples) / 32768


def transmit(samples: np.ndarray, rate: int, line: np.void) -> np.ndarray:
    """The level only decides how coarse the codec is: the band comes out as loud as it went in."""
    law, order, low, high, level = line.item()
    band = signal.butter(order, [low, high], "bandpass", fs=RATE, output="sos")
    padded = np.pad(samples, (0, rate // RATE + 2))
    narrow = signal.sosfilt(band, soxr.resample(padded, rate, RATE)).astype(np.float32)
    gain = 10 ** (level / 20) / max(power(narrow), 1e-20) ** 0.5
    return soxr.resample(companded(narrow * gain, law) / gain, RATE, rate)[: len(samples)]
