"""Parquet and TFRecord files that are large, damaged or changed, and the order that reads them in blocks."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpoint
from shardpoint.data.shuffle import Blocks, lanes_for
from shardpoint.errors import DamagedError, UsageError
from tests.support.alone import train
from tests.support.arrays import flip
from tests.support.proxy import Proxy
from tests.support.tensorflow import tf


def test_the_order_in_blocks_never_changes():
    blocks = Blocks(0, np.array([0, 3, 4, 10]), lanes=4)
    assert blocks.indices(np.arange(20)).tolist() == [6, 8, 4, 2, 7, 1, 9, 3, 5, 0, 2, 9, 7, 6, 1, 8, 5, 3, 0, 4]
    assert blocks.arranged(np.arange(7, 13)).tolist() == [8, 10, 12, 9, 11, 7]
    large = Blocks(7, np.arange(0, 10**7 + 1, 2000), lanes=64)
    assert large.indices(10**12 + np.arange(3)).tolist() == [6000223, 5477331, 9691046]
    assert [lanes_for(np.full(500, megabytes << 20)) for megabytes in (2, 5, 128)] == [64, 32, 2]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.sampled_from([2, 8, 64]), st.integers(0, 99))
def test_blocks_give_each_example_once_an_epoch(counts, lanes, seed):
    length = sum(counts)
    for epoch in Blocks(seed, np.cumsum([0, *counts]), lanes).indices(np.arange(2 * length)).reshape(2, length):
        assert sorted(epoch) == list(range(length))


def read(url, make, steps, batch_size=10, **options):
    batches = []

    def function(run):
        run.track(state=shardpoint.State())
        batches.extend(run.batches(make(), batch_size, **options))

    train(function, url, steps)
    return batches


def write_records(path, count, compression=None):
    """Of 1 kB, each beginning with its number."""
    noise = np.random.default_rng(0).integers(0, 16, (count, 992), np.uint8)
    records = [b"%08d" % number + row.tobytes() for number, row in enumerate(noise)]
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return records


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_a_resume_fetches_only_the_chunks_that_it_needs(tmp_path, bucket, compression):
    records = write_records(tmp_path / "file", 21_000, compression and compression.upper())
    bucket.fs.pipe_file(f"{bucket.name}/file", (tmp_path / "file").read_bytes())
    with Proxy(bucket) as proxy:

        def make():
            return shardpoint.TFRecords(f"{bucket.url}/file", proxy.options, compression)

        batches = read(tmp_path / "run", make, 19, 1000, shuffle=False)
        proxy.sent = 0
        batches += read(tmp_path / "run", make, 21, 1000, shuffle=False)
    assert [record for batch in batches for record in batch.numpy()] == records
    assert proxy.sent < (tmp_path / "file").stat().st_size / 4


def test_gzip_files_that_were_joined_are_read_whole(tmp_path):
    records = write_records(tmp_path / "plain", 5000)
    plain = (tmp_path / "plain").read_bytes()
    (tmp_path / "joined").write_bytes(gzip.compress(plain[:3_000_001], 1) + gzip.compress(plain[3_000_001:], 1))
    assert list(shardpoint.TFRecords(tmp_path / "joined", compression="gzip")) == records


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [truncate, lambda path: flip(path, 2000)], ids=["truncated", "flipped"])
@pytest.mark.parametrize("kind", ["plain", "gzip", "zlib", "parquet"])
def test_a_damaged_file_is_named(tmp_path, kind, damage):
    path, compression = tmp_path / "part-7", None if kind == "plain" else kind
    if kind == "parquet":
        pq.write_table(pa.table({"x": np.random.default_rng(0).random(1000)}), path, write_page_checksum=True)
    else:
        write_records(path, 20, compression and compression.upper())
    damage(path)

    def make():
        return shardpoint.Parquet(path) if kind == "parquet" else shardpoint.TFRecords(path, compression=compression)

    with pytest.raises(DamagedError, match="part-7"):
        read(tmp_path / "run", make, 2, shuffle="blocks")


TABLES = {
    r"the column x is int64 in \S*a.parquet, and string in \S*b.parquet": ({"x": [1]}, {"x": ["1"]}),
    r"the column y has a null in row 0 of \S*b.parquet": ({"x": [1], "y": [2]}, {"x": [1]}),
    r"the column x has a null in row 1 of \S*b.parquet": ({"x": [1]}, {"x": [2, None]}),
    r"the column v has a null in row 0 of \S*b.parquet": ({"v": [[1]]}, {"v": [[None], [1]]}),
    r"the column text has a null in row 0 of \S*b.parquet": ({"text": ["a"]}, {"text": [None]}),
    r"no file matches \S*\*.parquet": (),
}


@pytest.mark.parametrize("message", TABLES)
def test_parquet_files_that_do_not_fit_are_named(tmp_path, message):
    for name, columns in zip("ab", TABLES[message], strict=False):
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "run", lambda: shardpoint.Parquet(tmp_path / "*.parquet"), 1)


def test_parquet_columns_keep_their_types_from_any_store(tmp_path, bucket):
    columns = {
        "n": [1, 2],
        "v": [[0.5, 1.0], [2.0, 3.0]],
        "text": ["é", ""],
        "blob": [b"\0", b"a\0"],
        "left": [None, 1],
    }
    pq.write_table(pa.table(columns), tmp_path / "file")
    bucket.fs.pipe_file(f"{bucket.name}/file", (tmp_path / "file").read_bytes())
    table = shardpoint.Parquet(f"{bucket.url}/f*", ["n", "v", "text", "blob"], bucket.options)
    (batch,) = read(tmp_path / "run", lambda: table, 1, 2, shuffle=False)
    found = {name: column.numpy().tolist() for name, column in batch.items()}
    assert found == {"n": [1, 2], "v": columns["v"], "text": ["é".encode(), b""], "blob": columns["blob"]}
    assert table[1]["n"] == 2


def test_files_that_have_changed_are_named_at_the_resume(tmp_path, caplog):
    caplog.set_level("INFO", "shardpoint")
    for name, count in (("same", 9), ("edited", 9), ("removed", 9)):
        write_records(tmp_path / f"{name}.data", count)
    read(tmp_path / "run", lambda: shardpoint.TFRecords(tmp_path / "*.data"), 1)
    write_records(tmp_path / "edited.data", 8)
    (tmp_path / "removed.data").rename(tmp_path / "added.data")
    read(tmp_path / "run", lambda: shardpoint.TFRecords(tmp_path / "*.data"), 2)
    for text in ("edited.data has changed", "added.data is new", "removed.data is gone"):
        assert text in caplog.text
    assert "same.data" not in caplog.text
