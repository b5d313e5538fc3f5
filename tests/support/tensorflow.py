"""TensorFlow with three logical CPU devices, for real distributed variables in the tests' own process."""

import functools

import numpy as np
import tensorflow as tf

from shardpoint import Checkpointer, checkpoints

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)

for gpu in tf.config.list_physical_devices("GPU"):  # the workers of a test need most of its memory
    tf.config.experimental.set_memory_growth(gpu, True)

ON_EVERY_DEVICE = ("float16", "bfloat16", "float32", "float64", "int64", "bool", "complex64")


@functools.cache
def mirrored(replicas):
    tf.distribute.MirroredStrategy._collective_key_base = 1000 * replicas  # or groups of two sizes would share a key
    return tf.distribute.MirroredStrategy([f"CPU:{number}" for number in range(replicas)])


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
