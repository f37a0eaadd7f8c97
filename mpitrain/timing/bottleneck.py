"""Name what holds a run back, and the setting that addresses it."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from mpitrain.timing.record import NETWORK_STAGES, TRANSFER_STAGES, Timing

BOTTLENECK_SHARE = 0.15
"""The share of the time from which a cost other than the network's arithmetic is the bottleneck."""


class Cost(NamedTuple):
    name: str
    seconds: float
    what: str
    advice: str


def _mean_work(timing: Timing, *stages: str) -> float:
    return fmean(rank.mean(*stages).work for rank in timing.trainers.values())


def _data(timing: Timing) -> Cost:
    if timing.facts.get("residency") == "stream":
        advice = "Set data.residency: host if the features fit in memory, or put them on a local disk."
    else:
        advice = "Lower parallel.threads to leave the loader a core, or use less of augment.*."
    seconds = max(rank.mean("batch").work for rank in timing.trainers.values())
    return Cost("data", seconds, "waiting for data", advice)


def _loss_and_update(timing: Timing) -> Cost:
    seconds = timing.ranks[0].mean("loss", "update").work
    if timing.facts.get("strategy") == "root" and len(timing.trainers) > 1:
        return Cost("root", seconds, "the loss and the update on rank 0", "Set parallel.strategy: sharded.")
    advice = "Raise parallel.threads. If it is the loss, lower batch.size: the pairs grow with its square."
    return Cost("heads", seconds, "the loss and the update", advice)


def _transfer(timing: Timing) -> Cost:
    advice = "raise batch.size for more work per transfer. `mpitrain doctor` measures the links."
    if timing.facts.get("strategy") == "root" and len(timing.trainers) > 1:
        advice = f"set parallel.strategy: sharded, or {advice}"
    seconds = _mean_work(timing, *TRANSFER_STAGES)
    return Cost("transfer", seconds, "moving gradients and parameters", advice[0].upper() + advice[1:])


def _without_a_core(timing: Timing) -> tuple[float, float]:
    """The time in which a rank is kept from its core, and in which batch norm waits for one that is."""
    # With a GPU, a rank that uses no CPU is not being kept from one.
    if not str(timing.facts.get("device", "cpu")).lower().startswith("cpu"):
        return 0.0, 0.0
    ranks = timing.trainers.values()
    own = fmean(max(mean.work - mean.cpu, 0.0) for mean in (rank.mean(*NETWORK_STAGES) for rank in ranks))
    return own, min(own, *(rank.mean("norm_sync").waiting for rank in ranks))


def _norm_sync(timing: Timing) -> Cost:
    # The least over ranks: the others' time holds their wait for the slowest, which is another cost.
    seconds = min(rank.mean("norm_sync").wall for rank in timing.trainers.values())
    seconds -= _without_a_core(timing)[1]
    advice = "Set batch.group, which keeps the statistics within a rank."
    return Cost("norm_sync", seconds, "batch norm's sums over ranks", advice)


def _imbalance(timing: Timing) -> Cost:
    work = {number: rank.mean(*NETWORK_STAGES).work for number, rank in timing.trainers.items()}
    slowest = max(work, key=work.__getitem__)
    size, unit = timing.facts.get("batch_size") or 0, len(work) * (timing.facts.get("group") or 1)
    if size % unit:
        advice = f"The slices are uneven: make batch.size a multiple of {unit}."
    else:
        advice = "Look for other work on that host, and give every rank the same parallel.threads and cores."
    what = f"waiting for rank {slowest} on {timing.ranks[slowest].host}"
    return Cost("imbalance", work[slowest] - fmean(work.values()), what, advice)


def _cores(timing: Timing) -> Cost:
    advice = "Start fewer ranks on each host, lower parallel.threads, or move other work away."
    return Cost("cores", sum(_without_a_core(timing)), "waiting for a free core", advice)


def _check(timing: Timing) -> Cost:
    advice = "Raise train.check_every, or use a smaller data.dev."
    return Cost("check", timing.ranks[0].mean("check").wall, "the dev check", advice)


def _checkpoint(timing: Timing) -> Cost:
    advice = "Raise train.checkpoint_every, or put run_dir on a faster disk."
    return Cost("checkpoint", timing.ranks[0].mean("checkpoint").wall, "writing checkpoints", advice)


def _server(timing: Timing) -> Cost:
    """What asynchronous workers lose between gradients, with advice on what the server was doing."""
    server = timing.ranks[0]
    transfer = "Raise batch.size or server.fetch_every. `mpitrain doctor` measures the links."
    advice = {
        _check(timing).advice: server.mean("check").wall,
        _checkpoint(timing).advice: server.mean("checkpoint").wall,
        transfer: server.mean("send", "receive").work,
        "Raise batch.size, for more work in each update.": server.mean("update").work,
    }
    if timing.facts.get("softsync"):
        advice["Raise server.softsync, or set it to null."] = server.mean("receive").waiting
    seconds = fmean(rank.mean("push", "fetch").wall for rank in timing.trainers.values())
    return Cost("server", seconds, "waiting for the server", max(advice, key=advice.__getitem__))


def _scoring(timing: Timing) -> Cost:
    advice = "Raise sampling.interval, lower sampling.utterances, or set sampling.scorers."
    seconds = max(rank.mean("score").wall for rank in timing.trainers.values())
    return Cost("scoring", seconds, "scoring utterances for importance sampling", advice)


def _network(timing: Timing) -> Cost:
    advice = "More ranks or a smaller model.width would shorten the step"
    if timing.facts.get("precision") == "float32":
        advice += ", as would train.precision: bfloat16 where `mpitrain doctor` finds support"
    what = "the network's arithmetic, where the time should go"
    return Cost("network", _mean_work(timing, *NETWORK_STAGES), what, advice + ".")


OVERHEADS: list[Callable[[Timing], Cost]] = [
    _data,
    _loss_and_update,
    _transfer,
    _norm_sync,
    _imbalance,
    _cores,
    _check,
    _checkpoint,
    _scoring,
]


def find_bottleneck(timing: Timing) -> tuple[Cost, float]:
    """The largest overhead if it is worth a change, or else the network; and its share of the time."""
    whole = max(rank.whole.wall for rank in timing.trainers.values()) or 1.0
    # A server's step is an update and a worker's a gradient, so their times cannot be set side by side.
    overheads = [_data, _cores, _server] if timing.ranks[0].role == "server" else OVERHEADS
    cost = max((overhead(timing) for overhead in overheads), key=lambda cost: cost.seconds)
    if cost.seconds < BOTTLENECK_SHARE * whole:
        cost = _network(timing)
    return cost, cost.seconds / whole
