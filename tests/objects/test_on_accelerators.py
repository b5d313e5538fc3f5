"""Variables in an accelerator's memory. XLA_CPU stands in for one, and `--device GPU:0` takes a real one."""

import ast
import os
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.adapters import private
from shardpoint.adapters.handles import read_replica
from shardpoint.format.manifest import Layout
from shardpoint.group import collectives
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.objects.tensors import RestoreBuffer, fingerprint, is_on_host
from shardpoint.saving import copying, device_room
from shardpoint.updates.branches import Branches
from shardpoint.updates.optimizers import minimize
from tests.support.alone import train
from tests.support.servers import ROOT
from tests.support.tensorflow import ON_EVERY_DEVICE, bits, default_device, mirrored, replacing, saved, tf, variables_on


@pytest.fixture
def device(request):
    return request.config.getoption("--device") or "device:XLA_CPU:0"


def ops_of(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    bodies = [graph.node, *(one.node_def for one in graph.library.function)]
    return [(node, {one.name: one for one in body}) for body in bodies for node in body]


def test_every_dtype_comes_back_and_tensorflow_reads_it(device, tmp_path, monkeypatch):
    monkeypatch.setattr("shardpoint.plan.writes.FILE_BYTES", 1 << 20)  # so that tensors are fetched in parts
    values = np.random.default_rng(0).normal(size=(3, 700, 501)) * 100
    with variables_on(device):
        given = {dtype: tf.Variable(tf.cast(values, dtype), dtype=dtype) for dtype in ON_EVERY_DEVICE}
        fresh = {dtype: tf.Variable(tf.zeros(values.shape, dtype), dtype=dtype) for dtype in ON_EVERY_DEVICE}
    assert not any(is_on_host(read_replica(one)) for one in given.values())
    prefix = saved(tmp_path, given)
    shardpoint.restore(fresh, tmp_path)
    assert bits(fresh.values()) == bits(given.values())
    stock = tf.train.load_checkpoint(prefix).get_tensor("float32/.ATTRIBUTES/VARIABLE_VALUE")
    assert (stock == values.astype(np.float32)).all()


@pytest.mark.parametrize("dtype", ON_EVERY_DEVICE)
def test_a_fingerprint_notices_any_element(device, dtype):
    def on_device(*ones):
        values = np.zeros((2, 300_000))
        values.flat[list(ones)] = 1
        with variables_on(device):
            return fingerprint(read_replica(tf.Variable(tf.cast(values, dtype), dtype=dtype)))

    assert on_device(5) == on_device(5)
    assert len({on_device(), on_device(0), on_device(1), on_device(300_000), on_device(599_999)}) == 5


def test_a_save_after_sparse_updates_takes_little_of_the_devices_memory(device, tmp_path):
    """A copy of the table would make it 1 or more. The pieces that a save works on make it about 0.35."""
    program = [sys.executable, "-m", "tests.objects.device_memory", device, tmp_path]
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # or glibc keeps what is freed, for each thread
    assert float(subprocess.check_output(program, cwd=ROOT, env=environment)) < 0.7
    stored = tf.train.load_checkpoint(shardpoint.checkpoints(tmp_path)[-1].prefix)
    assert stored.get_tensor("table/.ATTRIBUTES/VARIABLE_VALUE")[:9, 0].tolist() == [0, 1, 0, 0, 0, 0, 0, 1, 0]


def test_a_read_after_sparse_updates_is_no_copy_and_still_fixes_the_value(monkeypatch, request):
    """A CPU has the kernels that a GPU has for this, and XLA_CPU has not."""
    if request.config.getoption("--device"):
        pytest.skip("it compares addresses, so its variable must be in the host's memory")
    monkeypatch.setattr("shardpoint.adapters.handles.is_host", lambda device: False)
    with tf.device("CPU:0"):
        table, update = tf.Variable(tf.zeros((9, 2))), tf.IndexedSlices(tf.ones((1, 2)), tf.constant([7]))
    table.scatter_add(update)
    first, second = (private.host_view(read_replica(table)) for _ in range(2))
    table.scatter_add(update)
    assert np.shares_memory(first, second)
    assert (first[7, 0], table[7, 0]) == (1, 2)


@pytest.mark.parametrize("has_room", [True, False])
def test_training_goes_on_during_the_fetch_if_the_device_has_room(device, tmp_path, monkeypatch, has_room):
    with variables_on(device):
        variable, released, copy = tf.Variable(tf.zeros(1000)), threading.Event(), copying._Copying._copy
    monkeypatch.setattr(device_room, "_spare_bytes", lambda device: 4000 if has_room else 3999)

    def save_and_train():
        checkpointer.save(2, {"v": variable})
        variable.assign_add(tf.ones(1000))

    with shardpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"v": variable})
        variable.assign_add(tf.ones(1000))
        checkpointer.wait()
        monkeypatch.setattr(copying._Copying, "_copy", lambda *args: (released.wait(), copy(*args)))
        (training := threading.Thread(target=save_and_train)).start()
        training.join(60 if has_room else 0.5)
        went_on = not training.is_alive()
        released.set()
        training.join()
    assert went_on == has_room
    assert set(shardpoint.open_checkpoint(tmp_path)["v/.ATTRIBUTES/VARIABLE_VALUE"][...].tolist()) == {1}


