"""One of each kind of source, over the same numbered examples."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import shardpoint

from .notes import Notes

COUNT, BATCH, STEPS = 50, 7, 20  # the last batch of a pass has one example
IDS = np.arange(COUNT)


def write_files(folder):
    for number, ids in enumerate(np.array_split(IDS, 3)):
        pq.write_table(
            pa.table({"id": ids, "pair": [[n, n] for n in ids]}), folder / f"{number}.parquet", row_group_size=5
        )
        for compression in ("", "GZIP", "ZLIB"):
            with tf.io.TFRecordWriter(str(folder / f"{number}.{compression or 'plain'}"), compression) as writer:
                for n in ids:
                    writer.write(b"%d" % n)


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.ids = IDS.copy()

    def __len__(self):
        return -(-COUNT // BATCH)

    def __getitem__(self, index):
        return self.ids[index * BATCH : (index + 1) * BATCH]

    def on_epoch_end(self):
        np.random.shuffle(self.ids)


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"id": IDS}).shuffle(seed=0)


def shuffled():
    return tf.data.Dataset.range(COUNT).shuffle(20, seed=1)


def generated():
    return tf.data.Dataset.from_generator(
        lambda: np.random.permutation(IDS), output_signature=tf.TensorSpec([], tf.int64)
    )


def indexed(make, **options):
    return lambda folder: (make(folder), {"batch_size": BATCH, **options})


def records(kind, **options):
    compression = None if kind == "plain" else kind.lower()
    return indexed(lambda folder: shardpoint.TFRecords(folder / f"*.{kind}", compression=compression), **options)


SOURCES = {
    "arrays in order": indexed(lambda _: IDS, shuffle=False),
    "pandas": indexed(lambda _: pd.DataFrame({"id": IDS}).sample(frac=1, random_state=0)),
    "Arrow": indexed(lambda _: pa.table({"id": IDS, "text": IDS.astype(str)})),
    "Hugging Face": indexed(lambda _: hugging_face()),
    "PyDataset": lambda _: (Shuffling(), {}),
    "tf.data": lambda _: (shuffled().batch(BATCH).prefetch(2), {}),
    "tf.data, random": lambda _: (shuffled().map(lambda n: {"id": n, "noise": tf.random.normal([])}).batch(BATCH), {}),
    "tf.data, Python": lambda _: (
        shuffled().map(lambda n: tf.py_function(lambda n: n, [n], tf.int64)).batch(BATCH),
        {},
    ),
    "tf.data, generator": lambda _: (generated().batch(BATCH), {}),
    "Parquet": indexed(lambda folder: shardpoint.Parquet(folder / "*.parquet")),
    "Parquet in order": indexed(lambda folder: shardpoint.Parquet(folder / "*.parquet", ["id"]), shuffle=False),
    "TFRecords": records("plain"),
    "TFRecords in blocks": records("plain", shuffle="blocks"),
    "TFRecords, gzip": records("GZIP"),
    "TFRecords, zlib": records("ZLIB", map=lambda record, seed: int(record)),
}


def ids_of(share):
    ids = share["id"] if isinstance(share, dict) else share
    return tf.strings.to_number(ids, tf.int64) if ids.dtype == tf.string else ids


def read(run, name, folder):
    """Yields this worker's examples at each step, with the step."""
    run.track(state=shardpoint.State())
    examples, options = SOURCES[name](Path(folder))
    for batch in run.batches(examples, **options):
        yield [int(n) for share in run.strategy.experimental_local_results(batch) for n in ids_of(share)], run.step


def assert_each_once_an_epoch(steps, is_shuffled):
    """A batch may span two epochs, and its examples then stand in any order."""
    counts = np.zeros(COUNT, int)
    for ids in steps:
        np.add.at(counts, ids, 1)
        assert counts.max() - counts.min() <= 1
    assert counts.min() == 2
    seen = [n for ids in steps for n in ids]
    assert (seen[:30] != seen[COUNT : COUNT + 30]) == is_shuffled


def train(run, out, name):
    notes = Notes(run, out)
    for ids, step in read(run, name, out):
        notes.obey()
        run.strategy.reduce("SUM", run.strategy.run(lambda: tf.constant(1.0)), None)
        Path(out, f"seen-{step:03}-{run.rank}.json").write_text(json.dumps(ids))
