"""A telephone line: a band-pass filter, 8 kHz, and the quantisation of G.711."""

import math
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from mpitrain.frontend.acoustics import gain_to
from mpitrain.frontend.resampling import low_pass, resample

RATE = 8000
RINGING = 400
"""Samples in which the band filter dies away."""
MU_LAW, A_LAW = 1, 2
LAWS = {MU_LAW: (132, 8), A_LAW: (0, 16)}
"""The bias that is added to a 16-bit magnitude, and the finest step."""
EXPONENT_BITS = 0x7F800000
LINE = np.dtype([("law", "u1"), ("order", "u1"), ("low", "f4"), ("high", "f4"), ("level", "f4")])
"""The law (0 for no line), a Butterworth filter's order and edges in Hz, and the level in dBFS."""


def draw_lines(probability: float | np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    lines = np.zeros(rows, LINE)
    lines["law"] = (random.random(rows) < probability) * random.choice([MU_LAW, A_LAW], rows)
    lines["order"] = random.integers(2, 7, rows)
    for name, ends in ("low", (100, 400)), ("high", (3000, 3800)), ("level", (-36, -18)):
        lines[name] = random.uniform(*ends, rows)
    return lines


class Line(NamedTuple):
    """What the formulas take: numbers, or for a batch tensors of [rows, 1]."""

    bias: Any
    finest: Any
    order: Any
    low: Any
    high: Any
    """The edges, warped as by the bilinear transform."""
    power: Any

    @classmethod
    def drawn(cls, record: np.void) -> Self:
        law, order, low, high, level = record.tolist()
        low, high = (math.tan(math.pi * edge / RATE) for edge in (low, high))
        return cls(*LAWS[law], order, low, high, 10 ** (level / 10))

    def gains(self, size_in: int, size_out: int) -> Any:
        """`low_pass` times the band filter's magnitude. Its phase would hardly reach the features."""
        gains = low_pass(size_in, size_out)
        at = np.tan(np.pi / size_out * np.arange(len(gains), dtype=np.float32).clip(0.1, size_out / 2 - 0.1))
        distance = abs(self.low * self.high / at - at) / (self.high - self.low)
        with np.errstate(over="ignore"):
            return (1 + distance ** (2 * self.order)) ** -0.5 * gains


def companded(samples: np.ndarray, bias: float, finest: float) -> np.ndarray:
    """Encoded and decoded. Both laws have 16 even steps in each octave of the biased magnitude."""
    magnitude = np.minimum(np.abs(samples) * 32768 + bias, 32767)
    step = np.maximum((magnitude.view(np.int32) & EXPONENT_BITS).view(np.float32) / 16, finest)
    return np.copysign((np.floor(magnitude / step) + 0.5) * step - bias, samples) / 32768


def transmit(samples: np.ndarray, rate: int, line: Line) -> np.ndarray:
    """The level only decides how coarse the codec is: the band comes out as loud as it went in."""
    ratio = Fraction(rate, RATE)
    narrow = resample(samples, ratio, math.ceil(len(samples) / ratio), line.gains, RINGING)
    if not (gain := gain_to(narrow, line.power)):
        return np.zeros_like(samples)
    return resample(companded(narrow * gain, line.bias, line.finest) / gain, 1 / ratio, len(samples))
