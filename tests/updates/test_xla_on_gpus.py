"""run.minimize in a step that XLA compiles for several GPUs, where TensorFlow does without merge_call."""

import functools

import keras
import numpy as np
import pytest
import tf_keras

from shardpoint.adapters import private
from shardpoint.data.source import distribute
from shardpoint.format.manifest import Layout
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.updates.branches import Branches
from shardpoint.updates.optimizers import minimize
from tests.support import pretend
from tests.support.forked import forked
from tests.support.tensorflow import tf

IDS = np.random.default_rng(0).integers(0, 7, (4, 6, 3))
OPTIMIZERS = {
    "plain": lambda: keras.optimizers.Adam(0.01),
    "clipped": lambda: keras.optimizers.AdamW(0.01, global_clipnorm=0.1),
    "accumulation": lambda: keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=2),
    "average": lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.01), dynamic_growth_steps=2),
    "both": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)),
    "tf-keras": lambda: tf_keras.optimizers.Adam(0.01),
}
STEPS = {
    "ordinary": lambda strategy, step: tf.function(lambda ids: strategy.run(step, (ids,))),
    "inside": lambda strategy, step: functools.partial(
        lambda compiled, ids: tf.function(lambda: strategy.run(compiled, (ids,)))(), tf.function(step, jit_compile=True)
    ),
    "outside": lambda strategy, step: tf.function(lambda ids: strategy.run(step, (ids,)), jit_compile=True),
}


@functools.cache
def two_replicas():
    with private.cpu_replicas(2):
        return tf.distribute.MultiWorkerMirroredStrategy()


@functools.cache
def trained(name, compiled):
    strategy = two_replicas()
    with strategy.scope():
        first = np.linspace(-1, 1, 14, dtype=np.float32).reshape(7, 2)
        kind = tf.Variable if name == "tf-keras" else keras.Variable
        weights, optimizer = [kind(first), kind(first[:2])], OPTIMIZERS[name]()
        optimizer.build(weights)
    branches = Branches(Group(strategy, Rank(0, Layout(workers=1, devices=2))))

    def step(ids):
        with tf.GradientTape() as tape:
            table = getattr(weights[0], "_value", weights[0])
            rows = tf.gather(table * 1 if compiled == "ordinary" else table, ids)  # a compiled gradient is made dense
            losses = tf.reduce_sum(tf.tanh(rows @ weights[1]), 1)
        minimize(branches, optimizer, losses, weights, tape, None)

    function = STEPS[compiled](strategy, step)
    with pretend.xla_on_gpus():
        for ids in IDS:
            shares = [tf.constant(ids[:4]), tf.constant(ids[4:])]
            function(distribute(strategy, shares))
    assert "assign_sub" not in vars(getattr(optimizer, "inner_optimizer", optimizer))  # no patch is left behind
    variables = [getattr(one, "_value", one) for one in (*weights, *optimizer.variables)]
    return [[one.numpy() for one in strategy.experimental_local_results(variable)] for variable in variables]


@pytest.mark.parametrize("compiled", ["inside", "outside"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_step_gives_what_an_ordinary_one_gives(name, compiled):
    for expected, found in zip(trained(name, "ordinary"), trained(name, compiled), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_a_sharded_optimizer_gives_a_whole_ones_weights_with_ops_that_xla_has(tmp_path, devices):
    for note in forked("sharding:compiled_for_gpus", tmp_path, 2, devices):
        assert note["apart"] < 1e-6 < 1e-3 < note["moved"]
        assert "CollectiveReduceV2" in note["ops"]
        assert not {"CollectiveGatherV2", "DeepCopy"} & set(note["ops"])