def test_a_gpus_room_is_its_limit_less_its_peak(monkeypatch):
    assert private.memory_limits()["/device:CPU:0"] > 0
    monkeypatch.setattr(device_room, "_limits", lambda: {"/device:GPU:1": 1000})
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda name: {"GPU:1": {"peak": 500}}[name])
    gpu, tpu, xla = (f"/job:worker/replica:0/task:3/device:{kind}:1" for kind in ("GPU", "TPU", "XLA_CPU"))
    assert [device_room.has_room(held) for held in ({gpu: 300}, {gpu: 301}, {tpu: 1}, {xla: 1})] == [True, *[False] * 3]


@pytest.mark.parametrize("kind", ["arrays", "pipeline", "pipeline of each worker"])
def test_batches_are_on_the_device_before_the_step_asks_for_them(device, tmp_path, kind):
    columns, found = {"x": np.ones((4, 3), np.float32), "text": np.array(list("abcd"))}, []

    def function(run):
        pipeline = tf.data.Dataset.from_tensor_slices(columns).batch(2)
        given = {"arrays": (columns, 2), "pipeline": (pipeline,), "pipeline of each worker": (lambda _: pipeline,)}
        run.track(state=shardpoint.State())
        found.extend({name: is_on_host(part) for name, part in batch.items()} for batch in run.batches(*given[kind]))

    with default_device(device):
        train(function, tmp_path, steps=2)
    assert found == [{"x": False, "text": True}] * 2


def test_only_the_hosts_memory_can_be_written_to(device):
    with default_device(device):
        on_device, buffer = tf.ones(3) + 1, RestoreBuffer.allocate("float32", (100_000,))
        buffer.array[:] = 7
        assert float(tf.reduce_min(buffer.finished())) == 7
    with pytest.raises(ValueError, match="is in the memory of"):
        private.writable_view(on_device)
    with pytest.raises(ValueError, match="read-only"):
        private.host_view(on_device)[0] = 1


def fitting(results, calls):
    """The kernel is too large to be read into zeros. The rate is so high that the first epoch of a call is its best."""
    x = np.random.default_rng(0).normal(size=(8, 200)).astype(np.float32)

    def function(run):
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(200)])
            model.compile(keras.optimizers.SGD(5.0, momentum=0.5), "mse")
        for _ in range(calls):
            best = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
            run.fit(model, x, x, batch_size=8, epochs=3, shuffle=False, callbacks=[best], verbose=0)
        results.append(model.get_weights())

    return function


