"""Several real Ray nodes on this machine, which come and go."""

import os
import re
import subprocess

import pytest

import shardpoint
from tests.support.proxy import Proxy
from tests.support.runs import BIN, Project, descendants, snapshots_held


def drain(nodes, node):
    reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test", "--deadline-remaining-seconds=600"]
    command = [BIN / "ray", "drain-node", f"--address={nodes.address}", f"--node-id={node.node_id}", *reason]
    subprocess.run(command, check=True)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_run_shrinks_grows_leaves_a_draining_node_and_waits_below_its_least(tmp_path, nodes, uninterrupted):
    added = [nodes.add_node(num_cpus=1) for _ in range(3)]
    recovery = {"snapshot_every": 1, "standby": True}
    run = Project(
        tmp_path,
        address=nodes.address,
        steps=100_000,
        workers={"count": {"min": 2, "max": 3}},
        recovery=recovery,
        checkpoint={"every": "1h"},
    )
    run.order({5: ["pause", 0], "seconds a step": 0.5})

    def trains_on(workers, text, times=1):
        run.says(text, times)
        since = len(run.notes("step"))
        run.until(lambda: any(note["workers"] == workers for note in run.notes("step")[since:]), f"a step on {workers}")

    with run.running():
        run.reaches(5)
        nodes.remove_node(added.pop(), allow_graceful=False)
        run.release(5)
        trains_on(2, "from memory, going from 3 workers to 2")
        added.append(nodes.add_node(num_cpus=1))
        trains_on(3, "going from 2 workers to 3")
        drain(nodes, added[0])
        run.says("a node is draining")
        trains_on(2, "going from 3 workers to 2", times=2)
        nodes.remove_node(added[1], allow_graceful=False)
        run.says("waiting for workers: the run needs 2 with 1 CPU each")
        run.signal_group()
        run.exits(75)
    seen, expected = run.examples()[:-1], uninterrupted.examples()
    assert len(seen) > 7
    assert seen[:30] == expected[: len(seen)]
    assert [note["total"] for note in run.notes("start")] == [20 * note["step"] for note in run.notes("start")]


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_a_run_grows_and_moves_from_its_snapshot_while_the_store_is_away(tmp_path, nodes, bucket):
    first = nodes.add_node(num_cpus=1)
    with Proxy(bucket) as proxy:
        store, workers = (bucket.url, {**proxy.options, "request_timeout": 1}), {"count": {"min": 1, "max": 2}}
        run = Project(
            tmp_path, "counting", nodes.address, store, steps=10**6, workers=workers, checkpoint={"every": "1h"}
        )
        run.order({"seconds a step": 0.05})
        with run.running():
            run.says("step 1/")
            proxy.choose = lambda request: "500"
            nodes.add_node(num_cpus=1)
            run.says("from memory, going from 1 worker to 2")
            run.until(lambda: run.notes("step")[-1]["workers"] == 2, "a step on both")
            drain(nodes, first)
            run.says("from memory, going from 2 workers to 1")
            run.until(lambda: run.notes("step")[-1]["workers"] == 1, "a step on the other")
            assert shardpoint.checkpoints(bucket.url, storage_options=bucket.options) == []
            proxy.choose = lambda request: None
            run.says("Saves work again")
            run.signal_group()
            log = run.exits(75)
        saved = run.checkpoints()[-1]
    steps = [note["step"] for note in run.notes("step") if note["rank"] == 0]
    assert steps == list(range(saved.step))  # none was lost, and none done again
    assert "Recovering" not in log


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_restarts_back_off_and_leave_a_node_that_keeps_failing(tmp_path, nodes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DIES_ON_THIS_NODE", "1")
        nodes.add_node(num_cpus=1)
    run = Project(tmp_path, "counting", nodes.address, steps=8, workers={"count": 1}, recovery={"snapshot_every": 1})
    run.order({4: ["pause", 0], 5: ["die", 0], "seconds a step": 0.2})
    with run.running():
        run.reaches(4)
        nodes.add_node(num_cpus=1)
        run.release(4)
        log = run.exits()
    assert "that is 2 failures with no progress, so the next start waits 1 s" in log
    assert re.search(r"workers keep failing on .*\n(.*\n)*Resumed at step 5 from memory", log), log


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_sharded_rows_outlast_a_draining_node_that_goes_before_its_successor_comes(tmp_path, nodes):
    added = [nodes.add_node(num_cpus=1) for _ in range(2)]
    run = Project(tmp_path, address=nodes.address, steps=10**6, params={"table": True}, checkpoint={"every": "1h"})
    run.order({"seconds a step": 0.1})
    with run.running():
        run.says("step 1/")
        drain(nodes, added[0])
        run.says("Saved step")
        # If the keepers' own copies were whole in time, the draining one is let go. If not, its part is copied again.
        run.until(lambda: sorted(snapshots_held(descendants(os.getpid())).values()) in ([2], [2, 3]), "the copy")
        nodes.remove_node(added[0], allow_graceful=False)
        nodes.add_node(num_cpus=1)
        run.says("Resumed at step")
        done = len(run.notes("step"))
        run.until(lambda: len(run.notes("step")) > done + 2, "another step")
        run.signal_group()
        log = run.exits(75)
    assert "from memory, on 2 workers" in log
    assert "going back" not in log


@pytest.mark.soak
def test_a_run_saves_and_leaves_when_its_coordinators_node_drains(tmp_path, nodes):
    nodes.add_node(num_cpus=1)
    settings = {"steps": 100_000, "workers": {"count": 1}, "checkpoint": {"every": "1h"}}
    run = Project(tmp_path, "counting", nodes.address, **settings)
    run.order({"seconds a step": 0.05})
    with run.running():
        run.until(lambda: run.notes("step"), "a step")
        drain(nodes, nodes.head_node)
        assert "the node that this command runs on is draining" in run.exits(75)
    assert run.checkpoints()[-1].step == max(note["step"] for note in run.notes("step")) + 1
