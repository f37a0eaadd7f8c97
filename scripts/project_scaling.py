"""Project a run's step to more ranks, for `root` and `sharded`, with the same segments on each rank.

    python -m scripts.project_scaling RUN --gbit 100 --latency-us 2
    python -m scripts.project_scaling --gpu --gbit 100

The figures are projections, not measurements. docs/timing.md gives the model and what it leaves out.
Run this on the kind of machine that trained RUN: it times the run's loss on larger batches.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from mpitrain.config.load import load_config
from mpitrain.config.schema import MANY_CLASSES, Config, DataConfig, LossConfig
from mpitrain.device.runtime import start_tensorflow
from mpitrain.errors import InputError
from mpitrain.job.comm import Comm
from mpitrain.job.command import run_job
from mpitrain.timing.file import load_timing
from mpitrain.timing.record import Timing
from scripts.table import Table

FACTS = (
    "strategy",
    "batch_size",
    "parameters",
    "network_parameters",
    "embedding_dim",
    "classes",
    "threads",
    "precision",
)
LOSS_SHAPES = ((32, 64), (32, 2048), (32, 16384), (512, 512), (1024, 1024), (2048, 2048))
"""(rows, batch size) at which the loss is timed."""
SHORT_EXCHANGES = {"root": 10, "sharded": 20}
"""Barriers, sums and broadcasts of a few values in a step."""


class Bucket(NamedTuple):
    share: float
    """Of the network's parameters."""
    ready: float
    """The share of the backward pass that is done when it leaves."""


ANY_NETWORK = (*(Bucket(0.15, ready) for ready in (0.25, 0.4, 0.55, 0.7, 0.85)), Bucket(0.25, 1.0))
"""Assumed for a measured run, whose timers do not say when each bucket left."""
RESNET34 = (
    Bucket(0.197, 0.0),
    Bucket(0.267, 0.098),
    Bucket(0.183, 0.165),
    Bucket(0.111, 0.279),
    Bucket(0.067, 0.377),
    Bucket(0.045, 0.442),
    Bucket(0.044, 0.507),
    Bucket(0.046, 0.623),
    Bucket(0.040, 1.0),
)
"""Its real buckets. A layer's time is taken to follow its multiplications."""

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
    """To take in one other rank's gradient."""
    norm_sums: float
    loss: LossSeconds
    dim: int
    network: int
    heads: int
    backward: float = 0.0
    """The part of `own_work` during which gradients can travel. 0 without an overlap."""
    buckets: Sequence[Bucket] = ANY_NETWORK
    """In the order in which they leave."""
    least_loss: float = 0.0
    """What `sharded`'s several programs for the loss take, however small the batch."""
    code: float = 0
    """What the pair loss needs of a row. A value in float16 counts as half a float."""
    needs_embeddings: bool = False
    """Whether a loss reads the embeddings of the whole batch."""
    classes: int = 0
    """Of a class layer that may be divided."""
    class_layer: int = 0
    copy: float = 0.0
    """For a float between the host and the device."""
    on_gpu: bool = False
    """The host's cores can then add gradients without slowing the backward pass."""


def measured_step(timing: Timing, loss_growth: LossSeconds, can_overlap: bool = True) -> Step:
    facts, first, ranks = timing.facts, timing.ranks[0], len(timing.ranks)
    batch, is_root = facts["batch_size"], facts["strategy"] == "root"
    # Under `root`, rank 0 takes in a gradient at each level of the tree; under `sharded`, parts of all.
    gradients = math.floor(math.log2(ranks)) if is_root else (ranks - 1) / ranks
    stages = ["loss"] if is_root else ["gather", "loss", "scatter"]
    base = first.mean(*stages).work - loss_growth(batch if is_root else batch / ranks, batch)
    updates = [rank.mean("update").work for rank in timing.ranks]
    on_gpu = facts.get("device") == "gpu"
    overlapped = can_overlap and (on_gpu or len({rank.host for rank in timing.ranks}) > 1)
    return Step(
        rows=batch / ranks,
        own_work=timing.ranks[timing.slowest].own_work + first.mean("sync").work,
        update=max(updates) if overlapped else sum(updates),
        add=first.mean("reduce").work / gradients,
        norm_sums=first.stages["norm_sync"].calls / first.steps if "norm_sync" in first.stages else 0,
        loss=lambda rows, size: max(base, 0.0) + loss_growth(rows, size),
        dim=facts["embedding_dim"],
        network=facts["network_parameters"],
        heads=facts["parameters"] - facts["network_parameters"],
        backward=timing.ranks[timing.slowest].mean("backward").work if can_overlap else 0.0,
        on_gpu=on_gpu,
    )


