"""Ray Data on real workers."""

import json
import random
from collections import Counter

import pytest

from tests.programs import inputs
from tests.support.runs import Project

COUNT, BATCH = inputs.COUNT, inputs.BATCH


def with_files(run):
    from tests.programs import ray_rows

    ray_rows.write_files(run.out)
    return run


def test_each_row_comes_once_an_epoch_through_a_kill_and_a_resize_on_a_private_cluster(tmp_path):
    params, recovery = {"name": "shuffled", "augments": True}, {"snapshot_every": 1}
    run = Project(tmp_path, "ray_rows:looping", steps=9, params=params, recovery=recovery)
    log = run.run()
    made = Counter(n for path in run.out.glob("made-*") for n in json.loads(path.read_text()))
    assert made == dict.fromkeys(range(COUNT), 2), "it is executed once for each pass, and not for each worker"
    assert "Warning" not in log
    assert "WARNING" not in log
    run.order({12: ["die", 0]})
    assert "Recovering" in run.run("steps=20", "workers.count=1")
    inputs.assert_each_once_an_epoch(run.examples(), is_shuffled=True)


@pytest.mark.soak
@pytest.mark.parametrize("name", ["files", "items", "split", "images", "sorted groups"])
def test_any_dataset_gives_each_row_once_an_epoch_through_kills_and_resizes(project, name):
    chance = random.Random(name)
    run = with_files(project("ray_rows:looping", params={"name": name}, recovery={"snapshot_every": 1}))
    run.order({step: ["die", chance.randrange(2)] for step in chance.sample(range(1, 20), 2)})
    for steps, workers in ((chance.randrange(3, 17), 2), (20, 3)):
        run.run(f"steps={steps}", f"workers.count={workers}")
    inputs.assert_each_once_an_epoch(run.examples(), is_shuffled=True)


@pytest.mark.soak
def test_fit_validates_and_evaluates_on_each_row_once_through_a_kill(project):
    run = with_files(project("ray_rows:fitting", steps=None, recovery={"snapshot_every": 1}))
    run.order({11: ["die", 1]})
    assert "Recovering" in run.run()
    assert [note["means"] for note in run.notes("ended")] == [pytest.approx([(COUNT - 1) / 2] * 5)] * 2


@pytest.mark.soak
def test_an_order_that_cannot_be_replayed_is_refused_with_the_cure(project):
    run = project("ray_rows:looping", steps=3, workers={"count": 1}, params={"name": "groups"})
    assert "because of its groupby" in run.run(code=2)
    run.run("params.name=scrambled")
    assert "does not give the 21 rows" in run.run("params.name=scrambled", "steps=5", code=1)
    assert "begins again" in run.run("params.name=scrambled", "steps=5", "recovery.afresh_on_resize=[input]")
