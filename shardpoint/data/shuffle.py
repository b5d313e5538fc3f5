"""The order of examples, as a function of the seed and the position. Checkpoints store positions, so it never changes.

Position p is place `p mod n` of epoch `p div n`. The place goes through a Feistel network of 8 rounds on two halves of
`max(2, ceil(bits(n - 1) / 2))` bits, again until it is below n. A round is `left, right = right, left ^ low(mix(right +
key))`, where `mix` is SplitMix64's finaliser and the keys are the little-endian 64-bit words of SHAKE-128 of
`order/SEED/EPOCH`. The seed for `map` is `mix(p + key) >> 33`, with the first word of `map/SEED`.

The order in blocks uses these terms:

- To shuffle k things under a label, sort each i below k by `mix(i + key)`, with the first word of that label.
- A chunk of a plain TFRecord file is the records that begin in one 2 MiB of it. In a compressed file it is those that
  begin between two access points: the first ends of deflate blocks that are 2 MiB of output apart. In a Parquet file it
  is the row groups that begin in one 2 MiB, by the unpacked size of the chosen columns.
- There are 64 lanes if all chunks fit in 192 MiB. Otherwise their number is the largest power of two, from 2 to 64, for
  which one largest chunk each would fit.

An epoch shuffles the chunks under `chunks/SEED/EPOCH`, and the examples of each under `within/SEED/EPOCH/CHUNK`. Place
q belongs to the lane whose number is `q mod lanes` with its bits reversed. That sequence of examples is cut into the
lanes in their order, each as long as it has places. Place q is example `q div lanes` of its lane. A batch is sorted by
lane, stably, before it is shared out.

The rows of a Ray dataset are shuffled within each window, under `window/SEED/PASS/FIRST_ROW`.
"""

import functools
import hashlib

import numpy as np

from shardpoint.data.chunks import grouped
from shardpoint.format.dtypes import Array

_ROUNDS = 8
_WINDOW = 8192  # positions that are worked out together, as a few take nearly as long
_MOST_LANES = 64
_LANES_BYTES = 192 << 20


def _keys(label: str, count: int) -> Array:
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * count), "<u8")


def _mix(words: Array) -> Array:
    """Applies the finaliser of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))


def _permute(places: Array, length: int, keys: Array) -> Array:
    """Applies a Feistel network over the next power of four, again to whatever lands beyond `length`."""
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


@functools.lru_cache(4)
def _window(seed: int, length: int, number: int) -> Array:
    return example_indices(seed, length, np.arange(number * _WINDOW, (number + 1) * _WINDOW))


def example_indices(seed: int, length: int, positions: Array) -> Array:
    """Gives the examples that stand at these positions of the endless run of shuffled epochs."""
    window = int(positions[0]) // _WINDOW if 0 < len(positions) < _WINDOW // 8 <= length else None
    if window is not None and (positions // _WINDOW == window).all():
        return np.take(_window(seed, length, window), positions % _WINDOW)
    epochs, places = np.divmod(positions, length)
    indices = np.empty(len(positions), np.int64)
    for epoch in np.unique(epochs):
        within = epochs == epoch
        indices[within] = _permute(places[within], length, _keys(f"order/{seed}/{epoch}", _ROUNDS))
    return indices


def example_seeds(seed: int, positions: Array) -> Array:
    """Gives a seed of 31 bits for each position, which every random library takes."""
    mixed = _mix(positions.astype(np.uint64) + _keys(f"map/{seed}", 1))
    return (mixed >> np.uint64(33)).astype(np.int64)


def shuffled(label: str, count: int) -> Array:
    return np.argsort(_mix(np.arange(count, dtype=np.uint64) + _keys(label, 1)))


def lanes_for(sizes: Array) -> int:
    """Gives as many as a lone worker can hold a chunk for."""
    fitting = _MOST_LANES if sizes.sum() <= _LANES_BYTES else _LANES_BYTES // int(sizes.max())
    return 1 << min(max(fitting, 2), _MOST_LANES).bit_length() - 1


class Blocks:
    """Orders examples so that whole chunks are read, in the same way for any number of workers.

    Each epoch shuffles the chunks, and the examples within each. That sequence is cut into lanes of equal length, and
    positions take turns among the lanes. So a batch mixes as many chunks as there are lanes. A batch is sorted by lane
    before it is shared out, so each worker needs only the chunks of a few lanes.
    """

    def __init__(self, seed: int, starts: Array, lanes: int) -> None:
        self._seed, self._starts, self._length = seed, starts, int(starts[-1])
        bits = lanes.bit_length() - 1
        # Turns go by reversed bits, so that even a small batch is spread evenly over the lanes.
        self._lane_of_turn = np.array([int(f"{turn:0{bits}b}"[::-1], 2) for turn in range(lanes)])
        lengths = (self._length - self._lane_of_turn + lanes - 1) // lanes  # by lane, as reversing twice undoes it
        self._lane_starts = np.cumsum(lengths) - lengths
        self._sequence = functools.lru_cache(2)(self._make_sequence)
        self._within = functools.lru_cache(2 * lanes)(self._make_within)

    def of_first(self, length: int) -> "Blocks":
        """Gives the order that the first so many examples had alone."""
        return Blocks(self._seed, np.unique(np.minimum(self._starts, length)), len(self._lane_of_turn))

    def _make_sequence(self, epoch: int) -> tuple[Array, Array]:
        chunks = shuffled(f"chunks/{self._seed}/{epoch}", len(self._starts) - 1)
        counts = np.diff(self._starts)[chunks]
        return chunks, np.cumsum(counts) - counts

    def _make_within(self, epoch: int, chunk: int) -> Array:
        start, stop = self._starts[chunk : chunk + 2].tolist()
        return np.asarray(start + shuffled(f"within/{self._seed}/{epoch}/{chunk}", stop - start))

    def _lanes(self, positions: Array) -> Array:
        return np.asarray(self._lane_of_turn[positions % self._length % len(self._lane_of_turn)])

    def arranged(self, positions: Array) -> Array:
        return np.asarray(positions[np.argsort(self._lanes(positions), kind="stable")])

    def indices(self, positions: Array) -> Array:
        spots = self._lane_starts[self._lanes(positions)] + positions % self._length // len(self._lane_of_turn)
        indices = np.empty(len(positions), np.int64)
        for epoch, in_epoch in grouped(positions // self._length):
            chunks, begins = self._sequence(epoch)
            for place, in_chunk in grouped(np.searchsorted(begins, spots[in_epoch], side="right") - 1):
                these = in_epoch[in_chunk]
                indices[these] = self._within(epoch, int(chunks[place]))[spots[these] - begins[place]]
        return indices
