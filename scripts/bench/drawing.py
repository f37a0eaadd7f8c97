"""Milliseconds to draw a batch by importance, with its weights, from a corpus of VoxCeleb2's size."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from mpitrain.config.sampling import SamplingConfig
from mpitrain.config.schema import BatchConfig
from mpitrain.strategies.importance.draw import Drawer
from mpitrain.strategies.importance.proposal import rates_for

CASES = (128, None), (1024, None), (128, 2), (512, 2), (1024, 2)
"""batch.size and batch.per_speaker. Batches of speakers also get the weights of all their pairs."""


def milliseconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def measure(batch: BatchConfig, utterances: int, speakers: int) -> tuple[float, float]:
    random, numbers = np.random.default_rng(0), np.arange(utterances)
    labels, scores = np.sort(random.integers(speakers, size=utterances)), random.lognormal(0, 1.5, utterances)
    drawer = Drawer(batch, labels, numbers // 8, numbers, pairs=bool(batch.per_speaker))
    renewal = milliseconds(lambda: drawer.use(rates_for(scores, drawer.shares, SamplingConfig())), 5)
    return milliseconds(lambda: drawer.draw(np.random.default_rng(random.integers(2**32))), 200), renewal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=1_100_000)
    parser.add_argument("--speakers", type=int, default=6_000)
    args = parser.parse_args()
    print("| `batch.size` | `batch.per_speaker` | A draw, ms | New rates, ms |\n|---|---|---|---|")
    for size, each in CASES:
        draw, renewal = measure(BatchConfig(size=size, per_speaker=each), args.utterances, args.speakers)
        print(f"| {size} | {each or 'null'} | {draw:.2f} | {renewal:.0f} |")


if __name__ == "__main__":
    main()
