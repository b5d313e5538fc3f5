"""Training on Ray Data. Each task and each worker writes down the rows that it has seen."""

import fractions
import json
import os
import uuid
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data

import shardpoint

from .notes import Notes

COUNT, BATCH = 50, 7


def write_files(folder):
    (folder / "rows").mkdir()
    for number, ids in enumerate(np.array_split(np.arange(COUNT), 3)):
        pq.write_table(pa.table({"id": ids}), folder / f"rows/{number}.parquet")


def augment(batch, out):
    """It is at the top of a module that Ray Data's tasks cannot import."""
    Path(out, f"made-{uuid.uuid4().hex}").write_text(json.dumps(batch["id"].tolist()))
    noise = np.random.RandomState(int.from_bytes(os.urandom(4))).rand(len(batch["id"]), 2, 3)
    return {"id": batch["id"], "image": noise, "words": [list(range(n % 3)) for n in batch["id"]]}


def with_image(row):
    return {**row, "image": np.zeros((2 + row["id"] % 3, 4, 3), np.uint8), "object": fractions.Fraction(row["id"], 2)}


def resized(row, seed):
    return {"id": int(row["object"] * 2), "image": row["image"][:2]}


def scrambled(batch):
    return {"id": np.random.RandomState(int.from_bytes(os.urandom(4))).permutation(batch["id"])}


DATASETS = {
    "files": lambda out: ray.data.read_parquet(f"{out}/rows", shuffle="files"),
    "shuffled": lambda out: ray.data.range(COUNT).random_shuffle(),
    "items": lambda out: ray.data.from_items([{"id": n} for n in range(COUNT)]).randomize_block_order(),
    "split": lambda out: ray.data.range(COUNT + 9).train_test_split(9)[0].random_shuffle().materialize(),
    "sorted groups": lambda out: ray.data.range(COUNT).groupby("id").count().sort("id"),
    "images": lambda out: ray.data.range(COUNT, override_num_blocks=30).map(with_image),
    "groups": lambda out: ray.data.range(COUNT).groupby("id").count(),
    "scrambled": lambda out: ray.data.range(COUNT, override_num_blocks=1).map_batches(scrambled, batch_size=None),
}


def looping(run, out, name, augments=False):
    notes, dataset = Notes(run, out), DATASETS[name](out)
    run.track(state=shardpoint.State())
    dataset = dataset.map_batches(augment, fn_args=[out], batch_size=None) if augments else dataset
    for batch in run.batches(dataset, BATCH, resized if name == "images" else None):
        notes.obey()
        run.barrier()
        if augments:
            assert batch["image"].shape[1:] == (2, 3)
            assert batch["words"].to_list() == [list(range(n % 3)) for n in batch["id"].numpy()]
        notes.write("step", examples=batch["id"].numpy().tolist())


def fitting(run, out):
    """The model gives 0, so its loss is the mean of the labels."""
    notes, dataset = Notes(run, out), DATASETS["files"](out)
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.0), "mae")
    pair = lambda row, seed: ([0.0], row["id"])  # noqa: E731
    obeying = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey())
    options = {"map": pair, "validation_map": pair, "validation_data": dataset, "callbacks": [obeying]}
    history = run.fit(model, dataset, batch_size=BATCH, epochs=2, **options).history
    notes.write("ended", means=[*history["loss"], *history["val_loss"], run.evaluate(lambda x: x["id"], dataset, 16)])
