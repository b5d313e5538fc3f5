"""The global batch is put together from the shares where no worker has read all of it."""

from types import SimpleNamespace

import numpy as np

from shardpoint.data.source import Batch
from shardpoint.fit import whole_batch
from shardpoint.fit.whole_batch import whole_parts
from shardpoint.format.manifest import Layout
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from tests.support.tensorflow import mirrored, tf


def test_sparse_and_ragged_shares_are_joined_without_the_stand_in_of_an_empty_one():
    def share(rows):
        return tf.sparse.from_dense(rows), tf.RaggedTensor.from_tensor(rows, padding=0)

    batch = Batch([share([[0, 1], [2, 0]]), share([[9]]), share([[3, 4, 5]])], [2, 0, 1], 3, False, {}, str)
    sparse, ragged = whole_parts(batch, Group(mirrored(3), Rank(0, Layout(workers=1, devices=3))), [0, 1])
    np.testing.assert_array_equal(tf.sparse.to_dense(sparse), [[0, 1, 0], [2, 0, 0], [3, 4, 5]])
    assert ragged.to_list() == [[0, 1], [2], [3, 4, 5]]


def test_ragged_and_sparse_shares_of_unequal_sizes_travel_between_workers():
    def parts(rows):
        ragged = tf.ragged.constant([[1] * row for row in range(1, rows + 1)])
        return [ragged, ragged.to_sparse(), tf.fill([rows], "a")]

    group = SimpleNamespace(rank=SimpleNamespace(layout=SimpleNamespace(workers=2)), gather_bytes=lambda data: [data])
    ((ragged, sparse, text),) = whole_batch._of_all_workers([parts(3)], parts(2), group)
    assert ragged.to_list() == [[1], [1, 1], [1, 1, 1]] and sparse.shape == (3, 3) and len(text) == 3
