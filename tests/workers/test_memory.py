"""Snapshots in real shared memory, between a worker's buffers and keepers that are plain objects."""

import errno
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import ray

import shardpoint
from shardpoint.errors import DamagedError
from shardpoint.format.manifest import Layout, Progress
from shardpoint.group.rank import Rank
from shardpoint.group.team import Team
from shardpoint.objects.walk import walk
from shardpoint.plan.changes import RowChanges
from shardpoint.plan.reports import Sent
from shardpoint.plan.snapshots import SnapshotId
from shardpoint.plan.writes import Target
from shardpoint.protocol.messages import NoRoom, Working
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.saving.capture import Plan
from shardpoint.saving.saver import Saver
from shardpoint.saving.sequence import Assembler
from shardpoint.saving.together import save_together
from shardpoint.stores.store import open_store
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.messages import FileToUpload, Keepers
from shardpoint_workers.snapshots.keeper import Destination, SnapshotKeeper
from shardpoint_workers.snapshots.memory import SharedMemory, unpack_report
from tests.support.tensorflow import tf


class Direct:
    """Calls an object as if it were an actor."""

    def __init__(self, thing):
        self._thing = thing

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self._thing, name))


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(ray, "get", lambda result, timeout=None: result)
    monkeypatch.setattr(ray, "wait", lambda results, num_returns, timeout: (results, []))
    own, covering, mailbox = SnapshotKeeper(), SnapshotKeeper(), Mailbox()
    keepers = Keepers(Direct(own), Direct(covering))
    memory = SharedMemory(SimpleNamespace(keepers=keepers, neighbours=1, attempt=7, rank=0), mailbox)
    root, saver = (
        {"weights": tf.Variable(tf.zeros(175_000)), "state": shardpoint.State(step=0)},
        Saver(memory.buffers, RowChanges.IN_SNAPSHOTS),
    )

    def save(step, upload=None, value=None):
        root["weights"].assign(tf.fill([175_000], float(step if value is None else value)))
        plan = Plan(walk(root), Rank(0, Layout(workers=1, devices=1)))
        saver.save(lambda: plan.capture(True, lambda: {"loss": (step, 1)}), Progress(step=step), upload)
        saver.wait()

    def messages():
        mailbox.send(None)
        return [message for message in mailbox.collect()[1][:-1] if message != Working()]

    yield SimpleNamespace(save=save, messages=messages, own=own, covering=covering, memory=memory)
    for keeper in (own, covering):
        keeper.release(8, ())


def test_a_snapshot_describes_itself_and_the_coordinator_hears_nothing(worker):
    for step in range(1, 5):
        worker.save(step)
    assert worker.messages() == []
    for keeper, data in ((worker.own, (0,)), (worker.covering, ())):
        parts = sorted(keeper.parts(ended=0))
        assert [(part.snapshot, part.data) for part in parts] == [((step, 0, False, 7), data) for step in (2, 3, 4)]
        report, _ = unpack_report(keeper.describe(parts[-1])[0])
        assert (report.progress.step, report.logs, report.files) == (4, {"loss": (4, 1)}, [700_000])


def test_a_buffer_that_is_being_written_holds_no_snapshot(worker):
    worker.save(1)
    (part,) = worker.own.parts(ended=0)
    worker.memory.buffers[0].reserve(10)
    assert worker.own.parts(ended=0) == []
    with pytest.raises(DamagedError):
        worker.own.describe(part)


def test_a_copy_outlasts_its_keeper_and_a_release_spares_what_is_named(worker):
    worker.save(1)
    worker.save(2)
    worker.own.release(8, [SnapshotId(1, 0, False, 7)])
    (part,) = worker.own.parts(ended=0)
    worker.covering.copy(Direct(worker.own), part, part.name)
    worker.own.release(8, ())
    assert worker.own.parts(ended=0) == []
    assert part in worker.covering.parts(ended=0)
    report, places = unpack_report(worker.covering.describe(part)[0])
    (place,) = places.values()
    assert report.progress.step == 1
    assert (np.frombuffer(worker.covering.read(part.name, place.steady, place.offset, 700_000), np.float32) == 1).all()


def test_a_keeper_uploads_only_bytes_that_match_their_report_to_a_store_that_it_shares(worker, tmp_path):
    worker.save(1)
    (part,) = worker.own.parts(ended=0)
    report, places = unpack_report(worker.own.describe(part)[0])
    crc = report.checksums[0][0]

    def upload(crc):
        file = FileToUpload(part.name, places[0, 0], 700_000, Target("data"), [], [(0, 700_000, crc)])
        return worker.own.upload(part.snapshot, [file], Destination(str(tmp_path), {}, Forwarded.of({}, {}), claim=1))

    assert "Every node must reach the same store" in str(upload(crc))
    Writer(open_store(tmp_path), Retention()).claim()
    assert isinstance(upload(crc + 1), DamagedError)
    assert not (tmp_path / "data").exists()
    assert upload(crc) == Sent()
    assert (np.fromfile(tmp_path / "data", np.float32) == 1).all()


def held_bytes(keeper):
    paths = [path for part in keeper.parts(ended=0) for path in keeper.describe(part)[1].values()]
    return sum({status.st_ino: status.st_size for status in map(os.stat, paths)}.values())


def test_what_does_not_change_is_held_once_and_copied_once(worker, monkeypatch):
    for step in range(1, 6):
        worker.save(step)
    assert held_bytes(worker.own) > 2_100_000
    for step in range(6, 16):
        worker.save(step, value=0)
    assert held_bytes(worker.own) < 1_000_000
    for part in worker.own.parts(ended=0):
        worker.covering.copy(Direct(worker.own), part, part.name)
    assert held_bytes(worker.covering) < 1_000_000
    worker.save(16)
    assert sorted(part.snapshot.step for part in worker.own.parts(ended=0)) == [14, 15, 16]
    for part in worker.own.parts(ended=0):
        (place,) = unpack_report(worker.own.describe(part)[0])[1].values()
        found = np.frombuffer(worker.own.read(part.name, *place, 700_000), np.float32)
        assert (found == (16 if part.snapshot.step == 16 else 0)).all()


@pytest.mark.parametrize("lack", ["small", "full", "full after the data"])
def test_too_little_shared_memory_is_said_once_and_saves_go_on(worker, monkeypatch, tmp_path, lack):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if lack == "small":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=600_000))
    else:
        monkeypatch.setattr(os, "posix_fallocate" if lack == "full" else "pwrite", refuse)
    writer = Writer(open_store(tmp_path), Retention(last=9))
    writer.claim()
    for step in range(1, 5):
        worker.save(step, lambda snapshot: save_together(Team(), writer, snapshot, {}, Assembler("error")))
    (message,) = worker.messages()
    assert isinstance(message, NoRoom)
    assert "/dev/shm" in message.reason
    assert worker.own.parts(ended=0) == []
    for step in range(1, 5):
        assert (
            shardpoint.open_checkpoint(f"{tmp_path}@{step}")["weights/.ATTRIBUTES/VARIABLE_VALUE"][...] == step
        ).all()
