"""A log that keeps many checkpoints."""

import random
import shutil

import pytest

import shardpoint
from shardpoint.format.records import Best, CheckpointEntry
from shardpoint.runs.log import read_log, record_path
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import Store, open_store
from tests.support.arrays import flip
from tests.support.backends import Memory
from tests.support.servers import ROOT


def commit(writer, step, loss=0.0):
    writer.commit(CheckpointEntry(folder=writer.begin(step), time=1 << 31, size=9, workers=1, metrics={"loss": loss}))


def claimed(store, **keep):
    writer = Writer(store, Retention(**keep))
    writer.claim()
    return writer


@pytest.mark.parametrize("keep", [{"every": 1}, {"last": 700}, {"last": 300, "every": 7}])
def test_a_commit_writes_as_much_late_in_a_run_as_early(keep):
    memory, totals = Memory(), []
    writer = claimed(Store(memory, "memory"), **keep)
    for step in range(1, 1001):
        commit(writer, step)
        if step % 200 == 0:
            totals.append(sum(map(len, memory.files.values())))
    assert (totals[-1] - totals[-2]) / 200 < 12_000


@pytest.mark.parametrize("seed", range(4))
def test_a_reader_sees_what_the_writer_lists_whatever_is_removed(seed, monkeypatch):
    monkeypatch.setattr("shardpoint.runs.pages._ENTRIES", 4)
    draw, memory = random.Random(seed), Memory()
    writer = None
    for step in range(1, 300):
        if writer is None or draw.random() < 0.02:
            keep = {"last": draw.choice([3, 30]), "every": draw.choice([2, 9]), "best": Best(metric="loss", count=9)}
            writer = claimed(Store(memory, "memory"), **keep)
        commit(writer, step, draw.random())
        if draw.random() < 0.05:
            writer.move_head(draw.choice(writer.record.lineage()[-9:]), draw.sample(writer.record.checkpoints, 1))
        if draw.random() < 0.05:
            writer.drop_abandoned()
        assert read_log(Store(memory, "memory")).record == writer.record
    assert any(path.startswith("log/pages/") for path in memory.files)


def test_one_damaged_copy_of_a_page_loses_nothing_and_the_next_claim_mends_it(tmp_path):
    writer = claimed(open_store(tmp_path), every=1)
    for step in range(1, 41):
        commit(writer, step)
    first, second = sorted((tmp_path / "log/pages").iterdir())
    flip(first, 99)
    assert len(claimed(open_store(tmp_path), every=1).record.checkpoints) == 40
    second.unlink()
    assert len(shardpoint.checkpoints(tmp_path)) == 40
    first.unlink()
    view = read_log(open_store(tmp_path))
    assert len(view.lineage()) == 36
    assert view.spared() == list(range(38, 43))
    assert "both copies of its page" in view.damaged[42]


@pytest.mark.parametrize(("name", "version"), [("format-1-many", 1), ("format-2-pages", 2)])
def test_a_stored_run_with_many_checkpoints_opens_whole_and_goes_on(tmp_path, name, version):
    run = shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "run")
    assert (run / record_path(41)).read_bytes().startswith(b'{"format":%d' % version)
    commit(claimed(open_store(run), every=1, best=Best(metric="loss")), 41, loss=9)
    assert [info.step for info in shardpoint.checkpoints(run)] == list(range(1, 42))
    for place, value in [("best", 7), *((step, step) for step in range(1, 41))]:
        assert shardpoint.open_checkpoint(f"{run}@{place}")["v/.ATTRIBUTES/VARIABLE_VALUE"][...] == value
