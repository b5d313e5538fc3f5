"""Survivors keep their processes, variables and traces, and the run ends as an undisturbed one does."""

import json
import random
import statistics
import time

import numpy as np
import psutil
import pytest

import shardpoint
from tests.support import cli
from tests.support.runs import Project, end_all

EVERY_STEP = {"snapshot_every": 1}


def pids(run, rank):
    return list(dict.fromkeys(note["pid"] for note in run.notes("step") if note["rank"] == rank))


def last_note(run, rank):
    return json.loads((run.out / f"notes-{rank}.jsonl").read_bytes().rsplit(b"\n", 2)[-2])


def standbys(run):
    """Gives what each that has got ready has said. The run writes that down when it saves."""
    lines = (line for path in run.folder.parent.glob("run/events/*.jsonl") for line in path.read_text().splitlines())
    return [line for line in lines if '"standby"' in line]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, cluster):
    def ending(function="fit_in_place", workers=2, **params):
        key = function, workers, *sorted(params.items())
        if key not in known:
            folder = tmp_path_factory.mktemp("undisturbed")
            run = Project(folder, function, cluster.address, steps=20, workers={"count": workers}, params=params)
            run.run()
            known[key] = run.ending()
        return known[key]

    known = {}
    return ending


def test_each_worker_outlasts_the_other_twice_and_nothing_differs(project, undisturbed):
    """The second kill falls into a validation, after the metrics were reset and before the callbacks have run."""
    run = project("fit_in_place", steps=20, recovery=EVERY_STEP)
    run.order({2: ["die", 1], "validation 7": ["die", 1], 12: ["die", 0], 17: ["die", 0]})
    log = run.run()
    assert log.count("on 2 workers, of which 1 kept running") == 4, log
    assert [len(pids(run, rank)) for rank in (0, 1)] == [3, 3]
    first, last = (
        {note["pid"] for note in run.notes("step") if note["rank"] == rank and note["step"] in steps}
        for rank, steps in ((0, range(11)), (1, range(8, 20)))
    )
    assert len(first) == len(last) == 1
    assert run.ending() == undisturbed()
    assert [note["count"] for note in run.notes("traces")] == [3, 3]  # to build, and for a full and a short batch


@pytest.mark.soak
@pytest.mark.parametrize(
    ("function", "workers", "params"),
    [
        ("fit_in_place", 3, {"data": "pipeline"}),
        ("fit_in_place", 2, {"data": "own pipelines"}),
        ("fit_in_place", 2, {"data": "items"}),
        ("fit_in_place", 2, {"data": "ray"}),
        ("fit_in_place", 2, {"sharded": True, "habit": "barrier"}),
        ("loop_in_place", 3, {"habit": "rank"}),
    ],
    ids=str,
)
def test_other_programs_go_on_in_place_through_a_death_and_a_freeze(project, undisturbed, function, workers, params):
    recovery = {**EVERY_STEP, "peer_timeout": "5s"}
    run = project(function, steps=20, workers={"count": workers}, params=params, recovery=recovery)
    run.order({6: ["die", 1], 14: ["freeze", 0], "seconds a step": 0.1})
    assert run.run().count(f"of which {workers - 1} kept running") == 2, run.log
    assert "Restarting" not in run.log
    assert run.ending() == undisturbed(function, workers, **params)


@pytest.mark.soak
def test_a_sharded_fit_rolls_back_from_nan_and_outlasts_a_kill_in_place(tmp_path, cluster):
    def trained(name, orders):
        settings = {"workers": {"count": 2, "cpu_devices": 2}, "recovery": {**EVERY_STEP, "on_nan": "rollback"}}
        run = Project(tmp_path / name, "fit_with_everything", cluster.address, steps=None, **settings)
        run.order(orders)
        run.run()
        return run

    calm, killed = trained("calm", {}), trained("killed", {3: ["die", 1], "seconds a step": 0.1})
    assert "Rolling back" in calm.log and "of which 1 kept running" in killed.log
    assert [len(pids(run, rank)) for run in (calm, killed) for rank in (0, 1)] == [1, 1, 1, 2], killed.log
    assert killed.ending() == calm.ending()
    assert calm.ending()[0]["state"] == {"epochs": [0, 1]}
    survivor, newcomer = (note["draws"] for note in killed.last("draws"))
    assert survivor[-1] == newcomer[-1] and survivor.count(survivor[0]) == 1


@pytest.mark.soak
def test_survivors_go_back_to_a_checkpoint_and_a_pydataset_only_within_its_epoch(project, undisturbed, bucket):
    settings = {"recovery": {"snapshot_every": "never"}, "checkpoint": {"every": 9}}
    store = bucket.url, bucket.options
    run = project("fit_in_place", store=store, steps=20, params={"data": "items"}, **settings)
    run.order({11: ["die", 1], 14: ["die", 1], "seconds a step": 0.2})
    log = run.run()
    assert log.index("kept running") < log.index("as what a PyDataset's hooks have done cannot be undone")
    assert run.ending() == undisturbed(data="items")


