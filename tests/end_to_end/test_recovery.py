"""A run looks after itself."""

import contextlib
import os
import random
import re
import signal
import time
import urllib.request

import psutil
import pytest

from shardpoint_workers.snapshots.buffers import GENERATIONS
from tests.support import cli
from tests.support.runs import Project, descendants, end_all, is_alive, snapshots_held, titled
from tests.support.servers import wait_until
from tests.support.tensorflow import tf


def full_keepers(coordinator):
    """Those that have all snapshots of two workers open."""
    return {
        keeper for keeper, count in snapshots_held(descendants(coordinator.pid)).items() if count >= 2 * GENERATIONS
    }


@pytest.mark.timeout(600)
def test_deaths_a_frozen_worker_and_a_signal_cost_a_step_or_two(tmp_path, uninterrupted):
    run = Project(tmp_path, recovery={"snapshot_every": 1, "standby": True}, checkpoint={"every": "1h"})
    run.order(
        {4: ["die", 1], 8: ["pause", 0], 13: ["freeze", 1], 18: ["die", 0], 23: ["pause", 1], "seconds a step": 0.1}
    )
    with run.running() as process:
        run.reaches(8)
        killed = titled(descendants(process.pid), "Keeper")
        end_all(killed)
        run.until(lambda: full_keepers(process) - set(killed), "a new keeper to be handed the snapshots")
        run.release(8)
        run.reaches(23)
        frozen = next(note["pid"] for note in run.notes("order") if note["action"] == "freeze")
        assert not psutil.pid_exists(frozen) or not is_alive(psutil.Process(frozen))
        run.signal_group(signal.SIGTERM)
        run.says("Saving before leaving")
        run.release(23)
        log = run.exits(75)
    assert all(re.search(f"worker {cause}", log) for cause in ("1 on .* died", "0 on .* died", "1 on .* has not answ"))
    assert log.count("from memory") == 3
    resumed = [note["step"] for note in run.notes("start") if note["rank"] == 0]
    assert all(0 <= failed - again <= 2 for failed, again in zip((0, 4, 13, 18), resumed, strict=True))
    done = max(note["step"] for note in run.notes("step")) + 1
    assert [info.step for info in run.checkpoints()] == [done]

    assert f"Resumed at step {done} " in run.run("recovery.standby=false")
    assert run.ending() == uninterrupted.ending()
    report = cli.as_json("report", run.url)
    assert (report["steps"], report["attempts"], report["failures"]) == (30, 5, 3)
    assert report["metrics"]["number"] == [[step, step] for step in range(1, 31)]
    files = sorted(tf.io.gfile.glob(f"{run.url}/events/*tfevents*"))
    events = [tf.compat.v1.Event.FromString(record) for record in tf.data.TFRecordDataset(files).as_numpy_iterator()]
    assert {(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "number"} == {
        (n, n) for n in range(1, 31)
    }
    assert sum(event.HasField("session_log") for event in events) == 5


@pytest.mark.soak
def test_a_step_that_hangs_is_replaced_but_a_long_first_one_is_not(project, cluster):
    run = project(steps=8, workers={"count": 1}, recovery={"hang_timeout": "8s"})
    run.order({0: ["pause", 0], 5: ["pause", 0]})
    with run.running():
        run.reaches(0)
        time.sleep(10)
        metrics = urllib.request.Request(
            cluster.metrics, headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        )
        run.until(lambda: b"ray_shardpoint_restore_seconds{" in urllib.request.urlopen(metrics).read(), "metrics")
        run.release(0)
        log = run.exits()
    assert log.count("Recovering") == 1
    assert "step 6 has taken longer than recovery.hang_timeout (0:00:08) for worker 0 on" in log


@pytest.mark.soak
def test_kills_at_random_moments_end_bit_equal_and_leave_nothing(tmp_path):
    """Steps are slow while the kills last, so that there are enough to go round."""
    steps, kills = 250, 50
    settings = {
        "steps": steps,
        "checkpoint": {"every": 3},
        "recovery": {"snapshot_every": 1, "standby": True, "max_restarts": 99},
    }
    run, rng, seen = Project(tmp_path / "killed", **settings), random.Random(kills), set()
    run.order({steps - 1: ["pause", 0], "seconds a step": 0.1})
    from_memory = 0
    shared_memory = set(os.listdir("/dev/shm"))
    victims = [
        rng.choice(["worker 0", "worker 1", "any worker or standby", "all workers", "keeper", "coordinator"])
        for _ in range(kills)
    ]
    victims.append("worker 1")  # the first to be killed, with no keeper harmed
    print(f"\nkilling {', '.join(f'{victim}: {victims.count(victim)}' for victim in sorted(set(victims)))}")
    while victims:
        with run.running() as process:
            keepers_are_whole = True
            while victims and process.poll() is None:
                if len(victims) > kills:
                    run.until(lambda: any(note["step"] > 3 for note in run.notes("step")), "a snapshot")
                elif rng.random() < 0.7:  # else it falls into a start or a recovery
                    mark = time.time()
                    run.until(
                        lambda mark=mark: (
                            (run.out / f"done-{steps - 1}").exists()
                            or any(n["time"] > mark for n in run.notes("step")[-1:])
                        ),
                        "a step",
                    )
                    time.sleep(rng.uniform(0, 1))
                else:
                    time.sleep(rng.uniform(0, 8))
                assert process.poll() is None, run.log
                ours = descendants(process.pid)
                seen.update(ours)
                pids = {note["pid"]: f"worker {note['rank']}" for note in run.notes("start")}
                workers = [one for one in titled(ours, "Worker") if one.pid in pids]
                some = lambda processes: rng.sample(processes, min(len(processes), 1))  # noqa: E731
                choices = {
                    "any worker or standby": some(titled(ours, "Worker")),
                    "all workers": workers,
                    "keeper": some(titled(ours, "Keeper")),
                    "coordinator": ours[:1],
                }
                chosen = choices.get(victims[-1], [worker for worker in workers if pids[worker.pid] == victims[-1]])
                end_all(chosen)
                victim = victims.pop() if chosen else None
                keepers_are_whole &= victim != "keeper"
                if victim == "coordinator":
                    process.wait()
                elif victim and len(victims) == kills:
                    run.says("from memory")
            if process.poll() is None:
                seen.update(descendants(process.pid))
                run.release(steps - 1)
                run.exits()
        # Only a command's first start reads the store, unless a keeper was killed or no snapshot had been taken.
        sources = re.findall(r"Resumed at step \d+ from (\S+),", run.log)
        from_memory += sources.count("memory")
        if keepers_are_whole and "memory" in sources:
            assert set(sources[sources.index("memory") :]) == {"memory"}, run.log
    assert from_memory >= kills // 5
    if process.returncode:
        run.release(steps - 1)
        run.run()
    wait_until(lambda: not any(map(is_alive, seen)), "every process to end")
    assert set(os.listdir("/dev/shm")) <= shared_memory  # a file without a name goes with its last process
    reference = Project(tmp_path / "reference", **settings)
    reference.run()
    assert run.ending() == reference.ending()
    assert run.examples() == reference.examples()


@pytest.mark.soak
@pytest.mark.parametrize(("pause", "peer_timeout", "restarts"), [(8, "10s", 0), (25, "30s", 0), (8, "2s", 1)])
def test_peer_timeout_says_how_long_a_worker_may_pause(project, pause, peer_timeout, restarts):
    run = project("counting", steps=8, recovery={"peer_timeout": peer_timeout})
    run.order({4: ["freeze", 1]})
    with run.running():
        run.reaches(4)
        time.sleep(pause)
        with contextlib.suppress(ProcessLookupError):
            os.kill(run.notes("order")[0]["pid"], signal.SIGCONT)
        assert run.exits().count("Recovering") == restarts
