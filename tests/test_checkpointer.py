import gc
import shutil
import subprocess
import sys
import threading
import weakref

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint import Checkpointer
from shardpoint.errors import MismatchError, ReplacedError, StorageError, UsageError
from shardpoint.restoring import loading
from shardpoint.runs.reader import CheckpointReader
from shardpoint.stores.local import LocalBackend
from tests.support.arrays import flip
from tests.support.servers import ROOT
from tests.support.tensorflow import saved, tf

KEY = "v/.ATTRIBUTES/VARIABLE_VALUE"


def test_save_resume_and_roll_back(place):
    url, options = place
    root = {"v": tf.Variable(0)}
    with Checkpointer(url, keep_last=2, keep_best="loss", storage_options=options) as checkpointer:
        assert checkpointer.restore(root).step is None
        for step in range(1, 6):
            checkpointer.save(root["v"].assign(step), root, metrics={"loss": tf.constant(step / 2)})
    listed = shardpoint.checkpoints(url, storage_options=options)
    assert [(info.step, info.metrics) for info in listed] == [(step, {"loss": step / 2}) for step in (1, 4, 5)]
    for step, expected in [(None, 5), (4, 4), (None, 4)]:
        assert Checkpointer(url, storage_options=options).restore(root, step).step == int(root["v"]) == expected


def test_a_start_that_cannot_resume_replaces_no_writer(tmp_path):
    root = {"v": tf.Variable(0)}
    with Checkpointer(tmp_path) as running:
        running.save(1, root)
        running.wait()
        with pytest.raises(UsageError, match="Call restore first"):
            Checkpointer(tmp_path).save(2, root)
        with pytest.raises(MismatchError):
            Checkpointer(tmp_path).restore({"v": tf.Variable([0])})
        running.save(2, root)
        running.wait()
        Checkpointer(tmp_path).restore(root)
        running.save(3, root)
        with pytest.raises(ReplacedError):
            running.wait()


@pytest.mark.parametrize("sparse", [False, True])
def test_training_goes_on_while_an_upload_is_held(tmp_path, monkeypatch, sparse):
    variable, released, write = tf.Variable(tf.zeros((1000, 100))), threading.Event(), LocalBackend.write
    monkeypatch.setattr(LocalBackend, "write", lambda *args: (released.wait(), write(*args)))
    update = (
        (lambda: variable.scatter_add(tf.IndexedSlices(tf.ones((1, 100)), [3])))
        if sparse
        else lambda: variable.assign_add(tf.ones((1000, 100)))
    )
    with Checkpointer(tmp_path) as checkpointer:
        update()
        checkpointer.save(1, {"v": variable})
        update()
        second = threading.Thread(target=checkpointer.save, args=(2, {"v": variable}))
        second.start()
        second.join(0.3)
        assert second.is_alive()  # it waits for the one buffer
        released.set()
        second.join()
    assert [shardpoint.open_checkpoint(f"{tmp_path}@{step}")[KEY][3, 0] for step in (1, 2)] == [1, 2]


def test_a_failed_save_is_raised_at_the_next_call_and_the_one_after_works(tmp_path):
    root = {"v": tf.Variable(1.0)}
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore(root)
        (tmp_path / "step-000000001-a1-r2").touch()
        checkpointer.save(1, root)
        with pytest.raises(StorageError, match="step-000000001"):
            checkpointer.save(2, root)
        checkpointer.save(3, root)
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == [3]


def test_a_copy_that_fails_in_the_background_is_raised_too(tmp_path, monkeypatch):
    def fail(*args):
        raise MemoryError

    monkeypatch.setattr("shardpoint.saving.saver.take_snapshot", fail)
    with pytest.raises(MemoryError), Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"v": tf.Variable(1.0)})


def test_a_save_inside_a_traced_function_is_refused(tmp_path):
    root = {"v": tf.Variable(1.0)}
    with Checkpointer(tmp_path) as checkpointer, pytest.raises(UsageError, match="saves and restores eagerly"):
        tf.function(lambda: checkpointer.save(1, root), autograph=False)()


SCRIPT = """
import os, sys, tensorflow as tf, shardpoint
root = {"v": tf.Variable(tf.ones(9_000_000))}
good = shardpoint.Checkpointer(sys.argv[1], storage_options=eval(sys.argv[2]))
bad = shardpoint.Checkpointer(sys.argv[3])
bad.restore(root)
open(sys.argv[3] + "/step-000000001-a1-r2", "w").close()
good.save(1, root)
if not (child := os.fork()):
    good.wait()
    os._exit(0)
print(os.waitpid(child, 0)[1])
good.save(2, root)
bad.save(1, root)
"""


def test_a_script_that_forks_and_ends_without_waiting(bucket, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, bucket.url, repr(bucket.options), tmp_path],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stdout) == (1, "0\n"), result.stderr
    assert "the last save failed: cannot write" in result.stderr
    assert [info.step for info in shardpoint.checkpoints(bucket.url, storage_options=bucket.options)] == [1, 2]


