import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.objects.walk import walk
from shardpoint.objects.watch import Watch
from tests.support.tensorflow import tf

CHANGES = {
    "attribute": lambda root: setattr(root.inner, "new", tf.Variable(0)),
    "swap": lambda root: setattr(root.inner, "v", tf.Variable(0)),
    "list": lambda root: root.items.append(tf.Variable(0)),
    "dict": lambda root: root.named.update(new=tf.Variable(0)),
    "among numbers": lambda root: root.losses.append(tf.Variable(0)),
    "for a number": lambda root: setattr(root.inner, "count", tf.Variable(0)),
    "in a newer list": lambda root: root.recent.append(tf.Variable(0)),
    "removed": lambda root: delattr(root.inner, "v"),
    "layer": lambda root: root.layer.build((1, 1)),
    "slots": lambda root: root.optimizer.build([keras.Variable(1.0)]),
    "older slots": lambda root: root.older.apply_gradients([(1.0, root.w)]),
}


def change_plain_values(root):
    root.state["n"] += 1
    root.state["seen"] = [*root.state["seen"], {"n": root.state["n"]}]
    root.inner.count += 1
    root.inner.last = tf.constant(1.0), np.zeros(2)
    root.losses.append(0.5 * root.inner.count)
    root.recent = [root.inner.count]
    root.w.assign(2.0)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_a_watch_notices_a_new_variable_and_no_change_of_a_plain_value(change, steps):
    root = tf.Module()
    root.inner, root.items, root.named, root.losses, root.recent = tf.Module(), [], {}, [], []
    root.inner.v, root.w, root.inner.count = tf.Variable(0.0), tf.Variable(0.0), 1000
    root.layer, root.optimizer = keras.layers.Dense(1), keras.optimizers.Adam()
    root.older, root.state = tf.compat.v1.train.MomentumOptimizer(0.1, 0.1), shardpoint.State(n=1000, seen=[])
    root.older.apply_gradients([(1.0, root.inner.v)])
    watch = Watch(walk(root))
    assert not watch.has_changed()
    for _ in range(steps):
        change_plain_values(root)
        assert not watch.has_changed()
    CHANGES[change](root)
    assert watch.has_changed()
