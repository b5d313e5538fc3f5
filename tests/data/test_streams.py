"""tf.data pipelines: bookmarks, a pipeline on each worker, and what is refused."""

import itertools
import queue
import threading
import weakref
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.adapters import datasets
from shardpoint.data import pipeline
from shardpoint.errors import MismatchError, UsageError
from tests.support.alone import lone_consumer, train
from tests.support.tensorflow import tf

Dataset = tf.data.Dataset


def seen(url, make, legs, **settings):
    steps = []

    def function(run):
        run.track(state=shardpoint.State())
        for batch in run.batches(make()):
            steps.append([share.numpy().tolist() for share in run.strategy.experimental_local_results(batch)])

    for stop, replicas in legs:
        train(function, url, stop, replicas, **settings)
    return steps


PIPELINES = {
    "a shuffle without a seed": lambda: Dataset.range(20).shuffle(20).batch(4),
    "repeated": lambda: Dataset.range(10).shuffle(10, seed=1).repeat().batch(4),
    "repeated within a pass": lambda: Dataset.range(6).shuffle(6, seed=1).repeat(3).batch(4),
    "cached": lambda: Dataset.range(20).cache().shuffle(9, seed=1).batch(4).prefetch(tf.data.AUTOTUNE),
    "interleaved": lambda: (
        Dataset.range(4)
        .shuffle(4, seed=1)
        .interleave(lambda n: Dataset.range(5 * n, 5 * n + 5), num_parallel_calls=2)
        .filter(lambda n: n != 7)
        .batch(4)
    ),
}


