"""Choose a config's strategy, and give each rank its part in it."""

from collections.abc import Callable

from mpitrain.optim.parameters import Weights
from mpitrain.strategies.asynchronous.replay import Cluster
from mpitrain.strategies.asynchronous.stepper import run_asynchronously
from mpitrain.strategies.importance.sampler import run_with_importance
from mpitrain.strategies.root import Root
from mpitrain.strategies.sharded import Sharded
from mpitrain.strategies.stepper import Rank, Stepper, Task
from mpitrain.strategies.synchronous import Synchronous

SYNCHRONOUS: dict[str, type[Synchronous]] = {"root": Root, "sharded": Sharded}


def run_strategy(
    task: Task, rank: Rank, arrays: Weights, cluster: Cluster | None, loop: Callable[[Stepper], None]
) -> None:
    """Call `loop` on the ranks that run it. The others work for them until it ends. Collective."""
    config = task.config
    if cluster:
        run_asynchronously(task, rank, arrays, cluster, loop)
    elif config.sampling.kind == "importance":
        run_with_importance(task, rank, arrays, SYNCHRONOUS[config.parallel.strategy], loop)
    else:
        loop(SYNCHRONOUS[config.parallel.strategy](task, rank, arrays))
