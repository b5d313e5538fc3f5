"""The arrays in callbacks' state, packed so that those that do not change are not stored again.

A copy of the best weights holds frozen and trained ones side by side. So each large array begins in one pack, and moves
to another for good once it has changed. Small arrays share a third.
"""

import enum
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.format.dtypes import Array
from shardpoint.objects.pages import are_equal
from shardpoint.objects.resources import Dispensable, Portable
from shardpoint.objects.tensors import RestoreBuffer
from shardpoint.plan.changes import LEAST_BYTES

Key = tuple[str, str]  # of a callback, and of one of its attributes
Places = list[list[int]]  # for each array of an attribute: its pack and its size


class _Kind(enum.IntEnum):
    SMALL = 0
    STEADY = 1
    CHANGING = 2


class _Pack(private.Trackable, Portable, Dispensable):  # type: ignore[misc]
    """Holds large arrays, one after the other. As numbers and not as a string, a capture need not copy them."""

    def __init__(self, refresh: Callable[[], None]) -> None:
        self.tensor, self._refresh = RestoreBuffer.allocate("uint8", (0,)).finished(), refresh

    def fill(self, arrays: Sequence[Array]) -> None:
        buffer, end = RestoreBuffer.allocate("uint8", (sum(map(len, arrays)),)), 0
        for array in arrays:
            buffer.array[end : (end := end + len(array))] = array
        self.tensor = buffer.finished()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        self._refresh()
        return {"bytes": self.tensor}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        self.tensor = tensors["bytes"]


class Packs:
    def __init__(self, refresh: Callable[[], None]) -> None:
        """`refresh` is called before one is read."""
        self.large = {_Kind.STEADY: _Pack(refresh), _Kind.CHANGING: _Pack(refresh)}
        self.small = tf.constant(b"")
        self.places: dict[Key, Places] = {}

    def clear(self) -> None:
        self.small, self.places = tf.constant(b""), {}
        for pack in self.large.values():
            pack.fill([])

    def _stored(self) -> dict[tuple[Key, int], tuple[int, Array]]:
        packs = [
            np.frombuffer(self.small.numpy(), np.uint8),
            *(private.host_view(p.tensor) for p in self.large.values()),
        ]
        found, ends = {}, [0] * len(packs)
        for key, places in self.places.items():
            for position, (kind, size) in enumerate(places):
                found[key, position] = kind, packs[kind][ends[kind] : ends[kind] + size]
                ends[kind] += size
        return found

    def data(self, key: Key) -> bytes:
        return b"".join(array.data for (owner, _), (_, array) in self._stored().items() if owner == key)

    def store(self, arrays: Mapping[Key, Sequence[Array]]) -> None:
        before, same, kinds = self._stored(), set(), {}
        for place, array in (((key, n), array) for key, of_one in arrays.items() for n, array in enumerate(of_one)):
            kind, old = before.get(place, (_Kind.SMALL, None))
            if len(array) <= LEAST_BYTES:
                kinds[place] = _Kind.SMALL
            elif kind == _Kind.SMALL or old is None:
                kinds[place] = _Kind.STEADY
            elif are_equal(old, array):
                kinds[place] = _Kind(kind)
                same.add(place)
            else:
                kinds[place] = _Kind.CHANGING
        members = {kind: [place for place in kinds if kinds[place] == kind] for kind in _Kind}
        for kind, pack in self.large.items():
            if not same.issuperset(members[kind]) or members[kind] != [p for p in before if before[p][0] == kind]:
                pack.fill([arrays[key][position] for key, position in members[kind]])
        self.small = tf.constant(b"".join(arrays[key][position].data for key, position in members[_Kind.SMALL]))
        self.places = {
            key: [[kinds[key, n], len(one)] for n, one in enumerate(of_one)] for key, of_one in arrays.items()
        }