@pytest.mark.parametrize("seconds", [0.0, 30.0], ids=["from a bookmark", "by reading again"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_resumes_in_any_pass(tmp_path, monkeypatch, caplog, name, seconds):
    whole = seen(tmp_path / "whole", PIPELINES[name], [(18, 1)])
    monkeypatch.setattr(pipeline, "BOOKMARK_SECONDS", seconds)
    assert seen(tmp_path / "resumed", PIPELINES[name], [(2, 1), (5, 1), (8, 1), (12, 1), (18, 1)]) == whole
    assert not caplog.messages


def test_a_bookmark_saves_reading_the_pass_again(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "BOOKMARK_SECONDS", 0.0)
    monkeypatch.setattr(pipeline, "_BOOKMARK_SHARE", 1e9)
    make = lambda: Dataset.range(100).filter(lambda _: tf.random.uniform([]) < 1).batch(2)  # noqa: E731
    seen(tmp_path, make, [(20, 1)])
    skips = []
    counting = SimpleNamespace(deque=lambda skipped, maxlen: skips.append(len(list(skipped))))
    monkeypatch.setattr(pipeline, "collections", counting)
    assert seen(tmp_path, make, [(21, 1)]) == [[[40, 41]]]
    assert skips == [0]


def ended_on_another_thread(monkeypatch, dataset, elements):
    ends, stock = queue.SimpleQueue(), type(dataset).__iter__

    def watched(dataset):
        iterator = stock(dataset)
        weakref.finalize(iterator, lambda: ends.put(threading.get_ident()))
        return iterator

    with monkeypatch.context() as patch:
        patch.setattr(type(dataset), "__iter__", watched)
        passes = pipeline.Pipeline(dataset, lone_consumer(), pipeline.Bookmark())
        list(itertools.islice(passes.open(0, 0), elements))
    return ends.get(timeout=100) != threading.get_ident()


def test_training_waits_for_the_end_of_an_iterator_only_where_the_next_may_need_it(tmp_path, monkeypatch):
    plain, cached = Dataset.range(8).shuffle(8), Dataset.range(8).cache(f"{tmp_path}/cache")
    generated = Dataset.from_generator(lambda: range(8), output_signature=tf.TensorSpec((), tf.int64))
    for dataset in (plain, cached, generated, plain.repeat(2)):
        assert ended_on_another_thread(monkeypatch, dataset.batch(2), 1) == (dataset is plain)
        assert ended_on_another_thread(monkeypatch, dataset.batch(2), 9)


def test_the_cost_of_a_pipeline_that_cannot_be_saved_is_said_once(tmp_path, caplog):
    caplog.set_level("INFO", "shardpoint")
    seen(tmp_path, lambda: Dataset.range(4).map(lambda n: tf.py_function(int, [n], tf.int64)).batch(2), [(6, 1)])
    assert caplog.text.count("reads it up to its position again") == 1


def test_data_that_has_changed_is_noticed_at_the_resume(tmp_path, caplog):
    caplog.set_level("INFO", "shardpoint")
    seen(tmp_path, lambda: Dataset.range(20).batch(4), [(2, 1)])
    seen(tmp_path, lambda: Dataset.range(1, 21).batch(4), [(3, 1)])
    assert "The data has changed, so the pass over the data that was under way begins again" in caplog.text


def test_a_replica_without_an_example_gets_none_and_keeps_its_statistics(tmp_path):
    def function(run):
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
        run.track(model=model)
        for batch in run.batches(Dataset.from_tensor_slices(tf.ones((4, 1))).batch(3)):
            sizes.append([len(share) for share in run.strategy.experimental_local_results(batch)])
            run.strategy.run(lambda x: model(x, training=True), args=(batch,))

    sizes = []
    train(function, tmp_path, 3, replicas=2)
    assert sizes == [[2, 1], [1, 0], [2, 1]]
    stored = shardpoint.open_checkpoint(tmp_path)
    assert all(np.isfinite(stored[key][...]).all() for key in stored if "moving" in key)


def own(context):
    dataset = Dataset.range(22).shard(context.num_input_pipelines, context.input_pipeline_id).shuffle(9, seed=1)
    return dataset.batch(context.get_per_replica_batch_size(6))


def test_a_pipeline_on_each_worker_resumes_on_its_layout_and_starts_afresh_on_another(tmp_path):
    whole = seen(tmp_path / "whole", lambda: own, [(10, 2)])
    assert sorted(n for step in whole[:4] for share in step for n in share) == list(range(22))
    assert seen(tmp_path / "run", lambda: own, [(2, 2), (5, 2), (10, 2)]) == whole
    with pytest.raises(MismatchError, match=r"afresh_on_resize: \[input\]"):
        seen(tmp_path / "run", lambda: own, [(14, 3)])
    afresh = seen(tmp_path / "run", lambda: own, [(14, 3)], recovery={"afresh_on_resize": "input"})
    assert sorted(n for step in afresh for share in step for n in share) == list(range(22))


@pytest.mark.parametrize("how", ["experimental_distribute_dataset", "distribute_datasets_from_function"])
def test_a_distributed_iterator_is_tracked(tmp_path, how):
    def function(run):
        dataset = Dataset.range(99).shuffle(9, seed=1).batch(4)
        iterator = iter(getattr(run.strategy, how)((lambda _: dataset) if "function" in how else dataset))
        run.track(iterator=iterator)
        for _ in run.steps():
            steps.append([share.numpy().tolist() for share in run.strategy.experimental_local_results(next(iterator))])

    steps = []
    for url, stop in (("whole", 6), ("resumed", 2), ("resumed", 6)):
        train(function, tmp_path / url, stop, replicas=2)
    assert steps[:6] == steps[6:]
    assert len({n for step in steps for share in step for n in share}) == 6 * 2 * len(steps[0][0])


REFUSED = {
    r"from_generator\(function": lambda: (n for n in range(3)),
    r"add \.batch\(n\)": lambda: Dataset.range(3),
    "yields no batch": lambda: Dataset.range(3).batch(4, drop_remainder=True),
    "must return a tf.data.Dataset, not a list": lambda: lambda context: [1],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_data_is_refused_with_the_cure(tmp_path, message):
    with pytest.raises(UsageError, match=message):
        seen(tmp_path, REFUSED[message], [(2, 1)])


def test_no_bookmark_is_taken_once_a_prefetch_has_finished_with_a_shuffle(tmp_path, monkeypatch):
    def make():
        return Dataset.range(8).shuffle(8, seed=1).batch(5).unbatch().batch(1).repeat()

    whole = seen(tmp_path / "whole", make, [(32, 1)])
    monkeypatch.setattr(pipeline, "BOOKMARK_SECONDS", 0.0)
    monkeypatch.setattr(pipeline, "_BOOKMARK_SHARE", 1e9)
    assert seen(tmp_path / "resumed", make, [(15, 1), (32, 1)]) == whole


def test_a_cache_in_files_is_filled_once_whatever_a_kill_has_left(tmp_path):
    def make():
        counted = Dataset.range(8).map(lambda n: tf.py_function(lambda n: (made.append(n), n)[1], [n], tf.int64))
        return counted.cache(f"{tmp_path}/cache").batch(4)

    made = []
    for prefix in ("cache", "cache-worker-0-of-1"):
        (tmp_path / f"{prefix}_0.lockfile").write_text("Created at: 0")
    assert seen(tmp_path / "run", make, [(3, 1), (4, 1)]) == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]] * 2
    assert len(made) == 8


def test_a_buffer_that_is_too_large_to_save_is_never_serialized_whole(monkeypatch):
    """Over 2 GB, that would crash the process."""
    noise = tf.data.Dataset.range(300).map(lambda n: tf.random.stateless_uniform([250], [n, 0]))
    reading, sizes, stock = datasets.Reading(noise.shuffle(300), must_clean_up=True), [], tf.io.serialize_tensor
    next(reading)
    assert len(reading.state().numpy()) > 300_000
    monkeypatch.setattr(datasets, "_STATE_BYTES", 50_000)
    monkeypatch.setattr(tf.io, "serialize_tensor", lambda state: sizes.append(len(state)) or stock(state))
    assert reading.state() is None and sum(sizes) < 100
