"""Whether a config may go on from a checkpoint."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpitrain.config.schema import Config
from mpitrain.config.show import format_value
from mpitrain.errors import InputError
from mpitrain.training.run.state import RunState

FREE_SECTIONS = ("run_dir", "data.", "train.", "scoring.", "parallel.threads", "parallel.timeout")
FREE_KEYS = ("optim.schedule_steps", "sampling.scorers")
"""With FREE_SECTIONS, the keys that may change between the jobs of a run. Data is compared by content."""


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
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
    found = differences(old.model_dump(mode="json"), config.model_dump(mode="json"))
    unused: tuple[str, ...] = () if state.simulated else ("simulate.",)
    if not (old.parallel.is_asynchronous or config.parallel.is_asynchronous):
        unused = "parallel.strategy", "server.", "simulate."
    follows_dev = config.optim.schedule == "plateau" or old.train.final == config.train.final == "best"
    fixed = {"train.init"}
    if follows_dev:
        fixed.add("train.check_frames")
    if config.optim.schedule == "plateau":
        fixed.add("train.check_every")  # Patience is counted in checks.
    lines = [
        f"  {key}: was {before}, is {after}"
        for key, (before, after) in found.items()
        if key in fixed or not (key.startswith(FREE_SECTIONS + unused) or key in FREE_KEYS)
    ]
    for key, digest in (digests or {}).items():
        if digest != state.digests.get(key) and (key != "data.dev" or follows_dev):
            before, after = (dict(_flat(each.model_dump(mode="json")))[key] for each in (old, config))
            was = "" if before == after else f"{format_value(before)} "
            lines.append(f"  {key}: the content of {format_value(after)} is not what {was}held at the start")
    return lines


def refuse_changes(state: RunState, config: Config, digests: Mapping[str, str | None] | None = None) -> None:
    if lines := changes(state, config, digests):
        first = f"{Path(config.run_dir)}: this run is at step {state.step}, and this would alter it:"
        fix = "Undo them, or choose another run_dir (train.init starts it from this run's model)."
        raise InputError("\n".join([first, *lines, fix]), everywhere=True)


def require_same_command(state: RunState, config: Config, simulated: bool) -> None:
    if state.simulated != simulated:
        command = "simulate" if state.simulated else "train"
        raise InputError(
            f"{Path(config.run_dir)}: this run was made by `mpitrain {command}`, and only that goes on with "
            "it. Choose another run_dir.",
            everywhere=True,
        )
