"""Making every gather of a MultiWorkerMirroredStrategy give its rows in the order of the replicas.

TensorFlow gathers in the order of the group's ring. That has the workers sorted by their names as text, so worker 10
comes before worker 2, and it has a worker's GPUs sorted by their links. Every kind of gather ends in one method of a
replica's launcher, so the rows are put in order there.
"""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher

from shardpoint.adapters.patches import Function, Patch


def follow_replicas(strategy: tf.distribute.Strategy) -> None:
    """Asks each of the strategy's groups for its order, which is a collective. Every worker must call it, once."""
    extended = strategy.extended
    groups = [extended._cross_device_ops]
    if len(extended.worker_devices) > 1:  # a value that is not one for each replica is gathered among the hosts
        groups.append(extended._host_cross_device_ops)
    for group in (group for group in groups if group._group_size > 1):
        launchers = group._launchers
        numbers = [extended._id_in_cluster * len(launchers) + device for device in range(len(launchers))]
        # Each blocks until all have joined. A standby knows by their names that these threads must not be paused.
        with ThreadPoolExecutor(len(launchers), threading.current_thread().name) as pool:
            rings = list(pool.map(_ring, launchers, numbers))
        for launcher, ring in zip(launchers, rings, strict=True):
            if ring != sorted(ring):
                Patch.GATHER.keep(
                    functools.partial(_reordering, launcher._device, np.argsort(ring).tolist()), on=launcher
                )


def allow_empty(strategy: tf.distribute.Strategy) -> None:
    """TensorFlow crashes when the tensors of all replicas are empty, as a sparse gradient's may be."""
    for launcher in strategy.extended._cross_device_ops._launchers:
        Patch.GATHER.keep(functools.partial(_padding, launcher._device, strategy.num_replicas_in_sync), on=launcher)


def _padding(device: str, replicas: int, stock: Function) -> object:
    def all_gather(rows: tf.Tensor, options: object) -> tf.Tensor:  # they have one shape on all replicas
        if rows.shape.num_elements():
            return stock(rows, options)
        with tf.device(device):
            shape = tf.shape(rows)
            padded = tf.pad(rows, tf.cast(tf.equal(shape, 0), tf.int32)[:, None] * [0, 1])
            whole = tf.concat([shape[:1] * replicas, shape[1:]], 0)
            return tf.slice(stock(padded, options), tf.zeros_like(shape), whole)

    return tf.autograph.experimental.do_not_convert(all_gather)


def _ring(launcher: CollectiveReplicaLauncher, number: int) -> list[int]:
    return list(launcher._all_gather(tf.constant([number], tf.int64), None).numpy())


def _reordering(device: str, places: Sequence[int], stock: Function) -> object:
    def all_gather(rows: tf.Tensor, options: object) -> tf.Tensor:
        gathered = stock(rows, options)
        with tf.device(device):
            parts = tf.split(gathered, len(places))
            return tf.concat([parts[place] for place in places], 0)

    return tf.autograph.experimental.do_not_convert(all_gather)
