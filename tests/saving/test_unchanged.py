"""A save sends what has changed, and notices every way in which something can."""

import random
import shutil
import threading

import keras
import numpy as np
import pytest
from crc32c import crc32c

import shardpoint
from shardpoint.saving import copying
from tests.support.alone import train
from tests.support.tensorflow import mirrored, tf

SIZE = 100_000  # elements of a large variable
SMALL = 50_000  # bytes: a save that sends less has sent no large variable


def values(seed, shape=SIZE):
    return np.random.default_rng(seed).random(shape, np.float32)


class Saves:
    """It checks each checkpoint against the variables, through stock TensorFlow."""

    def __init__(self, url, **variables):
        self.url, self.root, self.checkpointer = url, variables, shardpoint.Checkpointer(url)
        self.step = self.checkpointer.restore(self.root).step or 0

    def __call__(self, count=1):
        for _ in range(count):
            self.step += 1
            self.checkpointer.save(self.step, self.root)
            self.checkpointer.wait()
            newest = shardpoint.checkpoints(self.url)[-1]
            for name, variable in self.root.items():
                stored = tf.train.load_variable(newest.prefix, f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
                assert stored.tobytes() == variable.numpy().tobytes()
        return newest.written


def with_the_same_crc(array):
    """Adding the polynomial itself to a message leaves its checksum as it was."""
    other = array.copy()
    other.view(np.uint8)[40:45] ^= np.frombuffer(((0x82F63B78 << 1) | 1).to_bytes(5, "little"), np.uint8)
    assert crc32c(other.data) == crc32c(array.data)
    return other


def add_through_shared_memory(variable):
    def add(array):
        array += 1
        return array[0]

    tf.function(lambda: tf.numpy_function(add, [variable], tf.float32), autograph=False)()


CHANGES = {
    "assign": lambda variable: variable.assign(values(9)),
    "assign_add": lambda variable: variable.assign_add(tf.one_hot(77, SIZE)),
    "one element": lambda variable: variable[5].assign(3.0),
    "scatter": lambda variable: variable.scatter_update(tf.IndexedSlices([3.0], [5])),
    "scatter_nd": lambda variable: variable.scatter_nd_add([[5]], [3.0]),
    "compiled": lambda variable: tf.function(lambda: variable.assign_add(tf.ones(SIZE)), jit_compile=True)(),
    "optimizer": lambda variable: tf.raw_ops.ResourceApplyGradientDescent(
        var=variable.handle, alpha=1.0, delta=values(1)
    ),
    "same checksum": lambda variable: variable.assign(with_the_same_crc(variable.numpy())),
}


@pytest.mark.parametrize("was_gathered", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_a_frozen_variable_is_saved(tmp_path, change, was_gathered):
    frozen = tf.Variable(values(0), trainable=False)
    if was_gathered:  # from here on TensorFlow writes to it in place, whoever holds a read
        frozen.sparse_read([1])
    save = Saves(tmp_path, frozen=frozen)
    assert save(4) < SMALL
    CHANGES[change](frozen)
    assert save() > 4 * SIZE
    assert save(2) < SMALL


def test_a_change_through_memory_that_numpy_function_shares_is_saved(tmp_path):
    with tf.device("CPU:0"):
        frozen = tf.Variable(values(0), trainable=False)
    save = Saves(tmp_path, frozen=frozen)
    assert save(4) < SMALL
    add_through_shared_memory(frozen)
    assert save() > 4 * SIZE


def test_numpy_function_cannot_write_to_what_a_save_is_still_copying(tmp_path, monkeypatch):
    with tf.device("CPU:0"):
        frozen, released, copy = tf.Variable(values(0), trainable=False), threading.Event(), copying._Copying._copy
    monkeypatch.setattr(copying._Copying, "_copy", lambda *args: (released.wait(), copy(*args)))
    unrelated = tf.function(lambda x: tf.numpy_function(np.negative, [x], tf.float32)).get_concrete_function(tf.ones(9))
    with shardpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"v": frozen})
        unrelated(tf.ones(9))
        (step := threading.Thread(target=add_through_shared_memory, args=(frozen,))).start()
        step.join(1)
        released.set()
        step.join()
    assert (frozen.numpy() == values(0) + 1).all()
    assert (shardpoint.open_checkpoint(tmp_path)["v/.ATTRIBUTES/VARIABLE_VALUE"][...] == values(0)).all()


def test_a_frozen_variable_is_not_copied_again(tmp_path, monkeypatch):
    with mirrored(2).scope():
        save = Saves(tmp_path, frozen=tf.Variable(values(0), trainable=False))
    save(2)
    monkeypatch.delattr(copying, "copy_slice")
    assert save(2) < SMALL


