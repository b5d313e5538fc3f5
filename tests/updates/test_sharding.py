"""Sharded state, with each worker of a group played in turn by this process. Updates are tested on real workers."""

import functools
import tracemalloc

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpoint
from shardpoint.errors import UsageError
from shardpoint.format.manifest import Layout, Progress
from shardpoint.format.placement import Sharded
from shardpoint.format.slices import Slice
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.objects import pages
from shardpoint.objects.resources import shard_of
from shardpoint.objects.walk import walk
from shardpoint.plan.changes import RowChanges
from shardpoint.plan.reads import ReadItem
from shardpoint.plan.reports import Sent
from shardpoint.plan.rules import Rules
from shardpoint.restoring.restore import Restore
from shardpoint.runs.reader import open_folder
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.saving.capture import Plan
from shardpoint.saving.copying import take_snapshot
from shardpoint.saving.sequence import Assembler, Save
from shardpoint.saving.snapshot import PrivateBuffer
from shardpoint.saving.steady import Steady
from shardpoint.saving.upload import files_of, upload
from shardpoint.stores.store import open_store
from shardpoint.stores.threads import in_background
from shardpoint.updates.sharded_slots import Slots, shard_optimizer
from shardpoint.updates.sharded_variables import ShardedVariables
from tests.support import arrays
from tests.support.alone import train
from tests.support.backends import intercepted
from tests.support.tensorflow import mirrored, tf


def ranks(workers):
    return [Rank(number, Layout(workers=workers, devices=1)) for number in range(workers)]


def variable_of(rank, shape, axis, initializer="zeros", seed=0):
    return ShardedVariables(Group(mirrored(1), rank), seed).make(shape, axis, initializer, "float32", True)


def objects_of(rank, shape, axis, shards_slots):
    """With no axis, the weight is replicated. The optimizer is not built."""
    with mirrored(1).scope():
        weight = keras.Variable("zeros", shape) if axis is None else variable_of(rank, shape, axis)
        optimizer = keras.optimizers.Adam()
    if shards_slots:
        shard_optimizer(optimizer)
    return {"weight": weight, "optimizer": optimizer}


def built(rank, root):
    with Slots(Group(mirrored(1), rank)).installed(), mirrored(1).scope():
        root["optimizer"].build([root["weight"]])
    return [root["weight"], *root["optimizer"].variables[2:]]


def part_for(variable, whole):
    shard = shard_of(variable)
    return whole[shard.box.index_in(Slice.whole(whole.shape))] if shard else whole


def save_by(group, roots, url):
    writer = Writer(open_store(url), Retention())
    writer.claim()
    captures = (Plan(walk(root), rank).capture(compare=True) for rank, root in zip(group, roots, strict=True))
    snapshots = [
        take_snapshot(capture, Progress(step=1), PrivateBuffer(), Steady(RowChanges.NOWHERE), True)
        for capture in captures
    ]
    save = Save(writer, Assembler("error").assemble([snapshot.report for snapshot in snapshots]))
    files = [files_of(*one) for one in zip(snapshots, save.targets, strict=True)]
    sent = in_background(lambda: [upload(writer.store, one) for one in files]).result()  # it lowers a thread's priority
    return save.commit({}, Sent.total(sent)).folder


@st.composite
def reshardings(draw):
    lengths = st.lists(st.sampled_from([1, 2, 3, 5, 7, 40, 300]), min_size=1, max_size=3)
    shape = tuple(draw(lengths.filter(lambda shape: np.prod(shape) < 1e6)))
    layouts = st.tuples(st.integers(1, 5), st.sampled_from([None, *range(len(shape))]), st.booleans())
    return shape, draw(layouts), draw(layouts)


@settings(max_examples=40)
@given(reshardings())
def test_any_layout_restores_every_element_and_slot_of_any_other(tmp_path_factory, case):
    shape, (workers, *layout), (other_workers, *other_layout) = case
    wholes, url = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32), tmp_path_factory.mktemp("run")
    roots = [objects_of(rank, shape, *layout) for rank in ranks(workers)]
    for rank, root in zip(ranks(workers), roots, strict=True):
        for variable, whole in zip(built(rank, root), wholes, strict=True):
            variable.assign(part_for(variable, whole))
    folder = save_by(ranks(workers), roots, url)

    for rank in ranks(other_workers):
        root, reader = objects_of(rank, shape, *other_layout), open_folder(open_store(url), folder)
        Restore(root, walk(root), reader, rank, Rules()).load(hold_the_rest=True)
        reader.files.stream = None  # the slots that are made later must have been read already
        for variable, whole in zip(built(rank, root), wholes, strict=True):
            assert np.array_equal(variable.numpy(), part_for(variable, whole))

    plain = objects_of(ranks(1)[0], shape, None, False)
    variables = built(ranks(1)[0], plain)
    tf.train.Checkpoint(**plain).restore(f"{url}/{folder}/state").assert_consumed()
    assert np.array_equal([variable.numpy() for variable in variables], wholes)


