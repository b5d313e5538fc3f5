"""The global batch is put together from the shares where no worker has read all of it."""

import numpy as np

from shardpoint.data.source import Batch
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
