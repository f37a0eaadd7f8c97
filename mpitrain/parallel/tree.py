"""Sums over the blocks of a batch, always along one binary tree, whichever ranks hold the blocks.

Floating-point addition is not associative and MPI_SUM promises no order. Here the order depends on the
number of blocks alone, so with batch.group the sum is the same bits on any number of ranks.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from mpitrain.comm import Comm, even_ranges

Partials = dict[range, np.ndarray]
"""The sums of the largest subtrees that lie within one rank's blocks."""


def _halves(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


def _subtrees(node: range, blocks: range) -> list[range]:
    if not blocks or node.stop <= blocks.start or blocks.stop <= node.start:
        return []
    if blocks.start <= node.start and node.stop <= blocks.stop:
        return [node]
    return [subtree for half in _halves(node) for subtree in _subtrees(half, blocks)]


class Tree:
    def __init__(self, comm: Comm, blocks: int) -> None:
        self._comm, self._root = comm, range(blocks)
        self.owned = even_ranges(blocks, comm.size)
        """The blocks of each rank."""
        self._subtrees = [_subtrees(self._root, owned) for owned in self.owned]
        self._ends = [owned.stop for owned in self.owned]

    def _owner(self, node: range) -> int:
        return bisect_right(self._ends, node.start)

    def add_own(self, leaf: Callable[[int], np.ndarray]) -> Partials:
        """Ask for this rank's blocks, the last first, and add into them. Holds O(log blocks) at a time."""

        def total(node: range) -> np.ndarray:
            if len(node) == 1:
                return leaf(node.start)
            left, right = _halves(node)
            result = total(right)
            result += total(left)
            return result

        return {node: total(node) for node in reversed(self._subtrees[self._comm.rank])}

    def reduce(self, partials: Partials, size: int) -> np.ndarray:
        """The sum of all blocks on rank 0, and an empty array elsewhere. Each node is added by the rank
        that owns its first block."""
        comm, nothing = self._comm, np.empty(0, np.float32)

        def move(array: np.ndarray, source: int, target: int) -> np.ndarray:
            if source != target and comm.rank == source:
                comm.wait([comm.start_send(array, target)])
                return nothing
            if source != target and comm.rank == target:
                array = np.empty(size, np.float32)
                comm.wait([comm.start_receive(array, source)])
            return array

        def total(node: range) -> np.ndarray:
            if node in partials or not _subtrees(node, self.owned[comm.rank]):
                return partials.get(node, nothing)
            left, right = _halves(node)
            result = total(left)
            other = move(total(right), self._owner(right), self._owner(left))
            if comm.rank == self._owner(left):
                result += other
            return result

        comm.barrier()
        return move(total(self._root), self._owner(self._root), 0)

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

        def total(node: range) -> np.ndarray:
            if node in pieces:
                return pieces[node]
            left, right = map(total, _halves(node))
            left += right
            return left

        def finish() -> np.ndarray:
            comm.barrier()
            comm.wait(requests)
            return total(self._root)

        return finish
