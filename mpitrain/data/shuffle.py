"""Random permutations that are never written out: any position can be looked up in constant time."""

import numpy as np

ROUNDS = 20
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(*parts: int | np.ndarray) -> np.ndarray:
    """A 64-bit hash of each combination of the parts, by SplitMix64's finaliser."""
    x = np.zeros(1, np.uint64)
    for part in parts:
        x = x + np.asarray(part).astype(np.uint64) + _GOLDEN
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        x ^= x >> 31
    return x


def permuted(keys: np.ndarray, positions: np.ndarray, sizes: int | np.ndarray) -> np.ndarray:
    """The value at each position of the permutation of range(size) that its key stands for.

    A swap-or-not shuffle: each round pairs x with (k − x) mod size, and the pair tosses a coin to swap.
    """
    size, x = np.asarray(sizes).astype(np.uint64), positions.astype(np.uint64)
    round_keys = mix(keys, np.arange(ROUNDS)[:, None])
    for key, k in zip(round_keys, round_keys % size + size, strict=True):
        partner = (k - x) % size
        coin = (np.maximum(x, partner) ^ key) * _GOLDEN
        coin = ((coin ^ (coin >> 32)) * _GOLDEN) >> 63
        x = np.where(coin, partner, x)
    return x.astype(np.int64)


def dealt(keys: np.ndarray, turns: np.ndarray, hand: int, sizes: np.ndarray) -> np.ndarray:
    """The `hand` items of range(size) that each turn gets, [len(turns), hand].

    ⌈size / hand⌉ turns make a pass, which deals every item in a new order. Its last hand is filled up
    from its first, so a hand holds no item twice unless it is larger than the size.
    """
    passes, within = np.divmod(turns, -(-sizes // hand))
    positions = (within[:, None] * hand + np.arange(hand)) % sizes[:, None]
    items = permuted(np.repeat(mix(keys, passes), hand), positions.ravel(), np.repeat(sizes, hand))
    return items.reshape(-1, hand)
