"""The CPU time of drawing a trial list and of the dev check, as the number of utterances grows tenfold."""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
from child import mpitrain_command

from mpitrain.config.load import load_config
from mpitrain.job.comm import Comm
from mpitrain.kaldi.archive import ArchiveWriter
from mpitrain.kaldi.tables import write_table
from mpitrain.training.check import check
from mpitrain.training.train import train

GROWTH, MOST_COST = 10, 12
BINS, FRAMES, TAKES, CLASSES = 8, 24, 6, 500
CONFIG = {
    "run_dir": "run",
    "data": {"train": "train", "cache_dir": "cache"},
    "model": {"width": 8},
    "batch": {"size": 64, "frames": FRAMES},
    "loss": {"multiclass": {"weight": 0.5}, "dplda": {"weight": 0.5}},
    "train": {"steps": 200, "precision": "float32"},
    "parallel": {"threads": 1},
}


def time_trials(utterances: int, each: int) -> tuple[float, float]:
    """CPU seconds and peak MiB of the whole command. A speaker has `each` utterances, in two sessions."""
    (folder := Path(f"list-{utterances}-{each}")).mkdir()
    tables = {"wav.scp": "{0}.wav", "utt2spk": "s{1}", "utt2session": "s{1}-{2}"}
    for name, value in tables.items():
        with open(folder / name, "w") as file:  # Line by line, since a child inherits this process's peak.
            file.writelines(f"u{n:07} {value.format(n, n // each, n % 2)}\n" for n in range(utterances))
    with open(folder / "spk2gender", "w") as file:
        file.writelines(f"s{n} {'mf'[n % 2]}\n" for n in range(utterances // each))
    words = mpitrain_command("trials", folder, folder / "trials", "--same-gender", "--cross-session")
    silent = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(words[0], words, os.environ, file_actions=silent), 0)
    if status:
        sys.exit("`mpitrain trials` failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_speech(name: str, utterances: int, seed: int) -> None:
    """A speaker is a pattern of variances."""
    (folder := Path(name)).mkdir()
    random, ids = np.random.default_rng(seed), [f"u{n:07}" for n in range(utterances)]
    voices = np.exp(np.random.default_rng(0).normal(0, 0.7, (utterances // TAKES + 1, BINS)))
    with ArchiveWriter(folder / "feats.ark", folder / "feats.scp", "feats.ark") as writer:
        for n, key in enumerate(ids):
            writer.write(key, (voices[n // TAKES] * random.normal(size=(FRAMES, BINS))).astype(np.float32))
    write_table(folder / "utt2spk", ((key, f"s{n // TAKES}") for n, key in enumerate(ids)))


def time_check(data: str) -> tuple[float, str]:
    """CPU seconds, and the cells of a row."""
    start = time.process_time()
    _, found = check(
        Path("run"),
        Comm(),
        data=data,
        which="last",
        base_vectors=None,
        allow_commands=False,
        allow_code=False,
    )
    seconds = time.process_time() - start
    return seconds, f"{seconds:.1f} | {found['loss_dplda']:.4f} | {found['eer']:.2%}"


def trials_table(utterances: int) -> None:
    print("| Utterances | Per speaker | `trials`, CPU s | Peak, MiB |\n|--:|--:|--:|--:|")
    for count, each in (utterances // GROWTH, 100), (utterances, 100), (utterances, 2):
        print("| {:,} | {} | {:.1f} | {:.0f} |".format(count, each, *time_trials(count, each)), flush=True)


def check_table(utterances: int) -> None:
    Path("config.yaml").write_text(json.dumps(CONFIG))
    write_speech("train", CLASSES * TAKES, seed=1)
    train(load_config("config.yaml"), Comm())
    print("| Utterances | Pairs | `check`, CPU s | DPLDA loss | EER |\n|--:|---|--:|--:|--:|")
    seconds = []
    for count in utterances // GROWTH, utterances:
        write_speech(str(count), count, seed=2)
        spent, cells = time_check(str(count))
        seconds.append(spent)
        print(f"| {count:,} | Sampled | {cells} |", flush=True)
    with patch("mpitrain.heads.dev.ALL_PAIRS_UP_TO", utterances):
        print(f"| {utterances // GROWTH:,} | All | {time_check(str(utterances // GROWTH))[1]} |")
    print(f"\n{GROWTH} times the utterances take {seconds[1] / seconds[0]:.1f} times the time.")
    if seconds[1] > MOST_COST * seconds[0]:
        sys.exit(f"The target of {MOST_COST} was missed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=int, default=10**6, help="utterances for `trials`; 0 skips it")
    parser.add_argument("--dev", type=int, default=120_000, help="utterances for `check`; 0 skips it")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if args.corpus:
            trials_table(args.corpus)
        if args.dev:
            check_table(args.dev)


if __name__ == "__main__":
    main()
