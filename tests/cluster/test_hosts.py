"""Runs on separate hosts, which die, go silent and lose sight of each other. `make test-cluster` runs these."""

import copy
import json
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import shardpoint
from shardpoint.stores.store import open_store
from shardpoint_orchestrator.control import heartbeats, requests
from tests.support import cli
from tests.support.hosts import Host
from tests.support.runs import Project

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

EVERY_STEP = {"snapshot_every": 1}


def host_of(run, hosts, rank):
    store = open_store(run.url, run.options)
    names = run.until(lambda: heartbeats.current(store)[0].hosts, "the workers' hosts")
    return hosts[int(names[rank][1])]


@pytest.mark.parametrize("fate", ["kill", "go_silent"])
def test_a_host_that_is_lost_is_replaced_from_memory(project, hosts, uninterrupted, fate):
    hosts.start_head()
    hosts.join(2, 3, 4)
    run = project(recovery=EVERY_STEP)
    run.order({15: ["pause", 0], "seconds a step": 0.1})
    with run.running(wrapper=hosts[1].wrapper):
        run.reaches(15)
        lost = host_of(run, hosts, 1)
        getattr(lost, fate)()
        run.release(15)
        log = run.exits()
    assert re.search(rf"worker 1 on {lost.name} \({lost.address}\) (died|has not answered)", log), log
    assert re.search(r"Resumed at step 1[345] from memory", log), log
    assert run.ending() == uninterrupted()


def test_workers_that_cannot_reach_each_other_are_named_with_address_and_port(project, hosts, uninterrupted):
    hosts.start_head()
    hosts.join(2, 3)
    run = project(recovery=EVERY_STEP)
    run.order({15: ["pause", 0]})
    with run.running(wrapper=hosts[1].wrapper):
        run.reaches(15)
        hosts[2].reach(3, can=False)
        run.release(15)
        run.says("Recovering", times=2)  # in a step, and then in a start
        hosts[2].reach(3)
        log = run.exits()
    cause = r"worker \d on h2 \(10.77.0.12\) cannot reach worker \d on h3 \(10.77.0.13\) at 10.77.0.13:\d{5}"
    assert all(re.search(cause, line) for line in log.splitlines() if "Recovering" in line), log
    assert run.ending() == uninterrupted()


def test_survivors_stay_through_a_partition_that_heals_and_through_a_silent_host(project, hosts, tmp_path):
    hosts.start_head()
    hosts.join(2, 3)
    run = project("fit_in_place", steps=20, recovery=EVERY_STEP)
    run.order({6: ["pause", 0], 14: ["pause", 0], "seconds a step": 0.1})
    with run.running(wrapper=hosts[1].wrapper):
        run.reaches(6)
        hosts[2].reach(3, can=False)
        run.release(6)
        run.says("Recovering")
        hosts[2].reach(3)
        run.says("on 2 workers, of which 2 kept running")
        hosts.join(4)
        run.reaches(14)
        host_of(run, hosts, 1).go_silent()
        run.release(14)
        log = run.exits()
    assert "of which 1 kept running" in log and "Restarting" not in log, log
    assert len({note["pid"] for note in run.notes("step") if note["rank"] == 0}) == 1
    reference = Project(tmp_path / "reference", "fit_in_place", steps=20)
    reference.run()
    assert run.ending() == reference.ending()


def test_stacks_and_logs_reach_a_worker_on_another_host(project, hosts):
    hosts.start_head()
    hosts.join(2, 3)
    run = project("troubled", job={"env_vars": {"MY_TOKEN": "hunter2-hunter2"}})
    run.order({20: ["pause", 1]})
    with run.running(wrapper=hosts[1].wrapper):
        run.reaches(20)
        stuck = host_of(run, hosts, 1)
        stacks = cli.shardpoint("stacks", run.config).stdout
        run.release(20)
        run.exits()
    hosts.kill_all()
    assert re.match(rf"The others wait for worker 1\. Worker 1 on {stuck.name} .* is in obey at", stacks), stacks
    assert "[worker 0] my token is ***" in cli.shardpoint("logs", run.config).stdout
    of_one = cli.shardpoint("logs", run.config, "--worker", 1).stdout
    assert re.search(r"(?s)the total is 6.*the last words.*Segmentation fault.*in troubled", of_one), of_one


