"""The same step with nothing left to rank 0 alone: each rank computes the loss of its own rows, and
updates its own part of the parameters."""

import tensorflow as tf
from tensorflow import Tensor

from mpitrain.data.loader import Batch
from mpitrain.job.activity import activity
from mpitrain.strategies.stepper import Step
from mpitrain.strategies.synchronous import Synchronous
from mpitrain.strategies.tree import Partials

EMBEDDINGS, HEADS, NETWORK = 1, 2, 3
"""Message tags: the heads' gradient is still under way while the others are sent."""


class Sharded(Synchronous):
    sharded = True

    def step(self, step: int, rate: float, margin: float) -> Step:
        stage, blocks, state, tree = self.stage, self.blocks, self.state, self.blocks.tree
        with stage("batch"):
            batch = next(self.batches)
        with stage("sync"):
            stop, bad = self.sync(step, batch)
        with stage("embed"):
            embeddings = blocks.embed(batch, state.network.part.values)
        with stage("gather"):
            everyone = self.tensors.allgather_rows(embeddings, blocks.counts)
        with stage("loss"):
            losses, dembeddings, dheads = self._loss(batch, everyone, margin)
        with stage("scatter"):
            counts = [rows * everyone.shape[1] for rows in blocks.counts]
            own = tf.reshape(tree.start_scatter(dembeddings, counts, EMBEDDINGS)(), embeddings.shape)
            # The heads' gradient is ready now, so it can travel during the backward pass.
            heads_gradient = tree.start_scatter(dheads, state.heads.counts, HEADS)
        with stage("backward"):
            partials = blocks.backward(batch, state.network.part.values, own)
        with stage("reduce"):
            gradients = [tree.start_scatter(partials, state.network.counts, NETWORK)(), heads_gradient()]
        with stage("update"):
            losses = self.tensors.allgather_rows(losses, [len(owned) for owned in tree.owned])
            *totals, grad_norm = state.update(tf.reduce_sum(losses, 0), gradients, rate).tolist()
        with stage("broadcast"):
            for part in state.parts:
                state.distribute(part)
        return Step(totals, grad_norm, step - 1, batch.plan.utterances, stop, bad)

    def _loss(self, batch: Batch, everyone: Tensor, margin: float) -> tuple[Tensor, Partials, Partials]:
        """The losses of each own block, and their gradients for all embeddings and for the heads."""
        blocks, objective, heads = self.blocks, self.task.objective, self.state.heads.part.values
        losses, cut = {}, everyone.shape.num_elements()

        def gradients(block: int) -> Tensor:
            activity.beat()
            if not blocks.spans[block]:
                losses[block] = tf.zeros(len(objective.names))
                return tf.zeros(cut + objective.layout.size)
            losses[block], *found = objective.gradients(
                heads, everyone, batch.plan, blocks.spans[block], margin
            )
            return tf.concat([tf.reshape(x, [-1]) for x in found], 0)

        both = blocks.tree.add_own(gradients).items()
        table = tf.reshape(tf.stack([losses[block] for block in blocks.own]), [-1, len(objective.names)])
        return table, {node: x[:cut] for node, x in both}, {node: x[cut:] for node, x in both}