def test_a_restore_holds_only_its_part_of_the_slots_that_a_whole_optimizer_saved(tmp_path):
    (alone,), rank = ranks(1), ranks(4)[1]
    root = objects_of(alone, (400, 50), None, False)
    built(alone, root)
    folder = save_by([alone], [root], tmp_path)
    root = objects_of(rank, (400, 50), None, True)
    restore = Restore(root, walk(root), open_folder(open_store(tmp_path), folder), rank, Rules())
    restore.load(hold_the_rest=True)
    assert [box.shape for box, _ in restore.loader._held.values() if box.shape] == [(100, 50)] * 2


@pytest.mark.parametrize("shape", [(1024, 1024), (300, 9000)])
@pytest.mark.parametrize("axis", [0, 1])
def test_resharding_along_the_same_axis_reads_little_more_than_it_keeps(tmp_path, shape, axis):
    entry, read = arrays.save(arrays.start(tmp_path)[0], 1, {"x": np.ones(shape, np.float32)}, 4, {"x": axis}), []
    store = intercepted(open_store(tmp_path), lambda name, args, call: (read.extend(args[2:]), call())[1])
    reader = open_folder(store, entry.folder)
    for rank in range(3):
        read.clear()
        kept = reader.read("x", Sharded(shape, axis, 3).box(rank)).nbytes
        assert kept <= sum(read) <= 1.1 * kept