@pytest.mark.parametrize("calls", [1, 2])
def test_a_resume_of_fit_gives_the_weights_and_the_best_weights_back(device, tmp_path, calls):
    results = []
    with default_device(device):
        train(fitting(results, calls), tmp_path / "whole")
        for steps in (3 * calls - 1, None):
            train(fitting(results, calls), tmp_path / "resumed", steps)
    assert np.abs(results[0][0]).min() > 0
    for expected, found in zip(results[0], results[-1], strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_slot_that_is_made_after_the_restore_gets_its_value(device, tmp_path):
    def trained(steps):
        weight, optimizer = keras.Variable(np.zeros(50_000, np.float32)), keras.optimizers.SGD(1.0, momentum=0.5)
        with shardpoint.Checkpointer(tmp_path) as checkpointer:
            checkpointer.restore({"weight": weight, "optimizer": optimizer})
            optimizer.apply([tf.ones(50_000)], [weight])
            checkpointer.save(steps, {"weight": weight, "optimizer": optimizer})
        return set(weight.numpy().tolist())

    with default_device(device):
        assert [trained(1), trained(2)] == [{-1.0}, {-2.5}]


def test_one_package_runs_all_collectives():
    for path in (path for folder in ("shardpoint", "workers") for path in (ROOT / folder).rglob("*.py")):
        calls = (node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        methods = {ast.unparse(call) for call in calls if isinstance(call, ast.Attribute)}
        found = {one for one in methods if one.endswith((".all_reduce", ".all_gather", "strategy.reduce", "reduce_to"))}
        assert not found or path.parent.name == "group", (path, found)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "bfloat16", "float16", "float64", "complex64"])
def test_collectives_carry_only_what_a_gpu_takes(dtype, monkeypatch):
    strategy, carried = mirrored(3), []

    def noting(stock):
        def call(self, *arguments, **options):
            carried.extend(one.dtype for one in tf.nest.flatten(arguments, True) if isinstance(one, tf.Tensor))
            return stock(self, *arguments, **options)

        return call

    value = tf.cast(tf.constant([1, 2]), dtype)
    with (
        replacing(tf.distribute.ReplicaContext, "all_reduce", noting),
        replacing(tf.distribute.ReplicaContext, "all_gather", noting),
        replacing(type(strategy), "reduce", noting),
    ):
        on_replicas = strategy.run(lambda: [*collectives.all_sum([value]), collectives.all_gather(value)])
        results = [
            *strategy.experimental_local_results(on_replicas)[0],
            Group(strategy, Rank(0, Layout(workers=2, devices=3))).add_up(value.numpy()),
        ]
    assert [np.asarray(one).tolist() for one in results] == [[3, 6], [1, 2] * 3, [1, 2]]
    assert {tf.as_dtype(one.dtype) for one in results} == {value.dtype}
    assert len(carried) == 9
    assert not {tf.int32, tf.bfloat16} & set(carried)


@pytest.mark.parametrize(
    "make",
    [
        keras.optimizers.SGD,
        lambda: keras.optimizers.SGD(momentum=0.9, nesterov=True),
        lambda: keras.optimizers.RMSprop(centered=True),
        lambda: keras.optimizers.Adam(global_clipnorm=1.0),
        lambda: keras.optimizers.Adagrad(clipnorm=1.0),
        lambda: keras.optimizers.AdamW(gradient_accumulation_steps=2),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam()),
        keras.optimizers.Ftrl,
        keras.optimizers.Lion,
    ],
)
def test_no_replica_adds_repeated_rows_with_an_op_that_uses_atomics(make):
    strategy = mirrored(2)
    with strategy.scope():
        layer, optimizer = keras.layers.Embedding(9, 3), make()
        layer.build()
        optimizer.build(layer.weights)
    branches = Branches(Group(strategy, Rank(0, Layout(workers=1, devices=2))))

    def step(ids):
        with tf.GradientTape() as tape:
            losses = layer(ids) ** 2
        minimize(branches, optimizer, losses, layer.weights, tape, None)

    def source(node, body, position):
        while (node := body[node.input[position].partition(":")[0]]).op in ("Identity", "Cast"):
            position = 0
        return node.op

    ops = ops_of(tf.function(lambda ids: strategy.run(step, (ids,))), tf.TensorSpec([None], tf.int32))
    atomic = [(node, body) for node, body in ops if node.op == "UnsortedSegmentSum" or "Scatter" in node.op]
    of_floats = [(node, body) for node, body in atomic if node.attr["T"].type not in (tf.int32, tf.bool)]
    assert {source(node, body, 1) for node, body in of_floats} == {"Unique"}