def test_training_goes_on_while_one_host_is_cut_from_the_store(project, hosts, uninterrupted):
    hosts.start_head()
    hosts.join(2, 3)
    run = project(checkpoint={"every": 3})
    run.order({8: ["pause", 0], "seconds a step": 0.3})
    with run.running(wrapper=hosts[1].wrapper):
        run.reaches(8)
        run.says("Saved step 6")
        hosts[3].reach(0, can=False)
        run.release(8)
        run.until(lambda: run.notes("step")[-1]["step"] == 29, "the last step")
        run.says("so far for")
        hosts[3].reach(0)
        log = run.exits()
    times = [note["time"] for note in run.notes("step") if note["rank"] == 0 and note["step"] >= 8]
    print(f"The longest wait between two steps was {max(b - a for a, b in pairwise(times)):.1f} s\n{log}")
    assert re.search(r"worker \d on h3 .* gets no answer from the store.* Training goes on", log), log
    assert (run.ending(), run.checkpoints()[-1].step) == (uninterrupted(), 30)


def test_a_host_with_little_shared_memory_goes_on_with_checkpoints_alone(project, hosts, uninterrupted):
    hosts.start_head()
    hosts.join(2)
    hosts.join(3, shm="64m")
    run = project(params={"ballast": 25_000}, recovery=EVERY_STEP)
    run.order({14: ["pause", 0], 15: ["die", 0]})
    with run.running(wrapper=hosts[1].wrapper):
        run.says("Saved step 10")
        run.release(14)
        log = run.exits()
    assert re.search(r"no snapshots in memory \(/dev/shm has 67 MB, and they need .* on h3", log), log
    assert "Resumed at step 10 from s3://" in log
    assert run.ending() == uninterrupted(ballast=25_000)


@pytest.mark.parametrize("coordinator", [1, 4], ids=["with the coordinator", "without it"])
def test_after_the_loss_of_the_head_the_same_command_resumes_on_a_new_cluster(
    project, hosts, uninterrupted, coordinator
):
    hosts.start_head()
    hosts.join(2, 3)
    hosts.join(*{coordinator} - {1}, cpus=0)
    run = project(checkpoint={"every": 1000})
    run.order({9: ["save", 0], 15: ["pause", 0]})
    with run.running(wrapper=hosts[coordinator].wrapper) as command:
        run.reaches(15)
        run.says("Saved step")
        before = run.checkpoints()[-1].step
        run.order({"seconds a step": 6})
        hosts[1].kill()
        run.release(15)
        assert command.wait(300) != 0
    print(run.log)
    saved = run.checkpoints()[-1].step
    assert saved == before if coordinator == 1 else saved > 15 and "head has not answered" in run.log, run.log
    hosts.kill_all()
    hosts.start_head()
    hosts.join(2, 3)
    run.order({})
    with run.running(wrapper=hosts[1].wrapper):
        assert f"Resumed at step {saved} from s3://" in run.exits()
    assert run.ending() == uninterrupted()


def test_a_second_submission_to_a_full_cluster_takes_over_and_loses_no_step(project, hosts, uninterrupted, tmp_path):
    hosts.start_head()
    hosts.join(2, 3)
    first = project(checkpoint={"every": "1h"})
    second = copy.copy(first)
    second._log = tmp_path / "second log"
    first.order({"seconds a step": 2})
    with first.running(wrapper=hosts[1].wrapper):
        first.says("step 1/")
        with second.running(wrapper=hosts[1].wrapper):
            assert "as a newer command of this run takes over" in first.exits(75)
            first.order({})
            assert "Resumed at step" in second.exits()
    assert [note["step"] for note in first.notes("step") if note["rank"] == 0] == list(range(30))
    assert second.ending() == uninterrupted()


def test_a_run_that_has_lost_two_of_its_least_workers_starts_when_one_host_is_back(project, hosts):
    hosts.start_head()
    hosts.join(2, 3, 4)
    run = project(workers={"count": {"min": 2, "max": 3}})
    run.order({15: ["pause", 2]})
    with run.running(wrapper=hosts[1].wrapper):
        run.reaches(15)
        run.says("Saved step 10")
        for host in [host_of(run, hosts, rank) for rank in (0, 1)]:
            host.kill()
        run.says("waiting for workers")
        hosts.join(5)
        assert "going from 3 workers to 2" in run.exits()
    assert run.ending()[0]["total"] == 600


