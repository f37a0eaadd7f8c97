"""Copy a test set, with half of its sessions moved to another simulated microphone, room and noise floor.

Readers seldom change their set-up, so their trials reward a recipe that leans on it. The copy does not. It
shares no code with the augmentation. DATA needs utt2spk, utt2session, trials, and a wav.scp of files.
"""

import argparse
import shutil
import zlib
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from mpitrain.audio.decode import read_audio
from mpitrain.kaldi.tables import read_table, write_table

RATE, ROOM_SAMPLES = 16000, 4000


def seeded(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def peaking_filter(hertz: float, decibels: float, quality: float) -> tuple[list[float], list[float]]:
    gain, angle = 10 ** (decibels / 40), 2 * np.pi * hertz / RATE
    width, middle = np.sin(angle) / 2 / quality, -2 * np.cos(angle)
    return [1 + width * gain, middle, 1 - width * gain], [1 + width / gain, middle, 1 - width / gain]


def moved(x: np.ndarray, session: np.random.Generator, utterance: np.random.Generator) -> np.ndarray:
    for _ in range(4):
        hertz = np.exp(session.uniform(np.log(120), np.log(7000)))
        x = signal.lfilter(*peaking_filter(hertz, session.normal(0, 6), session.uniform(0.5, 2)), x)
    x = signal.lfilter(*signal.butter(2, session.uniform(30, 180), "high", fs=RATE), x)
    seconds = np.arange(ROOM_SAMPLES) / RATE
    room = session.normal(size=ROOM_SAMPLES) * np.exp(-6.9 * seconds / session.uniform(0.1, 0.35))
    room *= 10 ** (-session.uniform(6, 20) / 20) / np.linalg.norm(room)
    room[0] = 1
    x = signal.fftconvolve(x, room)[: len(x)]
    noise = signal.lfilter([1], [1, -session.uniform(0.5, 0.98)], utterance.normal(size=len(x)))
    x = x + noise / noise.std() * x.std() * 10 ** (-session.uniform(25, 45) / 20)
    return x * 10 ** (session.normal(0, 3) / 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    args = parser.parse_args()
    sessions, files = read_table(args.data / "utt2session"), read_table(args.data / "wav.scp")
    args.out.mkdir(parents=True)
    for number, (name, file) in enumerate(files.items()):
        x, session = read_audio(args.data / file, RATE).astype(float), seeded(sessions[name])
        if session.random() < 0.5:
            x = moved(x, session, seeded(name))
        soundfile.write(args.out / f"{number}.wav", x / max(1, np.abs(x).max()), RATE)
    write_table(args.out / "wav.scp", ((name, f"{number}.wav") for number, name in enumerate(files)))
    for table in "utt2spk", "trials":
        shutil.copyfile(args.data / table, args.out / table)


if __name__ == "__main__":
    main()