@pytest.mark.parametrize(
    ("habit", "where"),
    [
        (None, "the step of run.fit is traced"),
        pytest.param("rank", "the function reads run.rank", marks=pytest.mark.soak),
        pytest.param("log file", "the function writes", marks=pytest.mark.soak),
    ],
)
def test_a_standby_runs_ahead_as_far_as_nobody_can_tell(project, undisturbed, habit, where):
    settings = {"recovery": {**EVERY_STEP, "standby": True}, "checkpoint": {"every": 1}}
    run = project("fit_in_place", steps=20, params={"habit": habit, "epochs": 5}, **settings)
    run.order({5: ["pause", 0], 6: ["die", 0]})
    with run.running():
        run.reaches(5)
        run.until(lambda: len(standbys(run)) == 2, "the standbys")
        assert len(list(run.out.glob("log-*"))) == 2 * (habit == "log file")
        run.release(5)
        assert "of which 1 kept running" in run.exits()
    assert run.ending() == undisturbed()
    assert f"A standby waits where {where}" in cli.shardpoint("report", run.url).stdout
    traces = {note["rank"]: note["times"] for note in run.notes("traces")}
    assert (traces[0][1] < run.notes("order")[-1]["time"]) == (habit is None)


@pytest.mark.soak
def test_survivors_shrink_and_grow_to_what_two_workers_give(tmp_path, nodes, undisturbed):
    added = [nodes.add_node(num_cpus=1) for _ in range(2)]
    settings = {"workers": {"count": {"min": 1, "max": 3}}, "recovery": EVERY_STEP, "params": {"epochs": 1000}}
    run = Project(tmp_path / "elastic", "fit_in_place", nodes.address, steps=4000, **settings)
    run.order({"seconds a step": 0.3})
    with run.running():
        run.says("step 1/")
        for change, text in (
            (lambda: added.append(nodes.add_node(num_cpus=1)), "from 2 workers to 3, of which 2 kept running"),
            (lambda: nodes.remove_node(added[0], allow_graceful=False), "from 3 workers to 2, of which 2 kept running"),
            (lambda: nodes.remove_node(added[1], allow_graceful=False), "from 2 workers to 1, of which 1 kept running"),
            (lambda: nodes.add_node(num_cpus=1), "from 1 worker to 2, of which 1 kept running"),
        ):
            change()
            run.says(text)
            done = len(run.notes("step"))
            run.until(lambda done=done: len(run.notes("step")) > done + 12, "some steps")
        run.signal_group()
        assert "Restarting" not in run.exits(75)
    steps = run.checkpoints()[-1].step
    fixed = Project(tmp_path / "fixed", "fit_in_place", steps=steps, params={"epochs": 1000})
    fixed.run()
    found, expected = (shardpoint.open_checkpoint(one.url) for one in (run, fixed))
    for key in (key for key in expected if key.startswith("model/") and "metric" not in key and "VARIABLE" in key):
        np.testing.assert_allclose(found[key][...], expected[key][...], atol=1e-4, err_msg=key)


@pytest.mark.soak
def test_two_hundred_kills_end_bit_equal_and_the_survivor_does_not_grow(tmp_path):
    """Worker 0 lives through all. A kill comes at a random moment of a step, a validation, a snapshot or a save."""
    kills, rng, sizes = 200, random.Random(0), []
    recovery = {**EVERY_STEP, "max_restarts": 9}
    settings = {"steps": None, "recovery": recovery, "checkpoint": {"every": 50}}
    run = Project(tmp_path / "killed", "fit_in_place", params={"epochs": 10**6, "data": "pipeline"}, **settings)
    run.order({"seconds a step": 0.03})
    with run.running():
        run.says("Epoch 1/")
        survivor = psutil.Process(pids(run, 0)[0])
        for _ in range(kills):
            time.sleep(rng.uniform(0, 0.4))
            sizes.append((survivor.memory_info().rss, survivor.num_threads(), survivor.num_fds()))
            last = last_note(run, 1)
            end_all([psutil.Process(last["pid"])])
            run.until(lambda last=last: last_note(run, 1)["step"] > last["step"] + 2, "the newcomer to get further")
        run.signal_group()
        log = run.exits(75)
    assert (pids(run, 0), log.count("of which 1 kept running")) == ([survivor.pid], kills)
    early, late = ([statistics.median(one) for one in zip(*part, strict=True)] for part in (sizes[10:30], sizes[-20:]))
    print(f"\nbytes, threads and descriptors: {early} after 20 kills, and {late} after 190")
    assert late[0] - early[0] < 170 * 1.5e6 and late[1] <= early[1] + 4 and late[2] <= early[2] + 4
    reference = Project(
        tmp_path / "reference", "fit_in_place", params={"epochs": 10**6, "data": "pipeline"}, **settings
    )
    run.order({})
    steps = f"steps={run.checkpoints()[-1].step + 5}"
    run.run(steps)
    reference.run(steps)
    assert run.ending() == reference.ending()
