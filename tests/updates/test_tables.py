"""A table is trained as plain Keras trains an Embedding, at the cost of its batch."""

import functools

import keras
import numpy as np
import pytest

import shardpoint
from tests.programs import tables
from tests.programs.notes import local
from tests.support.alone import train
from tests.support.forked import forked
from tests.support.tensorflow import replacing, saved, tf

by_plain_keras = functools.cache(tables.by_plain_keras)
CASES = ["Adagrad", "Adagrad clipnorm", "Adagrad global_clipnorm", "Adagrad clipvalue", "Adam"]
MORE = [
    "SGD",
    "SGD clipnorm",
    "Adagrad scaled",
    "Adagrad weight_decay",
    "Adam clipnorm",
    "Adam global_clipnorm",
    "Adam clipvalue",
]


@pytest.mark.parametrize(("is_sharded", "replicas"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("case", [*CASES, *(pytest.param(one, marks=pytest.mark.soak) for one in MORE)])
def test_repeated_ids_give_what_plain_keras_gives(tmp_path, case, is_sharded, replicas):
    def function(run):
        model = tables.fitted(run, functools.partial(tables.bag, run) if is_sharded else tables.plain_table, case)
        found.extend(map(local, model.weights))

    found = []
    train(function, tmp_path, replicas=replicas)
    for ours, theirs in zip(found, by_plain_keras(case), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)


@pytest.mark.parametrize(("count", "devices"), [(3, 1), pytest.param(2, 2, marks=pytest.mark.soak)])
def test_workers_that_own_the_rows_give_what_plain_keras_gives(tmp_path, count, devices):
    notes, first = forked("tables:spread_bags", tmp_path, count, devices), tables.FIRST.value
    rows = np.concatenate([note["rows"] for note in notes])[: tables.ROWS]
    np.testing.assert_allclose(rows, by_plain_keras("Adagrad")[0], atol=2e-6)
    for rank, note in enumerate(notes):
        expected = [first[[22, 22, 1]].mean(0), np.zeros(3), first[7 * rank] * bool(rank)]
        np.testing.assert_allclose(note["vectors"], [expected] * 2, atol=1e-6)


def peak_bytes():
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize(
    ("is_sharded", "replicas", "optimizer"),
    [
        (False, 1, lambda name: keras.optimizers.Adagrad(global_clipnorm=1.0, name=name)),
        (False, 2, shardpoint.LazyAdam),
        (True, 1, keras.optimizers.Adagrad),
    ],
)
@pytest.mark.not_on_xla("its compiler takes no message of an assertion")
def test_no_update_reads_or_makes_a_tensor_of_the_tables_size(tmp_path, is_sharded, replicas, optimizer):
    """After a sparse write, TensorFlow copies a whole variable for each plain read."""

    def noting(stock):
        def make(graph, *args, **kwargs):
            made.append(op := stock(graph, *args, **kwargs))
            return op

        return make

    def function(run):
        with run.strategy.scope():
            table = shardpoint.ShardedEmbedding(run, 999, 32) if is_sharded else keras.layers.Embedding(999, 32)
            model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
            model.compile(optimizer(name="rule"), "mse")
        with replacing(tf.Graph, "_create_op_internal", noting):
            run.fit(model, np.arange(8), np.ones(8), batch_size=8, verbose=0)

    made = []
    train(function, tmp_path, replicas=replicas)
    of_updates = [op for op in made if "rule" in op.name]
    assert "DisableCopyOnRead" in {op.type for op in of_updates}
    assert [
        op.name for op in of_updates if any(one.shape.rank == 2 and one.shape[0] == 999 for one in op.outputs)
    ] == []


@pytest.mark.parametrize("amsgrad", [False, True])
def test_lazy_adam_is_adam_on_the_rows_of_each_gradient(amsgrad):
    lazy, dense = (keras.Variable(np.ones((3, 2), np.float32)) for _ in range(2))
    optimizers = shardpoint.LazyAdam(0.1, amsgrad=amsgrad), keras.optimizers.Adam(0.1, amsgrad=amsgrad)
    for ids, scale in (([0, 1, 0], 1.0), ([0, 0, 0], -0.01)):
        gradient = tf.IndexedSlices(scale * tf.constant([[1.0, 2], [3, 4], [5, 6]]), tf.constant(ids), (3, 2))
        before = lazy.numpy()
        optimizers[0].apply([gradient], [lazy])
        optimizers[1].apply([tf.convert_to_tensor(gradient)], [dense])
    np.testing.assert_allclose(lazy[0], dense[0], rtol=1e-6)
    assert (lazy.numpy()[1:] == before[1:]).all()
    assert (dense.numpy()[1] != before[1]).all()


@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_lazy_adam_stays_lazy_when_it_clips_in_a_plain_fit(clipping):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(3, 2)])
    model.compile(shardpoint.LazyAdam(0.1, **{clipping: 0.01}), "mse", jit_compile=False)
    found = []
    for row in (1, 0):
        model.fit(np.array([row, row]), np.ones((2, 2)), verbose=0)
        found.append(model.get_weights()[0])
    assert (found[0] != found[1]).all(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize("ids", [np.array([[1, 0], [2, 2]]), tf.ragged.constant([[1], [], [2, 0]])])
def test_outside_a_run_it_gives_the_vectors_and_the_mask_of_an_embedding(ids):
    ours = shardpoint.ShardedEmbedding(None, tables.ROWS, tables.WIDTH, initializer=tables.FIRST, mask_zero=True)
    theirs = tables.plain_table()[0]
    found, expected = shardpoint.ShardedEmbedding.from_config(ours.get_config())(ids), theirs(ids)
    assert found.numpy().shape == expected.numpy().shape
    assert tf.reduce_all(found == expected)
    assert tf.reduce_all(found._keras_mask == expected._keras_mask)


@pytest.mark.parametrize(
    ("combiner", "mask_zero", "expected"),
    [("sum", False, 6), ("sum", True, 5), ("mean", False, 2), ("mean", True, 2.5)],
)
def test_a_bag_is_the_same_whether_dense_ragged_or_sparse(combiner, mask_zero, expected):
    first = keras.initializers.Constant([[1.0], [2.0], [3.0]])
    table = shardpoint.ShardedEmbedding(None, 3, 1, initializer=first, mask_zero=mask_zero, combiner=combiner)
    ragged = tf.ragged.constant([[0, 1, 2], []])
    assert table(np.array([[0, 1, 2]])).numpy().tolist() == [[expected]]
    for ids in (ragged, ragged.to_sparse()):
        assert table(ids).numpy().tolist() == [[expected], [0]]
    assert table(keras.Input((None,), dtype="int64", ragged=True)).shape == (None, 1)
    by_step = tf.ragged.constant([[[0, 1, 2], []], [[], [0, 1, 2]]]).to_sparse()
    assert table(by_step).numpy().tolist() == [[[expected], [0]], [[0], [expected]]]


@pytest.mark.parametrize(
    "restore", [shardpoint.restore, lambda root, prefix: tf.train.Checkpoint(**root).restore(prefix)]
)
@pytest.mark.parametrize("order", [1, -1])
def test_its_checkpoint_fits_an_embedding_and_the_other_way_round(tmp_path, order, restore):
    layers = [shardpoint.ShardedEmbedding(None, 5, 2), keras.layers.Embedding(5, 2)][::order]
    stored, fresh = (keras.Sequential([keras.Input((), dtype="int64"), layer]) for layer in layers)
    restore({"model": fresh}, saved(tmp_path, {"model": stored})).assert_consumed()
    assert (fresh.get_weights()[0] == stored.get_weights()[0]).all()
