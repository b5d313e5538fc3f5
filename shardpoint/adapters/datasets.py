"""The private interfaces of tf.data and of distributed iterators."""

import copy
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib
from tensorflow.python.framework import op_def_registry

_FAIL_ON_EXTERNAL_STATE = 2
# These open their input when they come to it, as often as they like, or never again.
_OPENING_LATE = ("RepeatDataset", "ConcatenateDataset", "CacheDataset", "SnapshotDataset")


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _stages(source)


def reshuffles(dataset: Any) -> bool:
    """Whether each new iterator takes another seed from it."""
    return any(
        getattr(stage, "_reshuffle_each_iteration", False) or getattr(stage, "_rerandomize", False)
        for stage in _stages(dataset)
    )


def reshuffles_within_a_pass(dataset: Any) -> bool:
    return any(type(stage).__name__.endswith(_OPENING_LATE) and reshuffles(stage) for stage in _stages(dataset))


def stateful_ops(dataset: Any) -> set[str]:
    """The kinds of op with state in the functions of a pipeline, such as random numbers and calls of Python."""
    found = set()
    for function in (wrapper.function for stage in _stages(dataset) for wrapper in stage._functions()):
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
        found |= {node.op for node in nodes}
    known = ((name, op_def_registry.get(name)) for name in found)
    return {name for name, definition in known if definition is not None and definition.is_stateful}


def iterator_state(iterator: Any) -> Any:
    """A string tensor. It raises an OpError if the pipeline has state that TensorFlow cannot save."""
    resource = iterator._iterator_resource
    state = tf.raw_ops.SerializeIterator(resource_handle=resource, external_state_policy=_FAIL_ON_EXTERNAL_STATE)
    return tf.io.serialize_tensor(state)


def set_iterator_state(iterator: Any, state: Any) -> None:
    variant = tf.io.parse_tensor(state, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=variant)


def is_distributed_iterator(thing: Any) -> bool:
    return isinstance(thing, input_lib.DistributedIterator)


def savable_iterator(distributed: Any) -> Any:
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
