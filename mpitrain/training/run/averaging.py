"""Which checkpoints `train.final: average` takes."""

import logging

from mpitrain.config.schema import Config
from mpitrain.errors import InputError
from mpitrain.training.run.state import RunState

log = logging.getLogger(__name__)


def averaged_steps(state: RunState, config: Config) -> list[int]:
    return sorted({*state.regular, state.step} - {0})[-config.train.average :] or [0]


def adopt_checkpoints(
    state: RunState, earlier: RunState, config: Config, on_disk: list[int], finished: bool
) -> None:
    """A run that planned no average, or a shorter one, adds the regular checkpoints that are still there."""
    before, wanted = Config.model_validate(earlier.config).train, config.train.average
    if before.final == "average" and before.average >= wanted:
        return
    while len(state.regular) < wanted and (step := state.regular[0] - before.checkpoint_every) in on_disk:
        state.regular = [step, *state.regular]
    count = len(averaged_steps(state, config))
    if finished and count == 1 < wanted:
        raise InputError(
            f"train.final: {config.run_dir} has only the checkpoint of step {state.step} to average. "
            "Use last or best, or raise train.steps and lower train.checkpoint_every.",
            everywhere=True,
        )
    if finished and count < wanted:
        log.warning("the run kept only %d checkpoints to average, and train.average is %d.", count, wanted)


def warn_if_alone(config: Config, steps: int) -> None:
    train = config.train
    if train.final == "average" and train.average > 1 and 0 < steps <= train.checkpoint_every:
        log.warning("train.final: there will be one checkpoint to average. Lower train.checkpoint_every.")
