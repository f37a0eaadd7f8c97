"""The weights and the optimiser's moments of a synchronous run. They live on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from tensorflow import Tensor

from mpitrain.config.schema import OptimConfig
from mpitrain.device.transfer import DeviceComm, host_buffer, shared_buffer, to_device, to_host
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.optim.flat import ROW, FlatLayout, Vector
from mpitrain.optim.parameters import Arrays, Weights
from mpitrain.optim.rules import RULES
from mpitrain.optim.update import Part, Update
from mpitrain.strategies.class_layer import ClassLayer

UPDATES = "count/updates"
Updater = Literal["root", "shares", "all"]
"""Who updates a vector: rank 0, each rank its share, or each rank all of its own copy."""


class Divided(NamedTuple):
    part: Part
    updater: Updater
    counts: list[int]
    """How many of its elements each rank updates for the others, in rank order."""
    buffer: np.ndarray
    """Where its vector arrives on the host. Kept, because touching fresh pages costs more than a transfer."""
    is_shared: bool
    """Whether all ranks have the same buffer."""


class TrainedState:
    def __init__(
        self,
        comm: Comm,
        layouts: Sequence[FlatLayout],
        config: OptimConfig,
        updaters: Sequence[Updater],
        classes: ClassLayer | None = None,
    ) -> None:
        """`layouts` and `updaters` are the network's and the heads'."""
        self._comm, self.parts = comm, []
        for layout, updater in zip(layouts, updaters, strict=True):
            rows = range(layout.size // ROW)
            owned = [rows, *[range(0)] * (comm.size - 1)]
            if updater == "shares":
                owned = even_ranges(len(rows), comm.size)
            part = Part(layout, config, rows if updater == "all" else owned[comm.rank])
            counts = [ROW * len(own) for own in owned]
            shared = shared_buffer(comm, layout.size) if updater == "root" else None
            buffer = host_buffer(layout.size) if shared is None else shared
            self.parts.append(Divided(part, updater, counts, buffer, shared is not None))
        self.network, self.heads = self.parts
        updated = [each.part for each in self.parts]
        self._counts = [None if each.updater == "all" else each.counts for each in self.parts]
        """Of the vectors whose norm must be put together."""
        self._classes, self._class_variables = classes, []
        if classes:
            updated.append(part := Part(classes.layout, config, range(classes.layout.size // ROW)))
            self._counts.append(classes.counts)
            self._class_variables = [part.values, *part.moments]
        self._update, self._updates = Update(config, updated), 0
        self._moment_names = RULES[config.name].moment_names
        self._prefixes = ["", *(f"{name}/" for name in self._moment_names)]

    @property
    def class_values(self) -> Vector | None:
        """This rank's part of a divided class layer."""
        return self._class_variables[0] if self._classes else None

    def update(self, losses: Tensor, gradients: Sequence[Tensor], rate: float) -> np.ndarray:
        """Apply the gradients of this rank's elements, if all is finite. Returns the losses and their norm.

        Collective, unless rank 0 updates the network.
        """
        squares = None
        if self._comm.size > 1 and self.network.updater != "root":
            own = zip(self._update.squares(gradients), self._counts, strict=True)
            gather = DeviceComm(self._comm).allgather_rows
            squares = [gather(x, [count // ROW for count in counts]) if counts else x for x, counts in own]
        settings = to_device(self._update.settings(rate, self._updates + 1))
        outcome = to_host(self._update.apply(losses, gradients, settings, squares))
        self._updates += math.isfinite(outcome[0]) and math.isfinite(outcome[-1])
        return outcome

    def distribute(self, divided: Divided) -> None:
        """Give every rank the values that others have updated. Collective."""
        comm, (part, updater, counts, buffer, is_shared) = self._comm, divided
        if comm.size == 1 or updater == "all":
            return
        if updater == "shares":
            buffer[part.own] = to_host(part.own_values)
            comm.fill_in(buffer, counts)
        elif is_shared:
            comm.barrier()  # No rank reads the old values any more.
            if comm.rank == 0:
                buffer[:] = to_host(part.values)
            comm.barrier()
        else:
            comm.broadcast(buffer if comm.rank else to_host(part.values))
        if comm.rank or updater == "shares":
            part.values.assign(to_device(buffer))

    def weights(self) -> Weights:
        tiles = self._classes.layout.unpack(to_host(self.class_values)) if self._classes else {}
        return self._shared_weights() | tiles

    def _shared_weights(self) -> Weights:
        unpacked = (part.layout.unpack(to_host(part.values)) for part, *_ in self.parts)
        return {name: array for arrays in unpacked for name, array in arrays.items()}

    def arrays(self) -> Arrays:
        """What a checkpoint holds, on rank 0. Collective."""
        arrays: Arrays = self._shared_weights() | {UPDATES: np.array(self._updates)}
        for part, _, counts, *_ in self.parts:
            for prefix, moment in zip(self._moment_names, part.moments, strict=True):
                whole = self._comm.gather_rows(to_host(moment)[: counts[self._comm.rank]], counts)
                if self._comm.rank == 0:
                    arrays |= {f"{prefix}/{name}": x for name, x in part.layout.unpack(whole).items()}
        if self._classes:
            for prefix, variable in zip(self._prefixes, self._class_variables, strict=True):
                arrays |= self._classes.whole(to_host(variable), prefix)
        return arrays

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take rank 0's arrays. Moments that they lack start at zero. Collective."""
        comm = self._comm
        self._updates = comm.share(int(arrays.get(UPDATES, 0)))
        for part, updater, counts, *_ in self.parts:
            names = [] if comm.rank else part.layout.spans
            values = part.layout.pack({name: arrays[name] for name in names})
            comm.broadcast(values)
            part.values.assign(values)
            part.own_values.assign(values[part.own])
            for prefix, moment in zip(self._moment_names, part.moments, strict=True):
                whole = part.layout.pack({name: arrays.get(f"{prefix}/{name}") for name in names})
                if updater == "all":
                    comm.broadcast(whole)
                moment.assign(whole if updater == "all" else comm.scatter_rows(whole, counts))
        if self._classes:
            for prefix, variable in zip(self._prefixes, self._class_variables, strict=True):
                variable.assign(self._classes.own(arrays, prefix))
