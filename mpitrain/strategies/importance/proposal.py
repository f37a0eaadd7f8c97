"""From gradient norms to the rates at which utterances are drawn, and the variance that follows.

A rate is u / mean(u): how many times as often as by uniform sampling. Its inverse weighs the loss.
"""

import math
from typing import NamedTuple

import numpy as np

from mpitrain.config.schema import SamplingConfig


def rates_for(scores: np.ndarray, shares: np.ndarray, config: SamplingConfig) -> np.ndarray:
    """Rates whose mean under uniform sampling, with its probabilities `shares`, is 1.

    A score that is not finite counts as the mean: leaving the utterance out would bias the gradient.
    """
    known = np.isfinite(scores)
    mean = scores[known].mean(dtype=np.float64) if known.any() else 0.0
    if not mean or known.mean() < config.min_fresh:
        return np.ones(len(scores))
    u = np.where(known, scores / mean, 1.0) + config.smoothing
    rates, cap = u / (shares @ u), config.max_weight
    if rates.min() >= 1 / cap and rates.max() <= cap:
        return rates

    from scipy.optimize import brentq  # Imported late: every rank of every run would spend a second on it.

    # The rates are capped, and the weights follow. Clipping the weights alone would bias the gradient.
    def capped(log_scale: float) -> np.ndarray:
        return np.clip(rates * math.exp(log_scale), 1 / cap, cap)

    ends = math.log(1 / cap / rates.max()), math.log(cap / rates.min())
    rates = capped(brentq(lambda log_scale: shares @ capped(log_scale) - 1, *ends, xtol=1e-9))
    return rates / (shares @ rates)


def effective_sample_size(probabilities: np.ndarray) -> float:
    """(Σp)² / Σp², as a fraction of the corpus."""
    return round(float(probabilities.sum() ** 2 / (probabilities @ probabilities) / len(probabilities)), 9)


class Variances(NamedTuple):
    """The trace of the covariance of one weighted draw's gradient."""

    uniform: float
    ideal: float
    in_use: float


def variances(squares: np.ndarray, rates: np.ndarray, mean_square: float) -> Variances:
    """mean|g|² − |μ|², (mean|g|)² − |μ|² and mean(u)·mean(|g|²/u) − |μ|², where mean_square is |μ|²."""
    moments = squares.mean(), np.sqrt(squares).mean() ** 2, rates.mean() * (squares / rates).mean()
    return Variances(*(max(float(moment) - mean_square, 0.0) for moment in moments))
