"""Reading and assigning single replicas through their handles, which runs no collective."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.private import is_host

_READS_AN_OP = 256
_LARGE_ELEMENTS = 1 << 16


# By the id of a replica that has only a stand-in for its value: what gives it the real one, before a read of ours.
# An assign removes the entry.
postponed: dict[int, Callable[[], None]] = {}


def _make_real(replicas: Iterable[tf.Variable]) -> None:
    for replica in replicas if postponed else ():
        if id(replica) in postponed:
            postponed[id(replica)]()


def read_replica(replica: tf.Variable) -> tf.Tensor:
    """Fixes the value without moving it: TensorFlow copies on the next write if this is still held."""
    _make_real([replica])
    if _is_dear_to_copy(replica):  # as each read would, after a sparse read or update
        private.stop_copying_on_read(replica.handle)
    return private.read_handle(replica.handle, replica.dtype)


def _is_dear_to_copy(replica: tf.Variable) -> bool:
    return not is_host(replica.handle.device) or (replica.shape.num_elements() or 0) >= _LARGE_ELEMENTS


class Reader:
    """Reads named groups of replicas. On a CPU it reads many with one op, in a tenth of the time."""

    def __init__(self, groups: Mapping[str, Sequence[tf.Variable]]) -> None:
        by_device = defaultdict(list)
        for replica in (replica for group in groups.values() for replica in group):
            by_device[replica.handle.device].append(replica)
        places = {id(replica): n for n, replica in enumerate(one for own in by_device.values() for one in own)}
        self._places = {key: [places[id(replica)] for replica in group] for key, group in groups.items()}
        self._groups = groups
        on_host = (replica for device, replicas in by_device.items() if is_host(device) for replica in replicas)
        self._large = list(filter(_is_dear_to_copy, on_host))
        self._ops: list[Callable[[], list[tf.Tensor]]] = []
        for device, replicas in by_device.items():
            for start in range(0, len(replicas), _READS_AN_OP):
                some = replicas[start : start + _READS_AN_OP]
                self._ops.append(private.joint_read(some) if is_host(device) else functools.partial(_read_each, some))

    def read(self) -> dict[str, list[tf.Tensor]]:
        _make_real(replica for group in self._groups.values() for replica in group)
        for replica in self._large:
            private.stop_copying_on_read(replica.handle)
        tensors = [tensor for op in self._ops for tensor in op()]
        return {key: list(map(tensors.__getitem__, places)) for key, places in self._places.items()}


def _read_each(replicas: list[tf.Variable]) -> list[tf.Tensor]:
    return list(map(read_replica, replicas))


def own_memory(replica: tf.Variable) -> tf.Tensor:
    """Gives a tensor in a host variable's own memory, which nothing else shares. So it may be written to.

    Before a sparse access, TensorFlow gives a variable a copy of its own if any read of it is held.
    """
    private.gather_handle(replica.handle, private.eager_copy(np.zeros(0, np.int64), tf.int64), replica.dtype)
    private.stop_copying_on_read(replica.handle)
    return private.read_handle(replica.handle, replica.dtype)


def assign(replicas: tuple[tf.Variable, ...], tensor: tf.Tensor) -> None:
    for replica in replicas:
        postponed.pop(id(replica), None)
        private.assign_handle(replica.handle, tensor)
