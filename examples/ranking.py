"""A ranker that is trained on each day's clicks. Its tables have a row for each user, item and tag seen so far.

`python -m examples.ranking WEIGHTS CLICKS DAY` scores some items with the weights that `shardpoint export` wrote.
"""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import tensorflow as tf

import shardpoint

FIELDS = ("user", "item", "tags")


def write_clicks(folder: Path, day: int, count: int) -> None:
    """Makes up a day's log. A few ids are very common, and each day brings new ones. Even items get more clicks."""
    random = np.random.default_rng(day)
    users, items = (np.exp(random.uniform(0, np.log(most * day), count)).astype(int) for most in (1e6, 1e5))
    tags = [[item % 1000 + 1, *range(item % 3, 0, -1)] for item in items.tolist()]
    clicked = random.random(count) < np.where(items % 2, 0.2, 0.8)
    (folder / f"day={day}").mkdir(parents=True, exist_ok=True)
    table = pa.table({"user": users, "item": items, "tags": tags, "clicked": clicked.astype(np.float32)})
    pyarrow.parquet.write_table(table, folder / f"day={day}/clicks.parquet")
    (folder / f"day={day}/_SUCCESS").touch()


def vocabularies(folder: Path, day: int) -> dict[str, Any]:
    """Gives the ids of all days so far, in sorted order. So a new id moves those after it."""
    table = pyarrow.dataset.dataset(folder, partitioning="hive").to_table(filter=pyarrow.dataset.field("day") <= day)
    columns = {"user": table["user"], "item": table["item"], "tags": table["tags"].combine_chunks().flatten()}
    return {name: np.unique(column) for name, column in columns.items()}


def ranker(run: shardpoint.Run | None, ids: dict[str, Any], width: int = 32) -> keras.Model:
    """With None for the run, each table is whole."""
    inputs, vectors = {}, []
    for name in FIELDS:
        is_bag = name == "tags"
        inputs[name] = keras.Input((None,) if is_bag else (), dtype="int64", name=name, ragged=is_bag)
        lookup = keras.layers.IntegerLookup(vocabulary=ids[name], name=f"{name}_ids")
        table = shardpoint.ShardedEmbedding(
            run, lookup.vocabulary_size(), width, combiner="mean" if is_bag else None, name=f"{name}_table"
        )
        vectors.append(table(lookup(inputs[name])))
    hidden = keras.layers.Dense(64, "relu", name="hidden")(keras.layers.Concatenate()(vectors))
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid", name="click")(hidden), name="ranker")


def train(run: shardpoint.Run, day: int, clicks: str, count: int = 100_000, batch_size: int = 1024) -> None:
    folder = Path(clicks)
    if not (folder / f"day={day}/_SUCCESS").exists() and run.rank == 0:
        write_clicks(folder, day, count)
    run.barrier()
    with run.strategy.scope():
        model = ranker(run, vocabularies(folder, day))
        model.compile(keras.optimizers.Adagrad(0.3), "binary_crossentropy", metrics=["auc"])
    examples = shardpoint.Parquet(folder / f"day={day}")
    run.fit(model, examples, batch_size=batch_size, map=lambda row, seed: ({n: row[n] for n in FIELDS}, row["clicked"]))


def serve(weights: str, clicks: str, day: str) -> None:
    model = ranker(None, vocabularies(Path(clicks), int(day)))
    shardpoint.restore({"model": model}, weights)
    items = range(1, 5)
    tags = tf.ragged.constant([[item + 1, *range(item % 3, 0, -1)] for item in items], tf.int64)
    inputs = {"user": tf.ones(len(items), tf.int64), "item": tf.constant(items, tf.int64), "tags": tags}
    for item, chance in zip(items, model(inputs), strict=True):
        print(f"item {item}: {float(chance[0]):.2f}")


if __name__ == "__main__":
    serve(*sys.argv[1:])