def pair_head_sizes(config: LossConfig, dim: int) -> tuple[int, int]:
    """Of a row's code, and of the weights."""
    from mpitrain.heads.dplda import Dplda

    head = Dplda("dplda", config.dplda, dim, ["a speaker"], False, (1.0, 1.0))
    return head.code_size, sum(slot.size for slot in head.slots())


def with_config(step: Step, config: Config, classes: int, precision: str) -> Step:
    code = pair_head_sizes(config.loss, step.dim)[0] if config.loss.dplda.weight else 0
    loss, divides = config.loss, config.loss.multiclass.weight and config.sampling.kind != "importance"
    return replace(
        step,
        code=code / 2 if precision == "bfloat16" else code,
        needs_embeddings=bool(loss.own.weight),
        classes=classes if divides else 0,
        class_layer=classes * loss.multiclass.subcentres * step.dim,
    )


def gpu_step() -> Step:
    """Assumed throughout: ResNet34 on VoxCeleb2 with speed perturbation, in groups, bfloat16 and xla."""
    classes = 17_982
    dim = 256
    network = 6_634_336
    code, pair_weights = pair_head_sizes(LossConfig(), dim)
    heads = classes * dim + pair_weights
    flops = 1e13
    host_floats = 2.5e9
    step = Step(
        rows=128,
        own_work=0.1,
        update=0.0,
        add=(network + heads) / host_floats,
        norm_sums=0,
        # Products for the pairs and the classes, and 100 more operations a pair.
        loss=lambda rows, batch: rows * (batch * (4 * code + 100) + 6 * classes * dim) / flops,
        dim=dim,
        network=network,
        heads=heads,
        backward=0.1 * 2 / 3,  # Two of a layer's three products.
        buckets=RESNET34,
        least_loss=0.004,
        copy=1 / host_floats,
        on_gpu=True,
    )
    return with_config(
        step, Config(run_dir="runs/voxceleb", data=DataConfig(train="data/voxceleb2")), classes, "bfloat16"
    )


def overlap_seconds(step: Step, heads: float, ranks: int, link: Link) -> float:
    """What summing the gradients of the network, and of so many floats of the heads, adds to the step.

    As in strategies/overlap.py, the buckets are summed one at a time. The device stands still while one is
    copied to the host. All but the last are copied back after the pass, while the last is being summed.
    """
    if ranks == 1:
        return 0.0
    queue = [(heads, 0.0)] if heads else []
    queue += [(bucket.share * step.network, bucket.ready) for bucket in step.buckets]
    stalled = 0.0
    summed = [0.0]
    for floats, ready in queue:
        stalled += floats * step.copy
        summing = 2 * (ranks - 1) * link.send(floats / ranks)
        adding = step.add * floats / (step.network + step.heads) * (ranks - 1) / ranks
        start = max(summed[-1], ready * step.backward + stalled)
        summed.append(start + summing + adding)
        if not step.on_gpu:
            stalled += adding
    *earlier, last = (floats * step.copy for floats, _ in queue)
    uploaded = max(summed[-2], step.backward + stalled) + sum(earlier)
    return max(uploaded, summed[-1]) + last - step.backward


def project(step: Step, strategy: str, ranks: int, link: Link) -> dict[str, float]:
    """Seconds on the step's critical path, by what they are spent on. Each rank has a host of its own."""
    levels, others, batch = math.ceil(math.log2(ranks)), ranks - 1, step.rows * ranks
    is_root, moved, share = strategy == "root", step.network, 1.0
    divided = not is_root and step.classes >= MANY_CLASSES and step.classes > batch

    def with_all(floats: float, messages: int = 1) -> float:
        """To get a part from every other rank, or to give each one."""
        return others * (link.send(floats) + (messages - 1) * link.latency + floats * step.copy)

    transfer = (step.norm_sums + SHORT_EXCHANGES[strategy]) * levels * link.latency
    if is_root or divided or step.needs_embeddings:
        transfer += 2 * with_all(step.rows * step.dim)
    if is_root:
        loss, update = step.loss(batch, batch), step.update
    else:
        loss = step.loss(step.rows, batch) + max(step.least_loss - step.loss(0, 0), 0.0)
        transfer += with_all(step.rows * step.code) if step.code else 0.0
        moved += step.heads - step.class_layer * divided
        share = moved / (step.network + step.heads)
        # With an overlap, every rank updates all but a divided class layer.
        update = step.update * (share + (1 - share) / ranks if step.backward else 1 / ranks)
    if step.backward:
        transfer += overlap_seconds(step, moved - step.network, ranks, link)
    elif is_root:
        transfer += levels * (link.send(moved) + step.add) + 2 * with_all(moved / ranks)
    else:
        # The network and the heads each send their gradient, its squares and their values.
        transfer += step.add * share * others / ranks + 2 * with_all(moved / ranks, 3)
    return {"network": step.own_work, "loss": loss, "update": update, "transfer": transfer}


