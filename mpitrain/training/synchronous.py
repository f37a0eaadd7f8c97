"""Put a synchronous job together, and run it."""

import itertools
import logging
from collections.abc import Callable
from contextlib import closing

import tensorflow as tf

from mpitrain.data.loader import Loader
from mpitrain.job.comm import Comm
from mpitrain.job.stopping import StopRequests
from mpitrain.job.timers import Timers
from mpitrain.optim.parameters import Weights
from mpitrain.optim.rules import frozen_groups
from mpitrain.strategies.blocks import Blocks
from mpitrain.strategies.root import Root
from mpitrain.strategies.sharded import Sharded
from mpitrain.strategies.strategy import Strategy, TrainedState
from mpitrain.training.loop import Loop
from mpitrain.training.result import write_result
from mpitrain.training.run.folder import RunFolder
from mpitrain.training.setup import Setup
from mpitrain.training.timing_log import TimingLog

log = logging.getLogger(__name__)

STRATEGIES: dict[str, Callable[..., Strategy]] = {"root": Root, "sharded": Sharded}


def describe(setup: Setup, comm: Comm, residency: str) -> dict[str, object]:
    """Log what is about to run. Returns the facts that the timing report needs."""
    config, state, network = setup.config, setup.state, setup.network
    device = "gpu" if tf.config.get_visible_devices("GPU") else "cpu"
    log.info(
        "%s: %s parameters, %s on the %s. %s utterances, %s classes. Ranks: %d (%s), threads a rank: %d.",
        *(config.model.name, f"{network.layout.trained_size:,}", state.precision, device.upper()),
        *(f"{len(setup.planner.usable):,}", f"{len(state.classes):,}"),
        *(comm.size, config.parallel.strategy, state.threads),
    )
    if state.step:
        log.info("Going on from step %d.", state.step)
    return {
        "strategy": config.parallel.strategy,
        "residency": residency,
        "batch_size": config.batch.size,
        "group": config.batch.group,
        "parameters": network.layout.trained_size + setup.objective.layout.trained_size,
        "network_parameters": network.layout.trained_size,
        "classes": len(state.classes),
        "embedding_dim": network.dim,
        "threads": state.threads,
        "precision": state.precision,
        "device": device,
    }


def start_strategy(
    setup: Setup, comm: Comm, timers: Timers, loader: Loader, arrays: Weights
) -> tuple[Strategy, range]:
    """The strategy, which takes over rank 0's `arrays`, and the rows of a batch that this rank must load."""
    config, network, frozen = setup.config, setup.network, frozen_groups(setup.config.optim)
    blocks = Blocks(comm, timers, config.batch, network, loader.features, setup.state.precision, frozen)
    trained = TrainedState(network.layout, setup.objective.layout, config.optim)
    kind = STRATEGIES[config.parallel.strategy]
    strategy = kind(comm, timers, blocks, setup.objective, trained)
    strategy.load_state(arrays)
    arrays.clear()
    if idle := blocks.counts.count(0):
        log.warning("%d of the ranks have no rows. Raise batch.size, or start fewer ranks.", idle)
    return strategy, blocks.rows_to_load


def train_synchronously(
    setup: Setup, comm: Comm, folder: RunFolder, stop_requests: StopRequests, arrays: Weights
) -> None:
    config, state, timers = setup.config, setup.state, Timers()
    with closing(Loader(setup.corpus, setup.planner, config, comm)) as loader:
        folder.begin(config, state.step)
        timing = TimingLog(comm, timers, folder.path, describe(setup, comm, loader.residency))
        strategy, rows = start_strategy(setup, comm, timers, loader, arrays)
        plans = map(setup.planner.plan, itertools.count(state.step + 1))
        Loop(setup, comm, timers, strategy, folder, stop_requests, timing).run(loader.batches(plans, rows))
    timing.report()
    write_result(setup, comm, folder)
