"""A large state is read straight into its variables, and nobody else's values change with them."""

import numpy as np
import pytest

import shardpoint
from shardpoint.adapters import private
from shardpoint.adapters.handles import read_replica
from tests.support.arrays import flip
from tests.support.tensorflow import bits, mirrored, saved, tf

SIZE = 100_000


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr("shardpoint.restoring.loading._BATCH_BYTES", 1000)


def filled(value, dtype=tf.float32):
    return tf.cast(tf.fill([3 * SIZE], value), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "int64", "bool"])
def test_a_variable_keeps_its_memory(tmp_path, dtype):
    with tf.device("CPU:0"):
        variable = tf.Variable(filled(0, dtype))
    if "CPU:0" not in variable.device or "XLA" in variable.device:
        pytest.skip("only the host's memory is read into")
    before = private.host_view(read_replica(variable)).ctypes.data
    shardpoint.restore({"v": variable}, saved(tmp_path, {"v": tf.Variable(filled(1, dtype))}))
    assert private.host_view(read_replica(variable)).ctypes.data == before
    assert (variable.numpy() == 1).all()


@pytest.mark.parametrize("was_gathered", [False, True])
def test_what_shares_a_variables_memory_keeps_its_value(tmp_path, was_gathered):
    first = filled(7)
    one, other, untracked = (tf.Variable(first) for _ in range(3))
    with mirrored(2).scope():
        spread = tf.Variable(first)
    if was_gathered:
        one.sparse_read([0])
    read, view = one.read_value(), np.asarray(other)
    stored = {name: tf.Variable(filled(n)) for n, name in enumerate(("one", "other", "spread"))}
    shardpoint.restore({"one": one, "other": other, "spread": spread}, saved(tmp_path, stored))
    assert all((np.asarray(kept) == 7).all() for kept in (first, untracked, read, view))
    assert bits([one, other, spread]) == [*bits([stored["one"], stored["other"]]), bits([stored["spread"]])[0] * 2]


def test_damaged_bytes_are_replaced_by_the_checkpoint_before(tmp_path):
    variable = tf.Variable(filled(1))
    with shardpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"v": variable})
        variable.assign(filled(2))
        checkpointer.save(2, {"v": variable})
    flip(max(tmp_path.glob("step-000000002-*/*.data-*"), key=lambda path: path.stat().st_size))
    assert shardpoint.Checkpointer(tmp_path).restore({"v": variable}).step == 1
    assert (variable.numpy() == 1).all()
