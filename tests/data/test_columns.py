"""What the columns of a table become, from a file and from memory."""

import datetime
import decimal
import threading
import time

import datasets
import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpoint
from shardpoint.errors import UsageError
from tests.support.alone import train
from tests.support.tensorflow import tf


def in_parquet(table, folder):
    pq.write_table(table, folder / "table.parquet", row_group_size=2)
    return shardpoint.Parquet(folder / "table.parquet")


HOLDERS = {
    "Parquet": in_parquet,
    "Arrow": lambda table, _: table,
    "Hugging Face": lambda table, _: datasets.Dataset(table),
}


def batches(folder, data, size=2, steps=2, map=None, **config):
    def function(run):
        run.track(state=shardpoint.State())
        found.extend(run.batches(data, size, map, shuffle=False))

    found = []
    train(function, folder / f"run-{id(found)}-{time.time()}", steps, **config)
    return found


def plain(part):
    if isinstance(part, dict):
        return {name: plain(one) for name, one in part.items()}
    return part.to_list() if isinstance(part, tf.RaggedTensor) else part.numpy().tolist()


NOON = datetime.datetime(1970, 1, 2, 12, 0, 0, 7)
# Each has its four rows, what the last two become, and whether that is ragged. The first two do not show it.
COLUMNS = {
    "float64": ([1.7e9 + 0.25, 1.0, 1.7e9 + 0.5, None], [1.7e9 + 0.5, np.nan], False),
    "vectors": ([[0.5, 1.0]] * 3 + [[None, 1.7e9 + 0.5]], [[0.5, 1.0], [np.nan, 1.7e9 + 0.5]], False),
    "lists": ([[1, 2], [3, 4], [5, 6, 7, 8], []], [[5, 6, 7, 8], []], True),
    "words": ([["a"], ["b"], [], ["c", "d"]], [[], [b"c", b"d"]], True),
    "lists of lists": ([[[1]], [[2]], [[3, 4]], [[5]]], [[[3, 4]], [[5]]], True),
    "structs": ([{"a": 1, "b": [1]}] * 3 + [{"a": 2, "b": [2, 3]}], {"a": [1, 2], "b": [[1], [2, 3]]}, None),
    "lists of structs": ([[{"a": 1}]] * 3 + [[{"a": 2}, {"a": 3}]], {"a": [[1], [2, 3]]}, None),
    "timestamps": ([NOON] * 4, [129_600_000_007] * 2, False),
    "with a zone": (
        [NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=12)))] * 4,
        [86_400_000_007] * 2,
        False,
    ),
    "dates": ([NOON.date()] * 4, [1, 1], False),
    "times": ([NOON.time()] * 4, [43_200_000_007] * 2, False),
    "durations": ([datetime.timedelta(seconds=2)] * 4, [2_000_000] * 2, False),
}


