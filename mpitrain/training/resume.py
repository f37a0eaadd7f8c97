"""Whether a config may go on from a checkpoint, and whether the ranks of a job agree."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpitrain.comm import Comm
from mpitrain.config.schema import Config
from mpitrain.config.show import format_value
from mpitrain.errors import InputError
from mpitrain.training.state import RunState

FREE_SECTIONS = ("run_dir", "data.", "train.", "scoring.", "parallel.threads", "parallel.timeout")
FREE_KEYS = ("optim.schedule_steps", "loss.dplda.init", "loss.dplda.base_backend", "sampling.scorers")
"""With FREE_SECTIONS, the keys that may change between the jobs of a run. Data is compared by content."""


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    before, after = dict(_flat(old)), dict(_flat(new))
    return {
        key: (format_value(before.get(key)), format_value(after.get(key)))
        for key in before | after
        if before.get(key) != after.get(key)
    }


def changes(state: RunState, config: Config, digests: Mapping[str, str | None] | None = None) -> list[str]:
    """A line for each change that would give the run another meaning."""
    # Through the schema, so that a key which is newer than the checkpoint has its default.
    old = Config.model_validate(state.config)
    found = _differences(old.model_dump(mode="json"), config.model_dump(mode="json"))
    unused: tuple[str, ...] = () if state.simulated else ("simulate.",)
    if not (old.parallel.is_asynchronous or config.parallel.is_asynchronous):
        unused = "parallel.strategy", "server.", "simulate."
    lines = [
        f"  {key}: was {before}, is {after}"
        for key, (before, after) in found.items()
        if not key.startswith(FREE_SECTIONS + unused) and key not in FREE_KEYS
    ]
    follows_dev = config.optim.schedule == "plateau" or old.train.final == config.train.final == "best"
    for key, digest in (digests or {}).items():
        if digest != state.digests.get(key) and (key != "data.dev" or follows_dev):
            before, after = (dict(_flat(each.model_dump(mode="json")))[key] for each in (old, config))
            was = "" if before == after else f"{format_value(before)} "
            lines.append(f"  {key}: the content of {format_value(after)} is not what {was}held at the start")
    return lines


def refuse_changes(state: RunState, config: Config, digests: Mapping[str, str | None] | None = None) -> None:
    if lines := changes(state, config, digests):
        raise InputError(
            "\n".join([
                f"{Path(config.run_dir)}: this run is at step {state.step}, and this would alter it:",
                *lines,
                "Undo them, or choose another run_dir (train.init starts it from this run's model).",
            ]),
            everywhere=True,
        )  # fmt: skip


def require_same_command(state: RunState, config: Config, simulated: bool) -> None:
    if state.simulated != simulated:
        command = "simulate" if state.simulated else "train"
        raise InputError(
            f"{Path(config.run_dir)}: this run was made by `mpitrain {command}`, and only that goes on with "
            "it. Choose another run_dir.",
            everywhere=True,
        )


def require_agreement(comm: Comm, facts: Mapping[str, Any]) -> None:
    """Raise on every rank if any has other facts than rank 0."""
    first = comm.share(facts)
    mine = _differences(first, facts)
    for rank, found in enumerate(comm.collect(mine)):
        if found:
            lines = [
                f"  {key}: {ours} on rank 0, {theirs} on rank {rank}" for key, (ours, theirs) in found.items()
            ]
            raise InputError(
                "\n".join([
                    f"rank {rank} on {comm.hosts[rank]} differs from rank 0 on {comm.hosts[0]}:",
                    *lines,
                    "Give every rank the same installation, config and data.",
                ]),
                everywhere=True,
            )  # fmt: skip