def fit_growth(shapes: Sequence[tuple[int, int]], seconds: Sequence[float]) -> LossSeconds:
    """a·rows + b·batch + c·rows·batch, fitted together with a constant, by relative error."""
    terms = np.array([[1, rows, batch, rows * batch] for rows, batch in shapes], float)
    _, a, b, c = nnls(terms / np.array(seconds)[:, None], np.ones(len(shapes)))[0]
    return lambda rows, batch: float(a * rows + b * batch + c * rows * batch)


def time_loss(config: LossConfig, dim: int, classes: int, shapes: Sequence[tuple[int, int]]) -> list[float]:
    import tensorflow as tf

    from mpitrain.batches.plan import Plan
    from mpitrain.heads.objective import Objective, make_heads
    from mpitrain.strategies.loss import DividedLoss

    heads = make_heads(config, dim, [str(number) for number in range(classes)])
    random = np.random.default_rng(0)
    weights = tf.constant(random.normal(0, 0.05, Objective(heads).layout.size), tf.float32)
    seconds = []
    for rows, batch in shapes:
        numbers, ones = np.arange(batch, dtype=np.int32), np.ones(batch, np.float32)
        plan = Plan(1, 1, numbers, numbers, numbers // 2 % classes, numbers, ones, ones)
        embeddings = tf.constant(random.normal(size=(batch, dim)), tf.float32)
        whole, own = (DividedLoss(Objective(heads), Comm(), [range(count)]) for count in (batch, rows))
        others, own_embeddings, tries = whole.gather(weights, embeddings, plan), embeddings[:rows], []
        for _ in range(6):
            wall, cpu = time.perf_counter(), time.process_time()
            gathered = own.gather(weights, own_embeddings, plan)
            complete = gathered._replace(codes=others.codes, embeddings=others.embeddings)
            shares = own.compute(weights, complete, config.multiclass.margin)
            own.scatter(gathered._replace(embeddings=None), shares)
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


def step_of(run_dir: Path) -> tuple[Step, str]:
    """Also says what was measured."""
    timing, config = load_timing(run_dir), load_config(run_dir / "config.yaml")
    facts, first, ranks = timing.facts, timing.ranks[0], len(timing.ranks)
    if ranks < 2 or not first.steps or facts.get("strategy") not in ("root", "sharded"):
        raise InputError(f"{run_dir}: give a run past its warm-up, by root or sharded on 2 ranks or more.")
    if missing := [name for name in FACTS if name not in facts]:
        raise InputError(f"{run_dir}: timing.json lacks {missing[0]}. Train some more steps.")
    start_tensorflow(Comm(), facts["threads"])
    seconds = time_loss(config.loss, facts["embedding_dim"], facts["classes"], LOSS_SHAPES)
    growth = fit_growth(LOSS_SHAPES, seconds)
    has_xla = config.train.kernels != "cpu" and not config.model.is_custom
    step = measured_step(timing, growth, can_overlap=has_xla or facts.get("device") != "gpu")
    step = replace(step, least_loss=seconds[0] - growth(*LOSS_SHAPES[0]))
    source = f"Measured: {first.mean('step').wall * 1000:.0f} ms by {facts['strategy']} on {ranks} ranks."
    return with_config(step, config, facts["classes"], facts["precision"]), source


def run(args: argparse.Namespace) -> None:
    if not (args.gbit > 0 and args.latency_us >= 0 and min(args.ranks) > 0):
        raise InputError("--gbit and --ranks must be above 0, and --latency-us at least 0.")
    step, source = (gpu_step(), "Assumed: a GPU's step of 100 ms.") if args.gpu else step_of(args.run_dir)
    rows = table(step, args.ranks, Link(args.latency_us / 1e6, args.gbit * 1e9 / 8))
    if args.json:
        print(json.dumps({"projected": rows}))
        return
    print(
        f"PROJECTED milliseconds per step, for {args.gbit:g} Gbit/s and {args.latency_us:g} us per rank.\n"
        f"{source}"
    )
    times = ("network", "loss", "update", "transfer", "step")
    printed = Table("strategy", "ranks", "batch", *times, "efficiency")
    for row in rows:
        cells = [f"{row[name] * 1000:.0f}" for name in times]
        printed.add(row["strategy"], row["ranks"], row["batch"], *cells, f"{row['efficiency']:.0%}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("run_dir", nargs="?", metavar="RUN", type=Path)
    source.add_argument("--gpu", action="store_true", help="an assumed step of ResNet34 on a GPU")
    parser.add_argument("--gbit", type=float, required=True, help="a host's link speed, over its ranks")
    parser.add_argument("--latency-us", type=float, default=5.0, help="one way; default: 5")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256, 512])
    parser.add_argument("--json", action="store_true", help="print one JSON object, in seconds")
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments = parse(sys.argv[1:])
    sys.exit(run_job(lambda: run(arguments), on_ranks=False))
