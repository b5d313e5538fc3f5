"""TensorFlow with three logical CPU devices, for real distributed variables in the tests' own process."""

import contextlib
import functools
import threading

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended
from tensorflow.python.eager import context

from shardpoint import Checkpointer, checkpoints
from shardpoint.adapters import gather_order, private
from tests.support.pretend import replacing

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)

# Keras would take the tests' XLA_CPU for an accelerator, and compile each plain model.fit. XLA draws other numbers.
keras.Model._resolve_auto_jit_compile = lambda model: False

for gpu in tf.config.list_physical_devices("GPU"):  # the workers of a test need most of its memory
    tf.config.experimental.set_memory_growth(gpu, True)

ON_EVERY_DEVICE = ("float16", "bfloat16", "float32", "float64", "int64", "bool", "complex64")


_default_devices = ["CPU:0"]


def mirrored(replicas):
    """A lone replica is on the default device. Only CPUs can stand in for several."""
    return _mirrored((_default_devices[-1],) if replicas == 1 else tuple(f"CPU:{n}" for n in range(replicas)))


@functools.cache
def _mirrored(devices):
    tf.distribute.MirroredStrategy._collective_key_base = 1000 * len(devices)  # or two groups would share a key
    strategy = tf.distribute.MirroredStrategy(devices)
    if len(devices) > 1:
        gather_order.install(strategy)
    return strategy


@functools.cache
def _asks_to_be_compiled(function_name):
    return context.context().get_function_def(function_name).attr["_XlaMustCompile"].b


@contextlib.contextmanager
def default_device(device):
    """As beside a GPU: on every thread, variables and ops that name no device are placed on this one."""

    def on_device(stock):
        def run(thread):
            with tf.device(device):
                stock(thread)

        return run

    def op_by_op(stock):  # on an XLA device, TensorFlow would compile every function, with its strings and datasets
        def call(own, name, *args, **kwargs):
            with contextlib.nullcontext() if _asks_to_be_compiled(name) else tf.device(None):
                return stock(own, name, *args, **kwargs)

        return call

    def on_host(stock):  # a GPU draws the numbers that the host draws, and XLA draws others
        def draw(*args, **kwargs):
            with tf.device(private.HOST if tf.executing_eagerly() else ""):
                return stock(*args, **kwargs)

        return draw

    def fetching_to_host(stock):  # which Keras's own evaluate needs, as TensorFlow cannot prefetch to an XLA device
        return lambda own, options=None: stock(own, options or tf.distribute.InputOptions(False))

    with (
        replacing(tf.random, "stateless_uniform", on_host),
        replacing(tf.random, "stateless_normal", on_host),
        replacing(tf.nn.experimental, "stateless_dropout", on_host),
        replacing(MirroredExtended, "_input_workers_with_options", fetching_to_host),
        replacing(threading.Thread, "run", on_device),
        replacing(context.Context, "call_function", op_by_op),
        tf.device(device),
    ):
        _default_devices.append(device)
        try:
            yield
        finally:
            _default_devices.pop()


def knows_dtype(name):
    """The oldest supported TensorFlow lacks the newest."""
    try:
        return bool(tf.as_dtype(name))
    except TypeError:
        return False


def variables_on(device):
    def create(next_creator, **arguments):
        first = arguments["initial_value"]
        dtype = arguments.get("dtype") or (None if callable(first) else tf.convert_to_tensor(first).dtype)
        is_number = dtype is not None and tf.as_dtype(dtype).name in ON_EVERY_DEVICE
        if tf.distribute.has_strategy() or not is_number or not tf.executing_eagerly():
            return next_creator(**arguments)
        with tf.device(device):
            return next_creator(**arguments)

    return tf.variable_creator_scope(create)


def saved(url, root, step=1):
    """Gives the prefix."""
    with Checkpointer(url) as checkpointer:
        checkpointer.save(step, root)
    return checkpoints(url)[-1].prefix


def bits(variables):
    """Of each local replica."""
    values = (getattr(variable, "_value", variable) for variable in variables)
    return [[np.asarray(copy).tobytes() for copy in getattr(value, "_values", [value])] for value in values]


@contextlib.contextmanager
def running_ops():
    """Gives a set that afterwards has the types of the ops that ran within the block."""
    types = set()
    context.enable_run_metadata()
    try:
        yield types
        graphs = (graph for one in context.export_run_metadata().function_graphs for graph in one.partition_graphs)
        types.update(node.op for graph in graphs for node in graph.node)
    finally:
        context.disable_run_metadata()
