"""A corpus of synthetic voices, with a config that trains on it in under a minute."""

import itertools
import json
import wave
from pathlib import Path

import numpy as np

from mpitrain.audio.voices import RATE, Voice
from mpitrain.kaldi.tables import StrPath, write_speakers, write_table
from mpitrain.output import claim_folder

_CONFIG = """\
# A narrow x-vector for the synthetic voices. `mpitrain config` shows every key.
run_dir: {run}
data:
  train: {train}
  dev: {dev}
model:
  width: 96
batch:
  size: 64
  frames: 100
loss:
  multiclass:
    margin_ramp: [0, 0] # A margin that grows would hide how the loss falls.
train:
  steps: 300
  check_every: 100
  checkpoint_every: 100
"""


def write_corpus(
    folder: StrPath,
    *,
    speakers: int = 160,
    utterances: int = 6,
    dev_utterances: int = 2,
    test_speakers: int = 32,
    test_utterances: int = 6,
    seconds: tuple[float, float] = (1.5, 2.5),
    seed: int = 0,
) -> Path:
    """Write train/, dev/ (the same speakers), test/ (others, with trials) and config.yaml, and return that.

    Utterances are counted for each speaker. wav.scp holds relative paths, so each part can be moved.
    """
    folder = Path(folder)
    parts = {
        "train": (range(speakers), range(utterances)),
        "dev": (range(speakers), range(utterances, utterances + dev_utterances)),
        "test": (range(speakers, speakers + test_speakers), range(test_utterances)),
    }
    with claim_folder(folder, dict.fromkeys([*parts, "config.yaml"])).publishing() as scratch:
        for name, (voices, takes) in parts.items():
            speaker_of = _write_part(scratch / name, voices, takes, seconds, seed)
            if name == "test":
                trials = (
                    f"{a} {b} {'target' if speaker_of[a] == speaker_of[b] else 'nontarget'}\n"
                    for a, b in itertools.combinations(speaker_of, 2)
                )
                (scratch / "test/trials").write_text("".join(trials))
        # A JSON string is a YAML string, whatever the path holds.
        paths = {
            name: json.dumps(str(folder.resolve() / name), ensure_ascii=False) for name in ("run", *parts)
        }
        (scratch / "config.yaml").write_text(_CONFIG.format(**paths), "utf-8", "backslashreplace")
    return folder / "config.yaml"


def _write_part(
    folder: Path, voices: range, takes: range, seconds: tuple[float, float], seed: int
) -> dict[str, str]:
    (folder / "wav").mkdir(parents=True)
    speaker_of = {}
    for number in voices:
        voice = Voice.draw(np.random.default_rng([seed, number, 0]))
        for take in takes:
            rng = np.random.default_rng([seed, number, 1 + take])
            utterance = f"s{number:03}-{take:02}"
            speaker_of[utterance] = f"s{number:03}"
            samples = voice.speak(rng, rng.uniform(*seconds))
            with wave.open(str(folder / "wav" / f"{utterance}.wav"), "wb") as file:
                file.setparams((1, 2, RATE, len(samples), "NONE", ""))
                file.writeframes(np.rint(samples * 32767).astype(np.int16).tobytes())
    write_table(folder / "wav.scp", ((utterance, f"wav/{utterance}.wav") for utterance in speaker_of))
    write_speakers(folder, speaker_of, speaker_of.values())
    return speaker_of
