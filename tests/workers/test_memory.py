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
from shardpoint.objects.rank import Rank
from shardpoint.objects.walk import walk
from shardpoint.plan.snapshots import SnapshotId
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.saving.capture import Plan
from shardpoint.saving.saver import Saver
from shardpoint.saving.sequence import save_alone
from shardpoint.stores.store import open_store
from shardpoint.training.messages import NoRoom, Working
from shardpoint_workers.keeper import Destination, SnapshotKeeper
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.memory import SharedMemory, unpack_report
from shardpoint_workers.messages import FileToUpload, Keepers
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
    root, saver = {"weights": tf.Variable(tf.zeros(250_000)), "state": shardpoint.State(step=0)}, Saver(memory.buffers)

    def save(step, upload=None):
        root["weights"].assign(tf.fill([250_000], float(step)))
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
        assert [(part.snapshot, part.data) for part in parts] == [((step, 0, 7), data) for step in (2, 3, 4)]
        report, _ = unpack_report(keeper.describe(parts[-1])[0])
        assert (report.progress.step, report.logs, report.files) == (4, {"loss": (4, 1)}, [1_000_000])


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
    worker.own.release(8, [SnapshotId(1, 0, 7)])
    (part,) = worker.own.parts(ended=0)
    worker.covering.copy(Direct(worker.own), part)
    worker.own.release(8, ())
    assert worker.own.parts(ended=0) == []
    assert part in worker.covering.parts(ended=0)
    assert unpack_report(worker.covering.describe(part)[0])[0].progress.step == 1
    assert (np.frombuffer(worker.covering.read(part.name, 64, 1_000_000), np.float32) == 1).all()


def test_a_keeper_uploads_only_bytes_that_match_their_report_to_a_store_that_it_shares(worker, tmp_path):
    worker.save(1)
    (part,) = worker.own.parts(ended=0)
    crc = unpack_report(worker.own.describe(part)[0])[0].checksums[0][0]

    def upload(crc):
        file = FileToUpload(part.name, 0, 1_000_000, "data", [], [(0, 1_000_000, crc)])
        return worker.own.upload(part.snapshot, [file], Destination(str(tmp_path), {}, {}, claim=1))

    assert "Every node must reach the same store" in str(upload(crc))
    Writer(open_store(tmp_path), Retention()).claim()
    assert isinstance(upload(crc + 1), DamagedError)
    assert not (tmp_path / "data").exists()
    assert upload(crc) == []
    assert (np.fromfile(tmp_path / "data", np.float32) == 1).all()


@pytest.mark.parametrize("lack", ["small", "full", "full after the data"])
def test_too_little_shared_memory_is_said_once_and_saves_go_on(worker, monkeypatch, tmp_path, lack):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if lack == "small":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2_000_000))
    else:
        monkeypatch.setattr(os, "posix_fallocate" if lack == "full" else "pwrite", refuse)
    writer = Writer(open_store(tmp_path), Retention(last=9))
    writer.claim()
    for step in range(1, 5):
        worker.save(step, lambda snapshot: save_alone(writer, snapshot, {}))
    (message,) = worker.messages()
    assert isinstance(message, NoRoom)
    assert "/dev/shm" in message.reason
    assert worker.own.parts(ended=0) == []
    for step in range(1, 5):
        assert (
            shardpoint.open_checkpoint(f"{tmp_path}@{step}")["weights/.ATTRIBUTES/VARIABLE_VALUE"][...] == step
        ).all()
