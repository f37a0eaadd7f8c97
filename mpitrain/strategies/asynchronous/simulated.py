"""Any number of workers in one process. A gradient is computed only when it arrives."""

from collections.abc import Callable, Mapping

import numpy as np

from mpitrain.config.asynchronous import ServerConfig
from mpitrain.device import memory
from mpitrain.errors import InputError
from mpitrain.job.activity import activity
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.asynchronous.dispatcher import Dispatcher
from mpitrain.strategies.asynchronous.server import Job

Compute = Callable[[Job, np.ndarray], tuple[list[float], np.ndarray]]
"""The losses and the gradient of a job, at these parameters."""

WORKER_BYTES = 1000
"""The records that the server, the dispatcher and this module keep for each worker."""


def memory_needed(config: ServerConfig, workers: int, steps: int, vector_bytes: int, copies: int) -> int:
    """The most bytes that a simulation can hold, where what outlasts a step exists in so many `copies`."""
    quorum = config.quorum(workers)
    # The workers of one update fetch the same version, but may each keep another as fetches are skipped.
    versions = min(workers if config.skips_fetches else workers - quorum + 1, steps)
    last_gradients = min(workers, steps * quorum) if config.skips_pushes else 0
    lasting = versions + last_gradients + 2  # The server's parameters and magnitudes.
    passing = quorum + 2  # Pending gradients, the next version, and room for the arithmetic.
    return (copies * lasting + passing) * vector_bytes + workers * WORKER_BYTES


def require_memory(config: ServerConfig, workers: int, steps: int, vector_bytes: int, copies: int) -> None:
    needed = memory_needed(config, workers, steps, vector_bytes, copies)
    room = memory.USABLE_SHARE * memory.free_host_memory()
    if needed > room:
        raise InputError(
            f"simulate.workers: {workers:,} workers need up to {memory.format_size(needed)}, at "
            f"{memory.format_size(vector_bytes)} for each version of the parameters, and there is room "
            f"for {memory.format_size(room)}. Use fewer workers or a smaller model.width."
        )


class SimulatedWorkers:
    def __init__(self, dispatcher: Dispatcher, compute: Compute) -> None:
        self.dispatcher, self._compute = dispatcher, compute
        self._held: dict[int, tuple[int, np.ndarray]] = {}
        """Each worker's clock and parameters. Equal clocks share one array, freed with its last holder."""

    def reset(self, count: int) -> None:
        self._held = {}
        self.dispatcher.reset()

    def start(self, job: Job, values: np.ndarray | None) -> None:
        activity.beat()
        if values is not None:
            self._held[job.worker] = job.clock, values
            self.dispatcher.occupy(values.nbytes, 0)
        self.dispatcher.start(job.worker, job.turn)

    def next_done(self) -> int:
        return self.dispatcher.next_done()

    def result(self, job: Job, push: bool) -> tuple[list[float], np.ndarray | None]:
        losses, gradient = self._compute(job, self._held[job.worker][1])
        self.dispatcher.occupy(gradient.nbytes if push else 0, 1)
        return losses, gradient if push else None

    def arrays(self) -> Weights:
        clocks = np.array([(worker, clock) for worker, (clock, _) in self._held.items()], np.int64)
        versions = {f"version/{clock}": values for clock, values in self._held.values()}
        return versions | {"version/held": clocks.reshape(-1, 2)} | self.dispatcher.arrays()

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        held = arrays["version/held"].tolist()
        self._held = {worker: (clock, arrays[f"version/{clock}"]) for worker, clock in held}
        self.dispatcher.load(arrays)
