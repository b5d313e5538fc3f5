"""Making every gather of a MultiWorkerMirroredStrategy give its rows in the order of the replicas.

TensorFlow gathers in the order of the group's ring, in which a worker's GPUs are sorted by their links. Every kind of
gather ends in one method of a replica's launcher, so the rows are put in order there.
"""

import functools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.ops import collective_ops

from shardpoint.adapters.patches import Function, Patch

# Where each replica's rows come in a gather. That is empty for a ring that is in order.
_places = weakref.WeakKeyDictionary[CollectiveReplicaLauncher, tuple[int, ...]]()


def install(strategy: tf.distribute.Strategy) -> None:
    """Its gathers then follow the order that `follow_replicas` finds, and may be of no rows at all."""
    for launcher in strategy.extended._cross_device_ops._launchers:
        _places[launcher] = ()
        Patch.GATHER.keep(functools.partial(_reordering, launcher), on=launcher)
        Patch.GATHER.keep(functools.partial(_padding, launcher), on=launcher)


def follow_replicas(strategy: tf.distribute.Strategy) -> tuple[int, ...]:
    """Asks the group for its order, which is a collective. It gives nothing if that is the order of the replicas."""
    group = getattr(strategy.extended, "_cross_device_ops", None)
    launchers = [one for one in getattr(group, "_launchers", ()) if one in _places]
    _places.update(dict.fromkeys(launchers, ()))
    if not launchers or strategy.num_replicas_in_sync == 1:
        return ()
    first = getattr(strategy.extended, "_id_in_cluster", 0) * len(launchers)
    with ThreadPoolExecutor(len(launchers)) as pool:  # each blocks until all have joined
        ring, *_ = pool.map(_ring, launchers, range(first, first + len(launchers)))
    if ring != sorted(ring):
        _places.update(dict.fromkeys(launchers, tuple(np.argsort(ring).tolist())))
    return _places[launchers[0]]


def all_to_all(rows: tf.Tensor, device: int) -> tf.Tensor:
    """Takes a row for each replica, and gives the row that each had for this one. No row may be empty."""
    extended = tf.distribute.get_strategy().extended
    launcher = extended._cross_device_ops._launchers[device]
    options, places = launcher._options.merge(extended._communication_options), _places.get(launcher)
    key = launcher._next_instance_key()
    with tf.device(launcher._device):
        received = collective_ops.all_to_all_v2(
            tf.gather(rows, np.argsort(places)) if places else rows,
            launcher._group_size,
            launcher._group_key,
            key,
            communication_hint=options.implementation.value,
            timeout=options.timeout_seconds,
            ordering_token=launcher._get_ordering_token(),
        )
        return tf.gather(received, places) if places else received


def _padding(launcher: CollectiveReplicaLauncher, stock: Function) -> object:
    """TensorFlow crashes when the tensors of all replicas are empty, as a sparse gradient's may be."""

    def all_gather(rows: tf.Tensor, options: object) -> tf.Tensor:  # they have one shape on all replicas
        if rows.shape.num_elements():
            return stock(rows, options)
        with tf.device(launcher._device):
            shape = tf.shape(rows)
            padded = tf.pad(rows, tf.cast(tf.equal(shape, 0), tf.int32)[:, None] * [0, 1])
            whole = tf.concat([shape[:1] * launcher._group_size, shape[1:]], 0)
            return tf.slice(stock(padded, options), tf.zeros_like(shape), whole)

    return tf.autograph.experimental.do_not_convert(all_gather)


def _ring(launcher: CollectiveReplicaLauncher, number: int) -> list[int]:
    return list(launcher._all_gather(tf.constant([number], tf.int64), None).numpy())


def _reordering(launcher: CollectiveReplicaLauncher, stock: Function) -> object:
    def all_gather(rows: tf.Tensor, options: object) -> tf.Tensor:
        gathered = stock(rows, options)
        if not (places := _places[launcher]):
            return gathered
        with tf.device(launcher._device):
            parts = tf.split(gathered, len(places))
            return tf.concat([parts[place] for place in places], 0)

    return tf.autograph.experimental.do_not_convert(all_gather)
