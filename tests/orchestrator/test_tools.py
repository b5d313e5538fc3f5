"""The commands that look after checkpoints, as users call them."""

import importlib.metadata
import os

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.protocol.config import KeepBest
from tests.support import cli
from tests.support.arrays import flip, save, start, state, upload
from tests.support.tensorflow import saved, tf


@pytest.fixture
def run(tmp_path):
    writer, _ = start(tmp_path / "run")
    for step in (1, 2, 3):
        save(writer, step, metrics={"loss": 1 / step})
    return tmp_path / "run"


def test_they_import_neither_tensorflow_nor_ray(run):
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    for arguments in (["list"], ["inspect"], ["verify"], ["diff", run], ["gc"], ["status"]):
        imported = {
            line.rpartition("|")[2].strip()
            for line in cli.shardpoint(*arguments, run, env=environment).stderr.splitlines()
        }
        assert "typer" in imported
        assert not imported & {"tensorflow", "keras", "ray", "ml_dtypes"}


def test_list_rollback_and_gc(run):
    assert cli.shardpoint("list", run).stdout.splitlines()[-1].split()[-3:] == ["head", "loss", "0.3333"]
    assert "It has: 1, 2, 3" in cli.shardpoint("rollback", f"{run}@7", code=2).stderr
    assert "say which checkpoint" in cli.shardpoint("rollback", run, code=2).stderr
    assert "has no events" in cli.shardpoint("report", run, code=2).stderr
    assert cli.as_json("rollback", f"{run}@2") == {"step": 2, "abandoned": [3]}
    leftover, *_ = upload(start(run)[0], 4)
    assert cli.as_json("gc", run)["folders"] == []  # its writer may yet commit it
    start(run)
    assert [(row["step"], row["state"]) for row in cli.as_json("list", run, "--all")] == [
        (1, "kept"),
        (2, "head"),
        (3, "abandoned"),
    ]
    before = sorted(run.rglob("*"))
    assert len(cli.as_json("gc", run, "--dry-run", "--abandoned")["folders"]) == 2
    assert sorted(run.rglob("*")) == before
    assert cli.as_json("gc", run)["folders"] == [leftover]
    cli.shardpoint("gc", run, "--abandoned")
    assert [f"{path}/state" for path in sorted(run.glob("step-*"))] == [
        row["prefix"] for row in cli.as_json("list", run)
    ]
    assert start(run)[1] == 2


def test_damage_exits_3_and_is_neither_copied_nor_rolled_back_to(run, tmp_path):
    assert cli.as_json("verify", f"{run}@2")["ok"]
    damaged = next(run.glob("step-000000002*/state.data-00001*"))
    flip(damaged)
    assert str(damaged) in cli.as_json("verify", f"{run}@2", code=3)["problems"][0]
    cli.shardpoint("rollback", f"{run}@2", code=3)
    cli.shardpoint("copy", f"{run}@2", tmp_path / "copy", code=3)
    assert (start(run)[1], shardpoint.checkpoints(tmp_path / "copy")) == (3, [])
    flip(run / "log/000000000005.json", 50)
    assert "000000000005.json" in cli.shardpoint("verify", run, code=3).stderr


def test_diff(tmp_path):
    other = {**state(1), "n": np.array([1]), "new": np.ones(2)}
    other["w"][3, 4:6] = 1.25, 0.5
    for name, arrays, workers in (("a", state(1), 1), ("b", other, 2), ("c", state(1), 3)):
        save(start(tmp_path / name)[0], 1, arrays, workers)
    assert "All 2 tensors are equal" in cli.shardpoint("diff", tmp_path / "a", tmp_path / "c").stdout
    lines = cli.shardpoint("diff", tmp_path / "a", tmp_path / "b", code=3).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[:3]] == [
        "n int64[] and int64[1]",
        "new only in B",
        "w 2 of 2,560 elements differ, by at most 0.5",
    ]


