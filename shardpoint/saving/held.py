"""Knowing that a frozen variable has not changed, without looking at its bytes.

TensorFlow copies a variable before it writes to it if a read of it is still held. So a new read that has the address of
a held one has its bytes. Nothing is held on an accelerator, where that copy could exhaust the memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shardpoint.adapters import private
from shardpoint.objects.tensors import is_on_host


def _places(tensors: Sequence[Any]) -> list[tuple[int, Any, tuple[int, ...]]]:
    return [(private.host_view(one).ctypes.data, one.dtype, private.shape_of(one)) for one in tensors]


class HeldReads:
    def __init__(self) -> None:
        self._held: dict[str, Sequence[Any]] = {}  # from the last snapshot
        self._moved: set[str] = set()
        self._copied_on_read: set[str] = set()

    def unchanged(self, reads: Mapping[str, Sequence[Any]]) -> set[str]:
        """The keys whose reads are those of the last snapshot. It lets go of those."""
        held, self._held = self._held, {}
        on_host = (key for key in held if key in reads and all(map(is_on_host, reads[key])))
        same = {key for key in on_host if _places(held[key]) == _places(reads[key])}
        self._moved = held.keys() - same
        return same

    def hold(self, reads: Mapping[str, Sequence[Any]]) -> None:
        """Once a snapshot has found that these have not changed. One that keeps changing would be copied each time."""
        # After a sparse access, each read is a copy. Holding one would prove nothing, and take memory.
        self._copied_on_read |= self._moved & reads.keys()
        self._held = {
            key: tensors
            for key, tensors in reads.items()
            if key not in self._copied_on_read and all(map(is_on_host, tensors))
        }
