"""The one place where the strategy is chosen."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shardpoint.adapters import cluster, gather_order, private
from shardpoint.errors import UsageError
from shardpoint.protocol.config import Config


def _tpu_strategy() -> Any:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except tf.errors.OpError as error:
        raise UsageError(
            "TensorFlow cannot start this host's TPUs. Its plain wheel has no TPU kernels: install Shardpoint's [tpu] "
            f"extra on every node, as docs/clusters.md shows. TensorFlow says: {error.message[:300]}"
        ) from error
    return tf.distribute.TPUStrategy(resolver)


def make_strategy(config: Config, seat: int, address: str, threads: int | None) -> Any:
    """Makes the strategy, which must come before TensorFlow's first op in this process. It needs no peers."""
    devices = config.workers
    os.environ.pop("TF_CONFIG", None)
    if threads:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    if devices.tpus:
        return _tpu_strategy()
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) != devices.gpus:
        raise UsageError(
            f"Ray gave this worker {devices.gpus} GPUs, and TensorFlow can use {len(gpus)}. Install "
            "tensorflow[and-cuda] on every node, and check the driver"
        )
    for gpu in gpus:  # the program's own call comes too late to change this, and raises unless it changes nothing
        tf.config.experimental.set_memory_growth(gpu, True)
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if devices.gpus else kinds.RING)
    if devices.cpu_devices > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * devices.cpu_devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)

    server = cluster.alone(seat, address) if devices.count.max > 1 else contextlib.nullcontext()
    with private.cpu_replicas(devices.cpu_devices), server:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    private.broadcast_bfloat16_too(strategy)
    gather_order.install(strategy)
    return strategy


def write_config(rank: int, addresses: Sequence[str]) -> None:
    """Sets TF_CONFIG, which the strategy no longer needs, for programs that read their place from it."""
    os.environ.pop("TF_CONFIG", None)
    if len(addresses) > 1:
        task = {"type": "worker", "index": rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": list(addresses)}, "task": task})


def place_in_config() -> tuple[int, int]:
    """Gives this process's rank and the number of workers. A module may ask at its top, before there is a run."""
    config = json.loads(os.environ.get("TF_CONFIG", "{}"))
    return (config["task"]["index"], len(config["cluster"]["worker"])) if config else (0, 1)
