"""A crash at every storage call, in turn, before and after it takes effect."""

import itertools
import shutil

import pytest

from shardpoint.runs import garbage
from shardpoint.runs.log import folders, read_log
from shardpoint.runs.reader import open_folder
from shardpoint.stores.store import open_store
from tests.support.arrays import save, start, upload, with_table
from tests.support.backends import Crash, crashing


def collect(store):
    garbage.collect(store, garbage.find_garbage(store, read_log(store)))


def drop_abandoned(store):
    writer, _ = start(store, step=1)
    writer.drop_abandoned()
    collect(store)


def reuse(store):
    assert save(start(store, last=2)[0], 3, with_table(3)).reused


ACTIONS = {
    "claim": (start, {2}),
    "save": (lambda store: save(start(store, last=2)[0], 3), {2, 3}),
    "save that reuses a base": (reuse, {2, 3}),
    "rollback": (lambda store: start(store, step=1)[0].tidy(), {1, 2}),
    "collection": (collect, {2}),
    "removal of the abandoned": (drop_abandoned, {1, 2}),
}


def outcomes(before, tmp_path, action, after_effect):
    for at in itertools.count():
        run = tmp_path / str(at)
        shutil.copytree(before, run)
        try:
            action(crashing(open_store(run), at, after_effect))
            crashed = False
        except Crash:
            crashed = True
        writer, step = start(run)
        for kept in writer.record.checkpoints:
            assert open_folder(writer.store, kept.folder).verify(lambda count: None) == []
        collect(writer.store)
        assert sorted(map(str, folders(writer.store.names()))) == [kept.folder for kept in writer.record.checkpoints]
        yield step
        if not crashed:
            assert at > 5
            return


@pytest.mark.parametrize("after_effect", [False, True])
@pytest.mark.parametrize("name", ACTIONS)
def test_the_run_opens_whole_at_the_old_or_the_new_checkpoint(tmp_path, name, after_effect):
    writer, _ = start(tmp_path / "before")
    save(writer, 1, with_table(1))
    save(writer, 2, with_table(2))
    upload(writer, 7)
    writer.renew()  # which makes that folder a leftover
    action, allowed = ACTIONS[name]
    assert set(outcomes(tmp_path / "before", tmp_path, action, after_effect)) == allowed


@pytest.mark.parametrize("after_effect", [False, True])
def test_a_first_save_leaves_a_new_run_or_its_checkpoint(tmp_path, after_effect):
    (tmp_path / "before").mkdir()
    assert set(outcomes(tmp_path / "before", tmp_path, lambda store: save(start(store)[0], 1), after_effect)) == {
        None,
        1,
    }
