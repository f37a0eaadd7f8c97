"""A microphone's response and level. It is nearly flat within a mel bin, so it shifts that bin's log."""

import functools
import math

import numpy as np

from mpitrain.errors import InputError
from mpitrain.frontend import filters
from mpitrain.frontend.record import FrontEnd

CURVES = 16
"""A response is a sum of cosines over the mel bins. The first is the level."""
SHARES = 1 / np.arange(1, CURVES + 1)
"""Their relative deviations."""
NEPERS = math.log(10) / 10
"""The natural logarithm of a power ratio of 1 dB."""


def draw_gains(decibels: float, rows: int, random: np.random.Generator) -> np.ndarray:
    """The cosines' amplitudes in dB, such that the response's root mean square is `decibels` on average."""
    return random.normal(0, decibels * SHARES / np.linalg.norm(SHARES), (rows, CURVES)).astype(np.float32)


def shifts(frontend: FrontEnd) -> np.ndarray:
    """What 1 dB of each cosine adds to the normalised features.  [CURVES, dim]"""
    settings = frontend.settings
    if frontend.external:
        raise InputError(
            "augment.equaliser: the stored features have no record of their front end, so their frequencies "
            "are unknown. Set features.kaldi_conf, or its probability to 0."
        )
    if settings.normalise in ("crop", "sliding"):
        raise InputError(
            f"augment.equaliser: features.normalise {settings.normalise} subtracts the mean spectrum, and "
            "any equaliser with it. Set features.normalise to level or global, or its probability to 0."
        )
    return _responses(frontend)


@functools.lru_cache(maxsize=16)
def level_vectors(frontend: FrontEnd) -> tuple[np.ndarray, np.ndarray]:
    """(w, s): a normalised frame x has a level of w·x dB, and 1 dB of volume adds s to it.  float64 [dim]"""
    shift, deviation = _responses(frontend)[0].astype(np.float64), np.array(frontend.deviation or 1)
    return shift * deviation**2 / np.square(shift * deviation).sum(), shift


def _responses(frontend: FrontEnd) -> np.ndarray:
    settings = frontend.settings
    orders = np.arange(CURVES)[:, None]
    cosines = np.cos(np.pi / settings.bins * orders * (np.arange(settings.bins) + 0.5))
    result = NEPERS * np.where(orders, math.sqrt(2), 1) * cosines
    if settings.kind == "mfcc":
        result = (result @ filters.cepstral_matrix(frontend))[:, settings.use_energy :]
    if settings.use_energy:  # It follows the level alone.
        result = np.hstack([NEPERS * (orders == 0), result])
    return np.asarray(result / (frontend.deviation or 1), np.float32)