def test_replicas_of_a_frozen_variable_that_come_to_differ_are_noticed(tmp_path):
    strategy = mirrored(2)
    with strategy.scope():
        frozen = tf.Variable(values(0), trainable=False)
    save = Saves(tmp_path, frozen=frozen)
    save(3)
    strategy.experimental_local_results(frozen)[1].assign(values(1))
    with pytest.raises(shardpoint.ShardpointError, match="replicas of frozen differ"):
        save()


def test_the_first_save_after_a_resume_reuses_too_and_stands_alone(tmp_path):
    def variables(seed):
        return {"still": tf.Variable(values(seed)), "moving": tf.Variable(values(seed + 1, SIZE // 4))}

    save = Saves(tmp_path, **variables(0))
    for _ in range(4):
        save.root["moving"].assign_add(tf.ones(SIZE // 4))
        save()
    save = Saves(tmp_path, **variables(5))
    save.root["moving"].assign_add(tf.ones(SIZE // 4))
    assert SIZE < save() < SIZE + SMALL
    *older, newest = shardpoint.checkpoints(tmp_path)
    for checkpoint in older:
        shutil.rmtree(checkpoint.prefix.rpartition("/")[0])
    assert (tf.train.load_variable(newest.prefix, "still/.ATTRIBUTES/VARIABLE_VALUE") == values(0)).all()


def test_a_resume_remembers_that_everything_changes(tmp_path):
    save = Saves(tmp_path, moving=tf.Variable(values(0)))
    for _ in range(2):
        save.root["moving"].assign_add(tf.ones(SIZE))
        save()
    Saves(tmp_path, **save.root)()
    assert "sha256" not in max(tmp_path.glob("step-*/manifest.json")).read_text()


@pytest.mark.parametrize("seed", range(6))
def test_whatever_changes_whenever_each_checkpoint_has_it(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("shardpoint.plan.writes.FILE_BYTES", 300_000)
    draw = random.Random(seed)
    root = {f"v{n}": tf.Variable(values(n, draw.choice([9, 20_000, SIZE])), trainable=n < 3) for n in range(6)}
    chances = {name: draw.choice([0, 0.1, 0.5, 1]) for name in root}
    save = Saves(tmp_path, **root)
    for _ in range(25):
        for variable in (root[name] for name in root if draw.random() < chances[name]):
            variable[draw.randrange(variable.shape[0])].assign(draw.random())
        save()
        if draw.random() < 0.1:
            save = Saves(tmp_path, **root)


def fine_tuned():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(400, trainable=False), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((400,)), *layers])
    model.compile("adam", "mse")
    return model


def test_a_layer_that_is_unfrozen_later_is_saved_as_it_trains(tmp_path):
    model, x = fine_tuned(), values(0, (8, 400))
    with shardpoint.Checkpointer(tmp_path, keep_last=9) as checkpointer:
        for step in range(7):
            if step == 4:
                model.layers[0].trainable = True
                model.compile("sgd", "mse")
            model.train_on_batch(x, x[:, :1])
            checkpointer.save(step, model)
            checkpointer.wait()
            stored = shardpoint.open_checkpoint(tmp_path).values()
            (kernel,) = (one for one in stored if one.shape == (400, 400))
            assert (kernel[...] == model.layers[0].kernel.numpy()).all()
    assert [one.written < SMALL for one in shardpoint.checkpoints(tmp_path)] == [0, 0, 1, 1, 0, 0, 0]


def test_the_frozen_part_of_a_callbacks_best_weights_is_not_sent_again(tmp_path):
    def function(run, epochs):
        with run.strategy.scope():
            keras.utils.set_random_seed(0)
            layers = [keras.layers.Dense(400, trainable=False), keras.layers.Dense(50), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((400,)), *layers])
            model.compile(keras.optimizers.SGD(1e-4), "mse")
        stopping = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
        x = values(0, (8, 400))
        run.fit(model, x, x[:, 0], batch_size=8, epochs=epochs, callbacks=[stopping])
        found.append(stopping.best_weights)

    found = []
    train(lambda run: function(run, 8), tmp_path / "whole", checkpoint={"every": 1})
    train(lambda run: function(run, 6), tmp_path / "resumed", checkpoint={"every": 1})
    train(lambda run: function(run, 8), tmp_path / "resumed", checkpoint={"every": 1})
    assert all((one == other).all() for one, other in zip(found[0], found[2], strict=True))
    for checkpoint in shardpoint.checkpoints(tmp_path / "resumed")[4:]:
        assert checkpoint.size > 2 * 640_000
        assert checkpoint.written < 2 * 80_000 + SMALL