def test_a_sharded_run_loses_a_host_goes_on_from_memory_and_grows_again(project, hosts, tmp_path):
    hosts.start_head()
    hosts.join(2, 3, 4)
    settings = {"workers": {"count": {"min": 2, "max": 3}}, "checkpoint": {"every": "1h"}, "recovery": EVERY_STEP}
    run = project("sharding:experts", steps=100_000, **settings)
    with run.running(wrapper=hosts[1].wrapper):
        run.until(lambda: sum(note["workers"] == 3 for note in run.notes("step")) > 60, "steps on all")
        host_of(run, hosts, 1).kill()
        run.says("from memory, going from 3 workers to 2")
        run.order({"seconds a step": 0.5})
        hosts.join(5)
        run.says("from memory, going from 2 workers to 3")
        requests.ask(open_store(run.url, run.options), "stop")
        run.exits(75)
    on_two = min(note["step"] for note in run.notes("step") if note["workers"] == 2 and note["step"])
    switch = next(note["time"] for note in run.notes("step") if note["workers"] == 2 and note["step"] == on_two)
    again = max(note["step"] for note in run.notes("step") if note["time"] < switch) + 1 - on_two
    print(f"{again} steps were done again, from step {on_two}")
    assert 0 <= again <= 2

    alone = Project(tmp_path / "alone", "sharding:experts", steps=run.checkpoints()[-1].step, workers={"count": 1})
    alone.run()
    expected = shardpoint.open_checkpoint(alone.url)
    found = shardpoint.open_checkpoint(run.url, storage_options=run.options)
    for key in (key for key in expected if key.endswith("VARIABLE_VALUE")):
        np.testing.assert_allclose(found[key][...], expected[key][...], atol=1e-4)


def test_a_run_starts_from_no_nodes_under_the_autoscaler_and_has_it_add_the_most(
    project, hosts, uninterrupted, tmp_path
):
    kind = {"resources": {"CPU": 1, "object_store_memory": 80_000_000}, "node_config": {}, "max_workers": 3}
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    parts = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
    config = {
        "cluster_name": "tests",
        "max_workers": 3,
        "provider": {
            "type": "external",
            "module": "slow_nodes.SlowNodes",
            "gcs_address": hosts.address,
            "launch_multiple": True,
            **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
        },
        "available_node_types": {"ray.head.default": head, "worker": kind},
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{part}_commands": [] for part in parts},
    }
    (tmp_path / "scaling.yaml").write_text(json.dumps(config))
    head_id = "f" * 51 + "00000"
    hosts.start_head(
        f"--autoscaling-config={tmp_path / 'scaling.yaml'}",
        PYTHONPATH=str(Path(__file__).parent),
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=head_id,
        RAY_CLOUD_INSTANCE_ID=head_id,
        RAY_NODE_TYPE_NAME="ray.head.default",
    )
    run = project()
    with run.running(wrapper=hosts[1].wrapper):
        assert re.search(r"so far for workers: .* room for 0, and it may grow", run.exits()), run.log
    assert run.ending() == uninterrupted()

    run.order({"seconds a step": 0.5})
    with run.running("steps=100000", "workers.count={min: 2, max: 3}", wrapper=hosts[1].wrapper):
        run.says("going from 2 workers to 3")


PROBE = """
import socket, sys
for port in sys.argv[2:]:
    with socket.socket() as probe:
        probe.settimeout(2)
        print(port) if probe.connect_ex((sys.argv[1], int(port))) == 0 else None
"""


def test_nothing_of_a_private_cluster_can_be_reached_from_another_host(tmp_path, hosts):
    def reached_from(host, address):
        command = [*host.wrapper, sys.executable, "-c", PROBE, address, *ports]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    own, other = (hosts.setdefault(number, Host(number, "1g")) for number in (1, 2))
    run = Project(tmp_path, "counting", steps=5)
    run.order({2: ["pause", 0]})
    with run.running(wrapper=[*own.wrapper, "env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]):
        run.reaches(2)
        listening = subprocess.run([*own.wrapper, "ss", "-Hltn"], capture_output=True, text=True, check=True).stdout
        ports = [line.split()[3].rpartition(":")[2] for line in listening.splitlines()]
        assert sum(20_000 <= int(port) < 32_000 for port in reached_from(own, "127.0.0.1")) == 2, listening
        assert reached_from(other, own.address) == [], listening
        run.release(2)
        run.exits()
