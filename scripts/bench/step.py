"""Time the real `mpitrain train` against the PyTorch peer, and against itself, and print Markdown tables.

The programs of a table alternate, and a figure is the median over the rounds of a run's median step. DATA
is a data directory with 80 speakers or more; without it, synthetic voices stand in. bfloat16 is timed only
where the processor multiplies it.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mpitrain.audio.synth import write_corpus
from mpitrain.config.load import load_config
from mpitrain.config.schema import ModelConfig
from mpitrain.device.runtime import has_fast_bfloat16, start_tensorflow
from mpitrain.job.comm import Comm
from mpitrain.timing.file import load_timing
from scripts.launch import PEER, PEER_PYTHON, mpitrain, run, step_seconds
from scripts.table import Table

WARM_UP = 3
STANDARD_FEATURES = 32, 200, 80
"""A rank's rows, frames and bins in the standard step."""
NETWORKS = "campplus", "ecapa", "resnet34"


class Result(NamedTuple):
    seconds: float
    mebibytes: float = 0


@dataclass
class Bench:
    config: Path
    rounds: int
    precision: str
    networks: Sequence[str] = NETWORKS

    def ours(self, *settings: str, ranks: int = 2, steps: int = 12) -> Result:
        """With a range of crop lengths, the seconds are those of 200 frames, and leave out compilations."""
        with tempfile.TemporaryDirectory() as run_dir:
            settings += (f"run_dir={run_dir}", f"train.steps={WARM_UP + steps}")
            mpitrain("train", self.config, *settings, ranks=ranks)
            seconds = step_seconds(Path(run_dir))
            memory = max(rank.peak_memory for rank in load_timing(Path(run_dir)).ranks)
        frames = self._frames(settings, len(seconds))
        standard = 200 if len(set(frames)) > 1 else frames[0]
        steady = [s * standard / frames[at] for at, s in enumerate(seconds) if frames[at] in frames[:at]]
        return Result(statistics.median(steady[WARM_UP - 1 :]), memory / 2**20)

    def _frames(self, settings: tuple[str, ...], steps: int) -> list[int]:
        config = load_config(self.config, settings)
        if isinstance(config.batch.frames, int):
            return [config.batch.frames] * steps
        from mpitrain.batches.plan import Planner
        from mpitrain.corpus.corpus import open_corpus

        planner = Planner(
            open_corpus(config.data.train, config.data, Comm(), features=config.features), config, 1
        )
        return [planner.frames(step + 1) for step in range(steps)]

    @staticmethod
    def peer(*options: str, steps: int = 12) -> Result:
        found = json.loads(run(PEER_PYTHON, PEER / "step_time.py", *options, "--steps", steps).output)
        return Result(found["step_seconds"], found["rss_mib"])

    def alternate(self, *programs: Callable[[], Result]) -> list[Result]:
        rounds = []
        for _ in range(self.rounds):
            rounds.append([program() for program in programs])
            print("round:", *(f"{result.seconds:.3f}" for result in rounds[-1]), file=sys.stderr)
        return [
            Result(statistics.median(r.seconds for r in results), max(r.mebibytes for r in results))
            for results in zip(*rounds, strict=True)
        ]


def operations(name: str) -> int:
    """A rank's work by the textbook count: three products a convolution, but no gradient for the features."""
    import tensorflow as tf

    from mpitrain.models.convolution import convolve
    from mpitrain.models.network import Network
    from mpitrain.models.plain_layers import PlainLayers

    counts = []

    def counted(x: tf.Tensor, kernel: tf.Tensor, geometry: Any) -> tf.Tensor:
        y = convolve(x, kernel, geometry)
        counts.append(2 * y.shape[:-1].num_elements() * kernel.shape.num_elements())
        return y

    network = Network(ModelConfig(name=name), STANDARD_FEATURES[2])
    with tf.Graph().as_default():
        weights = {slot.name: tf.zeros(slot.shape) for slot in network.layout.slots}
        network.apply(PlainLayers(weights, product=counted), tf.zeros(STANDARD_FEATURES))
    return 3 * sum(counts) - counts[0]


def matmul_limit(work: int, precision: str) -> Result:
    """The time that so many operations would take at one core's best rate for a large square product."""
    import timeit

    import tensorflow as tf

    x = tf.cast(tf.random.normal([2048, 2048]), precision)
    return Result(min(timeit.repeat(lambda: x @ x, number=1, repeat=8)) * work / (2 * 2048**3))


