"""Random numbers in a tf.data pipeline are new for each element and pass, and the same after a resume."""

import functools

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.data import pipeline
from tests.support.alone import train
from tests.support.tensorflow import tf

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
uniform = tf.random.uniform


def batches(url, make, *stops, **config):
    def function(run):
        run.track(state=shardpoint.State())
        seen.extend(batch.numpy() for batch in run.batches(make()))

    seen = []
    for stop in stops:
        train(function, url, stop, **config)
    return np.concatenate(seen)


def mapped(function, **options):
    return Dataset.range(8).map(lambda _: tf.cast(function(), tf.float32), num_parallel_calls=4, **options)


def in_a_loop():
    values = tf.map_fn(lambda _: uniform([]), tf.zeros(3))
    return tf.stack(tf.unstack(values, 3))


def twice(function):
    return lambda: tf.stack([function(), function()])


def with_layer():
    layer = keras.layers.RandomBrightness(0.5, value_range=(0, 1e3))
    return mapped(twice(lambda: layer(tf.fill([1, 1, 1], 500.0))[0, 0, 0]))


def two_views(view):
    return Dataset.zip(view(), view()).map(lambda a, b: tf.stack([a, b]))


def one_layer_in_two_stages():
    layer = keras.layers.RandomBrightness(0.5, value_range=(0, 1e3), seed=1)
    return two_views(lambda: mapped(lambda: layer(tf.fill([1, 1, 1], 500.0))[0, 0, 0]))


def with_generator():
    generator = tf.random.Generator.from_seed(1)
    return mapped(twice(lambda: generator.normal([])))


def box():
    begin, size, _ = tf.image.sample_distorted_bounding_box([9999, 9999, 1], [[[0.0, 0, 1, 1]]])
    return (begin[0] * 997 + size[1]) % (1 << 23)


DRAWING = {
    "a parallel map": lambda: mapped(twice(lambda: uniform([]))),
    "in any order": lambda: mapped(lambda: uniform([]), deterministic=False),
    "a seed of its own": lambda: mapped(lambda: uniform([], seed=3)),
    "whole numbers": lambda: mapped(lambda: uniform([], maxval=1 << 23, dtype=tf.int32)),
    "distributions": lambda: mapped(
        lambda: tf.stack(
            [tf.random.normal([]), tf.random.truncated_normal([]), *tf.unstack(tf.random.gamma([], [2.0, 3]))]
        )
    ),
    "Poisson": lambda: mapped(lambda: tf.reduce_sum(tf.random.poisson([3], 50.0) * [1, 100, 10_000])),
    "a choice": lambda: mapped(lambda: tf.random.categorical(tf.zeros([1, 1 << 17]), 1)[0, 0]),
    "a shuffled tensor": lambda: mapped(lambda: tf.reduce_sum(tf.random.shuffle(tf.range(99))[:3] * [1, 100, 10_000])),
    "a box": lambda: mapped(box),
    "a function that is called twice": lambda: mapped(twice(tf.function(lambda: uniform([])))),
    "branches": lambda: mapped(lambda: tf.stack([(u := uniform([])), tf.cond(u > 0.5, *[lambda: uniform([])] * 2)])),
    "cases": lambda: mapped(lambda: tf.switch_case(uniform([], 0, 3, tf.int32), [lambda: uniform([])] * 3)),
    "a loop": lambda: mapped(in_a_loop),
    "a Keras layer": with_layer,
    "Keras's global stream": lambda: mapped(twice(lambda: keras.random.uniform([]))),
    "a generator": with_generator,
    "two views": lambda: two_views(lambda: mapped(lambda: uniform([]))),
    "one layer in two stages": one_layer_in_two_stages,
    "repeated": lambda: mapped(lambda: uniform([])).take(4).repeat(2),
    "endless": lambda: mapped(lambda: uniform([])).repeat(),
    "scan": lambda: Dataset.range(8).scan(0.0, lambda total, _: (total + 1, uniform([]))),
    "within interleave": lambda: Dataset.range(4).interleave(
        lambda _: Dataset.range(2).map(lambda _: uniform([])), num_parallel_calls=2
    ),
    "a shuffle within flat_map": lambda: Dataset.range(4).flat_map(
        lambda _: Dataset.range(99_999).shuffle(99_999).take(2)
    ),
    "filter": lambda: Dataset.range(1 << 30).filter(lambda _: uniform([]) < 0.002).take(8),
}


@pytest.mark.parametrize("name", DRAWING)
def test_draws_never_repeat_and_are_the_same_after_a_resume(tmp_path, monkeypatch, caplog, name):
    def make():
        return DRAWING[name]().batch(4)

    whole = batches(tmp_path / "whole", make, 6)
    assert len(np.unique(whole)) == whole.size >= 24
    monkeypatch.setattr(pipeline, "BOOKMARK_SECONDS", 30.0 * (len(name) % 2))  # half of them resume from a bookmark
    np.testing.assert_array_equal(batches(tmp_path / "resumed", make, 3, 6), whole)
    assert not [one for one in caplog.records if one.name == "shardpoint"]


