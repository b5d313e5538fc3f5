"""One reader of the input benchmark, in a process of its own. It takes its task as JSON, and prints its results."""

import io
import json
import os
import sys
import tempfile
import time
from statistics import median
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import shardpoint
from benchmarks.measure import memory, warm_pages
from shardpoint.data.formats import tfrecords
from shardpoint.data.kinds import source_of
from shardpoint.data.source import Consumer
from shardpoint.format.manifest import Layout, Progress
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.stores.store import open_store
from shardpoint_workers.ray_data import repeatable
from tests.support.alone import train

BATCH = 256


def examples(kind: str, urls: str, options: dict[str, str]) -> Any:
    if kind == "parquet":
        return shardpoint.Parquet(urls, storage_options=options)
    return shardpoint.TFRecords(urls, options, None if kind == "plain" else kind)


def peer(kind: str, urls: str, shuffles: bool) -> dict[str, float]:
    began, files = time.perf_counter(), sorted(tf.io.gfile.glob(urls))
    records = tf.data.TFRecordDataset(
        files, "GZIP" * (kind == "gzip"), num_parallel_reads=len(files) if shuffles else None
    )
    batches = (records.shuffle(10_000) if shuffles else records).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return {"rate": sum(batch.shape[0] for batch in batches) / (time.perf_counter() - began)}


def loop(kind: str, urls: str, options: dict[str, str], run_url: str, steps: int) -> dict[str, float]:
    """Through a run, which goes on from where it was."""
    results = {}

    def function(run: shardpoint.Run) -> None:
        run.track(state=shardpoint.State())
        first, began = run.step, time.perf_counter()
        data = examples(kind, urls, options)
        opened = time.perf_counter()
        for _ in run.batches(data, BATCH, shuffle="blocks"):
            results.setdefault("first batch", time.perf_counter() - began)
            results["rate"] = (run.step + 1 - first) * BATCH / (time.perf_counter() - opened)
        results["opening"] = opened - began

    tf.constant(0.0) + 1
    before = memory("VmRSS")
    train(function, run_url, steps)
    return {**results, "memory": memory("VmHWM") - before}


def share(kind: str, urls: str, options: dict[str, str], run_url: str, rank: int, workers: int) -> dict[str, float]:
    """One worker's part of an epoch. Workers need not meet for it."""
    own = Rank(rank, Layout(workers=workers, devices=1))
    tfrecords.current_run.set((open_store(run_url), own))
    data = examples(kind, urls, options)
    source = source_of(data, BATCH, None, "blocks", Consumer(Group(tf.distribute.OneDeviceStrategy("CPU:0"), own), 0))
    return {"records": sum(batch.sizes[0] for batch in source.read(Progress(step=0), len(data) // BATCH))}


def decode(urls: str, rank: int, workers: int, cores: int) -> dict[str, float]:
    """One worker's part of an epoch of JPEG images, which `map` decodes."""
    own = Rank(rank, Layout(workers=workers, devices=1))
    consumer = Consumer(Group(tf.distribute.OneDeviceStrategy("CPU:0"), own), 0, cores=cores)
    data = shardpoint.TFRecords(urls)
    began, used = time.perf_counter(), time.process_time()
    source = source_of(data, 64, lambda record, seed: np.asarray(Image.open(io.BytesIO(record))), "blocks", consumer)
    count = sum(batch.sizes[0] for batch in source.read(Progress(step=0), len(data) // 64))
    return {"processor": time.process_time() - used, "rate": count / (time.perf_counter() - began)}


def ray_data(urls: str, run_url: str, steps: int) -> dict[str, float]:
    """Takes turns with Ray Data's own iter_batches on one cluster, after a pass that starts its processes."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    repeatable.when_imported(0)
    import ray.data

    ray.init(address="local", include_dashboard=False, log_to_driver=False)

    def own() -> float:
        warm_pages(tempfile.gettempdir(), 1 << 30)
        dataset, began = ray.data.read_parquet(urls), time.perf_counter()
        dataset.context.execution_options.preserve_order = False  # as it is by default
        return sum(len(batch["record"]) for batch in dataset.iter_batches(batch_size=BATCH)) / (
            time.perf_counter() - began
        )

    def function(run: shardpoint.Run) -> None:
        run.track(state=shardpoint.State())
        warm_pages(tempfile.gettempdir(), 1 << 30)
        dataset, began = ray.data.read_parquet(urls), time.perf_counter()
        for _ in run.batches(dataset, BATCH):
            ended = time.perf_counter()
        ours.append(steps * BATCH / (ended - began))

    ours, theirs = list[float](), [own()]
    for number in range(3):
        train(function, f"{run_url}-{number}", steps)
        theirs.append(own())
    ray.shutdown()
    return {"ours": median(ours), "peer": median(theirs[1:])}


def classify(urls: str, held_out: str, run_url: str, steps: int, shuffle: Any) -> dict[str, float]:
    """Trains for one epoch at a constant rate. A record is its label and its features, a byte each."""
    distances, results = [], {}

    def parsed(records: Any) -> tuple[Any, Any]:
        numbers = tf.io.decode_raw(records, tf.uint8)
        return (tf.cast(numbers[:, 1:], tf.float32) - 8) / 4, tf.cast(numbers[:, 0], tf.int64)

    def function(run: shardpoint.Run) -> None:
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((999,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)])
            optimizer = keras.optimizers.Adam(3e-4)
        run.track(model=model, optimizer=optimizer)

        def replica_step(records: Any) -> Any:
            x, labels = parsed(records)
            with tf.GradientTape() as tape:
                losses = keras.losses.sparse_categorical_crossentropy(labels, model(x), from_logits=True)
            run.minimize(optimizer, losses, model.trainable_variables, tape=tape)
            return labels

        def is_right(records: Any) -> Any:
            x, labels = parsed(records)
            return tf.cast(tf.argmax(model(x), 1) == labels, tf.float32)

        step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
        for batch in run.batches(shardpoint.TFRecords(urls), BATCH, shuffle=shuffle):
            distances.append(np.abs(np.bincount(step(batch), minlength=10) / BATCH - 0.1).sum() / 2)
        results["accuracy"] = run.evaluate(tf.function(is_right), shardpoint.TFRecords(held_out), 4096)

    train(function, run_url, steps)
    return {**results, "distance": float(np.mean(distances))}


if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(json.dumps(globals()[task.pop("reader")](**task)), flush=True)
    os._exit(0)
