"""The order of examples. Checkpoints store a position in it, so it may never change."""

import hashlib

import numpy as np

from shardpoint.format.dtypes import Array

_ROUNDS = 8


def _keys(label: str, count: int) -> Array:
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * count), "<u8")


def _mix(words: Array) -> Array:
    """The finaliser of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))


def _permute(places: Array, length: int, keys: Array) -> Array:
    """A Feistel network over the next power of four, applied again to whatever lands beyond `length`."""
    half = np.uint64(max(((length - 1).bit_length() + 1) // 2, 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    values = places.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & low
        for key in keys:
            left, right = right, left ^ _mix(right + key) & low
        values[outside] = left << half | right
        outside = values >= length
    return values


def example_indices(seed: int, length: int, start: int, stop: int) -> Array:
    """Which examples stand at positions `start` to `stop` of the endless run of shuffled epochs."""
    epochs, places = np.divmod(np.arange(start, stop, dtype=np.int64), length)
    indices = np.empty(stop - start, np.int64)
    for epoch in np.unique(epochs):
        within = epochs == epoch
        indices[within] = _permute(places[within], length, _keys(f"order/{seed}/{epoch}", _ROUNDS))
    return indices


def example_seeds(seed: int, start: int, stop: int) -> Array:
    """A seed of 31 bits for each position, which every random library takes."""
    mixed = _mix(np.arange(start, stop, dtype=np.uint64) + _keys(f"map/{seed}", 1))
    return (mixed >> np.uint64(33)).astype(np.int64)