def test_draws_follow_their_distribution_and_the_runs_seed(tmp_path):
    def make():
        return (
            Dataset.range(4000).map(lambda _: tf.random.normal([2], 3.0, 2.0), num_parallel_calls=AUTOTUNE).batch(4000)
        )

    values = batches(tmp_path / "0", make, 1)
    assert (values.mean(), values.std(), np.corrcoef(values.T)[0, 1]) == pytest.approx((3, 2, 0), abs=0.08)
    assert not np.array_equal(batches(tmp_path / "1", make, 1, seed=1), values)


def seeded_layers():
    layers = [keras.layers.RandomBrightness(0.5, value_range=(0, 1e3), seed=42) for _ in range(2)]
    return mapped(lambda: tf.stack([layer(tf.fill([1, 1, 1], 500.0))[0, 0, 0] for layer in layers]))


PAIRED = {
    "ops": lambda: mapped(twice(lambda: uniform([], seed=0))),
    "ops of two stages": lambda: two_views(lambda: mapped(lambda: uniform([], seed=0))),
    "layers": seeded_layers,
}


@pytest.mark.parametrize("name", PAIRED)
def test_draws_that_have_one_seed_stay_alike_as_for_an_image_and_its_mask(tmp_path, name):
    images, masks = batches(tmp_path, lambda: PAIRED[name]().batch(8), 2).T
    assert list(images) == list(masks)
    assert len(set(images)) == 16


def test_an_op_that_has_no_stateless_form_still_draws_anew_in_each_pass(tmp_path):
    def sampled():
        return tf.random.uniform_candidate_sampler(tf.constant([[0]], tf.int64), 1, 2, False, 1 << 23)[0]

    first, second = batches(tmp_path, lambda: mapped(sampled).batch(8), 2).reshape(2, -1)
    assert list(first) != list(second)


def test_a_pipeline_that_the_program_reads_itself_draws_anew_and_can_be_tracked(tmp_path):
    def function(run):
        data = Dataset.range(30).map(lambda _: uniform([]))
        assert len({float(one) for _ in range(2) for one in data}) == 60
        run.track(iterator=(iterator := iter(data)))
        seen.extend(float(next(iterator)) for _ in run.steps())

    seen = []
    for url, stop in (("whole", 20), ("resumed", 11), ("resumed", 20)):
        train(function, tmp_path / url, stop)
    assert seen[:20] == seen[20:]
    assert len(set(seen)) == 20


def test_a_preview_changes_neither_the_order_nor_the_draws(tmp_path):
    def make(previews):
        if previews:
            list(mapped(lambda: uniform([])))
        data = Dataset.range(8).shuffle(8, seed=1).map(lambda n: tf.cast(n, tf.float32) + uniform([])).batch(4)
        list(data.take(previews))
        return data

    assert list(batches(tmp_path / "with", lambda: make(1), 4)) == list(
        batches(tmp_path / "without", lambda: make(0), 4)
    )


def test_a_split_that_a_cache_freezes_is_the_one_that_the_program_sees(tmp_path):
    def make():
        tagged = Dataset.range(40).map(lambda n: (n, uniform([]) < 0.5)).cache()
        held_out.extend(int(n) for n, is_trained in tagged if not is_trained)
        return tagged.filter(lambda n, is_trained: is_trained).map(lambda n, _: n).batch(40)

    held_out = []
    assert sorted([*batches(tmp_path, make, 1), *held_out]) == list(range(40))


def test_a_split_that_the_program_has_cached_or_seeded_stays_the_same_in_each_pass(tmp_path):
    def cached():
        data = Dataset.range(40).shuffle(40).cache()
        list(data)
        return data.take(30), data.skip(30)

    def seeded():
        data = Dataset.range(40)
        return data.filter(lambda _: uniform([], seed=1) < 0.75), data.filter(lambda _: uniform([], seed=1) >= 0.75)

    def make():
        trained, others = split()
        held_out[:] = map(int, others)
        return trained.batch(40)

    held_out = []
    for split in (cached, seeded):
        assert sorted([*set(batches(tmp_path / split.__name__, make, 3)), *held_out]) == list(range(40))


def test_a_stage_that_takes_no_keys_and_a_very_long_pipeline_resume_exactly(tmp_path):
    def make():
        data = functools.reduce(Dataset.concatenate, [Dataset.range(8).shuffle(8), *[Dataset.range(0)] * 500])
        return data.group_by_window(lambda n: n * 0, lambda _, window: window.shuffle(8).batch(2), 8)

    assert list(batches(tmp_path / "resumed", make, 2, 4)) == list(batches(tmp_path / "whole", make, 4))
