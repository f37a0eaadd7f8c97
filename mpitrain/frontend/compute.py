"""Kaldi's filterbanks and MFCCs in batched TensorFlow ops, for training, extraction and export."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from mpitrain.frontend import equaliser, filters, frames, speechbrain
from mpitrain.frontend.record import FrontEnd
from mpitrain.job.activity import activity

INT16_SCALE = 32768.0
FLOOR = float(np.finfo(np.float32).eps)
CHUNK_FRAMES = 512


def _constant(values: object) -> Tensor:
    return tf.constant(np.asarray(values, np.float32))


def _framed(frontend: FrontEnd, samples: Tensor) -> Tensor:
    """[B, n] → [B, T, frame], where the frames cover the samples exactly."""
    # Gathering blocks of samples is many times faster than gathering single ones.
    block = math.gcd(frontend.frame_samples, frontend.shift_samples)
    length, shift = frontend.frame_samples // block, frontend.shift_samples // block
    rows, blocks = tf.shape(samples)[0], tf.shape(samples)[1] // block
    count = (blocks - length) // shift + 1
    places = tf.range(count)[:, None] * shift + tf.range(length)
    gathered = tf.gather(tf.reshape(samples, [rows, blocks, block]), places, axis=1)
    return tf.reshape(gathered, [rows, count, frontend.frame_samples])


def _power(frontend: FrontEnd, windowed: Tensor, portable: bool) -> Tensor:
    """[B, T, frame] → [B, T, fft size / 2]. The FFT is faster, but only the product converts to ONNX."""
    size = filters.fft_size(frontend)
    if portable:
        squares = tf.square(tf.matmul(windowed, _constant(filters.fourier_matrix(frontend))))
        return squares[:, :, : size // 2] + squares[:, :, size // 2 :]
    spectrum = tf.signal.rfft(windowed, [size])[:, :, :-1]
    return tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))


def _analyse(frontend: FrontEnd, samples: Tensor, portable: bool) -> tuple[Tensor, Tensor]:
    """Features [B, T, dim] and the energies [B, T] that the VAD decides on."""
    settings = frontend.settings
    x = _framed(frontend, samples * INT16_SCALE)
    if settings.remove_dc:
        x -= tf.reduce_mean(x, axis=2, keepdims=True)
    energy = tf.math.log(tf.maximum(tf.reduce_sum(tf.square(x), axis=2, keepdims=True), FLOOR))
    x -= settings.preemphasis * tf.concat([x[:, :, :1], x[:, :, :-1]], axis=2)
    power = _power(frontend, x * _constant(filters.window(frontend)), portable)
    mel = tf.matmul(power, _constant(filters.mel_matrix(frontend)))
    features = tf.math.log(tf.maximum(mel, settings.mel_floor or FLOOR))
    if settings.kind == "mfcc":
        features = tf.matmul(features, _constant(filters.cepstral_matrix(frontend)))
    if settings.use_energy:
        features = tf.concat([energy, features[:, :, 1:] if settings.kind == "mfcc" else features], axis=2)
    return features, (features if frontend.stores_energy else energy)[:, :, 0]


def batch_features(frontend: FrontEnd, samples: Tensor) -> Tensor:
    """Raw features, from rows of the samples that `frames.samples_needed` names.  [B, n] → [B, T, dim]"""
    return _analyse(frontend, samples, portable=False)[0]


def _covered(frontend: FrontEnd, waveform: Tensor) -> Tensor:
    """The samples under the frames. Audio shorter than a frame is mirrored to give one."""
    total, shift = tf.shape(waveform)[1], frontend.shift_samples
    if frontend.is_speechbrain:
        padded = tf.pad(waveform, [[0, 0], [frontend.lead_samples, frontend.frame_samples]])
        return padded[:, : total // shift * shift + frontend.frame_samples]
    spare = total - frontend.frame_samples + shift if frontend.settings.snip_edges else total + shift // 2
    size = (tf.maximum(spare // shift, 1) - 1) * shift + frontend.frame_samples
    places = tf.range(size) - frontend.lead_samples
    places = tf.maximum(places, -1 - places)
    places -= places // (2 * total) * (2 * total)
    return tf.gather(waveform, tf.minimum(places, 2 * total - 1 - places), axis=1)


def _window_sums(values: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    sums = tf.cumsum(tf.concat([tf.zeros_like(values[:, :1]), values], axis=1), axis=1)
    return tf.gather(sums, stop, axis=1) - tf.gather(sums, first, axis=1)


def _voiced(frontend: FrontEnd, energy: Tensor) -> Tensor:
    """1 for the frames to keep, [B, T]. A graph cannot refuse silence, so there it keeps them all."""
    vad, count = frontend.settings.vad, tf.shape(energy)[1]
    loud = energy > vad.threshold + vad.mean_scale * tf.reduce_mean(energy, axis=1, keepdims=True)
    times = tf.range(count)
    first, stop = tf.maximum(times - vad.context, 0), tf.minimum(times + vad.context + 1, count)
    votes = _window_sums(tf.cast(loud, tf.float32), first, stop)
    voiced = tf.cast(votes >= tf.cast(stop - first, tf.float32) * vad.proportion, tf.float32)
    return voiced + 1 - tf.reduce_max(voiced, axis=1, keepdims=True)


def _sliding_mean(frontend: FrontEnd, features: Tensor) -> Tensor:
    count, window = tf.shape(features)[1], frontend.settings.sliding_frames
    size = tf.minimum(window, count)
    first = tf.minimum(tf.maximum(tf.range(count) - window // 2, 0), count - size)
    sums = _window_sums(tf.cast(features, tf.float64), first, first + size)
    return tf.cast(sums, tf.float32) / tf.cast(size, tf.float32)


def in_decibels(features: Tensor) -> Tensor:
    """SpeechBrain's last step before each segment's mean is subtracted.  [B, T, dim]"""
    floors = tf.reduce_max(features, [1, 2], keepdims=True) - speechbrain.RANGE
    return tf.maximum(features, floors) * speechbrain.DECIBELS


def part_to_subtract(frontend: FrontEnd, total: Tensor) -> Tensor:
    """Of each segment's sum over time, as in `frames.centre`: all of it, or only its level.  [B, 1, dim]"""
    if frontend.settings.normalise != "level":
        return total
    weights, shift = (tf.constant(vector, total.dtype) for vector in equaliser.level_vectors(frontend))
    return tf.reduce_sum(total * weights, axis=2, keepdims=True) * shift


