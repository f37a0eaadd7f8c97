"""Project a run's step to more ranks, for `root` and `sharded`, with the same segments on each rank.

    python scripts/project_scaling.py RUN --gbit 100 --latency-us 2

The figures are projections, not measurements. docs/timing.md gives the model and what it leaves out.
Run this on the kind of machine that trained RUN: it times the run's loss on larger batches.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from mpitrain.config.load import load_config
from mpitrain.config.schema import LossConfig
from mpitrain.device.runtime import start_tensorflow
from mpitrain.errors import InputError
from mpitrain.job.comm import Comm
from mpitrain.job.command import run_job
from mpitrain.text import align
from mpitrain.timing.file import load_timing
from mpitrain.timing.record import Timing

FACTS = ("strategy", "batch_size", "parameters", "network_parameters", "embedding_dim", "classes", "threads")
LOSS_SHAPES = ((32, 64), (32, 2048), (32, 8192), (512, 512), (1024, 1024), (2048, 2048))
"""(rows, batch size) at which the loss is timed."""

LossSeconds = Callable[[float, float], float]
"""The time for the loss of some rows of a batch."""


@dataclass(frozen=True)
class Link:
    latency: float
    bytes_per_second: float

    def send(self, floats: float) -> float:
        return self.latency + 4 * floats / self.bytes_per_second


@dataclass(frozen=True)
class Step:
    """A measured step. Times are seconds, and sizes are numbers of floats."""

    rows: float
    """Of one rank."""
    own_work: float
    update: float
    """Of all parameters."""
    add: float
    """To take in one other rank's network gradient."""
    norm_sums: float
    loss: LossSeconds
    dim: int
    network: int
    heads: int


def measured_step(timing: Timing, loss_growth: LossSeconds) -> Step:
    facts, first, ranks = timing.facts, timing.ranks[0], len(timing.ranks)
    batch, is_root = facts["batch_size"], facts["strategy"] == "root"
    # Under `root`, rank 0 takes in a gradient at each level of the tree; under `sharded`, parts of all.
    gradients = math.floor(math.log2(ranks)) if is_root else (ranks - 1) / ranks
    base = first.mean("loss").work - loss_growth(batch if is_root else batch / ranks, batch)
    return Step(
        rows=batch / ranks,
        own_work=timing.ranks[timing.slowest].own_work + first.mean("sync").work,
        update=sum(rank.mean("update").work for rank in timing.ranks),
        add=first.mean("reduce").work / gradients,
        norm_sums=first.stages["norm_sync"].calls / first.steps if "norm_sync" in first.stages else 0,
        loss=lambda rows, size: max(base, 0.0) + loss_growth(rows, size),
        dim=facts["embedding_dim"],
        network=facts["network_parameters"],
        heads=facts["parameters"] - facts["network_parameters"],
    )


def project(step: Step, strategy: str, ranks: int, link: Link) -> dict[str, float]:
    """Seconds on the step's critical path, by what they are spent on."""
    levels, others, batch = math.ceil(math.log2(ranks)), ranks - 1, step.rows * ranks
    # Both strategies move each rank's embeddings one way and their gradients back, and begin each of
    # about ten exchanges with a barrier.
    transfer = 2 * others * link.send(step.rows * step.dim) + (step.norm_sums + 10) * levels * link.latency
    if strategy == "root":
        loss, update = step.loss(batch, batch), step.update
        transfer += levels * (link.send(step.network) + step.add)
        transfer += 2 * others * link.send(step.network / ranks)
    else:
        loss, update = step.loss(step.rows, batch), step.update / ranks
        parts = link.send(step.network / ranks) + link.send(step.heads / ranks)
        transfer += 2 * others * parts + step.add * others / ranks
    return {"network": step.own_work, "loss": loss, "update": update, "transfer": transfer}


def fit_growth(shapes: Sequence[tuple[int, int]], seconds: Sequence[float]) -> LossSeconds:
    """a·rows + b·batch + c·rows·batch, fitted together with a constant, by relative error."""
    terms = np.array([[1, rows, batch, rows * batch] for rows, batch in shapes], float)
    _, a, b, c = nnls(terms / np.array(seconds)[:, None], np.ones(len(shapes)))[0]
    return lambda rows, batch: float(a * rows + b * batch + c * rows * batch)


