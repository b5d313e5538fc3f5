"""The files that a job's function writes follow the run from node to node."""

import os
import time
from unittest import mock

from shardpoint.errors import StorageError
from shardpoint.stores.store import open_store
from shardpoint_workers.job_files import JobFiles


def test_they_are_kept_brought_to_another_node_and_removed(tmp_path, bucket):
    def node(name):
        (tmp_path / name / "out").mkdir(parents=True, exist_ok=True)
        if not (uploaded := tmp_path / name / "train.py").exists():
            uploaded.write_text("code")
        (files := JobFiles(tmp_path / name)).fetch(open_store(bucket.url, bucket.options))
        return files

    def stored():
        return {key.partition("/files/")[2]: data for key, data in bucket.fs.cat(bucket.fs.find(bucket.name)).items()}

    first = node("a")
    for name, text in {"out/best.keras": "1", "log.csv": "a", "empty": "", ".cache": "x"}.items():
        (tmp_path / "a" / name).write_text(text)
    first.keep()
    assert stored() == {"out/best.keras": b"1", "log.csv": b"a", "empty": b""}
    second = node("b")
    with open(tmp_path / "b/log.csv", "a") as log:
        log.write("b")
    (tmp_path / "b/empty").unlink()
    second.keep(is_last=True)
    (tmp_path / "a/out/best.keras").write_text("22")  # just before its worker was killed
    node("a")
    assert stored() == {"out/best.keras": b"22", "log.csv": b"ab"}
    assert (tmp_path / "a/log.csv").read_text() == "ab"


def test_a_stored_file_replaces_neither_a_new_upload_nor_what_was_written_before_the_store_answered(tmp_path):
    def node(name, uploaded):
        (tmp_path / name).mkdir()
        (tmp_path / name / "words").write_text(uploaded)
        return JobFiles(tmp_path / name)

    store = open_store(tmp_path / "run")
    (first := node("a", "1")).fetch(store)
    for name in ("words", "model"):
        (tmp_path / "a" / name).write_text("old")
    first.keep()
    node("same", "1").fetch(store)
    node("edited", "2").fetch(store)
    assert [(tmp_path / name / "words").read_text() for name in ("same", "edited")] == ["old", "2"]
    with mock.patch.object(type(store), "names", side_effect=StorageError("away")):
        (late := node("late", "1")).fetch(store)
    (tmp_path / "late/model").write_text("new")
    os.utime(tmp_path / "late/model", ns=(time.time_ns(),) * 2)  # a file's own clock is coarser
    late.keep(is_last=True)
    assert (tmp_path / "run/files/model").read_text() == "new"
