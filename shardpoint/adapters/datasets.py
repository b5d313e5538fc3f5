"""The private interfaces of tf.data and of distributed iterators."""

import contextlib
import copy
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib

_IGNORE_EXTERNAL_STATE, _FAIL_ON_EXTERNAL_STATE = 1, 2
# These open their input when they come to it, as often as they like, or never again.
_OPENING_LATE = ("RepeatDataset", "ConcatenateDataset", "CacheDataset", "SnapshotDataset")
_CLEANING_UP = ("CacheDataset", "SnapshotDataset", "GeneratorDataset")  # they remove a lock or close a generator
_PARTING = ("RecordDataset", "TextLineDataset", "CSVDataset", "ShardDataset")
_END = object()
_STATE_BYTES = 256 << 20
_MEASURED = 16  # entries of a state at a time. Each element of a buffer is one


def _stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in dataset._inputs():
        yield from _stages(source)


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Tells whether each new iterator takes another seed from it."""
    return any(
        getattr(stage, "_reshuffle_each_iteration", False) or getattr(stage, "_rerandomize", False)
        for stage in _stages(dataset)
    )


def reshuffles_within_a_pass(dataset: tf.data.Dataset) -> bool:
    return any(type(stage).__name__.endswith(_OPENING_LATE) and reshuffles(stage) for stage in _stages(dataset))


def seeds(dataset: tf.data.Dataset) -> list[list[int]]:
    """Gives the two of each stage that shuffles or draws. With both 0, it takes the system's randomness."""
    return [[int(stage._seed), int(stage._seed2)] for stage in _stages(dataset) if hasattr(stage, "_seed2")]


def functions(dataset: tf.data.Dataset) -> list[tf.types.experimental.ConcreteFunction]:
    return [wrapper.function for stage in _stages(dataset) for wrapper in stage._functions()]


def ops_in_functions(dataset: tf.data.Dataset) -> set[str]:
    found = set()
    for function in functions(dataset):
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
        found |= {node.op for node in nodes}
    return found


def constants(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """Gives the tensors that a dataset is made from, such as its examples or the names of its files."""
    found = []
    for stage in _stages(dataset):
        names = getattr(stage, "_filenames", None)
        found += [
            *getattr(stage, "_tensors", ()),
            *(constants(names) if isinstance(names, tf.data.Dataset) else [names]),
        ]
        found += (one for wrapper in stage._functions() for one in wrapper.function.captured_inputs)
    tensors = (one for one in found if isinstance(one, tf.Tensor) and one.dtype not in (tf.variant, tf.resource))
    return [one for one in tensors if one.shape.num_elements()]


def needs_clean_up(dataset: tf.data.Dataset, ops: set[str]) -> bool:
    """Tells whether an iterator that is dropped midway could disturb the next, and so must be gone first."""
    names = {type(stage).__name__ for stage in _stages(dataset)} | ops
    return any(kind in name for name in names for kind in _CLEANING_UP)


def reads_files_or_a_shard(dataset: tf.data.Dataset) -> bool:
    names = {type(stage).__name__ for stage in _stages(dataset)} | ops_in_functions(dataset)
    return any(kind.lower() in name.lower() for name in names for kind in _PARTING)


class Reading(Iterator[Any]):
    """Wraps an iterator that is destroyed on another thread, unless `must_clean_up` and it has not ended.

    TensorFlow's destructor waits for the autotuner's thread. On busy cores that often misses the call to wake, and
    sleeps on for about as long as the iterator has lived, up to a minute.
    """

    _must_clean_up = True  # if `iter` raises

    def __init__(self, dataset: tf.data.Dataset, must_clean_up: bool) -> None:
        self._held, self._must_clean_up = [iter(dataset)], must_clean_up

    def __next__(self) -> object:
        element = next(self._held[0], _END)
        if element is _END:
            self._must_clean_up = False
            raise StopIteration
        return element

    def __del__(self) -> None:
        if not self._must_clean_up and threading.main_thread().is_alive():  # no thread starts once Python exits
            threading.Thread(target=self._held.clear, name="shardpoint-iterator", daemon=False).start()

    def state(self) -> tf.Tensor | None:
        return state_of(self._held[0])

    def set_state(self, state: tf.Tensor) -> None:
        set_state(self._held[0], state)


def state_of(iterator: Any, only_place: bool = False) -> tf.Tensor | None:
    """Gives a string tensor, or None if the state is too large, or is one that TensorFlow cannot save.

    With `only_place`, the state of its functions, such as their random streams, is left out.
    """
    policy = _IGNORE_EXTERNAL_STATE if only_place else _FAIL_ON_EXTERNAL_STATE
    with contextlib.suppress(tf.errors.OpError):
        state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=policy)
        # That has copied nothing yet. It is measured in pieces, since to serialize over 2 GB crashes the process.
        pieces = (state[first : first + _MEASURED] for first in range(0, len(state), _MEASURED))
        sizes = (len(tf.io.serialize_tensor(piece).numpy()) for piece in pieces)
        if all(size <= _STATE_BYTES for size in itertools.accumulate(sizes)):
            return tf.io.serialize_tensor(state)
    return None


def set_state(iterator: Any, state: tf.Tensor) -> None:
    variant = tf.io.parse_tensor(state, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=variant)


def is_distributed_iterator(thing: object) -> bool:
    return isinstance(thing, input_lib.DistributedIterator)


def savable_iterator(distributed: input_lib.DistributedIterator) -> tf.data.Iterator:
    """Makes a distributed iterator draw from a plain one, from its start, and gives that.

    Its own prefetches to the devices, and TensorFlow cannot save it.
    """
    own = distributed._iterators[0]
    if not isinstance(own._iterator, tf.data.Iterator):
        options = tf.distribute.InputOptions(False, tf.distribute.InputReplicationMode.PER_REPLICA)
        own._options, own._iterator = options, iter(own._dataset)
        distributed._options, distributed._iterators = options, [copy.copy(own) for _ in own._devices]
        for part, device in zip(distributed._iterators, own._devices, strict=True):
            part._devices = (device,)
        distributed._input_workers = input_lib.InputWorkers([(own._worker, [device]) for device in own._devices])
    return own._iterator