@pytest.mark.parametrize("map", [None, lambda example, _: dict(example)], ids=["as it is", "through map"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_column_keeps_its_values_and_is_of_one_kind_in_all_batches(tmp_path, holder, map):
    table = pa.table({name: values for name, (values, _, _) in COLUMNS.items()})
    first, second = batches(tmp_path, HOLDERS[holder](table, tmp_path), map=map)
    np.testing.assert_equal(plain(second), {name: expected for name, (_, expected, _) in COLUMNS.items()})
    kinds = [[(type(one), one.dtype) for one in tf.nest.flatten(batch)] for batch in (first, second)]
    assert kinds[0] == kinds[1]
    assert all(isinstance(first[name], tf.RaggedTensor) == bool(ragged) for name, (_, _, ragged) in COLUMNS.items())


@pytest.mark.parametrize("holder", ["Parquet", "Arrow"])
def test_maps_and_tensors_keep_their_structure(tmp_path, holder):
    images = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    table = pa.table(
        {
            "counts": pa.array([[], [], [("a", 1)], [("b", 2), ("a", 3)]], pa.map_(pa.string(), pa.int32())),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "price": [decimal.Decimal("1.5"), None] * 2,
        }
    )
    data, seen = HOLDERS[holder](table, tmp_path), []
    for map in (None, lambda example, _: (seen.append(example), example)[1]):
        first, second = batches(tmp_path, data, map=map)
        counts = {"keys": [[b"a"], [b"b", b"a"]], "values": [[1], [2, 3]]}
        np.testing.assert_equal(plain(second), {"counts": counts, "image": images[2:], "price": [1.5, np.nan]})
        assert [one.dtype for one in first["counts"].values()] == [tf.string, tf.int32]
    assert (seen[-1]["counts"], seen[-1]["image"].shape) == ({"b": 2, "a": 3}, (2, 3))


def test_lists_that_differ_only_far_into_the_files_are_ragged_from_the_start(tmp_path):
    for number in range(12):
        pq.write_table(pa.table({"ids": [[1], [] if number == 11 else [2]]}), tmp_path / f"{number:02}.parquet")
    assert isinstance(batches(tmp_path, shardpoint.Parquet(tmp_path / "*.parquet"))[0]["ids"], tf.RaggedTensor)
    padded = batches(tmp_path, shardpoint.Parquet(tmp_path / "*.parquet"), map=lambda one, _: np.resize(one["ids"], 3))
    assert isinstance(padded[0], tf.Tensor)


NULLS = pa.table(
    {"n": pa.array([1, 2, None, None], pa.int32()), "text": ["a", "b", "c", None], "ids": [[1], [2], [3], None]}
)


@pytest.mark.parametrize("holder", [*HOLDERS, "pandas"])
def test_map_fills_any_null_and_one_that_is_left_is_named(tmp_path, holder):
    def filled(example, _):
        fills = {"n": -1, "text": "", "ids": [0]}
        return {name: fills[name] if value is None else value for name, value in example.items()}

    data = (
        NULLS.to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
        if holder == "pandas"
        else HOLDERS[holder](NULLS, tmp_path)
    )
    first, second = batches(tmp_path, data, map=filled)
    assert plain(second) == {"n": [-1, -1], "text": [b"c", b""], "ids": [[3], [0]]}
    assert first["n"].dtype == second["n"].dtype
    file = r" of \S*table.parquet" * (holder == "Parquet")
    for map, name, row in (
        (None, "n", 2),
        (lambda one, _: (0, one["n"]), "n", 2),
        (lambda one, _: {"text": one["text"]}, "text", 3),
    ):
        with pytest.raises(UsageError, match=f"the column {name} has a null in row {row}{file},"):
            batches(tmp_path, data, map=map)


def test_a_model_that_asks_for_float64_gets_a_tables_timestamps_whole(tmp_path):
    def function(run):
        with run.strategy.scope():
            times = keras.Input((), dtype="float64")
            model = keras.Model(times, keras.layers.Dense(1, kernel_initializer="ones")((times - 1.7e9)[:, None]))
            model.compile(keras.optimizers.SGD(0.0), "mae")
        table = datasets.Dataset.from_dict({"time": [1.7e9 + 1, 1.7e9 + 3]})
        assert run.fit(model, table, map=lambda one, _: (one["time"], 0.0), epochs=1).history["loss"] == [2]

    train(function, tmp_path)


def slow(draw):
    def map(number, seed):
        time.sleep(0.002)
        return number, draw(seed), 0

    return map


def test_a_slow_map_gets_the_workers_cores_unless_it_uses_a_global_stream(tmp_path):
    def by_global_stream(seed):
        np.random.seed(seed)
        time.sleep(0.001)
        return np.random.rand()

    def threads_and_values(draw, cpus):
        threads = set()
        noting = slow(lambda seed: (threads.add(threading.get_ident()), draw(seed))[1])
        found = batches(tmp_path, np.arange(64), 16, 8, noting, workers={"cpus": cpus})
        return len(threads), [part.numpy().tolist() for batch in found for part in batch]

    for draw, is_threaded in ((lambda seed: np.random.default_rng(seed).random(), True), (by_global_stream, False)):
        (one, expected), (several, found) = threads_and_values(draw, 1), threads_and_values(draw, 4)
        assert (one, several > 1, found) == (1, is_threaded, expected)


def test_a_batch_of_empty_or_filled_values_has_the_types_of_the_others(tmp_path):
    def filled(example, _):
        fills = {"time": 0, "counts": {}, "words": []}
        return {name: fills[name] if value is None else value for name, value in example.items()}

    table = pa.table(
        {
            "objects": [[], [], [{"a": 1}], [{"a": 2}]],
            "nested": [[], [], [[1]], [[2], [3, 4]]],
            "words": [None, None, ["a"], ["b", "c"]],
            "time": [None, NOON] * 2,
            "counts": pa.array([None, None, None, [("a", 1)]], pa.map_(pa.string(), pa.int32())),
        }
    )
    first, second = batches(tmp_path, in_parquet(table, tmp_path), map=filled)
    kinds = [tf.nest.map_structure(lambda part: (part.dtype, part.shape.rank), batch) for batch in (first, second)]
    assert kinds[0] == kinds[1]
    assert plain(first)["time"] == [0, 129_600_000_007]


@pytest.mark.parametrize("form", [None, "numpy", "tf"])
def test_float64_survives_each_format_of_hugging_face(tmp_path, form):
    data = datasets.Dataset.from_dict({"time": [1.7e9 + 0.5] * 2, "n": [1, 2], "left": [0.5] * 2})
    data = data.with_format(form, ["time", "n"])
    ((batch, column),) = batches(tmp_path, (data, data["time"]), steps=1)
    assert (plain(batch), plain(column)) == ({"time": [1.7e9 + 0.5] * 2, "n": [1, 2]}, [1.7e9 + 0.5] * 2)
