"""Folders and patterns of files, as Spark, Hive and pyarrow leave them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpoint
from shardpoint.data.files import find
from shardpoint.errors import DamagedError, UsageError
from shardpoint.stores.store import open_store
from tests.data.test_files import read

FILES = ["a.rec", "b[1].rec", "c.txt", "day=1/a.rec", "day=1/deep/b.rec", "day=2/a.rec", "other/a.rec"]
HIDDEN = ["_SUCCESS", ".a.rec.crc", "day=1/_temporary/0/a.rec", "day=1/.hidden.rec", "day=1_$folder$"]
MATCHES = {
    "": FILES,
    "/": FILES,
    "/day=1": FILES[3:5],
    "/*.rec": FILES[:2],
    "/b[1].*": FILES[1:2],
    "/day=*": FILES[3:6],
    "/*/a.rec": [FILES[3], *FILES[5:]],
    "/**/*.rec": [*FILES[:2], *FILES[3:]],
    "/d*/**/b.rec": FILES[4:5],
    "/**": FILES,
    "/_S*": HIDDEN[:1],
    "/_SUCCESS": HIDDEN[:1],
}


def test_folders_and_patterns_leave_hidden_files_out_in_every_store(place):
    url, options = f"{place[0]}/data", place[1]
    store = open_store(url, options)
    for name in [*FILES, *HIDDEN]:
        store.write(name, b"" if "_" in name else b"x")
    found = {pattern: [file.url.partition("/data/")[2] for file in find(url + pattern, options)] for pattern in MATCHES}
    assert found == MATCHES
    with pytest.raises(UsageError, match=r"no file matches \S*/\*/\*.none"):
        find(f"{url}/*/*.none", options)


def test_a_linked_folder_is_followed_and_a_delta_table_refused(tmp_path):
    for name in ("elsewhere/a", "table/_delta_log/0.json", "data/b"):
        open_store(tmp_path).write(name, b"x")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    assert [file.name for file in find(tmp_path / "data", None)] == ["b", "linked/a"]
    with pytest.raises(UsageError, match="is a Delta table"):
        find(tmp_path / "table", None)


def all_rows(tmp_path, data, **options):
    (batch,) = read(tmp_path / "run", lambda: data, 1, len(data), shuffle=False, **options)
    return {name: column.numpy().tolist() for name, column in batch.items()}


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_partitioned_folder_gives_what_pyarrow_gives(tmp_path, bucket, in_bucket):
    table = pa.table(
        {"x": [0.5, None, 2.0, 3.0], "n": [1, 2, 3, 4], "day": [3, 3, 10, 10], "kind": ["a/b", "é", "é", "c"]}
    )
    pq.write_to_dataset(table, folder := tmp_path / "data", partition_cols=["day", "kind"])
    (folder / "_SUCCESS").touch()
    (folder / "day=3/.part.crc").write_bytes(b"no Parquet")
    pq.write_table(table.select(["x", "n"])[:0], folder / "day=10/kind=c/0-empty.parquet")
    pq.write_table(pa.table({"added": [7], "n": pa.array([5], pa.int32())}), folder / "day=10/kind=c/later.parquet")
    bucket.fs.put(str(folder), f"{bucket.name}/data", recursive=True)
    data = (
        shardpoint.Parquet(f"{bucket.url}/data", storage_options=bucket.options)
        if in_bucket
        else shardpoint.Parquet(folder)
    )
    expected = pq.read_table(folder).to_pydict()
    expected |= {"x": np.array(expected["x"], float), "kind": [text.encode() for text in expected["kind"]]}
    np.testing.assert_equal(all_rows(tmp_path, data), expected)


def test_a_column_that_later_files_added_can_be_asked_for(tmp_path):
    pq.write_table(pa.table({"n": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"added": [0.5], "n": [2.5]}), tmp_path / "b.parquet")
    data = shardpoint.Parquet(tmp_path / "*.parquet", ["n", "added"])
    np.testing.assert_equal(all_rows(tmp_path, data), {"n": [1.0, 2.5], "added": [np.nan, 0.5]})
    (tmp_path / "c.parquet").touch()
    with pytest.raises(DamagedError, match=r"c\.parquet"):
        shardpoint.Parquet(tmp_path / "*.parquet")


def test_a_partition_that_is_only_ever_null_does_no_harm(tmp_path):
    pq.write_to_dataset(pa.table({"n": [1], "k": pa.array([None], pa.string())}), tmp_path / "data", ["k"])
    assert all_rows(tmp_path, shardpoint.Parquet(tmp_path / "data")) == {"n": [1]}
