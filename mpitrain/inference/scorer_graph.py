"""A model's scoring as TensorFlow functions, for export: the scorer, and the count of seconds of speech."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.frontend import speech
from mpitrain.frontend.compute import waveform_to_features
from mpitrain.frontend.record import FrontEnd
from mpitrain.scoring.adaptation.adapted import LEAST_DEVIATION, as_norm, cohort_top
from mpitrain.scoring.adaptation.durations import OFFSET, SLOPE, DurationCalibration, terms
from mpitrain.scoring.dplda import Dplda
from mpitrain.scoring.pairs import Cosine
from mpitrain.scoring.system import Method


def _constant(values: Any) -> Tensor:
    return tf.constant(np.asarray(values, np.float32))


def _unit(rows: Tensor) -> Tensor:
    return rows / tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(rows), axis=1, keepdims=True), 1e-30))


def _factors(scorer: Cosine | Dplda, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """As `scorer.factors`, with these embeddings on both sides."""
    if isinstance(scorer, Cosine):
        x = _unit(embeddings - _constant(scorer.mean))
        return x, x
    mean, lda, offset = (_constant(getattr(scorer.reduce, name)) for name in ("mean", "lda", "offset"))
    x = math.sqrt(len(scorer.c)) * _unit((embeddings - mean) @ lda + offset)
    own = tf.reduce_sum((x @ _constant(scorer.Q) + _constant(scorer.c)) * x, axis=1, keepdims=True)
    ones = tf.ones_like(own)
    return tf.concat([x @ _constant(scorer.P), own + scorer.k, ones], 1), tf.concat([x, ones, own], 1)


def _cohort_statistics(scorer: Cosine | Dplda, left: Tensor, cohort: np.ndarray) -> tuple[Tensor, Tensor]:
    projected = scorer.project(cohort)
    right = scorer.factors(projected, projected, np.ones(len(cohort)))[1]
    highest = tf.math.top_k(left @ _constant(right.T), cohort_top(len(cohort))).values
    mean = tf.reduce_mean(highest, axis=1)
    deviation = tf.sqrt(tf.reduce_mean(tf.square(highest - mean[:, None]), axis=1))
    return mean, tf.maximum(deviation, LEAST_DEVIATION)


def _calibrated(
    calibration: DurationCalibration, scores: Tensor, enrol: Tensor, count: Tensor, test: Tensor
) -> Tensor:
    """Seconds of 0 are unknown."""
    shortest, longest, most = calibration.limits.tolist()
    known = (enrol > 0) & (test > 0)
    x, y = (
        tf.math.log(tf.clip_by_value(side, shortest, longest) / math.sqrt(shortest * longest))
        for side in (enrol / count, test)
    )
    t = terms(x, y, 1 - 1 / tf.minimum(count, most))
    pooled, by_duration = (
        sum((own[SLOPE, i].item() * scores + own[OFFSET, i].item()) * term for i, term in enumerate(t))
        for own in calibration.weights
    )
    return tf.where(known, by_duration, pooled)


def score_function(method: Method, dim: int) -> Any:
    """Row i of `enrol` against row i of `test`. An adapted model also takes their lengths."""
    scorer, adapted = method.scorer, method.adapted
    assert isinstance(scorer, Cosine | Dplda)

    def raw(enrol: Tensor, test: Tensor) -> dict[str, Tensor]:
        (left, _), (test_left, right) = _factors(scorer, enrol), _factors(scorer, test)
        scores = tf.reduce_sum(left * right, axis=1)
        if adapted and adapted.cohort is not None:
            scores = as_norm(
                scores, *(_cohort_statistics(scorer, own, adapted.cohort) for own in (left, test_left))
            )
        return {"score": scores}

    signature = [tf.TensorSpec([None, dim], tf.float32, name) for name in ("enrol", "test")]
    if not adapted:
        return tf.function(raw, signature, autograph=False)

    def score(
        enrol: Tensor, test: Tensor, enrol_seconds: Tensor, test_seconds: Tensor, enrol_count: Tensor
    ) -> dict[str, Tensor]:
        scores = raw(enrol, test)["score"]
        return {"score": _calibrated(adapted.calibration, scores, enrol_seconds, enrol_count, test_seconds)}

    signature += [
        tf.TensorSpec([None], tf.float32, name) for name in ("enrol_seconds", "test_seconds", "enrol_count")
    ]
    return tf.function(score, signature, autograph=False)


def seconds_function(frontend: FrontEnd) -> Any:
    """As `speech.speech_seconds`, for each row of a waveform."""

    def seconds(waveform: Tensor) -> dict[str, Tensor]:
        features, lengths = waveform_to_features(speech.without_normalisation(frontend), waveform)
        frames = tf.cast(lengths, tf.float32)
        if columns := speech.level_columns(frontend):
            values = columns[1] * features[:, :, : columns[0]]
            peak = tf.reduce_max(values, axis=2)
            levels = peak + tf.math.log(tf.reduce_sum(tf.exp(values - peak[:, :, None]), axis=2))
            kept = tf.range(tf.shape(levels)[1])[None] < lengths[:, None]
            levels = tf.where(kept, levels, -1e9)
            loudest = tf.math.top_k(levels, tf.minimum(speech.LOUDEST, tf.shape(levels)[1])).values
            floor = (
                tf.reduce_min(tf.where(loudest > -1e9, loudest, 1e9), axis=1, keepdims=True) - speech.QUIET
            )
            frames = tf.reduce_sum(tf.clip_by_value((levels - floor) / speech.RAMP, 0.0, 1.0), axis=1)
        return {"seconds": frames * frontend.frame_shift}

    return tf.function(seconds, [tf.TensorSpec([None, None], tf.float32, "waveform")], autograph=False)
