"""However a run ends or is disturbed, it keeps what it has trained, and its exit code tells the truth."""

import re

import pytest

from tests.support import cli
from tests.support.proxy import Proxy
from tests.support.runs import counted_head

EVERY_STEP = {"recovery": {"snapshot_every": 1}, "checkpoint": {"every": "10m"}}
ALONE = {"workers": {"count": 1}}


def test_an_exception_saves_the_last_step_with_its_metrics(project, bucket):
    run = project("counting", steps=100, store=(bucket.url, bucket.options), **EVERY_STEP)
    run.order({50: ["raise", 1]})
    assert run.run(code=1).count("Traceback") == 1
    assert [(info.step, info.metrics) for info in run.checkpoints()] == [(counted_head(run), {"number": 50})]
    assert counted_head(run) == 50


@pytest.mark.parametrize("ending", ["time-out", "signal"])
def test_a_worker_whose_writes_block_is_named_and_its_keeper_saves(project, ending):
    run = project("counting", steps=10**6, recovery={"snapshot_every": 1, "outage_timeout": "5s"})
    run.order({15: ["block writes", 1], "seconds a step": 0.02})
    with run.running():
        if ending == "signal":
            run.until(lambda: any(note["step"] > 21 for note in run.notes("step")), "a step after the save")
            run.signal_group()
        log = run.exits(1 if ending == "time-out" else 75)
    assert re.search(r"warning: worker 1 on .* has not written its files of step 20", log), log
    assert ("longer than recovery.outage_timeout" in log) == (ending == "time-out")
    done = max(note["step"] for note in run.notes("step")) + 1
    assert 0 <= done - counted_head(run) <= (2 if ending == "time-out" else 0)
    assert done > 30 or ending == "signal"  # training went on past the next save


def test_a_bare_except_does_not_turn_a_signal_into_a_finish(project):
    run = project("counting", steps=100_000, params={"swallows": True}, **ALONE)
    run.order({7: ["pause", 0], "seconds a step": 0.05})
    with run.running():
        run.reaches(7)
        run.signal_group()
        run.says("Saving before leaving")
        run.release(7)
        run.exits(75)
    saved = counted_head(run)
    assert saved == run.notes("step")[-1]["step"] + 1
    assert (len(run.notes("swallowed")), run.notes("end")) == (1, [])  # the code after the loop has not run
    run.order({saved + 2: ["stop", 0]})
    assert f"Resumed at step {saved} " in run.run()
    assert counted_head(run) == saved + 3


def test_a_recovery_does_not_hide_replicas_that_differ(project):
    run = project("counting", **{**EVERY_STEP, "checkpoint": {"every": 1000}})
    run.order({2: ["diverge", 1], 8: ["die", 0]})
    log = run.run(code=1)
    assert re.search(r"error: step \d was not saved: the replicas of module/weights differ: worker 0 \| worker 1", log)
    assert run.checkpoints() == []


def test_a_file_that_one_node_misses_is_not_marked_as_damaged(project):
    run = project("counting", steps=20)
    run.run()
    log = run.run("steps=21", "params.stale_rank=1", code=1)
    assert re.search(r"worker 1 on node 1 finds that .*step-000000020.* is missing, but the coordinator reads", log)
    assert [(item["step"], item["state"]) for item in cli.as_json("list", run.url, "--all")] == [
        (10, "kept"),
        (20, "head"),
    ]


def test_a_first_step_and_a_restore_that_hang_are_replaced(project):
    limits = {"workers": {"count": 1, "start_timeout": "4s"}, "recovery": {"hang_timeout": "3s"}}
    run = project("counting", steps=4, params={"hangs_in_restore": True}, **limits)
    run.order({0: ["pause", 0], 2: ["die", 0], "seconds a step": 0.3})
    log = run.run()
    assert "the first step has not ended within 0:00:04" in log
    assert "the restore has not ended within 0:00:04" in log
    assert counted_head(run) == 4


def test_a_worker_that_always_dies_at_one_step_ends_the_run(project):
    run = project("counting", workers={"count": 1}, recovery={"max_restarts": 1})
    run.order({2: ["always die", 0], "seconds a step": 0.3})
    assert "giving up after step 2, after 1 restarts with no progress: worker 0 on" in run.run(code=1)


def test_training_goes_on_through_an_outage_and_ends_only_once_saved(project, bucket):
    with Proxy(bucket) as proxy:
        store = (bucket.url, {**proxy.options, "request_timeout": 1})
        run = project("counting", store=store, workers={"count": 1}, checkpoint={"every": 3})
        run.order({4: ["pause", 0], 29: ["pause", 0]})
        with run.running():
            run.says("Saved step 3 ")
            proxy.choose = lambda request: "500"
            run.release(4)
            run.reaches(29)
            run.release(29)
            run.says("step 30/30")
            failures = proxy.seen["500"]
            run.until(lambda: proxy.seen["500"] > failures + 10, "more tries")
            proxy.choose = lambda request: None
            log = run.exits()
        assert (log.count("a save failed"), log.count("Saves work again")) == (1, 1)
        assert [info.step for info in run.checkpoints()] == [3, 30]
        proxy.choose = lambda request: "deny" if request.command == "PUT" and "step-" in request.path else None
        assert "longer than recovery.outage_timeout" in run.run("steps=31", "recovery.outage_timeout=2s", code=1)


def test_a_param_that_the_function_does_not_take(project):
    log = project("counting", workers={"count": 1}, params={"prnts": 3}).run(code=2)
    assert "run.yaml:9: params.prnts: the training function does not take it. Did you mean prints?" in log
