"""Nothing that was kept on purpose goes unless the user says so."""

import shutil

import pytest

import shardpoint
from tests.support.servers import ROOT
from tests.support.tensorflow import tf


def saved(url, steps, **keep):
    root = {"v": tf.Variable(0.0)}
    with shardpoint.Checkpointer(url, **keep) as checkpointer:
        checkpointer.restore(root, partial=True)
        for step in steps:
            checkpointer.save(step, root, {"loss": abs(step - 3)})
    return [info.step for info in shardpoint.checkpoints(url)]


def test_settings_that_are_left_out_stay_until_they_are_turned_off(tmp_path):
    assert saved(tmp_path, range(1, 13), keep_last=4, keep_every=5, keep_best="loss") == [3, 5, 9, 10, 11, 12]
    assert saved(tmp_path, range(13, 21)) == [3, 5, 10, 15, 17, 18, 19, 20]
    assert saved(tmp_path, [21], keep_last=1) == [3, 5, 10, 15, 20, 21]
    assert saved(tmp_path, [22], keep_every=False) == [3, 22]
    assert saved(tmp_path, [23], keep_best=False) == [23]


@pytest.mark.parametrize("keep", [{}, {"keep_last": 2}], ids=["nothing", "last"])
def test_a_stored_run_whose_log_has_no_settings_keeps_what_it_had(tmp_path, keep):
    shutil.copytree(ROOT / "tests/stored/format-1-many", tmp_path / "run")
    saved(tmp_path / "run", [41], **keep)
    assert saved(tmp_path / "run", range(42, 47))[:41] == [*range(1, 41), 45 if keep else 44]
    assert saved(tmp_path / "run", [47], keep_last=1, keep_every=20) == [7, 20, 40, 47]
