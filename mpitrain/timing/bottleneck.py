"""Find a run's bottleneck, and the setting that addresses it."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from mpitrain.timing.record import NETWORK_STAGES, TRANSFER_STAGES, Timing

BOTTLENECK_SHARE = 0.15
"""An overhead that takes at least this fraction of the time is the bottleneck."""
CHECK_ADVICE = "Raise train.check_every, or use a smaller data.dev."
CHECKPOINT_ADVICE = "Raise train.checkpoint_every, or put run_dir on a faster disk."


class Cost(NamedTuple):
    name: str
    seconds: float
    what: str
    advice: str


def _mean_work(timing: Timing, *stages: str) -> float:
    return fmean(rank.mean(*stages).work for rank in timing.trainers.values())


def _descheduled(timing: Timing) -> tuple[float, float]:
    """Seconds in which a rank waits for a free core, and in which batch norm waits for such a rank."""
    if not str(timing.facts.get("device", "cpu")).lower().startswith("cpu"):
        return 0.0, 0.0  # With a GPU, an idle CPU is normal.
    ranks = timing.trainers.values()
    own = fmean(max(mean.work - mean.cpu, 0.0) for mean in (rank.mean(*NETWORK_STAGES) for rank in ranks))
    return own, min(own, *(rank.mean("norm_sync").waiting for rank in ranks))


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


def _server(timing: Timing) -> Cost:
    """What asynchronous workers lose between gradients, with advice on what the server was doing."""
    server = timing.ranks[0]
    transfer = "Raise batch.size or server.fetch_every. `mpitrain doctor` measures the links."
    advice = {
        CHECK_ADVICE: server.mean("check").wall,
        CHECKPOINT_ADVICE: server.mean("checkpoint").wall,
        transfer: server.mean("send", "receive").work,
        "Raise batch.size, for more work in each update.": server.mean("update").work,
    }
    if timing.facts.get("softsync"):
        advice["Raise server.softsync, or set it to null."] = server.mean("receive").waiting
    seconds = fmean(rank.mean("push", "fetch").wall for rank in timing.trainers.values())
    return Cost("server", seconds, "waiting for the server", max(advice, key=advice.__getitem__))


def _overheads(timing: Timing) -> Iterator[Cost]:
    first, trainers = timing.ranks[0], timing.trainers.values()
    if timing.facts.get("residency") == "stream":
        advice = (
            "Raise data.workers, set data.residency: host if the data fits in memory, or use a local disk."
        )
    else:
        advice = "Raise data.workers, lower parallel.threads to leave them cores, or use less of augment.*."
    yield Cost("data", max(rank.mean("batch").work for rank in trainers), "waiting for data", advice)

    advice = "Start fewer ranks on each host, lower parallel.threads, or move other work away."
    yield Cost("cores", sum(_descheduled(timing)), "waiting for a free core", advice)

    if first.role == "server":
        # A server's step is an update and a worker's is a gradient, so the costs below do not apply.
        yield _server(timing)
        return

    seconds = first.mean("loss", "update").work
    if timing.facts.get("strategy") == "root" and len(trainers) > 1:
        yield Cost("root", seconds, "the loss and the update on rank 0", "Set parallel.strategy: sharded.")
        advice = "Set parallel.strategy: sharded, or raise batch.size"
    else:
        slow = "Raise parallel.threads. If it is the loss, lower batch.size: the pairs grow with its square."
        yield Cost("heads", seconds, "the loss and the update", slow)
        advice = "Raise batch.size"
    advice += " for more work per transfer. `mpitrain doctor` measures the links."
    yield Cost("transfer", _mean_work(timing, *TRANSFER_STAGES), "moving gradients and parameters", advice)

    # The minimum over ranks: the others' time includes their wait for the slowest, which is `_imbalance`.
    seconds = min(rank.mean("norm_sync").wall for rank in trainers) - _descheduled(timing)[1]
    advice = "Set batch.group, which keeps the statistics within a rank."
    yield Cost("norm_sync", seconds, "batch norm's sums over ranks", advice)
    yield _imbalance(timing)
    yield Cost("check", first.mean("check").wall, "the dev check", CHECK_ADVICE)
    yield Cost("checkpoint", first.mean("checkpoint").wall, "writing checkpoints", CHECKPOINT_ADVICE)

    seconds = max(rank.mean("score").wall for rank in trainers)
    advice = "Raise sampling.interval, lower sampling.utterances, or set sampling.scorers."
    yield Cost("scoring", seconds, "scoring utterances for importance sampling", advice)


def _network(timing: Timing) -> Cost:
    advice = "More ranks or a smaller model.width would shorten the step"
    if timing.facts.get("precision") == "float32":
        advice += ", as would train.precision: bfloat16 where `mpitrain doctor` finds support"
    what = "the network's arithmetic, where the time should go"
    return Cost("network", _mean_work(timing, *NETWORK_STAGES), what, advice + ".")


def find_bottleneck(timing: Timing) -> tuple[Cost, float]:
    """The largest overhead if it is worth a change, or else the network; and its share of the time."""
    whole = max(rank.whole.wall for rank in timing.trainers.values()) or 1.0
    cost = max(_overheads(timing), key=lambda cost: cost.seconds)
    if cost.seconds < BOTTLENECK_SHARE * whole:
        cost = _network(timing)
    return cost, cost.seconds / whole