def test_resharding_along_another_axis_never_holds_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpoint.runs.reader._SCRATCH_BYTES", 1 << 20)
    whole = np.arange(4e6, dtype=np.float32).reshape(2000, 2000)
    entry = arrays.save(arrays.start(tmp_path)[0], 1, {"x": whole}, 4, {"x": 0})
    reader, box, out = open_folder(open_store(tmp_path), entry.folder), Slice((0, 500), (2000, 500)), whole[:, :500] * 0
    tracemalloc.start()
    reader.fill([(ReadItem("x", box), out)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == whole[:, 500:1000]).all()
    assert peak < whole.nbytes / 4


@pytest.mark.parametrize(
    "initializer",
    [
        "glorot_uniform",
        "he_normal",
        "ones",
        keras.initializers.TruncatedNormal(1.0, 0.1),
        keras.initializers.RandomNormal(-1.0, 2.0, seed=3),
        keras.initializers.RandomUniform(2.0, 3.0),
        keras.initializers.VarianceScaling(3.0, "fan_out", "untruncated_normal"),
    ],
)
def test_a_first_value_is_keras_s_for_the_whole_shape_and_the_same_on_any_layout(initializer):
    shape = (3, 700, 301)

    def first(workers, axis, seed=0):
        return np.concatenate(
            [variable_of(one, shape, axis, initializer, seed).numpy() for one in ranks(workers)], axis
        )

    whole, stock = first(1, 0), np.asarray(keras.initializers.get(initializer)(shape))
    assert all(np.array_equal(first(*layout), whole) for layout in ((4, 0), (3, 1), (2, -1)))
    quantiles = functools.partial(np.quantile, q=[0.001, 0.3, 0.5, 0.999])
    np.testing.assert_allclose(quantiles(whole), quantiles(stock), atol=0.05 * stock.std() + 1e-9)
    has_own_seed = initializer == "ones" or getattr(initializer, "seed", None) == 3
    assert np.array_equal(first(1, 0, seed=1), whole) == has_own_seed
    assert initializer == "ones" or len(np.unique(whole)) > whole.size / 2


class Lars(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * tf.norm(variable) / tf.norm(gradient), variable, learning_rate)


class Sign(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        variable.assign_sub(learning_rate * tf.sign(gradient) + 0.1 * variable)


def built_adam(run):
    optimizer = keras.optimizers.Adam()
    optimizer.build([keras.Variable([1.0])])
    run.shard_optimizer(optimizer)


def swapping_averages(run):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(run.shard_optimizer(keras.optimizers.SGD(use_ema=True)), "mse")
    run.fit(model, np.ones((2, 1)), np.ones(2), callbacks=[keras.callbacks.SwapEMAWeights()])


def applied_by_keras(run):
    weight, optimizer = run.sharded_variable((3,)), keras.optimizers.SGD()
    optimizer.build([weight])
    tf.function(lambda: run.strategy.run(lambda: optimizer.apply([tf.ones(3)], [weight])))()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: run.shard_optimizer(keras.optimizers.Lamb()), "Lamb needs a whole tensor"),
        (lambda run: run.shard_optimizer(keras.optimizers.Adafactor()), "Adafactor needs a whole tensor"),
        (lambda run: run.shard_optimizer(keras.optimizers.LossScaleOptimizer(Lars())), "Lars needs a whole tensor"),
        (lambda run: Lars().build([run.sharded_variable((3,))]), "Lars needs a whole tensor"),
        (lambda run: run.shard_optimizer("adam"), "takes a Keras 3 optimizer"),
        (built_adam, "before the optimizer is built"),
        (swapping_averages, "SwapEMAWeights needs the whole"),
        (applied_by_keras, "only run.minimize or run.fit"),
        (lambda run: run.sharded_variable((3, 2), axis=2), "has no axis 2"),
        (lambda run: run.sharded_variable((3, None)), "shape of whole numbers"),
        (lambda run: run.sharded_variable((3, 3), initializer="orthogonal"), "Orthogonal can make only a whole"),
        (lambda run: run.part(-1), "length of whole numbers"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(tmp_path, mistake, message):
    def function(run):
        with run.strategy.scope():
            mistake(run)

    with pytest.raises(UsageError, match=message):
        train(function, tmp_path)


@pytest.mark.parametrize("make", [lambda: Sign(0.1), lambda: keras.optimizers.Adam(0.1, global_clipnorm=0.1)])
def test_a_layer_that_makes_a_sharded_variable_when_it_is_built_trains_as_under_keras(tmp_path, make):
    x, found = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32), []

    class Scale(keras.layers.Layer):
        def __init__(self, make_weight):
            super().__init__()
            self.make_weight = make_weight

        def build(self, shape):
            self.weight = self.make_weight()

        def call(self, x):
            return x * self.weight

    def compiled(make_weight, optimizer):
        model = keras.Sequential([keras.Input((3,)), keras.Sequential([Scale(make_weight)])])
        model.compile(optimizer, "mse")
        return model

    def function(run):
        with run.strategy.scope():
            model = compiled(lambda: run.sharded_variable((3,), initializer="ones"), run.shard_optimizer(make()))
        run.fit(model, x, 3 * x, batch_size=4, epochs=2, shuffle=False, verbose=0)
        found.extend(model.get_weights())

    train(function, tmp_path, replicas=2)
    plain = compiled(lambda: keras.Variable(np.ones(3, np.float32)), make())
    plain.fit(x, 3 * x, batch_size=4, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(found, plain.get_weights(), atol=1e-6)
    assert shardpoint.checkpoints(tmp_path)[-1].step == 6


@pytest.mark.parametrize(
    ("shards", "megabytes", "expected"),
    [
        (True, [1200, 1000, 1040, 1080, 1000, 1080], [0, 3, 5]),
        (True, [1000, 1010, 1000, 1010, 1000, 1010], [0]),
        (True, [1000, 1000, 2000, 2000, 2000, 2000], [0, 2]),
        (False, [1000, 1040, 1080, 1120, 1160, 1200], []),
    ],
    ids=["creeping", "steady", "grown_for_good", "whole_optimizer"],
)
def test_a_sharded_run_gives_memory_back_when_it_has_grown(tmp_path, monkeypatch, shards, megabytes, expected):
    given_back_in = []

    def function(run):
        if shards:
            run.shard_optimizer(keras.optimizers.Adam())
        run.track(state=shardpoint.State())
        monkeypatch.setattr(pages, "resident_bytes", lambda: megabytes[run.step] * 10**6)
        monkeypatch.setattr(pages._LIBC, "malloc_trim", lambda _: given_back_in.append(run.step), raising=False)
        for _ in run.steps():
            pass

    train(function, tmp_path, steps=len(megabytes))
    assert given_back_in == expected
