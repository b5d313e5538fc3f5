"""What cannot be recovered from ends the run at once, with its cause, and changes nothing."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.arrays import flip
from tests.support.runs import Project


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.soak
def test_workers_that_fell_back_from_a_damaged_checkpoint_keep_nothing_of_it(project):
    run = project("growing", steps=2, workers={"count": 1}, checkpoint={"every": 1})
    run.run()
    flip(max(Path(run.url).glob("step-000000002-*/*.data-*"), key=lambda path: path.stat().st_size))
    assert "Resumed at step 1" in run.run("steps=3")
    assert run.last("start")[0]["slot"] == 0


def test_an_error_in_the_function_is_shown_once_with_its_rank(project):
    run = project()
    run.order({2: ["raise", 1]})
    run.environment["MY_TOKEN"] = "t0ken-in-a-message"
    log = run.run("job.env_vars.MY_TOKEN=${MY_TOKEN}", code=1)
    assert log.count("Traceback") == log.count("raised ValueError: a bug, beside ***\n  in obey at") == 1
    assert re.search(r"error: worker 1 on \S+ \(.*\): the training function raised", log)
    assert len(run.notes("start")) == 2


def test_another_model_changes_nothing(project, uninterrupted):
    run = project(steps=40, workers={"count": 1}, params={"width": 9})
    shutil.copytree(uninterrupted.url, run.url)
    before = files(run.url)
    assert (
        "is float32[4, 9], but the stored model/layers/0/_kernel (sequential/dense/kernel) is float32[4, 8]"
        in run.run(code=1)
    )
    assert "give checkpoint.url a new place" in run.log
    assert files(run.url) == before


def test_damage_that_one_worker_finds_sends_all_back_and_differing_replicas_fail_the_save(project, uninterrupted):
    run = project(steps=40, params={"diverge": True})
    shutil.copytree(uninterrupted.url, run.url)
    flip(next(Path(run.url).glob("step-000000030*/state.data-00001*")))
    log = run.run(code=1)
    assert "the checkpoint of step 30 is unusable" in log
    assert "params.diverge has changed" in log
    assert [note["step"] for note in run.notes("start")] == [20, 20]
    assert "step 30 was not saved: the replicas of wide" in log
    assert "worker 0 | worker 1" in log and "That is worker 0 on" in log
    assert [info.step for info in run.checkpoints()] == [10, 20]


def test_more_gpus_than_exist(tmp_path):
    log = Project(tmp_path, workers={"count": 2, "gpus": 64}).run(code=1)
    assert "needs 2 with 1 CPU and 64 GPU each. The cluster has" in log


@pytest.mark.soak
def test_damage_in_one_workers_own_rows_leaves_no_other_waiting(project, bucket):
    run = project(store=(bucket.url, bucket.options), params={"table": True}, steps=20)
    run.run()
    path = bucket.fs.glob(f"{bucket.name}/step-000000020*/state.data-00001*")[0]
    bucket.fs.pipe_file(path, bucket.fs.cat_file(path)[:-1] + b"?")
    assert "Resumed at step 10" in run.run("steps=21")
