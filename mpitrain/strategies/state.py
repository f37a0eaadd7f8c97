"""The weights and the optimiser's moments of a synchronous run. They live on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow import Tensor

from mpitrain.config.schema import OptimConfig
from mpitrain.device.transfer import DeviceComm, host_buffer, to_device, to_host
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.optim.flat import ROW, FlatLayout
from mpitrain.optim.parameters import Weights
from mpitrain.optim.rules import RULES
from mpitrain.optim.update import Part, Update

UPDATES = "count/updates"


class Divided(NamedTuple):
    part: Part
    counts: list[int]
    """How many of its elements each rank updates, in rank order."""
    buffer: np.ndarray
    """Where its vector arrives on the host. Kept, because touching fresh pages costs more than a transfer."""


class TrainedState:
    def __init__(self, comm: Comm, layouts: Sequence[FlatLayout], config: OptimConfig, sharded: bool) -> None:
        """`layouts` are the network's and the heads'. Unless `sharded`, rank 0 updates all of them."""
        self._comm, self._sharded, self.parts = comm, sharded and comm.size > 1, []
        for layout in layouts:
            rows = layout.size // ROW
            owned = even_ranges(rows, comm.size) if sharded else [range(rows), *[range(0)] * (comm.size - 1)]
            part = Part(layout, config, owned[comm.rank])
            self.parts.append(Divided(part, [ROW * len(own) for own in owned], host_buffer(layout.size)))
        self.network, self.heads = self.parts
        self._update, self._updates = Update(config, [each.part for each in self.parts]), 0
        self._moment_names = RULES[config.name].moment_names

    def update(self, losses: Tensor, gradients: Sequence[Tensor], rate: float) -> np.ndarray:
        """Apply the gradients of this rank's elements, if all is finite. Returns the losses and their norm.

        Collective if sharded.
        """
        squares = None
        if self._sharded:
            own = zip(self._update.squares(gradients), self.parts, strict=True)
            gather = DeviceComm(self._comm).allgather_rows
            squares = [gather(x, [count // ROW for count in each.counts]) for x, each in own]
        settings = to_device(self._update.settings(rate, self._updates + 1))
        outcome = to_host(self._update.apply(losses, gradients, settings, squares))
        self._updates += math.isfinite(outcome[0]) and math.isfinite(outcome[-1])
        return outcome

    def distribute(self, divided: Divided) -> None:
        """Give every rank the values that others have updated. Collective."""
        comm, (part, counts, buffer) = self._comm, divided
        if self._sharded:
            buffer[part.own] = to_host(part.own_values)
            comm.fill_in(buffer, counts)
            part.values.assign(to_device(buffer))
        elif comm.size > 1:
            comm.broadcast(buffer if comm.rank else to_host(part.values))
            if comm.rank:
                part.values.assign(to_device(buffer))

    def weights(self) -> Weights:
        unpacked = (part.layout.unpack(to_host(part.values)) for part, *_ in self.parts)
        return {name: array for arrays in unpacked for name, array in arrays.items()}

    def arrays(self) -> Weights:
        """What a checkpoint holds, on rank 0. Collective."""
        arrays = self.weights() | {UPDATES: np.array(self._updates)}
        for part, counts, _ in self.parts:
            for prefix, moment in zip(self._moment_names, part.moments, strict=True):
                whole = self._comm.gather_rows(to_host(moment), counts)
                if self._comm.rank == 0:
                    arrays |= {f"{prefix}/{name}": x for name, x in part.layout.unpack(whole).items()}
        return arrays

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take rank 0's arrays. Moments that they lack start at zero. Collective."""
        comm = self._comm
        self._updates = comm.share(int(arrays.get(UPDATES, 0)))
        for part, counts, _ in self.parts:
            names = [] if comm.rank else part.layout.spans
            values = part.layout.pack({name: arrays[name] for name in names})
            comm.broadcast(values)
            part.values.assign(values)
            part.own_values.assign(values[part.own])
            for prefix, moment in zip(self._moment_names, part.moments, strict=True):
                whole = part.layout.pack({name: arrays.get(f"{prefix}/{name}") for name in names})
                moment.assign(comm.scatter_rows(whole, counts))
