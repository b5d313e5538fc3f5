import numpy as np
import pytest

import shardpoint
from shardpoint.data.shuffle import example_indices
from shardpoint.errors import DamagedError, UsageError
from tests.support.alone import train
from tests.support.arrays import flip
from tests.support.proxy import Proxy
from tests.support.tensorflow import tf

RECORDS = [b"%d" % number * number for number in range(300)]


def write(path, records, options=None):
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for record in records:
            writer.write(record)


def test_a_resume_reads_only_the_records_that_it_trains_on(tmp_path, bucket):
    for number, records in enumerate((RECORDS[:100], [], RECORDS[100:])):
        write(tmp_path / f"part[{number}]", records)
        bucket.fs.pipe_file(f"{bucket.name}/data/part[{number}]", (tmp_path / f"part[{number}]").read_bytes())
    seen = []
    with Proxy(bucket) as proxy:

        def function(run):
            run.track(state=shardpoint.State())
            for batch in run.batches(shardpoint.TFRecords(f"{bucket.url}/data/part[*]", proxy.options), 10):
                seen.extend(batch.numpy())

        for steps in (40, 42):
            proxy.sent = 0
            train(function, tmp_path / "run", steps)
    assert seen == [RECORDS[index] for index in example_indices(0, 300, np.arange(420))]
    assert proxy.sent < sum(len(record) + 16 for record in seen[400:]) + 2000  # and one listing


def test_files_that_cannot_be_read_at_random_are_named(tmp_path):
    write(tmp_path / "zipped", RECORDS, "GZIP")
    with pytest.raises(UsageError, match="zipped is compressed"):
        shardpoint.TFRecords(tmp_path / "zipped")
    write(tmp_path / "plain", RECORDS)
    flip(tmp_path / "plain", -9)
    records = shardpoint.TFRecords([tmp_path / "plain"])
    assert records[298] == RECORDS[298]
    with pytest.raises(DamagedError, match="record 299 of"):
        records[-1]
    (tmp_path / "plain").write_bytes((tmp_path / "plain").read_bytes()[:-1])
    with pytest.raises(DamagedError, match="cut short in record 299"):
        shardpoint.TFRecords(tmp_path / "plain")
