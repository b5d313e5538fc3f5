"""What the manual shows is traced under a real TPUStrategy, on one chip with two cores. No traced step is run."""

import runpy

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.errors import UsageError
from shardpoint.runs.locations import locate
from tests.programs import scripts
from tests.support import pretend
from tests.support.alone import train
from tests.support.manual import PYTHON, write_inputs
from tests.support.servers import ROOT
from tests.support.tensorflow import tf

X = np.ones((8, 4), np.float32)


def traced(function, folder, steps=2):
    """Gives the types of the ops that would run on the TPU."""
    with pretend.tpus(cores=2) as (strategy, graphs):
        train(function, folder / "run", steps, replicas=1, strategy=strategy, folder=str(folder))
    assert shardpoint.checkpoints(folder / "run")
    return {op.type for graph in graphs for op in graph.get_operations()}


@pytest.mark.parametrize("sample", [one for one in PYTHON if "def train" in one.values[0]])
def test_a_sample_of_the_manual_traces(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    exec(sample, names := {})
    ops = traced(names["train"], tmp_path, 5 if "run.evaluate" in sample else 2)
    assert "CrossReplicaSum" in ops or not any(call in sample for call in ("run.fit", "run.minimize"))


def test_the_template_traces_and_each_core_is_a_replica(tmp_path):
    template = runpy.run_path(str(ROOT / "orchestrator/shardpoint_orchestrator/cli/templates/train.py"))
    assert "CrossReplicaSum" in traced(lambda run: template["train"](run, 0.1), tmp_path)
    assert locate(tmp_path / "run", None).reader.manifest.layout.devices == 2


@pytest.mark.parametrize("options", [{"gradient_accumulation_steps": 2}, {"use_ema": True, "global_clipnorm": 1.0}])
def test_a_sharded_variables_gradient_is_summed_over_the_cores(tmp_path, options):
    def function(run):
        with run.strategy.scope():
            weight = run.sharded_variable((4, 13), axis=1)
            optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(**options))
        run.track(weight=weight, optimizer=optimizer)

        def step(x):
            with tf.GradientTape() as tape:
                losses = x @ weight
            run.minimize(optimizer, losses, [weight], tape=tape)

        function = tf.function(lambda x: run.strategy.run(step, (x,)))
        for batch in run.batches(X, 8):
            ops = function.get_concrete_function(batch).graph.get_operations()
            assert [4, 13] in [op.outputs[0].shape for op in ops if op.type == "CrossReplicaSum"]

    with pretend.tpus(cores=2) as (strategy, _):
        train(function, tmp_path, 1, strategy=strategy)


def test_a_table_can_be_called_outside_the_step(tmp_path):
    def function(run):
        run.track(table=(table := shardpoint.ShardedEmbedding(run, 5, 3)))
        np.testing.assert_array_equal(table(np.array([4, 1])), table.get_weights()[0][[4, 1]])
        list(run.steps())

    traced(function, tmp_path)


def fitting(**options):
    def function(run):
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
            model.compile(**{"optimizer": "sgd", "loss": "mse", **options})
        run.fit(model, X, X)

    return function


def test_a_loss_of_the_whole_batch_traces(tmp_path):
    assert "CrossReplicaSum" in traced(fitting(loss=lambda y, found: tf.sort(y - found, 0)[-2:]), tmp_path)


def test_an_eager_step_is_refused_before_the_first(tmp_path):
    with pretend.tpus(cores=2) as (strategy, graphs), pytest.raises(UsageError, match="without run_eagerly"):
        train(fitting(run_eagerly=True), tmp_path, strategy=strategy)
    assert not graphs


@pytest.mark.soak
@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_a_keras_script_traces_or_is_refused_with_the_reason(tmp_path, name):
    try:
        assert "CrossReplicaSum" in traced(lambda run: scripts.outcome(name, run.strategy.scope, run.fit), tmp_path, 7)
    except UsageError as error:
        assert "a TPU " in str(error)
