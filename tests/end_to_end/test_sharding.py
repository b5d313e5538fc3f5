"""Sharded optimizers and variables on real workers."""

import itertools
import subprocess

import keras
import numpy as np
import pytest
import safetensors.numpy

import shardpoint
from tests.support.cli import COMMAND
from tests.support.runs import Project
from tests.support.tensorflow import tf

OPTIONS = ["plain", "global norm", "norm", "value", "decay", "loss scale", "accumulation", "ema", "all"]
EVERY = [f"{rule}, {option}" for rule, option in itertools.product(["SGD", "RMSprop", "Adam", "AdamW"], OPTIONS)]
OTHERS = ["Adagrad, plain", "Adagrad, norm", "Nadam, all", "Ftrl, plain"]
KERNELS = "model/experts/kernels/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.mark.parametrize(
    ("workers", "cases"),
    [
        ({"count": 2}, ["Adam, all", "SGD, norm"]),
        pytest.param({"count": 2}, EVERY + OTHERS, marks=pytest.mark.soak),
        pytest.param({"count": 3}, EVERY[:20], marks=pytest.mark.soak),
        pytest.param({"count": 3}, EVERY[20:] + OTHERS, marks=pytest.mark.soak),
        pytest.param({"count": 2, "cpu_devices": 2}, ["AdamW, all", "RMSprop, norm"], marks=pytest.mark.soak),
    ],
)
def test_a_sharded_optimizer_gives_the_weights_of_a_whole_one(project, workers, cases):
    run = project("sharding:side_by_side", steps=9, workers=workers, params={"cases": cases})
    with run.running() as command:
        assert command.wait(1500) == 0, run.log
    for case in cases:
        notes = [note for note in run.notes("case") if note["case"] == case]
        assert all(note["apart"] < 1e-6 < 1e-3 < note["moved"] for note in notes), notes
        assert sum(note["slots"][0] for note in notes) == notes[0]["slots"][1] > 0
    print("The weights are at most", max(note["apart"] for note in run.notes("case")), "apart")


@pytest.mark.soak
def test_fit_with_a_sharded_optimizer_survives_a_kill_and_matches_a_lone_worker(tmp_path, cluster):
    def fitted(name, workers, orders):
        run = Project(tmp_path / name, "sharding:fitted", cluster.address, steps=None, workers={"count": workers})
        run.order(orders)
        run.run()
        return run

    alone, sharded, killed = fitted("alone", 1, {}), fitted("sharded", 2, {}), fitted("killed", 2, {7: ["die", 1]})
    assert killed.ending() == sharded.ending()
    assert "has no state of a sharded optimizer" in sharded.log
    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        loaded = keras.models.load_model(sharded.out / "model.keras")
    for expected, found in zip(alone.ending()[0]["weights"], loaded.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.soak
def test_one_run_goes_through_every_kind_of_layout_and_ends_as_a_lone_worker_does(tmp_path, cluster):
    alone = Project(tmp_path / "alone", "sharding:experts", cluster.address, steps=15, workers={"count": 1})
    alone.run()
    run = Project(tmp_path / "moved", "sharding:experts", cluster.address)
    run.order({7: ["die", 1]})
    layouts = [(2, 1, 0, True), (4, 1, 0, False), (3, 1, 2, True), (2, 1, "null", False), (2, 2, 2, True)]
    for number, (workers, devices, axis, shard) in enumerate(layouts, 1):
        settings = [f"workers.count={workers}", f"workers.cpu_devices={devices}", f"params.axis={axis}"]
        run.run(f"steps={3 * number}", *settings, f"params.shard={shard}", f"params.export={tmp_path}/export")
        if workers == 4:
            assert [note["shape"][0] for note in run.ending()] == [2, 2, 1, 0]
    expected, found = (shardpoint.open_checkpoint(one.url) for one in (alone, run))
    assert expected.keys() == found.keys()
    for key in (key for key in expected if key.endswith("VARIABLE_VALUE")):
        np.testing.assert_allclose(found[key][...], expected[key][...], atol=2e-6)

    model, optimizer = tf.Module(), keras.optimizers.Adam()
    model.first, model.experts = keras.Variable(np.zeros((3, 3), np.float32)), keras.layers.Layer()
    model.experts.kernels = keras.Variable(np.zeros((5, 3, 4), np.float32))
    optimizer.build([model.first, model.experts.kernels])
    tf.train.Checkpoint(model=model, optimizer=optimizer).restore(run.checkpoints()[-1].prefix).assert_consumed()
    kernels = found[KERNELS][...]
    assert (model.experts.kernels.numpy() == kernels).all()
    assert optimizer.iterations == 15
    assert all(slot.numpy().all() for slot in optimizer.variables)

    x = np.ones((2, 3), np.float32)
    served = shardpoint.load_saved_model(tmp_path / "export")
    np.testing.assert_allclose(served.serve(x), np.tanh(x @ model.first.numpy() @ kernels).sum((0, 2)), atol=1e-5)
    subprocess.run([COMMAND, "export", run.url, tmp_path / "weights"], check=True)
    exported = safetensors.numpy.load_file(tmp_path / "weights.safetensors").values()
    assert [(one == kernels).all() for one in exported if one.ndim == 3] == [True]
