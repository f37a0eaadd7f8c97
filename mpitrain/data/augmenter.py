"""Crops that are computed from audio, with the speed, room and noises that the plan drew."""

import functools
import math

import numpy as np
import soxr

from mpitrain.config.schema import Config
from mpitrain.data.corpus import Corpus
from mpitrain.data.effects import NOISES
from mpitrain.data.sounds import corpus_sounds, listed_sounds
from mpitrain.frontend import acoustics, telephone
from mpitrain.frontend.compute import analyser
from mpitrain.frontend.frames import mirrored, samples_needed, select_frames, span_needed
from mpitrain.job.comm import Comm

GENERATED_NOISES, NOISE_SECONDS = 64, 4
VOICES = 3, 7
LONGEST_ROOM_SECONDS = 2


class Augmenter:
    def __init__(self, corpus: Corpus, usable: np.ndarray, config: Config, comm: Comm) -> None:
        """Collective."""
        if "computed" not in corpus.index.facts:
            raise ValueError("open the corpus with `augment`, so that it is indexed by its audio")
        self._corpus, self._usable, self._seed = corpus, usable, config.seed
        self._frontend, self._rate = corpus.frontend, corpus.frontend.sample_rate
        self._lists = {
            name: listed_sounds(part.source, f"augment.{name}.source", self._rate, config.data, comm)
            for name in ("reverb", *NOISES)
            if (part := getattr(config.augment, name)).probability and part.source is not None
        }
        self.speech = corpus_sounds(corpus, config.data, comm)
        self._analyse = analyser(self._frontend)

    def crop(self, i: int, start: int, frames: int, speed: float, effect: np.void | None) -> np.ndarray:
        """As `Corpus.crop`. The clean audio decides which frames are voiced."""
        if not (length := self.speech.lengths.item(i)):
            raise self._corpus.unreadable(i, self.speech.failed.get(i, "its audio is empty."))
        total = max(self._frontend.count_frames(int(length / speed)), 1)
        times = np.arange(total)
        if (voiced := self._corpus.voiced(i)) is not None:
            kept = voiced[np.minimum((times * speed).astype(int), len(voiced) - 1)]
            times = times[kept] if kept.any() else times
        start = max(min(start, len(times) - frames), 0)
        times = times[start : start + frames]
        samples = self._speech(
            i, *samples_needed(self._frontend, *span_needed(self._frontend, times, total)), speed
        )
        if effect is not None:
            samples = self._apply(samples, effect, self._corpus.labels.item(i))
        return select_frames(self._frontend, self._analyse(samples)[0], times, total)

    def _speech(self, i: int, start: int, stop: int, speed: float) -> np.ndarray:
        """Samples [start, stop) of the utterance as it sounds at a speed."""
        first, count = round(start * speed), stop - start
        last = first + (count if speed == 1 else math.ceil((count + 1) * speed))
        length = self.speech.lengths.item(i)
        inside = min(max(first, 0), length - 1)
        samples = mirrored(self.speech.read(i, inside, min(last, length)), first - inside, last - inside)
        return samples if speed == 1 else soxr.resample(samples, self._rate * speed, self._rate)[:count]

    def _apply(self, samples: np.ndarray, effect: np.void, speaker: int) -> np.ndarray:
        random = np.random.default_rng(effect["seed"])
        if effect["reverb"]:
            samples = acoustics.reverberate(samples, self._room(random))
        level = acoustics.power(samples)
        for name in NOISES:
            if (ratio := float(effect[name])) < math.inf:
                noise = self._noise(name, len(samples), speaker, random)
                samples = samples + acoustics.at_power(noise, level * 10 ** (-ratio / 10))
        line = effect["telephone"]
        return telephone.transmit(samples, self._rate, line) if line["law"] else samples

    def _room(self, random: np.random.Generator) -> np.ndarray:
        if (rooms := self._lists.get("reverb")) is None:
            return acoustics.generate_room(self._rate, random)
        i = int(random.integers(len(rooms.lengths)))
        return rooms.read(i, 0, min(rooms.lengths.item(i), LONGEST_ROOM_SECONDS * self._rate))

    def _noise(self, name: str, length: int, speaker: int, random: np.random.Generator) -> np.ndarray:
        listed = self._lists.get(name)
        if listed is None and name == "noise":
            loop = _generated_noise(self._seed, int(random.integers(GENERATED_NOISES)), self._rate)
            return acoustics.looped(loop, int(random.integers(len(loop))), length)
        count = int(random.integers(VOICES[0], VOICES[1] + 1)) if name == "babble" else 1
        if listed is None:
            drawn = self._usable[random.integers(len(self._usable), size=8 * count)]
            others = drawn[(self._corpus.labels[drawn] != speaker) & (self.speech.lengths[drawn] > 0)]
            listed, chosen = self.speech, others[:count]
        else:
            chosen = random.integers(len(listed.lengths), size=count)
        mixture = np.zeros(length, np.float32)
        for i in chosen.tolist():
            mixture += acoustics.at_power(listed.excerpt(i, length, random), 1)
        return mixture


@functools.lru_cache(maxsize=GENERATED_NOISES)
def _generated_noise(seed: int, number: int, rate: int) -> np.ndarray:
    return acoustics.generate_noise(NOISE_SECONDS * rate, rate, np.random.default_rng([seed, 0, number]))
