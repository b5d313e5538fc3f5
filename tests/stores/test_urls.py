"""URLs as people type them."""

import pytest

import shardpoint
from shardpoint.errors import UsageError
from shardpoint.stores.urls import local_path
from tests.support.arrays import save, start
from tests.support.tensorflow import tf


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("s3:/bucket/x", "Did you mean s3://bucket/x"),
        ("s3:bucket/x", "Did you mean s3://bucket/x"),
        ("GS//bucket/x", "Did you mean gs://bucket/x"),
        ("file:/data/x", "Did you mean file:///data/x"),
        (" s3://bucket/x", "begins with white space"),
        ("\xa0/data/x", "begins with white space"),
        ("$HOME/runs", "variable HOME"),
        ("${HOME}/runs", "variable HOME"),
        ("s3://$BUCKET/runs", "variable BUCKET"),
    ],
)
def test_a_slip_is_refused_and_a_folder_of_that_name_can_still_be_reached(typed, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=advice):
        shardpoint.checkpoints(typed)
    save(start(f"./{typed}")[0], 1)
    assert [one.step for one in shardpoint.checkpoints(local_path(f"./{typed}"))] == [1]


@pytest.mark.parametrize("name", ["run[1]", "run\\1", "run*", "run?", "run (1)"])
def test_a_warning_comes_just_where_tensorflow_cannot_find_the_run(name, tmp_path, caplog):
    save(start(tmp_path / name)[0], 1)
    assert ("for a pattern" in caplog.text) == (tf.train.latest_checkpoint(str(tmp_path / name)) is None)
