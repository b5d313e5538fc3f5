"""Each epoch is whole when the data changes between two starts."""

import shutil

import keras
import numpy as np
import pyarrow.parquet
import pytest

import shardpoint
from shardpoint.data.pipeline import Pipeline
from tests.programs.stored import stored_order
from tests.support.alone import lone_consumer, train
from tests.support.servers import ROOT
from tests.support.tensorflow import tf


def seen_in(url, data, steps, **config):
    def function(run):
        run.track(state=shardpoint.State())
        examples, options = data()
        for batch in run.batches(examples, **options):
            seen.extend((batch["id"] if isinstance(batch, dict) else batch).numpy().tolist())

    seen = []
    train(function, url, steps, **config)
    return seen


def arrays(folder, ids):
    return lambda: (np.array(ids), {"batch_size": 2})


def parquet(folder, ids):
    for start in range(0, len(ids), 4):
        if not (path := folder / f"{start:02}-{ids[start]}.parquet").exists():
            pyarrow.parquet.write_table(pyarrow.table({"id": ids[start : start + 4]}), path)
    files = [folder / f"{start:02}-{ids[start]}.parquet" for start in range(0, len(ids), 4)]
    return lambda: (shardpoint.Parquet(files), {"batch_size": 2})


def pipeline(folder, ids):
    return lambda: (tf.data.Dataset.from_tensor_slices(ids).shuffle(99).batch(2), {})


def epochs(seen, length):
    return [sorted(seen[start : start + length]) for start in range(0, len(seen) - length + 1, length)]


@pytest.mark.parametrize("source", [arrays, parquet])
def test_the_epoch_under_way_ends_on_the_old_examples_and_later_ones_have_all(tmp_path, source):
    legs = ((8, 5), (12, 6), (16, 7), (16, 24))
    seen = [one for n, steps in legs for one in seen_in(tmp_path / "run", source(tmp_path, list(range(n))), steps)]
    assert epochs(seen[:16], 8) == [list(range(8))] * 2
    assert epochs(seen[16:], 16) == [list(range(16))] * 2


@pytest.mark.parametrize("source", [arrays, parquet, pipeline])
@pytest.mark.parametrize("ids", [[*range(8, 12), *range(8)], [4, 5, 6, 7], [*range(4, 12)]], ids=len)
def test_other_examples_begin_a_whole_epoch(tmp_path, source, ids):
    seen_in(tmp_path / "run", source(tmp_path, list(range(8))), 5)
    seen = seen_in(tmp_path / "run", source(tmp_path, ids), 5 + len(ids))
    assert epochs(seen, len(ids)) == [sorted(ids)] * 2


@pytest.mark.parametrize("source", [arrays, pipeline])
def test_another_seed_begins_a_whole_epoch(tmp_path, source):
    seen_in(tmp_path, source(tmp_path, list(range(20))), 5)
    assert epochs(seen_in(tmp_path, source(tmp_path, list(range(20))), 15, seed=1), 20) == [list(range(20))]


def fit(run, x, epochs=2, **more):
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[keras.metrics.TruePositives(0.0, "count")])
    x = np.array(x, np.float32)[:, None] / 100
    return run.fit(model, x, np.ones(len(x)), batch_size=2, epochs=epochs, **more).history.get("count")


@pytest.mark.parametrize(
    ("later", "expected"), [(range(12), [8, 12]), (range(-4, 8), [12, 12])], ids=["after", "before"]
)
def test_the_epochs_of_run_fit_count_each_example_once(tmp_path, later, expected):
    counts = []
    train(lambda run: fit(run, range(8)), tmp_path, 2)
    train(lambda run: counts.extend(fit(run, later)), tmp_path)
    assert counts == expected


def test_a_pipelines_fingerprint_follows_its_text_files_and_captured_arrays_and_not_their_times(tmp_path):
    def prints(text, offset):
        (tmp_path / "lines").write_text(text)
        offsets = tf.fill([999], offset)
        lines = tf.data.TextLineDataset(str(tmp_path / "lines")).map(lambda line: tf.strings.to_number(line) + offsets)
        return Pipeline(lines.batch(2), lone_consumer(), None).prints()

    assert prints("1\n2", 0.0) == prints("1\n2", 0.0) != prints("1\n3", 0.0) != prints("1\n3", 1.0)


def test_a_fit_that_stopped_early_trains_on_only_with_new_examples_and_more_epochs(tmp_path):
    def function(run):
        counts.append(fit(run, range(length), epochs, callbacks=[keras.callbacks.EarlyStopping("count", mode="min")]))

    counts = []
    for length, epochs in ((4, 5), (4, 6), (6, 6)):  # noqa: B007
        train(function, tmp_path)
    assert counts == [[4, 4], [4, 4], [4, 4, 6]]


@pytest.mark.parametrize("kind", ["pipeline", "own", "pydataset"])
def test_a_position_that_a_release_has_stored_goes_on_with_the_same_examples(tmp_path, kind):
    found = []
    shutil.copytree(ROOT / f"tests/stored/format-1-order-{kind}", tmp_path / "stored")
    for url in ("stored", "whole"):
        train(lambda run: found.append(stored_order(run, kind)), tmp_path / url, 18)
    assert found[0] == found[1][16:]
