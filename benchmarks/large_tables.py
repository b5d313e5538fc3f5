"""What a step, a save and a restore cost with a large embedding table of which few rows change."""

import json
import subprocess
import sys
import tempfile
import time
from statistics import fmean, median
from typing import Any

import numpy as np

from benchmarks.clusters import command, notes
from benchmarks.measure import timed, warm_pages
from benchmarks.table import Targets, show, spread
from tests.support.servers import ROOT, Bucket, minio_server

ROWS, WIDTH, BATCH, STEPS = 4_000_000, 32, 4096, 1000


def power_law(rows: int, count: int, random: np.random.Generator) -> Any:
    """The chance of the nth commonest id falls as 1/n. The common ones lie all over the table."""
    ranks = np.exp(random.uniform(0, np.log(rows + 1), count)).astype(np.int64) - 1
    return ranks * 2_654_435_761 % rows


def train(run: Any, out: str, rows: int, layer: str, rule: str) -> None:
    import keras

    import shardpoint
    from benchmarks.programs import note

    with run.strategy.scope():
        is_sharded = layer == "ShardedEmbedding"
        table = shardpoint.ShardedEmbedding(run, rows, WIDTH) if is_sharded else keras.layers.Embedding(rows, WIDTH)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(64, "relu")])
        model.add(keras.layers.Dense(1))
        model.compile(shardpoint.LazyAdam() if rule == "LazyAdam" else keras.optimizers.Adagrad(), "mse")
    ids, marks = power_law(rows, STEPS * BATCH, np.random.default_rng(0)), []
    marking = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: marks.append(time.perf_counter()))
    run.fit(model, ids, np.float32(ids % 2), batch_size=BATCH, shuffle=False, callbacks=[marking], verbose=0)
    note(out, seconds=np.diff(marks[STEPS // 10 :]).tolist())


def _steps(workers: int, **params: Any) -> list[float]:
    """Snapshots, the check for NaN and the replica check are on, as by default."""
    with tempfile.TemporaryDirectory() as out:
        settings = {"workers": {"count": workers}, "checkpoint": {"url": f"{out}/run"}, "recovery": {"standby": False}}
        subprocess.run(command(out, f"{__name__}:train", params, **settings), check=True, stdout=subprocess.DEVNULL)
        return list(notes(out)[0]["seconds"])


def table_steps(targets: Targets) -> None:
    rows = [["A step, mean and median ms", f"{ROWS // 100:,} rows", f"{ROWS:,} rows"]]
    for layer, rule, workers in (
        ("Embedding", "Adagrad", 1),
        ("ShardedEmbedding", "Adagrad", 2),
        ("Embedding", "LazyAdam", 1),
    ):
        name = f"`{layer}` with {rule} on {workers}"
        small, large = (_steps(workers, rows=count, layer=layer, rule=rule) for count in (ROWS // 100, ROWS))
        rows.append([name, *(f"{1000 * fmean(one):.2f}, {1000 * median(one):.2f}" for one in (small, large))])
        targets.add(f"{name}: a step on the large table, over the small", fmean(large) / fmean(small), 1.2)
    show(*rows)


def _measure(folder: str, url: str, options: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    import shardpoint

    random = np.random.default_rng(0)
    root = {"table": (table := tf.Variable(random.random((ROWS, WIDTH), np.float32)))}
    ours = shardpoint.Checkpointer(f"{folder}/ours", changed_rows=True, keep_last=10)
    in_bucket = shardpoint.Checkpointer(url, changed_rows=True, keep_last=10, storage_options=options)
    theirs, found = tf.train.CheckpointManager(tf.train.Checkpoint(**root), f"{folder}/theirs", 1), {}

    def note(kind: str, *actions: Any) -> None:
        warm_pages(folder, 2 * ROWS * WIDTH * 4)
        found.setdefault(kind, []).append(timed(*actions))

    for step in range(10):
        drawn = power_law(ROWS, ROWS // 10, random)
        ids = drawn[np.sort(np.unique(drawn, return_index=True)[1])[: ROWS // 100]]
        table.scatter_add(tf.IndexedSlices(tf.ones((len(ids), WIDTH)), ids))
        note("save", lambda step=step: ours.save(step, root), ours.wait)
        note("TensorFlow's save", theirs.save)
        in_bucket.save(step, root)
        in_bucket.wait()
    with shardpoint.Checkpointer(f"{folder}/plain") as plain:
        plain.save(0, root)
    for name in ["ours", "plain"] * 7:
        note(f"restore {name}", lambda name=name: shardpoint.restore(root, f"{folder}/{name}"))
    stored = {
        "disk": shardpoint.checkpoints(f"{folder}/ours"),
        "S3": shardpoint.checkpoints(url, storage_options=options),
    }
    return found | {name: fmean(one.written for one in own) / (ROWS * WIDTH * 4) for name, own in stored.items()}


def changed_rows(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder, minio_server(f"{folder}/minio") as endpoint:
        bucket = Bucket.create(endpoint, "bench")
        task = json.dumps([folder, bucket.url, bucket.options])
        printed = subprocess.check_output([sys.executable, "-m", __name__, task], cwd=ROOT, stderr=subprocess.DEVNULL)
    found = json.loads(printed.splitlines()[-1])
    saves, stock = found["save"][2:], found["TensorFlow's save"][2:]
    show(
        ["A table of 512 MB on disk, in seconds", "With `changed_rows`", "Whole"],
        ["The first two saves, beside TensorFlow's", spread(found["save"][:2]), spread(found["TensorFlow's save"][:2])],
        ["The next eight", spread(saves), spread(stock)],
        ["A restore of the tenth, beside a plain one", spread(found["restore ours"]), spread(found["restore plain"])],
    )
    for store in ("S3", "disk"):
        targets.add(f"Bytes that ten saves with changed rows send to {store}, over ten whole saves", found[store], 0.15)
    targets.add("A save with changed rows to disk, over TensorFlow's", median(saves) / median(stock), 0.2)
    restores = median(found["restore ours"]) / median(found["restore plain"])
    targets.add("A restore with changed rows, over a plain one", restores, 1.3)


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
