"""Files that a save takes from an earlier checkpoint, on a real disk and in real servers. No TensorFlow."""

import errno
import os
import random

import pytest

from shardpoint.errors import DamagedError
from shardpoint.format.records import Best
from shardpoint.runs.garbage import remove_folder
from shardpoint.runs.reader import open_folder, read_manifest
from shardpoint.stores.store import open_store
from tests.support.arrays import flip, save, start, with_frozen
from tests.support.backends import intercepted


def steady_path(store, entry):
    return next(f"{entry.folder}/{file.name}" for file in read_manifest(store, entry.folder).files if file.sha256)


def problems(store, entry):
    return open_folder(store, entry.folder).verify(lambda count: None)


def inodes(run, entry):
    return {path.stat().st_ino for path in (run / entry.folder).iterdir()}


def test_on_a_disk_checkpoints_take_turns_between_two_copies(tmp_path):
    writer, _ = start(tmp_path, last=9)
    entries = [save(writer, step, with_frozen(step)) for step in range(1, 6)]
    assert [entry.reused for entry in entries] == [0, 0, 2000, 2000, 2000]
    assert [len(inodes(tmp_path, entries[-1]) & inodes(tmp_path, entry)) for entry in entries[:-1]] == [1, 0, 1, 0]
    for entry in entries[:-1]:
        remove_folder(writer.store, entry.folder)
    assert problems(writer.store, entries[-1]) == []


def test_a_disk_without_hard_links_gets_an_upload(tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    writer, _ = start(tmp_path, fencing=False)
    entries = [save(writer, step, with_frozen(step)) for step in range(1, 4)]
    assert (entries[-1].reused, problems(writer.store, entries[-1])) == (0, [])


@pytest.mark.parametrize("damage", ["flipped", "cut short", "longer", "missing"])
def test_a_store_sends_nothing_that_it_has_and_passes_on_no_damage(place, damage, caplog):
    calls = []
    store = intercepted(open_store(*place), lambda name, args, call: calls.append((name, args[0])) or call())
    writer, _ = start(store, last=9)
    entries = [save(writer, step, with_frozen(step)) for step in range(1, 4)]
    assert entries[-1].reused == 2000
    assert ("write", steady_path(store, entries[-1])) not in calls
    for path in (steady_path(store, entry) for entry in entries):
        good = store.read(path)
        store.delete(path)
        if damage != "missing":
            store.write(path, {"flipped": b"x" + good[1:], "cut short": good[:-1], "longer": good + b"x"}[damage])
    last = save(writer, 4, with_frozen(4))
    assert (last.reused, problems(store, last)) == (0, [])
    assert ("is damaged, so this save writes that file anew" in caplog.text) == (damage != "missing")


@pytest.mark.parametrize("seed", range(40))
def test_in_any_history_a_new_head_is_whole_and_shares_nothing_with_the_checkpoint_before_it(tmp_path, seed):
    draw = random.Random(seed)
    best = draw.choice([None, Best(metric="loss")])
    keep = {"last": draw.choice([1, 2, 2, 3]), "every": draw.choice([None, 2, 3]), "best": best}
    writer, _ = start(tmp_path, **keep)
    step = version = 0
    for _ in range(14):
        step, version = step + draw.choice([0, 1, 1, 1]), version + (draw.random() < 0.1)
        metrics, non_finite = {"loss": draw.random()}, ["w"] * (draw.random() < 0.15)
        head = save(writer, step, with_frozen(step, version), draw.randint(1, 3), (), metrics, non_finite)
        lineage = writer.record.lineage()
        assert problems(writer.store, head) == []
        assert open_folder(writer.store, head.folder).read("frozen")[0] == version
        assert not any(inodes(tmp_path, head) & inodes(tmp_path, before) for before in lineage[-2:-1])
        if (event := draw.random()) < 0.15:
            flip(tmp_path / steady_path(writer.store, draw.choice(lineage)), draw.randrange(2000))
        elif event < 0.35:
            try:
                writer, step = start(tmp_path, step=draw.choice([None, lineage[0].step]), **keep)
            except DamagedError:
                assert any(problems(writer.store, entry) for entry in lineage)
                return
