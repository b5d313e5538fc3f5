"""The files that a job's function writes follow the run from node to node."""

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
