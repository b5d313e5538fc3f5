"""The private behaviour of TensorFlow that the design rests on. A release that moves it fails here first."""

import numpy as np
import pytest

from shardpoint.adapters import private
from shardpoint.adapters.handles import Reader, assign, read_replica
from shardpoint.format.dtypes import DTYPES
from shardpoint.objects.tensors import RestoreBuffer
from tests.support.tensorflow import knows_dtype, mirrored, tf


def address(tensor):
    return private.host_view(tensor).ctypes.data


@pytest.mark.parametrize("read", [read_replica, lambda variable: Reader({"": [variable]}).read()[""][0]])
def test_a_read_moves_no_bytes_and_a_write_leaves_it_alone(read):
    variable = tf.Variable(tf.ones(1000))
    held = [read(variable)]
    assert address(held[0]) == address(read(variable))
    variable.assign_add(tf.ones(1000))
    for _ in range(2):  # the first sparse update changes how the variable is read
        held.append(read(variable))
        variable.scatter_add(tf.IndexedSlices([1.0], [5]))
    assert [private.host_view(tensor).max() for tensor in held] == [1, 2, 3]


def test_many_replicas_are_read_in_their_order():
    variables = []
    for number in range(600):
        with tf.device(f"CPU:{number % 2}"):
            variables.append(tf.Variable(number, dtype=["int32", "float32", "int64"][number % 3]))
    tensors = Reader({"all": variables}).read()["all"]
    assert [int(tensor) for tensor in tensors] == list(range(600))
    assert [tensor.device for tensor in tensors] == [variable.device for variable in variables]


@pytest.mark.parametrize("size", [3, 50_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "int64"])
def test_a_variable_adopts_the_tensor_that_was_read_into(dtype, size):
    variable, buffer = tf.Variable(tf.zeros(size, dtype)), RestoreBuffer.allocate(dtype, (size,))
    buffer.array[:] = 7
    assign((variable,), buffer.finished())
    assert address(read_replica(variable)) == buffer.array.ctypes.data
    assert np.all(variable.numpy() == 7)


def test_a_small_tensor_shares_no_memory_with_its_array():
    memory = np.zeros(100, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][:24].view(np.float32).reshape(2, 3)  # aligned, so TensorFlow can use it
    tensor = private.eager_copy(array, tf.float32)
    array += 1
    assert private.shape_of(tensor) == (2, 3)
    assert not tensor.numpy().any()


def test_a_lone_worker_has_a_replica_on_each_of_its_cpu_devices():
    with private.cpu_replicas(2):
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert strategy.num_replicas_in_sync == 2


def test_the_dtype_numbers_are_tensorflows():
    known = [name for name in DTYPES if knows_dtype(name)]
    assert len(known) >= len(DTYPES) - 1
    assert [tf.as_dtype(DTYPES[name].number).name for name in known] == known
    assert all(dtype.itemsize == dtype.numpy.itemsize for dtype in DTYPES.values())


def test_a_component_leads_to_its_strategy():
    strategy = mirrored(2)
    with strategy.scope():
        variable = tf.Variable(1.0)
    assert private.strategy_of(private.components(variable)[1]) is strategy
    assert not private.spans_workers(strategy)
