"""The main job: train, be killed, resume, on any number of workers."""

import json

import keras
import numpy as np
import pytest

import shardpoint
from tests.programs.notes import digest
from tests.support import cli
from tests.support.runs import Project, descendants, is_alive
from tests.support.servers import SECRET, wait_until
from tests.support.tensorflow import tf


def test_an_uninterrupted_run(uninterrupted):
    assert [
        line.split()[0] for line in uninterrupted.log.splitlines() if not line.startswith(("step ", "Saved step "))
    ] == ["Starting", "printed", "Finished"]
    assert [(info.step, info.metrics["number"]) for info in uninterrupted.checkpoints()] == [
        (10, 10),
        (20, 20),
        (30, 30),
    ]
    epochs = np.array(uninterrupted.examples()).reshape(6, 100, 2)
    assert all(sorted(epoch[:, 0]) == list(range(100)) for epoch in epochs)
    assert len(set(epochs[..., 1].flat)) == 600
    first, second = uninterrupted.ending()
    assert first["shared"] == second["shared"]
    assert first["seed"][0] != second["seed"][0]
    assert (first["total"], first["state"]) == (600, {"steps": 30})
    assert [note["mean"] for note in uninterrupted.last("evaluated")] == [500, 500]


def test_a_finished_run_trains_no_more_and_never_refuses_it(uninterrupted):
    assert "has finished, at step 30" in cli.shardpoint("run", uninterrupted.config).stdout
    assert "resume is never" in cli.shardpoint("run", uninterrupted.config, "--set", "resume=never", code=2).stderr


def test_a_killed_command_leaves_no_process_and_resumes_bit_equal_from_s3(tmp_path, bucket, uninterrupted):
    project = Project(tmp_path, store=(f"{bucket.url}/run", bucket.options), params={"token": "${MY_TOKEN}"})
    project.environment["MY_TOKEN"] = "t0ken-from-the-environment"
    project.order({17: ["pause", 1]})
    with project.running() as process:
        project.reaches(17)
        project.says("Saved step 10")
        started = descendants(process.pid)
        process.kill()
        wait_until(lambda: not any(map(is_alive, started)), "the cluster to end")
    log = project.run()
    assert "Resumed at step 10 from s3://" in log
    assert project.ending() == uninterrupted.ending()
    assert project.examples() == uninterrupted.examples()
    stored = b"".join(bucket.fs.cat(bucket.fs.find(bucket.name)).values()) + log.encode()
    assert SECRET.encode() not in stored
    assert b"t0ken" not in stored


def table(notes):
    """The weights and both slots, put together from the workers' rows without their padding."""
    return np.concatenate([note["rows"] for note in notes], axis=1)[:, :103]


LAYOUTS = [
    [(3, 1), (5, 1), (2, 2), (3, 1), (1, 1)],
    pytest.param([(4, 1), (1, 2), (3, 2), (6, 1), (2, 1)], marks=pytest.mark.soak),
]


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("layouts", LAYOUTS)
def test_every_weight_slot_row_and_example_carries_over_to_another_layout(
    project, bucket, tmp_path, uninterrupted, layouts
):
    run, before = (
        project(store=(bucket.url, bucket.options), params={"table": True}, checkpoint={"keep": {"last": 9}}),
        None,
    )
    for (workers, devices), steps in zip(layouts, (3, 5, 8, 11, 13), strict=True):
        export = [f"params.export={tmp_path}/model"] if steps == 11 else []
        log = run.run(f"steps={steps}", f"workers.count={workers}", f"workers.cpu_devices={devices}", *export)
        starts, ends = run.last("start"), run.last("end")
        if before:
            assert f"going from {len(before)} worker{'s' * (len(before) > 1)} to {workers}" in log
            assert {(note["shared"], note["total"]) for note in starts} == {(before[0]["shared"], before[0]["total"])}
            np.testing.assert_array_equal(table(starts), table(before))
            assert (table(ends) != table(starts)).any()
        assert len({note["shared"] for note in ends}) == 1
        assert len({tuple(note["seed"]) for note in ends}) == workers
        assert {note["mean"] for note in run.last("evaluated")} == {500}
        if export:
            loaded = tf.saved_model.load(tmp_path / "model")
            np.testing.assert_array_equal(loaded.embed(tf.range(103, dtype=tf.int64)), table(ends)[0])
        before = ends
        if steps == 3:
            assert_stock_tensorflow_reads(run, bucket, tmp_path, table(ends))
    assert run.examples() == uninterrupted.examples()[:13]


