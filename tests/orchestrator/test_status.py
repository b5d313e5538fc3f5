"""What heartbeats and the log add up to."""

import errno
import itertools
import os
import shutil
import time

import pytest

from shardpoint.errors import ShardpointError
from shardpoint.format.sealed import seal
from shardpoint.runs.identity import run_id
from shardpoint.stores.store import open_store
from shardpoint_orchestrator.control import heartbeats, requests
from shardpoint_orchestrator.control.heartbeats import CommandStatus, Failure
from shardpoint_orchestrator.control.status import read_status
from tests.support import cli
from tests.support.arrays import save, start


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeats, "_WATCH_SECONDS", 0.1)
    writer, _ = start(tmp_path)
    save(writer, 5)
    return writer


def beat(store, command, state, age=0, **fields):
    one = CommandStatus(command=command, coordinator="here", time=time.time() - age, state=state, **fields)
    store.write(heartbeats.path_of(command), seal(one))


@pytest.mark.parametrize(
    ("beats", "state"),
    [
        ([], "stopped"),
        ([("running", 1, 1)], "running"),
        ([("running", 40, 1)], "lost"),
        ([("running", -4000, 1)], "lost"),
        ([("running", 3, 1), ("starting", 0, 0)], "running"),
        ([("running", 3, 1), ("failed", 0, 0)], "running"),
        ([("running", 20, 1), ("starting", 0, 0)], "starting"),
        ([("running", 0, 1), ("stopped", 9, 3)], "stopped"),
        ([("stopped", 90, 1), ("starting", 60, 0)], "lost"),
        ([("stopped", 90, 1), ("failed", 60, 0)], "failed"),
        ([("finished", 90, 1)], "stopped"),  # as after a rollback
    ],
)
def test_which_command_speaks_for_the_run(writer, beats, state):
    for number, (its_state, age, claim) in enumerate(beats):
        beat(writer.store, str(number), its_state, age, claim=claim)
    assert read_status(writer.store)["state"] == state


def test_a_coordinator_that_died_after_its_finish_has_finished(writer):
    beat(writer.store, "a", "running", 60, claim=1)
    writer.finish(5)
    assert read_status(writer.store)["state"] == "finished"


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_a_wrong_clock_does_not_make_a_run_lost(writer, monkeypatch, skew):
    ticks, read_all = itertools.count(), heartbeats.read_all

    def beating(store):
        beat(store, "a", "running", skew - next(ticks), claim=1)
        return read_all(store)

    monkeypatch.setattr(heartbeats, "read_all", beating)
    assert read_status(writer.store)["state"] == "running"


def test_a_request_to_a_coordinator_that_has_died_is_taken_back(writer, monkeypatch):
    beat(writer.store, "a", "running", claim=1)
    current = heartbeats.current

    def dying(store):
        if requests.waiting(store):
            beat(store, "a", "running", 60, claim=1)
        return current(store)

    monkeypatch.setattr(heartbeats, "current", dying)
    with pytest.raises(ShardpointError, match="It is lost: its coordinator has gone silent"):
        requests.ask(writer.store, "stop")
    assert requests.waiting(writer.store) == []


def test_the_text(writer):
    failure = Failure(time=0, step=3, cause="worker 1 raised\n  File x\nValueError: \x1b[2J")
    fields = {"claim": 1, "step": 40, "steps": 100, "rate": 0.5, "hosts": ["a", "b", "a"], "failure": failure}
    beat(writer.store, "a", "running", **fields)
    text = " ".join(cli.shardpoint("status", writer.store.url).stdout.split())
    assert "State running Step 40 of 100 Rate 2.0 s a step, 120.0 s left Checkpoint step 5," in text
    assert "Workers ranks 0, 2 on a rank 1 on b Last failure" in text
    assert "Last failure at step 3, 1970-01-01 00:00:00 UTC: worker 1 raised" in text
    assert text.endswith("ValueError: \\x1b[2J")


def test_a_mistyped_url_does_not_look_like_a_run(tmp_path):
    assert "is new: no run has been started there" in cli.shardpoint("status", f"{tmp_path}/typo").stdout


def test_an_id_is_the_same_before_and_after_the_first_claim_and_another_for_a_new_run_in_its_place(tmp_path):
    ids = []
    for has_log_first in (False, False, True, True):
        if has_log_first:
            start(tmp_path / "run")
        ids.append(run_id(open_store(tmp_path / "run")))
        save(start(tmp_path / "run")[0], 1)
        (tmp_path / "run").rename(tmp_path / "moved")
        assert run_id(open_store(tmp_path / "moved")) == ids[-1]
        shutil.rmtree(tmp_path / "moved")
    assert len(set(ids)) == 4


@pytest.mark.parametrize("age", [1, 40], ids=["just now", "since its last heartbeat"])
def test_on_a_full_disk_stop_says_how_else_to_stop(writer, monkeypatch, age):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    beat(writer.store, "0a", "running", age, claim=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ShardpointError, match="send SIGTERM to here"):
        requests.ask(writer.store, "stop")
    with pytest.raises(ShardpointError) as refusal:
        requests.ask(writer.store, "save")
    assert "SIGTERM" not in str(refusal.value)