def waveform_to_features(frontend: FrontEnd, waveform: Tensor) -> tuple[Tensor, Tensor]:
    """The whole front end, in ops that convert to ONNX.  [B, samples] in -1..1 → [B, T, dim], int32 [B]

    The VAD moves each row's voiced frames to its start; the frames past its length are zero.
    """
    frontend.require_audio("waveform")
    settings = frontend.settings
    features, energy = _analyse(frontend, _covered(frontend, waveform), portable=True)
    if settings.normalise == "sliding":
        features -= _sliding_mean(frontend, features)
    elif settings.has_global_statistics:
        features = (features - _constant(frontend.mean)) / _constant(frontend.deviation)
    kept = tf.ones_like(energy)
    if settings.vad.enabled:
        voiced, count = _voiced(frontend, energy), tf.shape(energy)[1]
        priority = voiced * tf.cast(count, tf.float32) - tf.cast(tf.range(count), tf.float32)
        priority, order = tf.math.top_k(priority, count)
        order += tf.range(tf.shape(energy)[0])[:, None] * count
        features = tf.gather(tf.reshape(features, [-1, frontend.dim]), order)
        kept = tf.cast(priority > 0, tf.float32)
    lengths = tf.reduce_sum(kept, axis=1)
    if frontend.is_speechbrain:
        features = in_decibels(features)
    if settings.centres_segments:
        total = tf.reduce_sum(features * kept[:, :, None], axis=1, keepdims=True)
        features -= part_to_subtract(frontend, total) / lengths[:, None, None]
    return tf.ensure_shape(features * kept[:, :, None], [None, None, frontend.dim]), tf.cast(
        lengths, tf.int32
    )


def _padding(count: int) -> int:
    """Frames to add, so that few different lengths occur: oneDNN caches about a MiB for each length."""
    return -count % max(16, 1 << count.bit_length() >> 4)


