"""Sums over the blocks of a batch, always along one binary tree, whichever ranks hold the blocks.

Floating-point addition is not associative and MPI_SUM promises no order. Here the order depends on the
number of blocks alone, so with batch.group the sum is the same bits on any number of ranks.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence

import numpy as np

from mpitrain.job.comm import Comm, even_ranges

Partials = dict[range, np.ndarray]
"""The sums of the largest subtrees that lie within one rank's blocks."""
NOTHING = np.empty(0, np.float32)


def _halves(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


def _subtrees(node: range, blocks: range) -> list[range]:
    if not blocks or node.stop <= blocks.start or blocks.stop <= node.start:
        return []
    if blocks.start <= node.start and node.stop <= blocks.stop:
        return [node]
    return [subtree for half in _halves(node) for subtree in _subtrees(half, blocks)]


def _total(node: range, known: Collection[range], value: Callable[[range], np.ndarray]) -> np.ndarray:
    """The sum under `node`, the last blocks first. It adds into the arrays that `value` gives."""
    if len(node) == 1 or node in known:
        return value(node)
    left, right = _halves(node)
    result = _total(right, known, value)
    result += _total(left, known, value)
    return result


class Tree:
    def __init__(self, comm: Comm, blocks: int) -> None:
        self._comm, self._root = comm, range(blocks)
        self.owned = even_ranges(blocks, comm.size)
        """The blocks of each rank."""
        self._subtrees = [_subtrees(self._root, owned) for owned in self.owned]
        self._ends = [owned.stop for owned in self.owned]
        self._received = NOTHING

    def _owner(self, node: range) -> int:
        return bisect_right(self._ends, node.start)

    def add_own(self, leaf: Callable[[int], np.ndarray]) -> Partials:
        """Ask for this rank's blocks, the last first, and add into them. Holds O(log blocks) at a time."""
        own = reversed(self._subtrees[self._comm.rank])
        return {node: _total(node, (), lambda block: leaf(block.start)) for node in own}

    def reduce(self, partials: Partials, size: int) -> np.ndarray:
        """The sum of all blocks on rank 0, until the next call. Each node is added by the rank that owns
        its first block."""
        if len(self._received) != size:
            # Kept, because touching fresh pages costs more than the transfer.
            self._received = np.empty(size, np.float32)
        self._comm.barrier()
        return self._move(self._reduce(self._root, partials), self._owner(self._root), 0)

    def _reduce(self, node: range, partials: Partials) -> np.ndarray:
        rank = self._comm.rank
        if node in partials or not _subtrees(node, self.owned[rank]):
            return partials.get(node, NOTHING)
        left, right = _halves(node)
        result = self._reduce(left, partials)
        other = self._move(self._reduce(right, partials), self._owner(right), self._owner(left))
        if rank == self._owner(left):
            result += other
        return result

    def _move(self, array: np.ndarray, source: int, target: int) -> np.ndarray:
        comm = self._comm
        if source == target or comm.rank not in (source, target):
            return array
        if comm.rank == source:
            comm.wait([comm.start_send(array, target)])
            return NOTHING
        comm.wait([comm.start_receive(self._received, source)])
        return self._received

    def start_scatter(self, partials: Partials, parts: Sequence[range], tag: int) -> Callable[[], np.ndarray]:
        """Start a reduce-scatter. The function returned completes it, giving this rank's part."""
        comm, mine = self._comm, parts[self._comm.rank]
        pieces = {node: array[mine.start : mine.stop] for node, array in partials.items()}
        requests = []
        for other in (rank for rank in range(comm.size) if rank != comm.rank):
            for node in self._subtrees[other]:
                pieces[node] = np.empty(len(mine), np.float32)
                requests.append(comm.start_receive(pieces[node], other, tag))
            for node in self._subtrees[comm.rank]:
                theirs = partials[node][parts[other].start : parts[other].stop]
                requests.append(comm.start_send(theirs, other, tag))

        def finish() -> np.ndarray:
            comm.barrier()
            comm.wait(requests)
            return _total(self._root, pieces, pieces.__getitem__)

        return finish
