"""Where a standby's import pauses, and when a standby is out of date."""

import contextlib
import importlib
import os
import sys

import pytest

from shardpoint_workers.ahead import Pause
from shardpoint_workers.sources import Sources
from tests.support.tensorflow import tf

CALLS = {
    "an op": lambda: tf.constant(1.5) + 1,
    "the devices": lambda: tf.config.list_physical_devices("GPU"),
    "the threads": lambda: tf.config.threading.set_intra_op_parallelism_threads(1),
    "TF_CONFIG": lambda: os.environ.get("TF_CONFIG"),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_import_pauses_once_at_what_depends_on_the_strategy(name):
    resumed = []
    pause = Pause(lambda: resumed.append(tf.constant(2.0)))
    pause.begin()
    try:
        os.environ.get("HOME")
        assert not resumed
        with contextlib.suppress(RuntimeError):  # as in any worker, it is too late to set the threads
            CALLS[name]()
        assert resumed
    finally:
        pause.end()
    assert len(resumed) == 1


def test_an_edit_outside_the_configs_folder_outdates_a_standby(tmp_path, monkeypatch):
    (helper := tmp_path / "a_helper.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    sources = Sources("train:train", str(tmp_path / "configs"))
    importlib.import_module("a_helper")
    assert not sources.have_changed()
    os.utime(helper, (1, 1))
    assert sources.have_changed()
    del sys.modules["a_helper"]