def assert_stock_tensorflow_reads(run, bucket, tmp_path, rows):
    bucket.fs.get(bucket.name, str(tmp_path / "copy"), recursive=True)
    prefix = tf.train.latest_checkpoint(tmp_path / "copy")
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    )
    wide, whole, optimizer = keras.Variable(np.ones((500, 100), np.float32)), tf.Module(), keras.optimizers.Adam()
    whole.table = keras.Variable(np.ones((103, 4), np.float32), name="table")
    weights = [*model.trainable_variables, wide, whole.table]
    optimizer.build(weights)
    root = tf.train.Checkpoint(model=model, wide=wide, optimizer=optimizer, rows=whole, state=shardpoint.State())
    root.restore(prefix).assert_consumed()
    assert digest(v for v in weights + optimizer.variables if "table" not in v.path) == run.last("end")[0]["shared"]
    np.testing.assert_array_equal([whole.table, *optimizer.variables[-2:]], rows)
    state = sum(np.asarray(variable).nbytes for variable in [*model.variables, wide, whole.table, *optimizer.variables])
    assert sum(path.stat().st_size for path in (tmp_path / "copy").glob("step-*/*.data-*")) < 1.05 * state


@pytest.mark.soak
def test_an_update_is_the_same_on_one_worker_and_on_three(project):
    run, results = project("one_update", steps=4), []
    for workers in (1, 3):
        run.url = f"{run.out}/run-{workers}"
        run.run(f"workers.count={workers}", f"checkpoint.url={run.url}")
        results.append((run.ending(), run.checkpoints()[-1].metrics["loss"]))
    ((alone,), loss), (three, loss_of_three) = results
    assert loss_of_three == pytest.approx(loss, rel=1e-5)
    assert len({json.dumps(note["weights"]) for note in three}) == 1
    assert [note["scale"] for note in (alone, *three)] == [2] * 4
    for key in ("weights", "table"):
        np.testing.assert_allclose(three[2][key], alone[key], atol=1e-5)
    assert (np.array(alone["weights"]) != 1).all()


@pytest.mark.soak
def test_a_stream_is_exact_on_its_layout_and_refused_on_another(project):
    run = project("streaming", recovery={"snapshot_every": "never"}, checkpoint={"every": "1h"})
    run.order({3: ["save", 1], 9: ["pause", 1], 10: ["die", 1], 14: ["stop", 1]})  # each from one worker alone
    with run.running():
        run.says("Saved step")
        run.release(9)
        run.exits()
    assert [info.step for info in run.checkpoints()] in ([4, 15], [5, 15], [4, 16], [5, 16])
    for rank in range(2):
        tf.random.set_seed(0)  # as in a run
        expected = list(tf.data.Dataset.range(1000).shard(2, rank).shuffle(20, seed=1).as_numpy_iterator())
        tf.random.set_seed(None)
        notes = [note for note in run.notes("step") if note["rank"] == rank]
        assert [(note["item"], note["big"], note["count"]) for note in notes] == [
            (expected[n["step"]], rank, n["step"] + 1) for n in notes
        ]
    assert len({note["pid"] for note in run.notes("step")}) == 4
    log = run.run("workers.count=1", "steps=40", code=1)
    assert "stream is each worker's own" in log
    assert "big is each worker's own" in log
    log = run.run("workers.count=1", "steps=40", "seed=3", "recovery.afresh_on_resize=[stream, big]")
    assert "The seed was 0 and is now 3" in log
    assert (run.notes("step")[-1]["big"], run.notes("step")[-1]["count"]) == (-1, 40)


@pytest.mark.soak
@pytest.mark.parametrize("place", ["container", "gcs_bucket"], indirect=True)
def test_a_run_in_another_cloud_is_killed_and_resumes_bit_for_bit(project, place, uninterrupted):
    run = project(store=(f"{place[0]}/run", place[1]), recovery={"keep_snapshots": 0})
    run.order({14: ["pause", 0]})
    with run.running():
        run.says("Saved step 10")
        run.reaches(14)
    assert "Resumed at step 10 from " + place[0] in run.run()
    assert run.ending() == uninterrupted.ending()
