"""Where a standby's import pauses, and when a standby is out of date."""

import contextlib
import os

import pytest

from shardpoint_workers.sources import Sources
from shardpoint_workers.standby.pause import Pause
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


def test_a_standby_that_has_imported_an_edited_file_from_elsewhere_is_outdated(tmp_path):
    (helper := tmp_path / "a_helper.py").write_text("VALUE = 2")
    sources = Sources((told := []).append)
    assert sources._source(str(helper)) == b"VALUE = 2"
    assert [message.sources for message in told] == [{str(helper): b"VALUE = 2"}]
    assert (sources.take({str(helper): b"VALUE = 2"}), sources.take({str(helper): b"VALUE = 1"})) == (True, False)
