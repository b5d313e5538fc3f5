"""A coordinator that is killed on a shared cluster."""

import shutil

import pytest

from tests.support import cli
from tests.support.runs import descendants, is_alive, snapshots_held, titled
from tests.support.servers import wait_until


@pytest.fixture
def orphans(cluster):
    """Lists the keepers, without those that the killed commands of earlier tests have left."""
    earlier = set(descendants(cluster.pid))
    return lambda: list(filter(is_alive, titled(set(descendants(cluster.pid)) - earlier, "Keeper")))


def killed_at(step, run, *overrides, saved=None):
    run.order({step: ["pause", 0]})
    with run.running(*overrides) as process:
        run.reaches(step)
        run.until(lambda: cli.as_json("status", run.config)["step"] == step, "the step to be known")
        run.until(lambda: cli.as_json("status", run.config)["saved_step"] == saved, "the last save")
        process.kill()


@pytest.mark.soak
def test_the_same_command_goes_on_from_memory_and_nothing_stays(project, orphans, bucket, uninterrupted):
    """The workers take all CPUs of the cluster, so an orphan that held one would keep them from starting."""
    run = project(
        store=(f"{bucket.url}/run", bucket.options), recovery={"snapshot_every": 1}, workers={"count": 2, "cpus": 3}
    )
    killed_at(17, run, saved=10)
    assert "Resumed at step 17 from memory" in run.run()
    assert (run.ending(), run.examples()) == (uninterrupted.ending(), uninterrupted.examples())
    assert [info.step for info in run.checkpoints()] == [17, 20, 30]
    wait_until(lambda: not orphans(), "the orphans to end")


@pytest.mark.soak
def test_a_rollback_comes_before_a_snapshot_and_orphans_end_in_time(project, orphans):
    run = project("counting", workers={"count": 1}, recovery={"snapshot_every": 1})
    killed_at(15, run, saved=10)
    (first,) = orphans()
    cli.shardpoint("rollback", f"{run.url}@10")
    killed_at(13, run, "recovery.keep_snapshots=2s", saved=10)
    assert f"Resumed at step 10 from {run.url}" in run.log and not is_alive(first)
    assert "the run has changed since its last coordinator died" in run.log
    wait_until(lambda: not orphans(), "the orphans to end")


@pytest.mark.soak
def test_a_refused_start_a_second_death_a_lost_keeper_and_another_run_in_its_place(project, orphans):
    run = project(recovery={"snapshot_every": 1}, checkpoint={"every": "1h"})
    killed_at(7, run)
    wait_until(lambda: cli.as_json("status", run.url)["state"] == "lost", "lost")
    assert "there is no live run" in cli.shardpoint("stop", run.url, code=1).stderr
    assert "give checkpoint.url a new place" in run.run("params.width=9", code=1)
    run.order({9: ["pause", 0], 12: ["pause", 0]})
    with run.running("workers.count=1") as process:
        run.reaches(9)
        assert "Resumed at step 7 from memory, going from 2 workers to 1" in run.log
        (own,) = run.until(lambda: len(found := orphans()) == 1 and found, "the dead coordinator's orphan to end")
        own.kill()
        run.until(
            lambda: any(count == 2 for one, count in snapshots_held(orphans()).items() if one != own),
            "a new keeper",
        )
        run.release(9)
        run.until(lambda: cli.as_json("status", run.url)["step"] == 12, "step 12")
        process.kill()
    killed_at(14, run, saved=12)
    assert "Resumed at step 12 from memory, going from 1 worker to 2" in run.log
    shutil.rmtree(run.url)
    assert "Starting a new run" in run.run("steps=3")
    wait_until(lambda: not orphans(), "the orphans to end")
