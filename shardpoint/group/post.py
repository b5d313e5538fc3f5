"""Sending each row of a tensor to one replica, and not to all. Every replica must make the same calls."""

import tensorflow as tf

from shardpoint.adapters import gather_order, private
from shardpoint.group.collectives import all_gather, all_sum, from_carried, to_carried

NOBODY = -1  # an id that only fills a parcel


class Post:
    """Each replica sends each other a parcel of rows. TensorFlow needs all parcels equally long, so they are padded."""

    def __init__(self, receivers: tf.Tensor) -> None:
        """Takes the number of a replica for each row. It is a collective."""
        context = tf.distribute.get_replica_context()
        self._count, self._own = context.num_replicas_in_sync, context.replica_id_in_sync_group
        order = tf.argsort(receivers, stable=True)
        starts = tf.searchsorted(
            tf.gather(receivers, order), tf.range(self._count + 1, dtype=tf.int64), out_type=tf.int64
        )
        longest = tf.one_hot(self._own, self._count, dtype=tf.int64) * tf.reduce_max(starts[1:] - starts[:-1])
        self._length = tf.maximum(tf.reduce_max(all_sum([longest])[0]), 1)
        within = tf.cast(tf.math.invert_permutation(order), tf.int64) - tf.gather(starts, receivers)
        self._places = receivers * self._length + within

    def send_ids(self, ids: tf.Tensor) -> tf.Tensor:
        return self.send(ids - NOBODY) + NOBODY

    def send(self, rows: tf.Tensor) -> tf.Tensor:
        """Gives the parcels for this replica one after the other, in the order of their senders. Zeros pad them."""
        shape = tf.stack([self._count * self._length, *(tf.constant(n, tf.int64) for n in rows.shape[1:])])
        return self._swap(tf.scatter_nd(self._places[:, None], rows, shape))

    def reply(self, rows: tf.Tensor) -> tf.Tensor:
        """Takes a row for each that `send` gave. Gives the replies to this replica's own rows."""
        return tf.gather(self._swap(rows), self._places)

    def _swap(self, rows: tf.Tensor) -> tf.Tensor:
        parcels = tf.reshape(to_carried(rows), [self._count, -1])
        if tf.executing_eagerly() and len(tf.distribute.get_strategy().extended.worker_devices) > 1:
            received = all_gather(parcels[None])[:, self._own]  # A worker's replicas run in turn, and meet only so.
        else:
            received = gather_order.all_to_all(parcels, private.local_replica())
        return from_carried(tf.reshape(received, [-1, *rows.shape[1:]]), rows.dtype)