def time_loss(config: LossConfig, dim: int, classes: int, shapes: Sequence[tuple[int, int]]) -> list[float]:
    from mpitrain.data.plan import Plan
    from mpitrain.heads.objective import Objective, make_heads

    heads = make_heads(config, dim, [str(number) for number in range(classes)])
    random = np.random.default_rng(0)
    weights = random.normal(0, 0.05, Objective(heads).layout.size).astype(np.float32)
    seconds = []
    for rows, batch in shapes:
        numbers, ones = np.arange(batch, dtype=np.int32), np.ones(batch, np.float32)
        plan = Plan(1, 1, numbers, numbers, numbers // 2 % classes, numbers, ones, ones)
        embeddings = random.normal(size=(batch, dim)).astype(np.float32)
        objective, tries = Objective(heads), []
        for _ in range(4):
            wall, cpu = time.perf_counter(), time.process_time()
            objective.gradients(weights, embeddings, plan, range(rows), config.multiclass.margin)
            # The CPU time is the smaller one only if other work took the core away.
            tries += [time.perf_counter() - wall, time.process_time() - cpu]
        seconds.append(min(tries))
    return seconds


def table(step: Step, counts: Sequence[int], link: Link) -> list[dict]:
    alone = sum(project(step, "root", 1, link).values())
    rows = []
    for strategy in "root", "sharded":
        for ranks in counts:
            parts = project(step, strategy, ranks, link)
            seconds = sum(parts.values())
            rows.append(
                {"strategy": strategy, "ranks": ranks, "batch": round(step.rows * ranks), **parts}
                | {"step": seconds, "efficiency": alone / seconds}
            )
    return rows


def run(args: argparse.Namespace) -> None:
    if not (args.gbit > 0 and args.latency_us >= 0 and min(args.ranks) > 0):
        raise InputError("--gbit and --ranks must be above 0, and --latency-us at least 0.")
    timing, config = load_timing(args.run_dir), load_config(args.run_dir / "config.yaml")
    facts, first, ranks = timing.facts, timing.ranks[0], len(timing.ranks)
    if ranks < 2 or not first.steps or facts.get("strategy") not in ("root", "sharded"):
        raise InputError(
            f"{args.run_dir}: give a run past its warm-up, by root or sharded on 2 ranks or more."
        )
    if missing := [name for name in FACTS if name not in facts]:
        raise InputError(f"{args.run_dir}: timing.json lacks {missing[0]}. Train some more steps.")
    start_tensorflow(Comm(), facts["threads"])
    seconds = time_loss(config.loss, facts["embedding_dim"], facts["classes"], LOSS_SHAPES)
    step = measured_step(timing, fit_growth(LOSS_SHAPES, seconds))
    rows = table(step, args.ranks, Link(args.latency_us / 1e6, args.gbit * 1e9 / 8))
    if args.json:
        print(json.dumps({"projected": rows}))
        return
    print(
        f"PROJECTED milliseconds per step, for {args.gbit:g} Gbit/s and {args.latency_us:g} us per rank.\n"
        f"Measured: {first.mean('step').wall * 1000:.0f} ms by {facts['strategy']} on {ranks} ranks.\n"
    )
    times = ("network", "loss", "update", "transfer", "step")
    lines = [["strategy", "ranks", "batch", *times, "efficiency"]]
    for row in rows:
        cells = [f"{row[name] * 1000:.0f}" for name in times]
        lines.append(
            [row["strategy"], str(row["ranks"]), str(row["batch"]), *cells, f"{row['efficiency']:.0%}"]
        )
    print("\n".join(align(lines)))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_dir", metavar="RUN", type=Path)
    parser.add_argument("--gbit", type=float, required=True, help="a host's link speed, over its ranks")
    parser.add_argument("--latency-us", type=float, default=5.0, help="one way; default: 5")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256, 512])
    parser.add_argument("--json", action="store_true", help="print one JSON object, in seconds")
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments = parse(sys.argv[1:])
    sys.exit(run_job(lambda: run(arguments), on_ranks=False))