def test_damage_in_slots_that_do_not_exist_yet_falls_back_too(tmp_path):
    weight, optimizer = keras.Variable(np.zeros(50_000, np.float32)), keras.optimizers.Adam()
    optimizer.build([weight])
    with Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"a": weight, "optimizer": optimizer})
    flip(next(tmp_path.glob("step-000000002*/state.data-00000*")))
    assert Checkpointer(tmp_path).restore({"a": weight, "optimizer": keras.optimizers.Adam()}).step == 1


def test_nan_is_named_and_the_last_finite_checkpoint_kept(tmp_path, caplog):
    root = {"fine": tf.Variable(1.0), "mask": tf.Variable(-np.inf, trainable=False), "weight": tf.Variable([1.0, 1.0])}
    root |= {"near": tf.Variable(1.0), "x": tf.Variable(1.0), "y": tf.Variable([-1, -1])}  # -1 has the bits of a NaN
    with Checkpointer(tmp_path, keep_last=1) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, root)
            root["weight"].assign([1.0, np.nan])
    assert "weight holds NaN or infinity at step 2" in caplog.text
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == [1, 3]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        saved(tmp_path, {"v": tf.Variable(1.0)})
        with pytest.raises(MismatchError):
            shardpoint.restore({"v": tf.Variable(1)}, tmp_path)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_restore_reads_a_large_tensor_by_itself(tmp_path, monkeypatch):
    root = {name: tf.Variable(tf.ones(size)) for name, size in zip("abcd", (900, 5000, 300, 400), strict=True)}
    saved(tmp_path, root)
    batches, fill = [], CheckpointReader.fill
    monkeypatch.setattr(loading, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(CheckpointReader, "fill", lambda reader, items: (batches.append(items), fill(reader, items)))
    shardpoint.restore(root, tmp_path)
    assert [[out.size for _, out in items] for items in batches[-3:]] == [[900], [5000], [300, 400]]


def test_a_frozen_weight_never_changes_and_a_new_variable_is_saved(tmp_path):
    values = np.arange(100_000, dtype=np.float32)
    saved(tmp_path, {"frozen": tf.Variable(values), "v": tf.Variable(values)})
    root = {"frozen": tf.Variable(0 * values, trainable=False), "v": tf.Variable(values)}
    frozen = root["frozen"]
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore(root)
        for step in range(2, 6):
            root = {f"a{step}": tf.Variable(-values), **root}  # which moves the others in the buffer
            root["v"].assign_add(values)
            checkpointer.save(step, root)
        checkpointer.restore({"v": root["v"]})
    np.testing.assert_array_equal(frozen, values)
    assert shardpoint.open_checkpoint(tmp_path)["a5/.ATTRIBUTES/VARIABLE_VALUE"][7] == -7


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.soak)])
def test_many_saves_and_restores_leave_nothing_behind(tmp_path, count):
    root, partial = tf.train.Checkpoint(v=tf.Variable(1.0)), tf.train.Checkpoint(v=tf.Variable(1.0))
    root.dropped = tf.Variable(2.0)
    sizes = []
    with Checkpointer(tmp_path) as checkpointer:
        for step in range(count):
            checkpointer.save(step, root)
            checkpointer.restore(root)
            shardpoint.restore(partial, tmp_path)  # each leaves a hook for what is missing
            if step in (10, count - 1):
                gc.collect()
                sizes.append((len(gc.get_objects()), threading.active_count()))
        dropped = weakref.ref(root.dropped)
        del root.dropped
        checkpointer.save(count, root)
    gc.collect()
    assert dropped() is None
    assert sizes[1][0] - sizes[0][0] < 300
    assert sizes[1][1] <= sizes[0][1] + 2


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"keep_best": {"metric": "x", "mode": "low"}},
        {"keep_best": 2},
        {"fencing": "off"},
    ],
)
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Checkpointer(tmp_path, **options)


def test_the_stored_run_of_format_1_opens_whole(tmp_path):
    """Two workers wrote it: tests/stored/README.md says how."""
    shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    root = {
        "layer": keras.Sequential([keras.Input((3,)), keras.layers.Dense(700), keras.layers.Dropout(0.5)]),
        "notes": shardpoint.State(),
    }
    root["total"] = keras.metrics.Sum()
    status = Checkpointer(tmp_path / "run").restore(root).assert_consumed()
    np.testing.assert_array_equal(root["layer"].weights[0], np.arange(2100).reshape(3, 700) + 4)
    assert (status.step, dict(root["notes"]), float(root["total"].result())) == (4, {"step": 4}, 12)
    assert [info.step for info in shardpoint.checkpoints(tmp_path / "run")] == [2, 4]