def xvector(bench: Bench) -> None:
    table = Table(
        "x-vector", "mpitrain", "DDP", "`torch.compile`", "Share of the matmul limit", "MiB per rank"
    )
    work = operations("xvector")
    for precision in dict.fromkeys(["float32", bench.precision]):
        ours, *peers, limit = bench.alternate(
            lambda p=precision: bench.ours(f"train.precision={p}"),
            lambda p=precision: bench.peer("--precision", p, steps=8),
            lambda p=precision: bench.peer("--precision", p, "--compile", steps=8),
            lambda p=precision: matmul_limit(work, p),
        )
        others = [f"{peer.seconds:.3f} s ({peer.seconds / ours.seconds:.2f}×)" for peer in peers]
        table.add(
            precision,
            f"{ours.seconds:.3f} s",
            *others,
            f"{limit.seconds / ours.seconds:.0%}",
            f"{ours.mebibytes:.0f}",
        )


def networks(bench: Bench) -> None:
    table = Table(bench.precision, "mpitrain", "DDP", "Share of the matmul limit", "MiB per rank")
    for name in bench.networks:
        work = operations(name)
        ours, peer, limit = bench.alternate(
            lambda name=name: bench.ours(f"model.name={name}"),
            lambda name=name: bench.peer("--model", name, "--precision", bench.precision),
            lambda work=work: matmul_limit(work, bench.precision),
        )
        theirs = f"{peer.seconds:.2f} s ({peer.seconds / ours.seconds:.2f}×)"
        share = f"{limit.seconds / ours.seconds:.0%}"
        table.add(name, f"{ours.seconds:.2f} s", theirs, share, f"{ours.mebibytes:.0f}")


def side_by_side(bench: Bench) -> Result:
    """The slower of two jobs that never communicate, to show what sharing the machine costs."""
    with ThreadPoolExecutor() as pool:
        return max(pool.map(lambda _: bench.ours("batch.size=32", ranks=1), range(2)))


def scaling(bench: Bench) -> None:
    table = Table(bench.precision, "Step", "Throughput per core, against one rank")
    cases = {
        "1 rank, 32 segments": lambda: bench.ours("batch.size=32", ranks=1),
        "2 separate jobs of 1 rank, at once": lambda: side_by_side(bench),
        "2 ranks, 64 segments": lambda: bench.ours(),
        "2 ranks, 64 segments, `sharded`": lambda: bench.ours("parallel.strategy=sharded"),
        "2 ranks, 64 segments, `batch.group: 32`": lambda: bench.ours("batch.group=32"),
        "1 rank of 2 threads, 64 segments": lambda: bench.ours("parallel.threads=2", ranks=1),
    }
    results = bench.alternate(*cases.values())
    for name, result in zip(cases, results, strict=True):
        table.add(name, f"{result.seconds:.3f} s", f"{results[0].seconds / result.seconds:.0%}")


def lengths(bench: Bench) -> None:
    table = Table(f"`batch.frames`, {bench.precision}", "Step, scaled to 200 frames", "MiB per rank")
    cases = {"200": bench.ours, "[200, 400]": lambda: bench.ours("batch.frames=[200,400]", steps=30)}
    for name, result in zip(cases, bench.alternate(*cases.values()), strict=True):
        table.add(name, f"{result.seconds:.3f} s", f"{result.mebibytes:.0f}")


def groups(bench: Bench) -> None:
    table = Table("`batch.size`, with `batch.group: 32`", "MiB per rank", "Against 64")
    settings = "batch.group=32", "batch.per_speaker=8"
    results = {size: bench.ours(*settings, f"batch.size={size}", steps=1) for size in (64, 640)}
    for size, result in results.items():
        table.add(size, f"{result.mebibytes:.0f}", f"{result.mebibytes / results[64].mebibytes:.2f}×")


TABLES = {table.__name__: table for table in (xvector, networks, scaling, lengths, groups)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    start_tensorflow(Comm(), 1, built_in=True)
    precision = "bfloat16" if has_fast_bfloat16() else "float32"
    with tempfile.TemporaryDirectory() as scratch:
        data = {"train": str((args.data or Path(scratch, "voices/train")).resolve())}
        if not args.data:
            write_corpus(Path(scratch, "voices"), speakers=80, utterances=3, test_speakers=2, seconds=(4, 5))
            data["cache_dir"] = f"{scratch}/cache"
        config = Path(scratch, "config.yaml")
        # The short check_frames only hastens the end of a run, which is not timed.
        train = {"precision": precision, "check_frames": 20}
        config.write_text(json.dumps({"data": data, "train": train, "parallel": {"threads": 1}}))
        for name in args.tables:
            TABLES[name](Bench(config, args.rounds, precision, args.networks))


if __name__ == "__main__":
    main()
