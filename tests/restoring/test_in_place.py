"""A large state is read straight into its variables, and nobody else's values change with them."""

from pathlib import Path

import numpy as np
import pytest
import tf_keras

import shardpoint
from shardpoint.adapters import private
from shardpoint.adapters.handles import own_memory, read_replica
from shardpoint.objects.tensors import RestoreBuffer
from shardpoint.runs.locations import locate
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


def damage(run, step, key):
    reader = locate(f"{run}@{step}", None).reader
    piece = reader.tensors[f"{key}/.ATTRIBUTES/VARIABLE_VALUE"].pieces[0]
    flip(Path(reader.files.name(piece.file)), piece.offset + piece.size - 1)


@pytest.mark.parametrize("batch_bytes", [1000, 1 << 30], ids=["large", "small"])
@pytest.mark.parametrize("damaged", ["a", "new", "z", "later"])
def test_nothing_of_a_rejected_checkpoint_remains(tmp_path, monkeypatch, batch_bytes, damaged):
    monkeypatch.setattr("shardpoint.restoring.loading._BATCH_BYTES", batch_bytes)

    def objects(value, *names):
        return {name: tf.Variable(filled(value)) for name in names}

    with shardpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, objects(1, "a", "z"))
        checkpointer.save(2, {**objects(2, "a", "new", "z", "later"), "notes": shardpoint.State(count=2)})
    damage(tmp_path, 2, damaged)
    root = {**objects(7, "a", "new", "z"), "notes": shardpoint.State(count=7)}
    assert shardpoint.Checkpointer(tmp_path).restore(root, partial=True).step == 1
    assert [np.unique(root[name]).tolist() for name in ("a", "new", "z")] == [[1], [7], [1]]
    assert root["notes"]["count"] == 7


def test_slots_that_the_checkpoint_before_lacks_stay_as_they_were_made(tmp_path):
    def objects():
        return {"weight": tf.Variable(filled(1)), "optimizer": tf_keras.optimizers.legacy.Adam()}

    def step(root, gradient):
        root["optimizer"].apply_gradients([(filled(gradient), root["weight"])])

    with shardpoint.Checkpointer(tmp_path) as checkpointer:
        (root := objects())["optimizer"]._create_all_weights([])
        checkpointer.save(1, root)
        step(root, 3)
        checkpointer.save(2, root)
    damage(tmp_path, 2, "weight/.OPTIMIZER_SLOT/optimizer/v")
    step(root := objects(), 0)
    assert shardpoint.Checkpointer(tmp_path).restore(root).step == 1
    assert not any(root["optimizer"].get_slot(root["weight"], name).numpy().any() for name in ("m", "v"))


def test_remains_that_cannot_be_undone_are_an_error_once(tmp_path):
    """The checkpoint that it ends on is neither the one before nor the smallest, so its keys were not looked at."""
    names = ["ab", "acd", "ab", "ab"]
    with shardpoint.Checkpointer(tmp_path, keep_last=4) as checkpointer:
        for step, some in enumerate(names, 1):
            checkpointer.save(step, {name: tf.Variable(filled(step)) for name in some})
    for step in (3, 4):
        damage(tmp_path, step, "b")
    root = {name: tf.Variable(filled(7)) for name in "ab"}
    with pytest.raises(shardpoint.ShardpointError, match="b was overwritten from a damaged checkpoint"):
        shardpoint.Checkpointer(tmp_path).restore(root, partial=True)
    root = {name: tf.Variable(filled(7)) for name in "ab"}
    assert shardpoint.Checkpointer(tmp_path).restore(root, partial=True).step == 2
    assert [np.unique(root[name]).tolist() for name in "ab"] == [[2], [7]]


def test_the_memory_of_a_variable_with_an_axis_of_2_to_the_31_can_be_had():
    with tf.device("CPU:0"):
        variable = tf.Variable(RestoreBuffer.allocate("uint8", (1 << 31, 0)).array)
    assert private.shape_of(own_memory(variable)) == (1 << 31, 0)


@pytest.mark.soak
@pytest.mark.parametrize("partial", [False, True])
def test_a_variable_with_an_axis_of_2_to_the_31_comes_back(tmp_path, partial):
    def variable(value):
        return tf.Variable(tf.fill(tf.constant([(1 << 31) + 1], tf.int64), np.uint8(value)))

    saved(tmp_path, {"long": variable(7)})
    shardpoint.restore({"long": (fresh := variable(0))}, tmp_path, partial=partial)
    assert private.host_view(read_replica(fresh)).sum() == 7 * ((1 << 31) + 1)