def test_tensorflows_own_checkpoint_is_inspected_copied_to_s3_and_resumed(tmp_path, bucket):
    def root(value):
        return tf.train.Checkpoint(
            layers=[tf.Variable(tf.fill([600, 500], value), name="kernel")], text=tf.Variable(str(value))
        )

    tf.train.CheckpointManager(original := root(2.0), tmp_path / "old", 1).save(checkpoint_number=40)
    assert "`- 0 (kernel) float32 [600, 500] 1.2 MB" in " ".join(
        cli.shardpoint("inspect", tmp_path / "old").stdout.split()
    )
    options = [f"--storage-option={name}={value}" for name, value in bucket.options.items()]
    assert cli.as_json("copy", tmp_path / "old", f"{bucket.url}/new", "--step=40", *options)["step"] == 40
    cli.shardpoint("diff", tmp_path / "old/ckpt-40", f"{bucket.url}/new@40", *options)
    assert (
        "already has checkpoints"
        in cli.shardpoint("copy", tmp_path / "old", f"{bucket.url}/new", "--step=40", *options, code=2).stderr
    )
    again = root(0.0)
    assert shardpoint.Checkpointer(f"{bucket.url}/new", storage_options=bucket.options).restore(again).step == 40
    np.testing.assert_array_equal(again.layers[0], original.layers[0])


def test_a_stored_name_stays_text(tmp_path):
    saved(tmp_path, {"[bold]\x1b[2J": tf.Variable(1)})
    assert "[bold]\\x1b[2J" in cli.shardpoint("inspect", tmp_path).stdout


def test_what_is_not_there(tmp_path):
    assert cli.as_json("list", tmp_path / "none") == []
    assert "There is no run at" in cli.shardpoint("list", tmp_path / "none").stdout
    assert "cannot read the config" in cli.shardpoint("list", tmp_path / "jbo.yaml", code=2).stderr
    for command in ("inspect", "verify", "gc", "report"):
        assert "there is no" in cli.shardpoint(command, tmp_path / "none", code=2).stderr


@pytest.mark.parametrize(
    ("metric", "best"), [("val_accuracy", 2), ("val_auc_1", 2), ("val_loss", 1), ("val_fbeta_score", 2)]
)
def test_the_best_of_an_accuracy_is_its_highest(tmp_path, metric, best):
    assert KeepBest(metric=metric).mode == ("min", "max")[best - 1]
    assert KeepBest(metric=metric, mode="min").mode == "min"
    with shardpoint.Checkpointer(tmp_path, keep_last=1, keep_best=metric) as checkpointer:
        for step, value in ((1, 0.1), (2, 0.9), (3, 0.5)):
            checkpointer.save(step, {"v": tf.Variable(step)}, {metric: value})
    assert [(row["step"], row["best"]) for row in cli.as_json("list", tmp_path)] == [(best, True), (3, False)]


def test_the_version():
    assert cli.shardpoint("--version").stdout.strip() == importlib.metadata.version("shardpoint")


def test_a_copy_takes_its_step_from_what_tensorflow_stored_and_not_from_the_name(tmp_path):
    def stored(name, **objects):
        tf.train.Checkpoint(weights=weights, **objects).write(str(tmp_path / name / "ckpt-7"))
        return tmp_path / name, tmp_path / f"{name}-copy"

    weights, optimizer = tf.Variable([1.0]), keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    optimizer.build([weights])
    optimizer.inner_optimizer.iterations.assign(70_000)
    assert cli.as_json("copy", *stored("one", optimizer=optimizer))["step"] == 70_000
    both = stored("both", optimizer=optimizer, step=tf.Variable(9))
    assert "optimizer is 70000, step is 9. Give --step" in cli.shardpoint("copy", *both, code=2).stderr
    assert "Give --step" in cli.shardpoint("copy", *stored("none"), code=2).stderr
    assert cli.as_json("copy", *both, "--step", 12)["step"] == 12
