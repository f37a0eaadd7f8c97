"""What a run has moved and saved, and how stale its gradients were."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from mpitrain.device.memory import format_size
from mpitrain.optim.parameters import Weights

EVENTS = ("fetched", "not fetched", "pushed", "not pushed", "dropped")
BAR = 40


def staleness_bins(counts: Mapping[int, int]) -> list[tuple[str, int]]:
    """Counts of 0, 1, 2, 3, 4-7, 8-15 and so on, from the first bin that has any to the last."""
    edges = [0, 1, 2, 3, *(2**power for power in range(2, max(counts, default=0).bit_length() + 1))]
    bins = []
    for low, high in pairwise(edges):
        if counts and high > min(counts) and low <= max(counts):
            label = str(low) if high == low + 1 else f"{low}-{high - 1}"
            bins.append((label, sum(count for staleness, count in counts.items() if low <= staleness < high)))
    return bins


class Traffic:
    def __init__(self, vector_bytes: int) -> None:
        self._bytes = vector_bytes
        self.events: Counter[str] = Counter()
        self.staleness: Counter[int] = Counter()
        """Of the gradients that were applied."""

    @property
    def moved(self) -> int:
        return self._bytes * (self.events["fetched"] + self.events["pushed"])

    @property
    def saved(self) -> int:
        """A dropped gradient is refused before it is sent."""
        return self._bytes * self.events.total() - self.moved

    def arrays(self) -> Weights:
        return {
            "traffic/events": np.array([self.events[name] for name in EVENTS], np.int64),
            "traffic/staleness": np.array(sorted(self.staleness.items()), np.int64).reshape(-1, 2),
        }

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.events = Counter(dict(zip(EVENTS, arrays["traffic/events"].tolist(), strict=True)))
        self.staleness = Counter(dict(arrays["traffic/staleness"].tolist()))

    def __str__(self) -> str:
        events, applied, lines = self.events, self.staleness.total(), []
        if applied:
            mean = sum(staleness * count for staleness, count in self.staleness.items()) / applied
            lines.append(
                f"Staleness of {applied:,} gradients: mean {mean:.1f}, most {max(self.staleness):,}."
            )
            for label, count in staleness_bins(self.staleness):
                share = count / applied
                lines.append(f"{label:>13} {count:>10,} {share:6.1%} {'#' * round(BAR * share)}".rstrip())
        lines += [
            f"Fetches: {events['fetched']:,} made, {events['not fetched']:,} skipped. Pushes: "
            f"{events['pushed']:,} made, {events['not pushed']:,} skipped, {events['dropped']:,} too stale.",
            f"Bytes: {format_size(self.moved)} moved, {format_size(self.saved)} saved.",
        ]
        return "\n".join(lines)
