"""What a run does with no setting, across starts."""

import pytest

import shardpoint
from tests.programs.defaults import told
from tests.support.tensorflow import tf

ALONE = {"workers": {"count": 1}, "steps": None}


def test_a_warm_start_takes_the_weights_and_nothing_of_how_far_training_was(project):
    run = project("telling", **ALONE)
    run.run()
    weights = told(run, "ended")
    run.run(f"init_from={run.url}", f"checkpoint.url={run.url}-next", "params.rate=0.25")
    assert told(run, "began") == [0, 0.25, 0.0, 0, weights]


def test_a_start_that_leaves_keep_out_keeps_as_before(project):
    def steps():
        return [info.step for info in run.checkpoints()]

    run = project("counting", steps=12, workers={"count": 1}, checkpoint={"every": 2})
    run.run("checkpoint.keep={last: 1, every: 6, best: {metric: number, mode: min}}")
    assert steps() == [1, 6, 12]
    assert "keeps checkpoints as before" in run.run("steps=20")
    assert steps() == [1, 6, 12, 18, 20]
    run.run("steps=22", "checkpoint.keep={every: off, best: off}")
    assert steps() == [22]


def test_the_best_goes_by_the_direction_of_the_models_metric_or_the_run_asks(project):
    run = project("telling", params={"epochs": 4, "rate": 0.02}, **ALONE)
    assert "whether a higher or a lower bleu is better" in run.run("checkpoint.keep.best.metric=bleu", code=2)
    assert run.checkpoints() == []
    run.run("checkpoint.keep={last: 1, best: {metric: fit}}")
    assert [info.step for info in run.checkpoints()] == [8]


def test_the_best_is_the_step_that_one_worker_scored(project):
    run = project(
        "scored_by_one", steps=20, checkpoint={"every": 100, "keep": {"last": 1, "best": {"metric": "val_loss"}}}
    )
    run.run()
    assert shardpoint.open_checkpoint(f"{run.url}@best")["weights/.ATTRIBUTES/VARIABLE_VALUE"][...] == 6


def test_the_head_has_the_average_and_the_best_has_the_weights_that_were_scored(project):
    def kernel(location):
        stored = shardpoint.open_checkpoint(location).values()
        return next(one for one in stored if one.name.startswith("model/") and "kernel" in one.name)[...].tolist()

    run = project("telling", params={"use_ema": True}, checkpoint={"keep": {"best": {"metric": "epoch_loss"}}}, **ALONE)
    for _ in range(2):
        assert "warning" not in run.run()
        assert kernel(run.url) == told(run, "ended") != kernel(f"{run.url}@best")


@pytest.mark.parametrize(
    ("kind", "length", "name"),
    [("files", "steps", "b"), ("files", "params.epochs", "a"), ("pipeline", "steps", "a"), ("arrays", "steps", "a")],
)
def test_a_finished_run_whose_data_has_changed_fails_or_trains_on(project, kind, length, name):
    def write(name, *values):
        with tf.io.TFRecordWriter(str(run.out / f"{name}.tfrecord")) as writer:
            for value in values:
                writer.write(str(value))

    run = project("daily", params={"kind": kind}, **ALONE)
    write("a", 1, 2)
    run.run(f"{length}=2")
    (run.out / "shipped.json").unlink()
    run.run(f"{length}=2")
    assert (run.out / "shipped.json").exists() == (length != "steps")
    write(name, 3, 4)
    assert "the run had finished, and its data has changed" in run.run(f"{length}=2", code=1)
    run.run(f"{length}=3")
    assert told(run, "shipped") > 2
