"""Batches drawn by rates, with the weights that give them the expected loss of uniform batches.

A batch is independent groups, each of one speaker. A group's first utterance is drawn by its rate, and
the others uniformly. So a group comes up mean(rates) times as often as without rates, and the inverse of
that mean weighs all its rows and all its target pairs.
"""

from typing import NamedTuple

import numpy as np

from mpitrain.config.schema import BatchConfig


class Draw(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray
    pair_weights: np.ndarray | None


def _equal_pairs(speakers: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """For each speaker, the ordered pairs of its utterances that agree in all the keys."""
    cells = speakers
    for key in keys:
        cells = np.unique(cells * (int(key.max()) + 1) + key, return_inverse=True)[1]
    return np.bincount(speakers, np.bincount(cells)[cells])


class Drawer:
    def __init__(
        self,
        batch: BatchConfig,
        labels: np.ndarray,
        recordings: np.ndarray,
        originals: np.ndarray,
        pairs: bool,
    ) -> None:
        """The columns have an entry for each utterance that can be drawn. `pairs` asks for pair weights."""
        self._size, self._each, self._pairs = batch.size, batch.per_speaker or 1, pairs
        self._speakers = np.unique(labels, return_inverse=True)[1]
        self._counts = counts = np.bincount(self._speakers)
        self._by_speaker = np.argsort(self._speakers, kind="stable")
        self._firsts = np.cumsum(counts) - counts
        self._places = np.argsort(self._by_speaker) - self._firsts[self._speakers]
        even = np.full(len(labels), 1 / len(labels))
        self.shares = 1 / (len(counts) * counts[self._speakers]) if batch.per_speaker else even
        """Each utterance's probability in uniform batches, in which all speakers are equally likely."""
        if pairs:
            self._recordings, self._originals = recordings, originals
            self._expect_targets()
        self.use(np.ones(len(labels)))

    def _expect_targets(self) -> None:
        """As in uniform batches, a target pair crosses recordings if its speaker has any pair that does."""
        speakers, counts, each = self._speakers, self._counts, self._each
        unlike = counts**2 - _equal_pairs(speakers, self._originals)
        crossing = unlike - _equal_pairs(speakers, self._recordings)
        crossing += _equal_pairs(speakers, self._originals, self._recordings)
        self._crosses = crossing > 0
        valid_share = np.where(self._crosses, crossing, unlike) / np.maximum(counts * (counts - 1), 1)
        # A speaker with fewer utterances than a group has rows repeats them.
        repeats, more = np.divmod(each, np.minimum(counts, each))
        distinct = each**2 - each * repeats - more * (repeats + 1)
        # A speaker's valid pairs in a batch of its own groups, scaled for the speakers that have none.
        self._targets = distinct * valid_share * (self._size // each) * np.mean(valid_share > 0)

    def use(self, rates: np.ndarray) -> None:
        self.rates, self._cumulative = rates, np.cumsum(self.shares * rates)

    def groups(self, random: np.random.Generator) -> np.ndarray:
        """Utterances, [groups, rows of a group]."""
        count, each = self._size // self._each, self._each
        firsts = np.searchsorted(self._cumulative[:-1], random.random(count) * self._cumulative[-1], "right")
        speakers = self._speakers[firsts]
        sizes, picks = self._counts[speakers], self._places[firsts][:, None]
        for taken in range(1, each):
            pick = random.integers(np.maximum(sizes - taken, 1))
            for earlier in np.sort(picks, 1).T:
                pick += pick >= earlier
            picks = np.column_stack([picks, pick])
        # Rotated, so that the first is as likely as any other to be one that repeats.
        distinct = np.minimum(sizes, each)
        order = (np.arange(each) + random.integers(distinct)[:, None]) % distinct[:, None]
        return self._by_speaker[self._firsts[speakers, None] + np.take_along_axis(picks, order, 1)]

    def weigh(self, groups: np.ndarray) -> Draw:
        distinct = np.minimum(self._counts[self._speakers[groups[:, 0]]], self._each)
        sums = np.cumsum(self.rates[groups], 1)[np.arange(len(groups)), distinct - 1]
        weights = distinct / sums
        pair_weights = self._pair_weights(groups, weights) if self._pairs else None
        return Draw(groups.ravel(), np.repeat(weights, self._each).astype(np.float32), pair_weights)

    def _pair_weights(self, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The loss divides by the number of such pairs in the batch. These put the expected one in its place.

        Two groups of one speaker give no pairs with each other.
        """
        size, each, rows = self._size, self._each, groups.ravel()
        speakers, originals, w = self._speakers[rows], self._originals[rows], np.repeat(weights, each)
        same = speakers[:, None] == speakers
        targets = np.count_nonzero(same) - _equal_pairs(speakers, originals).sum()
        nontargets = size**2 - _equal_pairs(np.zeros(size, int), originals).sum() - targets
        expected = size * (size - each) * (1 - 1 / len(self._counts))
        pairs = np.outer((w * nontargets / max(expected, 1)).astype(np.float32), w.astype(np.float32))
        pairs[same] = 0

        left = np.repeat(np.arange(size), each)
        right = left - left % each + np.tile(np.arange(each), size)
        crosses = self._recordings[rows[left]] != self._recordings[rows[right]]
        valid = (originals[left] != originals[right]) & (crosses | ~self._crosses[speakers[left]])
        left, right = left[valid], right[valid]
        pairs[left, right] = w[left] * targets / self._targets[speakers[left]]
        return pairs

    def draw(self, random: np.random.Generator) -> Draw:
        return self.weigh(self.groups(random))
