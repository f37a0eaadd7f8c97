"""Sums over the blocks of a batch, always along one binary tree, whichever ranks hold the blocks.

Floating-point addition is not associative and MPI_SUM promises no order. Here the order depends on the
number of blocks alone, so with batch.group the sum is the same bits on any number of ranks.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from tensorflow import Tensor

from mpitrain.device.transfer import host_buffer, to_device, to_host
from mpitrain.job.comm import Comm, even_ranges

Partials = dict[range, Tensor]
"""The sums of the largest subtrees that lie within one rank's blocks. They are added on the device, and the
ranks' sums on the host."""
NOTHING = np.empty(0, np.float32)


def _halves(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


def _subtrees(node: range, blocks: range) -> list[range]:
    if not blocks or node.stop <= blocks.start or blocks.stop <= node.start:
        return []
    if blocks.start <= node.start and node.stop <= blocks.stop:
        return [node]
    return [subtree for half in _halves(node) for subtree in _subtrees(half, blocks)]


def _add(a: Any, b: Any) -> Any:
    """In place, if one of them is a buffer on the host."""
    buffers = [x for x in (a, b) if isinstance(x, np.ndarray) and x.flags.writeable]
    return np.add(a, b, out=buffers[0]) if buffers else a + b


def _total(node: range, known: Collection[range], value: Callable[[range], Any]) -> Any:
    """The sum under `node`, the last blocks first."""
    if len(node) == 1 or node in known:
        return value(node)
    left, right = _halves(node)
    return _add(_total(right, known, value), _total(left, known, value))


class Tree:
    def __init__(self, comm: Comm, blocks: int) -> None:
        self._comm, self._root = comm, range(blocks)
        self.owned = even_ranges(blocks, comm.size)
        """The blocks of each rank."""
        self._subtrees = [_subtrees(self._root, owned) for owned in self.owned]
        self._ends = [owned.stop for owned in self.owned]
        self._buffers: dict[Hashable, np.ndarray] = {}

    def _buffer(self, key: Hashable, size: int) -> np.ndarray:
        """Kept, because touching fresh pages costs more than the transfer."""
        if key not in self._buffers:
            self._buffers[key] = host_buffer(size)
        return self._buffers[key]

    def _owner(self, node: range) -> int:
        return bisect_right(self._ends, node.start)

    def add_own(self, leaf: Callable[[int], Tensor]) -> Partials:
        """Ask for this rank's blocks, the last first, and add them. Holds O(log blocks) at a time."""
        own = reversed(self._subtrees[self._comm.rank])
        return {node: _total(node, (), lambda block: leaf(block.start)) for node in own}

    def reduce(self, partials: Partials, size: int) -> Tensor:
        """The sum of all blocks on rank 0, until the next call. Each node is added by the rank that owns
        its first block."""
        if self._comm.size == 1:
            return partials[self._root]
        own = {node: to_host(x) for node, x in partials.items()}
        self._comm.barrier()
        total = self._move(self._reduce(self._root, own, size), self._owner(self._root), 0, size)
        return to_device(NOTHING if self._comm.rank else total)

    def _reduce(self, node: range, own: dict[range, np.ndarray], size: int) -> np.ndarray:
        rank = self._comm.rank
        if node in own or not _subtrees(node, self.owned[rank]):
            return own.get(node, NOTHING)
        left, right = _halves(node)
        result = self._reduce(left, own, size)
        other = self._move(
            self._reduce(right, own, size), self._owner(right), self._owner(left), size, result
        )
        return _add(result, other) if rank == self._owner(left) else result

    def _move(
        self, array: np.ndarray, source: int, target: int, size: int, held: np.ndarray = NOTHING
    ) -> np.ndarray:
        """`held` is a sum that the target still needs. It may lie in one of the two buffers."""
        comm = self._comm
        if source == target or comm.rank not in (source, target):
            return array
        if comm.rank == source:
            comm.wait([comm.start_send(array, target)])
            return NOTHING
        received = self._buffer(held is self._buffer(False, size), size)
        comm.wait([comm.start_receive(received, source)])
        return received

    def start_scatter(self, partials: Partials, counts: Sequence[int], tag: int) -> Callable[[], Tensor]:
        """Start a reduce-scatter. The function returned completes it, giving this rank's part."""
        comm = self._comm
        if comm.size == 1:
            return lambda: partials[self._root]
        parts = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        own = {node: to_host(x) for node, x in partials.items()}
        pieces, requests = {node: array[parts[comm.rank]] for node, array in own.items()}, []
        for other in (rank for rank in range(comm.size) if rank != comm.rank):
            for node in self._subtrees[other]:
                pieces[node] = self._buffer((tag, node), counts[comm.rank])
                requests.append(comm.start_receive(pieces[node], other, tag))
            for node in self._subtrees[comm.rank]:
                requests.append(comm.start_send(own[node][parts[other]], other, tag))

        def finish() -> Tensor:
            comm.barrier()
            comm.wait(requests)
            return to_device(_total(self._root, pieces, pieces.__getitem__))

        return finish
