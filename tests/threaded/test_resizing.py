"""Nodes come, go and drain, and no step or example is lost."""

import pytest

import shardpoint
from tests.programs.endings import summing
from tests.support.alone import train
from tests.support.proxy import Proxy

IN_MEMORY = {"steps": 10**6, "checkpoint": {"every": "1h"}, "recovery": {"snapshot_every": 1}}


def trains_on(run, workers, text, times=1):
    run.says(text, times)
    since = len(run.notes("step"))
    run.until(lambda: sum(note["workers"] == workers for note in run.notes("step")[since:]) > 3 * workers, "steps")


def assert_as_one_worker(run, tmp_path):
    """Compares the newest checkpoint with that of a run that nothing disturbed."""
    (tmp_path / "orders.json").write_text("{}")
    train(lambda alone: summing(alone, tmp_path), tmp_path / "alone", run.checkpoints()[-1].step)
    found, expected = (
        {key: value[...].tolist() for key, value in shardpoint.open_checkpoint(url, storage_options=options).items()}
        for url, options in ((run.url, run.options), (tmp_path / "alone", None))
    )
    assert found == expected


def test_a_run_shrinks_grows_leaves_a_draining_node_and_waits_below_its_least(project, tmp_path):
    run = project("summing", workers={"count": {"min": 2, "max": 3}}, **IN_MEMORY)
    run.order({"seconds a step": 0.02})
    with run.running():
        trains_on(run, 3, "Starting a new run")
        run.nodes.remove(2)
        trains_on(run, 2, "from memory, going from 3 workers to 2")
        run.nodes.add()
        trains_on(run, 3, "from memory, going from 2 workers to 3")
        run.nodes.drain(0)
        trains_on(run, 2, "from memory, going from 3 workers to 2", times=2)
        run.nodes.remove(1)
        run.says("waiting for workers")
        run.says("Saved step")
        run.signal_group()
        log = run.exits(75)
    assert (log.count("Recovering"), log.count("Regrouping")) == (2, 2)
    assert_as_one_worker(run, tmp_path)


def test_a_run_grows_and_moves_from_its_snapshot_while_the_store_is_away(project, tmp_path, bucket):
    with Proxy(bucket) as proxy:
        store = bucket.url, {**proxy.options, "request_timeout": 1}
        run = project("summing", nodes=1, store=store, workers={"count": {"min": 1, "max": 2}}, **IN_MEMORY)
        run.order({"seconds a step": 0.02})
        with run.running():
            run.says("step 1/")
            proxy.choose = lambda request: "500"
            run.nodes.add()
            trains_on(run, 2, "from memory, going from 1 worker to 2")
            run.nodes.drain(0)
            trains_on(run, 1, "from memory, going from 2 workers to 1")
            assert shardpoint.checkpoints(bucket.url, storage_options=bucket.options) == []
            proxy.choose = lambda request: None
            run.says("Saved step")
            run.signal_group()
            log = run.exits(75)
        steps = [note["step"] for note in run.notes("step") if note["rank"] == 0]
        assert (steps, "Recovering" in log) == (list(range(run.checkpoints()[-1].step)), False)
        assert_as_one_worker(run, tmp_path)


@pytest.mark.parametrize("snapshot_every", [1, "never"])
def test_sharded_rows_outlast_a_draining_node_that_goes_before_its_successor_comes(project, tmp_path, snapshot_every):
    run = project("summing", **{**IN_MEMORY, "recovery": {"snapshot_every": snapshot_every}})
    run.order({"seconds a step": 0.02})
    with run.running():
        run.says("step 1/")
        run.nodes.drain(0)
        run.says("Saved step")
        run.says("waiting for workers")
        run.nodes.remove(0)
        run.nodes.add()
        trains_on(run, 2, "from memory, on 2" if snapshot_every == 1 else "Resumed at step")
        run.signal_group()
        assert "going back" not in run.exits(75)
    assert_as_one_worker(run, tmp_path)


def test_restarts_back_off_and_leave_a_node_that_keeps_failing(project, tmp_path):
    run = project("summing", nodes=2, workers={"count": 1}, **{**IN_MEMORY, "steps": 8})
    run.order({5: ["always die", 0], "seconds a step": 0.05})
    with run.running():
        run.says("workers keep failing on node 0")
        run.order({})
        log = run.exits()
    assert "that is 2 failures with no progress, so the next start waits 1 s" in log
    assert run.nodes.workers[-1].node == "node 1"
    assert_as_one_worker(run, tmp_path)
