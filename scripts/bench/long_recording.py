"""The peak memory of `mpitrain extract` on one long recording, from its audio and from cached features."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from scoring import mpitrain

RATE = 16_000


def write_recording(folder: Path, minutes: int) -> None:
    random = np.random.default_rng(0)
    with soundfile.SoundFile(folder / "talk.wav", "w", RATE, 1, "PCM_16") as file:
        for _ in range(minutes):
            file.write(random.normal(0, 0.1, 60 * RATE))
    (folder / "wav.scp").write_text("talk talk.wav\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--minutes", type=int, nargs="+", default=[5, 60])
    args = parser.parse_args()
    print("| Minutes | From audio, GiB | From features, GiB |\n|--:|--:|--:|")
    for minutes in args.minutes:
        with tempfile.TemporaryDirectory() as scratch:
            write_recording(Path(scratch), minutes)
            words = "extract", str(args.model.resolve()), ".", "out", "--cache-dir", "cache", "--threads", "1"
            first, second = (mpitrain(Path(scratch), *words)[1] for _ in range(2))
        print(f"| {minutes} | {first:.2f} | {second:.2f} |", flush=True)


if __name__ == "__main__":
    main()
