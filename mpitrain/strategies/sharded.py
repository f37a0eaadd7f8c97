"""The same step with nothing left to rank 0 alone: each rank computes the loss of its own rows, and
updates its own part of the parameters."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from mpitrain.data.loader import Batch
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm, even_ranges
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.state import Part, Share
from mpitrain.strategies.stepper import Step
from mpitrain.strategies.synchronous import Synchronous
from mpitrain.strategies.tree import Partials

EMBEDDINGS, HEADS, NETWORK = 1, 2, 3
"""Message tags: the heads' gradient is still under way while the others are sent."""


class _Shards:
    """A part's vector, cut between chunks into a range for each rank."""

    def __init__(self, part: Part, comm: Comm) -> None:
        self.part, chunks = part, part.layout.chunks
        edges = [*(chunk.start for chunk in chunks), part.layout.size]
        owned = even_ranges(len(chunks), comm.size)
        self.ranges = [range(edges[numbers.start], edges[numbers.stop]) for numbers in owned]
        self.counts = [len(elements) for elements in self.ranges]
        self.chunk_counts = [len(numbers) for numbers in owned]
        self.chunks = [chunks[number] for number in owned[comm.rank]]
        self.offset = self.ranges[comm.rank].start


class Sharded(Synchronous):
    @cached_property
    def shards(self) -> list[_Shards]:
        return [_Shards(part, self.comm) for part in self.state.parts]

    def step(self, step: int, rate: float, margin: float) -> Step:
        comm, timers, blocks, tree = self.comm, self.timers, self.blocks, self.blocks.tree
        network, heads = self.shards
        with timers("batch"):
            batch = next(self.batches)
        with timers("sync"):
            stop, bad = self.sync(step, batch)
        with timers("embed"):
            embeddings = blocks.embed(batch, self.state.network.values)
        with timers("gather"):
            everyone = comm.allgather_rows(embeddings, blocks.counts)
        with timers("loss"):
            losses, dembeddings, dheads = self._loss(batch, everyone, margin)
        with timers("scatter"):
            edges = (np.cumsum([0, *blocks.counts]) * everyone.shape[1]).tolist()
            own = tree.start_scatter(dembeddings, list(map(range, edges, edges[1:])), EMBEDDINGS)()
            # The heads' gradient is ready now, so it can travel during the backward pass.
            heads_gradient = tree.start_scatter(dheads, heads.ranges, HEADS)
        with timers("backward"):
            partials = blocks.backward(batch, own.reshape(embeddings.shape))
        with timers("reduce"):
            gradients = tree.start_scatter(partials, network.ranges, NETWORK)(), heads_gradient()
        with timers("update"):
            losses = comm.allgather_rows(losses, [len(owned) for owned in tree.owned]).sum(0)
            grad_norm = self._update(losses[0], gradients, rate)
        with timers("broadcast"):
            for shards in self.shards:
                comm.fill_in(shards.part.values, shards.counts)
        return Step(losses.tolist(), grad_norm, step - 1, batch.plan.utterances, stop, bad)

    def _loss(
        self, batch: Batch, everyone: np.ndarray, margin: float
    ) -> tuple[np.ndarray, Partials, Partials]:
        """The losses of each own block, and their gradients for all embeddings and for the heads."""
        blocks, heads = self.blocks, self.state.heads.values
        losses = np.zeros((len(blocks.own), len(self.task.objective.names)))

        def gradients(block: int) -> np.ndarray:
            activity.beat()
            if not blocks.spans[block]:
                return np.zeros(everyone.size + heads.size, np.float32)
            found = self.task.objective.gradients(heads, everyone, batch.plan, blocks.spans[block], margin)
            losses[block - blocks.own.start] = found.losses
            return np.concatenate([found.embeddings.reshape(-1), found.heads])

        both = blocks.tree.add_own(gradients).items()
        cut = everyone.size
        return losses, {node: x[:cut] for node, x in both}, {node: x[cut:] for node, x in both}

    def _update(self, loss: float, gradients: tuple[np.ndarray, ...], rate: float) -> float:
        comm, shares, squares = self.comm, [], []
        for shards, gradient in zip(self.shards, gradients, strict=True):
            shares.append(Share(shards.part, shards.chunks, gradient, shards.offset))
            squares += comm.allgather_rows(
                np.array(self.state.squares(shares[-1])), shards.chunk_counts
            ).tolist()
        return self.state.update(shares, loss, squares, rate)

    def weights(self) -> Weights:
        return self.state.weights()

    def gather_state(self) -> Weights:
        for shards in self.shards:
            for moment in shards.part.moments:
                self.comm.fill_in(moment, shards.counts)
        return self.state.arrays()

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.state.load(self.comm, arrays, share_moments=True)
