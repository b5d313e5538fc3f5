"""Whatever the plan, an op and its gradient give on three replicas what they give on the whole batch."""

import numpy as np
import pytest

from shardpoint.split.function import Input, SplitFunction
from shardpoint.split.layouts import Split
from tests.support.tensorflow import mirrored, tf

X = np.random.default_rng(0).normal(size=(7, 4, 6)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(6, 6)).astype(np.float32)


def rows(x):
    return tf.shape(x)[0]


def scanned(x):
    return tf.transpose(tf.scan(lambda a, b: tf.tanh(a + b), tf.transpose(x, [1, 0, 2])), [1, 0, 2])


# Each of these treats the examples one by one, or only sums over them, so nothing may be gathered.
BY_EXAMPLE = {
    "product": lambda x: x @ W,
    "attention": lambda x: tf.nn.softmax(tf.einsum("bqd,bkd->bqk", x, x)) @ x,
    "rows merged with steps": lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1, 6]) @ W), [rows(x), 4, 6]),
    "steps first": lambda x: tf.reshape(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 6]) @ W, [4, -1, 6]),
    "slices": lambda x: tf.concat([x[:, 1:, ::2], x[:, :3, 1::2] * x[:, -1, None, :3]], -1),
    "padding and tiles": lambda x: tf.tile(tf.pad(x, [[0, 0], [1, 0], [0, 0]]), [1, 1, 2]),
    "stacks": lambda x: tf.stack(tf.unstack(x, axis=1)[::-1]),
    "convolution": lambda x: tf.nn.max_pool1d(tf.nn.conv1d(x, np.stack([W, W]), 1, "SAME", dilations=2), 2, 2, "SAME"),
    "moments": lambda x: (x - tf.reduce_mean(x, 0)) / tf.math.reduce_std(x, [0, 1]),
    "extremes": lambda x: x / tf.stop_gradient(tf.reduce_max(x) - tf.reduce_min(x, 0)),
    "a squeeze of all axes": lambda x: tf.ensure_shape(tf.squeeze(x[:, :1]), [None, 6]),
    "uniform numbers": lambda x: x[:, :3, :3] * tf.random.stateless_uniform([rows(x), 3, 3], [1, 2]),
    "normal numbers": lambda x: x[:, 0, :5] + tf.random.stateless_normal([rows(x), 5], [1, 2]),
    "the size of the batch": lambda x: x * tf.cast(tf.size(x) + rows(x), tf.float32) / 100,
    "a loop": scanned,
    "a branch": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x @ W, lambda: tf.sin(x)),
}
TOGETHER = {
    "neighbours": lambda x: x[1:] - x[:-1],
    "reversed and rolled": lambda x: tf.roll(x[::-1], 2, 0) * x,
    "a running sum": lambda x: tf.cumsum(x),
    "a softmax over the batch": lambda x: tf.nn.softmax(x, 0),
    "all pairs": lambda x: x[:, 0] @ tf.transpose(x[:, 1]),
    "pairs by broadcasting": lambda x: x[:, None, 0] * x[None, :, 1],
    "a reshape across examples": lambda x: tf.nn.softmax(tf.reshape(x, [4, -1])),
    "two views": lambda x: tf.split(tf.concat([x, 2 * x], 0) @ W, 2)[1],
    "a tile of the batch": lambda x: tf.tile(x, [2, 1, 1]) * tf.repeat(x, 2, 0),
    "a mask": lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0) @ W,
    "no columns": lambda x: tf.cumsum(tf.boolean_mask(x, x[0, :, 0] > 9, axis=1)),
    "sorted examples": lambda x: tf.gather(x, tf.argsort(x[:, 0, 0])),
    "the number of each row": lambda x: x * tf.cast(tf.range(rows(x)), tf.float32)[:, None, None],
    "the first example": lambda x: x - x[0],
    "a loop over examples": lambda x: tf.scan(lambda a, b: tf.tanh(a + b), x),
    "Python": lambda x: x * tf.reshape(tf.numpy_function(np.median, [tf.stop_gradient(x)], tf.float32), []),
}


@pytest.mark.parametrize("length", [7, None])
@pytest.mark.parametrize("name", [*BY_EXAMPLE, *TOGETHER])
def test_an_op_and_its_gradient_are_those_of_the_whole_batch(name, length):
    def step(x):
        scale = tf.ones(6)
        with tf.GradientTape() as tape:
            tape.watch(scale)
            found = {**BY_EXAMPLE, **TOGETHER}[name](x * scale)
            loss = tf.reduce_sum(tf.sin(found))
        return [loss, tape.gradient(loss, scale), *[found] * with_rows]

    for with_rows in (True, False):
        traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([length, 4, 6]))
        split = SplitFunction(traced, {}, [Input(0, True)], mirrored(3), compiles=False)
        if with_rows:
            shares = [[tf.constant(share)] for share in np.array_split(X, 3)]
            for found, expected in zip(split(shares, [7]), traced(tf.constant(X)), strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    gathered = [value for _, value, _ in split.plan.changes() if isinstance(split.plan.layouts[value], Split)]
    assert name in TOGETHER or not gathered
