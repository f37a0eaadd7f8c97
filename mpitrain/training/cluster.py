"""Find an asynchronous job's workers: real ranks, simulated workers, or those of a recorded run."""

import logging
from pathlib import Path

import numpy as np

from mpitrain.config.schema import Config
from mpitrain.errors import InputError
from mpitrain.job.comm import Comm
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.asynchronous.replay import Cluster, read_steps
from mpitrain.strategies.asynchronous.rules import BASE_RATES, DPLDA_SCALE, TUNED_AT, UNRECORDED_BASE_RATE
from mpitrain.training.run import resume
from mpitrain.training.run.checkpoints import Checkpoints
from mpitrain.training.run.state import RunState

log = logging.getLogger(__name__)


def find_cluster(config: Config, comm: Comm, simulated: bool) -> tuple[Config, Cluster | None]:
    """The cluster is None for a synchronous job. A replay inherits the recorded run's automatic settings."""
    strategy = config.parallel.strategy
    if not config.parallel.is_asynchronous:
        if simulated:
            raise InputError(
                f"parallel.strategy: {strategy} is synchronous, and `mpitrain train` runs it in one process. "
                "To simulate, set it to asgd, sasgd or fasgd."
            )
        return config, None
    if not simulated and comm.size == 1:
        raise InputError(
            f"parallel.strategy: {strategy} needs a server and a worker, and this job has one rank. Start it "
            "with `mpirun -n 2` or more, or use `mpitrain simulate`, which runs the workers in one process."
        )
    config = _with_default_scale(config)
    cluster = Cluster(
        config.simulate.workers if simulated else comm.size - 1, simulated, BASE_RATES[strategy]
    )
    if simulated and config.simulate.replay:
        config, cluster = _replay(config, Path(config.simulate.replay))
    fewest = min((step.workers for step in cluster.record if step.workers), default=cluster.workers)
    if not config.server.quorum(fewest):
        raise InputError(
            f"server.softsync: {config.server.softsync} is more than the number of workers, {fewest}. "
            "Lower it, or set it to null to apply each gradient at once.",
            everywhere=True,
        )
    return config, cluster


def base_rates_of(state: RunState) -> list[float]:
    """Those that an asynchronous run began with."""
    return state.base_rates or [UNRECORDED_BASE_RATE[state.config["parallel"]["strategy"]]] * len(TUNED_AT)


def _with_default_scale(config: Config) -> Config:
    """Scale the DPLDA head's rate down, unless the user has set optim.lr or that scale."""
    optim = config.optim
    if optim.lr is not None or "dplda" in optim.lr_scale.model_fields_set:
        return config
    scales = optim.lr_scale.model_copy(update={"dplda": DPLDA_SCALE})
    return config.model_copy(update={"optim": optim.model_copy(update={"lr_scale": scales})})


def _replay(config: Config, source: Path) -> tuple[Config, Cluster]:
    if source.resolve() == Path(config.run_dir).resolve():
        raise InputError(f"run_dir: {source} is the run to replay. Give the replay a run_dir of its own.")
    checkpoint = Checkpoints(source, keep=1).latest()
    if checkpoint is None:
        raise InputError(
            f"simulate.replay: {source} has no checkpoints/. Give the run_dir of a training run."
        )
    state = RunState(**checkpoint.state)
    recorded = Config.model_validate(state.config)
    if not recorded.parallel.is_asynchronous:
        raise InputError(
            f"simulate.replay: {source} is a synchronous run, with no order of arrival. "
            "`mpitrain train` repeats it."
        )
    record = read_steps(source)
    if changes := resume.changes(state, config.model_copy(update={"simulate": recorded.simulate})):
        log.warning("%s", "\n".join([f"this config is not that of {source}:", *changes]))
    inherited = {
        "parallel": {"threads": config.parallel.threads or state.threads},
        "optim": {"schedule_steps": config.optim.schedule_steps or state.schedule_steps},
        "train": {
            "steps": len(record) if config.train.steps is None else min(config.train.steps, len(record)),
            "precision": state.precision if config.train.precision == "auto" else config.train.precision,
        },
    }
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in inherited.items()}
    workers, rule = max(step.workers or 0 for step in record), config.parallel.strategy
    base_rates = base_rates_of(state) if rule == recorded.parallel.strategy else BASE_RATES[rule]
    return config.model_copy(update=sections), Cluster(workers, True, base_rates, record)


def compare_weights(source: Path, step: int, weights: Weights) -> None:
    """Say whether a replay has reached the recorded run's weights."""
    checkpoints = Checkpoints(source, keep=1)
    if step not in checkpoints.steps():
        log.info("%s has no checkpoint of step %d to compare the weights with.", source, step)
        return
    recorded = checkpoints.load(step).arrays
    if other := [
        name
        for name, array in weights.items()
        if array.tobytes() != np.asarray(recorded.get(name, ())).tobytes()
    ]:
        log.warning("at step %d, %d arrays differ from %s's, such as %s.", step, len(other), source, other[0])
    else:
        log.info("At step %d the weights are those of %s, bit for bit.", step, source)