@functools.lru_cache(maxsize=16)
def analyser(frontend: FrontEnd) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from the samples that `frames.samples_needed` names to raw features and energies."""
    frontend.require_audio("waveform")
    with tf.Graph().as_default() as graph:
        given = tf.compat.v1.placeholder(tf.float32, [None])
        results = [rows[0] for rows in _analyse(frontend, given[None], portable=False)]
    # Only a session can run on the calling thread: a tf.function would queue behind the step's kernels.
    # Always the CPU, so that cached features do not depend on which rank had a GPU.
    options = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
        device_count={"GPU": 0},
    )
    session = tf.compat.v1.Session(graph=graph, config=options)

    def analyse(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = (len(samples) - frontend.frame_samples) // frontend.shift_samples + 1
        padded = np.zeros(len(samples) + _padding(count) * frontend.shift_samples, np.float32)
        padded[: len(samples)] = samples
        features, energy = session.run(results, {given: padded})
        return features[:count], energy[:count]

    return analyse


def _chunk(
    frontend: FrontEnd, held: np.ndarray, dropped: int, first: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Frames [first, stop), from the audio after its first `dropped` samples."""
    activity.beat()
    start, end = frames.samples_needed(frontend, first, stop)
    samples = frames.mirrored(held, start - dropped, end - dropped)
    if frontend.is_speechbrain:
        places = np.arange(start, end)
        samples = samples * ((places >= 0) & (places < dropped + len(held)))
    return analyser(frontend)(samples)


def _first_sample_kept(frontend: FrontEnd, frame: int) -> int:
    """The mirror at the end of the audio may reach back before the frame."""
    return max(frame * frontend.shift_samples - 2 * frontend.frame_samples, 0)


def feature_blocks(
    frontend: FrontEnd, audio: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`raw_features` in parts, in bounded memory. How the audio is cut into blocks changes no bit."""
    analyser(frontend)  # Also for empty audio, impossible settings are an error.
    held, dropped, first = np.zeros(0, np.float32), 0, 0
    for block in audio:
        held = np.concatenate([held, block]) if len(held) else block
        while frames.samples_needed(frontend, first, first + CHUNK_FRAMES)[1] <= dropped + len(held):
            yield _chunk(frontend, held, dropped, first, first + CHUNK_FRAMES)
            first += CHUNK_FRAMES
        needed = _first_sample_kept(frontend, first)
        held, dropped = held[needed - dropped :], needed
    count = frontend.count_frames(dropped + len(held))
    for start in range(first, count, CHUNK_FRAMES):
        yield _chunk(frontend, held, dropped, start, min(start + CHUNK_FRAMES, count))


def span_features(
    frontend: FrontEnd, read: Callable[[int, int], np.ndarray], first: int, stop: int, total: int
) -> np.ndarray | None:
    """Rows [first, stop) of the `total` of `raw_features`, bit for bit, since the chunks are the same.

    `read` gives a slice of the samples. None if the audio is too short for that many frames.
    """
    starts = range(first - first % CHUNK_FRAMES, stop, CHUNK_FRAMES)
    last, dropped = min(starts[-1] + CHUNK_FRAMES, total), _first_sample_kept(frontend, starts[0])
    held = read(dropped, frames.samples_needed(frontend, 0, last + 1)[1])
    if frontend.count_frames(dropped + len(held)) < last:
        return None
    chunks = [_chunk(frontend, held, dropped, start, min(start + CHUNK_FRAMES, last))[0] for start in starts]
    return np.concatenate(chunks)[first - starts[0] : stop - starts[0]]


def raw_features(
    frontend: FrontEnd, samples: np.ndarray | Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Features as Kaldi stores them, before VAD and normalisation, and the energies for the VAD."""
    features, energy = bytearray(), bytearray()
    for values, energies in feature_blocks(
        frontend, [samples] if isinstance(samples, np.ndarray) else samples
    ):
        features += values.tobytes()
        energy += energies.tobytes()
    return np.frombuffer(features, np.float32).reshape(-1, frontend.dim), np.frombuffer(energy, np.float32)


def utterance_features(
    frontend: FrontEnd, samples: np.ndarray | Iterable[np.ndarray], centred: bool = True
) -> np.ndarray:
    """One recording as the network takes it, [T, dim]. Too short or silent, it has no frames.

    A caller that cuts the result into chunks passes `centred=False` and applies `frames.centre` to each.
    """
    features, energy = raw_features(frontend, samples)
    vad = frontend.settings.vad
    times = np.flatnonzero(frames.energy_vad(energy, vad)) if vad.enabled else np.arange(len(energy))
    result = np.empty((len(times), frontend.dim), np.float32)
    for start in range(0, len(times), CHUNK_FRAMES):
        chunk = times[start : start + CHUNK_FRAMES]
        first, stop = frames.span_needed(frontend, chunk, len(features))
        chosen = frames.select_frames(frontend, features[first:stop], chunk, len(features))
        result[start : start + CHUNK_FRAMES] = chosen
    return frames.centre(frontend, result) if centred else result
